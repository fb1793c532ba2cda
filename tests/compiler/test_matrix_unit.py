"""Products and attention in bfloat16 on a matrix unit, or a model of its tile, and with AMD's dot products."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import lampwork
from agreeing import agrees, assert_close, normal
from compiler.test_products import CONVOLUTIONS, LAYOUTS
from lampwork.codegen.cpu import llvm, matrix_unit
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.maths.halves import unpack_bfloat16
from lampwork.codegen.cpu.target import PAIRED_DOTS, host_target, runnable_targets, target_named
from lampwork.codegen.cpu.tile import TILE_PARAMETERS, Tile
from lampwork.codegen.cpu.values import F32, I8, I16, I32, I64, Cell
from lampwork.schedule import tiling

AMX = target_named("x86-64-v4-amx")


def modelled_tile(tile, target):
    """Like the unit, it multiplies the panel's padding too."""
    b = Builder(target, tile.name, list(TILE_PARAMETERS.values()))
    left, row_stride, panel, depth, sums, sums_stride, row_count, resume, *_ = b.parameters
    vector = F32.times(16 * tile.vectors)
    with b.loop(row_count) as row:
        place = b.offset(sums, I8, row * sums_stride)
        total = Cell(b.select(resume, b.load(place, vector), 0.0))
        with b.loop(b.ceil_div(depth, 32) * 32, carry=[total]) as k:
            stored = b.load(b.offset(left, I8, row * row_stride + 2 * b.lesser(k, depth - 1)), I16)
            pairs = b.load(b.offset(panel, I32, k // 2 * 32), I32.times(vector.lanes))
            right = b.select((k % 2).equals(0), pairs << 16, pairs & 0xFFFF0000).bits_as(F32)
            total.value = b.fma(b.select(k < depth, unpack_bfloat16(stored), 0.0), right, total.value)
        b.store(place, total.value)
    return b


@pytest.fixture(params=[AMX.name, PAIRED_DOTS])
def tiles(request, monkeypatch, tmp_path):
    """Those that the scheduler chooses."""
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))
    if request.param == PAIRED_DOTS:
        if PAIRED_DOTS not in runnable_targets():
            pytest.skip("needs AMD's dot products of bfloat16")
    elif AMX.name not in runnable_targets():
        target = replace(host_target(), vector_bytes=64, tile=AMX.tile, matrix_tile=AMX.matrix_tile)
        monkeypatch.setattr("lampwork.backends.cpu.backend.host_target", lambda name: target)
        monkeypatch.setattr(matrix_unit, "emit_matrix_tile", modelled_tile)
        name = matrix_unit.SHAPE_REGISTERS
        monkeypatch.setitem(matrix_unit.SUPPORT, name, lambda target: Builder(target, name, [I64]))
    chosen, choose = [], tiling.special_tile
    monkeypatch.setattr(tiling, "special_tile", lambda *arguments: chosen.append(choose(*arguments)) or chosen[-1])
    return chosen


@pytest.fixture
def on_the_unit(tiles):
    yield
    assert any(tile and tile.in_pairs for tile in tiles)


def whole_numbers(*shapes):
    """Their sums are exact in any order, so one misplaced element shows."""
    return lambda: tuple(torch.randint(-3, 4, shape).bfloat16() for shape in shapes)


def is_exact(function, *makers, **options):
    compiled = lampwork.compile(function, **options)
    for make in (makers[0], *makers):
        arguments = make()
        expected = function(*[tensor.double() for tensor in arguments]).bfloat16()
        result = compiled(*arguments)
        if lampwork.versions(compiled)[0].calls:
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    [version] = lampwork.versions(compiled)
    assert version.calls == len(makers) and not version.torch_ops


BOTH_TRANSPOSED = {"both transposed": (lambda a, b: a.t() @ b.t(), lambda m, k, n: [(k, m), (n, k)])}


