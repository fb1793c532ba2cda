"""Walks a graph in order, lowering what it can into one open block and leaving the rest to PyTorch.

A call that PyTorch must run goes before the open block, or closes it if it needs the block's values. Views float:
each block that uses one reads through it to its base, and where PyTorch or the caller needs one, PyTorch makes it
from the base, so that its strides and aliasing are eager's.
"""

from __future__ import annotations

import logging
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lampwork import normal_form
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Check, View, Write
from lampwork.ir.index import Formula, symbols
from lampwork.lowering import Call, Lowering, Unsupported, Value, lowering_of
from lampwork.lowering.value import expect
from lampwork.normal_form import TensorSpec
from lampwork.partition.drafts import Draft, stand_in
from lampwork.partition.draws import separate_draws
from lampwork.partition.layouts import is_readable, is_writable, storage_copies_read_directly
from lampwork.partition.numbers import TAKE_NUMBERS_AS_TENSORS, is_number, number_of
from lampwork.partition.policy import Policy
from lampwork.partition.steps import Block, Partition, TorchCall

_COPY_INTO = torch.ops.aten.copy_.default


def partition(graph: fx.Graph, policy: Policy | None = None) -> Partition:
    """Rewrites the graph in two ways: uses of a final `copy_` go to its placeholder, and draws are separated."""
    return _Cutter(graph, policy or Policy()).run()


@dataclass(frozen=True, slots=True)
class _FloatingView:
    base: fx.Node
    template: Value  # the view, of a stand-in for the base

    def of(self, base: Value) -> Value:
        op = self.template.node.op
        if self.template.is_empty:
            return base.view(self.template.shape, ())
        return base.view(self.template.shape, op.subscripts) if isinstance(op, View) else base


