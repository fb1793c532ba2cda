"""Models of the PyTorch functions that would fix a symbolic number which the program can well follow."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

import torch

from lampwork import _torch
from lampwork.capture.interpreter import attributes
from lampwork.capture.interpreter.models import members, model
from lampwork.capture.interpreter.operators import iterate, read_plain
from lampwork.capture.one_hot import is_ordinary_call, one_hot
from lampwork.capture.recorder import tensors_in
from lampwork.capture.symbolic import factory_models, pooling_models, torch_shapes  # noqa: F401  (they register models and rules)
from lampwork.capture.symbolic.integers import INTEGERS, has_changed, is_integer, read_integer
from lampwork.capture.symbolic.numbers import Sized, plain
from lampwork.capture.symbolic.selections import is_mask
from lampwork.capture.torch_models import MODELS, tensor_function
from lampwork.graph.late_numbers import is_from_data

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

_TENSOR = _torch.TensorBase
_MOST_LISTED = 256
_PUT = torch.ops.aten.index_put_.default


@model(*members(_TENSOR, "__getitem__ __setitem__"), table=MODELS)
def _index(vm: VM, method: Any, tensor: Any, key: Any, /, *value: Any) -> Any:
    """PyTorch makes a plain integer of a symbolic index, and then selects with it. So we select first."""
    parts = [_with_numbers(vm, part) for part in (key if type(key) is tuple else [key])]
    if any(new is not old for new, old in zip(parts, key if type(key) is tuple else [key])):
        key = tuple(parts)
    if value and (indices := _as_indices(vm, tensor, parts, *value)):
        vm.domain.call(_PUT, "index_put_", (tensor, indices, *value), {})
        return None
    taken = sum(part is not None and part is not ... for part in parts)
    is_basic = all(type(part) in (int, Sized, slice) or part is None or part is ... for part in parts)
    if Sized not in map(type, parts) or not is_basic or taken > tensor.dim() or parts.count(...) > 1:
        return tensor_function(vm, method, tensor, key, *value)
    dim, skipped, rest = 0, tensor.dim() - taken, []
    for part in parts:
        if type(part) is Sized:
            tensor = tensor_function(vm, _TENSOR.select, tensor, dim, part)
        else:
            dim += skipped if part is ... else part is not None
            rest.append(part)
    return tensor_function(vm, method, tensor, tuple(rest), *value) if rest or value else tensor


def _with_numbers(vm: VM, part: Any) -> Any:
    """Reads the tensors that bound a slice."""
    bounds = (part.start, part.stop, part.step) if type(part) is slice else ()
    if not any(map(is_integer, bounds)):
        return part
    return slice(*[tensor_function(vm, _TENSOR.item, bound) if is_integer(bound) else bound for bound in bounds])


@model(*members(_TENSOR, "__int__ __index__"), table=MODELS)
def _as_integer(vm: VM, method: Any, tensor: Any, /) -> Any:
    return tensor_function(vm, _TENSOR.item if is_integer(tensor) else method, tensor)


@model(_TENSOR.tolist, table=MODELS)
def _to_list(vm: VM, method: Any, tensor: Any, /) -> Any:
    """A short list of integers, such as the tokens for each expert, is followed once it has changed."""
    domain = vm.domain
    with domain.paused():
        values = method(tensor)
        is_short = tensor.dtype in INTEGERS and tensor.dim() == 1 and len(values) <= _MOST_LISTED
        if is_short and vm.watching and has_changed(domain.recorder, tuple(values)):
            with domain._keeping_books(), torch.no_grad():
                elements = domain.recorder.apply(torch.ops.aten.unbind.int, tensor)
                values = [read_integer(domain.recorder, *pair) for pair in zip(elements, values)]
            return values
    domain.pin(tensor)
    return values


@model(*members(_TENSOR, "squeeze_ unsqueeze_ t_ transpose_"), table=MODELS)
def _change_layout(vm: VM, method: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A stand-in's layout can't change. So the tensor is changed unseen, and then taken for the same view of itself."""
    domain = vm.domain
    value = domain.tracer.is_active and domain.tracer.symbolic_spec(tensor) and domain.recorder.value_of(tensor)
    if not value or value.placeholder is not None or tensor.requires_grad:
        return tensor_function(vm, method, tensor, *args, **kwargs)
    view = tensor_function(vm, getattr(_TENSOR, method.__name__[:-1]), tensor, *args, **kwargs)
    with domain.paused():
        method(tensor, *map(plain, args), **kwargs)
    if vm.watching:
        domain.recorder.add_twin(tensor, domain.recorder.value_of(view))
    return tensor


