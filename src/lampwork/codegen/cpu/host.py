"""Asks this processor what it can run, without loading LLVM, which would be a third of a saved model's start."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from contextlib import suppress

# void cpuid(uint32 leaf, uint32 *eax_ebx_ecx_edx)
_CPUID = bytes.fromhex("53 89f8 31c9 0fa2 8906 895e04 894e08 89560c 5b c3")
# uint32 xgetbv(void): the registers that the operating system preserves
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")

_EBX, _ECX, _EDX = 1, 2, 3
_EXTENDED = 0x8000_0000
# By leaf and register, each feature's bit.
_FEATURE_BITS = {
    (1, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"xsave": 27, "avx": 28, "f16c": 29},
    (7, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, _ECX): {"avx512vnni": 11},
    (7, _EDX): {"amx-bf16": 22, "amx-tile": 24},
    (_EXTENDED + 1, _ECX): {"sahf": 0, "lzcnt": 5},
}
_CACHES = "/sys/devices/system/cpu/cpu0/cache"
_REGISTERS_NEEDED = {"avx": 0x06, "avx512": 0xE6, "amx": 0x60000}
_REQUEST_MATRIX_REGISTERS = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


class ExecutableMemory:
    """Writable until it is sealed, and executable from then on. It is freed with this object."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def seal(self, code: bytes | bytearray) -> None:
        self._memory[: len(code)] = code
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self._memory))
        if ctypes.CDLL(None, use_errno=True).mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this system does not let memory become executable")


def x86_features() -> set[str]:
    """By LLVM's names."""
    if sys.platform == "linux":
        with suppress(OSError):
            return _ask_processor()
    from llvmlite import binding

    present = {name for name, is_present in binding.get_host_cpu_features().items() if is_present}
    return {name for name in present if not name.startswith("amx")}  # only Linux is asked for the registers


def _ask_processor() -> set[str]:
    memory = ExecutableMemory(len(_CPUID + _XGETBV))
    memory.seal(_CPUID + _XGETBV)

    def cpuid(leaf: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p)(memory.address)(leaf, registers)
        return list(registers)

    features = set()
    for (leaf, register), bits in _FEATURE_BITS.items():
        if cpuid(leaf & _EXTENDED)[0] >= leaf:
            word = cpuid(leaf)[register]
            features |= {name for name, bit in bits.items() if word >> bit & 1}
    preserved = ctypes.CFUNCTYPE(ctypes.c_uint32)(memory.address + len(_CPUID))() if "xsave" in features else 0
    lost = tuple(prefix for prefix, needed in _REGISTERS_NEEDED.items() if preserved & needed != needed)
    if "amx-tile" in features and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_MATRIX_REGISTERS)):
        lost += ("amx",)
    return {name for name in features if not name.startswith(lost)}


def data_cache_sizes() -> dict[int, int]:
    """In bytes, by level, where the system tells."""

    def read(cache: str, name: str) -> str:
        with open(os.path.join(_CACHES, cache, name)) as file:
            return file.read().strip()

    sizes = {}
    try:
        for cache in (name for name in os.listdir(_CACHES) if name.startswith("index")):
            size = read(cache, "size")
            if read(cache, "type") != "Instruction" and size.endswith("K") and int(size[:-1]) >= 16:
                sizes[int(read(cache, "level"))] = int(size[:-1]) << 10
    except (OSError, ValueError):
        return {}
    return sizes
