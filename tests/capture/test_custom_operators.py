"""An operator from outside ATen is one step of a program, which runs it once a call and can be saved."""

import pytest
import torch
from torch import Tensor

import lampwork

calls = []


@torch.library.custom_op("steps::divide", mutates_args=())
def divide(x: Tensor, by: float = 2.0) -> Tensor:
    calls.append("divide")
    return torch.from_numpy(x.numpy() / by)


@torch.library.custom_op("steps::pair", mutates_args=())
def pair(x: Tensor, others: list[Tensor], *, mode: str = "add") -> tuple[Tensor, Tensor]:
    return getattr(torch, mode)(x, others[0]), x.T.contiguous()


@torch.library.custom_op("steps::accumulate", mutates_args=("total",))
def accumulate(x: Tensor, total: Tensor) -> None:
    calls.append("accumulate")
    total.add_(x)


@torch.library.custom_op("steps::double_in_place", mutates_args=("x",))
def double_in_place(x: Tensor) -> Tensor:
    return x.mul_(2) + 1


library = torch.library.Library("steps", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor[]")
library.impl("composite", lambda x: [torch.tensor(x.tolist()) * 2, -x], "CompositeImplicitAutograd")


def writes(x):
    total = torch.ones(4, 6)
    accumulate(x * 2, total)
    accumulate(total[0], x[1])
    return total * double_in_place(x)


CASES = {
    "plain": lambda x: divide(x.sin(), 3.0) + 1,
    "by name": lambda x: torch.ops.steps.divide.default(x, by=4.0) * torch.ops.steps.divide(x),
    "several results": lambda x: pair(x, [x + 1], mode="mul"),
    "composite": lambda x: torch.ops.steps.composite(x)[0] + 1,
    "writes": writes,
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_a_step_of_one_program(agrees, name):
    fast = agrees(CASES[name], (torch.rand(4, 6),), (torch.rand(4, 6),), fullgraph=True)
    [version] = lampwork.versions(fast)
    assert version.kernels and all("steps." in operator for operator in version.torch_ops)


def test_it_runs_once_for_each_call_in_eager():
    def function(x):
        divide(x)
        accumulate(divide(x) + divide(x), x)
        return x

    fast = lampwork.compile(function)
    for _ in range(3):
        calls.clear()
        fast(torch.rand(3))
        assert calls == ["divide"] * 3 + ["accumulate"]


@pytest.mark.parametrize("name", ["plain", "several results", "writes"])
def test_it_can_be_saved(tmp_path, name):
    with pytest.warns(lampwork.LampworkWarning, match="needs PyTorch"):
        lampwork.save(lampwork.precompile(CASES[name], (torch.rand(4, 6),)), tmp_path / "model.lw")
    ours = torch.rand(4, 6)
    theirs = ours.clone()
    torch.testing.assert_close((lampwork.load(tmp_path / "model.lw")(ours), ours), (CASES[name](theirs), theirs))


def test_an_operator_that_is_defined_again_is_followed():
    def define(factor):
        @torch.library.custom_op("steps::redefined", mutates_args=("x",))
        def redefined(x: Tensor) -> None:
            x.mul_(factor)

    fast = lampwork.compile(lambda x: (torch.ops.steps.redefined(x), x + 1)[1])
    for factor in (2, 3):
        define(factor)
        assert [fast(torch.ones(1)).item() for _ in range(3)] == [factor + 1] * 3


def test_sizes_that_depend_on_values_are_followed():
    @torch.library.custom_op("steps::positive", mutates_args=())
    def positive(x: Tensor) -> Tensor:
        calls.append("positive")
        return x[x > 0]

    def function(x):
        kept = positive(x.sin())
        return kept.exp(), x.cos() * len(kept)

    fast = lampwork.compile(function)
    for _ in range(12):
        x = torch.randn(40)
        torch.testing.assert_close(fast(x), function(x))
    before, _ = sum(version.calls for version in lampwork.versions(fast)), calls.clear()
    for _ in range(4):
        fast(torch.randn(40))
    assert calls == ["positive"] * 4 and sum(version.calls for version in lampwork.versions(fast)) >= before + 4


def test_a_scripted_function_is_captured_as_its_python(agrees):
    with pytest.warns((DeprecationWarning, FutureWarning)):
        swish = torch.jit._script.script(scaled_swish)  # 2.16 has no public name for it
    [version] = lampwork.versions(agrees(lambda x: swish(x, 3), (torch.rand(4, 6),), fullgraph=True))
    assert version.kernels == 1 and not version.torch_ops


def scaled_swish(x, scale: int = 2):
    return x * torch.sigmoid(x) * scale


@torch.library.custom_op("steps::cube", mutates_args=())
def cube(x: Tensor, factor: float = 2.0) -> Tensor:
    calls.append("cube")
    return factor * x**3


def remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.factor = inputs[1]


cube.register_autograd(lambda ctx, dy: (3 * ctx.factor * ctx.saved_tensors[0] ** 2 * dy, None), setup_context=remember)


def test_its_own_derivative_is_used_within_one_version():
    function = lambda x: cube(cube(x.sin()) + 1, factor=0.5).tanh()  # noqa: E731
    fast = lampwork.compile(function, fullgraph=True)
    for _ in range(4):
        x = torch.randn(4, 6, requires_grad=True)
        expected = torch.autograd.grad(function(x).sum(), x)
        calls.clear()
        torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), x), expected)
        assert calls == ["cube"] * 2
    assert lampwork.versions(fast)[0].calls == 3


def test_without_a_derivative_only_the_backward_pass_raises():
    fast = lampwork.compile(lambda x: pair(x, [x])[0] + divide(x.detach()) + positive_part(x * 2))
    for _ in range(3):
        result = fast(torch.rand(2, 2, requires_grad=True))
        with pytest.raises(RuntimeError, match="no autograd formula"):
            result.sum().backward()


@torch.library.custom_op("steps::positive_part", mutates_args=())
def positive_part(x: Tensor) -> Tensor:
    return x.relu()
