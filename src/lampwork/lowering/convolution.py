"""Convolutions in any number of dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.graph import Convolution
from lampwork.lowering.pooling import per_dimension
from lampwork.lowering.promotion import same_floats
from lampwork.lowering.registry import Call, lowers
from lampwork.lowering.value import Value, expect, make


@lowers("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    same_floats(x, weight, bias)
    expect(not transposed, "transposed")
    expect(x.ndim == weight.ndim and x.shape[1] == weight.shape[1] * groups, "eager raises")
    op = Convolution(*[per_dimension(setting, x.ndim - 2) for setting in (stride, padding, dilation)], groups)
    result = make(op, [x.widen(), weight.widen()], call.shape, x.dtype.computed_as)
    return result if bias is None else result + bias.widen().spread(call.shape, [1])
