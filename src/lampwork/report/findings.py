"""Everything that an explanation found, as plain data for the text and the page."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lampwork.capture.domain import as_written
from lampwork.ir.dtypes import DType
from lampwork.ir.origin import Origin
from lampwork.report.collecting import without_collecting
from lampwork.report.limits import Limits
from lampwork.report.passes import Calls, Pass, backward_pass, forward_pass
from lampwork.report.units import Unit
from lampwork.report.wording import without_folders
from lampwork.runtime.costs import Costs, Shares
from lampwork.text import figure

if TYPE_CHECKING:
    from lampwork.building.version import GraphBreak, Version

_STAGES = ("capture", "lowering", "passes", "schedule", "codegen", "cache")
IN_CACHE = 1.1  # a kernel that moves its bytes this much faster than main memory can finds them in a cache


class Rate(NamedTuple):
    speed: str = ""
    share: float = 0.0  # of the machine's limit
    is_of_bytes: bool = False

    @property
    def of_limit(self) -> str:
        return "in cache" if self.is_of_bytes and self.share > IN_CACHE else f"{self.share:.0%}" * bool(self.share)


@dataclass(frozen=True, slots=True)
class Row:
    """The launches of one kernel in a pass, or the calls of one operator."""

    version: int
    pass_name: str
    units: list[Unit]

    @property
    def name(self) -> str:
        return self.units[0].name

    @property
    def kind(self) -> str:
        return self.units[0].kind

    @property
    def seconds(self) -> float:
        return sum(unit.seconds or 0.0 for unit in self.units)

    @property
    def launches(self) -> int:
        return sum(unit.laps for unit in self.units)

    @property
    def origin(self) -> Origin | None:
        return next((origin for unit in self.units for origin in unit.origins), None)

    def per_second(self) -> tuple[float, float]:
        """Floating-point operations, and bytes."""
        flops, moved = sum(unit.flops for unit in self.units), sum(unit.bytes for unit in self.units)
        return (flops / self.seconds, moved / self.seconds) if self.seconds else (0.0, 0.0)

    def rate(self, limits: Limits | None) -> Rate:
        """The speed by whichever of the machine's two limits it is nearer to."""
        flops, moved = self.per_second()
        if limits is None or not moved or (launch := self.units[0].launch) is None:
            return Rate()
        if self.units[0].is_integer and moved / limits.bytes < 0.5:  # the limit of floats doesn't bind it
            return Rate(f"{figure(flops / 1e9)} GOP/s")
        is_double = launch.kernel.core is not None and launch.kernel.core.operands[0].dtype is DType.float64
        of_flops, of_bytes = flops * (1 + is_double) / limits.flops, moved / limits.bytes
        if flops and not of_flops < of_bytes <= IN_CACHE:
            return Rate(f"{figure(flops / 1e9)} GFLOP/s", of_flops)
        return Rate(f"{figure(moved / 1e9)} GB/s", of_bytes, is_of_bytes=True)


@dataclass(slots=True)
class Account:
    """Of one version."""

    number: int
    version: Version
    passes: list[Pass]
    rows: list[Row]

    @property
    def ran(self) -> bool:
        return any(part.steps for pass_ in self.passes for part in pass_.parts)

    @property
    def why(self) -> str:
        return without_folders(why_compiled(self.version))


def why_compiled(version: Version) -> str:
    """For one of Dynamo's, which piece of the call it is and which guard failed: all of those have one `reason`."""
    provenance = version.provenance
    if not (provenance and provenance.piece):
        return version.reason
    again = f", again: {as_written(provenance.recompiled)}" if provenance.recompiled else ""
    return provenance.piece + again + "".join(version.fallbacks)


@without_collecting()
def account_of(number: int, version: Version, calls: Calls) -> Account:
    passes = [pass_ for make in (forward_pass, backward_pass) if (pass_ := make(version, calls))]
    rows: dict[tuple[str, str], Row] = {}
    for pass_ in passes:
        for unit in pass_.units:
            rows.setdefault((pass_.name, unit.name), Row(number, pass_.name, [])).units.append(unit)
    return Account(number, version, passes, list(rows.values()))


@dataclass
class Findings:
    title: str
    accounts: list[Account]
    other_breaks: Sequence[GraphBreak] = ()  # met during the explanation, whether or not they end a graph
    limits: Limits | None = None
    # Of a typical call, if any was made.
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    is_evaluating: bool = False  # the model is a module in evaluation mode
    costs: Costs = field(default_factory=Costs)
    notes: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @functools.cached_property
    def rows(self) -> list[Row]:
        """The slowest first."""
        return sorted((row for account in self.accounts for row in account.rows), key=lambda row: -row.seconds)

    @property
    def program_seconds(self) -> float:
        return sum(pass_.seconds for account in self.accounts for pass_ in account.passes)

    def share(self, seconds: float) -> float:
        return seconds / self.whole

    @functools.cached_property
    def whole(self) -> float:
        """What shares are of. The clocks between kernels can make those add up to more than a call without them."""
        return max(self.seconds, sum(row.seconds for row in self.rows), 1e-12)

    def shares(self) -> Shares:
        left = sum(row.seconds for row in self.rows if row.kind == "torch")
        return Shares(self.share(sum(row.seconds for row in self.rows) - left), self.share(left))

    @property
    def graph_breaks(self) -> list[GraphBreak]:
        """One for each line."""
        versions = sorted((account.version for account in self.accounts), key=lambda version: -version.calls)
        ends = [
            (why + v.cut_cost, origin) for v in versions if v.provenance for why, origin in v.provenance.graph_breaks
        ]
        by_line = {str(origin or why): (why, origin) for why, origin in reversed([*ends, *self.other_breaks])}
        return sorted(by_line.values(), key=lambda end: (end[1].file, end[1].line) if end[1] else ("", 0))

    @property
    def handed_over(self) -> str:
        """Why our own capture gave calls to Dynamo, if it did."""
        reasons = [a.version.cause for a in self.accounts if a.version.capture == "dynamo"]
        return without_folders(reasons[0]) if reasons and reasons[0] != "first call" else ""

    @property
    def route(self) -> str:
        captures = {account.version.capture for account in self.accounts}
        if not captures:
            return "nothing was compiled"
        through = f"Dynamo, as {self.handed_over}" if self.handed_over else "Dynamo, through torch.compile"
        return ", and then ".join(["Lampwork's own"] * ("native" in captures) + [through] * ("dynamo" in captures))

    @property
    def left_to_torch(self) -> list[Row]:
        """A row for each operator, over all the versions."""
        merged: dict[str, Row] = {}
        for row in self.rows:
            if row.kind == "torch":
                merged.setdefault(row.name, Row(row.version, row.pass_name, [])).units.extend(row.units)
        return list(merged.values())

    @property
    def compile_seconds(self) -> dict[str, float]:
        """By stage. What no stage of the compiler accounts for is the capture's, with any differentiation."""
        stages: dict[str, float] = collections.Counter(dict.fromkeys(_STAGES, 0.0))  # type: ignore[assignment]
        for account in self.accounts:
            for built in account.version.built:
                stages.update(built.program.seconds)
        stages["capture"] = max(sum(a.version.compile_seconds for a in self.accounts) - sum(stages.values()), 0.0)
        trains = any(account.version.backward_graph is not None for account in self.accounts)
        return {name + " and autodiff" * (trains and name == "capture"): t for name, t in stages.items() if t}
