"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import TypeAlias

Scalar: TypeAlias = "bool | int | float"


class DType(Enum):
    """Each member is named as in PyTorch; its value is its short name and its size in bytes."""

    bool = ("bool", 1)
    uint8 = ("u8", 1)
    int8 = ("i8", 1)
    int16 = ("i16", 2)
    int32 = ("i32", 4)
    int64 = ("i64", 8)
    float16 = ("f16", 2)
    bfloat16 = ("bf16", 2)
    float32 = ("f32", 4)
    float64 = ("f64", 8)

    def __init__(self, short_name: str, size: int) -> None:
        self.short_name = short_name
        self.size = size
        self.is_float = "f" in short_name
        self.is_half = self.is_float and size == 2
        self.is_signed = short_name not in ("bool", "u8")

    def __repr__(self) -> str:
        return self.short_name

    __str__ = __repr__
    __hash__ = object.__hash__

    @property
    def computed_as(self) -> DType:
        """The type in which arithmetic is done: the half types are for storage only."""
        return DType.float32 if self.is_half else self

    @property
    def lowest(self) -> Scalar:
        if self.is_float:
            return float("-inf")
        return -(1 << (8 * self.size - 1)) if self.is_signed else 0

    @property
    def highest(self) -> Scalar:
        if self.is_float:
            return float("inf")
        return 1 if self is DType.bool else (1 << (8 * self.size - self.is_signed)) - 1
