"""PyTorch's private names, which any release may move. `pyproject.toml` lists the few other files that use some."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "pytree",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "without_dispatch_modes",
]

_C: Any = torch._C

# Tensors
TensorBase = _C.TensorBase
is_alias_of = _C._is_alias_of
WeakTensorRef = _C._WeakTensorRef
has_storage = _C._has_storage
has_internal_overlap = torch._debug_has_internal_overlap
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
# Dynamo's C++ half, which is there without its slow import. It has quick checks and allocations.
tensor_helpers = _C._dynamo.guards

return_and_correct_aliasing = torch.utils._python_dispatch.return_and_correct_aliasing


def intercepts_operators(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def has_own_sizes(tensor: torch.Tensor) -> bool:
    """Whether a subclass's code says what they are."""
    with _C.DisableTorchFunction():
        return bool(tensor.is_nested or tensor._has_symbolic_sizes_strides)


# The dispatcher
DispatchKey = _C.DispatchKey
has_kernel = _C._dispatch_has_kernel
has_kernel_for = _C._dispatch_has_kernel_for_dispatch_key
operator_names = _C._dispatch_get_all_op_names
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack
excluding_dispatch_key = _C._SetExcludeDispatchKeyGuard
custom_op_definitions = torch._library.custom_ops.OPDEFS
resolve_overload = _C._jit_resolve_packet
has_effects = torch._higher_order_ops.effects.has_effects
below_autograd = _C._AutoDispatchBelowAutograd

# Modes
set_grad_enabled = _C._set_grad_enabled
is_deterministic = _C._get_deterministic_algorithms
fills_new_memory = _C._get_deterministic_fill_uninitialized_memory
InferenceMode = _C._InferenceMode
is_any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
without_torch_function = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
has_function_mode = _C._is_torch_function_mode_enabled
function_modes = torch.overrides._get_current_function_mode_stack
SDPBackend = _C._SDPBackend


def attention_switches() -> list[tuple[Any, Any]]:
    """Each as its getter and setter."""
    kinds = [name.removeprefix("_set_sdp_use_") for name in vars(_C) if name.startswith("_set_sdp_use_")]
    names = [(f"_get_{kind}_sdp_enabled", f"_set_sdp_use_{kind}") for kind in kinds]
    names.append(("_get_sdp_priority_order", "_set_sdp_priority_order"))
    return [(vars(_C)[getter], vars(_C)[setter]) for getter, setter in names if getter in vars(_C)]


