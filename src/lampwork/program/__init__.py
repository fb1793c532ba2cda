"""The Python function that runs a partitioned graph: native blocks, with PyTorch's calls between them."""

from lampwork.program.assembly import Program, assemble, left_to_torch
from lampwork.program.executable import Executable

__all__ = ["Executable", "Program", "assemble", "left_to_torch"]
