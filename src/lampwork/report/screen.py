"""A report as one screen of text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from lampwork.report.advice import advice_for
from lampwork.report.findings import Account, Findings, Row
from lampwork.report.passes import BACKWARD
from lampwork.report.wording import clipped, place, printable
from lampwork.text import aligned, counted, duration, figure, size

_WIDTH, _INDENT = 118, 14
# The most lines that each section takes.
_VERSIONS, _BREAKS, _OPERATORS, _KERNELS, _TIPS = 5, 4, 4, 8, 3


def timing_line(findings: Findings) -> str:
    if not findings.seconds:
        return "not timed"
    text = f"{duration(findings.seconds)} a call"
    if findings.backward_seconds:
        text += f" (forward {duration(findings.forward_seconds)}, backward {duration(findings.backward_seconds)})"
    return text + (f" on {counted(findings.limits.threads, 'thread')}" if findings.limits else "")


def limits_line(findings: Findings) -> str:
    if (limits := findings.limits) is None:
        return ""
    return f"this machine's limits are {figure(limits.flops / 1e9)} GFLOP/s and {figure(limits.bytes / 1e9)} GB/s"


def format_screen(findings: Findings) -> str:
    stages = findings.compile_seconds
    compiling = ", ".join(f"{name} {seconds:.2f}" for name, seconds in stages.items())
    breaks = [f"{place(origin)}  {why}".strip() for why, origin in findings.graph_breaks]
    sections = {
        "Time": [timing_line(findings), *[str(findings.costs.shares)] * bool(findings.seconds)],
        "Payback": _wrapped(findings.costs.repayment()),
        "Capture": [*_wrapped(findings.route)[:2], *_some(findings.costs.fallbacks(), _BREAKS)],
        "Versions": _versions(findings.accounts),
        "Graph breaks": _some(breaks, _BREAKS),
        "In PyTorch": _some(aligned([_operator(row, findings) for row in findings.left_to_torch], "<>><<"), _OPERATORS),
        "Compile time": _wrapped(f"{sum(stages.values()):.2f} s: {compiling}" if stages else ""),
        "Slowest": _slowest(findings),
        "Try next": advice_for(findings)[:_TIPS],
    }
    lines = [findings.title, ""]
    for heading, body in sections.items():
        body = [line for tip in body for line in _wrapped(tip, "- ")] if heading == "Try next" else body or ["none"]
        lines += [f"{'' if at else heading:{_INDENT}}{line}" for at, line in enumerate(body)]
    return "\n".join(clipped(printable(line).replace("\n", " ").rstrip(), _WIDTH) for line in lines)


def _versions(accounts: Sequence[Account]) -> list[str]:
    """Those that were timed are starred, and never left out for others."""
    shown = sorted(accounts, key=lambda account: not account.ran)[:_VERSIONS]
    shown.sort(key=lambda account: account.number)
    lines = []
    for head, account in zip(aligned(list(map(_version, shown)), "><<>>>"), shown):
        why = textwrap.wrap(account.why, max(_WIDTH - _INDENT - len(head) - 2, 30), max_lines=2, placeholder=" ...")
        lines += [f"{' ' * len(head) if at else head}  {text}" for at, text in enumerate(why)]
    return lines + [f"and {len(accounts) - len(shown)} more"] * (len(accounts) > len(shown))


def _version(account: Account) -> list[str]:
    version = account.version
    return [
        f"{'*' * account.ran}{account.number}",
        version.capture,
        clipped(version.shapes, 24) or "dynamic" * version.dynamic,
        counted(version.calls, "call") if version.calls else "",
        counted(version.kernels, "kernel"),
        f"saves {size(version.saved_bytes)}" if version.saved_bytes else "",
    ]


def _operator(row: Row, findings: Findings) -> list[str]:
    time = f"{duration(row.seconds)}, {findings.share(row.seconds):.0%}" if row.seconds else ""
    return [clipped(row.name, 40), f"x{len(row.units)}", time, place(row.origin), row.units[0].reason]


def _slowest(findings: Findings) -> list[str]:
    rows = [row for row in findings.rows if row.kind != "torch" and row.seconds]
    if not rows:
        return ["no kernel was timed"]
    table = [["kernel", "", "", "time", "share", "speed", "of limit", "line"]]
    for row in rows[:_KERNELS]:
        rate = row.rate(findings.limits)
        times = [f"x{row.launches}", duration(row.seconds), f"{findings.share(row.seconds):.0%}"]
        direction = "bwd" * (row.pass_name == BACKWARD)
        table.append([clipped(row.name, 32), direction, *times, rate.speed, rate.of_limit, place(row.origin)])
    rest = rows[_KERNELS:]
    others = f"{len(rest)} more take {duration(sum(row.seconds for row in rest))}" if rest else ""
    footer = "; ".join(filter(None, [others, limits_line(findings)]))
    return [*aligned(table, "<<>>>>><"), *[f"({footer})"] * bool(footer)]


def _some(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]


def _wrapped(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH - _INDENT, initial_indent=bullet, subsequent_indent=" " * len(bullet))
