"""The LLVM IR of each function that a program may need."""

from __future__ import annotations

from lampwork.codegen.cpu.attention import emit_attention
from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.frame import Frame
from lampwork.codegen.cpu.launcher import LAUNCHER_FUNCTIONS
from lampwork.codegen.cpu.loop_kernel import emit_loops
from lampwork.codegen.cpu.product import emit_product
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.tile import Tile, emit_tile
from lampwork.ir.loops import Attend, Kernel, Product


def emit_kernel(kernel: Kernel, name: str, target: Target) -> Builder:
    frame = Frame(kernel, name, target)
    if isinstance(kernel.core, Product):
        emit_product(frame, kernel.core)
    elif isinstance(kernel.core, Attend):
        emit_attention(frame, kernel.core)
    else:
        emit_loops(frame)
    return frame.b


def emit_support(name: str, target: Target) -> Builder:
    """A function that kernels share, which its name describes in full."""
    return LAUNCHER_FUNCTIONS[name](target) if name in LAUNCHER_FUNCTIONS else emit_tile(Tile.named(name), target)
