"""Writes to parts of tensors, where PyTorch runs them or something between them."""

import pytest
import torch

import lampwork
from agreeing import agrees, kernel_calls, normal
from fuzz import writes

ROWS = 64, 1024


def called_with_changing_numbers(function, dtype=torch.float32):
    """Gives the symbolic version that served the last call."""
    fast = lampwork.compile(function)
    for n in range(20, 26):
        ours = torch.randn(n, n + 3, 4, dtype=dtype)
        theirs = ours.clone()
        torch.testing.assert_close((fast(ours, n // 3, n // 2), ours), (function(theirs, n // 3, n // 2), theirs))
    version = lampwork.versions(fast)[-1]
    assert version.dynamic and version.calls == 3
    return version


def through_another_type(x, i, j):
    x.copy_(x.view(torch.int32)[:1].float().sin() + x)


def from_the_end(x, i, j):
    x.copy_(x[len(x) - j :][:1] + x * 3)


def tile(x, i, j):
    x[i : i + 4, j : j + 4] += x[:4, :4].sin()


def span(x, i, j):
    x[i:j] = x[j - i :][: j - i].cos()


def next_row(x, i, j):
    x[i] = x[i - 1].sin()


def test_a_read_through_a_view_of_pytorchs_comes_before_the_write():
    assert called_with_changing_numbers(through_another_type).kernels


@pytest.mark.parametrize("function", [from_the_end, tile, span, next_row])
def test_changing_places_need_nothing_of_pytorch(function):
    version = called_with_changing_numbers(function)
    assert version.kernels and not version.torch_ops


@pytest.mark.parametrize("function", [tile, span, next_row])
def test_pytorch_writes_only_the_part_of_an_input(function):
    left = called_with_changing_numbers(function, torch.complex64).torch_ops
    assert "aten.copy_.default" in left and not [name for name in left if "scatter" in name or ".copy." in name]


def recurrence(x):
    out = x * 2
    for t in range(1, 9):
        out[t, 2:] = torch.digamma(out[t - 1, 2:].abs() + 2) + 1
    return out


def test_a_loop_with_an_operator_of_pytorchs_allocates_its_buffer_once():
    fast, x = lampwork.compile(recurrence), torch.randn(ROWS)
    fast(x * 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = fast(x)
    torch.testing.assert_close(result, recurrence(x))
    large = [event for event in profile.events() if event.self_cpu_memory_usage >= x.nbytes]
    assert kernel_calls(fast) == 1 and 1 <= len(large) <= 2


def test_values_from_before_a_write_are_kept_for_whoever_needs_them():
    def function(x):
        out, seen = x * 2, []
        for t in range(1, 9):
            out = out.select_scatter(torch.digamma(out[t - 1].abs() + 2) + 1, 0, t)
            seen += [out[t + 1]] * (t % 4 == 0)
        return out, *seen

    agrees(function, normal(ROWS), torch_ops=None)


def test_a_small_tensor_stays_in_the_blocks():
    agrees(recurrence, normal((9, 8)), torch_ops=["digamma"])


@pytest.mark.parametrize("seed", [*range(8), 238, 553])
def test_random_writes_agree_with_eager(seed):
    assert writes.check(seed)


def filled_in_laps(x, weight, *, stops=False, dtype=None):
    out, h = torch.zeros_like(x, dtype=dtype), x[0]
    for t in range(len(x)):
        h = torch.nn.functional.dropout(h @ weight + x[t], 0.1).tanh()
        out[t] = h + 0.5 * out[t - 1] if dtype else h
        if stops and h.abs().max() > 2:
            break
    return out.abs()


@pytest.mark.parametrize("kind", ["gradients", "a branch", "complex"])
def test_a_loop_that_is_cut_does_not_copy_its_buffer_in_each_lap(kind):
    options = {"stops": kind == "a branch", "dtype": torch.complex64 if kind == "complex" else None}
    weight = (torch.randn(8, 8) / 4).requires_grad_(kind == "gradients")
    fast = lampwork.compile(filled_in_laps)

    def step(function, x):
        torch.manual_seed(len(x))
        with torch.profiler.profile(profile_memory=True) as profile:
            result = function(x, weight, **options)
        large = [event for event in profile.events() if event.self_cpu_memory_usage >= x.nbytes]
        return (result, weight.requires_grad and torch.autograd.grad(result.sum(), weight)), len(large)

    for length in (5, 6, 7, 8, 9, 40):
        x, before = torch.randn(length, 64, 8), kernel_calls(fast)
        (got, allocations), (expected, _) = step(fast, x), step(filled_in_laps, x)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert kernel_calls(fast) > before + 25 and allocations < 10
    assert any("large tensor" in version.cut.reason for version in lampwork.versions(fast) if version.cut)


def test_an_error_from_a_write_that_is_a_cut_reaches_its_handler():
    def function(x, out):
        for t in range(len(x)):
            try:
                out[t + 2] = x[t].sin()
            except IndexError:
                x = x * 2
        return x + out.real

    fast = lampwork.compile(function)
    for length in range(5, 12):
        x = torch.randn(length, 4)
        torch.testing.assert_close(*[f(x, torch.zeros_like(x, dtype=torch.complex64)) for f in (fast, function)])
    assert kernel_calls(fast)
