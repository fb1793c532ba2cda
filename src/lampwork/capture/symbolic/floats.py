"""Operators whose float operand changes from call to call. It reaches the program as a tensor without dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _scaled(operand: Any, factor: Any) -> Any:
    return operand if type(factor) is int and factor == 1 else operand * factor


_FORMS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": torch.mul,
    "div": torch.div,
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "lerp": torch.lerp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    **{name: getattr(torch, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "clamp_min", "clamp_max")},
}


def form_with_tensors(op: Any, operand: Any) -> Callable[..., Any] | None:
    """The same arithmetic with tensors for numbers. In half precision a number is kept wider than any tensor."""
    is_wide = isinstance(operand, torch.Tensor) and operand.dtype in (torch.float32, torch.float64)
    return _FORMS.get(op.overloadpacket.__name__) if is_wide else None
