"""The Python function that runs a partitioned graph: native blocks, with PyTorch's calls between them."""

from lampwork.program.assembly import Program, assemble

__all__ = ["Program", "assemble"]
