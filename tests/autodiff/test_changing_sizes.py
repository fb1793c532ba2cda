"""Calls that need gradients, at sizes and with numbers that keep changing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork
from autodiff.harness import assert_same, compiler, gradients, leaf, settles


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(11, 8), nn.Parameter(torch.randn(16, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        logits = self.layer(self.table(tokens) + self.places[: tokens.shape[1]]) @ self.table.weight.T
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), logits


@pytest.mark.parametrize("budget", [1, 0.3, 0])
def test_a_transformer_at_any_length(budget):
    def scenario(compile_):
        fast = compile_(model := Encoder())

        def step(size):
            loss, logits = fast(torch.randint(11, (3, size)))
            logits.retain_grad()
            loss.backward()
            return loss, logits.grad, gradients(model)

        return step

    assert len(settles(scenario, activation_memory_budget=budget)) == 3


def test_a_convolutional_net_at_any_batch_size():
    def scenario(compile_):
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        fast = compile_(model)

        def step(size):
            fast(torch.randn(size, 2, 6, 6)).square().mean().backward()
            return gradients(model), list(model.buffers())

        return step

    settles(scenario)


FUNCTIONS = {
    "a variance": lambda x, rate: x.var(0) + x.std(),
    "views as results": lambda x, rate: (x.sin()[1:].t(), x.view(-1)[: len(x)]),
    "sampling": lambda x, rate: F.grid_sample(x[None, None], x[None, None, :, :2].tanh(), align_corners=False),
    "sampling of a constant": lambda x, rate: F.grid_sample(
        x.detach()[None, None], x[None, None, :, :2].tanh(), align_corners=True
    ),
    "an unused piece": lambda x, rate: x.exp().split([1, len(x) - 1])[1],
    "a write to a slice": lambda x, rate: torch.cat([y := x * 2, y[1:].mul_(x[:-1])]),
    "a changing float": lambda x, rate: (x * rate).tanh() / len(x) ** 0.5,
    "a selection": lambda x, rate: (y := x[x > -0.5].exp())[1:] * y.var() / len(y) ** 0.5,
    "an unused result": lambda x, rate: (x.cos(), x.max(0).values.detach(), x.sort(0).values)[::2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_a_changing_size(name):
    def scenario(compile_):
        fast = compile_(FUNCTIONS[name])

        def step(size):
            results = fast(x := leaf(size, 3), 1 / size)
            last = results[-1] if isinstance(results, tuple) else results
            return results, torch.autograd.grad(last, x, torch.randn(last.shape))

        return step

    settles(scenario)


def test_a_sparse_gradient_costs_only_its_own_operator():
    def scenario(compile_):
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Tanh())
        fast = compile_(model)

        def step(size):
            fast(torch.randint(9, (4,))).sum().backward()
            return [(gradient.layout, gradient.to_dense()) for gradient in gradients(model)]

        return step

    torch.manual_seed(0)
    expected = list(map(scenario(lambda model: model), range(7)))
    made = []
    torch.manual_seed(0)
    assert_same(list(map(scenario(compiler("native", made)), range(7))), expected)
    assert any(record.calls and record.backward_graph for record in lampwork.versions(made[0]))
