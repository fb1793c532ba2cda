"""Walks a graph in order, lowering what it can into one open block and leaving the rest to PyTorch.

A call that PyTorch must run goes before the open block, or closes it if it needs the block's values. Views float:
each block that uses one reads through it to its base, and where PyTorch or the caller needs one, PyTorch makes it
from the base, so that its strides and aliasing are eager's.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lampwork.graph import normal_form
from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.normal_form import TensorSpec, notes, origin_of, spec_of, tensor_spec
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Check, View, Write
from lampwork.ir.index import Symbol
from lampwork.lowering import Call, Lowering, Unsupported, Value
from lampwork.lowering.repeated import lowering_for
from lampwork.lowering.value import expect
from lampwork.partition.effects import computes, is_opaque, may_write, storage_of
from lampwork.partition.emptiness import shared_factors
from lampwork.partition.layouts import is_laid_out_as_a_part, is_readable, is_size, is_writable
from lampwork.partition.numbers import TAKE_NUMBERS_AS_TENSORS, is_number, number_of
from lampwork.partition.open_block import OpenBlock, stand_in
from lampwork.partition.rules import CutRules
from lampwork.partition.steps import Block, TorchCall


@dataclass(frozen=True, slots=True)
class Subject:
    """A graph that is ready to be cut."""

    calls: list[fx.Node]  # in the order in which to place them
    writes: list[fx.Node]  # the final ones, to inputs
    results: list[fx.Node]
    known: frozenset[Symbol]  # the symbols that the inputs and the late steps give values to
    blanks: set[fx.Node]  # see `separate_draws`
    copied_storages: set[fx.Node]  # see `storage_copies_read_directly`


def cut(subject: Subject, policy: CutRules) -> tuple[tuple[Block | TorchCall, ...], set[fx.Node], set[fx.Node]]:
    """The steps, the operators that were lowered, and those left to PyTorch. Views that float are in neither."""
    cutter = _Cutter(subject, policy)
    steps = cutter.run()
    return steps, {node for step in cutter.steps if isinstance(step, OpenBlock) for node in step.operators}, cutter.left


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
    def __init__(self, subject: Subject, policy: CutRules) -> None:
        self.subject, self.policy, self.known = subject, policy, subject.known
        self.steps: list[OpenBlock | TorchCall] = []
        self.open = OpenBlock(torch.device("cpu"))
        self.computed_in: dict[fx.Node, OpenBlock] = {}
        self.views: dict[fx.Node, _FloatingView] = {}
        self.left: set[fx.Node] = set()
        self.numbers: set[fx.Node] = set()
        self.unmade: set[fx.Node] = set()  # the views, and tuples of views, that PyTorch has not been asked to make

    def run(self) -> tuple[Block | TorchCall, ...]:
        for node in self.subject.calls:
            self._place(node)
        obstacle = self._lower_writes(self.subject.writes)
        self._close()
        for result in self.subject.results:
            self._provide(result)
        left = self.subject.writes if obstacle else []
        for operand in [operand for write in left for operand in write.all_input_nodes]:
            self._provide(operand)  # first, so that no step comes between the writes
        for write in left:
            self._leave_to_torch(write, obstacle)
        return self._finish()

    def _place(self, node: fx.Node) -> None:
        if node.target in LATE_STEPS:
            self._leave_to_torch(node, "")
            return
        if node in self.computed_in or node in self.views or is_size(node, self.known):
            return
        if node.target is operator.getitem and not node.users:
            return
        if is_number(node, self.numbers, self.known):
            self.numbers.add(node)
        if node in self.numbers or node in self.subject.blanks:
            self.steps.append(TorchCall(node, computes=False))
            return
        try:
            if reason := self.policy.keeps(node):
                raise Unsupported(reason)
            expect(not notes(node).is_unruled, "no shape rule covers it")
            if node.target is normal_form.check:
                self._lower_check(node)
            elif (lowering := lowering_for(node.target)) is None:
                raise Unsupported("Lampwork has no lowering for it")
            elif lowering.is_view:
                self._float(node, lowering)
            else:
                self._lower(node, lowering)
        except Unsupported as reason:
            self._leave_to_torch(node, str(reason))

    # Our side

    def _lower(self, node: fx.Node, lowering: Lowering) -> None:
        call, results = self._call_for(node)
        expect(node not in self.subject.copied_storages, "a result whose storage matters")
        can_store = all(is_writable(call.specs[position], self.known) for position in results)
        expect(can_store or is_laid_out_as_a_part(node, self.known), "a result we can't store")
        self._open_on(list(results.values()), node.all_input_nodes)
        numbers = self.numbers if node.target in TAKE_NUMBERS_AS_TENSORS else set()
        args = [number_of(arg) if numbers and arg in numbers else self._argument(arg) for arg in node.args]
        values = lowering(call, args, self._keywords(node))
        for made in self.open.new_nodes(value for value in [*values, *call.conditions] if value is not None):
            if reason := self.policy.refuses(made, self.open.device):
                raise Unsupported(reason)
        origin = origin_of(node)
        self.open.operators.append(node)
        self.open.checks += [Check(self.open.adopt(condition, origin), None) for condition in call.conditions]
        for position, result in results.items():
            value = values[position]
            assert value is not None
            self.open.adopt(value, origin)
            self.open.values[result] = value
            self.computed_in[result] = self.open

    def _open_on(self, results: list[fx.Node], operands: list[fx.Node]) -> None:
        """Sees to it that the open block is on the device of these tensors, and is skipped when they are empty."""
        factors = shared_factors(results, operands)
        devices = {spec.device for node in results + operands if isinstance(spec := spec_of(node), TensorSpec)}
        expect(len(devices) <= 1, "tensors on several devices")
        for device in devices:
            expect(self.policy.serves(device), f"a tensor on {device}")
            if (device, factors) != (self.open.device, self.open.unless_zero):
                self._close()
                self.open.device, self.open.unless_zero = device, factors

    def _float(self, node: fx.Node, lowering: Lowering) -> None:
        call, results = self._call_for(node)
        source = node.args[0]
        assert isinstance(source, fx.Node)
        specs = [spec_of(source), *[call.specs[position] for position in results]]
        expect(all(is_readable(spec, self.known) for spec in specs), "not an ordinary tensor")
        parent = self.views.get(source) or _FloatingView(source, stand_in(tensor_spec(source)))
        templates = lowering(call, [parent.template, *self._argument(node.args[1:])], self._keywords(node))
        for position, result in results.items():
            template = templates[position]
            assert template is not None
            self.views[result] = _FloatingView(parent.base, template)
        self.unmade.update([node, *results.values()])

    def _call_for(self, node: fx.Node) -> tuple[Call, dict[int, fx.Node]]:
        """Also gives the node that stands for each result that is used."""
        spec = spec_of(node)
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
            spec = spec_of(argument)
            return spec if not isinstance(spec, TensorSpec) and is_size(argument, self.known) else self._read(argument)
        if isinstance(argument, list | tuple):
            return [self._argument(item) for item in argument]
        expect(not isinstance(argument, complex | torch.Tensor), "an argument that only PyTorch knows")
        return argument

    def _read(self, node: fx.Node) -> Value:
        if view := self.views.get(node):
            if node not in self.open.values:
                self.open.values[node] = view.of(self.open.read(view.base))
            return self.open.values[node]
        expect(is_readable(spec_of(node), self.known), "not an ordinary tensor")
        return self.open.read(node)

    def _lower_check(self, node: fx.Node) -> None:
        self._open_on([], node.all_input_nodes)
        condition, label = self._argument(node.args)
        expect(isinstance(condition, Value) and condition.dtype is DType.bool, "a condition that is not bool")
        self.open.operators.append(node)
        self.open.checks.append(Check(self.open.adopt(condition.all(), origin_of(node)), label))

    def _lower_writes(self, writes: list[fx.Node]) -> str:
        """Lowers all or none, so that no write of ours comes before a read of PyTorch's. Says why none, if so."""
        try:
            if reason := next(filter(None, map(self.policy.keeps, writes)), None):
                raise Unsupported(reason)
            targets = {write.all_input_nodes[0] for write in writes}
            expect(all(target.op == "placeholder" for target in targets), "it is to a part of a tensor")
            # A block orders its reads of an input before its write, but takes a view of PyTorch's for another tensor.
            if any(storage_of(node) in targets for node in self.open.inputs - targets):
                self._close()
            values = [view.base if (view := self.views.get(v := w.all_input_nodes[-1])) else v for w in writes]
            expect(all(storage_of(v) not in targets for v in {*values} - targets), "its value is a view of a target")
            self._open_on([], [operand for write in writes for operand in write.all_input_nodes])
            stores = [(write, *self._store(write)) for write in writes]
        except Unsupported as error:
            return f"writes to inputs go together, and one is kept: {error}"
        self.open.operators += writes
        for write, target, value in stores:
            if not target.is_empty:
                stored, into = (self.open.adopt(side, origin_of(write)) for side in (value, target))
                self.open.writes[write.all_input_nodes[0]] = Write(into, stored)
        return ""

    def _store(self, write: fx.Node) -> tuple[Value, Value]:
        expect(is_writable(spec_of(write.all_input_nodes[0]), self.known), "a target we can't store to")
        target, value = self._argument(write.args[:2])
        expect(isinstance(value, Value), "not a tensor")
        return target, value.to(target.dtype).expand(target.shape)

    # PyTorch's side

    def _leave_to_torch(self, node: fx.Node, reason: str) -> None:
        if (is_computing := computes(node)) and self._must_wait(node):
            self._close()
        for operand in node.all_input_nodes:
            self._provide(operand)
        self.left.add(node)
        self.steps.append(TorchCall(node, is_computing, reason if is_computing else ""))

    def _must_wait(self, node: fx.Node) -> bool:
        """A write may not overtake a read, nor a call a branch, which could be what keeps it from raising."""
        if may_write(node):
            return True
        # Where the check only stands for an error of eager's, it is enough that the call can be undone.
        return any(check.label is not None or is_opaque(node) for check in self.open.checks)

    def _provide(self, node: fx.Node) -> None:
        """Sees to it that PyTorch has the node's value before the next step."""
        chain = []
        while node in self.unmade:
            self.unmade.remove(node)
            chain.append(node)
            node = node.all_input_nodes[0]
        if producer := self.computed_in.get(node):
            producer.export(node)
            if producer is self.open:
                self._close()
        self.steps += [TorchCall(view, computes=False) for view in reversed(chain)]

    def _close(self) -> None:
        self.steps.append(self.open)
        self.open = OpenBlock(self.open.device)

    def _finish(self) -> tuple[Block | TorchCall, ...]:
        """Goes backwards, as a block's inputs decide what the blocks before it must give."""
        steps: list[Block | TorchCall] = []
        used = set(self.subject.results)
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
