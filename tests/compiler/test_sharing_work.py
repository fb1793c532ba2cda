"""Products that share an operand, and threads that share a product."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

import lampwork
from agreeing import agrees, assert_close, normal, only_version
from lampwork.codegen.cpu.target import host_target
from lampwork.codegen.cpu.tasks import COUNT_GROUPS, PACKING
from lampwork.runtime.code_store import load_support
from lampwork.system import system


def projections(x, *weights):
    return [F.linear(x, weight).t().relu().contiguous() for weight in weights]


@pytest.mark.parametrize("threads", ["1", "5"])
@pytest.mark.parametrize(("tokens", "depth"), [(49, 70), (200, 1500)])
def test_projections_of_one_input_are_one_product(any_target, tokens, depth, threads, monkeypatch):
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", threads)
    assert (
        only_version(agrees(projections, normal((tokens, depth), (400, depth), (305, depth), (301, depth)))).kernels
        == 1
    )


def test_shared_projections_at_symbolic_sizes():
    makers = [normal((tokens, 64), (400, 64), (300, 64)) for tokens in (70, 2, 131)]
    assert only_version(agrees(projections, *makers, dynamic=True)).kernels == 1


def test_each_weight_is_read_where_it_lies():
    compiled, operands = lampwork.compile(projections), normal((40, 32), (200, 32), (200, 32))()
    for _ in range(3):
        operands[2].data.add_(1)
        assert_close(compiled(*operands), projections(*operands))
    assert [(version.kernels, version.calls > 0) for version in lampwork.versions(compiled)] == [(1, True)]


def test_a_product_that_needs_another_stays_apart():
    def chained(x, first, second, start):
        y = first @ x + start
        return y, second @ x + y

    assert only_version(agrees(chained, normal((30, 70), (90, 30), (90, 30), (90, 70)))).kernels == 2


def test_other_parts_of_one_input_stay_apart():
    def halves(x, first, second):
        return first @ x[:, 1:71], second @ x[:, 2:72]

    assert only_version(agrees(halves, normal((30, 80), (90, 30), (90, 30)))).kernels == 2


def network(x, stem, square, wide, tap, narrow, heads):
    x = F.conv2d(F.conv2d(x, stem, stride=2, padding=1).relu(), square, padding=1)
    x = F.conv2d(F.conv2d(F.conv2d(x, wide).relu(), tap, padding=1, groups=len(tap)), narrow)
    x = F.layer_norm(x.flatten(2).transpose(1, 2), (32,))
    query, key, value = (F.linear(x, weight).unflatten(-1, (2, -1)).transpose(1, 2) for weight in heads * 0.2)
    return F.scaled_dot_product_attention(query, key, value)


def test_results_are_the_same_bits_on_any_number_of_threads(monkeypatch):
    shapes = (2, 3, 38, 42), (16, 3, 3, 3), (24, 16, 3, 3), (70, 24, 1, 1), (70, 1, 3, 3), (32, 70, 1, 1), (3, 32, 32)
    compiled, operands = lampwork.compile(network), normal(*shapes)()
    compiled(*operands)
    results = []
    for threads in (1, 2, 13, 16, 48, 64):
        monkeypatch.setenv("LAMPWORK_NUM_THREADS", str(threads))
        results.append(compiled(*operands))
    [version] = lampwork.versions(compiled)
    assert version.calls >= len(results) and not version.torch_ops
    assert_close(results[0], network(*operands))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("threads", "members", "vectors", "tiles", "groups"),
    [
        (1, 1, 8, 128, 1),
        (2, 1, 13, 256, 1),  # the last panel is nearly empty, so dividing the panels would be uneven
        (2, 1, 196, 11, 2),
        (64, 1, 8, 128, 2),  # a linear layer on 128 tokens
        (64, 1, 32, 128, 8),
        (64, 1, 784, 3, 64),  # a few filters on a large image
        (16, 48, 4, 3, 16),
        (13, 1, 4, 500, 1),
    ],
)
def test_threads_form_the_groups_that_repeat_least_work(threads, members, vectors, tiles, groups):
    count = system.function_at(load_support(COUNT_GROUPS, host_target()).address, ctypes.c_int64)
    assert count(*map(ctypes.c_int64, (threads, members, vectors, 4, tiles, PACKING))) == groups
