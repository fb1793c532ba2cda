"""Functions for stand-ins, where PyTorch's own need fixed sizes: pooling, cells, diagonals, and old products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Raises for the forms that it doesn't know. As in eager, the result is contiguous and is no view."""
    if right.dim() <= 2:
        shape, product = [*left.shape[:-1], *right.shape[1:]], left.flatten(0, -2) @ right
    else:
        batch = torch.broadcast_tensors(left[..., 0, 0], right[..., 0, 0])[0].shape
        shape = [*batch, left.shape[-2], right.shape[-1]]
        product = torch.bmm(*[side.expand(*batch, -1, -1).flatten(0, -3) for side in (left, right)])
    result: Tensor = torch.ops.aten._unsafe_view.default(product, shape)
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None and (x.dim() == 2 or x.is_contiguous()):
        return torch.nn.functional.linear(x, weight, bias)  # which is one operator, and rounds once
    product = _matmul(x, weight.t())
    if bias is None:
        return product
    return product.add_(bias.to(product.dtype) if torch.is_autocast_enabled(x.device.type) else bias)


def _max_pool_1d(*args: Any, **kwargs: Any) -> Tensor:
    return torch.max_pool1d_with_indices(*args, **kwargs)[0]


def _diagonal(input: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """PyTorch's takes only a plain integer for its offset."""
    if isinstance(offset, torch.SymInt):
        dim, skipped = (dim2, offset) if offset >= 0 else (dim1, -offset)
        if skipped < input.shape[dim]:
            return input.narrow(dim, skipped, input.shape[dim] - skipped).diagonal(0, dim1, dim2)
    return input.diagonal(offset, dim1, dim2)


def _diag(input: Tensor, diagonal: Any = 0) -> Tensor:
    if input.dim() != 2 or not isinstance(diagonal, torch.SymInt):
        return input.diag(diagonal)
    return _diagonal(input, diagonal).clone(memory_format=torch.contiguous_format)


def _gates(count: int, x: Tensor, state: Tensor, *weights: Tensor) -> tuple[Any, Any]:
    """What the input and the state each give to each gate of a recurrent cell. A GPU has kernels of its own."""
    of_input, of_state, *biases = weights
    fits = x.shape[0] == state.shape[0] and of_input.shape[0] == of_state.shape[0] == count * state.shape[1]
    if not (fits and x.dim() == state.dim() == 2 and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        raise NotImplementedError
    ours = torch.nn.functional.linear(x, of_input, *biases[:1])
    theirs = torch.nn.functional.linear(state, of_state, *biases[1:])
    return ours.chunk(count, 1), theirs.chunk(count, 1)


def _gru_cell(x: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    ours, theirs = _gates(3, x, state, *weights)
    reset, keep = (theirs[0] + ours[0]).sigmoid(), (theirs[1] + ours[1]).sigmoid()
    new: Tensor = (ours[2] + theirs[2] * reset).tanh()
    updated: Tensor = (state - new) * keep + new
    return updated


def _lstm_cell(x: Tensor, states: Any, *weights: Tensor) -> tuple[Tensor, Tensor]:
    state, cell = states
    if (cell.shape, cell.dtype) != (state.shape, state.dtype):
        raise NotImplementedError
    write, keep, new, read = (theirs + ours for ours, theirs in zip(*_gates(4, x, state, *weights)))
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell


_PRODUCTS: dict[int, Callable[..., Any]] = {
    id(torch.matmul): _matmul,
    id(Tensor.matmul): _matmul,
    id(Tensor.__matmul__): _matmul,
    id(torch.nn.functional.linear): _linear,
}
_SPELLED_OUT: dict[int, Callable[..., Any]] = {
    id(torch.max_pool1d): _max_pool_1d,
    **dict.fromkeys([id(torch.diagonal), id(Tensor.diagonal)], _diagonal),
    **dict.fromkeys([id(torch.diag), id(Tensor.diag)], _diag),
    id(torch.gru_cell): _gru_cell,
    id(torch.lstm_cell): _lstm_cell,
    **(_PRODUCTS if torch.__version__ < "2.13" else {}),
}


def spellings_of(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Functions that do the same, to try in order."""
    ours = _SPELLED_OUT.get(id(function))
    return [function] if ours is None else [ours, function]
