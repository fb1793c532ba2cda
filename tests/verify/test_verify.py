"""`verify=True` passes right programs unchanged, and names the kernel and the line of a fault that we plant."""

import inspect
import logging
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lampwork
from lampwork.codegen.cpu import maths
from lampwork.errors import CompilerError
from lampwork.lowering import registry
from lampwork.runtime import code_store

ROUTES = {
    "native": lambda function, **settings: lampwork.compile(function, verify=True, **settings),
    "dynamo": lambda function, **settings: torch.compile(
        function, backend=lampwork.create_backend(verify=True, **settings)
    ),
}
on_both_routes = pytest.mark.parametrize("compile", ROUTES.values(), ids=ROUTES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def faulty_kernels(monkeypatch, tmp_path):
    """A code generator whose `atan` is 0.1% too large. What it makes must reach no other test."""
    right = maths.FUNCTIONS["atan"]
    monkeypatch.setitem(maths.FUNCTIONS, "atan", right._replace(emit=lambda x: right.emit(x) * 1.001))
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code_store, "_loaded", type(code_store._loaded)())


@pytest.fixture
def plant(monkeypatch):
    """Replaces an operator's rule by one that spoils its result."""

    def planted(name, spoil):
        right = registry.RULES[name]
        monkeypatch.setitem(registry.RULES, name, lambda *args, **kwargs: spoil(right(*args, **kwargs)))
        registry.lowering_of.cache_clear()

    yield planted
    registry.lowering_of.cache_clear()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    [offset] = [offset for offset, line in enumerate(lines) if text in line]
    return f"{__file__}:{first + offset}"


def message_of(call):
    with pytest.raises(CompilerError, match="verify=True found") as caught:
        for _ in range(2):  # the first call may be eager's own
            call()
    return str(caught.value)


def has_run(compiled):
    return any(version.calls and version.kernels for version in lampwork.versions(compiled))


def layers(x, weight):
    x = F.linear(x, weight).softmax(-1)
    x = F.linear(x * 30, weight).atan()
    x = F.linear(x, weight).tanh()
    return x.sum(0)


@on_both_routes
def test_a_fault_in_a_kernel_is_named_with_its_line(compile, faulty_kernels, caplog):
    caplog.set_level(logging.INFO, "lampwork.kernels")
    compiled, tensors = compile(layers), (torch.randn(20, 24), torch.randn(24, 24) / 5)
    message = message_of(lambda: compiled(*tensors))
    assert f"aten.atan.default at {line_of(layers, 'atan')}" in message
    [name] = re.findall(r"kernel 3 of \d+ \((\w+)\)", message)
    assert any(name in text and "atan(" in text for text in caplog.messages)
    assert message_of(lambda: compiled(*tensors)) == message


def test_without_the_setting_that_fault_passes(faulty_kernels):
    compiled, x = lampwork.compile(lambda x: x.atan()), torch.randn(9)
    compiled(x)
    torch.testing.assert_close(compiled(x), x.atan() * 1.001)


@on_both_routes
def test_a_fault_in_the_backward_pass(compile, plant):
    plant("tanh_backward", lambda gradient: gradient * 1.01)
    compiled, x, weight = compile(layers), torch.randn(20, 24), (torch.randn(24, 24) / 5).requires_grad_()
    message = message_of(lambda: compiled(x, weight).sum().backward())
    assert "backward pass" in message
    assert f"aten.tanh_backward.default at {line_of(layers, 'tanh')}" in message


@on_both_routes
def test_a_fault_in_a_write_is_found_before_the_input_changes(compile, plant):
    def update(state, x):
        state.add_(x.sin())

    plant("sin", lambda sine: -sine)
    compiled, state, x = compile(update), torch.zeros(7), torch.randn(7)
    message = message_of(lambda: compiled(state.zero_(), x))
    assert line_of(update, "sin") in message
    assert not state.any()


