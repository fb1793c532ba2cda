import logging

import pytest
import torch
import torch.nn.functional as F

import lampwork
from agreeing import agrees, assert_close, normal, only_version


@pytest.fixture(autouse=True)
def uses_winograd(caplog):
    with caplog.at_level(logging.INFO, "lampwork.kernels"):
        yield
    assert any("winograd(" in record.getMessage() for record in caplog.get_records("call"))


def layer(padding=1):
    return lambda x, w, b: F.conv2d(x, w, b, padding=padding).relu()


@pytest.mark.parametrize(
    ("image", "filters", "padding"),
    [((2, 16, 7, 7), 17, 1), ((3, 24, 9, 37), 16, 0), ((2, 208, 5, 6), 40, (2, 1)), ((1, 104, 40, 150), 19, 1)],
)
def test_shapes(image, filters, padding):
    assert only_version(agrees(layer(padding), normal(image, (filters, image[1], 3, 3), (filters,)))).kernels == 1


@pytest.mark.parametrize("any_target", ["x86-64-v3"], indirect=True)
def test_one_small_image_where_vectors_are_narrow_enough(any_target):
    assert only_version(agrees(layer(), normal((1, 16, 7, 7), (17, 16, 3, 3), (17,)))).kernels == 1


def test_each_target(any_target):
    agrees(layer(), normal((2, 112, 11, 19), (20, 112, 3, 3), (20,)))


def test_channels_last():
    make = normal((2, 16, 9, 9), (24, 16, 3, 3), (24,))
    agrees(layer(), lambda: tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in make()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_on_each_target(any_target, dtype):
    agrees(layer(), normal((1, 16, 9, 9), (16, 16, 3, 3), (16,), dtype=dtype))


def test_one_version_serves_every_size():
    makers = [normal((n, 16, h, w), (16, 16, 3, 3), (16,)) for n, h, w in [(2, 20, 21), (3, 2, 5), (5, 33, 2)]]
    agrees(layer(), *makers, dynamic={"x": {0: (2, 8), 2: (2, 64), 3: (2, 64)}})


def test_infinity_and_nan_reach_the_results_that_they_do_in_a_direct_sum():
    def make():
        x, w, b = normal((1, 16, 12, 21), (16, 16, 3, 3), (16,))()
        x[0, 3, 2, 2], x[0, 5, 9, 20], x[0, 0, 6, 11] = torch.inf, -torch.inf, torch.nan
        return x, w, b

    agrees(lambda x, w, b: F.conv2d(x, w, b, padding=1), make)


def test_the_error_is_like_eagers_and_a_huge_pixel_stays_in_its_windows():
    compiled = lampwork.compile(lambda x, w: F.conv2d(x, w))
    for _ in range(2):
        x, w = torch.randn(1, 64, 20, 20), torch.randn(32, 64, 3, 3)
        x[0, 0, 0, 0] = 1e20
        results = compiled(x, w), F.conv2d(x, w)
    exact = F.conv2d(x.double(), w.double())
    ours, eagers = ((result - exact).flatten(2)[..., 1:].abs().mean() for result in results)
    assert lampwork.versions(compiled)[0].calls == 1 and ours < 2 * eagers


def spatial(w):
    w[:, :, 2], w[:, :, 1, 2] = 0, 0


def half_of_the_channels(w):
    w[:, 8:, 2] = 0


def one_tap(w):
    w[7, 9, 2, 1] = 0


def changes(compiled, x, w, place, value):
    """Where the result is not bit for bit the same once some pixels have changed, and where it has a right to."""
    changed, moved = x.clone(), torch.zeros_like(x)
    changed[place], moved[place] = value, 1
    return compiled(changed, w) != compiled(x, w), F.conv2d(moved, (w != 0).float(), padding=1) > 0


@pytest.mark.parametrize("channels", [16, 208])
def test_a_pixel_under_a_zero_tap_changes_no_bit_whenever_the_mask_is_applied(channels):
    compiled = lampwork.compile(lambda x, w: F.conv2d(x, w, padding=1))
    x, w = normal((2, channels, 10, 13), (20, channels, 3, 3))()
    compiled(x, w)
    for mask in (spatial, half_of_the_channels, one_tap):
        mask(w.normal_())
        assert_close(compiled(x, w), F.conv2d(x, w, padding=1))
        for row, value in (5, 255.0), (6, -1e30):
            differs, may_differ = changes(compiled, x, w, (slice(None), 9, row, 4), value)
            assert differs.any() and not (differs & ~may_differ).any()
    assert lampwork.versions(compiled)[0].calls == 15


def test_masked_and_whole_filters_together_on_each_target(any_target):
    def make():
        x, w, b = normal((2, 112, 11, 19), (20, 112, 3, 3), (20,))()
        spatial(w[7:9, 100:])
        x[0, 3, 2, 2], x[1, 105, 5, 5] = torch.inf, torch.nan
        return x, w, b

    agrees(layer(), make)


@pytest.mark.parametrize("tiny", [0.0, 1e-12])
@pytest.mark.parametrize("taps", [(slice(None), slice(None)), (3, 5)], ids=["all", "one"])
def test_each_results_error_is_in_proportion_to_its_own_terms(tiny, taps):
    compiled = lampwork.compile(lambda x, w: F.conv2d(x, w))
    for _ in range(2):
        x, w = normal((1, 32, 14, 14), (16, 32, 3, 3))()
        x[0, 5, 6, 7], w[(*taps, 1, 1)], w[(*taps, 2, 0)] = 1e12, tiny, tiny
        result = compiled(x, w)
    error, terms = result - F.conv2d(x.double(), w.double()), F.conv2d(x.abs(), w.abs())
    assert lampwork.versions(compiled)[0].calls == 1 and (error.abs() / terms).max() < 1e-4


@torch.enable_grad()
def test_the_gradient_of_a_masked_convolution_is_zero_outside_its_field():
    compiled = lampwork.compile(lambda x, w: F.conv2d(x, w, padding=1))
    for _ in range(3):
        x, w = normal((2, 16, 12, 12), (16, 16, 3, 3))()
        spatial(w)
        [slope] = torch.autograd.grad(compiled(x.requires_grad_(), w)[:, :, :5].square().sum(), x)
    assert lampwork.versions(compiled)[0].calls >= 2 and slope[:, :, :5].all() and not slope[:, :, 5:].any()


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_mask_holds_in_a_lower_precision(precision):
    conv, x = torch.nn.Conv2d(32, 16, 3, padding=1).requires_grad_(False), torch.randn(2, 32, 12, 12)
    spatial(conv.weight)
    compiled = lampwork.compile(conv, precision=precision, freeze=True)
    _, before = compiled(x), compiled(x)
    x[:, :, 5:] = 255
    assert torch.equal(compiled(x)[:, :, :5], before[:, :, :5]) and lampwork.versions(compiled)[0].calls == 2


def test_filters_that_are_computed():
    def normalised(x, direction, length):
        return F.conv2d(x, direction * (length / direction.norm(2, (1, 2, 3), keepdim=True)), padding=1)

    assert only_version(agrees(normalised, normal((2, 16, 12, 13), (20, 16, 3, 3), (20, 1, 1, 1)))).kernels == 2
