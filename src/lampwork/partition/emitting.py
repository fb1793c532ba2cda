"""Writes a partition as a program, which has a step for each of the partition's and no longer refers to the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lampwork.graph import late_numbers
from lampwork.graph.naming import callee_name
from lampwork.graph.normal_form import Spec, TensorSpec, spec_of
from lampwork.ir.index import Formula, Index, Symbol, key_of, substitute, symbols
from lampwork.partition.effects import written_input
from lampwork.partition.steps import Block, Partition, TorchCall
from lampwork.program.data import (
    CallOperator,
    Compound,
    Condition,
    Constant,
    Define,
    NameNumber,
    Program,
    Read,
    ReadSize,
    Ref,
    Require,
    RunBlock,
    Step,
    TensorType,
    Tree,
)
from lampwork.program.numbers import Arithmetic, Named, Number, number_of


def emit_program(partition: Partition, backends: Sequence[str]) -> Program:
    """`backends` has the name of each block's. The program takes the graph's inputs, and finds its sizes from them."""
    emitter, given = Emitter(partition, backends, set()), _Given()
    placeholders = list(enumerate(partition.graph.find_nodes(op="placeholder")))
    inputs: dict[int, Ref | Named] = {}
    # Sizes given as integers first: they are free, where reading a tensor's is not.
    for position, node in placeholders:
        if isinstance(size := spec_of(node), int | Formula):
            inputs[position] = emitter.numbers[node] = given.number(size)
    for position, node in placeholders:
        if position not in inputs:
            inputs[position] = value = emitter.define(node)
            given.tensor(spec_of(node), value)
    emitter.known |= given.known
    result = emitter.emit()
    return emitter.program([inputs[position] for position, _ in placeholders], given.conditions, result)


class _Given:
    """The conditions that give each symbol its value, from the first input that has it."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.known: set[str] = set()
        self._count = 0

    def number(self, size: Index) -> Named:
        name = self._name_for(size)
        self._solve(size, name)
        return Named(name)

    def tensor(self, spec: Spec, value: int) -> None:
        for is_stride, sizes in enumerate((spec.shape, spec.strides) if isinstance(spec, TensorSpec) else ()):
            for dim, size in enumerate(sizes):
                if not isinstance(size, int) and len(self._unknown(size)) == 1:
                    self.conditions.append(ReadSize(name := self._name_for(size), value, dim, bool(is_stride)))
                    self._solve(size, name)

    def _unknown(self, size: Index) -> list[Symbol]:
        return [symbol for symbol in symbols([size]) if symbol.name not in self.known]

    def _name_for(self, size: Index) -> str:
        if isinstance(size, Symbol) and size.name not in self.known:
            self.known.add(size.name)
            return size.name
        self._count += 1
        return f"given{self._count}"

    def _solve(self, size: Index, name: str) -> None:
        """A size such as `2 * s + 1` gives its symbol too."""
        if len(unknown := self._unknown(size)) == 1:
            [symbol] = unknown
            rest = substitute(size, {symbol: 0})
            scale = substitute(size, {symbol: 1}) - rest
            if isinstance(scale, int) and scale and size == scale * symbol + rest:
                scaled = Arithmetic("+", (Named(name), number_of(-rest)))
                self.conditions.append(Define(symbol.name, Arithmetic("//", (scaled, scale))))
                self.known.add(symbol.name)


