"""Chooses the nodes that get a statement of their own. Every other node is written out inside its users.

A root need not reach memory: fusion may later put it in the same kernel as its users. So the rule can be strict, and
all but forbid computing anything twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

from lampwork.ir import graph as ir
from lampwork.ir.index import Axis, estimate, product, variables
from lampwork.ir.scalar_ops import SCALAR_OPS

_ALWAYS_ROOTS = (
    ir.Reduce,
    ir.Scan,
    ir.Order,
    ir.RowSums,
    ir.Scatter,
    ir.Matmul,
    ir.Convolution,
    ir.Attention,
    ir.Loop,
    ir.Final,
    ir.Quantise,
    ir.IntegerMatmul,
)
_TILED = (ir.Matmul, ir.Convolution, ir.Attention, ir.IntegerMatmul)

_LARGEST_EXPRESSION = 48  # nodes; this bounds both the depth of recursion and the size of a statement
_FEW_IN = 16  # one element in so many
_CHEAP_TO_REPEAT = 8  # of arithmetic that reads no memory
_CHEAP_TO_BROADCAST = 20  # less than a transcendental; it usually moves out of the inner loop anyway


class _Repeats(IntEnum):
    """How often users evaluate each element of a node."""

    ONCE = 0
    BROADCAST = 1
    OFTEN = 2


@dataclass(frozen=True, slots=True)
class _Inlined:
    size: int = 1
    cost: int = 0
    loads: bool = False


_LOADED = _Inlined(loads=True)


def find_roots(graph: ir.Graph, chosen: Collection[ir.Node] = ()) -> set[ir.Node]:
    """Those that are `chosen` are roots in any case."""
    results = [output.value for output in graph.outputs] + [write.value for write in graph.writes]
    results += [check.holds for check in graph.checks]
    roots = {node for node in results if not _is_free(node)}
    uses, repeats = _demands(graph, results)
    inlined: dict[ir.Node, _Inlined] = {}
    for node in graph.nodes:
        if isinstance(node.op, ir.Input):
            inlined[node] = _LOADED
            continue
        parts = [inlined[arg] for arg in node.args]
        whole = _Inlined(
            size=1 + sum(part.size for part in parts),
            cost=_own_cost(node) + sum(part.cost for part in parts),
            loads=any(part.loads for part in parts),
        )
        wasteful = not _is_free(node) and (
            (uses[node] > 1 and (whole.loads or whole.cost > _CHEAP_TO_REPEAT))
            or repeats[node] is _Repeats.OFTEN
            or (repeats[node] is _Repeats.BROADCAST and whole.cost > _CHEAP_TO_BROADCAST)
        )
        if wasteful or node in chosen or whole.size > _LARGEST_EXPRESSION or isinstance(node.op, _ALWAYS_ROOTS):
            roots.add(node)
        inlined[node] = _LOADED if node in roots else whole
    return roots


def _is_free(node: ir.Node) -> bool:
    """Whether the node costs no more than loading its value would."""
    if isinstance(node.op, ir.Cast):
        return node.dtype.size > node.args[0].dtype.size
    if isinstance(node.op, ir.Overlay):
        return isinstance(node.args[1].op, ir.Fill)
    if isinstance(node.op, ir.Map) and node.op.name == "where":  # of two constants, it widens a mask
        return all(isinstance(arg.op, ir.Fill) for arg in node.args[1:])
    return isinstance(node.op, ir.View | ir.Input | ir.Fill | ir.Iota)


def _own_cost(node: ir.Node) -> int:
    if isinstance(node.op, ir.Map):
        return SCALAR_OPS[node.op.name].cost
    return 0 if _is_free(node) else 2


def _demands(graph: ir.Graph, results: list[ir.Node]) -> tuple[dict[ir.Node, int], dict[ir.Node, _Repeats]]:
    """Counts the uses of each node, looking through the free ones, which are copied into each of their users."""
    uses = dict.fromkeys(graph.nodes, 0)
    repeats = dict.fromkeys(graph.nodes, _Repeats.ONCE)
    for node in results:
        uses[node] += 1
    prologues = _prologues(graph)
    for node in reversed(graph.nodes):
        free = _is_free(node)
        # What only a gather of a few elements needs is computed for those alone, and is no reason to store the rest.
        sampled = uses[node] == 0 and not isinstance(node.op, _ALWAYS_ROOTS)
        for number, arg in enumerate(node.args):
            if not sampled and not (number == 0 and _takes_few(node)):
                uses[arg] += uses[node] if free else 1
            inherited = repeats[node] if free else _Repeats.OFTEN if node in prologues else _Repeats.ONCE
            if arg not in prologues:
                repeats[arg] = max(repeats[arg], inherited, _repeats_of(node, number))
    return uses, repeats


def _prologues(graph: ir.Graph) -> set[ir.Node]:
    """Single operations that a tiled kernel does as it reads, since storing their results would cost more.

    One is the sum of two broadcast biases. The other is a squeeze-and-excitation gate before a 1x1 convolution: the
    image is in memory already, because the gate needs its mean.
    """
    uses, found = Counter(arg for node in graph.nodes for arg in node.args), set()
    for node in graph.nodes:
        if isinstance(node.op, ir.Attention) and (bias := node.args[-1]).op == ir.Map("add") and len(node.args) > 3:
            if all(map(_is_broadcast, bias.args)):
                found.add(bias)
        elif isinstance(node.op, ir.Convolution) and product(node.args[1].shape[2:]) == 1:
            gated = node.args[0]
            if gated.op == ir.Map("mul"):
                image, gate = sorted(gated.args, key=_is_broadcast)
                if _is_broadcast(gate) and uses[image] > 1:
                    found.add(gated)
    return {node for node in found if uses[node] == 1}


def _is_broadcast(node: ir.Node) -> bool:
    return isinstance(node.op, ir.View) and 2 * estimate(product(node.args[0].shape)) <= estimate(product(node.shape))


def _takes_few(node: ir.Node) -> bool:
    if not isinstance(node.op, ir.Gather):
        return False
    return _FEW_IN * estimate(product(node.shape)) <= estimate(product(node.args[0].shape))


def _repeats_of(node: ir.Node, operand: int) -> _Repeats:
    if isinstance(node.op, _TILED):
        return _Repeats.OFTEN
    if operand > 0 or not isinstance(node.op, ir.View | ir.Overlay | ir.Gather):
        return _Repeats.ONCE
    elements, source_elements = estimate(product(node.shape)), estimate(product(node.args[0].shape))
    if isinstance(node.op, ir.Gather):
        return _Repeats.OFTEN if elements > source_elements else _Repeats.ONCE
    moving = {variable for subscript in node.op.subscripts for variable in variables(subscript)}
    reads = estimate(product([axis.extent for axis in moving if isinstance(axis, Axis)]))
    # A border of padding adds a few reads; overlapping windows multiply them.
    if 2 * reads > 3 * source_elements and not (isinstance(node.op, ir.Overlay) and _is_shifted(node)):
        return _Repeats.OFTEN
    return _Repeats.BROADCAST if elements > reads else _Repeats.ONCE


def _is_shifted(node: ir.Node) -> bool:
    """Whether an overlay shows each element of its patch once at most, each subscript following one axis."""
    assert isinstance(node.op, ir.Overlay)
    return all(sum(isinstance(v, Axis) for v in variables(subscript)) <= 1 for subscript in node.op.subscripts)
