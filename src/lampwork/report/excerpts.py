"""The parts of a source file that a page shows. It holds no more of the user's code than it needs."""

from __future__ import annotations

import linecache
from collections.abc import Iterable

from lampwork.report.wording import clipped

_CONTEXT, _LONGEST_LINE = 1, 400


def excerpt(file: str, numbers: Iterable[int]) -> list[tuple[int, str]]:
    """The lines with those numbers, their neighbours, and the first lines of the definitions that they are in."""
    text = linecache.getlines(file)
    wanted = set(numbers)
    shown = set(wanted)
    for number in filter(lambda number: 0 < number <= len(text), wanted):
        headers = _headers(text, number)
        shown.update(headers, range(max(number - _CONTEXT, *headers[:1], 1), number))
        for after in range(number + 1, min(number + _CONTEXT, len(text)) + 1):
            if text[after - 1].strip() and _indent(text[after - 1]) < _indent(text[number - 1]):
                break
            shown.add(after)
    lines = [(n, text[n - 1].rstrip() if 0 < n <= len(text) else "(no source)") for n in sorted(shown)]
    return [(n, clipped(line, _LONGEST_LINE)) for n, line in lines if line or n in wanted or {n - 1, n + 1} <= shown]


def _headers(text: list[str], number: int) -> list[int]:
    """The innermost first."""
    headers, depth = [], _indent(text[number - 1])
    while depth and (number := number - 1):
        line = text[number - 1]
        if line.lstrip().startswith(("def ", "async def ", "class ")) and _indent(line) < depth:
            headers.append(number)
            depth = _indent(line)
    return headers


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