@model(torch.tensor_split, _TENSOR.tensor_split, table=MODELS)
def _split(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the form that takes a tensor of places reads memory, and so needs fixed sizes."""
    is_usual = len(tensors_in((args, kwargs))) == 1
    return vm.domain.call(function, "split" if is_usual else function.__name__, args, kwargs)


def _as_indices(vm: VM, tensor: Any, parts: list[Any], value: Any) -> list[Any] | None:
    """For `index_put_`, where an assignment would ask if there is just one value, and so split the versions."""
    tracer, is_tensor = vm.domain.tracer, vm.domain.is_leaf
    spec = tracer.is_active and is_tensor(value) and tracer.symbolic_spec(value)
    if not spec or not any(map(is_from_data, spec.shape)) or spec.device != tensor.device:
        return None
    given = [part for part in parts if is_tensor(part)]
    whole = [part for part in parts if type(part) is slice and part.start is part.stop is part.step is None]
    if not given or len(given) + len(whole) < len(parts) or not all(part.dim() for part in given):
        return None
    taken = sum(part.dim() if is_mask(part) else 1 for part in given)
    picked = max(1 if is_mask(part) else part.dim() for part in given)
    suits = taken + len(whole) <= tensor.dim() and value.dim() <= tensor.dim() - taken + picked
    return [part if is_tensor(part) else None for part in parts] if suits else None


@model(torch.nn.functional.one_hot, table=MODELS)
def _one_hot(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """At fixed sizes too, where PyTorch's own checks would fix the least and the greatest class."""
    if is_ordinary_call(*args, **kwargs) and (args[0] if args else kwargs["input"]).numel():
        with contextlib.suppress(RuntimeError):  # PyTorch words the error
            return tensor_function(vm, one_hot, *args, **kwargs)
    args, kwargs = vm.domain.tracer.pin((args, kwargs))
    return tensor_function(vm, function, *args, **kwargs)


_RESIZING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""


@model(*members(_torch.nn_functions, _RESIZING), table=MODELS)
def _resize(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The form that `F.interpolate` calls works out its sizes in plain integers, which would pin even the batch."""
    is_interpolate = vm.frame is not None and vm.frame.globals is vars(torch.nn.functional)
    if not (vm.domain.tracer.is_active and is_interpolate) or kwargs:
        return tensor_function(vm, function, *args, **kwargs)
    x, size, *corners, scales = args
    if size is None:
        read_plain(vm, scales)
        size = [_scaled(vm, *pair) for pair in zip(attributes.get(vm, x, "shape")[2:], vm.domain.fix(scales))]
    op = getattr(torch.ops.aten, function.__name__).default
    return vm.domain.call(op, function.__name__, (x, size, *corners, *(vm.domain.fix(scales) or ())), {})


def _scaled(vm: VM, size: int, scale: float) -> Any:
    compute = vm.domain.compute
    if scale == int(scale):
        return compute(int.__mul__, size, int(scale))
    return compute(float.__int__, compute(float.__mul__, float(scale), size))


@model(torch.Size, table=MODELS)
def _make_size(vm: VM, cls: Any, sizes: Any = (), /) -> Any:
    sizes = tuple(iterate(vm, sizes))
    read_plain(vm, sizes, leaves=True, numbers=True)
    return cls(sizes)


@model(*members(torch.Size, "__getitem__ __add__ __radd__ __mul__ __rmul__"), table=MODELS)
def _rearrange_size(vm: VM, method: Any, size: Any, other: Any, /) -> Any:
    if "add" in method.__name__ and not isinstance(other, tuple):
        return NotImplemented
    read_plain(vm, other, leaves=True, numbers="add" in method.__name__)
    return method(size, other)


@model(*members(torch.Size, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"), table=MODELS)
def _compare_sizes(vm: VM, method: Any, size: Any, other: Any, /) -> Any:
    """From Python 3.14, `Size` has these of its own."""
    return vm.tail_call(vars(tuple)[method.__name__], (size, other))


model(torch.Size.numel, table=MODELS)(lambda vm, _, size, /: vm.call(math.prod, (size,)))
