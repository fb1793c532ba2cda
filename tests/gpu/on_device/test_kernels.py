"""Each kind of kernel, at sizes that choose each kind of tile."""

import pytest
import torch
from torch.nn import functional

from compiler.test_slice_writes import WRITING_SLICES
from gpu.harness import agrees, sources
from lampwork.backends.triton import interpreter, plan

POINTWISE, TRANSPOSING, ONE_TILE, LOOPED, SPLIT = "pointwise", "transposing", "one tile", "looped", "split"


def form_of(texts):
    if len(texts) > 1:
        return SPLIT
    [text] = texts
    if "tl.reduce" in text or "tl.associative_scan" in text:
        return LOOPED if " in range(" in text else ONE_TILE
    return TRANSPOSING if "[:, None]" in text else POINTWISE


def rotated_after_norm(x):
    """Reads a value of its own kernel at another place in the row."""
    first, second = functional.layer_norm(x, x.shape[-1:]).chunk(2, -1)
    return torch.cat([-second, first], -1)


CASES = {
    "broadcast": (lambda x, y: (x * y).tanh() + 1, [(5, 3, 77), (3, 1)], POINTWISE),
    "concatenation": (lambda x, y: torch.cat([x.flip(1), functional.pad(y, (2, 1))], 1), [(3, 9), (3, 4)], POINTWISE),
    "window": (lambda x: functional.avg_pool2d(x, 3, 2, 1), [(2, 3, 9, 9)], POINTWISE),
    "transpose": (lambda x, y: y + x.permute(0, 2, 1), [(2, 45, 70), (2, 70, 45)], TRANSPOSING),
    "softmax": (lambda x: x.softmax(-1), [(9, 77)], ONE_TILE),
    "softmax down columns": (lambda x: x.softmax(1), [(2, 40, 50)], ONE_TILE),
    "layer norm": (lambda x, w: functional.layer_norm(x + 1, (768,), w, w), [(3, 768), (768,)], ONE_TILE),
    "argmax": (lambda x: (x * 3 + 1).argmax(1), [(5, 100)], ONE_TILE),
    "running product": (lambda x: (x / 9 + 1).cumprod(0), [(30, 5)], ONE_TILE),
    "long softmax": (lambda x: x.log_softmax(-1), [(2, 9001)], LOOPED),
    "long scan": (lambda x: x.cumsum(1), [(2, 9001)], LOOPED),
    "column sum": (lambda x: x.sum(0), [(200, 40)], LOOPED),
    "total": (lambda x: (x * x).mean(), [(40_001,)], SPLIT),
    "split softmax": (lambda x: x.softmax(-1), [(1, 33_000)], SPLIT),
    "split scan": (lambda x: x.cumsum(0), [(33_000,)], SPLIT),
    "split column sum": (lambda x: x.amax(0), [(600, 33)], SPLIT),
    "split batch norm": (lambda x: torch.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5), [(8, 1, 4200)], SPLIT),
}


@pytest.mark.parametrize(("function", "shapes", "form"), CASES.values(), ids=CASES)
def test_agrees_with_eager(randn, function, shapes, form):
    assert form_of(sources(agrees(function, lambda: [randn(*shape) for shape in shapes]))) == form


