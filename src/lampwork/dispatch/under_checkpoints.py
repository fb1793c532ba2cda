"""A compiled call inside `torch.utils.checkpoint`, for which there is no version yet.

The checkpoint runs its region twice, and both runs must save the same tensors, which a watched run and a compiled one
don't. So such calls show it none. They have versions of their own, which are checkpoints themselves. A call
that turns out to have effects must run exactly twice, so from then on it is left to the checkpoint and to PyTorch.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from lampwork import _torch
from lampwork.capture.gradients import checkpoints


def is_in_region() -> bool:
    hooks = _torch.top_saving_hooks()
    return (
        hooks is not None and torch.is_grad_enabled() and getattr(hooks[1], "__module__", "") == checkpoint.__module__
    )


class Regions:
    """Makes one function's calls. `compile_` gives what serves the calls of a function, from arguments and keywords."""

    def __init__(self, function: Callable[..., Any], compile_: Callable[[Callable[..., Any]], Callable[..., Any]]):
        def region(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return function(*args, **kwargs)

        self._function, self._region = function, region
        self._serve = compile_(lambda *args, **kwargs: checkpoint(region, args, kwargs, use_reentrant=False))
        self._hidden_from: weakref.WeakSet[Any] = weakref.WeakSet()  # checkpoints, whose second run must match
        checkpoints.has_effects[region] = False

    @property
    def has_effects(self) -> bool:
        return checkpoints.has_effects[self._region]

    def is_left_to_checkpoint(self) -> bool:
        return self.has_effects and _torch.current_checkpoint() not in self._hidden_from

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._hidden_from.add(_torch.current_checkpoint())
        with _outside_regions():
            result = self._function(*args, **kwargs) if self.has_effects else self._serve(args, kwargs)
        if self.has_effects:
            _have_run_again(result)
        return result


def _have_run_again(result: Any) -> None:
    """Saves one tensor with the checkpoint, and asks for it in the backward pass."""
    node: Any = torch.zeros((), device="cpu", requires_grad=True).exp().grad_fn
    tracked = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.grad_fn]

    def ask(gradient: Any) -> None:
        node._saved_result  # noqa: B018

    torch.autograd.graph.register_multi_grad_hook(tracked, ask, mode="any")


@contextlib.contextmanager
def _outside_regions() -> Iterator[None]:
    with contextlib.ExitStack() as popped:
        while is_in_region():
            popped.callback(_torch.push_saving_hooks, *_torch.top_saving_hooks())
            _torch.pop_saving_hooks()
        yield
