"""Decides whether results agree with eager's.

No one tolerance suits a random program: it may cancel, divide by nearly zero, or compare two rounded values. So eager
is run again with rounding errors put in wherever an implementation may differ, and each element is allowed a multiple
of how far it moved. An element that did not move must match bit for bit.
"""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuzz.program import NAMESPACE, Freedom, make_inputs

MARGIN = 6  # times the furthest that an element moved


def shaken(tensor, floor):
    """With errors of a few units in the last place of `|tensor| + floor`."""
    if not tensor.is_floating_point():
        return tensor
    half = tensor.element_size() == 2
    wide, noise = tensor.double(), torch.rand(tensor.shape, dtype=torch.float64) * 2 - 1
    size = (wide.abs() + floor * (0.05 if half else 1)) * torch.finfo(tensor.dtype).eps * (1 if half else 4)
    # Some land on a round number nearby, as a result that cancels exactly does.
    round_number = (wide * 4).round() / 4
    lands = ((wide - round_number).abs() <= size) & (torch.rand(tensor.shape) < 0.2)
    return torch.where(lands, round_number, torch.where(wide.isfinite(), wide + noise * size, wide)).to(tensor.dtype)


def run_shaken(program, sizes, call):
    tensors, buffers = make_inputs(program, sizes, call)
    scope = NAMESPACE | {spec.name: tensor for spec, tensor in zip(program.inputs, tensors)}
    for statement in program.statements:
        result = scope[statement.target] = eval(statement.expression, scope)
        if not result.is_floating_point() or not result.numel():  # float64 refuses some empty convolutions
            continue
        # In place, so that strides and aliasing stay as they were.
        if statement.freedom is Freedom.SIGN_OF_ZERO:
            result.copy_(torch.where((result == 0) & (torch.rand(result.shape) < 0.5), -result, result))
        elif statement.freedom is not Freedom.NONE:
            operands = {name: shaken(scope[name], 0) for name in statement.operands}
            if torch.rand(()) < 0.25:  # being nearer the truth than eager is no fault
                operands = {name: x.double() if x.is_floating_point() else x for name, x in operands.items()}
            if statement.freedom is Freedom.NON_FINITE:
                other = math.nan if torch.rand(()) < 0.5 else 1.0
                operands = {name: x.nan_to_num(other, other, other) for name, x in operands.items()}
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernel gives zeros for some rows of NaN
                again = result if statement.writes else eval(statement.expression, scope | operands)
            result.copy_(shaken(again.to(result.dtype), 1))
    return [scope[name] for name in program.outputs] + buffers


def distance(tensor, expected):
    """Zero only for the same value with the same sign, and infinite where size is no measure."""
    if not expected.is_floating_point():
        return torch.where(tensor == expected, 0.0, math.inf).double()
    gap = (tensor.double() - expected.double()).abs().nan_to_num(math.inf, math.inf).clamp(min=1e-300)
    same = ((tensor == expected) & (tensor.signbit() == expected.signbit())) | (tensor.isnan() & expected.isnan())
    return gap.masked_fill(same, 0)


def layout(tensor, others):
    """What a caller can see of a result, apart from its values."""
    if tensor.numel() == 0:
        return tensor.dtype, tuple(tensor.shape)
    strides = tuple(stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride()))
    storage = tensor.untyped_storage().data_ptr()
    shared = [
        (number, tensor.storage_offset() - other.storage_offset())
        for number, other in enumerate(others)
        if other.numel() and other.untyped_storage().data_ptr() == storage
    ]
    return tensor.dtype, tuple(tensor.shape), strides, shared


def disagreement(program, sizes, call, actual):
    """Describes the first difference from eager, if any. `actual` is the outputs and then the inputs' buffers."""
    tensors, buffers = make_inputs(program, sizes, call)
    expected = program.function()(*tensors) + buffers
    names = [*program.outputs, *[spec.name for spec in program.inputs]]
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if layout(ours, actual) != layout(theirs, expected):
            return f"layout: {name} is {layout(ours, actual)}, and in eager {layout(theirs, expected)}"
    errors = [distance(ours, theirs) for ours, theirs in zip(actual, expected)]
    allowed = [torch.zeros_like(error) for error in errors]
    torch.manual_seed(call)
    for _ in range(60):
        if all((error <= bound).all() for error, bound in zip(errors, allowed)):
            return None
        moved = [distance(*pair) for pair in zip(run_shaken(program, sizes, call), expected)]
        allowed = [torch.maximum(bound, MARGIN * gap) for bound, gap in zip(allowed, moved)]
    for name, ours, theirs, error, bound in zip(names, actual, expected, errors, allowed):
        if wrong := (error > bound).nonzero().tolist():
            at = tuple(wrong[0])
            found = f"{name}{list(at)} is {ours[at].item()}, and in eager {theirs[at].item()} (within {bound[at]:.2g})"
            return f"values: {found}; {len(wrong)} of {list(ours.shape)} differ"
    return None
