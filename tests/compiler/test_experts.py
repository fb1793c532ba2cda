"""Counts and grouped products, as mixtures of experts use them."""

import pytest
import torch

from agreeing import agrees


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histograms_with_values_on_their_edges(dtype):
    def values():
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.3, 0.7, 7])
        return (torch.cat([torch.arange(-40, 90) / 10, torch.arange(-40, 90) / 100, torch.randn(99), odd]).to(dtype),)

    agrees(lambda x: (x.histc(8, 0, 7), x.histc(100, -0.3, 0.7), x.view(5, -1).t().histc(1, -1, 1)), values, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, 50])
def test_grouped_products_with_empty_groups(rows, dtype):
    def operands(*chosen):
        sizes = torch.tensor(chosen)[torch.randint(len(chosen), (rows,))].bincount(minlength=6)
        return lambda: (torch.randn(rows, 32).to(dtype), torch.randn(6, 24, 32).to(dtype), sizes.cumsum(0).int())

    def product(x, weights, ends):
        return torch._grouped_mm(x, weights.transpose(1, 2), ends)

    agrees(product, operands(*range(6)), operands(0), operands(5), operands(1, 3))
