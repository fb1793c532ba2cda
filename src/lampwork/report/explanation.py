"""What `lampwork.explain` returns."""

from __future__ import annotations

import functools
import html
import os
from pathlib import Path
from typing import NamedTuple

from torch import fx

from lampwork.report.findings import Findings
from lampwork.report.screen import format_screen


class Graphs(NamedTuple):
    """One version's graphs, each a copy. None stands for one that it doesn't have."""

    captured: fx.GraphModule | None
    forward: fx.GraphModule | None
    backward: fx.GraphModule | None


class KernelTime(NamedTuple):
    """All the launches of one kernel in a call."""

    name: str
    launches: int
    seconds: float
    flops_per_second: float
    bytes_per_second: float
    is_backward: bool
    lines: tuple[str, ...]


class Report:
    """Prints as one screen, and displays as a page in a notebook."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @functools.cached_property
    def graphs(self) -> list[Graphs]:
        """For each version, in order."""
        from lampwork.report.modules import to_module

        versions = [account.version for account in self._findings.accounts]
        graphs = [(v.provenance.graph if v.provenance else None, v.forward_graph, v.backward_graph) for v in versions]
        return [Graphs(*[None if graph is None else to_module(graph) for graph in three]) for three in graphs]

    @property
    def kernels(self) -> list[KernelTime]:
        """Those that were timed, the slowest first."""
        return [
            KernelTime(
                row.name,
                row.launches,
                row.seconds,
                *row.per_second(),
                row.pass_name == "backward",
                tuple(dict.fromkeys(str(origin) for unit in row.units for origin in unit.origins)),
            )
            for row in self._findings.rows
            if row.kind == "kernel" and row.seconds
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs nothing else."""
        Path(path).write_text(self._page, encoding="utf-8")

    @functools.cached_property
    def _page(self) -> str:
        from lampwork.report.page import page_of

        return page_of(self._findings)

    def __repr__(self) -> str:
        return format_screen(self._findings)

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and scripts don't meet the notebook's.
        style = "width:100%;height:900px;border:1px solid #8884;border-radius:6px"
        page = html.escape(self._page)
        return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
