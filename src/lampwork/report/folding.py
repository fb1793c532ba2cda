"""Decides what a diagram shows: operators gathered into their kernels, and those folded into their modules."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lampwork.report.flow import Flow, Op
from lampwork.report.units import Unit

_MOST_WITH_VIEWS = 24  # operators. In a larger graph a view is only part of an edge.
_MOST_UNFOLDED = 26  # boxes in a diagram, short of which modules are shown open
_MOST_LOOSE = 4
_HEAVY = ("mm", "conv", "attention", "linear")


@dataclass(slots=True, eq=False)
class Group:
    """The operators of a kernel or an engine, or one other."""

    ops: list[Op]
    unit: Unit | None = None

    @property
    def module(self) -> str:
        heavy = [op for op in self.ops if any(word in op.label for word in _HEAVY)]
        return (heavy or self.ops)[-1].module


@dataclass(slots=True, eq=False)
class Module:
    path: str
    groups: list[Group] = field(default_factory=list)
    children: dict[str, Module] = field(default_factory=dict)

    @property
    def ops(self) -> list[Op]:
        return [op for group in self.all_groups() for op in group.ops]

    @property
    def is_list(self) -> bool:
        return bool(self.children) and all(map(str.isdecimal, self.children))

    def fold_loose_groups(self) -> None:
        """Where a module has many operators of its own beside its children, those of each file fold as a child does."""
        by_file = collections.defaultdict(list)
        for group in self.groups if self.children else ():
            if group.ops[0].kind != "input" and (origin := group.ops[-1].origin):
                by_file[f"({Path(origin.file).stem})"].append(group)
        for child in self.children.values():
            child.fold_loose_groups()
        for name, groups in by_file.items():
            if len(groups) > _MOST_LOOSE:
                self.children[name] = Module(f"{self.path}.{name}".lstrip("."), groups)
                self.groups = [group for group in self.groups if group not in groups]

    def all_groups(self) -> Iterator[Group]:
        yield from self.groups
        for child in self.children.values():
            yield from child.all_groups()

    def contents(self) -> list[Group | Module]:
        """One level down, past any module that is only a wrapper."""
        found: list[Group | Module] = list(self.groups)
        for child in self.children.values():
            inner = child.contents()
            is_wrapper = len(inner) == 1 or sum(group.ops[0].kind != "input" for group in child.all_groups()) < 2
            found += (inner if len(inner) == 1 else list(child.all_groups())) if is_wrapper else [child]
        return found

    def shown(self) -> list[Group | Module]:
        """Its contents, with as many levels unfolded as stay legible."""
        boxes = self.contents()
        # A list of layers says nothing until it is open.
        if len(opened := _opened(boxes, lambda module: module.is_list)) <= 2 * _MOST_UNFOLDED:
            boxes = opened
        while any(isinstance(box, Module) for box in boxes):
            opened = _opened(boxes, lambda _: True)
            if len(opened) > _MOST_UNFOLDED and len(boxes) > 1:
                break
            boxes = opened
        return boxes


def _opened(boxes: list[Group | Module], opens: Callable[[Module], bool]) -> list[Group | Module]:
    return [inner for box in boxes for inner in (box.contents() if isinstance(box, Module) and opens(box) else [box])]


class Folding:
    """Weights are never drawn, and views only in a small graph: an edge or a note stands for them."""

    def __init__(self, flow: Flow) -> None:
        self.is_compiled = any(op.units for op in flow.ops)
        shows_views = sum(op.kind in ("view", "operator") for op in flow.ops) <= _MOST_WITH_VIEWS
        self.sources: dict[Op, list[Op]] = {}  # for each drawn operator, the drawn ones that it reads
        self.weights: dict[Op, list[Op]] = {}
        self.stands_for: dict[Op, list[Op]] = collections.defaultdict(list)  # itself, and the views of it left out
        reached: dict[Op, list[Op]] = {}  # what reading an operator comes down to
        for op in flow.ops:
            read = list(dict.fromkeys(root for operand in op.operands for root in reached[operand]))
            is_plain_view = not shows_views or op.label.startswith("getitem") or all(r.kind == "weight" for r in read)
            if op.kind == "view" and (is_plain_view or not op.type):
                reached[op] = read[:1] if op.type else []
            elif self.is_compiled and op.kind == "operator" and not (read or op.units or op.results or shows_views):
                reached[op] = []  # a constant, which the kernels that read it have taken in
            else:
                reached[op] = [op] if op.type or op.kind != "input" else []
            for root in reached[op]:
                self.stands_for[root].append(op)
            if op in reached[op] and op.kind != "weight":
                self.sources[op] = [root for root in read if root.kind != "weight"]
                self.weights[op] = [root for root in read if root.kind == "weight"]
        self.users: dict[Op, list[Op]] = collections.defaultdict(list)
        for op, sources in self.sources.items():
            for source in sources:
                self.users[source].append(op)
        self.order = {op: number for number, op in enumerate(flow.ops)}
        self.groups = self._groups()

    def _groups(self) -> list[Group]:
        """A view, or an operator that was optimised away, goes in the first kernel that reads it."""
        homes: dict[Op, Unit | None] = {}
        for op in reversed(self.sources):
            near = op.units if op.units or op.kind == "input" else [homes[user] for user in self.users[op]]
            homes[op] = next((unit for unit in near if unit and unit.kind != "torch"), None)
        groups: dict[object, Group] = {}
        for op in self.sources:
            if op.kind != "input" or self.users[op] or any(other.results for other in self.stands_for[op]):
                groups.setdefault(homes[op] or op, Group([], homes[op])).ops.append(op)
        return list(groups.values())

    def modules(self) -> Module:
        """An input goes with the first operator that reads it, if it is saved, and otherwise at the top."""
        root = Module("")
        homes = {op: group.module for group in self.groups for op in group.ops}
        for group in self.groups:
            first, path = group.ops[0], group.module
            if first.kind == "input":
                path = homes[self.users[first][0]] if first.is_saved and first.origin and self.users[first] else ""
            module = root
            for name in path.split(".") if path else ():
                module = module.children.setdefault(name, Module(f"{module.path}.{name}".lstrip(".")))
            module.groups.append(group)
        root.fold_loose_groups()
        return root
