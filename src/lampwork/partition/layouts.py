"""Which tensors a compiled block can read and write."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import fx

from lampwork.graph.late_numbers import UNGUARDED, is_from_data
from lampwork.graph.normal_form import Spec, TensorSpec, spec_of
from lampwork.ir.graph import Shape
from lampwork.ir.index import Formula, Index, Symbol, estimate, maximum, never_negative, symbols
from lampwork.lowering import DTYPES

_aten = torch.ops.aten
_READ_STORAGE = {_aten.as_strided, _aten.as_strided_copy, _aten.as_strided_scatter}
_COPY_STORAGE = {_aten.copy, _aten.slice_scatter, _aten.select_scatter, _aten.diagonal_scatter}
_PARTS = {  # the views in which no element comes twice
    getattr(_aten, name)
    for name in ("slice", "select", "diagonal", "split", "split_with_sizes", "unbind", "alias", "detach", "view", "t",
                 "transpose", "permute", "squeeze", "unsqueeze")
}  # fmt: skip


def storage_copies_read_directly(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Some operators copy their operand's whole storage, and keep its offset. Only `as_strided` can tell.

    A block's result is the tensor's own elements and no more, so those that it reaches must run in PyTorch.
    """
    reached: set[fx.Node] = set()
    copies: set[fx.Node] = set()
    for node in reversed(nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if node in reached and packet in _COPY_STORAGE:
            copies.add(node)
        aliases = node in reached and (node.target is operator.getitem or getattr(node.target, "is_view", False))
        if packet in _READ_STORAGE or node in copies or aliases:
            reached.add(node.all_input_nodes[0])
    return copies


def indices_of(node: fx.Node) -> tuple[Index, ...]:
    return _indices_in(spec_of(node))


def _indices_in(spec: Spec) -> tuple[Index, ...]:
    if isinstance(spec, tuple):
        return tuple([index for part in spec for index in _indices_in(part)])
    return spec.shape + spec.strides if isinstance(spec, TensorSpec) else (spec,) if isinstance(spec, Formula) else ()


def is_size(node: fx.Node, known: frozenset[Symbol]) -> bool:
    spec = spec_of(node)
    return isinstance(spec, int | Formula) and known.issuperset(symbols([spec]))


def is_readable(spec: Spec, known: frozenset[Symbol]) -> bool:
    """`known` are the symbols that have values."""
    if not isinstance(spec, TensorSpec) or spec.dtype not in DTYPES:
        return False
    return _has_known_sizes(spec.shape, spec.strides, known)


def is_writable(spec: Spec, known: frozenset[Symbol]) -> bool:
    return isinstance(spec, TensorSpec) and is_readable(spec, known) and _never_overlaps(spec.shape, spec.strides)


def is_laid_out_as_a_part(node: fx.Node, known: frozenset[Symbol]) -> bool:
    """Whether it has the strides of a slice of a writable tensor. Only guards know that the slice is the smaller."""
    if not is_readable(spec_of(node), known):
        return False
    while not is_writable(spec_of(node), known):
        packet = getattr(node.target, "overloadpacket", None)
        if node.target is not operator.getitem and packet not in _COPY_STORAGE and packet not in _PARTS:
            return False
        node, spec = node.all_input_nodes[0], spec_of(node)
        if packet in _COPY_STORAGE and spec != spec_of(node):
            return False
    return True


@lru_cache(maxsize=1024)
def _has_known_sizes(shape: Shape, strides: Shape, known: frozenset[Symbol]) -> bool:
    return not any(map(_may_be_zero_unseen, shape)) and known.issuperset(symbols(shape + strides))


def _may_be_zero_unseen(size: Index) -> bool:
    """That changes what many operators do. `emptiness.py` deals with the sizes that only data can make zero."""
    loose = [symbol for symbol in symbols([size]) if not symbol.least and not is_from_data(symbol)]
    return bool(loose) and (is_from_data(size) or any(symbol.name[0] == UNGUARDED for symbol in loose))


@lru_cache(maxsize=1024)
def _never_overlaps(shape: Shape, strides: Shape) -> bool:
    if 0 in shape:
        return True
    reach: Index = 0
    dense: tuple[Index, ...] = (1,)  # the strides that would follow on without a gap, as PyTorch spells them
    for size, stride in sorted(zip(shape, strides), key=lambda pair: (estimate(pair[1]), estimate(pair[0]))):
        if size == 1:
            continue
        if stride not in dense and not never_negative(stride - reach - 1):
            return False
        dense = (stride * size, stride * maximum(size, 1))
        reach = reach + (size - 1) * stride
    return True
