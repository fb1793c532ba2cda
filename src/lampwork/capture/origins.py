"""Tells the user's lines from those of PyTorch, Python and Lampwork."""

from __future__ import annotations

import functools
import os

import torch

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def is_library_file(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and "-packages" not in file:
        return True
    return file.startswith((*_LIBRARIES, "<frozen "))
