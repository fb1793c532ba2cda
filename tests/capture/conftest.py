import copy

import pytest
import torch
from torch.utils._pytree import tree_flatten

import lampwork


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(got, expected):
    (leaves, structure), (expected_leaves, expected_structure) = tree_flatten(got), tree_flatten(expected)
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


def agrees(function, *examples, capture="native", **arguments):
    """Calls eager and compiled twice on copies of each tuple of arguments. The second call must run a program.

    Compares results, the arguments afterwards, the memory that they share, and the random state.
    """
    fast = lampwork.compile(function, **arguments)

    def outcome(target, example):
        torch.manual_seed(0)
        args = copy.deepcopy(example)
        return target(*args), args, torch.rand(1)

    def served():
        return sum(version.calls for version in lampwork.versions(fast) if version.capture == capture)

    for example in examples:
        expected = outcome(function, example)
        assert_same(outcome(fast, example), expected)
        before = served()
        assert_same(outcome(fast, example), expected)
        assert served() > before, lampwork.versions(fast)
    return fast


@pytest.fixture(name="agrees")
def agrees_fixture():
    return agrees


@pytest.fixture(name="assert_same")
def assert_same_fixture():
    return assert_same
