"""Adding nodes to a graph in normal form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from lampwork.graph.normal_form import TensorSpec, annotate, origin_of, tensor_spec
from lampwork.ir.index import Index, dense_strides, estimate


def add_call(near: fx.Node, spec: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """At the graph's insertion point, as a part of the work of `near`."""
    node = near.graph.create_node("call_function", target, args, kwargs, target.__name__.partition(".")[0])
    annotate(node, spec=spec, origin=origin_of(near))
    return node


def add_helper(near: fx.Node, spec: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """An operator that the user didn't write, which settings therefore neither count nor keep in PyTorch."""
    node = add_call(near, spec, target, *args, **kwargs)
    annotate(node, is_added=True)
    return node


def add_cast(near: fx.Node, tensor: fx.Node, dtype: torch.dtype) -> fx.Node:
    if (spec := tensor_spec(tensor)).dtype is dtype:
        return tensor
    return add_helper(near, retyped(spec, dtype), torch.ops.aten._to_copy.default, tensor, dtype=dtype)


def add_constant(near: fx.Node, spec: TensorSpec, function: Callable[..., torch.Tensor], *args: Any) -> fx.Node:
    """Any function of frozen tensors. Freezing calls it once, and takes it out of the graph."""
    node = add_helper(near, spec, function, *args)
    annotate(node, is_constant=True)
    return node


def asked(near: fx.Node, query: Any, tensor: fx.Node, answers: Sequence[Index]) -> list[Any]:
    """Sizes or strides as arguments: a symbolic one must be a node."""
    return [at if isinstance(at, int) else add_call(near, at, query, tensor, dim) for dim, at in enumerate(answers)]


def add_blank(near: fx.Node, like: fx.Node) -> fx.Node:
    spec, aten = tensor_spec(like), torch.ops.aten
    layout = asked(near, aten.sym_size.int, like, spec.shape), asked(near, aten.sym_stride.int, like, spec.strides)
    return add_call(near, spec, aten.empty_strided.default, *layout, dtype=spec.dtype, device=spec.device)


def memory_order(spec: TensorSpec) -> list[int]:
    """The dimensions, from the outermost in. Those that are broadcast come first."""
    return sorted(range(len(spec.shape)), key=lambda dim: -(estimate(spec.strides[dim]) or float("inf")))


def retyped(spec: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """A new tensor in the same order of dimensions, without gaps."""
    order = memory_order(spec)
    strides = dense_strides([spec.shape[dim] for dim in order])
    return replace(spec, dtype=dtype, strides=tuple(strides[order.index(dim)] for dim in range(len(order))))


def dense(shape: Sequence[Index], dtype: torch.dtype, device: torch.device) -> TensorSpec:
    return TensorSpec(tuple(shape), dense_strides(shape), dtype, device)
