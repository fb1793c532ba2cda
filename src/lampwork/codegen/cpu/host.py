"""Asks this processor what it can run, without loading LLVM, which would be a third of a saved model's start."""

from __future__ import annotations

import ctypes

from lampwork.system import system

# void cpuid(uint32 leaf, uint32 *eax_ebx_ecx_edx, uint32 subleaf)
_CPUID = bytes.fromhex("53 89f8 89d1 0fa2 8906 895e04 894e08 89560c 5b c3")
# uint32 xgetbv(void): the registers that the operating system preserves
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
# By leaf, subleaf and register, each feature's bit.
_FEATURE_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"xsave": 27, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED + 1, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6},
}
_REGISTERS_NEEDED = {"avx": 0x06, "avx512": 0xE6, "amx": 0x60000}


def feature_bit(name: str) -> tuple[int, ...]:
    """Its leaf, subleaf, register and bit in `cpuid`, and the bits that it needs of `xgetbv`."""
    [place] = [(*where, bits[name]) for where, bits in _FEATURE_BITS.items() if name in bits]
    return *place, max([needed for prefix, needed in _REGISTERS_NEEDED.items() if name.startswith(prefix)], default=0)


def x86_features() -> set[str]:
    """By LLVM's names. Raises `OSError` where a process may not make code."""
    memory = system.code_memory(len(_CPUID + _XGETBV))
    memory.seal(_CPUID + _XGETBV)

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        system.function_at(memory.address, None)(ctypes.c_uint32(leaf), registers, ctypes.c_uint32(subleaf))
        return list(registers)

    features = set()
    for (leaf, subleaf, register), bits in _FEATURE_BITS.items():
        if cpuid(leaf & _EXTENDED)[0] >= leaf and (not subleaf or cpuid(leaf)[0] >= subleaf):
            word = cpuid(leaf, subleaf)[register]
            features |= {name for name, bit in bits.items() if word >> bit & 1}
    preserved = system.function_at(memory.address + len(_CPUID), ctypes.c_uint32)() if "xsave" in features else 0
    lost = tuple(prefix for prefix, needed in _REGISTERS_NEEDED.items() if preserved & needed != needed)
    if "amx-tile" in features and not system.enable_amx():
        lost += ("amx",)
    return {name for name in features if not name.startswith(lost)}
