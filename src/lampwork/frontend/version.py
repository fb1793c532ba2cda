"""The record of one compiled version."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True, eq=False)
class Version:
    reason: str  # why it was compiled
    capture: Literal["native", "dynamo"]
    dynamic: bool = False
    calls: int = 0  # runs of its program
    compile_seconds: float = 0.0
    kernels: int = 0  # our kernel launches a call, those of its backward pass included
    torch_ops: tuple[str, ...] = ()  # the computing operators left to PyTorch
    saved_bytes: int = 0  # kept for the backward pass
