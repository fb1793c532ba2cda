"""Loop nests: statements about single elements of buffers, and the kernels that run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, TypeAlias

from lampwork.ir.dtypes import DType, Scalar
from lampwork.ir.graph import Attention, Shape
from lampwork.ir.index import Axis, Index, Symbol, Variable, ceil_div, estimate, flatten, product, substitute
from lampwork.ir.scalar_ops import SCALAR_OPS, Combiner
from lampwork.ir.tile_shape import TileShape


class Home(Enum):
    """Where a buffer lives."""

    INPUT = "input"
    OUTPUT = "output"
    ARENA = "arena"
    SCRATCH = "scratch"  # each thread has its own, for the length of one kernel
    REGISTER = "register"


@dataclass(eq=False, slots=True)
class Buffer:
    """In a finished kernel every buffer has one dimension, so that a subscript is an offset."""

    shape: Shape
    dtype: DType
    home: Home = Home.ARENA
    strides: Shape | None = None  # until a layout is chosen
    position: int = 0  # among the program's inputs or outputs, or a finished kernel's buffers

    @property
    def span(self) -> Index:
        """The number of elements from the first to the last, gaps included."""
        assert self.strides is not None
        return 1 + sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides)])


# Expressions


@dataclass(frozen=True, slots=True)
class Constant:
    value: Scalar
    dtype: DType


@dataclass(frozen=True, slots=True)
class IndexValue:
    index: Index
    dtype = DType.int64


@dataclass(frozen=True, slots=True)
class Element:
    buffer: Buffer
    subscripts: Shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def offset(self) -> Index:
        assert self.buffer.strides is not None
        return flatten(self.subscripts, self.buffer.strides)


@dataclass(frozen=True, slots=True)
class Apply:
    """One of `SCALAR_OPS`, or "cast"."""

    name: str
    operands: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, slots=True)
class Guard:
    """`inside` where no condition is negative, and `outside` elsewhere. Only the chosen side may touch memory."""

    conditions: Shape
    inside: Expr
    outside: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class Lookup:
    """`body`, with `axis` set to the value of `position` clamped into its range."""

    axis: Axis
    position: Expr
    body: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class CoreResult:
    """The element that the kernel's matrix product or attention has computed."""

    dtype: DType


Expr: TypeAlias = "Constant | IndexValue | Element | Apply | Guard | Lookup | CoreResult"
Rewrite: TypeAlias = "Callable[[Expr], Expr]"


def walk(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Apply):
            pending += reversed(expr.operands)
        elif isinstance(expr, Guard):
            pending += (expr.outside, expr.inside)
        elif isinstance(expr, Lookup):
            pending += (expr.body, expr.position)


def elements_in(expr: Expr) -> list[Element]:
    return [part for part in walk(expr) if isinstance(part, Element)]


def indices_in(expr: Expr) -> Iterator[Index]:
    for part in walk(expr):
        if isinstance(part, Element):
            yield from part.subscripts
        elif isinstance(part, Guard):
            yield from part.conditions
        elif isinstance(part, IndexValue):
            yield part.index
        elif isinstance(part, Lookup):
            yield part.axis.extent


def zero_padding(expr: Expr) -> tuple[Shape, Expr]:
    """The conditions outside which the expression is zero, and what it is where they hold."""
    if not isinstance(expr, Guard) or not isinstance(expr.outside, Constant) or repr(expr.outside.value) != "0.0":
        return (), expr
    conditions, inside = zero_padding(expr.inside)
    return (*expr.conditions, *conditions), inside


def arithmetic_cost(expr: Expr) -> int:
    """Roughly, in vector instructions."""
    return sum(SCALAR_OPS[p.name].cost if p.name != "cast" else 2 for p in walk(expr) if isinstance(p, Apply))


