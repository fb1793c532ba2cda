"""What compiling has cost a callable, and what it has bought."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from lampwork.text import counted, duration


class Shares(NamedTuple):
    """Of a call's time. The rest is guards, Python, and code that isn't compiled."""

    kernels: float
    operators: float  # those that a program leaves to PyTorch

    def __str__(self) -> str:
        rest = max(1 - self.kernels - self.operators, 0)
        operators = f"{self.operators:.0%} in operators left to PyTorch, " if self.operators else ""
        return f"{self.kernels:.0%} in our kernels, {operators}{rest:.0%} in guards, Python and uncompiled code"


class Race(NamedTuple):
    """The seconds of the same call, made both ways."""

    compiled: float
    eager: float


@dataclass(slots=True)
class Costs:
    stalled: float = 0.0  # seconds that calls have spent capturing and compiling, for versions kept or not
    uncompiled: Counter[str] = field(default_factory=Counter)  # calls, or parts of one, that ran in PyTorch, by why
    shares: Shares | None = None
    race: Race | None = None  # only `explain` can make a call twice

    def fallbacks(self) -> list[str]:
        return [f"{counted(count, 'call')} ran in PyTorch, as {why}" for why, count in self.uncompiled.most_common()]

    def repayment(self) -> str:
        stall = f"compiling has stalled calls for {duration(self.stalled)}"
        if self.race is None:
            return stall
        speed = f"{self.race.eager / self.race.compiled:.2f}x eager's speed"
        if (gain := self.race.eager - self.race.compiled) <= 0:
            return f"{stall}, which is never repaid at {speed}"
        return f"{stall}, repaid after {counted(math.ceil(self.stalled / gain), 'call')} at {speed}"
