"""The derivatives for which PyTorch has one formula in eager and another under a tracer.

Eager looks at values to choose or to refuse, and a tracer can't. Hooks on the nodes make those choices with operators.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lampwork import _torch

_PHASE = "The loss depends on the phase of complex eigenvectors, which is arbitrary, so it is ill-defined."


def follow_eager_formulas(results: Iterable[Any]) -> None:
    """For the autograd graph behind the results, which must be ours and about to be traced."""
    pending, seen = [result.grad_fn for result in results if isinstance(result, Tensor)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if node.name() in _CORRECTIONS:
                node.register_hook(_correct)


def _correct(gradients: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, ...]:
    node: Any = _torch.current_autograd_node()
    if gradients[0] is None or not gradients[0].numel():
        return gradients
    return (_CORRECTIONS[node.name()](node, gradients[0], *tangents).to(gradients[0].dtype),)


# Without a zero, eager divides by each factor, so a product that is NaN or has overflowed spoils every gradient.


def _product(node: Any, traced: Tensor, tangent: Tensor) -> Tensor:
    x, result = node._saved_self, node._saved_result
    if not x.dim():
        return traced
    gradient = _scaled_quotient(tangent, result, x, traced)
    # With two zeros the gradient is zero, but its own derivative needn't be.
    return gradient if torch.is_grad_enabled() else torch.where((x == 0).sum() > 1, 0, gradient)


def _product_along(node: Any, traced: Tensor, tangent: Tensor) -> Tensor:
    x, result = node._saved_self, node._saved_result
    if not x.dim():
        return traced
    if not node._saved_keepdim:
        tangent, result = tangent.unsqueeze(_dim(node)), result.unsqueeze(_dim(node))
    return _scaled_quotient(tangent, result, x, traced)


def _scaled_quotient(tangent: Tensor, result: Tensor, x: Tensor, traced: Tensor) -> Tensor:
    return torch.where((x == 0).any(), traced, tangent * (result / _without_zeros(x)).conj())


def _running_product(node: Any, traced: Tensor, tangent: Tensor) -> Tensor:
    x, dim = node._saved_self, _dim(node)
    if not x.dim() or x.size(dim) == 1:
        return traced
    sums = (tangent * node._saved_result.conj()).flip(dim).cumsum(dim).flip(dim)
    return torch.where((x == 0).any(), traced, sums / _without_zeros(x).conj())


def _without_zeros(x: Tensor) -> Tensor:
    """A quotient that is not chosen would still put its NaN into the next derivative."""
    return x.masked_fill(x == 0, 1)


def _dim(node: Any) -> int:
    return ctypes.c_long(node._saved_dim).value  # it comes as an unsigned long, which on Windows has 32 bits


def _eigenvectors(node: Any, traced: Tensor, of_values: Tensor | None, of_vectors: Tensor | None) -> Tensor:
    """Eager refuses a loss that turns with their phase. A functional graph can assert only on a CPU."""
    if of_vectors is None or not of_vectors.is_complex() or not traced.is_cpu:
        return traced
    turning = (node._saved_eigenvectors.conj() * of_vectors).sum(-2).imag
    checked: Tensor = torch.ops.aten._functional_assert_async.msg((turning.abs() <= 1e-2).all(), _PHASE, traced)
    return checked


_CORRECTIONS: dict[str, Callable[..., Tensor]] = {
    "ProdBackward0": _product,
    "ProdBackward1": _product_along,
    "CumprodBackward0": _running_product,
    "LinalgEigBackward0": _eigenvectors,
    "LinalgEighBackward0": _eigenvectors,
}
