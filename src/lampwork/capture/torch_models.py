"""What PyTorch's C functions read, by kind, and the models of the few that fit no kind."""

from __future__ import annotations

import contextlib
import math
import re
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lampwork import _torch
from lampwork.capture.interpreter import attributes, library_models, lookahead
from lampwork.capture.interpreter.models import Model, members, model
from lampwork.capture.interpreter.operators import read_plain
from lampwork.capture.switches import is_known_mode
from lampwork.capture.symbolic.numbers import Varying

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

MODELS: dict[int, Model] = {}
_C = torch._C
_TENSOR = _C.TensorBase

ATOM_TYPES = (
    type(torch.__version__),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.finfo,
    torch.iinfo,
    _torch.SDPBackend,
)

# What these read of a tensor is fixed by the guards on the inputs.
METADATA_ATTRIBUTES = frozenset(
    """shape dtype device ndim layout requires_grad itemsize nbytes is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia
    is_ipu is_maia is_vulkan is_mkldnn is_nested is_quantized is_sparse is_sparse_csr""".split()  # noqa: SIM905
)
METADATA_FUNCTIONS = frozenset(
    """size dim ndimension numel nelement stride element_size get_device is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_same_size is_inference result_type promote_types can_cast""".split()  # noqa: SIM905
)
# These read tensors or numbers directly, so they can't be given the stand-ins for symbolic ones.
WITH_FIXED_SIZES = re.compile(
    r"^(?!(lstm|gru|rnn_tanh|rnn_relu)_cell$).*(lstm|gru|rnn_)"
    r"|packed|ctc_loss|tensor_split|same_size|^(as_|new_)?tensor$|Tensor$|^new$|^asarray$"
)
VIEW_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "data", "real", "imag"])
GUARDED_ATTRIBUTES = frozenset(["grad", "is_leaf", "grad_fn"])

