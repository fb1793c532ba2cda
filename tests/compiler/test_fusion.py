import pytest
import torch
import torch.nn.functional as F

from agreeing import agrees, normal, only_version


def shared_branches(x):
    a, b = x.sin(), x.cos()
    return a * b + a - b


def residual_block(x, weight, mean, variance, scale, shift):
    return (F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance.abs(), scale, shift) + x).relu()


def moments(x):
    mean, square = x.mean(-1, keepdim=True), (x * x).mean(-1, keepdim=True)
    return (x - mean) / (square - mean * mean).sqrt()


ONE_KERNEL = {
    "pointwise": (lambda x: x.sin() ** 2 + x.cos() ** 2, [(100_003,)]),
    "shared branches": (shared_branches, [(9, 33)]),
    "several results": (lambda x: ((y := x.exp()) + 1, y * 2, y), [(9, 33)]),
    "views": (lambda x, y: (x.t().reshape(3, 11, 9)[:, 1::2] * y).flip(0).exp(), [(9, 33), (5, 1)]),
    "mean": (lambda x, y: (x.relu() + y.relu()).mean(), [(5, 7), (5, 7)]),
    "mean across threads": (lambda x, y: (x.relu() + y.relu()).mean(), [(500, 701), (500, 701)]),
    "columns across threads": (lambda x: x.abs().sum(0), [(40_000, 19)]),
    "softmax": (lambda x: (x * 2).softmax(-1), [(5, 77)]),
    "softmax down columns": (lambda x: x.softmax(0), [(55, 77)]),
    "softmax across threads": (lambda x: x.log_softmax(-1), [(3, 70_001)]),
    "layer norm": (lambda x, y, w: F.layer_norm(x + y, (96,), w), [(3, 5, 96), (3, 5, 96), (96,)]),
    "rms norm": (lambda x, w: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w, [(7, 50), (50,)]),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 4, w)), [(2, 12, 5, 7), (12,)]),
    "two statistics": (moments, [(7, 50)]),
    "linear": (lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r, [(2, 19, 40), (70, 40), (70,), (2, 19, 70)]),
    "linear into heads": (
        lambda x, w: F.linear(x, w).view(19, 5, 14).transpose(0, 1).contiguous(),
        [(19, 40), (70, 40)],
    ),
    "convolution": (residual_block, [(2, 8, 13, 11), (8, 8, 3, 3), (8,), (8,), (8,), (8,)]),
    "convolution of small images": (residual_block, [(3, 8, 5, 5), (8, 8, 3, 3), (8,), (8,), (8,), (8,)]),
    "depthwise": (
        lambda x, w, b: F.hardswish(F.conv2d(x, w, b, padding=1, groups=9)),
        [(1, 9, 12, 12), (9, 1, 3, 3), (9,)],
    ),
    "transpose": (lambda x, y: x + y.t(), [(128, 70), (70, 128)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name):
    function, shapes = ONE_KERNEL[name]
    assert only_version(agrees(function, normal(*shapes))).kernels == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x.exp()) + y.t(),
        lambda x: (y := x @ x) - y.roll(1, 1),
        lambda x: (y := x.sum(1)) + y[:, None] * x,
        lambda x: (y := x.tanh()) @ x + y,
    ],
    ids=["transposed", "shifted", "row and column", "around a product"],
)
def test_what_crosses_rows_waits_for_its_producer(function):
    assert only_version(agrees(function, normal((150, 150)))).kernels > 1


@pytest.mark.parametrize("reduce", [torch.sum, lambda row: row.softmax(0)])
def test_a_value_is_fused_into_a_reduction_over_its_rows_joined_again(reduce):
    def function(x, shifts):
        shifted = x.sin() + shifts
        return shifted, reduce(torch.cat(shifted.unbind()))

    agrees(function, normal((9, 3), (9, 1)))


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for _ in range(100):
            x = x.sin() + x * 0.25
        return x

    assert 1 < only_version(agrees(chain, normal((37,)))).kernels <= 5


def test_a_long_sum_is_the_same_on_any_number_of_threads(monkeypatch):
    import lampwork

    total, x = lampwork.compile(lambda x: x.sum()), torch.rand(3_000_001)
    total(x)
    results = set()
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("LAMPWORK_NUM_THREADS", threads)
        results.add(total(x).item())
    assert lampwork.versions(total)[0].calls >= 3
    assert list(results) == [pytest.approx(x.double().sum().item(), rel=2e-7)]


@pytest.mark.parametrize("shape", [(1, 40, 14, 14), (3, 40, 5, 7)])
def test_a_gate_is_applied_by_the_convolution_that_follows(any_target, shape):
    def excited(x, squeeze, excite, project):
        gate = F.conv2d(F.conv2d(x.mean((2, 3), keepdim=True), squeeze).relu(), excite).sigmoid()
        return F.conv2d(x * gate, project)

    assert only_version(agrees(excited, normal(shape, (6, 40, 1, 1), (40, 6, 1, 1), (24, 40, 1, 1)))).kernels == 4
