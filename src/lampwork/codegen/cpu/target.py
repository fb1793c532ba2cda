"""The processors that we generate code for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from lampwork.codegen.cpu.host import x86_features
from lampwork.errors import LampworkError
from lampwork.ir.tile_shape import TileShape
from lampwork.schedule.machine import Machine
from lampwork.system import system


@dataclass(frozen=True, slots=True)
class Target(Machine):
    name: str
    architecture: str
    cpu: str  # as LLVM names it
    features: tuple[str, ...] = ()  # what the host must have
    has_fma: bool = True
    converts_half: bool = True
    rounds: bool = True  # has instructions for floor and its like

    @property
    def has_paired_dots(self) -> bool:
        """Whether it multiplies bfloat16 in ordinary vectors, without a matrix unit."""
        return "avx512bf16" in self.features

    @property
    def is_by_choice(self) -> bool:
        """It has an edge in some work only, and fewer machines would run a file that was saved for it."""
        return self.has_blas or self.has_paired_dots

    def masks_memory(self, element_bytes: int) -> bool:
        """Whether one instruction loads or stores some lanes of a vector."""
        return self.vector_bytes == 64 or (self.vector_bytes == 32 and element_bytes >= 4)


def _x86(name: str, vector_bytes: int, features: str, **traits: bool) -> Target:
    # With 32 vector registers, eight rows is as many as there are other registers to address.
    tile, wide = (TileShape(8, 2), TileShape(6, 4)) if vector_bytes == 64 else (TileShape(6, 2), None)
    caches = 32 << 10, 512 << 10
    return Target(vector_bytes, tile, wide, None, *caches, name, "x86_64", name, (*features.split(),), **traits)


PAIRED_DOTS = "x86-64-v4-bf16"
_V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_V3 = _V2 + " avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = _V3 + " avx512bw avx512cd avx512dq avx512f avx512vl"
_BF16 = _V4 + " avx512vnni avx512bf16 sse4a"  # the last means AMD: on Intel's, pairs are no faster than float32
_AMX = _V4 + " avx512vnni amx-bf16 amx-int8 amx-tile"
_NEON = Target(16, TileShape(6, 4), None, None, 64 << 10, 1 << 20, "neon", "aarch64", "generic")

# From the least capable up.
_TARGETS = {
    target.name: target
    for target in (
        _x86("x86-64", 16, "", has_fma=False, converts_half=False, rounds=False),
        _x86("x86-64-v2", 16, _V2, has_fma=False, converts_half=False),
        _x86("x86-64-v3", 32, _V3),
        replace(_x86("x86-64-v3", 32, _V3 + " avxvnni"), name="x86-64-v3-vnni"),
        _x86("x86-64-v4", 64, _V4),
        replace(_x86("x86-64-v4", 64, _V4 + " avx512vnni"), name="x86-64-v4-vnni"),
        replace(_x86("x86-64-v4", 64, _BF16), name=PAIRED_DOTS, matrix_tile=TileShape(6, 4, in_pairs=True)),
        replace(_x86("x86-64-v4", 64, _AMX), name="x86-64-v4-amx", matrix_tile=TileShape(32, 2, in_pairs=True)),
        _NEON,
        replace(_NEON, name="neon-dot", features=("dotprod",)),
        replace(_NEON, name="neon-accelerate", features=("dotprod", "blas"), has_blas=True),
    )
}
TARGET_NAMES = tuple(_TARGETS)

# A larger cache is shared with a sibling thread or a cluster of cores, and larger blocks would save next to nothing.
_MOST_L2_BYTES = 1 << 20


def target_named(name: str) -> Target:
    """The target as it is on any machine, which need not be able to run it."""
    if name not in _TARGETS:
        raise LampworkError(f"There is no target {name!r}. Choose from {', '.join(TARGET_NAMES)}.")
    return _TARGETS[name]


@cache
def host_target(name: str | None = None) -> Target:
    """The named target, or else the best that serves every graph on this machine, with this machine's cache sizes."""
    runnable = runnable_targets()
    if not runnable:
        raise LampworkError(f"Lampwork's CPU code can't run here: {why_no_code_runs()}.")
    target = target_named(name or next(one for one in reversed(runnable) if not _TARGETS[one].is_by_choice))
    if target.name not in runnable:
        raise LampworkError(f"This processor cannot run the target {name!r}. It can run {', '.join(runnable)}.")
    sizes = system.data_cache_sizes()
    l2_bytes = min(sizes.get(2, target.l2_bytes), _MOST_L2_BYTES)
    return replace(target, l1_bytes=sizes.get(1, target.l1_bytes), l2_bytes=l2_bytes)


@cache
def why_no_code_runs() -> str | None:
    if (architecture := system.architecture()) not in {target.architecture for target in _TARGETS.values()}:
        return f"it is for x86-64 and 64-bit Arm, and this is {architecture}"
    try:
        system.code_memory(1).seal(b"\0")
    except OSError as error:
        return f"this process may not make memory executable ({error.strerror})"
    return None


@cache
def runnable_targets() -> tuple[str, ...]:
    if why_no_code_runs():
        return ()
    architecture = system.architecture()
    present = x86_features() if architecture == "x86_64" else {"dotprod"} if system.has_arm_dot_products() else set()
    present |= {"blas"} if system.blas_library else set()
    return tuple(
        target.name
        for target in _TARGETS.values()
        if target.architecture == architecture and present.issuperset(target.features)
    )
