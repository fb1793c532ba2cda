import pytest
import torch
import torch.nn.functional as F

from agreeing import agrees, normal, only_version
from lampwork.backends.cpu import backend
from lampwork.codegen.cpu import last_columns
from lampwork.codegen.cpu.builder import Builder
from lampwork.ir.dtypes import DType

LAYOUTS = {
    "plain": (lambda a, b: a @ b, lambda m, k, n: [(m, k), (k, n)]),
    "linear": (F.linear, lambda m, k, n: [(m, k), (n, k)]),
    "left transposed": (lambda a, b: a.t() @ b, lambda m, k, n: [(k, m), (k, n)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 70, 37),
        (3, 37, 4200),
        (5, 70, 46),
        (8, 70, 45),
        (7, 1, 5),
        (33, 100, 70),
        (70, 3300, 101),
        (20, 300, 700),
        (301, 520, 290),
    ],
    ids=str,
)
def test_matmul(layout, sizes):
    function, shapes = LAYOUTS[layout]
    agrees(function, normal(*shapes(*sizes)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [2, 53])
def test_matmul_on_each_target(any_target, layout, rows):
    function, shapes = LAYOUTS[layout]
    agrees(function, normal(*shapes(rows, 300, 131)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["plain", "linear"])
@pytest.mark.parametrize("rows", [1, 21])
def test_matmul_in_other_types(dtype, layout, rows):
    function, shapes = LAYOUTS[layout]
    agrees(function, normal(*shapes(rows, 75, 50), dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("tokens", "depth"), [(65, 77), (33, 3301), (49, 200), (129, 160)])
def test_last_columns_are_dot_products(any_target, dtype, tokens, depth):
    agrees(lambda w, x: w @ x, normal((19, depth), (depth, tokens), dtype=dtype))
    b, own_type = Builder(backend.host_target(None), "unused", []), DType[str(dtype).removeprefix("torch.")]
    last_panel = b.constant(tokens % b.target.panel_width(own_type))
    assert last_columns.dotted(own_type, last_panel, b.constant(depth)).known == 1


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [((23, 38), 3, 2, 1), ((9, 70), 5, 1, 2), ((14, 14), 1, 2, 0), ((20, 36), 4, 4, 0), ((5, 9, 11), 3, 2, 1)],
)
def test_images_are_packed_row_by_row(any_target, size, window, stride, padding):
    convolve = F.conv2d if len(size) == 2 else F.conv3d
    shapes = (2, 3, *size), (7, 3, *[window] * len(size))
    agrees(lambda x, w: convolve(x, w, None, stride, padding), normal(*shapes))


def test_products_of_other_sizes_share_code(empty_cache, monkeypatch):
    def block(x, first, second):
        return F.conv2d(F.conv2d(x, first).relu(), second).relu()

    agrees(block, normal((1, 40, 14, 14), (70, 40, 1, 1), (33, 70, 1, 1)))
    monkeypatch.setattr("lampwork.backends.cpu.blocks.Scheduled.emit", None)
    for side, channels in [(7, 200), (30, 9), (11, 2100)]:
        agrees(block, normal((1, channels, side, side), (50, channels, 1, 1), (21, 50, 1, 1)))


def test_batched_matmul_broadcasts():
    agrees(lambda a, b: a @ b.transpose(-1, -2), normal((3, 1, 17, 20), (5, 31, 20)))


def test_an_infinity_stays_in_its_row():
    def make():
        x, weight = torch.rand(2, 37), torch.rand(19, 37)
        weight[4, 0] = torch.inf
        return x, weight

    agrees(F.linear, make)


@pytest.mark.parametrize("threads", ["1", "3", "7"])
def test_any_number_of_threads_covers_every_result(monkeypatch, threads):
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", threads)
    agrees(lambda x, w, v: F.linear(x, w).relu() @ v, normal((2, 45, 90), (400, 90), (400, 500)))


def test_one_version_serves_every_size():
    sizes = [(40, 50, 60), (2, 3, 4), (97, 2000, 33), (16, 17, 300)]
    makers = [normal((m, k), (n, k), (n,)) for m, k, n in sizes]
    assert only_version(agrees(lambda x, w, b: F.linear(x, w, b).softmax(-1).sum(0), *makers, dynamic=True)).dynamic


CONVOLUTIONS = {
    "pointwise": ((2, 20, 13, 11), (33, 20, 1, 1), {}),
    "padded": ((1, 5, 14, 14), (7, 5, 3, 3), {"padding": 1}),
    "unpadded": ((2, 5, 19, 12), (7, 5, 3, 2), {}),
    "strided": ((1, 3, 37, 40), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
    "dilated": ((1, 4, 17, 17), (6, 4, 3, 3), {"dilation": (2, 3), "padding": (2, 1)}),
    "grouped": ((2, 12, 15, 9), (9, 4, 3, 3), {"groups": 3, "padding": 1}),
    "deep": ((3, 400, 5, 5), (14, 400, 3, 3), {"padding": 1}),
    "patches": ((1, 3, 32, 48), (10, 3, 8, 8), {"stride": 8}),
    "depthwise": ((2, 6, 13, 21), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    "depthwise strided": ((1, 9, 14, 15), (18, 1, 5, 5), {"groups": 9, "padding": 2, "stride": 2}),
    "depthwise dilated": ((1, 9, 14, 15), (9, 1, 3, 3), {"groups": 9, "dilation": 3, "stride": (1, 2)}),
    "few planes": ((1, 3, 20, 23), (3, 1, 5, 5), {"groups": 3, "padding": 2}),
    "one filter": ((1, 6, 20, 23), (1, 6, 3, 3), {"padding": 1, "stride": 2}),
    "1-D": ((2, 6, 201), (10, 6, 5), {"stride": 3, "padding": 2}),
    "depthwise in bands": ((2, 3, 150, 61), (3, 1, 3, 3), {"groups": 3, "padding": (2, 1)}),
    "depthwise narrow": ((1, 5, 7, 7), (5, 1, 7, 7), {"groups": 5, "padding": 3}),
    "depthwise strided and dilated": (
        (1, 4, 40, 37),
        (4, 1, 4, 3),
        {"groups": 4, "dilation": (4, 3), "stride": (6, 3)},
    ),
    "depthwise skipping rows": ((1, 4, 23, 70), (8, 1, 2, 2), {"groups": 4, "stride": (3, 4), "padding": 1}),
    "3-D depthwise": ((2, 3, 5, 9, 19), (3, 1, 3, 3, 3), {"groups": 3, "padding": 1, "stride": (2, 1, 2)}),
    "1-D depthwise": ((2, 8, 75), (8, 1, 4), {"groups": 8, "padding": 3}),
}


def convolution(name):
    image, weight, options = CONVOLUTIONS[name]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(image) - 3]
    return lambda x, w, b: convolve(x, w, b, **options), normal(image, weight, weight[:1])


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    agrees(*convolution(name))


@pytest.mark.parametrize("name", ["padded", "strided", "depthwise strided", "depthwise strided and dilated"])
def test_convolution_on_each_target(any_target, name):
    agrees(*convolution(name))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_depthwise_in_other_types(dtype):
    function, make = convolution("depthwise strided")
    agrees(function, lambda: tuple(x.to(dtype) for x in make()))


@pytest.mark.parametrize("stride", [1, 2])
def test_one_depthwise_version_serves_every_size(stride):
    makers = [normal((2, 6, height, width), (6, 1, 3, 3)) for height, width in [(20, 21), (4, 5), (70, 8), (9, 100)]]
    ranges = {"x": {2: (3, 99), 3: (3, 200)}}
    agrees(lambda x, w: F.conv2d(F.pad(x, (0, 1, 0, 1)), w, None, stride, groups=6).relu(), *makers, dynamic=ranges)


def test_depthwise_keeps_an_infinity_in_its_windows_and_adds_in_place_once():
    def make():
        x, weight, total = torch.rand(1, 4, 11, 13), torch.rand(4, 1, 3, 3), torch.rand(1, 4, 11, 13)
        x[0, 1, 0, 0] = x[0, 2, 5, -1] = x[0, 2, -1, 6] = torch.inf
        return x, weight, total

    agrees(lambda x, w, total: total.add_(F.conv2d(x, w, padding=1, groups=4)), make)


@pytest.mark.parametrize("name", ["pointwise", "padded", "depthwise"])
def test_channels_last_convolution(name):
    function, make = convolution(name)
    agrees(function, lambda: tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in make()))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, 1),
    ],
)
def test_pooling(pool):
    agrees(pool, normal((2, 5, 19, 41)))


def test_a_deep_product_of_symbolic_width():
    makers = [normal((rows, 7000), (20, 7000)) for rows in (70, 5, 16, 17)]
    agrees(lambda x, w: F.linear(x, w), *makers, dynamic={"x": {0: (2, 99)}})
