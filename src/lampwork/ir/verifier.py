"""Checks that a tensor graph keeps the rules of `ir.graph`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph, Node, Shape, axes_of
from lampwork.ir.index import Axis, Index, ceil_div, symbols, variables
from lampwork.ir.quantisation import BLOCK, STRIP, WORDS, lines_of
from lampwork.ir.scalar_ops import SCALAR_OPS


class InvalidGraph(Exception):
    """A stage of the compiler made a graph that breaks a rule."""


def verify(graph: Graph, depth: int = 0) -> None:
    """`depth` is the number of loops around it."""
    defined: set[Node] = set()
    positions: set[int] = set()
    for number, node in enumerate(graph.nodes):
        try:
            _expect(node not in defined, "is listed twice")
            _expect(defined.issuperset(node.args), "has an operand that does not come before it")
            if isinstance(node.op, ir.Input):
                _expect(node.op.position not in positions, "repeats an input's position")
                positions.add(node.op.position)
            _verify_node(node)
            if isinstance(node.op, ir.Loop):
                _expect(depth < ir.Loop.DEEPEST, "is inside too many loops")
                verify(node.op.body, depth + 1)
        except InvalidGraph as error:
            raise InvalidGraph(f"t{number} = {node} of {list(node.args)} {error}") from None
        defined.add(node)
    for output in graph.outputs:
        _expect(output.value in defined, "an output is not in the graph")
        _expect(len(output.strides) == len(output.value.shape), "an output needs one stride for each dimension")
    for check in graph.checks:
        _expect(check.holds in defined, "a check's condition is not in the graph")
        _expect(check.holds.shape == () and check.holds.dtype is DType.bool, "a check needs a single bool")
    for write in graph.writes:
        target, value = write.target, write.value
        _expect(target in defined and value in defined, "a write's operand is not in the graph")
        _expect(isinstance(target.op, ir.Input), "a write's target is not an input")
        _expect((target.shape, target.dtype) == (value.shape, value.dtype), "a write changes its target's type")
    _expect(len({write.target for write in graph.writes}) == len(graph.writes), "an input is written twice")


def _expect(holds: object, complaint: str) -> None:
    if not holds:
        raise InvalidGraph(complaint)


def _verify_node(node: Node) -> None:
    args, shape = node.args, node.shape
    _expect(all(size >= 0 for size in shape if isinstance(size, int)), "has a negative size")
    _expect(0 not in shape or isinstance(node.op, ir.Input | ir.Fill), "is empty")
    _expect(all(0 not in arg.shape for arg in args), "has an empty operand")
    _verify_formulas(shape, ())
    _expect(isinstance(node.op, ir.Final) or not any(isinstance(arg.op, ir.Loop) for arg in args), "reads a loop")
    match node.op, args:
        case ir.Input(_, strides), ():
            _expect(len(strides) == len(shape), "needs one stride for each dimension")
        case ir.Fill(value), ():
            kind = float if node.dtype.is_float else bool if node.dtype is DType.bool else int
            _expect(type(value) is kind, f"needs a {kind.__name__}")
            _expect(math.isnan(value) or node.dtype.lowest <= value <= node.dtype.highest, "is out of range")
        case ir.Iota(index), ():
            _expect(node.dtype is DType.int64, "is not int64")
            _verify_formulas([index], shape)
        case ir.Map(name), _:
            _verify_map(node, name)
        case ir.Cast(), (source,):
            _expect(source.shape == shape, "changes the shape")
        case ir.View(subscripts), (source,):
            _verify_types(node, args)
            _verify_subscripts(subscripts, source, shape, ())
        case ir.Overlay(conditions, subscripts), (patch, background):
            _verify_types(node, args)
            _expect(background.shape == shape, "differs in shape from its background")
            _expect(len(subscripts) == len(patch.shape), "needs one subscript for each dimension")
            _verify_formulas(conditions + subscripts, shape)
        case ir.Concat(dim), (_, *_):
            _verify_types(node, args)
            _expect(all(_without(arg.shape, [dim]) == _without(shape, [dim]) for arg in args), "joins unlike shapes")
            _expect(0 <= dim < len(shape) and sum(arg.shape[dim] for arg in args) == shape[dim], "has the wrong size")
        case ir.Gather(subscripts), (source, *positions):
            _verify_types(node, [source])
            _verify_subscripts(subscripts, source, shape, positions)
        case ir.Scatter(subscripts), (base, updates, *positions):
            _verify_types(node, [base, updates])
            _verify_subscripts(subscripts, base, updates.shape, positions)
            _expect(base.shape == shape, "differs in shape from its base")
            moving = [s for s in subscripts if s is not None and any(isinstance(v, Axis) for v in variables(s))]
            _expect(all(isinstance(s, Axis) and moving.count(s) == 1 for s in moving), "needs plain, distinct axes")
        case ir.Reduce(combiner, dims), (source,):
            _verify_accumulation(node, combiner)
            _expect(dims and list(dims) == sorted(set(dims) & set(range(len(source.shape)))), "has bad dimensions")
            _expect(shape == _without(source.shape, dims), "has the wrong shape")
        case ir.Scan(combiner, dim), (source,):
            _verify_accumulation(node, combiner)
            _expect(source.shape == shape and 0 <= dim < len(shape), "has the wrong shape")
        case ir.Order(method), (source,):
            _expect(node.dtype is DType.int64 and not source.dtype.is_half, "has the wrong types")
            _expect(shape and len(shape) == len(source.shape) and shape[:-1] == source.shape[:-1], "has other rows")
            _expect(method != "sort" or shape == source.shape, "has the wrong shape")
        case ir.RowSums(), (table, positions, bounds, *weights):
            _verify_types(node, [table, *weights])
            _expect(node.dtype in (DType.float32, DType.float64), "has the wrong type")
            _expect(positions.dtype is bounds.dtype is DType.int64, "needs positions and bounds of int64")
            _expect(len(table.shape) == 2 and len(positions.shape) == len(bounds.shape) == 1, "has the wrong ranks")
            _expect([each.shape for each in weights] in ([], [positions.shape]), "needs a weight for each position")
            _expect(shape == (bounds.shape[0] - 1, table.shape[1]), "has the wrong shape")
        case ir.Matmul(), (left, right):
            _verify_contraction(node)
            _expect(left.shape[:-1] == shape[:-1], "does not fit its left operand")
            _expect(right.shape == (*shape[:-2], left.shape[-1], shape[-1]), "does not fit its right operand")
        case ir.Convolution(stride, padding, dilation, groups), (image, weight):
            _verify_contraction(node)
            _expect(len(stride) == len(padding) == len(dilation) == len(shape) - 2, "has settings of the wrong rank")
            _expect(shape[:2] == (image.shape[0], weight.shape[0]), "has the wrong shape")
            _expect(image.shape[1] == weight.shape[1] * groups, "has the wrong channels")
            _expect(not isinstance(shape[1], int) or shape[1] % groups == 0, "has filters that no group owns")
        case ir.Quantise(), (source,):
            _expect((source.dtype, node.dtype) == (DType.float32, DType.int32), "has the wrong types")
            _expect(
                len(shape) > 1 and (source.shape, shape[-1]) == ((*shape[:-1], BLOCK), WORDS), "has the wrong shape"
            )
        case ir.IntegerMatmul(bits), (activations, weights, *scales) if bits in (4, 8) and len(scales) == (bits == 4):
            _verify_integer_matmul(node, bits, activations, weights, scales)
        case ir.Attention(), (query, key, value, *bias) if len(bias) < 2:
            _verify_contraction(node)
            keys = key.shape[-2]
            _expect(query.shape[:-1] == shape[:-1], "does not fit its queries")
            _expect(key.shape == (*shape[:-2], keys, query.shape[-1]), "does not fit its keys")
            _expect(value.shape == (*shape[:-2], keys, shape[-1]), "does not fit its values")
            _expect(all(arg.shape == (*shape[:-1], keys) for arg in bias), "does not fit its bias")
        case ir.Loop() as loop, _:
            _verify_loop(node, loop)
        case ir.Final(position), (Node(op=ir.Loop() as loop, args=operands),):
            _expect(position in loop.carried, "picks what its loop does not carry")
            _expect((shape, node.dtype) == (operands[position].shape, operands[position].dtype), "has another type")
        case _:
            raise InvalidGraph("has the wrong number of operands")


def _verify_loop(node: Node, loop: ir.Loop) -> None:
    body, count = loop.body, len(node.args) - len(loop.limits)
    _expect(not body.outputs and not body.checks, "has a body that gives more than its writes")
    _expect(len(loop.limits) == len(loop.span or ()) and count >= 0, "needs two limits and two operands for a span")
    _expect([symbol.least for symbol in loop.symbols] in ([0], [0, 0, 1]), "has a symbol with the wrong range")
    _expect(len(set(loop.symbols)) == len(loop.symbols), "has a symbol twice")
    _verify_formulas([loop.trips, *loop.limits], ())
    _expect(set(loop.symbols).isdisjoint(symbols([loop.trips, *loop.limits])), "is bounded by its own symbols")
    given = [(arg.shape, arg.dtype) for arg in node.args]
    _expect(given[count:] == [((loop.trips,), DType.int64)] * len(loop.limits), "has bad spans")
    taken = {position: (operand.shape, operand.dtype) for position, operand in loop.inputs.items()}
    _expect(taken == dict(enumerate(given[:count])), "has operands unlike its body's inputs")
    sizes = {size for inner in body.nodes for size in inner.shape} - set(loop.symbols[2:])
    sizes |= {size for shape, _ in given for size in shape}
    sizes |= {size for n in body.nodes if isinstance(n.op, ir.Loop) for size in (n.op.trips, *n.op.limits)}
    _expect(set(loop.symbols).isdisjoint(symbols(sizes)), "has a size that changes from trip to trip")


def _without(shape: Shape, dims: Iterable[int]) -> Shape:
    return tuple(size for dim, size in enumerate(shape) if dim not in dims)


def _kind(dtype: DType) -> str:
    return "half" if dtype.is_half else "f" if dtype.is_float else "b" if dtype is DType.bool else "i"


def _verify_types(node: Node, args: Iterable[Node]) -> None:
    _expect(all(arg.dtype is node.dtype for arg in args), "has an operand of another type")


def _verify_formulas(formulas: Iterable[Index], shape: Shape) -> None:
    used = {variable for formula in formulas for variable in variables(formula) if isinstance(variable, Axis)}
    _expect(used.issubset(axes_of(shape)), "uses an axis that is not its own")


def _verify_subscripts(
    subscripts: tuple[Index | None, ...], source: Node, shape: Shape, positions: Iterable[Node]
) -> None:
    _expect(len(subscripts) == len(source.shape), "needs one subscript for each dimension")
    expected = [(shape, DType.int64)] * subscripts.count(None)
    _expect([(arg.shape, arg.dtype) for arg in positions] == expected, "has bad positions")
    _verify_formulas([subscript for subscript in subscripts if subscript is not None], shape)
    for subscript, size in zip(subscripts, source.shape):
        if isinstance(subscript, int) and not symbols([size]):
            _expect(isinstance(size, int) and 0 <= subscript < size, "is out of bounds")


def _verify_map(node: Node, name: str) -> None:
    _expect(name in SCALAR_OPS and len(node.args) == SCALAR_OPS[name].arity, "is not a scalar operation")
    op, operands = SCALAR_OPS[name], node.args
    _expect(all(arg.shape == node.shape for arg in operands), "has an operand of another shape")
    if name == "where":
        _expect(operands[0].dtype is DType.bool, "needs a bool condition")
        operands = operands[1:]
    dtype = operands[0].dtype
    _expect(all(arg.dtype is dtype for arg in operands) and _kind(dtype) in op.accepts, "has operands of a bad type")
    _expect(node.dtype is (DType.bool if op.compares else dtype), "has the wrong type")


def _verify_accumulation(node: Node, combiner: str) -> None:
    _verify_types(node, node.args)
    _expect(_kind(node.dtype) in SCALAR_OPS[combiner].accepts, "accumulates in a bad type")


def _verify_integer_matmul(node: Node, bits: int, activations: Node, weights: Node, scales: list[Node]) -> None:
    _expect(len(node.shape) == 3 and len(activations.shape) == 5, "has a bad rank")
    *rows, taps, blocks, words = activations.shape
    outputs = node.shape[2]
    _expect(all(isinstance(size, int) for size in (taps, blocks, outputs)), "has weights of a symbolic size")
    _expect((*rows, outputs) == node.shape and words == WORDS, "does not fit its activations")
    packed = (ceil_div(outputs, STRIP), taps * blocks)
    _expect(weights.shape == (*packed, lines_of(bits), STRIP), "does not fit its weights")
    _expect(all((arg.shape, arg.dtype) == ((*packed, STRIP), DType.float16) for arg in scales), "has bad scales")
    _expect(activations.dtype is weights.dtype is DType.int32 and node.dtype is DType.float32, "has the wrong types")


def _verify_contraction(node: Node) -> None:
    _verify_types(node, node.args)
    _expect(_kind(node.dtype) == "f", "is neither float32 nor float64")
    _expect(len(node.shape) >= 2 and all(len(arg.shape) == len(node.shape) for arg in node.args), "has a bad rank")
