"""Steps that a training configuration applies to a model, by name: `ddp`, `fully_shard`, `compile`, and your own."""

from lampwork.transforms.compiling import CompileTransform, CompileTransformConfig
from lampwork.transforms.distributed import (
    DDPTransform,
    DDPTransformConfig,
    FullyShardTransform,
    FullyShardTransformConfig,
)
from lampwork.transforms.registry import (
    BaseModelTransform,
    apply_model_transforms,
    build_model_transforms,
    register_model_transform,
)

__all__ = [
    "BaseModelTransform",
    "CompileTransform",
    "CompileTransformConfig",
    "DDPTransform",
    "DDPTransformConfig",
    "FullyShardTransform",
    "FullyShardTransformConfig",
    "apply_model_transforms",
    "build_model_transforms",
    "register_model_transform",
]