def rewrite(
    expr: Expr, on_element: Callable[[Element], Expr], on_index: Callable[[Index], Index] | None = None
) -> Expr:
    """Replaces each element, and each index that is not a subscript."""
    if isinstance(expr, Element):
        return on_element(expr)
    if isinstance(expr, Apply):
        return Apply(expr.name, tuple([rewrite(x, on_element, on_index) for x in expr.operands]), expr.dtype)
    if isinstance(expr, Guard):
        conditions = tuple(map(on_index, expr.conditions)) if on_index else expr.conditions
        inside, outside = rewrite(expr.inside, on_element, on_index), rewrite(expr.outside, on_element, on_index)
        return Guard(conditions, inside, outside, expr.dtype)
    if isinstance(expr, Lookup):
        position, body = rewrite(expr.position, on_element, on_index), rewrite(expr.body, on_element, on_index)
        return Lookup(expr.axis, position, body, expr.dtype)
    if isinstance(expr, IndexValue) and on_index:
        return IndexValue(on_index(expr.index))
    return expr


def substituting(values: Mapping[Variable, Index]) -> Rewrite:
    def on_element(element: Element) -> Element:
        return Element(element.buffer, tuple([substitute(subscript, values) for subscript in element.subscripts]))

    return lambda expr: rewrite(expr, on_element, lambda index: substitute(index, values))


# Statements


@dataclass(frozen=True, slots=True)
class Statement:
    """Runs at each point of the kernel's outer axes and its own `inner` ones.

    - "assign" stores the value.
    - "reduce" combines the values over the inner axes and stores the result once.
    - "scan" stores the combination of the values so far.
    - "scatter" stores the value at a target that depends on data, combined with what is there if there is a combiner.
    - "quantise" takes a value for each place of a block, and stores each of the block's words: see `quantisation.py`.
    """

    target: Expr  # an element, inside lookups for a scatter
    value: Expr
    inner: tuple[Axis, ...] = ()
    kind: Literal["assign", "reduce", "scan", "scatter", "quantise"] = "assign"
    combiner: Combiner | None = None

    @property
    def stored(self) -> Element:
        target = self.target
        while isinstance(target, Lookup):
            target = target.body
        assert isinstance(target, Element)
        return target

    @property
    def loaded(self) -> list[Element]:
        if isinstance(self.target, Element):
            return elements_in(self.value)
        return elements_in(self.value) + elements_in(self.target)[:-1]

    def rewritten(self, change: Rewrite, inner: tuple[Axis, ...] | None = None) -> Statement:
        inner = self.inner if inner is None else inner
        return Statement(change(self.target), change(self.value), inner, self.kind, self.combiner)


# The register-tiled computations, of which a kernel has at most one. Its statements run on each result.


@dataclass(frozen=True, slots=True)
class Factor:
    """The operand of a register tile whose elements are broadcast, over the axes `rows` and `depth`.

    It is read where it lies, or else its rows are first copied to `copy`, in vectors along `copy_along`.
    """

    value: Expr
    rows: Axis
    depth: Axis
    copy: Buffer | None = None
    copy_along: Axis | None = None
    depth_block: Index = 1  # each copy starts at a multiple of this

    def rewritten(self, change: Rewrite) -> Factor:
        return replace(self, value=change(self.value))


@dataclass(frozen=True, slots=True)
class Blocking:
    """How much of a matrix product one thread works on at a time."""

    depth: Index  # steps of the first depth axis
    panels: Index
    rows: Index
    band: int  # rows that are copied, or finished, together
    packed: Buffer  # the right operand's block, panel by panel
    sums: Buffer
    flipped: Buffer | None  # a band of sums transposed, for statements whose buffers lie along the rows
    streams_right: bool  # the right operand comes from main memory, so its next block is worth prefetching
    prefetches_results: bool  # their memory may be far off, or in another core's cache
    packs_singly: bool = False  # each panel just before its use, so `packed` has room for one


@dataclass(frozen=True, slots=True)
class Streaming:
    """For a product with too few rows to tile: the right operand is read once, in vectors `along` one of its axes."""

    along: Axis
    panels: int
    packed: Buffer  # the left operand
    sums: Buffer


@dataclass(frozen=True, slots=True)
class Product:
    """The sum over `depth` of `left * right`, vectorised along `columns`, on which `left` does not depend."""

    batch: tuple[Axis, ...]
    columns: Axis
    depth: tuple[Axis, ...]
    left: Factor  # its one depth axis counts through all of ours
    right: Expr
    blocking: Blocking | Streaming | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.left.rows, self.columns)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.left.value, self.right

    @property
    def work(self) -> Index:
        return product([axis.extent for axis in (*self.axes, *self.depth)])

    def rewritten(self, change: Rewrite) -> Product:
        return replace(self, left=self.left.rewritten(change), right=change(self.right))


