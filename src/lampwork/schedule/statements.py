"""Writes each root of a tensor graph as a statement, in a group of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from lampwork.ir import graph as ir
from lampwork.ir.graph import Shape, axes_of
from lampwork.ir.index import (
    Axis,
    Index,
    Maximum,
    Variable,
    binaries,
    dense_strides,
    flatten,
    never_negative,
    product,
    substitute,
)
from lampwork.ir.loops import (
    Apply,
    Attend,
    Buffer,
    Constant,
    Core,
    CoreResult,
    Element,
    Expr,
    Factor,
    Home,
    IndexValue,
    Lookup,
    Product,
    Statement,
    elements_in,
    indices_in,
    substituting,
)
from lampwork.ir.origin import Origin
from lampwork.ir.quantisation import PLACE, WORD
from lampwork.schedule.biases import with_turned_bias
from lampwork.schedule.convolution import ConvolutionWriter
from lampwork.schedule.fusion import updates_safely
from lampwork.schedule.groups import Gate, Group, Work
from lampwork.schedule.integers import integer_product, quantised_strides
from lampwork.schedule.machine import Machine
from lampwork.schedule.repeats import LoopGroup, dense_like
from lampwork.schedule.routines import library_product, ordering, row_sums, suits_a_library
from lampwork.schedule.subscripts import at, guarded, moving, named_axes
from lampwork.schedule.updates import base_of, plan_updates


def write_statements(graph: ir.Graph, machine: Machine | None = None, facts: Shape = ()) -> Work:
    """Only convolutions need a machine, and a GPU leaves those to PyTorch. `facts` are those of a loop's body."""
    return _Writer(graph, machine, facts).work


