import logging

import pytest
import torch
import torch.nn.functional as F

import lampwork
from compiler.agreeing import agrees, normal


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
    assert agrees(layer(padding), normal(image, (filters, image[1], 3, 3), (filters,))).kernels == 1


@pytest.mark.parametrize("any_target", ["x86-64-v3"], indirect=True)
def test_one_small_image_where_vectors_are_narrow_enough(any_target):
    assert agrees(layer(), normal((1, 16, 7, 7), (17, 16, 3, 3), (17,))).kernels == 1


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