# Autograd
autograd_engine: Any = torch.autograd.Variable._execution_engine
current_autograd_node = _C._current_autograd_node
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
are_transforms_active = _C._are_functorch_transforms_active
next_sequence_number = torch.autograd._get_sequence_nr
push_saving_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saving_hooks = _C._autograd._pop_saved_tensors_default_hooks
top_saving_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
run_backward = torch.autograd.graph._engine_run_backward
_AUTOGRAD_KEYS = [getattr(DispatchKey, key) for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")]


def current_checkpoint() -> Any:
    """Its first run's hooks hold it, and its second run's refer to it weakly."""
    held = [cell.cell_contents for cell in inspect.unwrap(top_saving_hooks()[0]).__closure__]
    held = [thing() if isinstance(thing, weakref.ref) else thing for thing in held]
    return next(thing for thing in held if hasattr(thing, "recompute_fn"))


@contextlib.contextmanager
def _with_autograd_keys(is_excluded: bool) -> Iterator[None]:
    first, second, third = (excluding_dispatch_key(key, is_excluded) for key in _AUTOGRAD_KEYS)
    with first, second, third:
        yield


excluding_autograd = functools.partial(_with_autograd_keys, True)
including_autograd = functools.partial(_with_autograd_keys, False)


def is_gradient_wanted(node: Any) -> bool:
    """Whether the running backward pass has a use for a gradient that goes to this node."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf that `torch.autograd.grad` was asked about
        return True


# Higher-order operators
CALLING_HIGHER_ORDER_OPERATORS = ("torch._higher_order_ops.utils", "torch.nn.attention.flex_attention")
safe_softmax = torch._safe_softmax


def higher_order_operators(names: Iterable[str]) -> dict[str, Any]:
    known = torch._ops._higher_order_ops
    return {name: known[name] for name in names if name in known}


# torch.func
functorch = _C._functorch
outside_transforms = _C._DisableFuncTorch
transform_bodies = [
    torch._functorch.vmap.vmap_impl,
    *map(
        vars(torch._functorch.eager_transforms).get, ["grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums"]
    ),
]
transform_switches = [
    *[getattr(functorch, f"_{kind}_{way}crement_nesting") for kind in ("vmap", "grad", "jvp") for way in ("in", "de")],
    functorch.set_inplace_requires_grad_allowed,
    functorch.get_inplace_requires_grad_allowed,
    _C._autograd._saved_tensors_hooks_disable,
    _C._autograd._saved_tensors_hooks_enable,
    _C._autograd._saved_tensors_hooks_get_disabled_error_message,
    _C._set_fwd_grad_enabled,
    _C._is_fwd_grad_enabled,
    _C._enter_dual_level,
    _C._exit_dual_level,
    _C._dynamo.compiled_autograd.set_autograd_compiler,
    torch._functorch.vmap.lazy_load_decompositions,
    *[
        vars(torch.autograd.forward_ad)[n]
        for n in vars(torch.autograd.forward_ad).keys() & {"_maybe_load_decompositions"}
    ],
]

# The rest
group_tensors = _C._group_tensors_by_device_and_dtype
ProfilerEvent = _C._profiler._RecordFunctionFast
nn_functions = _C._nn
MODULE_CALL_OVERRIDE = "_compiled_call_impl"  # an attribute that a module calls in place of its hooks and `forward`
DISABLER = "torch._dynamo.eval_frame"  # the home of the wrapper that `torch.compiler.disable` makes
compile_context = torch._guards.CompileContext.try_get  # None unless Dynamo is tracing


def has_autocast_rule(op: Any, device_type: str) -> bool:
    return bool(has_kernel_for(op.name(), getattr(DispatchKey, f"Autocast{device_type.upper()}")))


def decomposition_of(op: Any) -> Any:
    """The Python function that a library has registered for an operator of its own, or None."""
    tables = [("torch._inductor.decomposition", "decompositions"), ("torch._decomp", "decomposition_table")]
    found = [getattr(sys.modules.get(module), table, {}).get(op) for module, table in tables]
    # PyTorch fills these tables with stubs for every composite operator that it finds.
    return next((f for f in found if isinstance(f, FunctionType) and not f.__module__.startswith("torch.")), None)


def python_source_of(scripted: Any) -> Any:
    """The function that `torch.jit.script` compiled. None for one that was traced or loaded."""
    function = getattr(scripted, "_torchdynamo_inline", None)
    is_scripted = function is not None and torch.jit._state._jit_caching_layer.get(function) == scripted.qualified_name
    return function if is_scripted else None


# Each of these costs a slow import, so only what a user has asked for calls them.


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)


def indexing_under_vmap() -> Any:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def inductor_options() -> list[str]:
    from torch._inductor import list_options

    return list(list_options())


def backend_named(name: str) -> Any:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def with_partitioner_budget(share: float) -> Any:
    from torch._functorch import config

    return config.patch(activation_memory_budget=share)


@contextlib.contextmanager
def resolving_lazy_signs() -> Iterator[None]:
    """Within a dispatch mode, a composite's operators would take its conjugated and negated views for plain tensors."""
    with excluding_dispatch_key(DispatchKey.Conjugate, False), excluding_dispatch_key(DispatchKey.Negative, False):
        yield


@functools.cache
def negates_factor_as_given() -> bool:
    """Whether `sub` negates its `alpha` before converting it, which keeps an integer zero positive. 2.16 doesn't."""
    with without_dispatch_modes(), _C._DisableFuncTorch():
        return not torch.full((), -0.0, device="cpu").sub(1.0, alpha=0).signbit().item()
