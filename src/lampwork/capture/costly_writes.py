"""Finds where one more cut is cheaper than a copy of a large tensor, in a call that has been cut already.

A program writes to its inputs last, so some writes to a part of one cost a pass or two over all of it. In a loop that
is cut, the buffer that the laps fill is such an input, and each lap would pay that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lampwork.capture.recorder import tensors_in
from lampwork.capture.trace import TracedTensor
from lampwork.ir.index import product

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

_FEW_ELEMENTS = 1 << 15  # copying these takes about as long as a cut
_SLICING = ("slice", "select", "alias", "detach", "split", "split_with_sizes", "unbind")


def reason_to_cut(vm: VM, name: str, args: tuple[Any, ...]) -> str | None:
    """Before a call of one of PyTorch's functions."""
    if name == "__bool__":
        return "it branches after writing to a part of a large tensor" if vm.domain.has_written_a_part else None
    # Not `out[a:b] += x`, whose slice would have to cross the cut, where guards fix its numbers.
    is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    value = vm.domain.recorder.find(args[0]) if is_write and args and vm.domain.is_leaf(args[0]) else None
    if value is None or value.root.placeholder is None or name in ("requires_grad_", "detach_"):
        return None
    whole = product(value.root.spec.shape)
    if (type(whole) is int and whole < _FEW_ELEMENTS) or (name != "__setitem__" and product(value.spec.shape) == whole):
        return None
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
    if not value.root.writes and (is_tracked or args[0].is_complex() or not _is_slice(value)):
        return "it writes to a part of a large tensor, which its program would have to copy"
    vm.domain.has_written_a_part = True
    return None


def _is_slice(value: TracedTensor) -> bool:
    while value.parent is not None and value.view is not None:
        if value.view.call.target.overloadpacket.__name__ not in _SLICING:
            return False
        value = value.parent
    return True
