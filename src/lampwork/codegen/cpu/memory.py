"""Loads and stores of one element or a vector of them. A lane that is switched off touches nothing out of bounds."""

from __future__ import annotations

from lampwork.codegen.cpu import elements, permutes
from lampwork.codegen.cpu.points import Point
from lampwork.codegen.cpu.values import BOOL, I8, I32, I64, Cell, Register, Type
from lampwork.ir.index import Index, from_terms, never_negative, stride_along, terms_of, variables
from lampwork.ir.loops import Element, Home
from lampwork.schedule.machine import CACHE_LINE


def load(point: Point, element: Element) -> Register:
    return elements.from_storage(_Place(point, element).load(), element.dtype)


def masked_load(point: Point, element: Element) -> Register | None:
    """With zero in the lanes that are switched off. None unless the processor can do that as it loads."""
    value = _Place(point, element).masked_load()
    return None if value is None else elements.from_storage(value, element.dtype)


def store(point: Point, element: Element, value: Register) -> None:
    _Place(point, element).store(elements.to_storage(value, element.dtype))


def address(point: Point, element: Element) -> Register:
    """Of the first lane's element, which may be out of bounds."""
    offset = point.scalar(point.split(point.resolve(element.subscripts[0]))[0])
    return point.b.offset(point.frame.pointers[element.buffer], elements.storage_type(element.dtype), offset)


def prefetch(point: Point, element: Element, count: int = 1) -> None:
    """Asks for the lines of some elements, from the first lane's on."""
    b, start = point.b, address(point, element)
    for offset in range(0, count * element.dtype.size, CACHE_LINE):
        b.prefetch(b.offset(start, I8, offset), to_write=element.buffer in point.frame.written)


