"""Packs findings into one HTML page. Users' text reaches it only as JSON, or escaped inside a diagram."""

from __future__ import annotations

import collections
import html
import json
import re
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from lampwork.ir.origin import Origin
from lampwork.partition import Block
from lampwork.report.advice import advice_for
from lampwork.report.collecting import without_collecting
from lampwork.report.diagram import Diagram, asset
from lampwork.report.excerpts import excerpt
from lampwork.report.findings import Account, Findings, Row
from lampwork.report.flow import Flow, captured_flow, flow_of, saved_positions
from lampwork.report.folding import Folding, Module
from lampwork.report.guards import grouped_guards, modules_of
from lampwork.report.memory import memory_of
from lampwork.report.passes import Pass
from lampwork.report.screen import format_screen, limits_line, timing_line
from lampwork.report.wording import printable

Thing = TypeVar("Thing", bound=Hashable)
Json = dict[str, Any]
_SCRIPTS = ("basics.js", "explorer.js", "sections.js", "search.js")


class _Numbers(dict[Thing, int], Generic[Thing]):
    """Numbers things as they are met."""

    def __missing__(self, thing: Thing) -> int:
        self[thing] = len(self)
        return self[thing]


@without_collecting()
def page_of(findings: Findings) -> str:
    # No "<" at all, so nothing in it can end the script element or start a comment.
    data = json.dumps(_Packer(findings).pack(), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    parts = {
        "title": html.escape(printable(findings.title)),
        "screen": html.escape(format_screen(findings)),
        "styles": asset("page.css") + asset("diagram.css"),
        "scripts": "\n".join(map(asset, _SCRIPTS)),
        "data": data,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], asset("page.html"))


