"""Where in the user's program a piece of work comes from."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Origin:
    file: str
    line: int
    module: str = ""  # the dotted path of the innermost nn.Module that was running
    # The path and class of every module that was running, outermost first.
    callers: tuple[tuple[str, type], ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
