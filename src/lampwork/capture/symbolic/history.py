"""What earlier captures of one callable saw, which decides the sizes and numbers that become symbols."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_REMEMBERED_CAPTURES = 8


class History:
    def __init__(self) -> None:
        self._seen: dict[Any, deque[Any]] = {}
        self.underivable: dict[Any, str] = {}  # by line and operator, why PyTorch must differentiate it
        self.fixes_transforms = False  # one of `torch.func`'s has failed at symbolic sizes
        self.changing: set[Any] = set()  # the lines that have read different integers out of tensors

    def note_derivatives(self, assumptions: dict[Any, Any]) -> None:
        """An operator whose derivative keeps fixing other sizes is cut out, so that it doesn't fix the model's."""
        for place, assumption in assumptions.items():
            if any(earlier != assumption for earlier in self.observe(("derivative", place), assumption)):
                self.underivable[place] = "its derivative needs fixed sizes, and they keep changing"

    def observe(self, place: Any, value: Any) -> tuple[Any, ...]:
        """Notes what a place holds in this capture, and gives what it held in the last few."""
        seen = self._seen.setdefault(place, deque(maxlen=_REMEMBERED_CAPTURES))
        earlier = tuple(seen)
        seen.append(value)
        return earlier


@dataclass(frozen=True, slots=True)
class CaptureOptions:
    """For one capture."""

    history: History = field(default_factory=History)
    allows_symbols: bool = True  # at all, so for the dimensions that the user marked
    follows_numbers: bool = False  # a Python number that differs from an earlier capture's becomes a symbol
    follows_sizes: bool = False  # so does such a size
    follows_state: bool = False  # so do both, outside the arguments
    frees_arguments: bool = False  # so does every size of a tensor among the arguments
    follows_data: bool = True  # so does a size that depends on data, whatever `allows_symbols` says
    marked: Mapping[str, Any] = field(default_factory=dict)  # by path, the dimensions that must be symbols
    runs_loops: bool = False  # the graph may hold our own operators for loops, which only the CPU's back end lowers
    # By id and shape, the dimensions that were symbols in the tensors that a call's last segments carried on.
    carried: dict[Any, list[int]] = field(default_factory=dict)
    freezes: bool = False  # the program may keep copies of the weights
    backups: list[Any] | None = None  # if given, it gains each old tensor that is written, with its earlier contents
