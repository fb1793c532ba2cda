"""The `ddp` and `fully_shard` transforms, which put torch.distributed's data parallelism around a model."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from lampwork.settings import unknown
from lampwork.transforms.registry import BaseModelTransform, register_model_transform


@dataclass
class DDPTransformConfig:
    """These are `DistributedDataParallel`'s arguments."""

    find_unused_parameters: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False


@register_model_transform("ddp", DDPTransformConfig)
class DDPTransform(BaseModelTransform):
    """Keeps a whole model on each rank, and averages their gradients. `apply` takes a `process_group`."""

    def apply(self, model: torch.nn.Module, **kwargs: Any) -> torch.nn.Module:
        if not _join_ranks(model):
            return model
        return torch.nn.parallel.DistributedDataParallel(
            model, process_group=kwargs.get("process_group"), **dataclasses.asdict(self.cfg)
        )


@dataclass
class FullyShardTransformConfig:
    # The submodules that gather their weights by themselves: class names, or patterns such as "transformer.h.*".
    modules: list[str] = field(default_factory=list)
    reshard_after_forward: bool | None = None  # as for `fully_shard`


@register_model_transform("fully_shard", FullyShardTransformConfig)
class FullyShardTransform(BaseModelTransform):
    """Divides the weights and their gradients among the ranks, in place. `apply` takes a `mesh`."""

    def apply(self, model: torch.nn.Module, **kwargs: Any) -> torch.nn.Module:
        units = self._units(model)
        if not _join_ranks(model):
            return model
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = kwargs.get("mesh") or init_device_mesh(_device_type(model), (torch.distributed.get_world_size(),))
        for unit in [*reversed(units), model]:  # children before their parents
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.cfg.reshard_after_forward)
        return model

    def _units(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        inside = {path: module for path, module in model.named_modules() if path}
        chosen: set[str] = set()
        for pattern in self.cfg.modules:
            found = {path for path, module in inside.items() if _matches(pattern, path, module)}
            if not found:
                names = dict.fromkeys(type(module).__name__ for module in model.modules())
                raise unknown("module", pattern, [*names, *dict(model.named_children())])
            chosen |= found
        return [module for path, module in inside.items() if path in chosen]


def _matches(pattern: str, path: str, module: torch.nn.Module) -> bool:
    """A wildcard stands for one step of a path, so that `layers.*` doesn't also mean all that is inside them."""
    is_at_path = pattern.count(".") == path.count(".") and fnmatch.fnmatchcase(path, pattern)
    return is_at_path or type(module).__name__ == pattern


def _device_type(model: torch.nn.Module) -> str:
    return next((parameter.device.type for parameter in model.parameters()), "cpu")


def _join_ranks(model: torch.nn.Module) -> bool:
    """Starts the default process group under torchrun. False in a lone process, so that one file serves both."""
    distributed = torch.distributed
    if not distributed.is_available():
        return False
    if not distributed.is_initialized() and "RANK" in os.environ:
        distributed.init_process_group(distributed.get_default_backend_for_device(_device_type(model)))
    return distributed.is_initialized()
