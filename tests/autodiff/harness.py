"""Runs a training scenario in eager PyTorch and compiled, and compares all that it returns."""

import torch
from torch.utils._pytree import tree_flatten

import lampwork

ROUTES = ["native", "dynamo"]


def compiler(route, made=None, **settings):
    def compile_(function):
        if route == "dynamo":
            fast = torch.compile(function, backend="lampwork", options=settings)
        else:
            fast = lampwork.compile(function, **settings)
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


def agrees(scenario, route="native", *, served_by=None, tolerances=None, **settings):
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
