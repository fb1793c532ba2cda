"""Networks with random weights, as targets of `lampwork bench`: the kinds that the pretrained models don't cover."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Workload = tuple[nn.Module, tuple[Any, ...]]


def llama_long() -> Workload:
    """Causal attention with grouped queries over 2,048 tokens."""
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8000, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaModel(config), (torch.randint(8000, (1, 2048)),)


def mobilenet() -> Workload:
    import transformers

    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # under its own initialisation, the activations vanish
    return model, (torch.randn(1, 3, 224, 224),)


class _WrittenOutAttention(nn.Module):
    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("future", torch.ones(length, length, dtype=torch.bool).triu(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1)
        )
        scores = query @ key.transpose(-1, -2) / math.sqrt(query.size(-1))
        weights = scores.masked_fill(self.future, -math.inf).softmax(-1)
        return self.merge((weights @ value).transpose(1, 2).flatten(2))


def written_attention() -> Workload:
    return _WrittenOutAttention(512, 8, 1024), (torch.randn(1, 1024, 512),)


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        pairs = list(zip((3, *widths), widths))
        self.down = nn.ModuleList(self._stage(narrow, wide) for narrow, wide in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in pairs[:0:-1])
        self.up = nn.ModuleList(self._stage(wide, narrow) for narrow, wide in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        convolutions = (nn.Conv2d(channels, outputs, 3, padding=1, bias=False) for channels in (inputs, outputs))
        return nn.Sequential(*(nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU()) for first in convolutions))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down:
            x = stage(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = stage(torch.cat([skip, grow(x)], 1))
        return self.head(x)


def unet() -> Workload:
    return _UNet((32, 64, 128, 256)), (torch.randn(1, 3, 128, 128),)


def lstm_cell() -> Workload:
    x, hidden, cell = torch.randn(3, 8, 1024).unbind()
    return nn.LSTMCell(1024, 1024), (x.clone(), (hidden.clone(), cell.clone()))


class _Recommender(nn.Module):
    def __init__(self, fields: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear((fields + 1) * width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1)
        )

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        embedded = [table(categories[:, field]) for field, table in enumerate(self.tables)]
        return self.top(torch.cat([self.bottom(numbers), *embedded], 1)).sigmoid()


def recommender() -> Workload:
    return _Recommender(16, 20_000, 32), (torch.randn(32, 13), torch.randint(20_000, (32, 16)))