class _Cutter:
    def __init__(self, graph: fx.Graph, policy: Policy) -> None:
        self.policy = policy
        self.known = frozenset(symbols(i for node in graph.find_nodes(op="placeholder") for i in _indices(node)))
        self.blanks = separate_draws(graph, self.known)
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.copied_storages = storage_copies_read_directly(self.nodes)
        self.steps: list[Draft | TorchCall] = []
        self.open = Draft(torch.device("cpu"))
        self.computed_in: dict[fx.Node, Draft] = {}
        self.views: dict[fx.Node, _FloatingView] = {}
        self.numbers: set[fx.Node] = set()
        self.unmade: set[fx.Node] = set()  # the views, and tuples of views, that PyTorch has not been asked to make

    def run(self) -> Partition:
        writes = dict.fromkeys(self._final_writes())
        for write in writes:
            write.replace_all_uses_with(write.all_input_nodes[0])
        for node in self.nodes:
            if node.op.startswith("call_") and node not in writes:
                self._place(node)
        left = self._lower_writes(list(writes))
        self._close()
        for result in self.nodes[-1].all_input_nodes:
            self._provide(result)
        for write in left:
            self._leave_to_torch(write, "a write that we can't make")
        return Partition(self._finish())

    def _final_writes(self) -> list[fx.Node]:
        """The writes to inputs after which nothing is computed. Any other write runs in PyTorch, in its place."""
        writes = []
        for node in reversed(self.nodes):
            if node.target is _COPY_INTO and node.all_input_nodes[0].op == "placeholder":
                writes.append(node)
            elif node.op.startswith("call_") and _computes(node) and not self._is_size(node):
                break
        return writes[::-1]

    def _is_size(self, node: fx.Node) -> bool:
        spec = node.meta.get("spec")
        return isinstance(spec, int | Formula) and self.known.issuperset(symbols([spec]))

    def _place(self, node: fx.Node) -> None:
        if node in self.computed_in or node in self.views or self._is_size(node):
            return
        if node.target is operator.getitem and not node.users:
            return
        if is_number(node, self.numbers, self.known):
            self.numbers.add(node)
        if node in self.numbers or node in self.blanks:
            self.steps.append(TorchCall(node, computes=False))
            return
        try:
            if reason := self.policy.keeps(node):
                raise Unsupported(reason)
            if node.target is normal_form.check:
                self._lower_check(node)
            elif (lowering := lowering_of(node.target)) is None:
                raise Unsupported("no rule")
            elif lowering.is_view:
                self._float(node, lowering)
            else:
                self._lower(node, lowering)
        except Unsupported as reason:
            if _computes(node):
                logging.getLogger("lampwork.graph").info("%s runs in PyTorch: %s", node.target, reason)
            self._leave_to_torch(node, str(reason))

    # Our side

    def _lower(self, node: fx.Node, lowering: Lowering) -> None:
        call, results = self._call_for(node)
        expect(node not in self.copied_storages, "a result whose storage matters")
        expect(all(is_writable(call.specs[position], self.known) for position in results), "a result we can't store")
        self._open_on([*results.values(), *node.all_input_nodes])
        numbers = self.numbers if node.target in TAKE_NUMBERS_AS_TENSORS else set()
        args = [number_of(arg) if numbers and arg in numbers else self._argument(arg) for arg in node.args]
        values = lowering(call, args, self._keywords(node))
        for made in self.open.new_nodes(value for value in [*values, *call.conditions] if value is not None):
            if reason := self.policy.refuses(made, self.open.device):
                raise Unsupported(reason)
        origin = node.meta.get("origin")
        self.open.operators.append(node)
        self.open.checks += [Check(self.open.adopt(condition, origin), None) for condition in call.conditions]
        for position, result in results.items():
            value = values[position]
            assert value is not None
            self.open.adopt(value, origin)
            self.open.values[result] = value
            self.computed_in[result] = self.open

    def _open_on(self, nodes: list[fx.Node]) -> None:
        """Sees to it that the open block is on the device of these tensors."""
        devices = {spec.device for node in nodes if isinstance(spec := node.meta.get("spec"), TensorSpec)}
        expect(len(devices) <= 1, "tensors on several devices")
        for device in devices:
            expect(self.policy.serves(device), f"a tensor on {device}")
            if device != self.open.device:
                self._close()
                self.open.device = device

    def _float(self, node: fx.Node, lowering: Lowering) -> None:
        call, results = self._call_for(node)
        source = node.args[0]
        assert isinstance(source, fx.Node)
        specs = [source.meta.get("spec"), *[call.specs[position] for position in results]]
        expect(all(is_readable(spec, self.known) for spec in specs), "not an ordinary tensor")
        parent = self.views.get(source) or _FloatingView(source, stand_in(source.meta["spec"]))
        templates = lowering(call, [parent.template, *self._argument(node.args[1:])], self._keywords(node))
        for position, result in results.items():
            template = templates[position]
            assert template is not None
            self.views[result] = _FloatingView(parent.base, template)
        self.unmade.update([node, *results.values()])

    def _call_for(self, node: fx.Node) -> tuple[Call, dict[int, fx.Node]]:
        """Also gives the node that stands for each result that is used."""
        spec = node.meta.get("spec")
        if not isinstance(spec, tuple):
            return Call([spec], [0]), {0: node}
        expect(all(user.target is operator.getitem for user in node.users), "a tuple that is used whole")
        picks = [user for user in node.users if user.users]
        results: dict[Any, fx.Node] = {pick.args[1]: pick for pick in picks}
        expect(len(results) == len(picks), "a result that is picked twice")
        expect(all(isinstance(position, int) and position >= 0 for position in results), "a slice of results")
        return Call(spec, results), results

    def _keywords(self, node: fx.Node) -> dict[str, Any]:
        return {name: self._argument(value) for name, value in node.kwargs.items()}

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            spec = argument.meta.get("spec")
            return spec if not isinstance(spec, TensorSpec) and self._is_size(argument) else self._read(argument)
        if isinstance(argument, list | tuple):
            return [self._argument(item) for item in argument]
        expect(not isinstance(argument, complex | torch.Tensor), "an argument that only PyTorch knows")
        return argument

    def _read(self, node: fx.Node) -> Value:
        if view := self.views.get(node):
            return view.of(self.open.read(view.base))
        expect(is_readable(node.meta.get("spec"), self.known), "not an ordinary tensor")
        return self.open.read(node)

    def _lower_check(self, node: fx.Node) -> None:
        self._open_on(node.all_input_nodes)
        condition, label = self._argument(node.args)
        expect(isinstance(condition, Value) and condition.dtype is DType.bool, "a condition that is not bool")
        self.open.checks.append(Check(self.open.adopt(condition.all(), node.meta.get("origin")), label))

    def _lower_writes(self, writes: list[fx.Node]) -> list[fx.Node]:
        """Returns the writes left to PyTorch: all or none, so that no write of ours comes before one's read."""
        try:
            self._open_on([operand for write in writes for operand in write.all_input_nodes])
            stores = [(write, *self._store(write)) for write in writes]
        except Unsupported:
            return writes
        for write, target, value in stores:
            if not target.is_empty:
                stored, into = (self.open.adopt(side, write.meta.get("origin")) for side in (value, target))
                self.open.writes[write.all_input_nodes[0]] = Write(into, stored)
        return []

    def _store(self, write: fx.Node) -> tuple[Value, Value]:
        expect(is_writable(write.all_input_nodes[0].meta.get("spec"), self.known), "a target we can't store to")
        target, value = self._argument(write.args[:2])
        expect(isinstance(value, Value), "not a tensor")
        return target, value.to(target.dtype).expand(target.shape)

    # PyTorch's side

    def _leave_to_torch(self, node: fx.Node, reason: str) -> None:
        computes = _computes(node)
        # A call may not overtake a check, which could be what keeps it from raising, nor a write overtake a read.
        if computes and (self.open.checks or _may_write(node)):
            self._close()
        for operand in node.all_input_nodes:
            self._provide(operand)
        self.steps.append(TorchCall(node, computes, reason if computes else ""))

    def _provide(self, node: fx.Node) -> None:
        """Sees to it that PyTorch has the node's value before the next step."""
        chain = []
        while node in self.unmade:
            self.unmade.remove(node)
            chain.append(node)
            node = node.all_input_nodes[0]
        if draft := self.computed_in.get(node):
            draft.export(node)
            if draft is self.open:
                self._close()
        self.steps += [TorchCall(view, computes=False) for view in reversed(chain)]

    def _close(self) -> None:
        self.steps.append(self.open)
        self.open = Draft(self.open.device)

    def _finish(self) -> tuple[Block | TorchCall, ...]:
        """Goes backwards, as a block's inputs decide what the blocks before it must give."""
        steps: list[Block | TorchCall] = []
        used = set(self.nodes[-1].all_input_nodes)
        for step in reversed(self.steps):
            if isinstance(step, TorchCall):
                if step.node in used or step.node not in self.numbers:
                    steps.append(step)
                    used.update(step.node.all_input_nodes)
            elif block := step.finish():
                steps.append(block)
                for node in block.inputs:
                    if node in self.computed_in:
                        self.computed_in[node].export(node)
        return tuple(reversed(steps))


def _indices(node: fx.Node) -> tuple[Any, ...]:
    spec = node.meta.get("spec")
    return spec.shape + spec.strides if isinstance(spec, TensorSpec) else (spec,) if isinstance(spec, Formula) else ()


def _computes(node: fx.Node) -> bool:
    """False for a view, a pick from a tuple, and Python's arithmetic on numbers."""
    if getattr(node.target, "__module__", None) in ("_operator", "math"):
        operands = [operand.meta.get("spec") for operand in node.all_input_nodes]
        return any(isinstance(spec, TensorSpec) for spec in operands)
    lowering = lowering_of(node.target)
    return not (getattr(node.target, "is_view", False) or (lowering and lowering.is_view))


def _may_write(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    # native_batch_norm updates its running statistics without declaring it.
    return schema is None or schema.is_mutable or schema.name == "aten::native_batch_norm"
