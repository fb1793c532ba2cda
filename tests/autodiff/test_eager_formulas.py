"""Where PyTorch differentiates otherwise under a tracer, we still give eager's gradients and errors."""

import math

import pytest
import torch

import lampwork
from autodiff.harness import compiler, steps_agree

PRODUCTS = {
    "whole": lambda x: x.prod(),
    "along": lambda x: torch.prod(x, -1) + x.prod(0, keepdim=True),
    "running": lambda x: x.cumprod(-2),
}
FACTORS = [(2.0, 3.0), (math.nan, 3.0), (math.inf, 3.0), (1e30, 1e30), (0.0, 3.0), (0.0, 0.0)]


@pytest.mark.parametrize("route", ["native", "dynamo"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_that_is_not_finite_spoils_its_gradients(name, route):
    def scenario(compile_):
        product = compile_(PRODUCTS[name])

        def gradient(first, second):
            x = torch.rand(3, 3) + 0.5
            x[0, 0], x[1, 0] = first, second
            return torch.autograd.grad(product(x.requires_grad_()).sum(), x)

        return lambda: [gradient(*factors) for factors in FACTORS]

    steps_agree(scenario, route)


@pytest.mark.parametrize(
    "vectors",
    [
        lambda x: torch.linalg.eig(x)[1],
        lambda x: torch.linalg.eigh(x * (1 + 2j))[1],
    ],
    ids=["eig", "eigh"],
)
def test_a_loss_that_depends_on_a_phase_raises(vectors):
    made = []
    fast = compiler("dynamo", made)(vectors)
    for _ in range(2):
        x = torch.randn(3, 3, requires_grad=True)
        gradients = [torch.autograd.grad(function(x).abs().pow(3).sum(), x) for function in (fast, vectors)]
        torch.testing.assert_close(*gradients)
        for function in (vectors, fast):
            with pytest.raises(RuntimeError, match="ill-defined"):
                (function(x) * torch.tensor([1 + 2j, 3j, -2])).real.sum().backward()
    assert sum(version.calls for version in lampwork.versions(made[0])) == 4


def _with_zeros(count):
    x = torch.randn(3, 4, dtype=torch.float64)
    x[0, :count] = 0
    return x


SECOND_DERIVATIVES = {
    **{f"prod, {n} zeros": (lambda x: x.prod() + 1, n) for n in range(3)},
    "prod along, a zero": (lambda x: x.prod(1) + 1, 1),
    "cumprod, a zero": (lambda x: x.cumprod(1) + 1, 1),
    # These derivatives read results that the call drops.
    "group norm": (lambda x: torch.nn.functional.group_norm(x, 1), 0),
    "singular values": (lambda x: torch.linalg.svdvals(x * 2), 0),
    "eigenvalues": (lambda x: torch.linalg.eigh(x @ x.T).eigenvalues, 0),
}


@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_a_second_derivative_taken_outside(name):
    function, zeros = SECOND_DERIVATIVES[name]

    def scenario(compile_):
        fast = compile_(function)

        def step():
            y = fast(x := _with_zeros(zeros).requires_grad_())
            [slope] = torch.autograd.grad(y, x, y.sin(), create_graph=True)
            return torch.autograd.grad(slope, x, torch.randn_like(x))

        return step

    steps_agree(scenario)
