from functools import partial

import pytest
import torch

import agreeing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def agrees():
    """These tests are about what is captured, so a version for each example will do, whoever runs its operators."""
    return partial(agreeing.agrees, compare=agreeing.assert_same, one_version=False, torch_ops=None)


@pytest.fixture
def assert_same():
    return agreeing.assert_same
