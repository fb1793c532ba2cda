"""Runs a tensor graph with NumPy, slowly and plainly. It says what each operation means, and tests compare with it.

NumPy has no bfloat16, so such a tensor is a float32 array that holds only bfloat16 values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lampwork.errors import CheckFailed
from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.index import Atom, Axis, Binary, Index, Maximum, Symbol, terms_of
from lampwork.ir.integer_evaluator import integer_matmul, quantise

Array = Any


def evaluate(graph: ir.Graph, inputs: Sequence[Array], sizes: Mapping[Symbol, int] | None = None) -> list[Array]:
    """Returns the outputs and stores the writes in `inputs`, or raises `CheckFailed` having done neither."""
    evaluator = _Evaluator(inputs, sizes or {})
    values: dict[ir.Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            value = evaluator.run(node, [values[arg] for arg in node.args])
            if not isinstance(node.op, ir.Loop):
                value = np.broadcast_to(_stored(np.asarray(value), node.dtype), evaluator.shape(node.shape))
            values[node] = value
    for check in graph.checks:
        if not values[check.holds]:
            raise CheckFailed(check.label)
    for write in graph.writes:
        assert isinstance(write.target.op, ir.Input)
        inputs[write.target.op.position][...] = values[write.value]
    return [values[output.value].copy() for output in graph.outputs]


def _stored(value: Array, dtype: DType) -> Array:
    """Always a copy. Like PyTorch, goes to a half type by way of float32, and to uint8 by way of int64."""
    if dtype.is_half or dtype is DType.uint8:
        value = value.astype(np.float32 if dtype.is_half else np.int64)
    if dtype is not DType.bfloat16:
        return value.astype(dtype.name)
    bits = value.view(np.uint32)
    rounded = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, np.uint32)
    return np.where(np.isnan(value), value, rounded.view(np.float32))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*[arg.astype(np.float64) for arg in args])


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


_MAPS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "fma": _in_double(lambda a, b, c: a * b + c),
    "quotient": _quotient,
    "remainder": np.fmod,
    "maximum": lambda a, b: np.where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: np.where((b < a) | (b != b), b, a),
    "round": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "erf": np.vectorize(math.erf, [np.float64]),
    "erfc": np.vectorize(math.erfc, [np.float64]),
    "lgamma": np.vectorize(_lgamma, [np.float64]),
    **{name: getattr(np, name) for name in ["abs", "floor", "ceil", "trunc", "copysign", "where", "nextafter"]},
}
_COMBINERS = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _wide(value: Array) -> Array:
    """Sums are made in double precision, since the order of a backend's additions is its own affair."""
    return value.astype(np.float64) if value.dtype.kind == "f" else value


