"""Whole networks, forward and backward."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import lampwork
from gpu.harness import TRITON, blocks


class Transformer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, width), nn.Linear(width, 30)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)]) for _ in range(2)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        for norm, mix, out in self.layers:
            heads = [part.unflatten(-1, (2, -1)).transpose(1, 2) for part in mix(norm(x)).chunk(3, -1)]
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + functional.dropout(functional.gelu(out(attended.transpose(1, 2).flatten(2))), 0.2, self.training)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.head = nn.Linear(4, 5)

    def forward(self, images):
        x = self.stem(images)
        return self.head((x + self.block(x)).relu().mean((2, 3))).square().mean()


NETWORKS = {
    "transformer": (Transformer, lambda: torch.randint(30, (2, 6))),
    "convolutional": (Convolutional, lambda: torch.randn(2, 3, 8, 8)),
}
LIBRARY_CALLS = ("mm", "convolution", "attention", "dropout", "bernoulli", "empty")


def step(model, batch):
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        loss = model(batch)
    if model.training:
        model.zero_grad()
        loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()], list(model.buffers())


@pytest.mark.parametrize(
    ("name", "training", "options"),
    [
        ("transformer", False, {"dynamic": True}),
        ("transformer", True, {}),
        ("convolutional", False, {}),
        ("convolutional", True, {}),
    ],
)
def test_agrees_with_eager(device, name, training, options):
    kind, make = NETWORKS[name]
    eager = kind().to(device).train(training)
    compiled = lampwork.compile(copy.deepcopy(eager), **TRITON | options)
    for batch in [make().to(device) for _ in range(2)]:
        torch.testing.assert_close(step(compiled, batch), step(eager, batch), rtol=1e-4, atol=1e-5)
    [version] = lampwork.versions(compiled)
    assert version.calls == 1 and version.capture == "native" and any(b.is_backward for b in version.built) == training
    assert all(block.name == "triton" for block in blocks(compiled)) and version.kernels > 2
    assert [op for op in version.torch_ops if not any(call in op for call in LIBRARY_CALLS)] == []


def test_autocast(device):
    model, batch = Transformer().to(device).eval(), torch.randint(30, (2, 6), device=device)
    compiled = lampwork.compile(model, **TRITON)
    with torch.autocast(device, torch.bfloat16):
        compiled(batch.flip(0))
        torch.testing.assert_close(compiled(batch), model(batch), rtol=1e-2, atol=0)
    assert lampwork.versions(compiled)[0].calls == 1
