"""Cuts a graph, and cuts it again where another order gives fewer blocks or a block is too small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.ir.index import Symbol, symbols
from lampwork.partition import gathers, updates
from lampwork.partition.cutting import Subject, cut
from lampwork.partition.draws import is_separable, separate_draws
from lampwork.partition.effects import computes, may_write, written_input
from lampwork.partition.layouts import indices_of, is_size, storage_copies_read_directly
from lampwork.partition.ordering import in_rounds
from lampwork.partition.rules import CutRules
from lampwork.partition.steps import Block, Partition, TorchCall

Steps = tuple[Block | TorchCall, ...]


def partition(graph: fx.Graph, policy: CutRules | None = None) -> Partition:
    given = policy or CutRules()
    if _needs_rewriting(graph):  # copying takes a fifth as long as cutting
        original, graph = graph, fx.Graph()
        graph.output(graph.graph_copy(original, {}))
    known = _known_symbols(graph)
    subject = _prepare(graph, known, separate_draws(graph, known))
    made = Partition(graph, _cut_well(subject, given))
    return _with_updates_in_place(made, subject, given) or made


def _with_updates_in_place(made: Partition, subject: Subject, policy: CutRules) -> Partition | None:
    """Not for a program that otherwise needs no PyTorch."""
    left = [step.node for step in made.steps if isinstance(step, TorchCall) and step.computes]
    if not left or not any(map(updates.is_update, subject.calls)):
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(made.graph, copies))
    operators = [step.operators if isinstance(step, Block) else [step.node] for step in made.steps]
    steps = {copies[node]: number for number, nodes in enumerate(operators) for node in nodes}
    blanks = updates.write_in_place(graph, steps, {copies[node] for node in left}, [copies[w] for w in subject.writes])
    if blanks is None:
        return None
    blanks.update(copies[node] for node in subject.blanks)
    added = {node for node in {*graph.nodes}.difference(copies.values()) if may_write(node)}
    rules = replace(policy, keeps=lambda node: updates.REASON if node in added else policy.keeps(node))
    return Partition(graph, _cut_well(_prepare(graph, subject.known, blanks), rules))


def _cut_well(subject: Subject, given: CutRules) -> Steps:
    too_small = dict.fromkeys(gathers.lone_gathers(subject.calls), gathers.REASON)
    policy = replace(given, keeps=lambda node: too_small.get(node) or given.keeps(node))
    while True:
        steps = _fewest_blocks(subject, policy)
        blocks = [step for step in steps if isinstance(step, Block)]
        found = {node: reason for block in blocks if (reason := _too_small(block, policy)) for node in block.operators}
        if found.keys() <= too_small.keys():
            return steps
        too_small |= found


def _needs_rewriting(graph: fx.Graph) -> bool:
    return any(
        is_separable(node) or (node.target is torch.ops.aten.copy_.default and node.users) for node in graph.nodes
    )


def _known_symbols(graph: fx.Graph) -> frozenset[Symbol]:
    defining = [node for node in graph.nodes if node.op == "placeholder" or node.target in LATE_STEPS]
    return frozenset(symbols(index for node in defining for index in indices_of(node)))


def _prepare(graph: fx.Graph, known: frozenset[Symbol], blanks: set[fx.Node]) -> Subject:
    """Uses of a final `copy_` go to its placeholder."""
    nodes = list(graph.nodes)
    writes = _final_writes(nodes, known)
    for write in writes:
        write.replace_all_uses_with(write.all_input_nodes[0])
    last = set(writes)
    calls = [node for node in nodes if node.op.startswith("call_") and node not in last]
    return Subject(calls, writes, nodes[-1].all_input_nodes, known, blanks, storage_copies_read_directly(nodes))


def _final_writes(nodes: Sequence[fx.Node], known: frozenset[Symbol]) -> list[fx.Node]:
    """The writes to inputs after which nothing is computed. Any other write runs in PyTorch, in its place."""
    writes = []
    for node in reversed(nodes):
        if written_input(node):
            writes.append(node)
        elif node.op.startswith("call_") and computes(node) and not is_size(node, known):
            break
    return writes[::-1]


def _fewest_blocks(subject: Subject, policy: CutRules) -> Steps:
    steps, lowered, left = cut(subject, policy)
    if _blocks(steps) < 2:
        return steps
    sizes = {node for node in subject.calls if is_size(node, subject.known) and node not in left}
    order = in_rounds(subject.calls, lowered, left, sizes)
    if order == subject.calls:
        return steps
    reordered, _, _ = cut(replace(subject, calls=order), policy)
    return min(steps, reordered, key=_blocks)


def _blocks(steps: Sequence[Block | TorchCall]) -> int:
    return sum(isinstance(step, Block) for step in steps)


def _too_small(block: Block, policy: CutRules) -> str | None:
    size, least = max(len(block.own_operators), 1), policy.min_block_size
    return f"its block would be of size {size}, and min_block_size is {least}" if size < least else None
