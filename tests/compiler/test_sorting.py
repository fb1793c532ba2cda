"""Sorts and selections give eager's values and, among equal elements, eager's positions."""

import sys

import pytest
import torch

import lampwork
from agreeing import agrees

on_gnu_cpp = pytest.mark.skipif(sys.platform != "linux", reason="another C++ library leaves ties in another order")


def every_way(x):
    count = x.shape[-1]
    ways = [x.sort(descending=down, stable=stable) for down in (False, True) for stable in (False, True)]
    ways += [x.topk(k, largest=down, sorted=down) for down in (False, True) for k in (1, 2, count // 2, count)]
    return [tensor for way in ways for tensor in way]


def with_ties(*shape, dtype=torch.float32):
    x = (torch.randn(shape) * 3).round()
    if dtype.is_floating_point:
        x = x.where(x != 2, torch.nan).where(x != -2, -torch.inf)
    return x.to(dtype)


@on_gnu_cpp
def test_rows_of_any_length():
    compiled = lampwork.compile(every_way, dynamic=True)
    compiled(with_ties(3, 40))
    organ_pipe = torch.cat([torch.arange(600.0), torch.arange(600.0).flip(0)]).repeat(2, 1)  # runs out of depth
    for x in [*[with_ties(5, length) for length in (6, 16, 17, 127, 128, 129, 1000)], organ_pipe, torch.randn(70, 900)]:
        torch.testing.assert_close(compiled(x), every_way(x), rtol=0, atol=0, equal_nan=True)
    [version] = lampwork.versions(compiled)
    assert version.calls >= 9 and not version.torch_ops


@on_gnu_cpp
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool])
def test_types_and_dimensions(dtype):
    def function(x):
        top = () if dtype is torch.bool else x.topk(3, 1)
        return *x.sort(0), x.argsort(1, descending=True), x[:, :, ::2].argsort(), *top

    agrees(function, lambda: (with_ties(40, 20, 10, dtype=dtype),))


@on_gnu_cpp
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8])
def test_a_few_of_many(dtype):
    def function(x):
        return [tensor for k in (0, 1, 7) for down in (False, True) for tensor in x.topk(k, largest=down)]

    def rising(length):  # each element enters the heap, the last too
        return torch.arange(length).repeat(3, 1).to(dtype)

    makers = [rising, lambda length: with_ties(3, length, dtype=dtype)]
    agrees(function, *[(make(length),) for make in makers for length in (448, 455, 463, 2001)], dynamic=True)


@on_gnu_cpp
def test_a_long_row_of_integers():
    agrees(
        lambda x: (x.argsort(), x.argsort(descending=True), x[:999].argsort()), lambda: (torch.randint(9, (40_000,)),)
    )


@on_gnu_cpp
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int16])
def test_long_rows_of_any_keys(dtype):
    def make():
        anything = torch.randint(256, (300 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        distinct = torch.randperm(300).to(dtype)
        widest = torch.cat([torch.tensor([limits.max, limits.min], dtype=dtype), distinct[2:]])
        return (torch.stack([anything, distinct, widest, distinct.clamp(max=298), torch.ones_like(distinct)]),)

    def exactly(got, expected):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)

    agrees(lambda x: (every_way(x), x.flatten().sort().values), make, compare=exactly)


def test_among_other_kernels_and_writes():
    def function(x, kept):
        values, positions = (x * 2).softmax(-1).topk(4)
        kept.copy_(positions)
        return values / values.sum(-1, keepdim=True), positions.t().contiguous(), x.t().sort(0).values + 1

    agrees(function, lambda: (torch.randn(9, 64), torch.zeros(9, 4, dtype=torch.int64)))


@torch.enable_grad()
def test_gradients():
    def function(x):
        return x.topk(3).values.square().sum() + (x.sort().values * torch.arange(50)).sum()

    compiled = lampwork.compile(function)
    for _ in range(3):
        x = torch.randn(4, 50, requires_grad=True)
        torch.testing.assert_close(*[torch.autograd.grad(f(x), x) for f in (compiled, function)])
    [version] = lampwork.versions(compiled)
    assert version.calls >= 2 and not version.torch_ops
