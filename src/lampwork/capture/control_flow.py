"""`torch.cond`, `while_loop`, `map`, the scans and `flex_attention`, as the plain Python that each one means.

Eager hands these to Dynamo. Here the interpreter runs the definitions below, so a branch or a loop is captured as any
other is, and the functions that the user passes in are guarded.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.fx.traceback
from torch import Tensor

from lampwork import _torch
from lampwork._torch import pytree
from lampwork.capture.interpreter.models import Model, members, model
from lampwork.capture.torch_models import MODELS

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

Function = Callable[..., Any]


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
    if not isinstance(pred, (Tensor, bool, int, float)) or (isinstance(pred, Tensor) and pred.numel() != 1):
        raise RuntimeError("torch.cond expects pred to be a bool or a tensor with one element.")
    if not isinstance(operands, (tuple, list)) or not callable(true_fn) or not callable(false_fn):
        raise RuntimeError("torch.cond expects two callable branches, and a tuple of operands.")
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
    def goes_on(carried: Any) -> bool:
        pred = cond_fn(*carried)
        if not (isinstance(pred, bool) or (isinstance(pred, Tensor) and pred.dtype is torch.bool and not pred.dim())):
            raise RuntimeError("cond_fn must return a boolean scalar tensor or a boolean.")
        return bool(pred)

    if not goes_on(carried_inputs):
        return pytree.tree_map(
            lambda value: value.clone() if isinstance(value, Tensor) else value, tuple(carried_inputs)
        )
    carried = carried_inputs
    while True:
        result = body_fn(*carried)
        carried = result if isinstance(result, (tuple, list)) else (result,)
        if not goes_on(carried):
            return result


def _stacked(results: list[Any]) -> Any:
    return pytree.tree_map(lambda *steps: None if steps[0] is None else torch.stack(steps), *results)


def _scan(combine: Function, init: Any, xs: Any, additional_inputs: Any) -> Any:
    carry, results = init, []
    for step in range(xs[0].shape[0]):
        carry, result = combine(*pytree.tree_leaves(carry), *[x[step] for x in xs], *additional_inputs)
        results.append(result)
    return carry, _stacked(results)


def _map(function: Function, xs: Any, arguments: Any) -> Any:
    return _stacked([function(*[x[step] for x in xs], *arguments) for step in range(xs[0].shape[0])])


def _associative_scan(combine: Function, xs: Any, additional_inputs: Any) -> Any:
    """For a pointwise function, which can take many steps at once. The stride doubles in each round."""
    result, stride = None, 1
    while stride < xs[0].shape[0]:
        later = combine(*[x[:-stride] for x in xs], *[x[stride:] for x in xs], *additional_inputs)
        leaves, structure = pytree.tree_flatten(later)
        xs = [torch.cat([x[:stride], leaf]) for x, leaf in zip(xs, leaves)]
        result, stride = pytree.tree_unflatten(xs, structure), 2 * stride
    return pytree.tree_unflatten(xs, combine.keywords["spec"]) if result is None else result  # type: ignore[attr-defined]


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Function, block_mask: Any, scale: float, options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    working = torch.promote_types(query.dtype, torch.float32)
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query.to(working) @ key.to(working).transpose(-2, -1) * scale
    places = [torch.arange(size, device=scores.device) for size in scores.shape]
    mask_mod = block_mask[-1]
    for dim in (3, 2, 1, 0):
        in_dims = tuple([0 if other == dim else None for other in range(4)])
        score_mod, mask_mod = torch.vmap(score_mod, (0, *in_dims)), torch.vmap(mask_mod, in_dims)
    with _torch.indexing_under_vmap():
        scores = torch.where(mask_mod(*places), score_mod(scores, *places), -math.inf)
    mixed = _torch.safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    # The result is laid out like the query. The statistics are to base 2.
    order = [*sorted(range(3), key=lambda dim: -query.stride()[dim]), 3]
    mixed = mixed.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    return mixed, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _defined_by(definition: Function, skipped: int = 0) -> Model:
    def interpret(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        vm.accesses.pin(definition)
        return vm.tail_call(definition, args[skipped:], kwargs)

    return interpret


model(torch.cond, table=MODELS)(_defined_by(_cond))
model(torch.while_loop, table=MODELS)(_defined_by(_while_loop))
_OPERATORS: dict[str, Function] = {
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
    "flex_attention": _flex_attention,
}
for _name, _operator in _torch.higher_order_operators(_OPERATORS).items():
    model(*members(type(_operator), "__call__"), table=MODELS)(_defined_by(_OPERATORS[_name], skipped=1))


@model(torch.compiler.is_dynamo_compiling, table=MODELS)
def _is_dynamo_compiling(vm: VM, function: Any, /) -> bool:
    """On hearing True, these call their operator at once, and don't start Dynamo."""
    return vm.frame is not None and vm.frame.globals.get("__name__") in _torch.CALLING_HIGHER_ORDER_OPERATORS


@model(*members(torch.fx.traceback, "annotate"), table=MODELS)
def _annotate(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Block masks are made under notes for Inductor."""
    return vm.call(contextlib.nullcontext, ())


def models_of_hints() -> dict[int, Model]:
    """`flex_attention` tells Dynamo which sizes are static, and asks which are symbols of its own."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return {}
    shapes = sys.modules.get("torch.fx.experimental.symbolic_shapes", sys)

    def mark_static(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = _is_dynamo_compiling(vm, function)
        return None if is_ours else vm.opaque(function, *args, **kwargs)

    models: dict[int, Model] = {id(function): mark_static for function in members(dynamo, "mark_static")}
    return models | {id(asks): _has_none for asks in members(shapes, "has_free_unbacked_symbols")}


def _has_none(vm: VM, function: Any, /, *args: Any) -> bool:
    """Only PyTorch's own tracers make such symbols."""
    return False
