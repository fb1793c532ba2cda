"""One version, many sizes and numbers: each call must give what eager gives, errors included."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lampwork

SIZES = [(5, 7), (3, 12), (2, 2), (9, 33), (4, 4), (16, 3), (5, 7), (1, 6), (6, 1), (0, 3)]
torch.manual_seed(0)
WEIGHT, FILTER, TABLE = torch.randn(6, 4), torch.randn(3, 4, 3), nn.Parameter(torch.randn(64, 4))


def outcome(function, args):
    torch.manual_seed(0)
    args = copy.deepcopy(args)
    try:
        return function(*args), args
    except Exception as error:
        return type(error).__name__


def follow(function, calls, assert_same, **arguments):
    """Makes each call twice, so that the second runs a program. Gives the versions made by the first six."""
    fast = lampwork.compile(function, **{"dynamic": True, "recompile_limit": 32} | arguments)
    for count, args in enumerate(calls, 1):
        expected = outcome(function, args)
        for _ in range(2):
            assert_same(outcome(fast, args), expected)
        if count <= 6:
            versions = lampwork.versions(fast)
    assert all(version.capture == "native" for version in lampwork.versions(fast))
    assert sum(version.calls for version in versions) >= 3
    return versions


def causal(x):
    rows = x[:, None].expand(-1, 2, -1, -1)
    return F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)


def shift_in_place(x):
    x[:, 1:] += x[:, :-1].clone()
    x[-1, -1] = x.shape[1]


def shifted_diagonals(x):
    count, square = x.shape[1], torch.cat([x[0], x[1]]) @ torch.cat([x[1], x[0]]).T
    return square.diag(count), torch.diag(square, diagonal=-count), torch.diagonal(square[None], count, 2, 1) + 1


ONE_VERSION = {
    "linear": lambda x: F.layer_norm(F.gelu(F.linear(x, WEIGHT)), (6,)),
    "reductions": lambda x: (x.mean(1), x.var((0, 1)), x.amax(0, keepdim=True), x.softmax(1), x.argmax(1)),
    "reshapes": lambda x: (x.flatten(0, 1) + 1, x.transpose(0, 1).reshape(-1, 2), x.view(x.size(0), -1).sum(1)),
    "sizes as values": lambda x: (x * x.shape[1] + len(x), x / math.sqrt(x.shape[1]), x.numel(), x.shape[1] / 2),
    "sizes as results": lambda x: (x + 1, x.shape, x.stride(), [x.size(1) // 2, x.size(1) % 3, -x.size(0)]),
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None] + torch.tensor([x.shape[0]]),
    "a slice of a weight": lambda x: x + TABLE[None, : x.shape[1]].expand(len(x), -1, -1),
    "masks": lambda x: (x @ x.mT).masked_fill(torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1), -1),
    "attention": causal,
    "attention without heads": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    "joins": lambda x: (torch.cat([x, x[:, -1:], 2 * x], 1), torch.stack([x, x], 2), x.repeat(1, 2, 1)),
    "padding": lambda x: F.pad(x, (0, 0, 2, x.shape[0])),
    "convolution": lambda x: F.conv1d(x.mT, FILTER, padding=1),
    "moves": lambda x: (x.flip(1), x.roll(3, 1), x.cumsum(1), x[torch.arange(len(x)), x[..., 0].argmax(1)]),
    "resizing": lambda x: (F.interpolate(x.mT, scale_factor=1.5), F.interpolate(x.mT, size=len(x) + 2, mode="linear")),
    "doubling": lambda x: F.interpolate(x[:, None], scale_factor=2, mode="bilinear", align_corners=False),
    "grids": lambda x: (torch.linspace(-1, 1, x.shape[1]), torch.arange(0.0, len(x)), x.new_tensor([x.shape[:2]] * 2)),
    "old constructors": lambda x: x.new(len(x), 3).zero_() + torch.Tensor(x.shape[:2]).fill_(2)[:, :1],
    "layouts in place": lambda x: (x + 1).unsqueeze_(0).transpose_(1, 2).mul_(2).view(torch.int32),
    "global pooling": lambda x: (F.avg_pool2d(x, x.shape[1:]), F.max_pool1d(x.mT.contiguous(), x.shape[1])),
    "instance norm": lambda x: F.instance_norm(x.mT, weight=WEIGHT[0], bias=WEIGHT[1], eps=0.1),
    "random": lambda x: F.dropout(x, 0.5) + torch.rand_like(x),
    "diagonals": shifted_diagonals,
    "sizes through NumPy": lambda x: (
        x.view(-1, int(np.prod(x.shape[1:]))) + int(np.ceil(len(x) / 2)) - int(np.floor(len(x) / -3))
    ),
}
# These compare sizes, or use them where they can't be followed, so they take more versions.
SEVERAL_VERSIONS = {
    "branch": lambda x: x.sin() if x.shape[1] > 2 * x.shape[0] else x.cos(),
    "parity": lambda x: x[:, : x.shape[1] // 2] * (3 if x.shape[1] % 2 else 5),
    "clamped slices": lambda x: (x[:, :5] + 1, x[:, -4:] + 1, x[:, 3:10:2] + 1, x[:, min(x.shape[1], 6) :] + 1),
    "loop": lambda x: sum(row.sum() * at for at, row in enumerate(x)) + x.sum(),
    "chunks": lambda x: [part + 1 for part in (*x.chunk(3, 1), *x.split(4, 1))],
    "squeeze": lambda x: x[:, ::3].squeeze() + 1,
    "broadcast that may fail": lambda x: x + x.transpose(0, 1) if len(x) > 3 else x + 1,
    "view that may fail": lambda x: x.view(-1, 3) + 1,
    "index that may fail": lambda x: x[:, 3] + x[-3, 0],
    "top that may fail": lambda x: x.topk(4, 1).values,
    "text and keys": lambda x: (x + {2: 1.0, 7: 2.0}.get(x.shape[1], 3.0), f"{x.shape[0]} rows", [0] * len(x)),
    "equal shapes": lambda x: x + (x.shape[:2] == (4, 4)) + (x.shape[0] in (2, 9)),
    "pooling": lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (3, 1))),
    "plain integers in C++": lambda x: (torch.kron(x, x[:2]), torch.diff(x, dim=1), F.local_response_norm(x, 2)),
    "no rule": lambda x: (x.median(1).values, x.diagonal() + 1, x.unfold(1, 2, 1) + 1),
    "a write before that": lambda x: x.quantile(0.5, dim=1, interpolation="midpoint"),
    "fractions": lambda x: x[:, : int(x.shape[1] * 0.7)] + round(x.shape[0] / 2) + math.ceil(x.shape[1] / 4),
    "writes": shift_in_place,
    "NumPy's own types": lambda x: (
        x + 1,
        repr(np.ceil(len(x) / 2)),
        repr(np.prod(x.shape)),
        int(np.prod(x.shape[3:])),
    ),
    "diagonals that may be empty": lambda x: (x.diagonal(len(x) - 4), x[..., 0].diag(-len(x)), x[0, 0].diag(len(x))),
}


def batches():
    return [(torch.randn(*sizes, 4),) for sizes in SIZES]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ONE_VERSION)
def test_one_version_serves_every_size(name, mode, assert_same):
    calls = batches()[: None if mode is torch.no_grad else 6]
    with mode():
        [version] = follow(ONE_VERSION[name], calls, assert_same)
    assert version.dynamic and version.kernels and version.calls == 11


@pytest.mark.parametrize("name", SEVERAL_VERSIONS)
def test_what_depends_on_a_size_is_guarded(name, assert_same):
    follow(SEVERAL_VERSIONS[name], batches(), assert_same)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
@pytest.mark.parametrize("trains", [False, True])
def test_a_convolution_with_a_group_for_each_sample(dynamic, convolve, trains, assert_same):
    def modulated(x, style):
        weight = (TABLE[:12].view(4, 4, 3) * style[:, None, :, None]).flatten(0, 1)
        return convolve(x.view(1, -1, 9), weight, groups=len(x)).view(len(x), 4, -1).tanh()

    fast, counts = lampwork.compile(modulated, dynamic=dynamic), []
    for batch in (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 11):
        arguments = torch.randn(batch, 4, 9), torch.randn(batch, 4)
        with torch.set_grad_enabled(trains):
            results = [target(*arguments) for target in (fast, modulated)]
        assert_same(*results)
        if trains:
            torch.testing.assert_close(*[torch.autograd.grad(result.sum(), TABLE) for result in results])
        versions = lampwork.versions(fast)
        counts.append((len(versions), sum(version.calls for version in versions if version.kernels)))
    assert counts[-1][0] == counts[-3][0] and counts[-1][1] > counts[-2][1]
    assert trains or (len(versions) <= 3 and not any(version.cut for version in versions))


def test_groups_that_never_change_keep_their_kernel(assert_same):
    def blur(x):
        return F.conv1d(x.mT, FILTER[0, :1].expand(x.shape[2], 1, 3), padding=1, groups=x.shape[2])

    [version] = follow(blur, batches()[:6], assert_same)
    assert not version.torch_ops


def down_and_up(x):
    halved = F.avg_pool1d(x, 2)
    return x + F.interpolate(halved + F.interpolate(F.avg_pool1d(halved, 2), scale_factor=2), scale_factor=2)


def in_two_spellings(x):
    quarters = x[..., ::2][..., ::2] + F.max_pool1d(x, 4, ceil_mode=True)
    return F.conv1d(quarters.reshape(2, -1, (x.shape[2] + 3) // 4), FILTER, padding=1)


@pytest.mark.parametrize(("function", "lengths"), [(down_and_up, (24, 8, 44, 12)), (in_two_spellings, (24, 9, 43, 14))])
def test_sizes_that_must_be_equal_are_compiled_as_one(function, lengths, assert_same):
    calls = [(torch.randn(2, 4, length),) for length in (*lengths, *lengths[:2], 10, 7, 4, 3)]
    [version] = follow(function, calls, assert_same, dynamic={"x": {2: (1, 64)}})
    assert version.dynamic and not version.torch_ops


def test_sizes_that_were_equal_may_part(assert_same):
    pairs = [(4, 4), (6, 6), (3, 3), (5, 1), (1, 5), (5, 3)]
    calls = [(torch.randn(m, 2), torch.randn(n, 2)) for m, n in pairs]
    follow(lambda x, y: (x @ y.T, torch.cat([x, y])), calls, assert_same)
    follow(lambda x, y: x + y, calls, assert_same)


def test_layouts_that_change_with_the_sizes(assert_same):
    views = [lambda x: x, lambda x: x[:, 1:], lambda x: x.T, lambda x: x[::2], lambda x: x[:1].expand(len(x), -1)]
    calls = [(view(torch.randn(n, n + 2)),) for view, n in itertools.product(views, (4, 7, 9))]
    follow(lambda x: (x * 2, x.reshape(-1).cumsum(0), x.is_contiguous()), calls, assert_same)


FLOATS = [0.5, 0.25, 1e-3, 3.0, -2.0, 0.1, 0.0, -0.0, math.inf, math.nan, 1e39, 1, True]
WITH_A_FLOAT = {
    "arithmetic": lambda x, f: (x * f, x + f, f - x, x / f, torch.add(x, x, alpha=f), x.lerp(x * 2, f)),
    "python arithmetic": lambda x, f: (x * (1 - f * f) / math.cosh(f / 100), 2 * f),
    "comparisons": lambda x, f: (x > f, x.clamp(min=f), x.clamp(-5.0, f), F.leaky_relu(x, f)),
    "fills": lambda x, f: (x.masked_fill(x > 0, f), torch.where(x > 0, x, f), torch.full_like(x, f), x.fill_(f)),
    "new tensors": lambda x, f: (torch.tensor(f) + x, torch.full((2, 3), f), x.new_full((2,), f), torch.tensor([f])),
    "other types": lambda x, f: (x.bfloat16() * f, x.half() / f, x.double() * f, x.long() * f, (x > 0) * f),
    "an update": lambda x, f: x.add_(x.sin(), alpha=-f).mul_(f).addcdiv_(x.cos(), x.abs() + 1, value=f),
}


@pytest.mark.parametrize("name", WITH_A_FLOAT)
def test_a_float_that_changes(name, assert_same):
    calls = [(torch.randn(3, 5) * 3, number) for number in FLOATS]
    assert len(follow(WITH_A_FLOAT[name], calls, assert_same)) == 2


INTEGERS = [2, 3, 5, 4, 7, 6, 0, 1, -1, -9, 9, 300, 1 << 40, 1 << 70, 2.0]
WITH_AN_INTEGER = {
    "arithmetic": lambda x, n: (x * n, x.long() + n, x / (n + 0.5), x.long() % (n * n + 1), n // 3, x * 0.9**n),
    "position": lambda x, n: (
        x[n] + 1,
        x[None, ..., n],
        x[n, -n],
        x[:, n : n + 1] * 2,
        torch.tensor([[n]]),
        torch.arange(n, n + 3),
    ),
    "store": lambda x, n: (x.__setitem__(n, x[0] + n), x.__setitem__((slice(2), n), 1)),
    "narrow types": lambda x, n: (torch.full((2,), n, dtype=torch.uint8), x.to(torch.int8).masked_fill(x > 0, n)),
    "narrow arithmetic": lambda x, n: (x.to(torch.int8) + n, x.to(torch.int8) < n, x.int() * n, x.half() + n),
}


@pytest.mark.parametrize("name", WITH_AN_INTEGER)
def test_an_integer_that_changes(name, assert_same):
    calls = [(torch.randn(9, 9) * 3, number) for number in INTEGERS]
    assert len(follow(WITH_AN_INTEGER[name], calls, assert_same)) == 2


def test_numbers_that_choose_the_operator_are_guarded(assert_same):
    x = torch.randn(3, 4, 5)
    calls = [(x, dim, power) for dim, power in [(0, 2.0), (1, 0.5), (2, 3.0), (-1, 2.0), (1, 0.0), (3, 1.0)]]
    follow(lambda x, dim, power: (x.abs() ** power).sum(dim), calls, assert_same)


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_counter_and_a_rate_kept_in_an_object(dynamic):
    class Decay:
        step, rate = 0, 1.0

        def __call__(self, x):
            self.step += 1
            self.rate *= 0.9
            return x * self.rate + self.step

    eager, ours, x = Decay(), Decay(), torch.randn(4)
    fast = lampwork.compile(ours, dynamic=dynamic)
    for _ in range(30):
        torch.testing.assert_close(fast(x), eager(x))
        assert vars(ours) == vars(eager) and (type(ours.step), type(ours.rate)) == (int, float)
    assert lampwork.versions(fast)[-1].calls >= 20