class _Writer:
    def __init__(self, graph: ir.Graph, machine: Machine | None, facts: Shape) -> None:
        self._machine = machine
        self._buffers: dict[ir.Node, Buffer] = {}
        self._groups: list[Group] = []
        self._origins: dict[Origin, None] = {}
        self._lookups = 0
        self._checks = graph.checks
        self._gates: list[Gate] | None = None
        self._updates = plan_updates(graph, facts)
        roots = self._updates.roots
        # An operator's other nodes, such as its constants, may be shared with operators that are far away.
        self._telling = {*roots, *{node.origin: node for node in graph.nodes}.values()}

        outputs: dict[ir.Node, list[Buffer]] = {}
        for position, output in enumerate(graph.outputs):
            if 0 not in output.value.shape:
                buffer = Buffer(output.value.shape, output.value.dtype, Home.OUTPUT, output.strides, position)
                outputs.setdefault(output.value, []).append(buffer)
        for node in self._updates.nodes:
            if isinstance(node.op, ir.Input):
                self._buffers[node] = Buffer(node.shape, node.dtype, Home.INPUT, node.op.strides, node.op.position)
            elif isinstance(node.op, ir.Loop):
                finals = [n for n in graph.nodes if isinstance(n.op, ir.Final) and n.args[0] is node]
                self._loop(node, node.op, finals, outputs)
            elif node in roots and not isinstance(node.op, ir.Final):
                self._buffers[node] = self._compute(node, self._buffer_for(node, outputs))
            for buffer in outputs.get(node, ()):
                self._groups.append(self._assignment(node, buffer))

        gates = self._all_gates()
        writes = [write for write in graph.writes if 0 not in write.target.shape]
        writes = [write for write in writes if write.target not in self._updates.heirs]  # those have been made
        targets = [self._buffers[write.target] for write in writes]
        for write in writes:
            if not isinstance(write.value.op, ir.Fill):
                self._buffers[write.value] = self._snapshot(write.value)
        stores = [self._assignment(write.value, target) for write, target in zip(writes, targets)]
        self.work = Work(self._groups, gates, stores)

    def _buffer_for(self, node: ir.Node, outputs: dict[ir.Node, list[Buffer]]) -> Buffer:
        if self._inherits(node):
            return self._buffers[base_of(node)]
        destinations = outputs.get(self._updates.last_heir(node))
        return destinations.pop() if destinations else _fresh(node)

    def _inherits(self, node: ir.Node) -> bool:
        return isinstance(node.op, ir.Scatter | ir.Overlay) and self._updates.heirs.get(base_of(node)) is node

    def _all_gates(self) -> list[Gate]:
        if self._gates is None:
            self._gates = [Gate(self._snapshot(check.holds), check.label) for check in self._checks]
        return self._gates

    def _snapshot(self, node: ir.Node) -> Buffer:
        """A buffer with the node's value that no write to an input can change."""
        buffer = self._buffers.get(node)
        if buffer is None or buffer.home is Home.INPUT:
            buffer = _fresh(node)
            self._groups.append(self._assignment(node, buffer))
        return buffer

    # Statements

    def _compute(self, node: ir.Node, buffer: Buffer) -> Buffer:
        if isinstance(node.op, ir.Scatter) or node in self._updates.windows:
            return self._update(node, buffer)
        if isinstance(node.op, ir.Order | ir.RowSums) or self._goes_to_library(node):
            return self._routine(node, buffer)
        self._note(node)
        match node.op:
            case ir.Reduce() | ir.Scan():
                group = self._accumulation(node, node.op, buffer)
            case ir.Matmul():
                group = self._matmul(node, buffer)
            case ir.Convolution():
                group = self._convolution(node, node.op, buffer)
            case ir.Quantise():
                group = self._quantisation(node, buffer)
            case ir.IntegerMatmul(bits):
                group = self._integer_matmul(node, bits, buffer)
            case ir.Attention():
                group = self._attention(node, node.op, buffer)
            case _:
                group = self._assignment(node, buffer)
        self._groups.append(group)
        return buffer

    def _goes_to_library(self, node: ir.Node) -> bool:
        return (
            isinstance(node.op, ir.Matmul) and bool(self._machine and self._machine.has_blas) and suits_a_library(node)
        )

    def _routine(self, node: ir.Node, buffer: Buffer) -> Buffer:
        """It writes a row-major buffer, which is copied if the node's own lies otherwise."""
        strides = dense_strides(node.shape)
        result = buffer if buffer.strides in (None, strides) else _fresh(node)
        result.strides = strides
        if isinstance(node.op, ir.Order):
            group = ordering(node.op, self._dense(node.args[0]), result)
        elif isinstance(node.op, ir.RowSums):
            group = row_sums([*map(self._dense, node.args)], result)
        else:
            group = library_product(node, self._read, self._dense, result)
        self._note(node)
        group.origins = self._take_origins()
        self._groups.append(group)
        if result is not buffer:
            self._buffers[node] = result
            self._groups.append(self._assignment(node, buffer))
        return result

    def _update(self, node: ir.Node, buffer: Buffer) -> Buffer:
        gates = self._all_gates() if buffer.home is Home.INPUT else []
        if not self._inherits(node):
            self._note(node)
            # This copy fuses into whatever computes the base.
            self._groups.append(self._assignment(base_of(node), buffer))
        group = self._scatter(node, node.op, buffer) if isinstance(node.op, ir.Scatter) else self._store(node, buffer)
        group.updates, group.after = frozenset([buffer]), frozenset([gate.holds for gate in gates])
        self._groups.append(group)
        return buffer

    def _store(self, node: ir.Node, buffer: Buffer) -> Group:
        """Computes an overlay in its window."""
        window = self._updates.windows[node]
        axes = named_axes("i", window.shape)
        target = Element(buffer, window.at(at(axes)))
        value = self._read(node, target.subscripts)
        if not updates_safely(Group(axes, [Statement(target, value)]), frozenset([buffer])):
            patch = Element(Buffer(window.shape, node.dtype), at(axes))
            self._groups.append(self._group(axes, Statement(patch, value)))
            self._note(node)
            value = patch
        return self._group(axes, Statement(target, value))

    def _loop(self, node: ir.Node, op: ir.Loop, finals: list[ir.Node], outputs: dict[ir.Node, list[Buffer]]) -> None:
        results = {final.op.position: final for final in finals if isinstance(final.op, ir.Final)}
        wishes = {at: wish.op.strides for at, wish in op.inputs.items() if isinstance(wish.op, ir.Input)}
        carried, operands = op.carried, []
        for position, arg in enumerate(node.args):
            strides = dense_like(arg.shape, wishes.get(position, (1,)))
            buffer = None if position in carried else self._buffers.get(arg)
            if buffer is not None and buffer.strides is None:
                buffer.strides = strides
            if buffer is None or (position not in wishes and buffer.strides != strides):
                fitting = [b for b in outputs.get(results.get(position, node), ()) if b.strides == strides]
                if fitting:
                    outputs[results[position]].remove(fitting[0])
                buffer = fitting[0] if fitting else Buffer(arg.shape, arg.dtype, strides=strides)
                self._note(node)
                self._groups.append(self._assignment(arg, buffer))
            operands.append(buffer)
        self._buffers |= {final: operands[position] for position, final in results.items()}
        for final in finals:
            self._note(final)
        self._note(node)
        updates = frozenset([operands[position] for position in carried])
        self._groups.append(LoopGroup((), [], None, self._take_origins(), True, updates, loop=op, operands=operands))

    def _assignment(self, node: ir.Node, buffer: Buffer) -> Group:
        axes = named_axes("i", node.shape)
        return self._group(axes, Statement(Element(buffer, at(axes)), self._read(node, at(axes))))

    def _accumulation(self, node: ir.Node, op: ir.Reduce | ir.Scan, buffer: Buffer) -> Group:
        [source] = node.args
        dims = op.dims if isinstance(op, ir.Reduce) else (op.dim,)
        outer = named_axes("i", [size for dim, size in enumerate(source.shape) if dim not in dims])
        inner = named_axes("j", [source.shape[dim] for dim in dims])
        kept, combined = iter(outer), iter(inner)
        point = at([next(combined if dim in dims else kept) for dim in range(len(source.shape))])
        value = self._read(source, point)
        if isinstance(op, ir.Scan):
            return self._group(outer, Statement(Element(buffer, point), value, inner, "scan", op.combiner))
        return self._group(outer, Statement(Element(buffer, at(outer)), value, inner, "reduce", op.combiner))

    def _scatter(self, node: ir.Node, op: ir.Scatter, buffer: Buffer) -> Group:
        _, updates, *positions = node.args
        for operand in node.args[1:] if self._inherits(node) else ():
            # What is read of the old values must be read before any of them changes.
            if any(e.buffer is buffer for e in elements_in(self._read(operand, axes_of(operand.shape)))):
                self._buffers[operand] = self._snapshot(operand)
        self._note(node)
        axes = named_axes("i", updates.shape)
        subscripts = _moved(op.subscripts, updates.shape, at(axes))
        # Steps along an axis that is itself a subscript never meet at one element, so they may run in any order.
        outer = tuple(axis for axis in axes if axis in subscripts)
        inner = tuple(axis for axis in axes if axis not in subscripts)
        target = self._indirect(subscripts, node.shape, positions, at(axes), lambda point: Element(buffer, point))
        return self._group(outer, Statement(target, self._read(updates, at(axes)), inner, "scatter", op.combiner))

    def _matmul(self, node: ir.Node, buffer: Buffer) -> Group:
        left, right = node.args
        batch = named_axes("i", node.shape[:-2])
        m, n, k = Axis("m", node.shape[-2]), Axis("n", node.shape[-1]), Axis("k", left.shape[-1])
        factor = Factor(self._read(left, at([*batch, m, k])), m, k)
        core = Product(batch, n, (k,), factor, self._read(right, at([*batch, k, n])))
        return self._tiled(core, Element(buffer, at(core.axes)))

    def _convolution(self, node: ir.Node, op: ir.Convolution, buffer: Buffer) -> Group:
        image, weight = node.args
        source, origins = self._buffers.get(image), dict(self._origins)
        if (
            source
            and source.strides
            and source.strides[1] == 1
            and image.shape[1] != 1
            and product(weight.shape[2:]) != 1
        ):
            # A channels-last image would be gathered for every tap, so gather it once.
            source = _fresh(image)
            self._groups.append(self._assignment(image, source))
        read_image = partial(Element, source) if source else partial(self._read, image)
        filters = self._buffers.get(weight)
        if filters is None and not isinstance(weight.op, ir.Cast) and product(weight.shape[2:]) != 1:
            # Flipped or transposed filters, as a gradient has, would be gathered for every block of positions.
            filters = Buffer(weight.shape, weight.dtype, strides=dense_strides(weight.shape))
            self._groups.append(self._assignment(weight, filters))
        elif filters and filters.strides is None and product(weight.shape[2:]) != 1:
            # Computed ones, as by weight norm, then lie as stored ones do.
            filters.strides = dense_strides(weight.shape)
        self._origins = origins  # which a copy has taken too
        read_weight = partial(Element, filters) if filters else partial(self._read, weight)
        stored = self._buffers.get(weight.args[0]) if isinstance(weight.op, ir.Cast) and not filters else filters
        writer = ConvolutionWriter(node, op, buffer, read_image, read_weight, stored.strides if stored else None)
        assert self._machine is not None
        group = writer.group(self._machine)
        group.origins = self._take_origins()
        return group

    def _quantisation(self, node: ir.Node, buffer: Buffer) -> Group:
        tokens, block = named_axes("i", node.shape[:-2]), Axis("block", node.shape[-2])
        buffer.strides = buffer.strides or quantised_strides(node.shape)
        point = at([*tokens, block])
        statement = Statement(
            Element(buffer, (*point, WORD)), self._read(node.args[0], (*point, PLACE)), (), "quantise"
        )
        outer, statement = _split_axes(moving(tokens), (), statement)
        return Group(outer, [replace(statement, inner=moving([block, PLACE]))], None, self._take_origins())

    def _integer_matmul(self, node: ir.Node, bits: int, buffer: Buffer) -> Group:
        activations, *packed = node.args
        stored = [self._dense(operand) for operand in packed]
        axes = [Axis(name, size) for name, size in zip(("i0", "n", "tap", "block"), activations.shape)]
        core = integer_product(axes, Axis("m", node.shape[2]), self._read(activations, (*at(axes), WORD)), stored, bits)
        return self._tiled(core, Element(buffer, at([*axes[:2], core.outputs])))

    def _dense(self, node: ir.Node) -> Buffer:
        """A buffer with the node's value in row-major order."""
        buffer, strides = self._buffers.get(node), dense_strides(node.shape)
        point = axes_of(node.shape)
        if buffer is None or buffer.strides is None or Element(buffer, point).offset != flatten(point, strides):
            buffer = Buffer(node.shape, node.dtype, strides=strides)
            self._groups.append(self._assignment(node, buffer))
        return buffer

    def _attention(self, node: ir.Node, op: ir.Attention, buffer: Buffer) -> Group:
        query, key, value, *bias = node.args
        batch = named_axes("i", node.shape[:-2])
        q, k = Axis("n", query.shape[-2]), Axis("k", key.shape[-2])
        d, e = Axis("d", query.shape[-1]), Axis("m", value.shape[-1])
        core = Attend(
            batch,
            q,
            query=self._read(query, at([*batch, q, d])),
            key=Factor(self._read(key, at([*batch, k, d])), k, d),
            value=Factor(self._read(value, at([*batch, k, e])), e, k),
            bias=self._read(bias[0], at([*batch, q, k])) if bias else None,
            op=op,
        )
        origins = self._take_origins()
        core, copies = with_turned_bias(core) if self._machine else (core, [])
        self._groups += [replace(self._group(*copy), origins=origins[:]) for copy in copies]
        return replace(self._tiled(core, Element(buffer, at([*batch, q, e]))), origins=origins)

    def _tiled(self, core: Core, target: Element) -> Group:
        statement = Statement(target, CoreResult(target.dtype))
        return Group(moving(core.axes), [statement], core, self._take_origins())

    def _group(self, outer: Sequence[Axis], statement: Statement) -> Group:
        outer, inner = moving(outer), moving(statement.inner)
        if statement.kind in ("scan", "scatter"):
            return Group(outer, [statement.rewritten(lambda expr: expr, inner)], None, self._take_origins(), True)
        if not inner:
            statement = Statement(statement.target, statement.value)
        outer, statement = _split_axes(outer, inner, statement)
        return Group(outer, [statement], None, self._take_origins())

    def _note(self, node: ir.Node) -> None:
        if node.origin is not None and node in self._telling:
            self._origins[node.origin] = None

    def _take_origins(self) -> list[Origin]:
        origins, self._origins, self._lookups = list(self._origins), {}, 0
        return origins

    # Expressions

    def _read(self, node: ir.Node, point: Shape) -> Expr:
        """The node's element at the given subscripts."""
        if (buffer := self._buffers.get(node)) is not None:
            return Element(buffer, point)
        self._note(node)
        match node.op:
            case ir.View(subscripts):
                return self._read(node.args[0], _moved(subscripts, node.shape, point))
            case ir.Map(name):
                return Apply(name, tuple([self._read(arg, point) for arg in node.args]), node.dtype)
            case ir.Cast():
                return Apply("cast", (self._read(node.args[0], point),), node.dtype)
            case ir.Fill(value):
                return Constant(value, node.dtype)
            case ir.Iota(index):
                return IndexValue(*_moved((index,), node.shape, point))
            case ir.Overlay(conditions, subscripts):
                patch = self._read(node.args[0], _moved(subscripts, node.shape, point))
                return guarded(_moved(conditions, node.shape, point), patch, self._read(node.args[1], point))
            case ir.Concat(dim):
                return self._piece(node.args, dim, point)
            case ir.Gather(subscripts):
                source, *positions = node.args
                # Positions are clamped, so a dimension of size 1 has only one, and no axis may have extent 1.
                sizes = [size for subscript, size in zip(subscripts, source.shape) if subscript is None]
                positions = [position for position, size in zip(positions, sizes, strict=True) if size != 1]
                known = [0 if size == 1 and s is None else s for s, size in zip(subscripts, source.shape)]
                moved = _moved(known, node.shape, point)
                return self._indirect(moved, source.shape, positions, point, lambda point: self._read(source, point))
        raise AssertionError(f"{node} must be a root")

    def _piece(self, pieces: Sequence[ir.Node], dim: int, point: Shape) -> Expr:
        """Finds the piece of a concatenation by bisection."""
        if len(pieces) == 1:
            return self._read(pieces[0], point)
        middle = len(pieces) // 2
        *_, boundary = accumulate(piece.shape[dim] for piece in pieces[:middle])
        past = point[dim] - boundary
        second = self._piece(pieces[middle:], dim, (*point[:dim], past, *point[dim + 1 :]))
        return guarded((past,), second, self._piece(pieces[:middle], dim, point))

    def _indirect(
        self,
        subscripts: Sequence[Index | None],
        shape: Shape,
        positions: Sequence[ir.Node],
        point: Shape,
        element: Callable[[Shape], Expr],
    ) -> Expr:
        """An element some of whose subscripts, the Nones, are read from `positions`."""
        looked_up: list[Axis] = []
        resolved: list[Index] = []
        for subscript, size in zip(subscripts, shape, strict=True):
            if subscript is None:
                self._lookups += 1
                looked_up.append(subscript := Axis(f"g{self._lookups}", size))
            resolved.append(subscript)
        body = element(tuple(resolved))
        for axis, position in zip(looked_up, positions, strict=True):
            body = Lookup(axis, self._read(position, point), body, body.dtype)
        return body