@on_both_routes
@pytest.mark.parametrize(
    ("name", "function", "spoil"),
    [
        ("argmax", lambda x: x.argmax(1) + 1, lambda place: place * 0),
        ("log", lambda x: x.log() + 1, lambda y: abs(y)),
        ("cos", lambda x: x.cos().masked_fill(x > 0, -3e38), lambda y: y + 0.01),
        ("cos", lambda x: x.cos() * 1e-20, lambda y: y + 0.01),
    ],
    ids=["integers", "beside NaN", "beside huge numbers", "tiny numbers"],
)
def test_kinds_of_result(compile, plant, name, function, spoil):
    plant(name, spoil)
    compiled, x = compile(function), torch.randn(6, 9)
    assert f"aten.{name}." in message_of(lambda: compiled(x))


def test_a_fault_between_calls_of_pytorch_at_symbolic_sizes(plant):
    def function(x):
        x = x.exp().digamma()
        return x.cos().digamma()

    plant("cos", lambda y: y * 1.01)
    compiled = lampwork.compile(function, verify=True, dynamic=True)
    message = message_of(lambda: compiled(torch.randn(5, 7)))
    assert "kernel 2 of 2" in message
    assert line_of(function, "cos") in message


@on_both_routes
def test_a_training_step_is_as_without_verifying(compile):
    def trained(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 5))
        compiled = compile(model)
        for x in torch.randn(3, 4, 3, 10):
            compiled(x).square().sum().backward()
        assert compiled is model or has_run(compiled)
        return [parameter.grad for parameter in model.parameters()], list(model.buffers()), torch.rand(3)

    torch.testing.assert_close(trained(compile), trained(lambda model: model), rtol=1e-4, atol=1e-4)


def cancelling(x, weight):
    return F.linear(x, weight) - F.linear(x.flip(1), weight.flip(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: cancelling(x, weight) * 1e6,
        lambda x, weight: (cancelling(x, weight) > 0, cancelling(x, weight).argmax(1)),
        lambda x, weight: 1 / cancelling(x, weight),
        lambda x, weight: (torch.empty_like(x), torch.empty(9, dtype=torch.int64), x + 1),
        lambda x, weight: F.gelu(F.linear(x.bfloat16(), weight.bfloat16())).softmax(-1).log(),
        lambda x, weight: torch.fft.fft(x.tanh()),
    ],
    ids=["cancelling", "ties", "poles", "uninitialised", "bfloat16", "complex"],
)
def test_rounding_is_no_fault(function):
    compiled = lampwork.compile(function, verify=True)
    for _ in range(2):
        compiled(torch.randn(40, 300), torch.randn(50, 300))
    assert has_run(compiled)


@on_both_routes
def test_a_call_that_fails_a_check_raises_as_eager_and_the_next_is_verified(compile, plant):
    plant("cos", lambda y: y * 1.01)
    compiled, x = compile(lambda x, rows: x[rows].cos()), torch.randn(4, 5)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([0, 4]))
    assert "aten.cos" in message_of(lambda: compiled(x, torch.tensor([0, 3])))


@pytest.mark.parametrize(
    "settings", [{"freeze": True}, {"precision": "bf16"}, {"precision": "int8", "freeze": True}], ids=str
)
def test_frozen_and_narrowed_weights_pass_and_a_fault_beside_them_does_not(settings, plant):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 32)), torch.randn(20, 64)
    with torch.no_grad():
        compiled = lampwork.compile(model, verify=True, **settings)
        compiled(x)
        compiled(x)
        assert has_run(compiled)
        plant("tanh", lambda y: -y)
        compiled = lampwork.compile(model, verify=True, **settings)
        assert re.search(r"kernel \d of \d .* for aten.tanh", message_of(lambda: compiled(x)))


def test_precompile_verifies_before_it_returns(plant):
    plant("cos", lambda y: y * 1.01)
    with pytest.raises(CompilerError, match=r"aten\.cos"):
        lampwork.precompile(lambda x: x.cos(), (torch.randn(9),), verify=True)


def test_eager_runs_once_for_each_version(monkeypatch):
    from lampwork.verify import comparison

    runs, in_pytorch = [], comparison.in_pytorch
    monkeypatch.setattr(comparison, "in_pytorch", lambda *a, **k: runs.append(1) or in_pytorch(*a, **k))
    compiled = lampwork.compile(layers, verify=True)
    for rows in (5, 5, 5, 5, 9, 9, 9):
        compiled(torch.randn(rows, 24), torch.randn(24, 24) / 5)
    assert len(runs) == len(lampwork.versions(compiled)) == 2