def woven_order(lanes: int) -> list[int]:
    """An order for every other element of two vectors, in which picking them keeps within groups of four lanes."""
    return [lane // 4 * 2 + lane % 2 + lane % 4 // 2 * (lanes // 2) for lane in range(lanes)]


class _Place:
    """Where in a buffer each lane's element lies."""

    def __init__(self, point: Point, element: Element) -> None:
        buffer, frame = element.buffer, point.frame
        self._point, self._b = point, point.b
        self._base = frame.pointers[buffer]
        self._type = elements.storage_type(buffer.dtype)
        self._constant = buffer not in frame.written
        self._offset, self._span = point.resolve(element.subscripts[0]), buffer.shape[0]
        if buffer.home is Home.SCRATCH and frame.kernel.outer.width > 1:
            assert point.lane is not None
            self._offset, self._span = self._offset * point.width + point.lane, self._span * point.width
        self._uniform, self._varying = point.split(self._offset)
        self._stride: Index | None = None
        if point.lane is not None and (stride := stride_along(self._varying, point.lane)) is not None:
            evenly_spaced = self._varying == stride * point.lane and point.split(stride)[1] == 0
            self._stride = stride if evenly_spaced else None

    def _in_bounds(self, offset: Index) -> bool:
        return never_negative(offset) and never_negative(self._span - 1 - offset)

    def _pointer(self, offset: Register) -> Register:
        return self._b.offset(self._base, self._type, offset)

    def _read(self, pointer: Register, lanes: int, mask: Register | None = None) -> Register:
        return self._b.load(pointer, self._type.times(lanes), mask=mask, constant=self._constant)

    def load(self) -> Register:
        point, b, width = self._point, self._b, self._point.width
        mask = point.mask
        if mask is not None and self._in_bounds(self._offset):
            mask = None
        if self._varying == 0:
            first = point.scalar(self._uniform)
            if mask is not None and point.guard is not None:
                first = b.select(b.any_lane(mask), first, 0)
            return self._read(self._pointer(first), 1)
        if self._stride not in (1, 2):
            return self._from_windows(mask) if self._may_lie_close() else self._gather(mask)

        first, reach = point.scalar(self._uniform), self._stride * (width - 1) + 1
        if mask is None:
            return self._run(first, None)
        if mask.type.lanes == 1 and never_negative(self._span - reach):
            return self._run(b.select(mask, first, 0), None)
        if b.target.masks_memory(self._type.bits // 8):
            return self._run(first, b.splat(mask, width))
        # Reading lanes that are switched off does no harm while they stay inside the buffer.
        inside = (first >= 0) & (first <= point.frame.size(self._span - reach))
        result = Cell(b.constant(0, self._type.times(width)))
        with b.when(inside, carry=[result]):
            result.value = self._run(first, None)
        with b.when(~inside, carry=[result]):
            result.value = self._gather(mask)
        return result.value

    def masked_load(self) -> Register | None:
        point, mask = self._point, self._point.mask
        if mask is None or mask.type.lanes == 1 or self._stride not in (1, 2):
            return None
        return (
            self._run(point.scalar(self._uniform), mask) if self._b.target.masks_memory(self._type.bits // 8) else None
        )

    def _run(self, first: Register, mask: Register | None) -> Register:
        """Neighbouring elements, or every other one."""
        b, width = self._b, self._point.width
        if self._stride == 1:
            return self._read(self._pointer(first), width, None if mask is None else _usable(_held(mask)))
        # Two vectors that overlap by one element, so that nothing past the last lane's is read.
        masks: list[Register | None] = [None, None]
        if mask is not None:
            held, off = _held(mask), b.constant(0, I32.times(width))
            low = [lane // 2 if lane % 2 == 0 else width for lane in range(width)]
            high = [(width + lane) // 2 if lane % 2 else width for lane in range(width)]
            masks = [_usable(b.shuffle(held, off, picks)) for picks in (low, high)]
        halves = [self._read(self._pointer(first + skip), width, m) for skip, m in zip((0, width - 1), masks)]
        return b.shuffle(halves[0], halves[1], [2 * lane + (2 * lane >= width) for lane in range(width)])

    def _may_lie_close(self) -> bool:
        """As the lanes' elements mostly do in a reflection, a roll, a flip or an enlargement."""
        lanes = permutes.lanes_picked_at_once(self._b.target, self._type)
        if not lanes or self._point.width % lanes or never_negative(2 * lanes - 1 - self._span):
            return False
        return any(len(atoms) == 1 and abs(scale) == 1 for atoms, scale in terms_of(self._varying).items())

    def _from_windows(self, mask: Register | None) -> Register:
        """Loads the two vectors around a vector's first element and picks from them, if they hold all of its others."""
        point, b = self._point, self._b
        lanes, offsets = permutes.lanes_picked_at_once(b.target, self._type), point.per_lane(self._varying)
        shared, last_start = point.scalar(self._uniform), point.frame.size(self._span - 2 * lanes)
        windows, misses = [], last_start < 0
        for first in range(0, point.width, lanes):
            own = range(first, first + lanes)
            start = b.greater(b.lesser(b.lane(offsets, first).to(I64) + (shared - lanes), last_start), 0)
            positions = offsets if point.width == lanes else b.shuffle(offsets, offsets, own)
            positions += (shared - start).to(offsets.type)
            is_outside = b.compare("uge", positions, 2 * lanes)
            if mask is not None:
                is_outside &= mask if mask.type.lanes in (1, lanes) else b.shuffle(mask, mask, own)
            windows.append((start, positions.to(I32)))
            misses |= b.any_lane(is_outside)
        result = Cell(b.constant(0, self._type.times(point.width)))
        with b.when(~misses, carry=[result]):
            parts = []
            for start, positions in windows:
                low, high = (self._read(self._pointer(start + skip), lanes) for skip in (0, lanes))
                parts.append(permutes.pick(low, high, positions))
            while len(parts) > 1:
                parts = [b.shuffle(x, y, range(2 * x.type.lanes)) for x, y in zip(parts[::2], parts[1::2])]
            result.value = parts[0]
        with b.when(misses, carry=[result]):
            result.value = self._gather(mask)
        return result.value

    def _gather(self, mask: Register | None) -> Register:
        return self._b.from_lanes([self._read(pointer, 1) for pointer in self._lane_pointers(mask)])

    def _lane_pointers(self, mask: Register | None) -> list[Register]:
        """A lane that is switched off gets the address of some other element."""
        point, b = self._point, self._b
        if mask is None and self._stride is not None:
            start, stride = self._pointer(point.scalar(self._uniform)), point.scalar(self._stride)
            return [b.offset(start, self._type, stride * lane) for lane in range(point.width)]
        shared = self._uniform
        if mask is not None:
            # Terms that no guard tests stay apart, so that the lanes' offsets move out of the loops over them.
            terms = terms_of(shared).items()
            shared = from_terms({a: n for a, n in terms if a and not variables(from_terms({a: 1})) & point.guarded})
            shared = shared if self._in_bounds(shared) else 0
        offsets = point.per_lane(self._offset - shared)
        if mask is not None:
            offsets = b.select(mask, offsets, 0)
        start = self._pointer(point.scalar(shared))
        return [b.offset(start, self._type, b.lane(offsets, lane).to(I64)) for lane in range(point.width)]

    def store(self, value: Register) -> None:
        point, b, mask = self._point, self._b, self._point.tail
        value = b.splat(value, point.width)
        if point.width == 1 or (self._stride == 1 and mask is None):
            b.store(self._pointer(point.scalar(self._uniform)), value)
        elif self._stride == 1 and point.live is not None and b.target.vector_bytes < 64:
            # Without mask registers, a few narrower stores are faster than a masked one.
            first = self._pointer(point.scalar(self._uniform))
            for count in [1 << bit for bit in range(point.live.bit_length()) if point.live >> bit & 1]:
                start = point.live & -2 * count
                b.store(b.offset(first, self._type, start), b.shuffle(value, value, range(start, start + count)))
        elif self._stride == 1 and mask is not None and b.target.masks_memory(self._type.bits // 8):
            b.store(self._pointer(point.scalar(self._uniform)), value, mask=_usable(_held(mask)))
        elif self._stride == 2 and mask is None and b.target.vector_bytes == 64:
            first, width = self._pointer(point.scalar(self._uniform)), point.width
            even = b.constants([1 - lane % 2 for lane in range(width)], I32).differs(0)
            for start in (0, width):
                spread = b.shuffle(value, value, [(start + lane) // 2 for lane in range(width)])
                b.store(b.offset(first, self._type, start), spread, mask=even)
        else:
            nowhere = None if mask is None else b.stack(8)
            for lane, pointer in enumerate(self._lane_pointers(None)):
                if mask is not None and nowhere is not None:
                    pointer = b.select(b.lane(_held(mask), lane) < 0, pointer, nowhere)
                b.store(pointer, b.lane(value, lane))


# Without mask registers, LLVM keeps a vector of bits in a narrow form between blocks and widens it at every use.
# Holding it as 32-bit lanes and testing their signs on the spot costs nothing.


def _held(mask: Register) -> Register:
    return mask.to(I32)


def _usable(held: Register) -> Register:
    return held.builder.pinned(Type(BOOL.element, held.type.lanes), f"icmp slt {held}, zeroinitializer")
