"""How a backward pass draws the numbers that the forward pass drew."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lampwork.normal_form import TensorSpec

STATE_BYTES = torch.default_generator.get_state().numel()
STATE_SPEC = TensorSpec((STATE_BYTES,), (1,), torch.uint8, torch.device("cpu"))


def random_state() -> torch.Tensor:
    return torch.default_generator.get_state()


def draw_again(state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a random operator as it ran from that state, and leaves the generator as it is now."""
    state = state.clone()  # a saved-tensor hook may have given back a slice, which a generator can't read
    if any(argument.name == "generator" for argument in op._schema.arguments):
        return op(*args, **kwargs | {"generator": torch.Generator().set_state(state)})
    with drawing_from(state):
        return op(*args, **kwargs)


@contextlib.contextmanager
def drawing_from(state: torch.Tensor | None) -> Iterator[None]:
    """Within this the generator starts from the state, if there is one. Afterwards it is as it was before."""
    present = random_state()
    try:
        if state is not None:
            torch.default_generator.set_state(state)
        yield
    finally:
        torch.default_generator.set_state(present)
