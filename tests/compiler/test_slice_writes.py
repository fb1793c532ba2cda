"""Runs of writes to parts of a tensor: they agree with eager, cost the parts, and share kernels."""

import random

import pytest
import torch

import lampwork
from agreeing import agrees, assert_close, normal, only_version
from lampwork.ir.index import estimate


def plan_of(version):
    [block] = version.built[0].program.blocks
    return block.plan


def elements_stored(version):
    [built] = version.built
    [block], [part] = built.program.blocks, built.program.partition().blocks
    kernels = [view.launch.kernel for view in block.inspect(part.graph).kernels]
    return sum(estimate(k.outer.volume * stage.loops.volume) for k in kernels for stage in k.stages)


def rows(x):
    out, h = torch.zeros_like(x), x[0]
    for t in range(len(x)):
        out[t] = h = 0.9 * h + x[t]
    return out


def columns_from_the_one_before(x):
    out = x.clone()
    for t in range(1, x.shape[1]):
        out[:, t] += out[:, t - 1].tanh()
    return out


def boxes(x):
    out = x * 2
    for t in range(x.shape[1]):
        out[2:-2, t, 1::2] = x[2:-2, t, ::2].sin()
    return out.sum(0)


def old_values_used_later(x):
    out, kept = x.clone(), []
    for t in range(1, len(x)):
        kept.append(out[t].clone())
        out[t] = out[t - 1].flip(0)
    return out, torch.stack(kept)


def through_a_view(x):
    out = torch.ones_like(x)
    for t in range(len(x)):
        out.view(-1, x.shape[2])[t * 3 : t * 3 + 2] = x[t, :2]
    return out


def by_index(x):
    out, places = torch.zeros_like(x), (x[:, 0, :2].abs() * 5).long() % len(x)
    for t in range(len(x)):
        out.index_add_(0, places[t], out[:2] + x[t])
    return out


def into_the_input(x):
    for t in range(1, len(x)):
        x[t] = x[t - 1] * 0.5 + x[t]


WRITING_SLICES = [
    rows,
    columns_from_the_one_before,
    boxes,
    old_values_used_later,
    through_a_view,
    by_index,
    into_the_input,
]


@pytest.mark.parametrize("function", WRITING_SLICES)
def test_a_run_of_writes_costs_its_slices(function):
    make = normal((32, 32, 6))
    version = only_version(agrees(function, make, make))
    assert elements_stored(version) <= 6 * 32 * 32 * 6
    assert len(set(plan_of(version).kernels)) <= 12


def test_steps_that_differ_in_an_offset_share_a_kernel():
    def recurrence(x, weight):
        h = torch.zeros(4, 32)
        for t in range(len(x)):
            h = torch.tanh(x[t] + h @ weight / 8)
        return h

    make = normal((40, 4, 32), (32, 32))
    assert len(set(plan_of(only_version(agrees(recurrence, make, make))).kernels)) <= 4


def test_a_write_at_a_symbolic_position():
    def append(cache, x, position):
        cache[:, position : position + x.shape[1]] = x
        cache[0, position - 1] = x[1, 0]

    compiled, (ours, theirs) = lampwork.compile(append), torch.zeros(2, 3, 64, 8)
    ours, theirs = ours.clone(), theirs.clone()
    for position, count in [(2, 2), (4, 3), (7, 4), (11, 5), (20, 2), (60, 4)]:
        x = torch.randn(3, count, 8)
        compiled(ours, x, position), append(theirs, x, position)
        assert_close(ours, theirs)
    assert lampwork.versions(compiled)[-1].calls >= 2


@pytest.mark.parametrize("checks_first", [False, True])
def test_a_failed_check_stops_every_write(checks_first):
    def function(cache, table, at):
        row = table[at].sum(0) if checks_first else table[0]
        for t in range(4):
            cache[t] = row + t
        return table[at]

    compiled, table = lampwork.compile(function), torch.randn(5, 8)
    for _ in range(2):
        compiled(torch.zeros(32, 8), table, torch.tensor([1, 2]))
    assert lampwork.versions(compiled)[0].calls
    ours, theirs = torch.zeros(32, 8), torch.zeros(32, 8)
    for call, cache in ((compiled, ours), (function, theirs)):
        with pytest.raises(IndexError):
            call(cache, table, torch.tensor([1, 5]))
    assert_close(ours, theirs)


@pytest.mark.parametrize("seed", range(12))
def test_random_runs_of_writes(seed):
    choose = random.Random(seed)

    def box(lengths):
        steps = [choose.choice([1, 1, 2]) for _ in lengths]
        starts = [choose.randrange(12 - (n - 1) * step) for n, step in zip(lengths, steps)]
        return tuple(
            start if n == 1 else slice(start, start + n * step, step) for start, n, step in zip(starts, lengths, steps)
        )

    def move():
        lengths = [choose.choice([1, 2, 5]) for _ in range(2)]
        return choose.randrange(4), choose.randrange(3), box(lengths), choose.randrange(3), box(lengths)

    moves = [move() for _ in range(14)]

    def function(x, y):
        tensors, kept = [x, y.sin(), torch.zeros_like(x)], []
        for kind, target, to, source, of in moves:
            part = tensors[source][of].clone()
            if kind == 0:
                kept.append(part)
            elif kind == 1:
                tensors[target][to] += part
            elif kind == 2:
                tensors[target][to] = part * part.sum()
            else:
                tensors[target][to] = part
        return tensors[1:], [part + tensors[2].sum() for part in kept]

    make = normal((12, 12), (12, 12))
    agrees(function, make, make)
