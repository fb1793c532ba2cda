"""int8 for frozen weights. Activations and sums stay float32, so only the weights are rounded.

A matrix is stored as `rows * integers * columns`, with a scale for each input channel as well as for each output
channel. The weights that meet a transformer's few huge activations are often small beside the rest of their output
channel, and one scale for that whole channel would round them coarsely.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

import torch
from torch import fx

from lampwork.partition.editing import add_call, add_cast, add_constant, add_helper, dense, retyped
from lampwork.precision.products import products

_aten = torch.ops.aten
_LEVELS = 127
_LEAST_SHARE = 2.0**-20
_WITHOUT_BIAS = {
    **dict.fromkeys([_aten.mm.default, _aten.addmm.default], _aten.mm.default),
    **dict.fromkeys([_aten.bmm.default, _aten.baddbmm.default], _aten.bmm.default),
}


def quantise_weights(graph: fx.Graph, frozen: Container[fx.Node], keeps: Callable[[fx.Node], str | None]) -> None:
    for node, factors in products(graph, keeps):
        left, right = list(factors.values())[:2]
        if node in frozen or node.kwargs or not (left in frozen or right in frozen):
            continue
        with graph.inserting_before(node):
            if node.target in _WITHOUT_BIAS:
                result = _matmul(node, left, right, right in frozen)
            elif node.target is _aten.convolution.default and right in frozen and not node.args[6]:
                result = _convolution(node, left, right)
            else:
                continue
            node.replace_all_uses_with(add_cast(node, result, node.meta["spec"].dtype))
        graph.erase_node(node)


def _matmul(node: fx.Node, left: fx.Node, right: fx.Node, is_right_frozen: bool) -> fx.Node:
    weight, other = (right, left) if is_right_frozen else (left, right)
    depth, breadth = (-2, -1) if is_right_frozen else (-1, -2)
    spec, rank = weight.meta["spec"], len(weight.meta["spec"].shape)
    # A weight that is broadcast over the batch is kept once.
    kept = [1 if stride == 0 else size for size, stride in zip(spec.shape[:-2], spec.strides)]
    if kept != list(spec.shape[:-2]):
        weight = add_helper(node, replace(spec, shape=(*kept, *spec.shape[-2:])), _aten.slice.Tensor, weight, 0, 0, 1)

    def scales(along: int, function: Callable[..., torch.Tensor], *args: object) -> fx.Node:
        shape = [1 if dim == along % rank else size for dim, size in enumerate(weight.meta["spec"].shape)]
        return add_constant(node, dense(shape, torch.float32, spec.device), function, weight, [along], *args)

    of_inputs = scales(breadth, _input_scales, [depth])
    of_outputs = scales(depth, _steps, of_inputs)
    integers = _integers(node, weight, of_outputs, of_inputs)
    if integers.meta["spec"].shape != spec.shape:
        strides = (0, *integers.meta["spec"].strides[1:])
        expanded = replace(integers.meta["spec"], shape=spec.shape, strides=strides)
        integers = add_helper(node, expanded, _aten.expand.default, integers, list(spec.shape))

    shape = of_inputs.meta["spec"].shape
    turned = dense((*shape[:-2], shape[-1], shape[-2]), torch.float32, spec.device)
    turned_scales = add_constant(node, turned, _turned, of_inputs)
    other = add_cast(node, other, torch.float32)
    other = add_helper(node, retyped(other.meta["spec"], torch.float32), _aten.mul.Tensor, other, turned_scales)
    operands = (other, integers) if is_right_frozen else (integers, other)
    product = add_call(node, replace(node.meta["spec"], dtype=torch.float32), _WITHOUT_BIAS[node.target], *operands)
    bias = None if product.target is node.target else node.all_input_nodes[0]
    return _rescaled(node, product, of_outputs, bias and add_cast(node, bias, torch.float32))


def _convolution(node: fx.Node, image: fx.Node, weight: fx.Node) -> fx.Node:
    spec = weight.meta["spec"]
    filters, ones = spec.shape[0], [1] * (len(spec.shape) - 2)
    within = list(range(1, len(spec.shape)))
    steps = add_constant(node, dense([filters, 1, *ones], torch.float32, spec.device), _steps, weight, within, 1.0)
    operands = add_cast(node, image, torch.float32), _integers(node, weight, steps, 1.0), None, *node.args[3:]
    product = add_call(node, replace(node.meta["spec"], dtype=torch.float32), node.target, *operands)
    per_filter = dense([filters, *ones], torch.float32, spec.device)
    scale, bias = (v and add_constant(node, per_filter, _reshaped, v, per_filter.shape) for v in (steps, node.args[2]))
    return _rescaled(node, product, scale, bias)  # type: ignore[arg-type]


def _integers(node: fx.Node, weight: fx.Node, steps: fx.Node, of_inputs: fx.Node | float) -> fx.Node:
    """As float32. The conversion fuses into the product."""
    stored = add_constant(node, retyped(weight.meta["spec"], torch.int8), _rounded, weight, steps, of_inputs)
    widened = add_cast(node, stored, torch.float32)
    widened.meta["is_constant"] = False
    return widened


def _rescaled(node: fx.Node, product: fx.Node, scale: fx.Node, bias: fx.Node | None) -> fx.Node:
    scaled = add_helper(node, product.meta["spec"], _aten.mul.Tensor, product, scale)
    return scaled if bias is None else add_helper(node, product.meta["spec"], _aten.add.Tensor, scaled, bias)


# Called once, when the weights are frozen.


def _input_scales(weight: torch.Tensor, breadth: list[int], depth: list[int]) -> torch.Tensor:
    """The most that each input's weights are of their output channels' largest. NaN spoils only its own output."""
    sizes = weight.abs().float()
    shares = sizes.div_(sizes.amax(depth, keepdim=True)).nan_to_num_(0)
    return shares.amax(breadth, keepdim=True).clamp_min(_LEAST_SHARE)


def _steps(weight: torch.Tensor, dims: list[int], of_inputs: torch.Tensor | float) -> torch.Tensor:
    largest = (weight.float() / of_inputs).abs_().amax(dims, keepdim=True)
    return (largest / _LEVELS).clamp_min(torch.finfo(torch.float32).tiny)


def _rounded(weight: torch.Tensor, steps: torch.Tensor, of_inputs: torch.Tensor | float) -> torch.Tensor:
    return (weight.float() / of_inputs).div_(steps).nan_to_num_(0).round_().clamp_(-_LEVELS, _LEVELS).to(torch.int8)


def _turned(scales: torch.Tensor) -> torch.Tensor:
    return scales.mT


def _reshaped(vector: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return vector.float().reshape(shape)
