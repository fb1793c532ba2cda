"""The `compile` transform."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import lampwork
from lampwork.errors import SettingsError
from lampwork.transforms.configs import plain
from lampwork.transforms.registry import BaseModelTransform, register_model_transform

_BUDGET = "activation_memory_budget"


@dataclass
class CompileTransformConfig:
    compile_kwargs: dict[str, Any] = field(default_factory=dict)  # for `lampwork.compile`
    activation_memory_budget: float | str = 1.0  # a share from 0 to 1, or a size such as "512MiB"


@register_model_transform("compile", CompileTransformConfig)
class CompileTransform(BaseModelTransform):
    """Compiles the model. Of a distributed one it compiles what computes, and leaves the communication around it."""

    def __init__(self, cfg: Any = None) -> None:
        super().__init__(cfg)
        lampwork.compile(**self._arguments())  # without a model this only checks them

    def apply(self, model: torch.nn.Module, **kwargs: Any) -> torch.nn.Module:
        arguments = self._arguments()
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model.module = self.apply(model.module)
        elif units := _innermost_sharded(model):
            for unit in units:
                # In place, since FSDP finds a module's state by its identity.
                lampwork.compile(unit, **arguments | {"inplace": True})
        else:
            return lampwork.compile(model, **arguments)
        return model

    def _arguments(self) -> dict[str, Any]:
        arguments, budget = plain(self.cfg.compile_kwargs), self.cfg.activation_memory_budget
        if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
            raise SettingsError(f"compile_kwargs must be a mapping of names to values, not {arguments!r}")
        if "model" in arguments:
            raise SettingsError("compile_kwargs can't have 'model': that is what the transform is applied to")
        options = arguments.get("options")
        other = arguments.get(_BUDGET, options.get(_BUDGET, budget) if isinstance(options, Mapping) else budget)
        if budget not in (1.0, other):
            raise SettingsError(f"{_BUDGET} is {budget!r}, but {other!r} in compile_kwargs: give only one")
        return arguments | {_BUDGET: other}


def _innermost_sharded(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A sharded module gathers its weights in hooks, which run outside its own `forward` but inside its parent's."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, torch.nn.Module):
        return []
    units = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    return [unit for unit in units if sum(isinstance(module, fsdp.FSDPModule) for module in unit.modules()) == 1]
