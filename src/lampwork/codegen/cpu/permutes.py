"""Picks lanes by positions that are known only at run time."""

from __future__ import annotations

from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.values import F32, Register, Type


def lanes_picked_at_once(target: Target, element: Type) -> int:
    """Zero where loading each element is as quick."""
    return target.vector_bytes // 4 if target.vector_bytes >= 32 and element.bits == 32 else 0


def pick(low: Register, high: Register, positions: Register) -> Register:
    """From two whole vectors laid end to end. The positions have 32 bits."""
    b, element = low.builder, low.type
    low, high = (low, high) if element.is_float else (low.bits_as(F32), high.bits_as(F32))
    if element.lanes == 16:
        picked = b.call("llvm.x86.avx512.vpermi2var.ps.512", low.type, low, positions, high, pure=True)
    else:
        of_low, of_high = (b.call("llvm.x86.avx2.permps", x.type, x, positions, pure=True) for x in (low, high))
        picked = b.select(positions < element.lanes, of_low, of_high)
    return picked if element.is_float else picked.bits_as(element)