class Emitter:
    """Define the inputs, and then call `emit`. `known` names the symbols that the inputs give values to."""

    def __init__(self, partition: Partition, backends: Sequence[str], known: set[str]) -> None:
        self._partition, self._backends, self.known = partition, iter(backends), known
        self.steps: list[Step] = []
        self.refs: dict[fx.Node, Ref] = {}
        self.numbers: dict[fx.Node, Number] = {}
        self._specs: list[Spec] = []
        self._state: dict[str, Spec] = {}
        self._types: dict[TensorSpec, TensorType | None] = {}
        self._blocks = 0

    def emit(self) -> Compound:
        """Gives the tuple of the graph's outputs."""
        for step in self._partition.steps:
            if isinstance(step, Block):
                inputs, backend = tuple(map(self.ref, step.inputs)), next(self._backends)
                outputs = tuple(map(self.define, step.outputs))
                sizes = tuple(map(number_of, sorted(step.unless_zero, key=key_of)))
                self.steps.append(RunBlock(self.graph_number(step), backend, str(step.device), inputs, outputs, sizes))
            elif step.node.target in late_numbers.LATE_STEPS:
                self.steps.append(self._late_step(step.node))
            else:
                self.call(step)
        results: Any = self._partition.graph.output_node().args[0]
        return Compound("tuple", tuple(map(self.tree, results)))

    def _late_step(self, node: fx.Node) -> Step:
        args: Any = fx.map_arg(node.args, lambda arg: self.ref(arg) if (n := self.number(arg)) is None else n)
        if node.target is late_numbers.require:
            return Require(*args)
        name = symbol.name if isinstance(symbol := spec_of(node), Symbol) else f"float{len(self.numbers)}"
        self.numbers[node] = Named(name)
        self.known.add(name)
        if node.target is late_numbers.measure:
            return ReadSize(name, *args)
        if any(operand in self.refs for operand in node.all_input_nodes):
            return NameNumber(name, args[1])
        return Define(name, Arithmetic(args[0], tuple(args[1:])))

    def program(self, inputs: Sequence[Ref | Named], conditions: Sequence[Condition], result: Tree) -> Program:
        copies = self._partition.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        writes = tuple({self.ref(target): None for target in map(written_input, copies) if target})
        values, state = tuple(map(self.type_of, self._specs)), {n: self.type_of(s) for n, s in self._state.items()}
        return Program(tuple(inputs), values, state, tuple(conditions), tuple(self.steps), result, writes)

    def graph_number(self, block: Block) -> int:
        self._blocks += 1
        return self._blocks - 1

    def call(self, step: TorchCall, name: str | None = None) -> None:
        node = step.node
        args = Compound("tuple", tuple(map(self.tree, node.args)))
        kwargs = Compound("dict", tuple(map(self.tree, node.kwargs.values())), tuple(node.kwargs))
        self.steps.append(CallOperator(name or callee_name(node), args, kwargs, self.define(node), step.computes))

    def define(self, node: fx.Node) -> int:
        self.refs[node] = value = len(self._specs)
        self._specs.append(spec_of(node))
        return value

    def ref(self, node: fx.Node) -> Ref:
        if node not in self.refs:
            self.refs[node] = name = self.state_name(node)
            self._state[name] = spec_of(node)
        return self.refs[node]

    def state_name(self, node: fx.Node) -> str:
        assert node.op == "get_attr", f"no step gives {node}"
        return str(node.target)

    def tree(self, value: Any) -> Tree:
        if isinstance(value, fx.Node):
            number = self.number(value)
            if number is None:
                return Read(self.ref(value))
            return Constant(number) if isinstance(number, int | float) else number
        if isinstance(value, list | tuple):
            return Compound("list" if isinstance(value, list) else "tuple", tuple(map(self.tree, value)))
        if isinstance(value, dict):
            return Compound("dict", tuple(map(self.tree, value.values())), tuple(value))
        if isinstance(value, slice):
            return Compound("slice", tuple(map(self.tree, (value.start, value.stop, value.step))))
        return Constant(value)

    def number(self, node: fx.Node) -> Number | None:
        """None unless the node's value follows from the symbols."""
        if node in self.numbers or node in self.refs:
            return self.numbers.get(node)
        size = spec_of(node)
        return number_of(size) if isinstance(size, int | Formula) and self.is_known(size) else None

    def is_known(self, *sizes: Index) -> bool:
        return all(symbol.name in self.known for symbol in symbols(sizes))

    def type_of(self, spec: Spec) -> TensorType | None:
        if not isinstance(spec, TensorSpec):
            return None
        if spec not in self._types:
            shape, strides = (tuple(map(number_of, sizes)) for sizes in (spec.shape, spec.strides))
            kind = TensorType(str(spec.dtype).removeprefix("torch."), shape, strides, str(spec.device))
            self._types[spec] = kind if self.is_known(*spec.shape, *spec.strides) else None
        return self._types[spec]
