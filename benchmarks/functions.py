"""Small memory-bound functions, as targets of `lampwork bench`."""

from collections.abc import Callable

import torch

Workload = tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]


def sin_cos() -> Workload:
    def function(x: torch.Tensor) -> torch.Tensor:
        return torch.sin(x) ** 2 + torch.cos(x) ** 2

    return function, (torch.randn(1_000_000),)


def relu_mean() -> Workload:
    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.mean(torch.relu(x) + torch.relu(y))

    return function, (torch.randn(1_000_000), torch.randn(1_000_000))