@dataclass(frozen=True, slots=True)
class AttentionBlocking:
    batch: tuple[Axis, ...]  # in the order of their loops
    keys: int
    skips_hidden: bool  # keys that the bias hides
    packed: Buffer  # one panel of queries
    scores: Buffer
    sums: Buffer


@dataclass(frozen=True, slots=True)
class Attend:
    """Attention, vectorised along `columns`, the queries. `key.rows` and `value.depth` are the same axis."""

    batch: tuple[Axis, ...]
    columns: Axis
    query: Expr
    key: Factor
    value: Factor
    bias: Expr | None
    op: Attention
    blocking: AttentionBlocking | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.value.rows, self.columns)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.query, self.key.value, self.value.value) + (() if self.bias is None else (self.bias,))

    @property
    def work(self) -> Index:
        pairs = product([axis.extent for axis in (*self.batch, self.columns, self.key.rows)])
        return pairs * (self.key.depth.extent + self.value.rows.extent + 32)

    def rewritten(self, change: Rewrite) -> Attend:
        key, value = self.key.rewritten(change), self.value.rewritten(change)
        bias = None if self.bias is None else change(self.bias)
        return replace(self, query=change(self.query), key=key, value=value, bias=bias)


@dataclass(frozen=True, slots=True)
class WinogradBlocking:
    channels: int
    panels: int
    rows: int  # filters whose results are kept from one block of the channels to the next
    packed: Buffer  # the transformed image
    weights: Buffer  # a tile of transformed filters
    sums: Buffer
    results: Buffer


@dataclass(frozen=True, slots=True)
class Winograd:
    """A 3x3 convolution in float32 with a stride of 1, computed in squares of 2x2 results.

    `image` is over the sample, the channel, and a `row` and `column` of the padded image, with `MARGIN` more columns
    on its left. The weight's depth counts through the channels and the taps, in the order in which they lie.
    """

    MARGIN = 32  # a vector of squares may start before its row

    sample: Axis
    y: Axis
    x: Axis
    channel: Axis
    row: Axis
    column: Axis
    image: Expr
    weight: Factor
    channels_last: bool  # of the weight
    blocking: WinogradBlocking | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.sample, self.weight.rows, self.y, self.x

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.weight.value, self.image

    @property
    def squares(self) -> Index:
        return self.sample.extent * ceil_div(self.y.extent, 2) * ceil_div(self.x.extent, 2)

    @property
    def work(self) -> Index:
        return 16 * self.squares * self.weight.rows.extent * self.channel.extent

    def rewritten(self, change: Rewrite) -> Winograd:
        return replace(self, image=change(self.image), weight=self.weight.rewritten(change))


@dataclass(frozen=True, slots=True)
class DepthwiseBlocking:
    rows: int  # of results, in a band
    prefetches: bool  # the same band of the next plane
    # For an expansion: the panels of a band's pixels, and a tile of its planes.
    packed: Buffer | None = None
    sums: Buffer | None = None


@dataclass(frozen=True, slots=True)
class Expansion:
    """A 1x1 convolution that makes the image of a depthwise one. The weight's rows are that one's channels."""

    weight: Factor
    pixels: Axis  # counts through a plane, row by row
    source: Expr
    activation: Expr  # of the sum, which is its `CoreResult`; it does not depend on `pixels`
    size: tuple[int, int]  # of a plane
    padding: tuple[int, int]  # above it, and to its left

    def rewritten(self, change: Rewrite) -> Expansion:
        weight = self.weight.rewritten(change)
        return replace(self, weight=weight, source=change(self.source), activation=change(self.activation))


