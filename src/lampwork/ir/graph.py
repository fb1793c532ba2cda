"""The tensor graph: pure operations on whole tensors, which have shapes but no layout yet.

Index formulas inside an operation are written over `axes_of(shape)`: the subscripts of the node's own result, unless
the operation says otherwise. Nothing broadcasts or promotes by itself: that takes a `View` or a `Cast`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

from lampwork.ir.dtypes import DType, Scalar
from lampwork.ir.index import Axis, Index, Symbol
from lampwork.ir.origin import Origin
from lampwork.ir.scalar_ops import Combiner

Shape: TypeAlias = "tuple[Index, ...]"


@lru_cache(maxsize=4096)
def axes_of(shape: Shape) -> tuple[Index, ...]:
    """The subscripts of an element of a tensor: an axis for each dimension, or 0 where the size is 1."""
    return tuple(0 if size == 1 else Axis(f"d{dim}", size) for dim, size in enumerate(shape))


@dataclass(frozen=True, slots=True)
class Input:
    """The caller's tensor at `position`, where it lies."""

    position: int
    strides: Shape


@dataclass(frozen=True, slots=True, eq=False)
class Fill:
    """One value everywhere. The node's type holds the value exactly."""

    value: Scalar

    # By spelling, so that NaN equals itself and the two zeros differ.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fill) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True, slots=True)
class Iota:
    """The value of an index formula, as int64: a position, a size, or any arithmetic on them."""

    index: Index


@dataclass(frozen=True, slots=True)
class Map:
    """One of `SCALAR_OPS`, on operands of the node's shape."""

    name: str


@dataclass(frozen=True, slots=True)
class Cast:
    """The operand in the node's type, converted as PyTorch's CPU kernels do."""


@dataclass(frozen=True, slots=True)
class View:
    """`source[subscripts]`, always in bounds: any reshape, permutation, slice, flip, broadcast or window."""

    subscripts: Shape


@dataclass(frozen=True, slots=True)
class Overlay:
    """Of `(patch, background)`: `patch[subscripts]` where no condition is negative, and `background` elsewhere.

    The subscripts need only be in bounds where the conditions hold. The background has the node's shape.
    """

    conditions: Shape
    subscripts: Shape


@dataclass(frozen=True, slots=True)
class Concat:
    dim: int


@dataclass(frozen=True, slots=True)
class Gather:
    """Of `(source, *positions)`: `source[subscripts]`, where each None takes the next of the positions.

    Positions are int64 and have the node's shape. They are clamped into bounds, so a check must come with them.
    """

    subscripts: tuple[Index | None, ...]


@dataclass(frozen=True, slots=True)
class Scatter:
    """Of `(base, updates, *positions)`: a copy of `base` with `updates` stored, or combined, at `subscripts`.

    Subscripts are over the axes of `updates`: each is one of those axes, used once, or a size, or None for the next of
    the positions. These are as in `Gather`, and have the shape of `updates`. Updates to one element apply in order,
    and in a half type each one is rounded.
    """

    subscripts: tuple[Index | None, ...]
    combiner: Combiner | None


@dataclass(frozen=True, slots=True)
class Reduce:
    """Combines along `dims`, which are in ascending order and which the result lacks. Never on a half type."""

    combiner: Combiner
    dims: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Scan:
    """The running combination along `dim`, each element included. Never on a half type."""

    combiner: Combiner
    dim: int


@dataclass(frozen=True, slots=True)
class Order:
    """The positions of the least elements along the last dimension, as int64: all of them for "sort", and otherwise as
    many as the node has. They are in order, except for "any top". NaN is the greatest. Never on a half type.

    Equal elements come as eager's own algorithms leave them. A "sort" is stable in rows of `stable_from` or more.
    """

    method: Literal["sort", "top", "any top"]
    descending: bool
    stable_from: int | None = None


@dataclass(frozen=True, slots=True)
class RowSums:
    """Of `(table [rows, width], positions [entries], bounds [runs + 1])`: `[runs, width]`, in float32 or float64.

    Run `i` is the sum of the rows at `positions[bounds[i]:bounds[i + 1]]`, each times its element of a fourth operand
    `[entries]` if there is one. Bounds are clamped into the list, and a position outside the table adds nothing.
    """


