"""Slices and selections move back through the graph."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import lampwork
from agreeing import agrees, assert_close, normal
from lampwork import passes
from lampwork.ir import graph as ir
from lampwork.ir.index import estimate

WIDTH, HEADS = 24, 2


@pytest.fixture
def optimised(monkeypatch, empty_cache):
    graphs, optimise = [], passes.optimise
    monkeypatch.setattr(passes, "optimise", lambda graph: graphs.append(optimise(graph)) or graphs[-1])
    return graphs


def rows(graph, kind=ir.Matmul):
    return [estimate(node.shape[-2]) for node in graph.nodes if isinstance(node.op, kind)]


def layer(x, weights, causal=False):
    query, key, value = (F.linear(x, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in weights[:3])
    mixed = F.scaled_dot_product_attention(query * 0.1, key * 0.1, value, is_causal=causal).transpose(1, 2).flatten(2)
    x = F.layer_norm(x + F.linear(mixed, weights[3]), (WIDTH,))
    return x + F.gelu(F.linear(x, weights[4]))


def tokens(batch, length):
    return normal((batch, length, WIDTH), (5, WIDTH, WIDTH))


@pytest.mark.parametrize(
    ("select", "causal", "queries", "kept"),
    [
        (lambda y: y[:, 0], False, 1, 3),
        (lambda y: y[:, -1], True, 1, 3),
        (lambda y: y[:, 4], True, 20, 3),
        (lambda y: y[:, -4:], False, 4, 12),
        (lambda y: y[:, 1::5].flip(1), False, 4, 12),
        (lambda y: y[1], False, 20, 20),
        (lambda y: (y[:, 0].sin(), y[:, 0].sum()), False, 1, 3),
        (lambda y: (y[:, 0].sin(), y[:, 1].sin()), False, 20, 60),
        (lambda y: (y[:, 0].sin(), y), False, 20, 60),
    ],
)
def test_a_last_layer_runs_on_the_tokens_that_are_used(select, causal, queries, kept, optimised):
    agrees(lambda x, w: tree_map(torch.clone, select(layer(x, w, causal))), tokens(3, 20))
    assert rows(optimised[-1], ir.Attention) == [queries]
    assert rows(optimised[-1])[-2:] == [kept, kept]


def test_tokens_that_data_chooses(optimised):
    def last_tokens(x, weights, mask):
        y = layer(x, weights, causal=True)
        return y[torch.arange(len(y)), mask.sum(-1) - 1]

    agrees(last_tokens, *[lambda: (*tokens(2, 30)(), torch.rand(2, 30) < 0.7)] * 3)
    assert max(rows(optimised[-1])[-2:]) <= 4


def test_a_position_out_of_range_still_raises(optimised):
    compiled = lampwork.compile(lambda x, w, at: (x @ w).relu().index_select(0, at))
    x, w = torch.randn(40, 8), torch.randn(8, 8)
    for at in ([3, 1], [39, 0], [7, 7]):
        assert_close(compiled(x, w, torch.tensor(at)), (x @ w).relu()[at])
    assert rows(optimised[-1]) == [2]
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, w, torch.tensor([3, 40]))


def test_positions_may_come_from_what_they_select():
    def best(x, w):
        y = (x @ w).tanh()
        return (y @ w)[(y[:, :3] > 0).sum(0)]

    agrees(best, normal((40, 8), (8, 8)))


def test_symbolic_sizes(optimised):
    sizes = [(2, 20), (3, 7), (5, 2), (2, 70)]
    agrees(lambda x, w: -layer(x, w, causal=True)[:, -1], *[tokens(*size) for size in sizes], dynamic=True)
    assert rows(optimised[-1], ir.Attention) == [1]


def test_other_operations_pass_it_on(optimised):
    def function(x, w):
        y = F.conv2d(x, w, padding=1)
        return torch.cat([y, y.cumsum(2)], 2).amax(3)[1:2, 2:8:2] * 2

    agrees(function, normal((4, 5, 6, 6), (12, 5, 3, 3)))
    [convolution] = [node for node in optimised[-1].nodes if isinstance(node.op, ir.Convolution)]
    assert math.prod(convolution.shape[:2]) == 3


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


@pytest.mark.parametrize(
    ("places", "columns"),
    [
        (lambda data: distances(8) + 32, 15),
        (lambda data: (32 - distances(8)).clamp(0, 63), 15),
        (lambda data: distances(8).abs() * 3, 22),
        (lambda data: distances(8).float().long() + torch.tensor(56), 15),
        (lambda data: torch.where(data > 0, distances(8), 20) + 7, 28),
        (lambda data: data.clamp(-4, 4) + 10, 9),
        (lambda data: data.clamp(5, 5), 1),
        (lambda data: (data > 0).long() * 63, 64),
        (lambda data: data.abs(), 64),
        # Each of these would seem to stay within a few positions, if it didn't wrap or round.
        (lambda data: (distances(8) + 250).byte().long().clamp(max=63), 64),
        (lambda data: (distances(8) + 4096).bfloat16().long().clamp(4060, 4123) - 4060, 64),
    ],
)
def test_only_what_positions_can_reach_is_computed(places, columns, optimised):
    def scores(x, table, data):
        return (x @ table.T).gather(1, places(data))

    agrees(scores, *[lambda: (torch.randn(8, 16), torch.randn(64, 16), torch.randint(-63, 64, (8, 8)))] * 2)
    assert [node.shape[-1] for node in optimised[-1].nodes if isinstance(node.op, ir.Matmul)] == [columns]


def test_a_few_positions_in_a_known_range_narrow_further(optimised):
    def chosen(x, w, at):
        return (x @ w).relu()[at.clamp(10, 29)]

    agrees(chosen, *[lambda: (torch.randn(40, 8), torch.randn(8, 8), torch.randint(40, (3,)))] * 2)
    assert rows(optimised[-1]) == [3]


def test_a_range_that_passes_the_end_still_raises():
    compiled = lampwork.compile(lambda x, w, at: (x @ w).index_select(0, at.clamp(30, 40)))
    x, w = torch.randn(40, 8), torch.randn(8, 8)
    for at in ([3, 35], [39, 0]):
        assert_close(compiled(x, w, torch.tensor(at)), (x @ w)[torch.tensor(at).clamp(30, 40)])
    assert lampwork.versions(compiled)[0].calls
    with pytest.raises(IndexError):
        compiled(x, w, torch.tensor([31, 50]))