_OPERATOR_MODULES = {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
_QUERY = re.compile(r"_?(get|is|has|are|len|autocast_supported)_|_\w+_(is[A-Z_]|get[A-Z])")


def model_for(function: Any) -> Model | None:
    kind = type(function)
    if kind is types.MethodDescriptorType or kind is types.WrapperDescriptorType:
        return tensor_function if function.__objclass__ is _TENSOR else None
    if kind is types.BuiltinFunctionType:
        name, home = function.__name__, function.__module__ or ""
        if home in _OPERATOR_MODULES or getattr(_C._VariableFunctions, name, None) is function:
            return tensor_function
        return _query if getattr(_C, name, None) is function and _QUERY.match(name) else None
    if kind is type(torch.FloatTensor):
        return tensor_function
    if (
        kind.__module__ == "numpy"
        and getattr(sys.modules["numpy"], getattr(function, "__name__", ""), None) is function
    ):
        return _numpy_function
    return None


def numpy_scalar_types() -> list[type]:
    numpy = sys.modules.get("numpy")
    return [cls for cls in numpy.sctypeDict.values() if issubclass(cls, numpy.number | numpy.bool_)] if numpy else []


def _numpy_function(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Model code does some of its arithmetic on sizes with NumPy."""
    vm.accesses.pin(function)
    if len(args) == 1 and not kwargs and vm.frame and lookahead.after_passing_to(int, vm.frame) is not None:
        # NumPy's scalars can't be symbols, but `int` hides which type it was given.
        is_rounding = function.__name__ in ("ceil", "floor", "trunc") and type(args[0]) is Varying
        if is_rounding or (function.__name__ == "prod" and type(args[0]) is torch.Size):
            return vm.call(getattr(math, function.__name__), args)
    result = library_models.pure(vm, function, *args, **kwargs)
    if type(result) not in vm.atom_types:
        vm.give_up(f"it makes an array with numpy.{function.__name__}")
    return result


def tensor_function(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.domain.call(function, function.__name__, args, kwargs)


@model(*members((torch._ops._Ops, torch._ops._OpNamespace, _torch.OpOverloadPacket), "__getattr__"), table=MODELS)
def _find_operator(vm: VM, method: Any, owner: Any, name: str, /) -> Any:
    return library_models.query(vm, getattr, owner, name)


def _query(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not vm.accesses.is_atom((args, tuple(kwargs.values()))):
        return vm.opaque(function, *args, **kwargs)
    return library_models.query(vm, function, *args, **kwargs)


@model(*members(_TENSOR, "__bool__ is_nonzero"), torch.is_nonzero, table=MODELS)
def _truth(vm: VM, function: Any, tensor: Any, /) -> Any:
    """Tests only whether the value is zero, where PyTorch's own way would pin the value."""
    if vm.domain.is_leaf(tensor) and tensor.dtype is not torch.bool and tensor.numel() == 1:
        tensor = tensor != 0
    return tensor_function(vm, function, tensor)


model(*members(torch.Size, "__repr__ __hash__"), table=MODELS)(library_models.pure)


@model(torch.max_pool1d, table=MODELS)
def _max_pool_1d(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode it goes through the 2-D operator, which lays its result out differently."""
    result = tensor_function(vm, function, *args, **kwargs)
    return result.contiguous() if result.is_cpu and not result.requires_grad else result


@model(torch.linalg.pinv, table=MODELS)
def _pseudoinverse(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its kernel ends in a product, which autocast reaches in eager but not under a dispatch mode."""
    result = tensor_function(vm, function, *args, **kwargs)
    is_cast = torch.is_autocast_enabled(device := result.device.type) and kwargs.get("out") is None
    return result.to(torch.get_autocast_dtype(device)) if is_cast and result.dtype is torch.float32 else result


@model(torch.quantile, torch.nanquantile, *members(_TENSOR, "quantile nanquantile"), table=MODELS)
def _quantile(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode it doesn't check that a tensor of shares lies between 0 and 1."""
    shares: Any = args[1] if len(args) > 1 else kwargs.get("q")
    if vm.domain.is_leaf(shares) and shares.is_cpu and not ((shares >= 0) & (shares <= 1)).all():
        with vm.domain.paused():
            return function(*args, **kwargs)  # which raises
    return tensor_function(vm, function, *args, **kwargs)


@model(torch.autograd.Variable, table=MODELS)
def _variable(vm: VM, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It shares its tensor's memory, and has none of its history."""
    given = dict(zip(("data", "requires_grad", "volatile"), args)) | kwargs
    data, requires_grad = given.pop("data", None), given.pop("requires_grad", False)
    is_usual = given.pop("volatile", False) is False and len(args) <= 3 and not given and type(requires_grad) is bool
    if not is_usual or type(data) not in (torch.Tensor, torch.nn.Parameter):
        return vm.opaque(cls, *args, **kwargs)
    detached = vm.call(torch.detach, (data,))
    return vm.call(_TENSOR.requires_grad_, (detached,)) if requires_grad else detached


@model(_TENSOR.detach_, torch.detach_, table=MODELS)
def _detach_in_place(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It runs no operator. From here on, the graph takes the tensor for what `detach` gives."""
    recorder = vm.domain.recorder
    value = recorder.find(args[0]) if len(args) == 1 and vm.domain.is_leaf(args[0]) else None
    if value is None or value.placeholder is not None or args[0]._is_view():
        return vm.opaque(function, *args, **kwargs)
    if args[0].requires_grad:
        detached = tensor_function(vm, torch.detach, *args)
        if vm.watching:
            recorder.add_twin(args[0], recorder.value_of(detached))
    with vm.domain.paused():
        return function(*args)


@model(*members(_C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"), table=MODELS)
def _has_torch_function(vm: VM, function: Any, /, *args: Any) -> Any:
    if function is _C._has_torch_function and args:
        vm.accesses.read_whole(args[0])
    if not (answer := function(*args)):
        return False
    # A mode that we know has nothing to do in Python's functions, and still sees the C functions that they call.
    modes = _torch.function_modes()
    if all(map(is_known_mode, modes)):
        with _without_modes(modes):
            answer = function(*args)
    if answer and not (vm.domain.meets_wrappers and not modes):
        vm.give_up("an argument overrides __torch_function__")
    return answer


@contextlib.contextmanager
def _without_modes(modes: list[Any]) -> Iterator[None]:
    try:
        for _ in modes:
            _C._pop_torch_function_stack()
        yield
    finally:
        for mode in modes[_C._len_torch_function_stack() :]:
            _C._push_on_torch_function_stack(mode)


# Modes. The guards fix them on entry, the call may change them, and it must leave them as it found them.

_MODE_FUNCTIONS = """
    is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype _get_tracing_state _is_tracing
    _are_functorch_transforms_active _is_torch_function_mode_enabled _log_api_usage_once"""
model(*members(_C, _MODE_FUNCTIONS), *ATOM_TYPES, table=MODELS)(library_models.pure)


@model(*(f for name, f in vars(_C).items() if "autocast" in name and type(f) is type(len)), table=MODELS)
def _autocast(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    vm.domain.reads_autocast = True
    return library_models.pure(vm, function, *args, **kwargs)


@model(*members(type(torch.FloatTensor), "__instancecheck__"), *members(_C, "_is_fake_tensor"), table=MODELS)
@model(*members(type(vars(_C._InferenceMode)["__enter__"]), "__get__"), table=MODELS)
def _harmless(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@model(_C._InferenceMode, *(m.__func__ for m in members(_C._InferenceMode, "__enter__ __exit__")), table=MODELS)
def _inference_scope(vm: VM, function: Any, /, *args: Any) -> Any:
    if id(args[0]) in vm.accesses.olds:
        return vm.opaque(function, *args)
    # It is the constructor that enters the mode.
    if function.__name__ == "__exit__":
        vm.domain.open_scopes -= 1
    elif function.__name__ != "__enter__":
        vm.domain.open_scope()
    return function(*args)


@model(torch.distributions.utils._lazy_property_and_property, table=MODELS)
def _lazy_property(vm: VM, cls: Any, function: Any, /) -> Any:
    """A distribution gets one when it looks at its own class."""
    return vm.accesses.note_fresh(cls(function))


@model(*members(torch.autograd.profiler.record_function, "__enter__ __exit__"), table=MODELS)
def _profiler_range(vm: VM, method: Any, scope: Any, /, *exception: Any) -> Any:
    """A range means nothing once its operators are fused with their neighbours."""
    if not exception:
        attributes.put(vm, scope, "run_callbacks_on_exit", False)  # so that it can close even if we give up meanwhile
    return None if exception else scope


def construct_scalar(vm: VM, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    read_plain(vm, (args, kwargs))
    if type(result := cls(*args, **kwargs)) not in vm.atom_types:
        vm.give_up(f"it makes an array with numpy.{cls.__name__}")
    return result


def models_of_patches() -> dict[int, Model]:
    """Once it has run, Dynamo wraps two methods of every module, only to note the module in a table of its own."""

    def unwrapped(vm: VM, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        [cell] = vm.accesses.read_slot(wrapper, vars(types.FunctionType)["__closure__"])
        return vm.call(attributes.get(vm, cell, "cell_contents"), args, kwargs)

    methods = members(torch.nn.Module, "__init__ __setstate__")
    return {
        id(m): unwrapped for m in methods if m.__module__ == "torch._dynamo.mutation_guard" and len(m.__closure__) == 1
    }
