"""Python loops that become one call with one body, and those that only look as if they could."""

import collections

import pytest
import torch
from torch import nn

import lampwork
from agreeing import assert_close

torch.manual_seed(0)
CELL, GRU, LSTM = nn.Linear(8, 8), nn.GRUCell(8, 8), nn.LSTMCell(8, 8)
TABLE = torch.randn(5, 8)
State = collections.namedtuple("State", "h c")
ROLLED, REFUSED = [], []


def among(cases):
    return lambda function: cases.append(function) or function


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@among(ROLLED)
def writes_rows(x):
    out, h = torch.zeros_like(x), torch.zeros_like(x[0])
    for t in range(len(x)):
        h = torch.tanh(x[t] + CELL(h))
        out[t] = h
    return out, h, t


@among(ROLLED)
def reads_the_row_before(x):
    out = x.transpose(0, 1).clone()
    for t in range(1, len(x)):
        out[:, t, :4] += 0.5 * out[:, t - 1, 4:].sin()
    return out


@among(ROLLED)
def backwards(x):
    returns, running = torch.empty_like(x), 0
    for t in reversed(range(x.shape[0])):
        running = x[t] + 0.9 * running
        returns[t] = running
    return returns


@among(ROLLED)
def from_both_ends(x):
    total = x[0] * 0
    for t in range(len(x)):
        total += x[len(x) - 1 - t] * x[-t - 1].cos() + x[t] * t / 64
    return total


@among(ROLLED)
def collects(x):
    outs, means, h = [], [x[0]], x[0]
    for row in x:
        h = GRU(row, h)
        outs.append(h)
        means.append(h.mean(0, keepdim=True))
    return torch.stack(outs, dim=1), torch.cat(means)


@among(ROLLED)
def layers_in_a_list(x):
    states = [State(x[0] * 0, x[0] * 0) for _ in range(2)]
    for t, row in enumerate(x):
        for layer in range(2):
            states[layer] = State(*LSTM(row, states[layer]))
            row = states[layer].h
        if t == 0:
            first = row
    return states, first


@among(ROLLED)
def zipped_and_swapped(x):
    a, b = x[0] * 1, x[1] * 1
    for first, second in zip(x, x.flip(0)):
        a, b = b, (a + first * second).tanh()
    return a, b


@among(ROLLED)
def unbound_with_a_lookup(x):
    h = x[0] * 1
    for row in x.transpose(0, 1).unbind(1):
        h = 0.5 * h + TABLE[(row[:, 0] > 0).long()]
    return h


@among(ROLLED)
def writes_its_input(x):
    for t in range(1, len(x)):
        x[t] += x[t - 1] * 0.5


@among(ROLLED)
def nested(x):
    h = x[0] * 1
    for t in range(len(x)):
        for _ in range(50):
            h = (h + x[t]).sin()
    return h


@among(REFUSED)
def two_names_for_one_tensor(x):
    h = start = x[0] * 2
    kept = {"h": h}
    for t in range(len(x)):
        if t == 1:
            kept["h"] = h
        h = (h + start + kept["h"] + x[t]).tanh()
    return h


@among(REFUSED)
def counts_in_python(x):
    h, scale, position = x[0], 1.0, 0
    for _ in range(len(x)):
        h, scale, position = h + scale * x[position], scale * 0.9, position + 1
    return h


@among(REFUSED)
def every_other_lap(x):
    h = x[0]
    for t in range(len(x)):
        h = (h + x[t]).sin() if t % 2 else (h - x[t]).cos()
    return h


@among(REFUSED)
def changes_half_way(x):
    h = x[0]
    for t in range(len(x)):
        h = (h + x[t]).sin() if t < 4 else (h - x[t]).cos()
    return h


@among(REFUSED)
def reads_its_list(x):
    outs = [x[0]]
    for t in range(len(x)):
        outs.append((outs[-1] + outs[len(outs) // 2] + x[t]).tanh())
    return torch.stack(outs[1:]), len(outs)


@among(REFUSED)
def keeps_views_of_what_it_writes(x):
    buffer, outs = x[0] * 1, []
    for t in range(len(x)):
        buffer += x[t]
        outs.append(buffer[0])
    return torch.stack(outs)


@among(REFUSED)
def reads_through_an_earlier_view(x):
    buffer, total = x[0] * 1, x[0, 0] * 0
    row = buffer[0]
    for t in range(len(x)):
        total = total * 0.5 + row
        buffer += x[t]
        total = total + row
    return total


@among(REFUSED)
def grows(x):
    total = x[0] * 0
    for t in range(len(x)):
        total = total + x[: t + 1].mean(0)
    return total


@among(REFUSED)
def advances_an_iterator(x):
    h, signs = x[0], iter([1, 1, 1, -1] * 20)
    for t in range(len(x)):
        h = h + next(signs) * x[t]
    return h


def check(compiled, function, lengths):
    for length in lengths:
        ours = torch.randn(length, 3, 8)
        theirs = ours.clone()
        assert_close((compiled(ours), ours), (function(theirs), theirs))
    return lampwork.versions(compiled)


@pytest.mark.parametrize("function", ROLLED)
def test_one_program_serves_every_length(function):
    [version] = check(lampwork.compile(function, dynamic=True, fullgraph=True), function, (7, 12, 30, 6))
    assert version.calls == 3 and not version.torch_ops and version.kernels < 100


@pytest.mark.parametrize("function", [writes_rows, collects])
def test_long_loops_and_short_ones(function):
    versions = check(lampwork.compile(function), function, (300, 300, 4, 5, 9, 3, 2, 2, 3, 1000))
    assert not any(version.cut for version in versions) and versions[0].calls == 1 and versions[0].kernels < 60


@pytest.mark.parametrize("function", REFUSED)
def test_laps_that_differ(function):
    check(lampwork.compile(function, dynamic=True), function, (6, 6, 9, 9))


def test_an_error_in_a_later_lap():
    def function(at):
        total = TABLE[0]
        for t in range(len(at)):
            total = total + TABLE.index_select(0, at[t : t + 1])[0]
        return total

    good = torch.randint(5, (60,))
    bad = good.index_fill(0, torch.tensor(40), 5)
    for inputs in ([bad], [good, good, bad]):
        compiled = lampwork.compile(function)
        for at in inputs[:-1]:
            assert_close(compiled(at), function(at))
        with pytest.raises(IndexError):
            compiled(inputs[-1])
    assert lampwork.versions(compiled)[0].calls == 1


def test_a_loop_without_gradients_beside_what_has_them():
    def function(x):
        with torch.no_grad():
            targets = backwards(x)
        return (CELL(x) - targets).square().mean()

    compiled = lampwork.compile(function)
    with torch.enable_grad():
        for length in (50, 50, 8, 9, 10):
            x = torch.randn(length, 3, 8)
            assert_close(*[torch.autograd.grad(call(x), CELL.weight) for call in (compiled, function)])
    assert lampwork.versions(compiled)[-1].calls and not any(version.cut for version in lampwork.versions(compiled))


@pytest.mark.parametrize("function", [from_both_ends, backwards, collects])
def test_a_saved_loop_takes_any_length(function, tmp_path):
    compiled = lampwork.precompile(function, (torch.randn(9, 3, 8),), dynamic={"x": {0: (6, 500)}})
    lampwork.save(compiled, tmp_path / "loop.lamp")
    loaded = lampwork.load(tmp_path / "loop.lamp")
    for length in (6, 200):
        x = torch.randn(length, 3, 8)
        assert_close(loaded(x), function(x))
