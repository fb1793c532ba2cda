"""The operators that PyTorch chooses only for CUDA tensors, and the GPU's own random generator."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import lampwork
from gpu.harness import calls

pytestmark = [pytest.mark.usefixtures("on_cuda"), pytest.mark.filterwarnings("error::lampwork.LampworkWarning")]
ROUTES = {"native": lampwork.compile, "dynamo": partial(torch.compile, backend="lampwork")}
ATTENTION = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32, True),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.float16, False),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.float16, True),
}


def step(function, *inputs, create_graph=False):
    """The result, the first input's gradient, and the next random numbers."""
    torch.manual_seed(1)
    with torch.enable_grad():
        result = function(*inputs)
        gradient = torch.autograd.grad(result.square().sum(), inputs[0], create_graph=create_graph)
    return result, gradient, torch.rand_like(result)


def left_to_pytorch(compiled):
    return {name.split(".")[1] for version in lampwork.versions(compiled) for name in version.torch_ops}


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_trains_on_our_own_capture_and_passes_verification(randn, kind, dropout):
    backend, dtype, is_masked = ATTENTION[kind]

    def function(x, mask):
        return functional.scaled_dot_product_attention(x * 0.5, x, x, mask, dropout).tanh()

    compiled, tolerances = lampwork.compile(function), {"atol": 2e-2, "rtol": 2e-2} if dtype.itemsize == 2 else {}
    for _ in range(3):
        inputs = randn(1, 2, 16, 16, dtype=dtype).requires_grad_(), randn(16, 16) > -1 if is_masked else None
        with sdpa_kernel(backend):
            torch.testing.assert_close(step(compiled, *inputs), step(function, *inputs), **tolerances)
    [version] = lampwork.versions(compiled)
    assert (version.capture, version.calls) == ("native", 2)
    assert left_to_pytorch(compiled) == {f"_scaled_dot_product_{kind}_attention{way}" for way in ("", "_backward")}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_takes_symbolic_lengths(randn, kind):
    backend, dtype, is_masked = ATTENTION[kind]

    def function(x, mask):
        return functional.scaled_dot_product_attention(x * 0.5, x, x, mask).tanh()

    compiled = lampwork.compile(function, dynamic=True)
    for length in (11, 13, 21, 30):
        inputs = randn(3, 2, length, 16, dtype=dtype), randn(3, 1, length, length) > -1 if is_masked else None
        with sdpa_kernel(backend):
            torch.testing.assert_close(compiled(*inputs), function(*inputs))
    [version] = lampwork.versions(compiled)
    assert (version.capture, version.calls) == ("native", 3)


@pytest.mark.parametrize("route", ROUTES)
def test_a_backward_pass_that_makes_the_call_again_draws_the_same_mask(randn, route):
    def function(x):
        return functional.dropout(x.sin())

    compiled = ROUTES[route](function)
    for x in [randn(40).requires_grad_() for _ in range(3)]:
        torch.testing.assert_close(step(compiled, x, create_graph=True), step(function, x, create_graph=True))
    assert calls(compiled) >= 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_budget_draws_masks_again_instead_of_saving_them(randn, route):
    def function(x):
        hidden = functional.dropout(x.sin(), 0.25)
        return functional.scaled_dot_product_attention(hidden, hidden, x, None, 0.25).cos()

    compiled = ROUTES[route](function, options={"activation_memory_budget": 0})
    for x in [randn(4, 4, 64, 32).requires_grad_() for _ in range(3)]:
        torch.testing.assert_close(step(compiled, x), step(function, x), atol=1e-4, rtol=1e-4)
    assert calls(compiled) >= 2 and lampwork.versions(compiled)[0].saved_bytes < x.numel()  # which one mask takes


def test_a_failed_check_undoes_the_draws_of_another_back_end(randn):
    def function(x):
        return functional.dropout(x) * (2 if x.sum() > 0 else 3)

    compiled = lampwork.compile(function, backend="eager")
    for sign in (1, 1, -1):
        x, results = sign * randn(40).abs(), []
        for run in (compiled, function):
            torch.manual_seed(1)
            results.append(run(x))
        torch.testing.assert_close(*results)
    assert calls(compiled) == 1


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "frozen batch": lambda: nn.BatchNorm2d(4).eval(),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer": lambda: nn.LayerNorm(8),
    "rms": lambda: nn.RMSNorm(8),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", NORMS)
def test_normalisation_is_fused(randn, device, name, route):
    eager = nn.Sequential(NORMS[name](), nn.Tanh()).to(device)
    compiled = ROUTES[route](copy.deepcopy(eager))
    for x in [randn(3, 4, 2, 8).requires_grad_() for _ in range(3)]:
        torch.testing.assert_close(*[(step(model, x), list(model.buffers())) for model in (compiled, eager)])
    assert calls(compiled) >= 2 and not left_to_pytorch(compiled)
