"""Compiling with settings by each route, and looking at what came of it."""

import pytest
import torch

import lampwork
from lampwork.partition import Block, operator_name

both_routes = pytest.mark.parametrize("route", ["lampwork.compile", "torch.compile"])


def compile_by(route, model, **settings):
    if route == "lampwork.compile":
        return lampwork.compile(model, **settings)
    return torch.compile(model, backend=lampwork.create_backend(**settings))


def served(compiled, *args):
    """The result of a call that a program served, after one on other values that may have been eager's own."""
    compiled(*[torch.randn_like(arg) if arg.is_floating_point() else arg.clone() for arg in args])
    before = sum(version.calls for version in lampwork.versions(compiled))
    result = compiled(*args)
    assert sum(version.calls for version in lampwork.versions(compiled)) == before + 1
    return result


def program_of(compiled):
    return lampwork.versions(compiled)[-1].built[0].program


def outline(compiled):
    steps = [step for step in program_of(compiled).steps if isinstance(step, Block) or step.computes]
    return " ".join("block" if isinstance(step, Block) else operator_name(step.node).split(".")[1] for step in steps)


def run_by_pytorch(compiled, *args):
    """The ATen operators that the profiler sees in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args)
    return {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}


def error_of(actual, expected):
    """Relative to the largest value."""
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    return float((actual.double() - expected.double()).abs().max() / expected.double().abs().max())
