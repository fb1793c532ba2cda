"""Whether a tensor that a program writes shares memory with another of its inputs.

A functional graph reads every input before it writes any, which is only eager's order if they don't overlap.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch


def written_input_overlaps(inputs: Sequence[object], written: Container[int]) -> bool:
    """Compares address ranges, so tensors that interleave without touching count as overlapping."""
    spans = sorted(
        (start := tensor.data_ptr(), start + _extent(tensor), position in written)
        for position, tensor in enumerate(inputs)
        if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and tensor.numel()
    )
    end_of_any = end_of_written = 0
    for start, end, is_written in spans:
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        if is_written:
            end_of_written = max(end_of_written, end)
    return False


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