@dataclass(frozen=True, slots=True)
class Matmul:
    """`[*batch, m, k]` times `[*batch, k, n]`, in float32 or float64."""


@dataclass(frozen=True, slots=True)
class Convolution:
    """Of `(input [n, c, *space], weight [o, c / groups, *window])`, in float32 or float64, with zero padding.

    `padding` is what comes before each dimension; the node's shape implies what comes after.
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True, slots=True)
class Quantise:
    """Blocks of float32, `[..., 64]`, as the words of `quantisation.py`, `[..., 18]`.

    Each block goes through a Walsh-Hadamard transform, and is rounded to bytes with a scale of its own.
    """


@dataclass(frozen=True, slots=True)
class IntegerMatmul:
    """Of `(activations [batch, m, taps, blocks, 18], weights [strips, taps * blocks, lines, 16])`: `[batch, m, n]`.

    At 4 bits, a third operand has each block's scale for each output: `[strips, taps * blocks, 16]`, in float16.
    """

    bits: int


@dataclass(frozen=True, slots=True)
class Attention:
    """`softmax(query @ key.T * scale + bias) @ value`, in float32 or float64.

    The operands are `query [*batch, q, d]`, `key [*batch, k, d]`, `value [*batch, k, e]` and, optionally,
    `bias [*batch, q, k]`. If `causal`, query i sees keys 0 to i.
    """

    scale: float
    causal: bool
    bias_masks: bool = False  # a bias that is not zero replaces its score, whatever that is
    zeroes_hidden_rows: bool = True  # a query whose scores are all -inf gives zeros, rather than NaN
    may_round_weights: bool = False  # to bfloat16, though not in their total, as eager's kernel for that type does


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Runs `body` `trips` times on copies of its operands, with `trip` counting from 0. `Final` picks a result.

    The body has an input for each operand, whose strides are only a wish. Its writes are all that it gives, and carry
    values from one trip to the next. The node itself is a single bool that nothing may read.

    With a `span`, two more operands, of int64 `[trips]`, give each trip the values of its two symbols: a start and a
    length. `limits` are the greatest length and the greatest end, and both symbols are clamped to fit. Of the loop's
    symbols only the length may be a size, and only as a whole dimension. A trip without a length is skipped.
    """

    body: Graph
    trips: Index
    trip: Symbol
    span: tuple[Symbol, Symbol] | None = None
    limits: Shape = ()

    DEEPEST = 4  # of loops inside each other

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return (self.trip, *(self.span or ()))

    @property
    def inputs(self) -> dict[int, Node]:
        return {node.op.position: node for node in self.body.nodes if isinstance(node.op, Input)}

    @property
    def carried(self) -> list[int]:
        """For each of the body's writes, the position of its operand."""
        return [write.target.op.position for write in self.body.writes if isinstance(write.target.op, Input)]

    @property
    def facts(self) -> Shape:
        """Formulas that are never negative in the body."""
        if self.span is None:
            return (self.trips - 1 - self.trip,)
        (start, length), (longest, total) = self.span, self.limits
        return self.trips - 1 - self.trip, longest - length, total - start - length


@dataclass(frozen=True, slots=True)
class Final:
    """Of a `Loop`: what has become of its operand at `position` after the last trip."""

    position: int


Op: TypeAlias = (
    "Input | Fill | Iota | Map | Cast | View | Overlay | Concat | Gather | Scatter | Reduce | Scan"
    " | Matmul | Convolution | Attention | Quantise | IntegerMatmul | Loop | Final | Order | RowSums"
)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """Only an `Input` or a `Fill` may be statically empty, and no other node has such an operand."""

    op: Op
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    origin: Origin | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


@dataclass(frozen=True, slots=True)
class Output:
    """A fresh tensor for the caller, with strides under which no two elements overlap."""

    value: Node
    strides: Shape


@dataclass(frozen=True, slots=True)
class Check:
    """Stops the program, before any write, if the zero-dimensional bool `holds` is false."""

    holds: Node
    label: int | None


@dataclass(frozen=True, slots=True)
class Write:
    """Stores a value of its shape and type in an input that overlaps no other, after every read and check."""

    target: Node
    value: Node


@dataclass(slots=True)
class Graph:
    nodes: list[Node] = field(default_factory=list)  # operands come before their users
    outputs: list[Output] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # the first that fails is the one reported
    writes: list[Write] = field(default_factory=list)
