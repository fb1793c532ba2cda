"""Triton source for the kernels of a block. Only text is made here, so neither Triton nor a GPU is needed."""
