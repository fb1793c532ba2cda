"""A block that something other than our CPU code runs: an engine, or kernels on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from lampwork.ir.index import Symbol


class Executable(Protocol):
    @property
    def name(self) -> str:
        """Of what runs it, such as "onnxruntime" or "triton"."""

    @property
    def symbols(self) -> Sequence[Symbol]:
        """Those whose values a call needs."""

    @property
    def launches(self) -> int:
        """How many kernels, or engines, a call starts."""

    def __call__(self, sizes: tuple[int, ...], *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Takes a value for each symbol and a tensor for each of the block's inputs, laid out as its spec says.

        Returns a fresh tensor for each output, likewise, and makes the block's writes to its inputs. If a check
        fails it raises `CheckFailed`, before any write. Several threads may be calling at once.
        """
