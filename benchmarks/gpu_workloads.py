"""The workloads of the GPU benchmarks. Models are built from their configurations, so nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True)
class Workload:
    function: Any
    inputs: dict[str, torch.Tensor]
    trains: bool = False

    def step(self, function: Callable[..., Any]) -> torch.Tensor:
        """One call, with its backward pass if it trains. Gives the first result."""
        with torch.set_grad_enabled(self.trains):
            result = function(**self.inputs)
        result = result if isinstance(result, torch.Tensor) else result[0]
        if self.trains:
            self.function.zero_grad()
            result.backward()
        return result.detach()


def _model(
    kind: str, config: str, length: int, batch: int, device: str, dtype: torch.dtype, trains: bool = False, **sizes: Any
) -> Workload:
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)(getattr(transformers, config)(use_cache=False, **sizes))
    model = model.to(device, dtype).train(trains)
    if model.main_input_name == "pixel_values":
        return Workload(model, {"pixel_values": torch.randn(batch, 3, length, length, device=device, dtype=dtype)})
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    rest = {"labels": tokens.clone()} if trains else {"attention_mask": torch.ones_like(tokens)}
    return Workload(model, {"input_ids": tokens, **rest}, trains)


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}

# Each takes a batch size, a device and a type.
MODELS: dict[str, Callable[[int, str, torch.dtype], Workload]] = {
    "minilm": partial(_model, "BertModel", "BertConfig", 32, **_MINILM),
    "bert": partial(_model, "BertModel", "BertConfig", 128),
    "gpt2": partial(_model, "GPT2LMHeadModel", "GPT2Config", 64),
    "resnet": partial(_model, "ResNetForImageClassification", "ResNetConfig", 224, num_labels=1000),
    "vit": partial(_model, "ViTForImageClassification", "ViTConfig", 224, num_labels=1000),
    "distilgpt2_step": lambda batch, *rest: _model(
        "GPT2LMHeadModel", "GPT2Config", 64, 4 * batch, *rest, trains=True, n_layer=6
    ),
}


def _kernel(function: Callable[..., Any], batch: int, device: str, dtype: torch.dtype, **shapes: Any) -> Workload:
    """A first dimension of None is the batch's. The tensors are then far larger than any cache."""
    sized = {name: [16384 * batch if size is None else size for size in shape] for name, shape in shapes.items()}
    return Workload(function, {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in sized.items()})


_functional, _ROWS = torch.nn.functional, (None, 4096)

# Memory-bound: each need only read its inputs once and write its result.
KERNELS: dict[str, Callable[[int, str, torch.dtype], Workload]] = {
    "bias_gelu": partial(_kernel, lambda x, bias: _functional.gelu(x + bias), x=_ROWS, bias=(4096,)),
    "softmax": partial(_kernel, lambda x: x.softmax(-1), x=_ROWS),
    "add_layer_norm": partial(
        _kernel, lambda x, y, w: _functional.layer_norm(x + y, w.shape, w, w), x=_ROWS, y=_ROWS, w=(4096,)
    ),
    "sum": partial(_kernel, lambda x: (x * x).mean(), x=_ROWS),
    "column_sum": partial(_kernel, lambda x: x.sum(0), x=_ROWS),
    "one_launch": partial(_kernel, lambda x: x.softmax(-1), x=(4, 32)),
    "transpose": partial(_kernel, lambda x: x.t().contiguous(), x=_ROWS),
}
