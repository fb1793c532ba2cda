"""Records the CTC loss in a form that holds for any lengths. A call that isn't plainly valid is left to PyTorch."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lampwork.capture.interpreter.models import model
from lampwork.capture.recurrent import can_respell
from lampwork.capture.torch_models import MODELS, tensor_function

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

_MEAN, _SUM = 1, 2
_INTEGERS = (torch.int32, torch.int64)


@model(torch.ctc_loss, table=MODELS)
def _ctc_loss(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if can_respell(vm, args, kwargs, 7):
        settings = vm.domain.fix(args[4:])
        with vm.domain.paused():
            is_valid = [*map(type, settings)] == [int, int, bool] and _is_valid(*args[:4], *settings[:2])
        if is_valid:
            lengths = [
                given if isinstance(given, Tensor) else vm.call(torch.tensor, (given,), {"device": "cpu"})
                for given in args[2:4]
            ]
            return vm.domain.call(functools.partial(_loss, *settings), "item", (*args[:2], *lengths), {})
    return tensor_function(vm, function, *args, **kwargs)


def _is_valid(
    log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, blank: int, reduction: int
) -> bool:
    """Programs check the same."""
    if not (isinstance(log_probs, Tensor) and isinstance(targets, Tensor) and targets.numel()):
        return False
    if log_probs.dtype not in (torch.float32, torch.float64) or targets.dtype not in _INTEGERS:
        return False
    if log_probs.dim() not in (2, 3) or not 0 <= blank < log_probs.size(-1) or reduction not in range(3):
        return False
    batch, (inputs, lengths) = (
        log_probs.size(1) if log_probs.dim() == 3 else 1,
        map(_listed, (input_lengths, target_lengths)),
    )
    if (
        isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor)
        or not len(inputs) == len(lengths) == batch
    ):
        return False
    if min(inputs + lengths) < 0 or max(inputs) > len(log_probs):
        return False
    if targets.dim() == 2 and len(targets) == batch and max(lengths) <= targets.size(1):
        used = targets[torch.arange(targets.size(1), device="cpu") < torch.tensor(lengths, device="cpu")[:, None]]
    elif targets.dim() == 1 and sum(lengths) == len(targets) and targets.is_contiguous():
        # ATen finds each sample's start in strided targets as if they were contiguous.
        used = targets
    else:
        return False
    return bool(((used >= 0) & (used < log_probs.size(-1))).all())


def _listed(lengths: Any) -> list[int]:
    if isinstance(lengths, Tensor):
        return lengths.flatten().tolist() if lengths.is_cpu and lengths.dtype in _INTEGERS else []
    is_listed = type(lengths) in (list, tuple, torch.Size) and all(isinstance(length, int) for length in lengths)
    return [*map(int, lengths)] if is_listed else []


def _loss(blank: int, reduction: int, zero_infinity: bool, log_probs: Tensor, targets: Tensor, *lengths: Any) -> Tensor:
    from lampwork.graph.ctc import ctc

    input_lengths, target_lengths = (given.reshape(-1).long() for given in lengths)
    if targets.dim() == 1:
        ends = target_lengths.cumsum(0)
        torch._assert_async(ends[-1] == targets.size(0))
        places = (ends - target_lengths)[:, None] + torch.arange(target_lengths.max().item(), device="cpu")
        targets = targets[places.minimum(ends[-1] - 1)]
    batched = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    losses: Tensor = ctc(batched, targets, input_lengths, target_lengths, blank, zero_infinity)[0]
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == _MEAN:
        return (losses / target_lengths.clamp_min(1).to(losses.dtype)).mean()
    return losses.sum() if reduction == _SUM else losses if log_probs.dim() == 3 else losses.squeeze(0)
