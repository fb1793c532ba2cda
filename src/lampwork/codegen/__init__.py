"""Machine code from scheduled kernels."""
