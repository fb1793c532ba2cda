"""Numbers that no input gives: a program learns them as it runs, and checks what the capture assumed about them.

In a graph they are calls of the three functions here, which PyTorch can also run. One that defines an integer has its
symbol for a spec. It comes, with the checks on that symbol, before every node that uses the symbol.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from lampwork.errors import CheckFailed
from lampwork.ir.index import Index, variables
from lampwork.program.numbers import FUNCTIONS

# The first letter of a symbol's name says where its value comes from.
GIVEN = "s"  # the inputs, by way of the guards
MEASURED = "m"  # a result for which there is no shape rule. Like an input's size, it is checked to be at least 2
SELECTED = "n"  # a result whose size depends on data, and so may be 0 or 1
CALCULATED = "c"  # Python's arithmetic on those, or the element of a tensor
UNGUARDED = "u"  # Dynamo, if it may be 0. Our own guards keep every size above 1, unless it is from data

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


def measure(tensor: torch.Tensor, dim: int, is_stride: bool) -> int:
    return tensor.stride(dim) if is_stride else tensor.size(dim)


def calculate(function: str, *operands: Any) -> Any:
    """The operands are numbers, or else it is "int" of what an operator gave."""
    return FUNCTIONS[function](*operands)


def require(number: Any, relation: str, label: int) -> None:
    """Stops the program unless the number has that relation to zero."""
    if not _RELATIONS[relation](number, 0):
        raise CheckFailed(label)


LATE_STEPS = (measure, calculate, require)


def is_late(size: Index) -> bool:
    return any(variable.name[0] in (MEASURED, SELECTED, CALCULATED) for variable in variables(size))


def is_from_data(size: Index) -> bool:
    """Such a size stays symbolic at 0 and 1. A model may have so many that no set of versions could cover them."""
    return any(variable.name[0] in (SELECTED, CALCULATED) for variable in variables(size))