@pytest.mark.parametrize("layout", LAYOUTS | BOTH_TRANSPOSED)
@pytest.mark.parametrize("sizes", [(9, 17, 11), (49, 64, 33), (80, 75, 130), (70, 3302, 101), (20, 700, 900)], ids=str)
def test_matmul(on_the_unit, layout, sizes):
    function, shapes = (LAYOUTS | BOTH_TRANSPOSED)[layout]
    is_exact(function, whole_numbers(*shapes(*sizes)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_version_serves_every_size(on_the_unit, layout):
    function, shapes = LAYOUTS[layout]
    sizes = [(40, 50, 60), (2, 3, 4), (97, 2001, 33), (16, 17, 300), (33, 5000, 5)]
    is_exact(function, *[whole_numbers(*shapes(*size)) for size in sizes], dynamic=True)


@pytest.mark.parametrize("name", ["pointwise", "padded", "strided", "grouped", "deep", "patches"])
def test_convolution(on_the_unit, name):
    image, weight, options = CONVOLUTIONS[name]
    is_exact(lambda x, w: F.conv2d(x, w, **options), whole_numbers(image, weight))


def test_a_convolution_that_would_be_winograds(on_the_unit):
    is_exact(lambda x, w: F.conv2d(x, w, padding=1), whole_numbers((1, 16, 9, 9), (24, 16, 3, 3)))


def test_what_lies_beyond_a_row_is_left_out(on_the_unit):
    def make():
        x, weight = whole_numbers((40, 64), (50, 64))()
        x[:, 38:], weight[:, 38:], weight[4, 0] = torch.inf, torch.nan, torch.inf
        return x, weight

    is_exact(lambda x, weight: F.linear(x[:, :38], weight[:, :38]), make)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_pytorch_can_use_the_unit_between_our_kernels(on_the_unit, monkeypatch, threads):
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", threads)
    make = normal((45, 90), (400, 90), (400, 70), dtype=torch.bfloat16)
    agrees(lambda x, w, v: F.linear(x, w).relu() @ v, make, make, make)


@pytest.mark.parametrize("kind", ["plain", "causal", "masked"])
def test_attention(on_the_unit, kind):
    def attend(q, k, v):
        mask = torch.arange(459) < 203 if kind == "masked" else None
        return F.scaled_dot_product_attention(q, k, v, mask if mask is None else mask[None], is_causal=kind == "causal")

    agrees(attend, normal((1, 2, 75, 21), (1, 2, 459, 21), (1, 2, 459, 21), dtype=torch.bfloat16))


def test_attention_between_products_whose_tokens_lie_along_the_rows(tiles):
    def attend(x, *weights):
        q, k, v = (F.linear(x, weight / 16).view(1, 70, 8, 32).transpose(1, 2) for weight in weights[:3])
        return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), weights[3])

    agrees(attend, normal((1, 70, 256), *[(256, 256)] * 4, dtype=torch.bfloat16))
    assert [tile.in_pairs for tile in tiles] == [True] * 5


def test_attention_that_was_widened_first_keeps_its_precision(tiles):
    make = normal(*[(1, 2, 75, 32)] * 3, dtype=torch.bfloat16)
    agrees(lambda *operands: F.scaled_dot_product_attention(*[x.float() for x in operands]), make)
    assert tiles and not any(tile and tile.in_pairs for tile in tiles)


def test_training_under_autocast(on_the_unit):
    model = torch.nn.Sequential(torch.nn.Linear(50, 70), torch.nn.GELU(), torch.nn.Linear(70, 40))
    compiled = lampwork.compile(model)

    def gradients(module, x):
        with torch.enable_grad():
            with torch.autocast("cpu", torch.bfloat16):
                result = module(x)
            return [g.bfloat16() for g in torch.autograd.grad(result.float().square().sum(), [*model.parameters()])]

    for x in torch.randn(3, 37, 50):
        assert_close(gradients(compiled, x), gradients(model, x))
    [version] = lampwork.versions(compiled)
    assert version.calls == 2 and not version.torch_ops


@pytest.mark.parametrize("other", [torch.float32, torch.float16])
def test_other_types_keep_their_precision(tiles, other):
    agrees(lambda x, w: x.float() @ w.float(), lambda: (torch.randn(40, 50).bfloat16(), torch.randn(50, 60).to(other)))
    assert tiles and not any(tile and tile.in_pairs for tile in tiles)


def test_the_tile_compiles_on_any_machine():
    tile = matrix_unit.emit_matrix_tile(Tile.named("lampwork_tile_float32_32_2_2_pairs"), AMX)
    assert "tdpbf16ps" in llvm.assembly(tile.finish(), AMX)
    assert "ldtilecfg" in llvm.assembly(matrix_unit.emit_shape_registers(AMX).finish(), AMX)
