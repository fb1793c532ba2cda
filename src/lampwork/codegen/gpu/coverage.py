"""Which nodes of the tensor graph have no Triton kernel. An operator that lowers to one runs in PyTorch."""

from __future__ import annotations

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType

LEFT_TO_A_LIBRARY = "on a GPU it is left to"
_LIBRARIES: dict[type, str] = {ir.Matmul: "cuBLAS", ir.Convolution: "cuDNN", ir.Attention: "PyTorch's fused kernels"}
_INTEGERS = (DType.int32, DType.int64)
# The atomic maximum of floats would drop NaN, and there is no atomic product.
_ATOMIC = {"add": (*_INTEGERS, DType.float32, DType.float64), "maximum": _INTEGERS, "minimum": _INTEGERS}


def left_to(kind: type) -> str:
    return f"{LEFT_TO_A_LIBRARY} {_LIBRARIES[kind]}"


def refusal(node: ir.Node) -> str | None:
    if type(node.op) in _LIBRARIES:
        return left_to(type(node.op))
    if isinstance(node.op, ir.Loop):
        return "a GPU's kernels are not launched in loops"
    if isinstance(node.op, ir.Order):
        return f"{LEFT_TO_A_LIBRARY} PyTorch's sorting kernels"
    if isinstance(node.op, ir.RowSums):
        return f"{LEFT_TO_A_LIBRARY} PyTorch's kernel for bags"
    if isinstance(node.op, ir.Quantise | ir.IntegerMatmul):
        return "only a CPU multiplies in integers"
    if isinstance(node.op, ir.Scatter) and node.op.combiner and node.dtype not in _ATOMIC.get(node.op.combiner, ()):
        return f"a GPU has no atomic {node.op.combiner} of {node.dtype.name}"
    return None
