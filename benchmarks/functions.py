"""Small memory-bound functions, as targets of `lampwork bench`."""

from collections.abc import Callable
from typing import Any

import torch

Workload = tuple[Callable[..., Any], tuple[torch.Tensor, ...]]


def sin_cos() -> Workload:
    def function(x: torch.Tensor) -> torch.Tensor:
        return torch.sin(x) ** 2 + torch.cos(x) ** 2

    return function, (torch.randn(1_000_000),)


def relu_mean() -> Workload:
    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.mean(torch.relu(x) + torch.relu(y))

    return function, (torch.randn(1_000_000), torch.randn(1_000_000))


def rms_norm() -> Workload:
    def function(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x = x + residual
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    return function, (torch.randn(1024, 2048), torch.randn(1024, 2048), torch.randn(2048))


def rotary() -> Workload:
    def function(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return function, (torch.randn(1, 16, 1024, 128), torch.randn(1024, 128), torch.randn(1024, 128))


def swiglu() -> Workload:
    def function(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    return function, (torch.randn(512, 8192),)


def cross_entropy() -> Workload:
    return torch.nn.CrossEntropyLoss(), (torch.randn(256, 32_000), torch.randint(32_000, (256,)))


def adam_step() -> Workload:
    """It returns new tensors, since an exported graph can't write to its inputs."""

    def function(weight: torch.Tensor, gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor) -> Any:
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square.abs() + 0.001 * gradient * gradient
        return weight * (1 - 1e-5) - 1e-3 * mean / (square.sqrt() + 1e-8), mean, square

    return function, tuple(torch.randn(1024, 1024) for _ in range(4))
