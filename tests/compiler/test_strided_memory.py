"""Kernels whose vectors can't follow memory: interleaved results, walks along rows, and transposed convolutions."""

import pytest
import torch
import torch.nn.functional as F

import lampwork
from agreeing import agrees, normal


def with_gradients(function):
    def run(*inputs):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in inputs]
            result = function(*inputs)
            return result.detach(), torch.autograd.grad(result.sin().sum(), inputs)

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
def test_interleaved_results(dtype, any_target):
    def stacked(x):
        return torch.stack([x, x * 2], -1), torch.stack([x, -x, x + 1], -1).flatten(1), torch.stack([x > 0, x < 3], -1)

    def written(x):
        x[:, 1::2] += 1  # the elements between must stay

    def make(width):
        return lambda: ((torch.randn(5, width) * 9).to(dtype),)

    agrees(lambda x: (stacked(x), written(x)), make(134))
    agrees(stacked, make(37), make(3), make(100), dynamic=True)


def test_rows_that_share_the_sets_of_the_cache(any_target):
    def function(x, places):
        return x.cumsum(1), *x.cummax(1), x.scatter_add(1, places, x)

    agrees(function, lambda: (torch.randn(23, 1024), torch.randint(1024, (23, 1024))))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resampling_with_channels_last(mode):
    def make():
        return (torch.randn(2, 20, 9, 11).contiguous(memory_format=torch.channels_last),)

    agrees(with_gradients(lambda x: F.interpolate(x, (17, 25), mode=mode)), make)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 6, 14, 15), (6, 5, 4, 4), {"stride": 2, "padding": 1}),
        ((1, 6, 16, 13), (6, 2, 4, 3), {"stride": (2, 3), "padding": (2, 0), "output_padding": (1, 2), "groups": 3}),
        ((1, 16, 24, 25), (16, 8, 6, 6), {"stride": 2, "output_padding": 1}),  # whose phases are 3x3
        ((1, 4, 30, 20), (4, 1, 4, 2), {"stride": (2, 1), "padding": 1, "groups": 4}),
        ((3, 7, 40), (7, 1, 16), {"stride": 8, "padding": 4}),
        ((1, 2, 17, 18, 19), (2, 3, 4, 4, 4), {"stride": 2, "padding": 1}),
    ],
)
def test_transposed_convolutions_by_phases(image, weight, options):
    def function(x, filters):
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, filters * 0.1, **options)

    agrees(with_gradients(function), normal(image, weight))
    others = [(*image[:-1], width) for width in (image[-1], 2, 41)]
    agrees(function, *[normal(shape, weight) for shape in others], one_version=False, dynamic=True)


def test_a_convolution_keeps_its_line_when_its_filters_are_copied():
    report = lampwork.explain(lambda x, w: F.conv_transpose2d(x, w), torch.randn(1, 4, 9, 9), torch.randn(4, 5, 3, 3))
    assert len(report.kernels) > 1 and all(kernel.lines for kernel in report.kernels)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((3, 1, 12, 30), (5, 1, 4, 30), {}),  # a window as wide as an embedding
        ((2, 4, 6, 7), (6, 2, 5, 5), {"groups": 2}),
        ((2, 3, 23), (4, 3, 9), {"stride": 3, "dilation": 2, "padding": 1}),
        ((2, 3, 20), (4, 3, 17), {"stride": 2, "padding": 1}),
    ],
)
def test_gradients_of_windows_with_few_places(image, weight, options):
    def function(x, filters):
        return getattr(F, f"conv{x.ndim - 2}d")(x, filters * 0.1, **options)

    agrees(with_gradients(function), normal(image, weight))


def test_a_batch_of_tiny_products():
    agrees(with_gradients(lambda turns, points: turns @ turns.mT @ points), normal((200, 3, 3), (200, 3, 1)))


@pytest.mark.posix
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("dynamic", [False, True])
def test_elements_that_lie_close_together(dtype, dynamic, any_target):
    from fuzz.fences import fenced_copy

    def function(x, near, far):
        padded = F.pad(x.flip(1), (9, 40)), F.pad(x, (3, 5), "reflect"), F.pad(x, (20, 2), "replicate")
        return *padded, x.roll(5, 1), x.flatten().flip(0), x.repeat_interleave(3, 1), x[:, near], x[:, far]

    compiled = lampwork.compile(function, dynamic=dynamic)
    for rows, width in [(2, 7), (2, 16), (3, 77)]:
        for at_end in (False, True, False):  # a window that passed either end of `x` would crash
            x = fenced_copy(torch.randint(10_000, (rows * width,)).to(dtype), at_end).view(rows, width)
            near = (torch.arange(100) * width // 100 + torch.randint(-18, 18, (100,))).clamp(0, width - 1)
            arguments = x, near, torch.randint(width, (100,))
            before = sum(version.calls for version in lampwork.versions(compiled))
            torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0)
        assert sum(version.calls for version in lampwork.versions(compiled)) == before + 1
    assert not any(version.torch_ops for version in lampwork.versions(compiled))
