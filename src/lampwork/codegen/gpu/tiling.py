"""Chooses the tile that one Triton program works on. Any choice is right at any size; these are meant to be fast.

Triton gives neighbouring threads the neighbouring elements of whichever dimension of a tile is contiguous in memory.
So access is coalesced as long as each large buffer is contiguous along some dimension that is wide enough.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from lampwork.codegen.gpu.nests import Nest
from lampwork.ir.index import Axis, Index, estimate, product, stride_along, variables
from lampwork.ir.loops import Element, arithmetic_cost, walk
from lampwork.schedule.accesses import accesses_of
from lampwork.schedule.groups import typical, volume

_WARP = 32
_PER_THREAD = 8  # elements: two 16-byte loads of float32, or one of a half type
_MOST_WARPS = 16  # which leaves each thread 128 registers
_USUAL_TILE = 1024
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_RESIDENT_THREADS = 1 << 18  # that such a GPU runs at once
_LONGEST_UNROLLED = 9  # a 3 by 3 window
_LARGEST_UNROLLED = 512  # nodes
_FEWEST_STEPS_TO_SPLIT = 8


@dataclass(frozen=True, slots=True)
class Tiling:
    """The grid divides each run of outer axes in `across` into blocks. A run is numbered through as one axis.

    If there are `rows`, the tile's other dimension goes along the inner axes, by the block for a row of that length.
    Otherwise any inner loops are unrolled. With several `pieces`, that many programs share each row.
    """

    across: tuple[tuple[tuple[Axis, ...], int], ...]
    warps: int
    rows: Mapping[Index, int] = field(default_factory=dict)
    pieces: int = 1


def choose_tiling(nest: Nest) -> Tiling:
    lengths = list(dict.fromkeys(stage.loops.volume for stage in nest.stages if stage.loops.axes))
    return _pointwise(nest) if not lengths or _unrolls(nest, lengths) else _with_rows(nest, lengths)


def _unrolls(nest: Nest, lengths: list[Index]) -> bool:
    if any(statement.kind == "scan" for statement in nest.statements):
        return False
    longest = max(length if isinstance(length, int) else _LONGEST_UNROLLED + 1 for length in lengths)
    nodes = sum(1 for statement in nest.statements for _ in walk(statement.value))
    return longest <= _LONGEST_UNROLLED and longest * nodes <= _LARGEST_UNROLLED


def _pointwise(nest: Nest) -> Tiling:
    per_thread = _elements_per_thread(nest, unrolled=True)
    if (cut := _transposes_at(nest)) is not None:
        high, low = nest.outer[:cut], nest.outer[cut:]
        columns = min(_covering(volume(low)), 32)
        rows = min(_covering(volume(high)), _USUAL_TILE // columns)
        columns = min(_covering(volume(low)), _USUAL_TILE // rows)
        return Tiling(((high, rows), (low, columns)), _warps(rows * columns, per_thread))
    elements = volume(nest.outer)
    block = _clamp(_covering(typical(elements) // _ENOUGH_PROGRAMS), 256, 4 * _WARP * per_thread)
    block = min(block, _covering(elements)) if isinstance(elements, int) else block
    return Tiling(((nest.outer, block),), _clamp(block // (2 * _WARP), 1, 4))


def _transposes_at(nest: Nest) -> int | None:
    """If some large buffer is contiguous along another axis than the last: how many axes end with that one."""
    if len(nest.outer) < 2:
        return None
    traffic, last = Counter[Axis](), nest.outer[-1]
    for element, size in _traffic(nest):
        if stride_along(element.offset, last) not in (0, 1, -1, 2) and (axis := _contiguous(element, nest.outer)):
            traffic[axis] += size
    for axis, size in traffic.most_common(1):
        if size >= estimate(volume(nest.outer)) >= _USUAL_TILE and axis != last:
            return nest.outer.index(axis) + 1
    return None


def _with_rows(nest: Nest, lengths: list[Index]) -> Tiling:
    count, longest = typical(volume(nest.outer)), max(map(typical, lengths))
    per_thread = _elements_per_thread(nest, unrolled=False)
    largest = _WARP * _MOST_WARPS * per_thread
    if _runs_down_columns(nest):
        together = min(_covering(count), 32)
        step = min(_covering(longest), largest // 2 // together)
        together = _clamp(_covering(count // _ENOUGH_PROGRAMS), together, _USUAL_TILE // step)
    else:
        step = min(_covering(longest), largest)
        if not all(isinstance(length, int) for length in lengths):
            step = _clamp(step, 128, largest // 2)
        few = _clamp(_covering(count // _ENOUGH_PROGRAMS), 4 * _WARP // step, _USUAL_TILE // step)
        together = _clamp(few, 1, _covering(count))
    rows = {length: min(step, _covering(length)) if isinstance(length, int) else step for length in lengths}

    pieces, warps, steps = 1, _warps(together * step, per_thread), -(-longest // step)
    threads = -(-count // together) * warps * _WARP
    if 4 * threads < _RESIDENT_THREADS and steps >= _FEWEST_STEPS_TO_SPLIT:
        # Each program of the next kernel combines all of its rows' partial results in one tile.
        pieces = min(_covering(_RESIDENT_THREADS // threads), _covering(steps) // 2, largest // together)
    return Tiling(((nest.outer, together),), warps, rows, pieces)


def _runs_down_columns(nest: Nest) -> bool:
    """Whether most of the memory that the kernel touches is contiguous from row to row, not within a row."""
    inner = tuple(dict.fromkeys(axis for stage in nest.stages for axis in stage.loops.axes))
    balance = 0
    for element, size in _traffic(nest):
        if axis := _contiguous(element, nest.outer + inner):
            balance += size if axis in nest.outer else -size
    return balance > 0


def _traffic(nest: Nest) -> Iterator[tuple[Element, int]]:
    """Each access to memory, with the number of bytes that it touches."""
    written = {statement.stored.buffer for statement in nest.statements}
    for statement in nest.statements:
        for access in accesses_of(statement):
            element = access.element
            if element.buffer in nest.kept if access.stores else element.buffer not in written:
                moving = variables(element.offset) | access.indirect
                extents = [axis.extent for axis in (*nest.outer, *statement.inner) if axis in moving]
                yield element, estimate(product(extents)) * element.dtype.size


def _contiguous(element: Element, axes: tuple[Axis, ...]) -> Axis | None:
    return next((axis for axis in reversed(axes) if stride_along(element.offset, axis) in (1, -1)), None)


def _elements_per_thread(nest: Nest, *, unrolled: bool) -> int:
    """Fewer where each takes many registers: Triton issues a tile's loads together, ahead of its arithmetic."""
    words = cost = 0
    for statement in nest.statements:
        repeats = estimate(volume(statement.inner)) if unrolled else 1
        cost += repeats * arithmetic_cost(statement.value) * max(statement.value.dtype.size // 4, 1)
        words += repeats * (statement.kind == "reduce")
    whole = estimate(volume(nest.outer)) * (1 if unrolled else max(estimate(s.loops.volume) for s in nest.stages))
    words += sum(-(-size // max(4 * whole, 1)) for _, size in set(_traffic(nest)) if size >= whole)
    weight = words + cost // 32
    return _PER_THREAD if weight <= 8 else _PER_THREAD // 2 if weight <= 20 else _PER_THREAD // 4


def _warps(tile: int, per_thread: int) -> int:
    return _clamp(tile // (_WARP * per_thread), min(4, max(tile // (4 * _WARP), 1)), _MOST_WARPS)


def _covering(size: Index) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(typical(size) - 1, 0).bit_length()


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
