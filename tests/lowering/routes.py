"""The two ways that a rule is compared with eager: through the evaluator, and compiled."""

import pytest
import torch

import lampwork
from lowering.reference import Reference
from opinfo.agreement import assert_agrees
from opinfo.cases import with_gradients

both_routes = pytest.mark.parametrize("route", ["evaluator", "compiled"])


def assert_lowered(route, function, *calls, symbolic=False, left=(), gradients=False, **options):
    """Each call is a tuple of tensors. The first builds the program, and all must agree with eager.

    A compiled function's first call may be eager's own, so that call is made again at the end.
    """
    eager = with_gradients(function) if gradients else function
    with torch.no_grad():
        if route == "evaluator":
            lowered = Reference(eager, calls[0], symbolic=symbolic)
        else:
            compiled = lampwork.compile(function, dynamic=symbolic or None)
            lowered = with_gradients(compiled) if gradients else compiled
        succeeded = [assert_agrees(lowered, eager, tensors, **options) for tensors in (*calls, calls[0])]
    assert succeeded[0]
    if route == "evaluator":
        assert lowered.blocks
        torch_ops = lowered.torch_ops
    else:
        versions = lampwork.versions(compiled)
        assert any(version.calls for version in versions), [version.reason for version in versions]
        torch_ops = [op for version in versions for op in version.torch_ops]
    assert {op.split(".")[1] for op in torch_ops} == set(left)
    return succeeded[:-1]
