"""What we don't lower must still be right: in the middle of a program, or by falling back."""

import pytest
import torch
from torch.nn import functional as F

import lampwork
from opinfo.agreement import assert_agrees
from opinfo.cases import with_gradients


@torch.library.custom_op("lampwork_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() + by)


shifted.register_fake(lambda x, by: torch.empty_like(x))
shifted.register_autograd(lambda context, gradient: (gradient * 3, None))


@torch.library.custom_op("lampwork_tests::count", mutates_args=["counter"])
def count(counter: torch.Tensor, x: torch.Tensor) -> None:
    counter += x


@torch.library.custom_op("lampwork_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t() + 1


misdescribed.register_fake(lambda x: torch.empty_like(x))  # with other strides than the real one's


@torch.library.custom_op("lampwork_tests::undescribed", mutates_args=())
def undescribed(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0].clone()


def counted(x):
    counter = x.cos()
    before = counter * 2
    count(counter, x.tanh())
    count(x, counter)
    return before, counter.exp()


def versions_that_ran(function, *, gradients=False):
    """Over calls with new values, each compared with eager."""
    compiled = lampwork.compile(function)
    wrap = with_gradients if gradients else lambda function: function
    for x in torch.randn(4, 6, 6):
        with torch.no_grad():
            assert assert_agrees(wrap(compiled), wrap(function), [x])
    return [version for version in lampwork.versions(compiled) if version.calls]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.solve(x.tanh() + 6 * torch.eye(6), x.cos()).exp(),
        lambda x: torch.linalg.cholesky(x @ x.t() + torch.eye(6)).sum(0),
        lambda x: torch.fft.irfft(torch.fft.rfft(x.tanh()) * 2).relu(),
        lambda x: (torch.view_as_real(torch.complex(x.sin(), x).conj().resolve_conj()) * 2).sum(0),
        lambda x: torch.complex(x.sin(), x).conj().imag * 2,
        lambda x: shifted(x.tanh(), 2.0).exp(),
        lambda x: misdescribed(x.tanh()).sum(0),
        counted,
    ],
    ids=["solve", "cholesky", "fft", "complex", "negated view", "custom", "custom strides", "custom write"],
)
def test_kernels_run_around_an_operator_of_pytorch(function):
    assert any(version.kernels for version in versions_that_ran(function))


def test_a_custom_operator_keeps_its_own_derivative():
    assert any(version.kernels for version in versions_that_ran(lambda x: shifted(x.tanh(), 2.0).exp(), gradients=True))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x.cos()).exp(),
        lambda x: (x.relu().to_sparse_csr() * 2).to_dense() + 1,
        lambda x: undescribed(x.tanh()).exp(),
        lambda x: torch.vmap(lambda row: row.softmax(0) @ x)(x),
        lambda x: torch.func.grad(lambda y: (y.sin() @ x).square().sum())(x),
        lambda x: torch.func.jvp(torch.tanh, (x,), (x * 2,)),
        lambda x: torch.func.jacrev(lambda y: y.softmax(0))(x[0]),
        lambda x: torch.func.functionalize(lambda y: y.clone().add_(1).exp_())(x),
    ],
    ids=["sparse", "csr", "no fake", "vmap", "grad", "jvp", "jacrev", "functionalize"],
)
@pytest.mark.filterwarnings("ignore")
def test_right_or_falls_back(function):
    versions_that_ran(function)


def layer(x):
    return F.gelu(x @ x.t()).sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: torch.vmap(f)(torch.stack([x, x * 2])),
        torch.func.grad,
        torch.func.hessian,
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
        torch.func.functionalize,
    ],
    ids=["vmap", "grad", "hessian", "jvp", "functionalize"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_transform_of_a_function_that_already_has_a_version(transform):
    compiled = lampwork.compile(layer)
    for x in torch.randn(3, 3, 3):
        torch.testing.assert_close(compiled(x), layer(x))
        torch.testing.assert_close(transform(compiled)(x), transform(layer)(x))
    assert any(version.calls for version in lampwork.versions(compiled))


class Plain(torch.Tensor):
    pass


class DoublesProducts(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function in (torch.Tensor.matmul, torch.Tensor.__matmul__) else result


class Negated(torch.Tensor):
    """Holds no memory of its own, and stands for minus what it wraps."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*[-a.inner if isinstance(a, cls) else a for a in args], **kwargs or {})


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Plain), lambda x: x.as_subclass(DoublesProducts), Negated])
@pytest.mark.filterwarnings("ignore")
def test_a_subclass_is_not_served_by_the_version_of_a_plain_tensor(wrap):
    def function(x):
        return (x @ x).tanh() + x

    compiled = lampwork.compile(function)
    for x in torch.randn(3, 4, 4):
        for argument in (x, wrap(x)):
            actual, expected = compiled(argument), function(argument)
            assert type(actual) is type(expected)
            torch.testing.assert_close(actual, expected)
    assert any(version.calls for version in lampwork.versions(compiled))
