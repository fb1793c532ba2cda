"""For testing the fences. A worker can import this, which it can't a test module."""

import ctypes

import torch

from fuzz.fences import fenced_copy
from fuzz.trial import Outcome


def read_at(offset):
    tensor = fenced_copy(torch.ones(5), at_end=offset > 0)
    ctypes.string_at(tensor.data_ptr() + offset, 1)
    return Outcome()
