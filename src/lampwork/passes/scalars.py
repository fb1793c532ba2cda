"""Python numbers as the element types hold them."""

from __future__ import annotations

import math
import struct

from lampwork.ir.dtypes import DType, Scalar


def convert(value: Scalar, dtype: DType) -> Scalar | None:
    """The value as PyTorch would store it, or None if it is beyond the type's range."""
    if dtype is DType.bool:
        return bool(value)
    if not dtype.is_float:
        return int(value) if math.isfinite(value) and dtype.lowest <= value <= dtype.highest else None
    if dtype is DType.float64 or not math.isfinite(value):
        return float(value)
    try:
        rounded = _through("f", _sticky(value) if isinstance(value, int) else value)
        if dtype is DType.float16:
            rounded = _through("e", rounded)
    except OverflowError:
        return None
    if dtype is DType.bfloat16:
        [bits] = struct.unpack("<I", struct.pack("<f", rounded))
        [rounded] = struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))
    return rounded if math.isfinite(rounded) else None


def _through(code: str, value: float) -> float:
    rounded: float = struct.unpack(f"<{code}", struct.pack(f"<{code}", value))[0]
    return rounded


def _sticky(value: int) -> float:
    """A double that rounds to float32 as the integer does, where the nearest double would round it twice."""
    spare = max(abs(value).bit_length() - 53, 0)
    kept = abs(value) >> spare
    return math.copysign((kept | (kept << spare != abs(value))) << spare, value)
