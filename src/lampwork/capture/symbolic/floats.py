"""Operators whose float operand changes from call to call. It reaches the program as a tensor without dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lampwork import _torch
from lampwork.capture.symbolic.numbers import Numbers

_WIDE = (torch.float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)


def _scaled(operand: Any, factor: Any) -> Any:
    return operand if type(factor) is int and factor == 1 else operand * factor


def _subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    """Eager may negate the factor and add, which differs in the sign of a zero."""
    if (type(alpha) is int and alpha == 1) or not _torch.negates_factor_as_given():
        return x - _scaled(y, alpha)
    return x + y * -alpha


def _clamp(x: torch.Tensor, low: Any = None, high: Any = None) -> torch.Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _full(size: list[int], value: torch.Tensor, **options: Any) -> torch.Tensor:
    return value.new_empty(size).copy_(value)


_FORMS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": _subtract,
    "rsub": lambda x, y, alpha=1: _subtract(y, x, alpha),
    "mul": torch.mul,
    "div": torch.div,
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "lerp": torch.lerp,
    "clamp": _clamp,
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    **dict.fromkeys(["fill", "full_like"], lambda x, value, **options: torch.empty_like(x, **options).copy_(value)),
    "full": _full,
    "new_full": lambda x, size, value, **options: _full(size, value),
    "scalar_tensor": lambda value, **options: value.clone(),
    **{name: getattr(torch, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "clamp_min", "clamp_max")},
}
_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_WIDENED = frozenset(["add", "sub", "addcmul", "addcdiv", "lerp"])
_ARITHMETIC = frozenset(["add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv"])


def form_with_tensors(
    op: Any, args: tuple[Any, ...], result: torch.Tensor
) -> tuple[Callable[..., Any], torch.dtype] | None:
    """The same arithmetic with tensors for numbers, and the type in which eager takes those numbers."""
    name = op.overloadpacket.__name__
    if name not in _FORMS or result.device.type == "meta":
        return None
    form, dtype = _FORMS[name], result.dtype
    if name in _COMPARISONS:
        dtype = args[0].dtype
    if dtype in _WIDE:
        return _promoting_first(form, dtype) if name in _ARITHMETIC else form, dtype
    if dtype in _HALF and name in ("mul", "div") and isinstance(args[0], torch.Tensor):  # the number stays in float32
        return lambda x, y, **options: form(x.float(), y, **options).to(dtype), torch.float32
    if dtype in _HALF and name in _WIDENED and all(isinstance(x, torch.Tensor) and x.dtype is dtype for x in args[:2]):
        # As an optimizer's rate does. Only a sum on the CPU rounds its factor to the tensors' type first.
        return _widened(form, dtype), dtype if name in ("add", "sub") and result.is_cpu else torch.float32
    return None


def _widened(form: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    def wide(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) else value

    return lambda *args, **options: form(*map(wide, args), **{k: wide(v) for k, v in options.items()}).to(dtype)


def _promoting_first(form: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """Eager brings every operand to the result's type before any arithmetic. A form's steps would each choose one."""
    return lambda *args, **options: form(*[x.to(dtype) if isinstance(x, torch.Tensor) else x for x in args], **options)


def fits(numbers: Numbers, number: float, dtype: torch.dtype) -> bool:
    """Guards this too, as eager refuses to fill or clamp with a number that the type can't hold. NaN doesn't fit."""
    return bool(numbers.compute(float.__le__, numbers.compute(float.__abs__, number), torch.finfo(dtype).max))
