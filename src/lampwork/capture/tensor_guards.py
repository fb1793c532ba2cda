"""The guards on tensors and on PyTorch's modes. The first are PyTorch's own, in C++, and don't import Dynamo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from lampwork.capture.interpreter.guards import Condition
from lampwork.normal_form import TensorSpec

_native: Any = torch._C._dynamo.guards
_DEVICES = ("cpu", "cuda", "xpu", "mps")


def is_intercepted() -> bool:
    """Whether a dispatch mode, a function transform, forward-mode AD or the JIT tracer wants to see each operator."""
    C = torch._C
    is_traced = C._len_torch_dispatch_stack() or C._are_functorch_transforms_active() or C._get_tracing_state()
    return bool(is_traced) or _has_dual_level()


def _has_dual_level() -> bool:
    """Nothing about a tensor that a guard can see says that it carries a tangent."""
    return forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_function_mode() -> bool:
    return bool(torch._C._is_torch_function_mode_enabled())


def _autocast_state() -> tuple[Any, ...]:
    return tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES)


def _modes() -> dict[str, Any]:
    return {
        "torch.is_inference_mode_enabled()": torch.is_inference_mode_enabled(),
        "torch.is_grad_enabled()": torch.is_grad_enabled(),
        "autocast": {device: dtype for device, (is_on, dtype) in zip(_DEVICES, _autocast_state()) if is_on} or "off",
        "torch.get_default_dtype()": torch.get_default_dtype(),
    }


def _gpu_modes() -> dict[str, Any]:
    """These choose among operators and kernels, or say which device "cuda" means."""
    attention = [f"{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "math", "cudnn")]
    return {
        "torch.are_deterministic_algorithms_enabled()": torch.are_deterministic_algorithms_enabled(),
        "torch.cuda.current_device()": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        **{f"torch.backends.cuda.{name}()": getattr(torch.backends.cuda, name)() for name in attention},
    }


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


class ModeGuard:
    """Made before the call. Whether autocast and inference mode are on is left to the `TensorGuard`."""

    def __init__(self) -> None:
        self._modes, self._autocast = _modes(), _autocast_state()
        self._gpu: dict[str, Any] = {}

    def conditions(self, *, reads_autocast: bool, uses_gpu: bool) -> list[Condition]:
        found = [
            Condition(torch._C._is_torch_function_mode_enabled, expected=False),
            Condition(_has_dual_level, expected=False),
            Condition(torch.is_grad_enabled, expected=self._modes["torch.is_grad_enabled()"]),
            Condition(torch.get_default_dtype, expected=self._modes["torch.get_default_dtype()"]),
        ]
        if reads_autocast or torch._C._is_any_autocast_enabled():
            found.append(Condition(lambda: _autocast_state() == self._autocast))
        if uses_gpu:
            self._gpu = _gpu_modes()
            found.append(Condition(lambda: _gpu_modes() == self._gpu))
        return found

    def described(self) -> list[str]:
        return [f"{name} is {value}" for name, value in (self._modes | self._gpu).items()]

    def explain(self) -> str | None:
        now = _modes() | (_gpu_modes() if self._gpu else {})
        for (name, old), new in zip((self._modes | self._gpu).items(), now.values()):
            if old != new:
                return f"{name} was {old}, is now {new}"
        return None


class TensorGuard:
    """Checks type, dispatch keys, dtype, device, requires_grad, shape and strides, and that no two are one object.

    The dispatch keys are taken with those of the thread, so this also sees inference mode and `is_intercepted`.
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
