"""Times single operators beside eager, at sizes and in forms that real models have, to find where compiling loses.

usage: python benchmarks/operators.py [REGEX]

Each line gives eager's time over Lampwork's, for a call and for a call with its backward pass. They take turns.
"""

import argparse
import re
import statistics
import time

import torch
import torch.nn.functional as F

import lampwork

IMAGE, MATRIX = (4, 64, 56, 56), (1024, 1024)
TURNS = 15


def normal(*shapes, dtype=torch.float32):
    return lambda: [torch.randn(shape).to(dtype) for shape in shapes]


def channels_last():
    return [torch.randn(IMAGE).contiguous(memory_format=torch.channels_last)]


def indexed(shape, bound, *index_shape):
    return lambda: [torch.randn(shape), torch.randint(bound, index_shape)]


def bags():
    sizes = torch.randint(41, (2048,))
    return [torch.randn(10_000, 32), torch.randint(10_000, (int(sizes.sum()),)), sizes.cumsum(0) - sizes]


def convolving(function, image, weight, **options):
    return lambda x, filters: function(x, filters, **options), normal(image, weight)


def doubled(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


CASES = {
    "bilinear": (doubled, normal(IMAGE)),
    "bilinear, channels last": (doubled, channels_last),
    "linear": (lambda x: F.interpolate(x, scale_factor=4, mode="linear"), normal((8, 256, 512))),
    "grid_sample": (lambda x, at: F.grid_sample(x, at.tanh(), align_corners=False), normal(IMAGE, (4, 56, 56, 2))),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), normal(IMAGE)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 1, 1), normal(IMAGE)),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 6), normal(IMAGE)),
    "reflection padding": (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), normal(IMAGE)),
    "roll": (lambda x: x.roll((3, 3), (2, 3)), normal(IMAGE)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), normal(IMAGE)),
    "group_norm": (lambda x: F.group_norm(x, 8), normal(IMAGE)),
    "group_norm, channels last": (lambda x: F.group_norm(x, 8), channels_last),
    "stack": (lambda x: torch.stack([x, x * 2], -1), normal(MATRIX)),
    "cumsum": (lambda x: x.cumsum(-1), normal(MATRIX)),
    "sort": (lambda x: x.sort().values, normal(MATRIX)),
    "topk": (lambda x: x.topk(50).values, normal((4, 150_000))),
    "remainder": (lambda x: x % 0.3, normal(MATRIX)),
    "lgamma": (torch.lgamma, normal(MATRIX)),
    "erfc": (torch.erfc, normal(MATRIX)),
    "atan, float64": (torch.atan, normal(MATRIX, dtype=torch.float64)),
    "pow, float64": (lambda x: x.abs() ** 1.3, normal(MATRIX, dtype=torch.float64)),
    "softmax of 4": (lambda x: x.softmax(1), normal((300_000, 4))),
    "index_add": (lambda x, at: x.new_zeros(10_000, 64).index_add(0, at, x), indexed((100_000, 64), 10_000, 100_000)),
    "scatter_add": (lambda x, at: x.scatter_add(1, at, x), indexed(MATRIX, 1024, *MATRIX)),
    "embedding_bag": (lambda table, at, offsets: F.embedding_bag(at, table, offsets, mode="sum"), bags),
    "matmul, 3x3": (torch.bmm, normal((100_000, 3, 3), (100_000, 3, 1))),
    "matmul, bfloat16": (F.linear, normal((256, 1024), MATRIX, dtype=torch.bfloat16)),
    "convolution, 3x3": convolving(F.conv2d, (32, 64, 32, 32), (64, 64, 3, 3), padding=1),
    "convolution, strided": convolving(F.conv2d, (8, 64, 56, 56), (128, 64, 3, 3), stride=2, padding=1),
    "convolution, depthwise": convolving(F.conv2d, (8, 96, 56, 56), (96, 1, 3, 3), stride=2, padding=1, groups=96),
    "convolution over text": convolving(F.conv2d, (32, 1, 60, 300), (100, 1, 4, 300)),
    "convolution, transposed": convolving(F.conv_transpose2d, IMAGE, (64, 32, 4, 4), stride=2, padding=1),
}


def speed_up(function, arguments, *, trains):
    leaves = [x.requires_grad_() for x in arguments if trains and x.is_floating_point()]
    compiled, tangent = lampwork.compile(function), torch.randn_like(function(*arguments))

    def seconds(target):
        started = time.perf_counter()
        result = target(*arguments)
        if trains:
            torch.autograd.grad(result, leaves, tangent)
        return time.perf_counter() - started

    turns = [(seconds(function), seconds(compiled)) for _ in range(3 + TURNS)][3:]
    assert any(version.calls for version in lampwork.versions(compiled))
    eager, ours = map(statistics.median, zip(*turns))
    return eager / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX", help="only the cases that it matches")
    pattern, rows = parser.parse_args().pattern, []
    for name, (function, make) in CASES.items():
        if re.search(pattern, name):
            rows.append([speed_up(function, make(), trains=trains) for trains in (False, True)])
            print(f"{name:28}{rows[-1][0]:6.2f}x{rows[-1][1]:7.2f}x", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*rows)]
    print(f"{'geometric mean':28}{means[0]:6.2f}x{means[1]:7.2f}x" if rows else "No case matches.")


if __name__ == "__main__":
    main()
