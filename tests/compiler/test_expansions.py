"""A 1x1 convolution inside the depthwise one that follows it."""

import pytest
import torch
import torch.nn.functional as F

from agreeing import agrees, normal, only_version


@pytest.fixture(autouse=True)
def every_image_is_large(monkeypatch, empty_cache):
    monkeypatch.setattr("lampwork.schedule.expansions._is_large", lambda buffer, machine: buffer.home.name == "ARENA")


def inverted_residual(stride, padding, before=lambda y: y):
    def block(x, expand, shift, taps):
        y = before(F.silu(F.conv2d(x, expand, shift)))
        return F.conv2d(y, taps, None, stride, padding, groups=len(taps)).relu()

    return block


def operands(samples, height, width, window=3):
    return normal((samples, 5, height, width), (20, 5, 1, 1), (20,), (20, 1, window, window))


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [((1, 70, 45), 3, 1, 1), ((2, 75, 33), 5, 2, 2), ((1, 40, 7), 3, 3, 0), ((3, 9, 100), 2, (1, 2), (4, 3))],
)
def test_the_two_are_one_kernel(any_target, size, window, stride, padding, monkeypatch):
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", "3")
    assert only_version(agrees(inverted_residual(stride, padding), operands(*size, window))).kernels == 1


@pytest.mark.parametrize("pad", [(0, 1, 0, 1), (-2, 1, -3, 2)])
def test_padding_that_is_written_apart(pad):
    assert only_version(agrees(inverted_residual(2, 0, lambda y: F.pad(y, pad)), operands(1, 60, 38))).kernels == 1


def test_a_nan_reaches_only_its_windows():
    def make():
        x, *others = operands(1, 70, 45)()
        x[0, 1, 23, 44], x[0, 0, 24, 0], x[0, 2, 69, 7] = torch.nan, torch.nan, torch.nan
        return x, *others

    assert only_version(agrees(inverted_residual(1, 1), make)).kernels == 1


@pytest.mark.parametrize(
    "before", [lambda y: y + torch.arange(45), lambda y: y.flip(2), lambda y: F.pad(y, (1, 1), value=2.0)]
)
def test_what_depends_on_the_place_stays_apart(before):
    assert only_version(agrees(inverted_residual(1, 1, before), operands(1, 30, 45))).kernels > 1


def test_an_image_that_is_used_again_is_stored():
    def block(x, expand, shift, taps):
        y = F.conv2d(x, expand, shift)
        return F.conv2d(y, taps, padding=1, groups=20) + y

    assert only_version(agrees(block, operands(1, 30, 45))).kernels == 2
