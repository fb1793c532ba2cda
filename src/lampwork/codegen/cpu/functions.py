"""The LLVM IR of each function that a program may need."""

from __future__ import annotations

from contextlib import nullcontext

from lampwork.codegen.cpu import matrix_unit
from lampwork.codegen.cpu.attention import emit_attention
from lampwork.codegen.cpu.bernoulli import emit_bernoulli
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.depthwise import emit_depthwise
from lampwork.codegen.cpu.expansion import emit_expanded
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.integer_product import emit_integer_product
from lampwork.codegen.cpu.integer_tiles import INTEGER_TILE_PREFIX, emit_integer_tile
from lampwork.codegen.cpu.last_columns import DOTS_PREFIX, TURN_PREFIX, emit_dots, emit_turn
from lampwork.codegen.cpu.launcher import LAUNCHER_FUNCTIONS
from lampwork.codegen.cpu.library_product import emit_library_product
from lampwork.codegen.cpu.loop_kernel import emit_loops
from lampwork.codegen.cpu.paired_tile import emit_paired_tile
from lampwork.codegen.cpu.product import emit_product
from lampwork.codegen.cpu.protocol import BERNOULLI
from lampwork.codegen.cpu.quantiser import QUANTISE_PREFIX, emit_quantise
from lampwork.codegen.cpu.row_sums import emit_row_sums
from lampwork.codegen.cpu.sorting import SORTING_PREFIX, emit_ordering, emit_sorting
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.tasks import COUNT_GROUPS, emit_count_groups
from lampwork.codegen.cpu.thin_product import emit_thin_product
from lampwork.codegen.cpu.tile import Tile, emit_tile
from lampwork.codegen.cpu.transpose import TRANSPOSE, emit_transpose
from lampwork.codegen.cpu.winograd import emit_winograd
from lampwork.ir.loops import (
    Attend,
    Blocking,
    Depthwise,
    Expansion,
    IntegerProduct,
    Kernel,
    Product,
    Streaming,
    Winograd,
)

_SUPPORT = {**LAUNCHER_FUNCTIONS, TRANSPOSE: emit_transpose, COUNT_GROUPS: emit_count_groups, BERNOULLI: emit_bernoulli}
_ROUTINES = {"sgemm": emit_library_product, "row_sums": emit_row_sums}


def emit_kernel(kernel: Kernel, name: str, target: Target) -> Builder:
    frame = Frame(kernel, name, target.using(kernel.tile))
    with matrix_unit.claimed(frame.b) if frame.b.target.tile.in_pairs and not target.has_paired_dots else nullcontext():
        _emit_body(frame, kernel)
    return frame.b


def _emit_body(frame: Frame, kernel: Kernel) -> None:
    match kernel.core:
        case Product(blocking=Blocking() as blocking):
            emit_product(frame, kernel.core, blocking)
        case Product(blocking=Streaming() as streaming):
            emit_thin_product(frame, kernel.core, streaming)
        case IntegerProduct():
            emit_integer_product(frame, kernel.core)
        case Attend():
            emit_attention(frame, kernel.core)
        case Winograd():
            emit_winograd(frame, kernel.core)
        case Depthwise(expansion=Expansion() as expansion):
            emit_expanded(frame, kernel.core, expansion)
        case Depthwise():
            emit_depthwise(frame, kernel.core)
        case None if kernel.routine:
            _ROUTINES.get(kernel.routine.name, emit_ordering)(frame, kernel.routine)
        case _:
            emit_loops(frame)


def emit_support(name: str, target: Target) -> Builder:
    """A function that kernels share, which its name describes in full."""
    if emit := _SUPPORT.get(name) or matrix_unit.SUPPORT.get(name):
        return emit(target)
    if name.startswith(SORTING_PREFIX):
        return emit_sorting(name, target)
    if name.startswith(QUANTISE_PREFIX):
        return emit_quantise(name, target)
    if name.startswith(INTEGER_TILE_PREFIX):
        return emit_integer_tile(name, target)
    if name.startswith(TURN_PREFIX):
        return emit_turn(name, target)
    if name.startswith(DOTS_PREFIX):
        return emit_dots(name, target)
    tile = Tile.named(name)
    if tile.reading != "pairs":
        return emit_tile(tile, target)
    return (emit_paired_tile if target.has_paired_dots else matrix_unit.emit_matrix_tile)(tile, target)
