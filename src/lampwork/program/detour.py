"""Where a program's calls go while `torch.profiler` or `lampwork.explain` is watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

Run = Callable[..., tuple[Any, ...]]

# One entry for each explanation in progress. A program tests this and the profiler's flag, and pays nothing more.
observers: list[Any] = []


class Detour:
    """`reassemble(blocks, after_step=...)` gives a twin of the program, which takes no detour itself."""

    def __init__(self, reassemble: Callable[..., Any], blocks: Any) -> None:
        self.reassemble, self.blocks = reassemble, blocks
        # The front end sets this, since naming kernels takes more of the compiler than a program has.
        self.choose: Callable[[Detour], Run] | None = None
        self.twins: dict[object, Any] = {}

    def line(self, name_of: Callable[[object], str], parameters: list[str]) -> str:
        """The first statement of the program's function."""
        is_watched = f"{name_of(profiler)}._is_profiler_enabled or {name_of(observers)}"
        return f"if {is_watched}: return {name_of(self)}({', '.join(parameters)})"

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return (self.choose or Detour.plain)(self)(*inputs)

    def plain(self) -> Run:
        if None not in self.twins:
            self.twins[None] = self.reassemble(self.blocks, after_step=lambda: None).run
        run: Run = self.twins[None]
        return run
