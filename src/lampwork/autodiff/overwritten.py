"""Autograd saves tensors, not their values, so a backward pass reads whatever was since written through `.data`.

In a recorded graph, such a write is a `copy` marked `keeps_history`.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from lampwork.capture.gradients.joint import Joint, in_backward
from lampwork.graph.nodes import is_view, is_write, operand_of, placeholder
from lampwork.graph.normal_form import annotate, notes


def reading_what_was_written(joint: Joint) -> Joint:
    """Changes the graph. An input that is so written gains a twin, marked `after_writing`, to be saved in its place."""
    graph, inputs = joint.graph, joint.inputs
    writes = [node for node in graph.nodes if notes(node).keeps_history]
    if not writes:
        return joint
    start = next((node for node in graph.nodes if node.op != "placeholder" and in_backward(node)), graph.output_node())
    latest: dict[fx.Node, fx.Node] = {}
    twins = 0
    for write in reversed(writes):
        for store in filter(is_write, write.users):
            with graph.inserting_after(inputs[-1]):
                latest[write] = placeholder(graph, operand_of(store))
            annotate(latest[write], after_writing=inputs.index(operand_of(store)))
            twins += 1
        latest[operand_of(write)] = latest.get(write, write)
    for node in [node for node in graph.nodes if node.op == "call_function" and not in_backward(node)]:
        if node not in latest and is_view(node) and operand_of(node) in latest:
            with graph.inserting_before(start):
                latest[node] = graph.node_copy(node, lambda operand: latest.get(operand, operand))
                annotate(latest[node], backward=True)
    for old, new in latest.items():
        old.replace_all_uses_with(new, in_backward)
    return replace(joint, input_count=joint.input_count + twins)
