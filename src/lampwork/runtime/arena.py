"""The memory for a call's intermediate values. Every program draws on one pool, and each running call has its own."""

from __future__ import annotations

import ctypes
import mmap

HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)

# A list's pop and append are atomic, which is all the locking that the pool needs.
idle_arenas: list[Arena] = []


class Arena:
    __slots__ = ("_memory", "address", "size")

    def __init__(self, size: int) -> None:
        # A panel is read with a long stride, which would miss in the TLB on every step with small pages.
        alignment = HUGE_PAGE if size >= HUGE_PAGE // 4 else mmap.PAGESIZE
        self.size = -(-size // alignment) * alignment
        try:
            self._memory = mmap.mmap(-1, self.size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            # The type that PyTorch's allocator raises.
            raise RuntimeError(f"Lampwork can't allocate memory: {size} bytes for intermediate values") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.address = start + -start % alignment
        prefer_huge_pages(self.address, self.size)


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks Linux to back the whole huge pages within a range as such. The first touch then costs a fifth as much."""
    first = address + -address % HUGE_PAGE
    length = (address + size - first) // HUGE_PAGE * HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def take_arena(size: int) -> Arena:
    """The caller appends it to `idle_arenas` when it is done."""
    try:
        arena = idle_arenas.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size)