class _Packer:
    """Things refer to each other by their positions in flat lists, so that the page can link across versions."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._lines: _Numbers[tuple[str, int]] = _Numbers()
        self._listings: _Numbers[str] = _Numbers()
        self._numbers: dict[object, int] = {}  # of operators, units and modules, for the diagrams
        self._tables: dict[str, list[Any]] = {name: [] for name in ("ops", "units", "rows", "flows", "scopes")}

    def pack(self) -> Json:
        findings = self._findings
        versions = list(map(self._version, findings.accounts))
        breaks = [{"why": why, "line": self._line(origin)} for why, origin in findings.graph_breaks]
        files: dict[str, set[int]] = collections.defaultdict(set)
        for file, line in self._lines:
            files[file].add(line)
        return {
            "title": findings.title,
            "timing": timing_line(findings),
            "costs": [
                *[str(findings.costs.shares)] * bool(findings.seconds),
                findings.costs.repayment(),
                *findings.costs.fallbacks(),
            ],
            "limits": limits_line(findings),
            "seconds": findings.whole,
            "route": findings.route,
            "breaks": breaks,
            "compiling": findings.compile_seconds,
            "advice": advice_for(findings),
            "versions": versions,
            "lines": list(self._lines),
            "files": [{"path": file, "lines": excerpt(file, lines)} for file, lines in files.items()],
            "listings": list(self._listings),
            **self._tables,
        }

    def _add(self, table: str, entry: Any, thing: object = None) -> int:
        self._tables[table].append(entry)
        number = len(self._tables[table]) - 1
        if thing is not None:
            self._numbers[thing] = number
        return number

    def _line(self, origin: Origin | None) -> int | None:
        return self._lines[origin.file, origin.line] if origin else None

    def _version(self, account: Account) -> Json:
        version = account.version
        rows = list(map(self._row, account.rows))
        flows = [flow_of(version, pass_) for pass_ in account.passes]
        units = [self._numbers[unit] for pass_ in account.passes for unit in pass_.units]
        return {
            "capture": version.capture + ", dynamic" * version.dynamic,
            "shapes": version.shapes,
            "calls": version.calls,
            "kernels": version.kernels,
            "compiling": version.compile_seconds,
            "saved": version.saved_bytes,
            "why": account.why,
            "ran": account.ran,
            "rows": rows,
            "flows": [self._flow(flow, account) for flow in (captured_flow(version), *flows) if flow],
            "units": units,
            "memory": memory_of(account.passes, saved_positions(version)),
            "partition": [step for pass_ in account.passes for step in self._partition(pass_)],
            "guards": grouped_guards(version),
            "modules": [*modules_of(version).items()],
        }

    def _row(self, row: Row) -> int:
        first, number = row.units[0], len(self._tables["rows"])
        rate = row.rate(self._findings.limits)
        entry = {
            "name": row.name,
            "kind": row.kind,
            "pass": row.pass_name,
            "version": row.version - 1,
            "units": [self._add("units", {"row": number, "seconds": unit.seconds}, unit) for unit in row.units],
            "seconds": row.seconds,
            "launches": row.launches,
            "laps": first.laps if first.loops else None,
            "operation": "OP" if first.is_integer else "FLOP",
            "speed": rate.speed,
            "ofLimit": rate.of_limit,
            "limitShare": round(rate.share, 3),
            "flops": first.flops,
            "bytes": first.bytes,
            "reason": first.reason,
            "listings": {language: self._listings[_compact(text)] for language, text in first.listings().items()},
        }
        return self._add("rows", entry)

    def _flow(self, flow: Flow, account: Account) -> int:
        number, folding, ops = len(self._tables["flows"]), Folding(flow), self._tables["ops"]
        for op in flow.ops:
            line = None if op.kind in ("input", "weight") and not op.is_saved else self._line(op.origin)
            units = [self._numbers[unit] for unit in op.units]
            # As a list, since there may be thousands. `basics.js` names the fields.
            self._add("ops", [number, op.label, op.code, op.type, line, op.module, units, op.is_saved, None, None], op)
        for op in flow.ops:
            # One that isn't drawn is found at the operator that it is a view of, or else at one that reads it.
            for same in folding.stands_for[op] if op in folding.sources else ():
                ops[self._numbers[same]][-1] = self._numbers[op]
            for weight in folding.weights.get(op, ()):
                for same in folding.stands_for[weight]:
                    ops[self._numbers[same]][-1] = self._numbers[op]
        top = self._scope(folding.modules(), None, Diagram(folding, self._numbers.get))
        return self._add("flows", {"name": flow.name, "version": account.number - 1, "top": top})

    def _scope(self, module: Module, parent: int | None, diagram: Diagram) -> int:
        """A diagram of the module, and one of each module that is folded in it."""
        entry: Json = {"path": module.path, "parent": parent, "flow": len(self._tables["flows"])}
        number, shown = self._add("scopes", entry, module), module.shown()
        for box in shown:
            if isinstance(box, Module):
                self._scope(box, number, diagram)
            else:
                for op in box.ops:
                    self._tables["ops"][self._numbers[op]][-2] = number
        entry["svg"] = diagram.draw(shown)
        return number

    def _partition(self, pass_: Pass) -> list[Json]:
        """Blocks, and between them runs of PyTorch's operators."""
        pieces: list[Json] = []
        for part in pass_.parts:
            by_step = collections.defaultdict(list)
            for unit in part.units.all:
                by_step[unit.step].append(self._numbers[unit])
            for at, units in by_step.items():
                step, seconds = part.program.steps[at], part.steps[at] if part.steps else 0.0
                if isinstance(step, Block):
                    engine = part.units.backends[at]
                    where = engine if step.device.type == "cpu" else f"{engine} on {step.device}"
                    pieces.append({"pass": pass_.name, "where": where, "operators": len(step.operators)})
                elif not pieces or pieces[-1]["where"] != "PyTorch":
                    pieces.append({"pass": pass_.name, "where": "PyTorch", "operators": 0})
                piece = pieces[-1]
                piece["operators"] += not isinstance(step, Block)
                piece["units"], piece["seconds"] = piece.get("units", []) + units, piece.get("seconds", 0) + seconds
        return pieces


def _compact(listing: str) -> str:
    """Without the assembler's directives for debuggers and linkers, and with a kernel's long name cut short."""
    listing = re.sub(r"^\s*\.(?:cfi_\w+|p2align|file|type|size|globl|ident|section)\b.*\n", "", listing, flags=re.M)
    return re.sub(r"(?<=lampwork_kernel_)[0-9a-f]+(?=[0-9a-f]{4}\b)", "", listing)
