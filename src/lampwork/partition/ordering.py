"""Orders a graph's nodes so that cutting it in that order gives the fewest blocks.

Work alternates between rounds: PyTorch's calls in the even ones, a block in each odd one. Putting every node in its
earliest round finds the fewest rounds. Each then goes as near its place in the program as those rounds allow, since
the earliest would part a cheap operator from the user that it fuses with.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence

from torch import fx

from lampwork.graph import normal_form
from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.normal_form import TensorSpec, spec_of
from lampwork.ir.index import Symbol, symbols
from lampwork.partition.effects import computes, draws, is_opaque, may_write
from lampwork.partition.emptiness import NEVER_EMPTY, vanishing_factors
from lampwork.partition.layouts import indices_of

_TORCH, _BLOCK = 0, 1


def in_rounds(
    nodes: Sequence[fx.Node], lowered: Container[fx.Node], left: Container[fx.Node], sizes: Container[fx.Node]
) -> list[fx.Node]:
    """`lowered` and `left` are the nodes that go to blocks and to PyTorch. `sizes` wait for nothing."""
    sides = {node: _BLOCK if node in lowered else _TORCH for node in nodes if node in lowered or node in left}
    needs = _dependencies(nodes, sides, sizes)

    def not_before(node: fx.Node, rounds: dict[fx.Node, int]) -> int:
        start = max((rounds[need] for need in needs[node]), default=0)
        return start + (start - sides[node]) % 2 if node in sides else start

    earliest: dict[fx.Node, int] = {}
    for node in nodes:
        earliest[node] = not_before(node, earliest)
    latest = dict.fromkeys(nodes, max((earliest[node] for node in sides if sides[node] == _BLOCK), default=1) + 1)
    for node in reversed(nodes):
        if node in sides:
            latest[node] -= (latest[node] - sides[node]) % 2
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])

    rounds: dict[fx.Node, int] = {}
    current = 0
    for node in nodes:
        rounds[node] = not_before(node, rounds)
        if sides.get(node) == _BLOCK:
            rounds[node] = max(rounds[node], min(current | 1, latest[node]))
        if node in sides:
            current = rounds[node]
    # What passes between devices goes through PyTorch, so within a round each device's nodes can come together.
    # So can those that vanish with the same selection, each group after any that it needs.
    numbers = {NEVER_EMPTY: 0}
    groups: dict[fx.Node, int] = {}
    for node in nodes:
        own = numbers.setdefault(vanishing_factors(node), len(numbers)) if sides.get(node) == _BLOCK else 0
        groups[node] = max([own, *[groups[need] for need in needs[node] if rounds[need] == rounds[node]]])
    return sorted(nodes, key=lambda n: (rounds[n], _device(n), groups[n]) if rounds[n] % 2 else (rounds[n], "", 0))


def _dependencies(
    nodes: Sequence[fx.Node], sides: dict[fx.Node, int], sizes: Container[fx.Node]
) -> dict[fx.Node, list[fx.Node]]:
    """A node's operands, and whatever else must stay before it."""
    needs: dict[fx.Node, list[fx.Node]] = {}
    last_check: list[fx.Node] = []
    last_effect: list[fx.Node] = []
    last_write: list[fx.Node] = []
    since_write: list[fx.Node] = []
    last_late: list[fx.Node] = []
    defined_by: dict[Symbol, fx.Node] = {}
    for node in nodes:
        needs[node] = [] if node in sizes else [*filter(needs.__contains__, node.all_input_nodes), *last_write]
        # A result, the reading of its sizes and the checks on them then fall in one round, and so stay in order.
        if node.target in LATE_STEPS or (node not in sizes and _is_measured(node)):
            needs[node] += last_late
        if defined_by and node not in sizes:
            used = symbols(index for near in (node, *node.all_input_nodes) for index in indices_of(near))
            needs[node] += [defined_by[symbol] for symbol in used if symbol in defined_by]
        if node.target in LATE_STEPS:
            last_late = [node]
            defined_by |= dict.fromkeys(symbols(indices_of(node)), node)
        if node.target is normal_form.check:
            needs[node] += last_check
            last_check = [node]
        elif sides.get(node) == _TORCH and computes(node):
            needs[node] += last_check  # which could be what keeps the call from raising
            if draws(node) or is_opaque(node):
                needs[node] += last_effect + last_late
                last_effect = [node]
            if may_write(node):
                needs[node] += since_write
                last_write, since_write = [node], []
        since_write.append(node)
    return needs


def _is_measured(node: fx.Node) -> bool:
    picks = [user for user in node.users if user.target is operator.getitem]
    return any(user.target in LATE_STEPS for result in (node, *picks) for user in result.users)


def _device(node: fx.Node) -> str:
    """That of its first result that is a tensor, or else of its first operand."""
    while True:
        spec = spec_of(node)
        for result in spec if isinstance(spec, tuple) else (spec,):
            if isinstance(result, TensorSpec):
                return str(result.device)
        if not node.all_input_nodes:
            return ""
        node = node.all_input_nodes[0]
