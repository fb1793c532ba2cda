"""Compares a compiled function with eager PyTorch, on calls that our kernels served."""

import copy

import torch
from torch.utils import _pytree as pytree

import lampwork

_TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_close(got, expected):
    """Relative to the largest value, since a long sum's error does not shrink where its terms cancel."""
    for ours, eager in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        if not isinstance(eager, torch.Tensor):
            assert ours == eager
            continue
        finite = eager[eager.isfinite()]
        largest = finite.double().abs().max().item() if finite.numel() else 0
        allowed = _TOLERANCE.get(eager.dtype, 0) * largest
        torch.testing.assert_close(ours, eager, rtol=0, atol=allowed, equal_nan=True, check_stride=eager.numel() > 1)


def agrees(function, *makers, **options):
    """Calls on what each maker returns, after one call that may be eager's own. Returns the version's record."""
    compiled = lampwork.compile(function, **options)
    compiled(*makers[0]())
    [version] = lampwork.versions(compiled)
    earlier = version.calls
    for make in makers:
        arguments = make()
        theirs = copy.deepcopy(arguments)
        assert_close((compiled(*arguments), arguments), (function(*theirs), theirs))
    [version] = lampwork.versions(compiled)
    assert version.calls == earlier + len(makers) and version.kernels > 0 and not version.torch_ops
    return version


def normal(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)
