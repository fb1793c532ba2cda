"""Runs a training scenario in eager PyTorch and compiled, and compares all that it returns."""

import re

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

import lampwork

ROUTES = ["native", "dynamo"]


def compiler(route, made=None, **settings):
    def compile_(function, **more):
        if route == "dynamo":
            fast = torch.compile(function, backend="lampwork", options=settings)
        else:
            fast = lampwork.compile(function, **settings, **more)
        if made is not None:
            made.append(fast)
        return fast

    return compile_


def assert_same(got, expected, **tolerances):
    (leaves, structure), (expected_leaves, expected_structure) = tree_flatten(got), tree_flatten(expected)
    assert structure == expected_structure
    for leaf, wanted in zip(leaves, expected_leaves):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(leaf, wanted, equal_nan=True, **tolerances)
            assert leaf.requires_grad == wanted.requires_grad
        else:
            assert leaf == wanted


def steps_agree(scenario, route="native", *, served_by=None, tolerances=None, **settings):
    """`scenario(compile_)` returns a step. That runs three times, with new random values, and must run our kernels.

    Returns the records of what it compiled.
    """

    def outcome(compile_):
        torch.manual_seed(0)
        step = scenario(compile_)
        return [step() for _ in range(3)], torch.rand(1)

    made = []
    expected = outcome(lambda function: function)
    assert_same(outcome(compiler(route, made, **settings)), expected, **tolerances or {})
    records = [record for fast in made for record in lampwork.versions(fast)]
    assert any(r.calls and r.kernels and r.capture == (served_by or route) for r in records), records
    return records


def gradients(model):
    """Takes them, leaving None."""
    found = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return found


def training(make_model, make_input):
    """The scenario of plain steps, which give the loss, the gradients and the buffers."""

    def scenario(compile_):
        model = make_model()
        fast = compile_(model)

        def step():
            loss = fast(make_input()).float().square().mean()
            loss.backward()
            return loss, gradients(model), [buffer.clone() for buffer in model.buffers()]

        return step

    return scenario


def differentiating(function, *shapes):
    """The scenario of a function of tensors that all require grad."""

    def scenario(compile_):
        fast = compile_(function)

        def step():
            inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
            result = fast(*inputs)
            return result, torch.autograd.grad(result, inputs, torch.randn(result.shape), allow_unused=True)

        return step

    return scenario


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


SIZES = (4, 5, 6, 7, 9, 12)
_HEAVY = re.compile(r"aten::(.*mm|linear|.*convolution.*|_foreach.*|_fused.*)$")


def settles(scenario, *, sizes=SIZES, tolerances=None, **settings):
    """`scenario(compile_)` returns `step(size)`. The last two steps must be eager's in all but who does the work.

    In those, nothing is compiled, each compiled function runs our kernels, and PyTorch runs no product.
    """

    def copied(value):
        return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), value)

    torch.manual_seed(0)
    step = scenario(lambda function, **settings: function)
    expected = [copied(step(size)) for size in sizes], torch.rand(1)

    made = []
    torch.manual_seed(0)
    step = scenario(compiler("native", made, **settings))
    got = [copied(step(size)) for size in sizes[:-2]]
    before = [[record.calls for record in lampwork.versions(fast)] for fast in made]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got += [copied(step(size)) for size in sizes[-2:]]
    assert_same((got, torch.rand(1)), expected, **{"rtol": 1e-4, "atol": 2e-5} | (tolerances or {}))
    for fast, old in zip(made, before):
        records = lampwork.versions(fast)
        assert len(records) == len(old) and all(r.capture == "native" for r in records), records
        assert any(record.calls > calls and record.kernels for record, calls in zip(records, old)), records
    assert not [event.name for event in profile.events() if _HEAVY.match(event.name)]
    return [record for fast in made for record in lampwork.versions(fast)]
