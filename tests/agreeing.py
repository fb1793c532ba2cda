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


def assert_same(got, expected):
    """Each element at its own size, and also structure, strides, `requires_grad` and which tensors share memory."""
    (leaves, structure), (expected_leaves, expected_structure) = map(pytree.tree_flatten, (got, expected))
    assert structure == expected_structure
    for leaf, wanted in zip(leaves, expected_leaves):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(leaf, wanted, equal_nan=True)
            assert leaf.requires_grad == wanted.requires_grad
            sizes = [dim for dim, size in enumerate(wanted.shape) if size > 1 and wanted.numel()]
            assert [leaf.stride(dim) for dim in sizes] == [wanted.stride(dim) for dim in sizes]
        else:
            assert type(leaf) is type(wanted) and (leaf == wanted or repr(leaf) == repr(wanted) == "nan")
    assert _sharing(leaves) == _sharing(expected_leaves)


def _sharing(leaves):
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return [(a is b, torch._C._is_alias_of(a, b)) for a in tensors for b in tensors]


def agrees(function, *examples, compare=assert_close, one_version=True, kernels=True, torch_ops=(), **settings):
    """Compares results, the arguments afterwards and the random state with eager's. Returns the compiled function.

    An example is a tuple of arguments, or a function that makes one with new values. A version's first call may be
    eager's own, so each example has a later call, which a version must serve. With `one_version`, all share one.
    That version has kernels, unless `kernels` is false, and leaves just `torch_ops` to PyTorch, unless that is None.
    """
    compiled = lampwork.compile(function, **settings)

    def compared(example):
        arguments, outcomes = example() if callable(example) else copy.deepcopy(example), []
        random_state = torch.get_rng_state()
        for target, own in ((function, copy.deepcopy(arguments)), (compiled, arguments)):
            torch.set_rng_state(random_state)
            outcomes.append((target(*own), own, torch.get_rng_state()))
        compare(outcomes[1], outcomes[0])

    for number, example in enumerate(examples):
        if not (one_version and number):
            compared(example)
        before = kernel_calls(compiled, kernels)
        compared(example)
        assert kernel_calls(compiled, kernels) > before, lampwork.versions(compiled)
    versions = [only_version(compiled)] if one_version else lampwork.versions(compiled)
    if torch_ops is not None:
        assert {name.split(".")[1] for version in versions for name in version.torch_ops} == set(torch_ops)
    return compiled


def kernel_calls(compiled, needs_kernels=True):
    return sum(version.calls for version in lampwork.versions(compiled) if version.kernels or not needs_kernels)


def only_version(compiled):
    [version] = lampwork.versions(compiled)
    return version


def normal(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)
