"""Runs a plan. Each tensor comes from PyTorch's allocator when it is first needed, and goes after its last use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch

from lampwork.codegen.gpu.source import Kernel
from lampwork.gpu import gates, plan
from lampwork.gpu.binaries import Binary
from lampwork.gpu.devices import Device, Launcher
from lampwork.gpu.plan import Gate, Launch, Layout, Plan
from lampwork.ir.index import Index, Variable, estimate, substitute

_ALIGNMENT = 16  # which kernels are compiled to rely on, so that they can load vectors

Runner = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
Binaries = Mapping[int, Mapping[str, Binary]]


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Step(NamedTuple):
    allocates: Sequence[tuple[int, _Tensor]]
    launch: Launcher | None
    tensors: Sequence[int]
    gate: Gate | None
    frees: Sequence[int]


def kernel_for(block: Plan, launch: Launch, value: Callable[[Index], int] = estimate) -> Kernel:
    """With indices as wide as it needs at these sizes."""
    kernel = block.kernels[launch.kernel]
    return kernel.widened() if any(value(reach) >= plan.NARROW_REACH for reach in launch.reach) else kernel


def runners(block: Plan, device: Device, known: Binaries | None = None) -> Callable[[tuple[int, ...]], Runner]:
    """Gives the function that runs the plan at given values of its symbols."""
    return lru_cache(maxsize=1024)(partial(_runner, block, device, known))


def _runner(block: Plan, device: Device, known: Binaries | None, sizes: tuple[int, ...]) -> Runner:
    values: dict[Variable, Index] = dict(zip(block.symbols, sizes, strict=True))

    def value(index: Index) -> int:
        number = substitute(index, values)
        assert isinstance(number, int), f"{number} has no value"
        return number

    layouts = [_sized(layout, value) for layout in block.tensors]
    spans = [0 if 0 in sized.shape else value(layout.span) for layout, sized in zip(block.tensors, layouts)]
    device.load([kernel_for(block, launch, value) for launch in block.launches], known)

    def launcher(launch: Launch) -> Launcher | None:
        lengths = [spans[number] * layouts[number].dtype.itemsize for number in launch.tensors]
        kernel, programs = kernel_for(block, launch, value), value(launch.programs)
        return device.launcher(kernel, programs, lengths, list(map(value, launch.sizes))) if programs > 0 else None

    steps = _steps(block, layouts, launcher)
    results = slice(block.inputs, block.inputs + block.outputs)
    # Writes to inputs come after the block's last gate, if it has any.
    last_gate = next((step.gate for step in reversed(steps) if step.gate and block.written), None)
    writes_at_once = bool(block.written) and last_gate is None
    blank, allocate = [None] * (len(layouts) - block.inputs), device.allocate

    def run(stream: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        addresses: list[Any] = [tensor.data_ptr() for tensor in inputs]
        if 0 in addresses:
            _refuse_freed(addresses, spans)
        if reduce(operator.or_, addresses, 0) % _ALIGNMENT:
            return _on_aligned_copies(partial(run, stream), inputs, spans, block.written)
        if writes_at_once:
            gates.settle()
        tensors: list[Any] = [*inputs, *blank]
        addresses += blank
        for allocates, launch, numbers, gate, frees in steps:
            for number, layout in allocates:
                tensor = tensors[number] = allocate(*layout)
                addresses[number] = tensor.data_ptr()
            if launch:
                launch(stream, [addresses[number] for number in numbers])
            elif gate:
                gates.meet(gates.Flag(tensors[gate.holds], gate.label))
                if gate is last_gate:
                    gates.settle()
            for number in frees:
                tensors[number] = None
        return tensors[results]

    return partial(device.run, run)


def _sized(layout: Layout, value: Callable[[Index], int]) -> _Tensor:
    return _Tensor(
        tuple(map(value, layout.shape)), tuple(map(value, layout.strides)), getattr(torch, layout.dtype.name)
    )


def _steps(block: Plan, layouts: Sequence[_Tensor], launcher: Callable[[Launch], Launcher | None]) -> list[_Step]:
    uses = [[step.holds] if isinstance(step, Gate) else step.tensors for step in block.steps]
    last = {number: at for at, numbers in enumerate(uses) for number in numbers}
    first = {number: at for at, numbers in reversed(list(enumerate(uses))) for number in numbers}
    outputs = range(block.inputs, block.inputs + block.outputs)
    steps = [
        _Step(
            [(number, layouts[number]) for number in set(numbers) if number >= block.inputs and first[number] == at],
            launcher(step) if isinstance(step, Launch) else None,
            numbers,
            step if isinstance(step, Gate) else None,
            [number for number in numbers if number >= outputs.stop and last[number] == at],
        )
        for at, (step, numbers) in enumerate(zip(block.steps, uses))
    ]
    if empty := [(number, layouts[number]) for number in outputs if number not in first]:
        steps.append(_Step(empty, None, (), None, ()))
    return steps


def _refuse_freed(addresses: Sequence[int], spans: Sequence[int]) -> None:
    if any(span and not address for address, span in zip(addresses, spans)):
        from lampwork.runtime.native import FreedStorage

        raise FreedStorage("A tensor has elements but no memory for them: its storage has been freed or resized.")


def _on_aligned_copies(
    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    spans: Sequence[int],
    written: Sequence[int],
) -> list[torch.Tensor]:
    """For inputs that start at an odd place in their storage, as a slice may."""
    copies = {
        number: tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
        if span
        else torch.empty(0, device=tensor.device)
        for number, (tensor, span) in enumerate(zip(inputs, spans))
        if tensor.data_ptr() % _ALIGNMENT
    }
    results = run([copies.get(number, tensor) for number, tensor in enumerate(inputs)])
    for number in written:
        if number in copies and spans[number]:
            inputs[number].data.copy_(copies[number])
    return results
