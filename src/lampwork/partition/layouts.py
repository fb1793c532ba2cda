"""Which tensors a compiled block can read and write."""

from __future__ import annotations

from functools import lru_cache

from lampwork.ir.graph import Shape
from lampwork.ir.index import Index, Symbol, estimate, never_negative, symbols
from lampwork.lowering import DTYPES
from lampwork.normal_form import Spec, TensorSpec


def is_readable(spec: Spec, known: frozenset[Symbol]) -> bool:
    """`known` are the symbols that the graph's inputs give values to."""
    if not isinstance(spec, TensorSpec) or spec.dtype not in DTYPES or spec.device.type != "cpu":
        return False
    return _has_known_sizes(spec.shape, spec.strides, known)


def is_writable(spec: Spec, known: frozenset[Symbol]) -> bool:
    return isinstance(spec, TensorSpec) and is_readable(spec, known) and _never_overlaps(spec.shape, spec.strides)


@lru_cache(maxsize=1024)
def _has_known_sizes(shape: Shape, strides: Shape, known: frozenset[Symbol]) -> bool:
    # A size that may be zero changes what many operators do, so those are left to PyTorch.
    return known.issuperset(symbols(shape + strides)) and all((symbol.least or 0) > 0 for symbol in symbols(shape))


@lru_cache(maxsize=1024)
def _never_overlaps(shape: Shape, strides: Shape) -> bool:
    if 0 in shape:
        return True
    reach: Index = 0
    for size, stride in sorted(zip(shape, strides), key=lambda pair: (estimate(pair[1]), estimate(pair[0]))):
        if size != 1 and not never_negative(stride - reach - 1):
            return False
        reach = reach + (size - 1) * stride
    return True
