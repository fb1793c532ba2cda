"""Merges independent groups with equal loops. A launch costs microseconds, however little the kernel does."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from lampwork.ir.index import Axis, estimate, product
from lampwork.ir.loops import Buffer, substituting
from lampwork.schedule.groups import Group, volume

# Below this many elements a kernel's time is that of its launch.
_SMALL = 1 << 16
_MOST_STATEMENTS = 16


def merge_siblings(groups: Sequence[Group], needs: Mapping[Group, set[Group]]) -> list[Group]:
    """Takes groups in an order in which they can run. Each joins an earlier one that comes after all that it needs."""
    merged: list[Group] = []
    place: dict[Group, int] = {}
    latest: dict[Hashable, int] = {}
    for group in groups:
        ready = max([place[needed] + 1 for needed in needs.get(group, ())], default=0)
        host = latest.get(key := _loops(group), -1)
        if host >= ready and _worth_merging(merged[host], group):
            place[group], merged[host] = host, _joined(merged[host], group)
        else:
            place[group] = latest[key] = len(merged)
            merged.append(group)
    return merged


def _loops(group: Group) -> Hashable:
    if group.sealed:
        return group
    return tuple([axis.extent for axis in group.outer]), frozenset(s.inner for s in group.statements if s.inner)


def _worth_merging(host: Group, guest: Group) -> bool:
    if len(host.statements) + len(guest.statements) > _MOST_STATEMENTS:
        return False
    elements = estimate(volume(guest.outer)) * max(estimate(volume(s.inner)) for s in guest.statements)
    return elements <= _SMALL or bool(_whole_reads(host, elements) & _whole_reads(guest, elements))


def _whole_reads(group: Group, elements: int) -> set[tuple[Buffer, Hashable]]:
    """The reads that are as large as the kernel, spelled so that equal ones of two groups look equal."""
    rename = substituting({axis: Axis(f"i{number}", axis.extent) for number, axis in enumerate(group.outer)})
    return {(e.buffer, rename(e)) for e in group.loaded() if estimate(product(e.buffer.shape)) >= elements}


def _joined(host: Group, guest: Group) -> Group:
    rename = substituting(dict(zip(guest.outer, host.outer)))
    statements = host.statements + [statement.rewritten(rename) for statement in guest.statements]
    origins = list(dict.fromkeys(host.origins + guest.origins))
    return Group(host.outer, statements, None, origins, updates=host.updates | guest.updates)
