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
