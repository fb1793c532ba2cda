"""Separates PyTorch's drawing of random numbers from the tensors around it.

A seed must give eager's numbers, so every draw is PyTorch's. But most take a tensor only for its shape. Given a blank
one instead, they don't wait for the open block, and a network with dropout stays in one piece.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from lampwork.graph.normal_form import result_specs, spec_of, tensor_spec
from lampwork.ir.index import Symbol, dense_strides, estimate
from lampwork.partition.editing import add_blank, add_call, asked
from lampwork.partition.layouts import is_writable

_aten = torch.ops.aten
_IGNORE_VALUES = {
    _aten.bernoulli.p,
    _aten.rand_like.default,
    _aten.randn_like.default,
    _aten.normal_functional.default,
    _aten.uniform.default,
    _aten.exponential.default,
}


def is_separable(node: fx.Node) -> bool:
    return node.target in _IGNORE_VALUES or node.target is _aten.native_dropout.default


def separate_draws(graph: fx.Graph, known: frozenset[Symbol]) -> set[fx.Node]:
    """Rewrites the graph, and returns the blank tensors that it added. PyTorch is to allocate those."""
    blanks = set()
    for node in list(filter(is_separable, graph.nodes)):
        source = node.all_input_nodes[0]
        if not is_writable(tensor_spec(source), known) or tensor_spec(source).device.type != "cpu":
            continue
        with graph.inserting_before(node):
            if node.target in _IGNORE_VALUES:
                blanks.add(blank := add_blank(node, source))
                node.update_arg(0, blank)
            elif _is_plain_dropout(node):
                blanks.add(_expand_dropout(node, source))
    return blanks


def _is_plain_dropout(node: fx.Node) -> bool:
    if len(node.args) != 3 or any(user.target is not operator.getitem for user in node.users):
        return False
    _, chance, training = node.args
    spec = tensor_spec(node.all_input_nodes[0])
    drops = isinstance(chance, float) and 0 < chance < 1 and training in (True, None)
    return drops and spec.dtype.is_floating_point and 0 not in spec.shape


def _expand_dropout(node: fx.Node, source: fx.Node) -> fx.Node:
    """As `F.dropout` does it on a CPU: the mask is scaled first. Returns the blank that the mask is drawn like."""
    chance: Any = node.args[1]
    result, kept = result_specs(node)
    # Eager fills the mask in the order of the input's memory.
    order = sorted(range(len(kept.shape)), key=lambda dim: -estimate(tensor_spec(source).strides[dim]))
    sizes, shape = asked(node, _aten.sym_size.int, source, kept.shape), tuple(kept.shape[dim] for dim in order)
    dense = replace(kept, shape=shape, strides=dense_strides(shape))
    blank = add_call(
        node, dense, _aten.empty.memory_format, [sizes[dim] for dim in order], dtype=torch.bool, device=kept.device
    )
    mask = add_call(node, dense, _aten.bernoulli.p, blank, 1 - chance)
    if order != sorted(order):
        back = [order.index(dim) for dim in range(len(order))]
        turned = replace(kept, strides=tuple(dense.strides[dim] for dim in back))
        mask = add_call(node, turned, _aten.permute.default, mask, back)
    noise = add_call(node, result, _aten._to_copy.default, mask, dtype=result.dtype)
    noise = add_call(node, result, _aten.div.Scalar, noise, 1 - chance)
    results = [
        add_call(node, result, _aten.mul.Tensor, source, noise),
        mask if kept == spec_of(mask) else add_call(node, kept, _aten.clone.default, mask),
    ]
    for pick in list(node.users):
        position: Any = pick.args[1]
        pick.replace_all_uses_with(results[position])
        node.graph.erase_node(pick)
    node.graph.erase_node(node)
    return blank
