"""The guards on tensors, which are PyTorch's own, in C++, and don't import Dynamo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork import _torch
from lampwork.capture.switches import has_dual_level, is_known_mode
from lampwork.graph.normal_form import TensorSpec

_native: Any = _torch.tensor_helpers


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform, forward-mode AD, anomaly mode or the JIT tracer must see each operator."""
    C = torch._C
    is_traced = C._len_torch_dispatch_stack() or C._are_functorch_transforms_active() or C._get_tracing_state()
    return bool(is_traced) or has_dual_level() or _hunts_anomalies()


def is_in_trial() -> bool:
    """Whether this is a call that `precompile` or `explain` makes in PyTorch, to see what it writes."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(hasattr(mode, "is_lampwork_trial") for mode in modes)


def _hunts_anomalies() -> bool:
    """Anomaly mode names the backward operator that gave a NaN, and the line of its forward one."""
    return torch.is_anomaly_enabled() and (torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_function_mode() -> bool:
    """Whether one is on that must see each call, as a default device needn't."""
    return _torch.has_function_mode() and not all(map(is_known_mode, _torch.function_modes()))


def _facts(tensor: Any) -> dict[str, Any]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return {"type({})": "not a dense tensor"}
    return {
        "type({})": type(tensor).__name__,
        "{}.shape": tuple(tensor.shape),
        "{}.dtype": tensor.dtype,
        "{}.device": str(tensor.device),
        "{}.stride()": tensor.stride(),
        "{}.requires_grad": tensor.requires_grad,
        "{}.is_inference()": tensor.is_inference(),
    }


class TensorGuard:
    """Checks type, dispatch keys, dtype, device, requires_grad, shape and strides, and that no two are one object.

    The dispatch keys are taken with those of the thread, so this also sees inference and dispatch modes.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], specs: Sequence[TensorSpec]) -> None:
        """The layout of a tensor whose spec is symbolic is left to the caller, all but its rank and fixed sizes."""
        self._facts = [_facts(tensor) for tensor in tensors]
        self._sizes = [[size if type(size) is int else None for size in spec.shape] for spec in specs]
        self._is_static = [{int}.issuperset(map(type, spec.shape + spec.strides)) for spec in specs]
        strides = [[s if is_static else None for s in spec.strides] for spec, is_static in zip(specs, self._is_static)]
        layouts = (None, None) if all(self._is_static) else (self._sizes, strides)
        witness = [] if tensors else [torch.empty(0)]
        guards = _native.TensorGuards(
            *tensors, *witness, dynamic_dims_sizes=layouts[0], dynamic_dims_strides=layouts[1]
        )
        self.holds = (lambda: guards.check(*witness)) if witness else guards.check

    def described(self, names: Sequence[str]) -> list[str]:
        lines = []
        for name, facts, sizes, is_static in zip(names, self._facts, self._sizes, self._is_static):
            shape = ", ".join("*" if size is None else str(size) for size in sizes)
            strides = f", strides {facts['{}.stride()']}" * is_static
            gradient = ", requires grad" * facts["{}.requires_grad"]
            lines.append(f"{name} is {facts['{}.dtype']}[{shape}] on {facts['{}.device']}{strides}{gradient}")
        return lines

    def explain(self, names: Sequence[str], tensors: Sequence[Any]) -> str | None:
        for name, facts, sizes, is_static, tensor in zip(names, self._facts, self._sizes, self._is_static, tensors):
            for (subject, old), new in zip(facts.items(), _facts(tensor).values()):
                if subject == "{}.shape" and len(new) == len(old):
                    old = tuple(now if size is None else size for size, now in zip(sizes, new))
                if old != new and (is_static or subject != "{}.stride()"):
                    return f"{subject.format(name)} was {old}, is now {new}"
        return None if self.holds(*tensors) else "a tensor is of another kind"
