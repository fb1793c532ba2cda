"""The table of models. A model stands for a C function: it reads what that would read, then does what it does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Model: TypeAlias = Callable[..., Any]  # called with the interpreter, the function, and the function's arguments
M = TypeVar("M", bound=Model)

MODELS: dict[int, Model] = {}
_modelled: list[Any] = []  # so that the ids in the table stay theirs


def model(*functions: Any, table: dict[int, Model] = MODELS) -> Callable[[M], M]:
    def register(implementation: M) -> M:
        for function in functions:
            _modelled.append(function)
            table[id(function)] = implementation
        return implementation

    return register


def members(owners: Any, names: str) -> list[Any]:
    """What the classes or modules themselves define under these names. Not every version has every name."""
    owners = owners if isinstance(owners, tuple | list) else [owners]
    return [vars(owner)[name] for owner in owners for name in names.split() if name in vars(owner)]