@pytest.mark.parametrize("length", [64, 9000])
def test_a_row_is_read_at_other_places(randn, length):
    agrees(rotated_after_norm, lambda: [randn(2, length)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_each_operator_rounds_as_in_eager(randn, dtype):
    def function(x, y):
        return (x * y + x) / y - x

    compiled = agrees(function, lambda: [randn(500, dtype=dtype), randn(500, dtype=dtype)])
    x, y = randn(500, dtype=dtype), randn(500, dtype=dtype)
    assert torch.equal(compiled(x, y), function(x, y))


def test_nan_infinity_and_the_sign_of_zero_survive(device):
    def function(x):
        return -x, x * -0.0, x.amax(1), x.amin(1), x.relu().isnan(), x.nan_to_num().sum(1), (1 / x).sign()

    nan, inf = float("nan"), float("inf")
    x = torch.tensor([[nan, 1, 0.0, 2] * 4, [-inf, -0.0, 1e-42, -1] * 4, [-0.0] * 16], device=device)
    compiled = agrees(function, lambda: [x.clone()])
    for ours, eager in zip(compiled(x), function(x)):
        zeros = eager == 0
        assert torch.equal(ours[zeros].signbit(), eager[zeros].signbit())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers(device, dtype):
    def function(x, y):
        odd = y | 1
        return x // odd, x % odd, x << (y & 7), x >> (y & 7), ~x * y, (x > y).any(1), x.amax(1), x.cumsum(1)

    agrees(function, lambda: torch.randint(-99, 99, (2, 3, 20), device=device).to(dtype).unbind())


def test_gathers_and_scatters(randn, device):
    def function(table, rows, updates):
        counts = torch.zeros(9, dtype=torch.int64, device=device)
        return (
            functional.embedding(rows, table) * 2,
            table.index_add(0, rows, updates),
            table.index_copy(0, torch.arange(8, 4, -1, device=device), updates[:4]),
            counts.scatter_reduce(0, rows, rows * 3, "amax"),
        )

    agrees(function, lambda: [randn(9, 20), torch.randint(9, (40,), device=device), randn(40, 20)])


def test_scatters_without_an_atomic_or_that_must_be_deterministic_are_left_to_pytorch(randn, device):
    def make():
        return [randn(9), torch.randint(9, (40,), device=device), randn(40)]

    agrees(lambda x, at, y: x.scatter_reduce(0, at, y, "amax") + 1, make, torch_ops=["scatter_reduce"])
    torch.use_deterministic_algorithms(True)
    try:
        agrees(lambda x, at, y: x.index_add(0, at, y) + 1, make, torch_ops=["index_add"])
    finally:
        torch.use_deterministic_algorithms(False)


def test_products_are_left_to_pytorch_and_the_work_around_them_is_fused(randn):
    def function(x, w):
        return functional.gelu((x.sin() * 2) @ w + 1) * x

    assert len(sources(agrees(function, lambda: [randn(4, 8), randn(8, 8)], torch_ops=["mm"]))) == 2


def test_independent_small_kernels_share_a_launch(randn):
    assert len(sources(agrees(lambda x, y: (x.sum(0), (x * y).sum(0)), lambda: [randn(30, 40), randn(30, 40)]))) == 1


@pytest.mark.parametrize("function", WRITING_SLICES)
def test_runs_of_writes_to_slices(randn, function):
    agrees(function, lambda: (randn(8, 4, 6),))


def test_symbolic_sizes(randn):
    def function(x, w):
        return functional.pad(x * w, (0, 0, 1, 0)).softmax(-1).transpose(0, 1).reshape(-1).roll(3), x.sum(0)

    makers = [lambda shape=shape: [randn(*shape), randn(shape[1])] for shape in [(5, 70), (2, 3), (9, 300)]]
    agrees(function, *makers, dynamic=True)


def test_indices_widen_when_sizes_outgrow_them(randn, device, monkeypatch):
    monkeypatch.setattr(plan, "NARROW_REACH", 2000)
    widths, widened = [], plan.Kernel.widened
    monkeypatch.setattr(plan.Kernel, "widened", lambda kernel: widths.append(kernel) or widened(kernel))
    compiled = agrees(lambda x: x.t().cumsum(1).flip(0), lambda: [randn(20, 30)], dynamic=True)
    assert not widths
    x = randn(70, 30)
    torch.testing.assert_close(compiled(x), x.t().cumsum(1).flip(0))
    assert widths


def test_offsets_beyond_32_bits(device):
    """Only three pages of the storage are ever touched."""
    storage = torch.empty((1 << 31) + (1 << 20), dtype=torch.uint8, device=device)
    x = storage.as_strided((3, 50), ((1 << 30) + 16, 1))
    compiled = agrees(lambda x: x * 2, lambda: [x[:1].clone()])
    for _ in range(3):
        x.copy_(torch.randint(100, x.shape))
        assert torch.equal(compiled(x), x * 2)
    assert any("INDEX: tl.constexpr = tl.int64" in text for text in sources(compiled))


def test_positions_beyond_32_bits(randn, device):
    agrees(lambda x: torch.arange(0, 1 << 40, 1 << 36, device=device) + x.long(), lambda: [randn(16)])


def test_inputs_at_odd_addresses_are_read_and_written(randn):
    def function(x, y):
        return x.mul_(y).sum()

    compiled, storage, y = agrees(function, lambda: [randn(40), randn(40)]), randn(43), randn(41)[1:]
    expected = storage.clone()
    torch.testing.assert_close(compiled(storage[1:41], y), function(expected[1:41], y))
    torch.testing.assert_close(storage, expected)


def test_the_interpreter_refuses_a_stray_access(randn, device, monkeypatch):
    if device != "cpu":
        pytest.skip("is about the interpreter")
    compiled, launch = agrees(lambda x: x + 1, lambda: [randn(40)]), interpreter._launch
    monkeypatch.setattr(interpreter, "_launch", lambda k, n, at, spans, sizes: launch(k, n, at, [156, 160], sizes))
    with pytest.raises(Exception, match="outside its tensors"):
        compiled(randn(40))