@dataclass(frozen=True, slots=True)
class Depthwise:
    """A convolution with one channel for each filter, vectorised along `x`.

    `image` is over the batch, the first of the `taps`, and a `row` and `column` of the padded image. It is zero for a
    good way past the last of each. `weight` is over the batch and the taps. Strides and dilations are along y and x.
    """

    batch: tuple[Axis, ...]  # with the results' third dimension, if they have one
    y: Axis
    x: Axis
    taps: tuple[Axis, Axis, Axis]
    row: Axis
    column: Axis
    image: Expr
    weight: Expr
    stride: tuple[int, int]
    dilation: tuple[int, int]
    blocking: DepthwiseBlocking | None = None
    expansion: Expansion | None = None  # then `image` has a `CoreResult` where it would read a pixel

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.y, self.x)

    @property
    def operands(self) -> tuple[Expr, ...]:
        made = self.expansion
        return (self.weight, self.image) + ((made.weight.value, made.source, made.activation) if made else ())

    @property
    def work(self) -> Index:
        own, made = product([axis.extent for axis in (*self.axes, *self.taps)]), self.expansion
        return own + (product([axis.extent for axis in (*self.batch, made.pixels, made.weight.depth)]) if made else 0)

    def rewritten(self, change: Rewrite) -> Depthwise:
        expansion = self.expansion and self.expansion.rewritten(change)
        return replace(self, image=change(self.image), weight=change(self.weight), expansion=expansion)


@dataclass(frozen=True, slots=True)
class IntegerBlocking:
    vectors: int  # of tokens, that are packed together
    sums: Buffer
    packed: Buffer | None = None
    unpacked: Buffer | None = None  # a band of weights, as the tile wants them
    flipped: Buffer | None = None  # as in `Blocking`


@dataclass(frozen=True, slots=True)
class IntegerProduct:
    """Quantised activations times packed weights, vectorised along `tokens`, or along `outputs` if it is thin.

    `activations` is over the batch, the tokens, the tap, the block and the word. `weights` and `scales` are the first
    of their strip's.
    """

    batch: tuple[Axis, ...]
    tokens: Axis
    outputs: Axis
    tap: Axis
    block: Axis
    word: Axis
    activations: Expr
    weights: Expr
    scales: Expr | None
    bits: int
    is_thin: bool
    blocking: IntegerBlocking | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.tokens, self.outputs) if self.is_thin else (*self.batch, self.outputs, self.tokens)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.activations, self.weights) + (() if self.scales is None else (self.scales,))

    @property
    def blocks(self) -> int:
        return estimate(self.tap.extent * self.block.extent)

    @property
    def work(self) -> Index:
        """Four products take one operation, but a thin one waits for memory."""
        return product([axis.extent for axis in self.axes]) * self.blocks * (64 if self.is_thin else 16)

    def rewritten(self, change: Rewrite) -> IntegerProduct:
        scales = None if self.scales is None else change(self.scales)
        return replace(self, activations=change(self.activations), weights=change(self.weights), scales=scales)


Core: TypeAlias = "Product | Attend | Winograd | Depthwise | IntegerProduct"


# Kernels


@dataclass(frozen=True, slots=True)
class Loops:
    """Nested loops, outermost first. The last one takes `width` steps at a time, as a vector."""

    axes: tuple[Axis, ...]
    width: int = 1

    @property
    def volume(self) -> Index:
        return product([axis.extent for axis in self.axes])


@dataclass(frozen=True, slots=True)
class Stage:
    """Statements that share their inner loops."""

    loops: Loops
    statements: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Routine:
    """Code that is written out by itself, for a kernel's whole buffers: see `schedule/routines.py`."""

    name: str
    numbers: tuple[Index, ...]


@dataclass(frozen=True, slots=True)
class Kernel:
    """One function. It is given the address of each buffer in `arguments`, then the value of each of `sizes`.

    Threads divide the outer loops between them, or, if the kernel has `partials`, the inner ones: each reduction then
    leaves one partial result for each of `pieces` there, and every thread combines them.
    """

    arguments: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    scratch: tuple[Buffer, ...]
    outer: Loops
    stages: tuple[Stage, ...]
    core: Core | None = None
    partials: Buffer | None = None
    pieces: int = 1
    tile: TileShape | None = None  # if it is not the machine's usual one
    routine: Routine | None = None  # in place of loops and stages
    siblings: int = 1  # products with one right operand; it is given the buffers of each, and then the sizes of each
