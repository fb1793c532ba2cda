"""Hooks and `retain_grad` on a result that another result is computed from, as a loss is from the logits."""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lampwork.errors import LampworkWarning


class Watched:
    """Autograd shows such a result only the gradient from outside the call. The rest must be shown to it here."""

    def __init__(self, result: torch.Tensor) -> None:
        self._result = weakref.ref(result)
        # The table that `register_hook` would make. It outlives the tensor.
        self._table: dict[int, Callable[..., Any]] = collections.OrderedDict()
        result._backward_hooks = self._table
        result.grad_fn._register_hook_dict(result)  # type: ignore[union-attr]

    def is_asked_for(self) -> bool:
        return bool(self._hooks()) or ((result := self._result()) is not None and result.retains_grad)

    def twin(self, value: torch.Tensor, *, is_also_used_outside: bool) -> torch.Tensor:
        """The result's value in a second run of the call, hooked so that the result sees what reaches it there."""
        twin: Any = torch.ops.aten.alias.default(value)
        for hook in self._hooks():
            twin.register_hook(hook)
        twin.register_hook(self._retain)
        if is_also_used_outside and self._hooks():
            warnings.warn(
                "A hook on a result of a compiled call gets its gradient in two parts: one from the result's uses "
                "outside the call, and one through another result. Compute that other result outside the call.",
                LampworkWarning,
                stacklevel=2,
            )
        return twin

    def _hooks(self) -> list[Callable[..., Any]]:
        """FSDP hooks every result, only to learn that the backward pass has begun, which any one of them tells it."""
        homes = ((hook, getattr(getattr(hook, "func", hook), "__module__", None)) for hook in self._table.values())
        return [hook for hook, home in homes if not str(home).startswith("torch.distributed.")]

    def _retain(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (result := self._result()) is not None and result.retains_grad:
            result.grad = gradient.clone() if result.grad is None else result.grad + gradient
