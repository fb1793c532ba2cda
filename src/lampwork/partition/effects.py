"""What a node does besides giving its value."""

from __future__ import annotations

import operator

import torch
from torch import fx

from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.normal_form import TensorSpec, spec_of
from lampwork.lowering import lowering_of
from lampwork.program import rollback as drawing


def computes(node: fx.Node) -> bool:
    """False for a view, a pick from a tuple, and Python's arithmetic on numbers."""
    if node.target in LATE_STEPS:
        return False
    if getattr(node.target, "__module__", None) in ("_operator", "math"):
        operands = [spec_of(operand) for operand in node.all_input_nodes]
        return any(isinstance(spec, TensorSpec) for spec in operands)
    lowering = lowering_of(node.target)
    return not (getattr(node.target, "is_view", False) or (lowering and lowering.is_view))


def storage_of(node: fx.Node) -> fx.Node:
    """The input or result that the node is a view of, or else the node itself."""
    while node.op.startswith("call_") and node.all_input_nodes and not computes(node):
        source = node.all_input_nodes[0]
        if node.target is operator.getitem and computes(source):
            break
        node = source
    return node


def written_input(node: fx.Node) -> fx.Node | None:
    """For a `copy_` to an input, or to a part of one."""
    target = storage_of(node.all_input_nodes[0]) if node.target is torch.ops.aten.copy_.default else None
    return target if target is not None and target.op == "placeholder" else None


def may_write(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    # native_batch_norm updates its running statistics without declaring it.
    return schema is None or schema.is_mutable or schema.name == "aten::native_batch_norm"


def draws(node: fx.Node) -> bool:
    return drawing.draws(node.target, node.args, node.kwargs)


def is_opaque(node: fx.Node) -> bool:
    """A custom operator or a collective may draw, log or wait, whatever its schema says."""
    return getattr(node.target, "namespace", None) not in ("aten", "prims")
