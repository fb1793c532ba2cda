"""A line that needs fixed sizes must not cost the rest of the call its one version."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork
from agreeing import kernel_calls
from autodiff.harness import gradients, settles


def picked_and_written(x):
    best = x.argmax(1)
    x = x.clone()
    x[range(len(x)), best] -= x[range(1, len(x)), best[1:]].mean()
    x[:, range(3)] = x[range(len(x)), :3] * 2
    return x


def counted_down(x):
    total, place = x[0], 0
    while place < len(x):
        total, place = (total + x[place]).tanh(), place + 1
    return total


LINES = {
    "a range as an index": picked_and_written,
    "a while loop": counted_down,
    "a batching rule": lambda x: x * torch.vmap(F.cross_entropy)(x, x.argmax(1))[:, None],
    "the derivative of a selection": lambda x: x * x.masked_select(x > 0).mean(),
    "the derivative of a distance": lambda x: torch.cdist(x, x.cos(), p=1).softmax(1) @ x,
}


@pytest.mark.parametrize("name", LINES)
def test_the_layers_around_it_settle(name):
    def scenario(compile_):
        layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 2)])
        fast = compile_(lambda x: layers[1](LINES[name](layers[0](x))), fullgraph=name == "a range as an index")

        def step(size):
            (loss := fast(torch.randn(size, 6)).square().mean()).backward()
            return loss, gradients(layers)

        return step

    settles(scenario, sizes=range(4, 22))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_recurrent_cell_takes_any_batch(kind, bias):
    def scenario(compile_):
        cell = kind(6, 5, bias=bias)
        fast = compile_(lambda x: cell(x[1], cell(x[0])), fullgraph=True)

        def step(size):
            result = fast(torch.randn(2, size, 6))
            sum(state.square().sum() for state in (result if kind is nn.LSTMCell else [result])).backward()
            return result, gradients(cell)

        return step

    settles(scenario)


def test_a_cell_refuses_a_state_of_another_batch():
    fast = lampwork.compile(nn.GRUCell(6, 5), dynamic=True)
    for size in (3, 4):
        fast(torch.randn(size, 6), torch.randn(size, 5))
    assert kernel_calls(fast) == 1
    with pytest.raises(RuntimeError, match="batch size"):
        fast(torch.randn(4, 6), torch.randn(1, 5))


WHOLE = {
    "a factory that is composite": lambda h: h * torch.linspace(0, 1, len(h))[:, None],
    "positions from a composite": lambda h: h[torch.combinations(torch.arange(len(h)))[:, 0]],
    "a size from a float": lambda h: h.topk(int(0.6 * len(h)), 0).values,
    "a difference of sizes": lambda h: h[int(len(h) ** 0.5) :],
}


@pytest.mark.parametrize("name", WHOLE)
def test_training_needs_no_cut_for(name):
    def scenario(compile_):
        layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 2)])
        fast = compile_(lambda x: layers[1](WHOLE[name](layers[0](x))), fullgraph=True)

        def step(size):
            (loss := fast(torch.randn(size, 6)).square().mean()).backward()
            return loss, gradients(layers)

        return step

    assert len(settles(scenario, sizes=range(6, 12))) == 3
