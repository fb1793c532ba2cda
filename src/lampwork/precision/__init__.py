"""Rewrites the matmuls and convolutions of a graph in normal form to a lower precision."""

from lampwork.precision.halves import narrow_products
from lampwork.precision.integers import quantise_weights

__all__ = ["narrow_products", "quantise_weights"]
