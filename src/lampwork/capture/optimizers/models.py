"""Models of the C functions that optimizers call, for the forms in which a changing rate would otherwise be fixed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lampwork import _torch
from lampwork.capture import stored_values
from lampwork.capture.interpreter import attributes, library_models
from lampwork.capture.interpreter.models import Model, members, model
from lampwork.capture.interpreter.operators import iterate, read_plain
from lampwork.capture.optimizers import counters, unfused
from lampwork.capture.torch_models import MODELS, tensor_function

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

_TENSOR = _torch.TensorBase


def _is_optimizing(vm: VM) -> bool:
    return any(frame.globals.get("__name__", "").startswith("torch.optim") for frame in vm.frames())


def _as_number(vm: VM, value: Any) -> Any:
    """What the guards can make of a tensor that stands for a number, or else the value as it is."""
    if isinstance(value, Tensor) and value.numel() == 1 and value.is_cpu and _is_optimizing(vm):
        return value if (number := counters.number_in(vm, value)) is None else number
    return value


@model(*members(_TENSOR, "item __float__"), table=MODELS)
def _item(vm: VM, method: Any, tensor: Any, /) -> Any:
    return stored_values.read_float(vm, method, tensor) if (number := _as_number(vm, tensor)) is tensor else number


@model(*members(_TENSOR, "add add_ sub_ addcmul_ addcdiv_"), table=MODELS)
def _with_factor(vm: VM, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rate that is a tensor would be read as a number, and then be checked for that value."""
    factors = {name: _as_number(vm, kwargs[name]) for name in ("alpha", "value") if name in kwargs}
    return tensor_function(vm, method, *args, **kwargs | factors)


_EACH = "add sub mul div addcmul addcdiv lerp pow clamp_min clamp_max copy"


@model(*members(torch, " ".join(f"_foreach_{name} _foreach_{name}_" for name in _EACH.split())), table=MODELS)
def _for_each(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The plain operator on each tensor in turn, as that has forms for symbolic sizes and numbers."""
    read_plain(vm, (args, kwargs), leaves=True, numbers=True)
    name, lengths = function.__name__.removeprefix("_foreach_"), {len(a) for a in args if isinstance(a, list | tuple)}
    is_usual = len(lengths) == 1 and 0 not in lengths and not any(isinstance(a, Tensor) and a.dim() for a in args)
    if not (is_usual and kwargs.keys() <= {"alpha", "value"} and (vm.domain.tracer.is_active or _is_optimizing(vm))):
        return tensor_function(vm, function, *args, **kwargs)
    [count] = lengths
    results = []
    for row in zip(*[argument if isinstance(argument, list | tuple) else [argument] * count for argument in args]):
        options = kwargs | {"value": row[3]} if name.startswith("addc") and len(row) > 3 else kwargs
        plain = getattr(_TENSOR if name.endswith("_") else torch, name)
        results.append(_with_factor(vm, plain, *row[:3], **options))
    return args[0] if name.endswith("_") else tuple(results)


@model(_torch.group_tensors, table=MODELS)
def _group_tensors(vm: VM, function: Any, lists: Any, /, *args: Any) -> Any:
    """By device and type, which the guards fix."""
    return function([list(iterate(vm, tensors)) for tensors in iterate(vm, lists)], *args)


@model(torch.optim.Optimizer.zero_grad, table=MODELS)
def _zero_grad(vm: VM, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It hides itself from Dynamo."""
    return vm.tail_call(attributes.get(vm, method, "__wrapped__"), args, kwargs)


_HEALTH_CHECKS = "_accelerator_graph_capture_health_check _cuda_graph_capture_health_check"


@model(*members(torch.optim.Optimizer, _HEALTH_CHECKS), table=MODELS)
def _health_check(vm: VM, method: Any, optimizer: Any, /) -> Any:
    """It raises while a CUDA graph is recorded, and otherwise warns once if the optimizer is `capturable`."""
    if not torch.accelerator.is_available():
        return None
    if library_models.query(vm, _is_recording_a_cuda_graph):
        return vm.opaque(method, optimizer)
    groups = iterate(vm, attributes.get(vm, optimizer, "param_groups"))
    is_capturable = all(vm.call(dict.get, (group, "capturable")) for group in list(groups))
    if is_capturable and attributes.find(vm, optimizer, "_warned_capturable_if_run_uncaptured") is not True:
        vm.give_up("an optimizer may warn that it is capturable", may_pass=True)
        return method(optimizer)
    return None


def _is_recording_a_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def models_of_hints() -> dict[int, Model]:
    """Every optimizer's step asks Dynamo for a graph break, and has imported it for that."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None or not hasattr(dynamo, "graph_break"):
        return {}

    def graph_break(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> None:
        if vm.frame is None or not vm.frame.globals.get("__name__", "").startswith("torch.optim"):
            vm.opaque(function, *args, **kwargs)

    return {id(dynamo.graph_break): graph_break}


_UNFUSED = {
    "_fused_adam_": unfused.adam,
    "_fused_adamw_": unfused.adamw,
    "_fused_sgd_": unfused.sgd,
    "_fused_adagrad_": unfused.adagrad,
    "_amp_foreach_non_finite_check_and_unscale_": unfused.unscale,
    "_amp_update_scale_": unfused.update_scale,
}


@model(*members(torch, " ".join(_UNFUSED)), table=MODELS)
def _unfused(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only for PyTorch's own callers, which have checked the arguments, but for state that is missing."""
    lacks_state = any(item is None for given in args if type(given) is list for item in given)
    if (
        lacks_state
        or vm.frame is None
        or not vm.frame.globals.get("__name__", "").startswith(("torch.optim.", "torch.amp."))
    ):
        return tensor_function(vm, function, *args, **kwargs)
    return vm.call(vm.accesses.pin(_UNFUSED[function.__name__]).value, args, kwargs)