def _fresh(node: ir.Node) -> Buffer:
    return Buffer(node.shape, node.dtype)


def _moved(indices: Sequence[Index | None], shape: Shape, point: Shape) -> tuple[Index, ...]:
    """Formulas over the axes of a shape, at the given subscripts. A None stays as it is."""
    values: dict[Variable, Index] = {
        axis: value for axis, value in zip(axes_of(shape), point) if isinstance(axis, Axis)
    }
    return tuple([index if index is None else substitute(index, values) for index in indices])  # type: ignore[misc]


def _split_axes(
    outer: tuple[Axis, ...], inner: tuple[Axis, ...], statement: Statement
) -> tuple[tuple[Axis, ...], Statement]:
    """Splits each axis that a reshape divides, which leaves subscripts linear. Loops that can merge do so later."""
    while split := _exact_division((*outer, *inner), statement):
        axis, divisor = split
        high, low = Axis(axis.name + "a", axis.extent // divisor), Axis(axis.name + "b", divisor)
        outer, inner = (
            tuple(new for old in axes for new in ((high, low) if old == axis else (old,))) for axes in (outer, inner)
        )
        statement = statement.rewritten(substituting({axis: high * divisor + low}))
    # Inner axes are named by position, so that statements with equal loops can share them.
    named = named_axes("j", [axis.extent for axis in inner])
    return outer, statement.rewritten(substituting(dict(zip(inner, named))), named) if inner else statement


def _exact_division(axes: tuple[Axis, ...], statement: Statement) -> tuple[Axis, Index] | None:
    for index in indices_in(statement.value):
        for atom in binaries(index):
            axis, divisor = atom.left, atom.right
            if isinstance(atom, Maximum) or not isinstance(axis, Axis) or axis not in axes:
                continue
            if never_negative(divisor - 1) and axis.extent != divisor and axis.extent % divisor == 0:
                return axis, divisor
    return None