class _Evaluator:
    def __init__(self, inputs: Sequence[Array], sizes: Mapping[Symbol, int]) -> None:
        self.inputs, self.sizes = inputs, sizes

    def shape(self, shape: ir.Shape) -> tuple[int, ...]:
        return tuple(int(self.index(size, ())) for size in shape)

    def index(self, index: Index, shape: ir.Shape) -> Array:
        """The formula at every element of a shape, as an array that broadcasts to it."""
        terms = terms_of(index).items()
        return sum(n * math.prod([self._atom(atom, shape) for atom in atoms]) for atoms, n in terms)

    def _atom(self, atom: Atom, shape: ir.Shape) -> Array:
        if isinstance(atom, Symbol):
            return self.sizes[atom]
        if isinstance(atom, Axis):
            later_dims = len(shape) - 1 - ir.axes_of(shape).index(atom)
            return np.arange(self.index(atom.extent, ())).reshape(-1, *[1] * later_dims)
        assert isinstance(atom, Binary)
        left, right = self.index(atom.left, shape), self.index(atom.right, shape)
        return np.maximum(left, right) if isinstance(atom, Maximum) else atom.apply(left, right)

    def places(
        self, source: Array, subscripts: Sequence[Index | None], shape: ir.Shape, positions: Sequence[Array] = ()
    ) -> tuple[Array, ...]:
        remaining, places = iter(positions), []
        for subscript, size in zip(subscripts, source.shape):
            place = np.clip(next(remaining), 0, size - 1) if subscript is None else self.index(subscript, shape)
            place = np.broadcast_to(place, self.shape(shape))
            assert np.all((place >= 0) & (place < size)), f"{subscript} is out of bounds"
            places.append(place)
        return tuple(places)

    def run(self, node: ir.Node, args: list[Array]) -> Array:
        match node.op:
            case ir.Input(position):
                assert self.inputs[position].shape == self.shape(node.shape), "an input has the wrong shape"
                return self.inputs[position]
            case ir.Fill(value):
                return value
            case ir.Iota(index):
                return self.index(index, node.shape)
            case ir.Map(name):
                return (_MAPS.get(name) or _in_double(getattr(np, name)))(*args)
            case ir.Cast():
                return args[0]
            case ir.View(subscripts) | ir.Gather(subscripts):
                return args[0][self.places(args[0], subscripts, node.shape, args[1:])]
            case ir.Overlay() as op:
                return self._overlay(op, node.shape, *args)
            case ir.Concat(dim):
                return np.concatenate(args, dim)
            case ir.Scatter() as op:
                return self._scatter(op, node, *args)
            case ir.Reduce(combiner, dims):
                start = node.dtype.lowest if combiner == "maximum" else node.dtype.highest
                return _COMBINERS[combiner].reduce(
                    _wide(args[0]), dims, initial={"add": 0, "mul": 1}.get(combiner, start)
                )
            case ir.Scan(combiner, dim):
                return _COMBINERS[combiner].accumulate(args[0], dim)
            case ir.Order(_, descending):  # always stable, so only the values that it picks are a kernel's
                order = np.argsort(args[0][..., ::-1] if descending else args[0], kind="stable")
                order = args[0].shape[-1] - 1 - order[..., ::-1] if descending else order
                return order[..., : self.shape(node.shape)[-1]]
            case ir.RowSums():
                return _row_sums(*args)
            case ir.Matmul():
                return _wide(args[0]) @ _wide(args[1])
            case ir.Convolution() as op:
                return _convolve(op, _wide(args[0]), _wide(args[1]), self.shape(node.shape))
            case ir.Quantise():
                return quantise(args[0])
            case ir.IntegerMatmul(bits):
                return integer_matmul(bits, self.shape(node.shape)[2], *args)
            case ir.Attention() as op:
                return _attend(op, *map(_wide, args))
            case ir.Loop() as op:
                return self._loop(op, args)
            case ir.Final(position):
                return args[0][position]

    def _loop(self, op: ir.Loop, args: list[Array]) -> list[Array]:
        operands = [np.array(arg) for arg in args]
        for trip in range(self.index(op.trips, ())):
            values = [trip]
            if op.span and args[-1][trip] <= 0:
                continue
            if op.span:
                longest, total = self.shape(op.limits)
                length = max(min(int(args[-1][trip]), longest, total), 1)
                values += max(min(int(args[-2][trip]), total - length), 0), length
            evaluate(op.body, operands, {**self.sizes, **dict(zip(op.symbols, values))})
        return operands

    def _overlay(self, op: ir.Overlay, shape: ir.Shape, patch: Array, background: Array) -> Array:
        covered = np.ones(background.shape, bool)
        for condition in op.conditions:
            covered &= self.index(condition, shape) >= 0
        places = tuple(np.broadcast_to(self.index(at, shape), covered.shape)[covered] for at in op.subscripts)
        assert all(np.all(place >= 0) for place in places), f"{op.subscripts} is out of bounds"
        result = background.copy()
        result[covered] = patch[places]
        return result

    def _scatter(self, op: ir.Scatter, node: ir.Node, base: Array, updates: Array, *positions: Array) -> Array:
        result = base.copy()
        places = tuple(place.ravel() for place in self.places(base, op.subscripts, node.args[1].shape, positions))
        if op.combiner and node.dtype.is_half:
            for *place, update in zip(*places, updates.ravel()):
                combined = _COMBINERS[op.combiner](result[tuple(place)], update)
                result[tuple(place)] = _stored(np.asarray(combined), node.dtype)
        elif op.combiner:
            _COMBINERS[op.combiner].at(result, places, updates.ravel())
        else:
            result[places] = updates.ravel()
        return result


def _row_sums(table: Array, positions: Array, bounds: Array, weights: Array = 1) -> Array:
    is_inside = (positions >= 0) & (positions < len(table))
    rows = _wide(table)[np.where(is_inside, positions, 0)] * np.reshape(weights, (-1, 1))
    rows, bounds = np.where(is_inside[:, None], rows, 0), bounds.clip(0, len(positions))
    return np.stack([rows[start:stop].sum(0) for start, stop in itertools.pairwise(bounds)])


def _convolve(op: ir.Convolution, image: Array, weight: Array, shape: tuple[int, ...]) -> Array:
    batch, _, *space = shape
    window = weight.shape[2:]
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(space, op.stride, window, op.dilation)]
    margins = [(before, max(end - before - size, 0)) for before, end, size in zip(op.padding, reach, image.shape[2:])]
    image = np.pad(image, [(0, 0), (0, 0), *margins])
    total = np.zeros((batch, op.groups, shape[1] // op.groups, math.prod(space)))
    for tap in itertools.product(*map(range, window)):
        cuts = [slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in zip(tap, op.dilation, space, op.stride)]
        pixels = image[:, :, *cuts].reshape(batch, op.groups, weight.shape[1], -1)
        total += weight[:, :, *tap].reshape(op.groups, -1, weight.shape[1]) @ pixels
    return total.reshape(shape)


def _attend(op: ir.Attention, query: Array, key: Array, value: Array, bias: Array = 0) -> Array:
    scores = query @ key.swapaxes(-1, -2) * op.scale
    if op.causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    scores = np.where(bias == 0, scores, bias) if op.bias_masks else scores + bias
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    return np.where((top == -np.inf) & op.zeroes_hidden_rows, 0, weights @ value / weights.sum(-1, keepdims=True))
