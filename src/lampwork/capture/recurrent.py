"""Recurrent layers and the packing of sequences, recorded in a form that holds for any lengths.

PyTorch's own C++ takes one step after another, which would record a graph for these lengths alone. A call that isn't
plainly valid, or isn't on a CPU, is still left to it.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lampwork import _torch
from lampwork.capture.interpreter.models import model
from lampwork.capture.interpreter.operators import read_plain
from lampwork.capture.torch_models import MODELS, tensor_function
from lampwork.graph.cells import CELLS

if TYPE_CHECKING:
    from lampwork.capture.domain import TensorInterpreter as VM

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def can_respell(vm: VM, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> bool:
    read_plain(vm, args, leaves=True, numbers=True)
    if kwargs or len(args) != count or not (vm.watching and vm.domain.tracer.policy.runs_loops):
        return False
    vm.domain.reads_autocast = True
    is_transformed = torch.is_autocast_enabled("cpu") or _torch.are_transforms_active()
    return not is_transformed and all(map(_is_on_cpu, args[:2])) and args[0].numel() > 0


def _is_on_cpu(value: Any) -> bool:
    return all(map(_is_on_cpu, value)) if type(value) in (list, tuple) else isinstance(value, Tensor) and value.is_cpu


def _is_packing_of(vm: VM, batch_sizes: Tensor, data: Tensor, batch: int | None = None) -> bool:
    """Programs check the same."""
    if batch_sizes.dtype is not torch.int64 or batch_sizes.dim() != 1 or not data.dim():
        return False
    with vm.domain.paused():
        counts = batch_sizes.tolist()
    return sum(counts) == len(data) and counts == sorted(counts)[::-1] and counts[-1] > 0 and batch in (None, counts[0])


# The layers


@model(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, table=MODELS)
def _recurrent_layers(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if can_respell(vm, args, kwargs, 9):
        if type(args[3]) is bool:
            x, state, weights, *settings, batch_first = args
            batch_sizes = None
        else:
            (x, batch_sizes, state, weights, *settings), batch_first = args, False
        cell, settings = function.__name__, vm.domain.fix(settings)
        state = [state] if isinstance(state, Tensor) and cell != "lstm" else state
        if _fits(vm, cell, x, batch_sizes, state, weights, settings, batch_first):
            layers = functools.partial(_layers, cell, *settings, batch_first)
            return vm.domain.call(layers, "recurrent layers", (x, batch_sizes, state, weights), {})
    return tensor_function(vm, function, *args, **kwargs)


def _fits(
    vm: VM, cell: str, x: Any, batch_sizes: Any, state: Any, weights: Any, settings: Any, batch_first: Any
) -> bool:
    if [*map(type, (*settings[:2], *settings[3:], batch_first))] != [bool, int, bool, bool, bool]:
        return False
    has_biases, layers, dropout, _, is_bidirectional = settings
    if not (type(state) in (list, tuple) and type(weights) in (list, tuple) and _is_on_cpu((state, weights))):
        return False
    if len(state) != CELLS[cell].states or any(part.dim() != 3 or not part.numel() for part in state):
        return False
    if x.dtype not in _FLOATS or any(tensor.dtype is not x.dtype for tensor in (*state, *weights)):
        return False
    directions, (_, batch, hidden), inner = 1 + is_bidirectional, state[0].shape, state[-1].shape[2]
    if batch_sizes is None:
        has_batch = x.dim() == 3 and x.size(0 if batch_first else 1) == batch
    else:
        has_batch = x.dim() == 2 and _is_packing_of(vm, batch_sizes, x, batch)
    gates, expected = CELLS[cell].gates * inner, []
    for width in [x.size(-1)] + [directions * hidden] * (layers - 1) if has_batch else ():
        own = [(gates, width), (gates, hidden), *[(gates,)] * 2 * has_biases, *[(hidden, inner)] * (hidden != inner)]
        expected += own * directions
    has_states = all(part.shape[:2] == (layers * directions, batch) for part in state)
    is_chance = type(dropout) in (int, float) and 0 <= dropout <= 1
    return has_batch and has_states and is_chance and [weight.shape for weight in weights] == expected


def _layers(cell: str, has_biases: bool, layers: int, dropout: float, *rest: Any) -> tuple[Tensor, ...]:
    from lampwork.graph.recurrence import recurrence

    is_training, is_bidirectional, batch_first, x, batch_sizes, state, weights = rest
    directions, lasts = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    x, state = (
        x.transpose(0, 1) if batch_first else x,
        [part.view(layers * directions, *part.shape[1:]) for part in state],
    )
    for layer in range(layers):
        if layer and dropout and is_training:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            own = weights[at * count : (at + 1) * count]
            biases, projection = own[2:4] if has_biases else (None, None), own[-1] if count % 2 else None
            # As a matrix, since before PyTorch 2.13 a product with more dimensions needs fixed sizes.
            inputs = F.linear(x.contiguous().flatten(0, -2), own[0], biases[0]).view(*x.shape[:-1], len(own[0]))
            first = [part[at] for part in state]
            results = recurrence(cell, inputs, batch_sizes, first, own[1], biases[1], projection, bool(direction))
            outputs.append(results[0])
            lasts.append(results[1 : 1 + len(state)])
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts))


# Packing


@model(torch._pack_padded_sequence, table=MODELS)
def _pack_padded(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if can_respell(vm, args, kwargs, 3) and type(args[2]) is bool and _are_lengths_of(vm, *args):
        return vm.domain.call(_packed, "nonzero", args, {})  # under this name, its sizes may follow the data
    return tensor_function(vm, function, *args, **kwargs)


def _are_lengths_of(vm: VM, x: Tensor, lengths: Tensor, batch_first: bool) -> bool:
    """Programs check the same."""
    if x.dim() < 2 or lengths.dtype is not torch.int64 or lengths.shape != (x.size(0 if batch_first else 1),):
        return False
    with vm.domain.paused():
        listed = lengths.tolist()
    return listed == sorted(listed)[::-1] and listed[-1] > 0 and listed[0] <= x.size(int(batch_first))


def _descends(counts: Tensor) -> Tensor:
    is_first = torch.arange(counts.size(0), device="cpu") == 0
    return (((counts.roll(1) >= counts) | is_first) & (counts > 0)).all()


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """As a gather, which joins our kernels, and whose derivative needs no lengths."""
    x = x.transpose(0, 1) if batch_first else x
    torch._assert_async(_descends(lengths) & (lengths[0] <= x.size(0)))
    is_present = torch.arange(x.size(0), device="cpu")[:, None] < lengths
    places, steps = is_present.nonzero(), is_present[:, 0].nonzero()
    # Only the number of steps may count, as a derivative is recorded with zeros for what `nonzero` gives.
    batch_sizes = is_present.sum(1)[torch.ones_like(steps[:, 0]).cumsum(0) - 1]
    return x[places[:, 0], places[:, 1]].contiguous(), batch_sizes


@model(torch._pad_packed_sequence, table=MODELS)
def _pad_packed(vm: VM, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if can_respell(vm, args, kwargs, 5) and type(args[2]) is bool and _is_packing_of(vm, args[1], args[0]):
        (data, batch_sizes, _, filler, total), numbers = args, vm.domain.tracer.numbers
        steps = numbers.value(getattr(total, "formula", total)) if isinstance(total, int) else -1
        if type(vm.domain.fix(filler)) in (int, float) and steps >= len(batch_sizes) and data.dtype in _FLOATS:
            return vm.domain.call(_padded, "item", args, {})
    padded, lengths = tensor_function(vm, function, *args, **kwargs)
    if vm.watching:
        with vm.domain.paused():
            vm.domain.recorder.lift(lengths)  # they follow from the batch sizes, which have been pinned
    return padded, lengths


def _padded(data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, total: int) -> tuple[Tensor, Tensor]:
    ends = batch_sizes.cumsum(0)
    torch._assert_async(_descends(batch_sizes) & (ends[-1] == data.size(0)))
    extra = total - batch_sizes.size(0)
    batch = batch_sizes[0].item()
    if extra < 0 or batch < 1:  # never, but asking tells the capture so
        raise ValueError
    counts, starts = (F.pad(part, (0, extra))[:, None] for part in (batch_sizes, ends - batch_sizes))
    sequences = torch.arange(batch, device="cpu")
    is_present = sequences < counts
    rows = data.index_select(0, torch.where(is_present, starts + sequences, 0).flatten()).unflatten(0, is_present.shape)
    padded = rows.masked_fill(~is_present[(..., *[None] * (data.dim() - 1))], filler)
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(0)
