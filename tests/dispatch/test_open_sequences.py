"""Sequences whose length changes from call to call: the call settles, and does all that eager does with them."""

import itertools
import random

import pytest
import torch
from torch import nn

import lampwork
from agreeing import kernel_calls
from autodiff.harness import gradients, settles


def numbered_pairs(h, layer):
    pieces, gates, outs = h.split(2), h.sigmoid().split(2), []
    for number, (piece, gate) in enumerate(zip(pieces, gates)):
        outs.append(layer(piece * gate) + number)
    return torch.cat(outs) / len(pieces)


def filled_in(h, layer):
    outs, state = [None] * len(h), 0
    for t in range(len(h)):
        outs[t] = state = layer(h[t] + state).tanh()
    return torch.stack(outs)


def grown_at_the_front(h, layer):
    outs, state = [], 0
    for row in reversed(list(h)):
        outs.insert(0, state := layer(row + state).tanh())
    return torch.stack(outs[::-1])


def in_threes(h):
    return h.split(3)


PROGRAMS = {
    "split": lambda h, layer: torch.cat([layer(piece).softmax(0) for piece in h.split(4)]),
    "split by a helper": lambda h, layer: torch.cat([layer(piece) for piece in in_threes(h)]),
    "chunk": lambda h, layer: torch.cat([layer(piece) for piece in h.chunk(len(h))]),
    "unbind": lambda h, layer: layer(torch.stack(h.unbind(0)[::-1])),
    "a listed range": lambda h, layer: layer(h[list(range(len(h)))[::-1]]),
    "a tensor of a range": lambda h, layer: layer(h + torch.tensor(range(len(h)))[:, None]),
    "a repeated list": lambda h, layer: layer(torch.stack([h[0]] * len(h)) + h),
    "slices": lambda h, layer: torch.cat([layer(h[at : at + 4]).softmax(0) for at in range(0, len(h), 4)]),
    "windows": lambda h, layer: torch.stack([layer(h[at : at + 3].mean(0)) for at in range(len(h) - 2)]),
    **{function.__name__: function for function in (numbered_pairs, filled_in, grown_at_the_front)},
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_settles_for_lengths_not_yet_seen(name, trains):
    def scenario(compile_):
        layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        fast = compile_(lambda x: PROGRAMS[name](layers[0](x), layers[1]))

        @torch.set_grad_enabled(trains)
        def step(size):
            result = fast(torch.randn(size, 6))
            if trains:
                result.square().mean().backward()
            return result, trains and gradients(layers)

        return step

    settles(scenario, sizes=[*range(4, 18), 38, 61])


def test_a_length_that_stays_the_same_is_not_cut():
    fast = lampwork.compile(lambda x: sum(part.sin().sum(0) for part in x.chunk(2)))
    for size in range(8, 24, 2):
        x = torch.randn(size, 3)
        torch.testing.assert_close(fast(x), x.sin().sum(0))
    assert kernel_calls(fast) == 5 and not any(version.cut for version in lampwork.versions(fast))


def test_fullgraph_takes_a_version_for_each_length_instead():
    fast = lampwork.compile(lambda x: torch.stack(x.unbind(0)[::-1]) * 2, fullgraph=True)
    for size in [*range(4, 9)] * 2:
        x = torch.randn(size, 3)
        torch.testing.assert_close(fast(x), x.flip(0) * 2)
    assert kernel_calls(fast) == 5


MAKERS = ["h.split(2)", "h.unbind()", "list(h)", "[h[0]] * n", "[*h.split(3)]", "h.chunk(n)[1:]", "tuple(h[1:])"]
USES = [
    "total = total + sum(part.sum() for part in parts)",
    "for part in parts: total = total * 0.5 + part.sin().sum()",
    "for at, part in enumerate(parts): total = total + at * part.sum()",
    "for at in range(len(parts)): total = total * 0.5 + parts[at].sum()",
    "for a, b in zip(parts, parts[1:]): total = total + a.sum() * b.mean()",
    "total = total + parts[-1].sum() + parts[n // 4].sum() + len(parts)",
    "first, *parts = parts",
    "parts = [part.cos() for part in reversed(parts)]",
    "parts = parts + parts[:1]",
    "parts = same(parts)",
    "log.append(parts)",
    "log.append(log[-1] is parts)",
    "parts[0].mul_(2)",
    "if parts: total = total + torch.cat([part.flatten() for part in parts]).sum()",
    "rest = iter(parts); next(rest); total = total + sum(part.sum() for part in rest)",
    "try: total = total + parts[5].sum()\n    except IndexError: total = -total",
    "try: a, b, c, d = parts\n    except ValueError: total = total + 1",
    "try: parts[0] = total\n    except TypeError: total = total + 2",
    "try: print(parts, unknown)\n    except NameError: total = total + 3",
    "with torch.no_grad(): total = total + torch.stack([total * len(parts), (h * 2).sum()]).mean()",
    "total = total + (parts, h.cos())[1].sum()",
    "match parts:\n        case [first, _, *more]: total = total + first.sum() * len(more)",
]


def check_random_program(seed):
    choose = random.Random(seed)
    lines = ["h, n, total = x.sin(), len(x), x.sum()", f"parts = {choose.choice(MAKERS)}", *choose.sample(USES, 4)]
    text = "\n    ".join(["def program(x, log):", *lines, "return total * 2, h, parts"])
    exec(text, scope := {"torch": torch, "same": lambda value: value})
    fast = lampwork.compile(scope["program"])
    for size in itertools.chain(range(9, 20), (11, 30, 9)):
        x, logs = torch.randn(size, 3, dtype=torch.float64), ([0], [0])
        got, expected = fast(x, logs[0]), scope["program"](x, logs[1])
        assert type(got[2]) is type(expected[2]), text
        torch.testing.assert_close((got, logs[0]), (expected, logs[1]), msg=lambda message: f"{text}\n{message}")
    return kernel_calls(fast)


@pytest.mark.filterwarnings("ignore:.*keeps being compiled again")
@pytest.mark.parametrize("seed", range(10))
def test_random_uses_agree_with_eager(seed):
    assert check_random_program(seed)
