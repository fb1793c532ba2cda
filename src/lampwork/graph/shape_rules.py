"""The table of shape rules, which give the sizes of an operator's results as formulas. Each is beside its lowering.

A rule takes a `ShapeEnv`, the operator's positional arguments with defaults filled in, and any of `KEYWORDS`. Tensors
arrive as specs. It gives a shape, or a tuple with one for each result, where None stands for sizes that never change.
It must also test every condition that PyTorch puts on the operands' sizes, since a later call gets no other check
before the kernels run.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lampwork.graph.normal_form import TensorSpec
from lampwork.ir.index import Index

Dims = Sequence[Index]
ShapeRule = Callable[..., Any]
_AnyRule = TypeVar("_AnyRule", bound=ShapeRule)

KEYWORDS = ("attn_mask", "dim", "keepdim", "output_size", "size", "sorter")  # those that bear on a shape
SHAPE_RULES: dict[str, ShapeRule] = {}  # by name, with the namespace outside ATen: "torchvision::nms"
_REDUCTIONS = frozenset(
    """sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp aminmax
    _is_any_true _is_all_true linalg_vector_norm norm count_nonzero median nanmedian mode kthvalue""".split()  # noqa: SIM905
)


class NoRule(Exception):
    """No formula gives this call's sizes."""


def assume(condition: object) -> None:
    if not condition:
        raise NoRule


class ShapeEnv(ABC):
    """Compares sizes. Each outcome that a rule relies on is guarded or checked."""

    @abstractmethod
    def test(self, relation: str, left: Index, right: Index) -> bool:
        """`relation` is named as in the `operator` module."""

    @abstractmethod
    def value(self, size: Any) -> int:
        """In this call. Nothing guards it."""

    @abstractmethod
    def usual_value(self, size: Index) -> int:
        """In this call, had each size that depends on data been large, and unlike any other."""

    @abstractmethod
    def simplify(self, size: Index) -> Index: ...

    @abstractmethod
    def pin(self, *sizes: Index) -> None: ...

    @abstractmethod
    def pin_settings(self, *numbers: Index) -> None:
        """For those that our kernels need fixed, such as `groups`. If one keeps changing, PyTorch runs the operator."""

    def pin_shapes(self, *operands: Any) -> None:
        self.pin(*[size for operand in operands if isinstance(operand, TensorSpec) for size in operand.shape])

    def same(self, shape: Dims, *others: Dims | TensorSpec | None) -> list[Index]:
        for other in others:
            if other is not None:
                sizes = other.shape if isinstance(other, TensorSpec) else other
                assume(len(shape) == len(sizes) and all(self.test("eq", a, b) for a, b in zip(shape, sizes)))
        return list(shape)

    def within(self, shape: Dims, limits: Dims) -> None:
        assume(all(self.test("le", size, limit) for size, limit in zip(shape, limits)))

    def broadcast(self, *shapes: Dims) -> list[Index]:
        result: list[Index] = []
        for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            sizes = [size for size in column if size != 1]
            if len(set(map(self.value, sizes))) > 1:  # a size that depends on data may be 1
                sizes = [size for size in sizes if self.test("ne", size, 1)]
            self.same(sizes[:-1], sizes[1:])
            result.append(sizes[0] if sizes else 1)
        return result[::-1]

    def expands(self, shape: Dims, *operands: Any) -> list[Index]:
        """The operands that are tensors broadcast to the shape."""
        return self.same(shape, self.broadcast(shape, *[x.shape for x in operands if isinstance(x, TensorSpec)]))


def shapes(names: str) -> Callable[[_AnyRule], _AnyRule]:
    """Registers a shape rule for every overload of the operators named."""

    def register(rule: _AnyRule) -> _AnyRule:
        SHAPE_RULES.update(dict.fromkeys(names.split(), rule))
        shape_rule_for.cache_clear()
        return rule

    return register


def name_of(op: Any) -> str:
    return str(op._schema.name.removeprefix("aten::"))


@functools.cache
def shape_rule_for(op: Any) -> ShapeRule | None:
    """Import `lampwork.lowering` first."""
    name, parameters = name_of(op), [a.name for a in op._schema.arguments if not a.kwarg_only]
    if name in SHAPE_RULES:
        return SHAPE_RULES[name]
    if torch.Tag.pointwise in op.tags:
        return pointwise
    if name in _REDUCTIONS and "other" not in parameters:
        return functools.partial(_reduced, len(op._schema.returns), parameters)
    return None


def pointwise(n: ShapeEnv, *args: Any) -> list[Index]:
    return n.broadcast(*[argument.shape for argument in args if isinstance(argument, TensorSpec)])


def like_first(n: ShapeEnv, x: TensorSpec, *rest: Any) -> list[Index]:
    return list(x.shape)


def resized(shape: Dims, dim: int, *sizes: Index) -> list[Index]:
    """With any number of sizes in place of one."""
    dim %= len(shape)
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def _reduced(results: int, parameters: list[str], n: ShapeEnv, x: TensorSpec, *rest: Any, **keywords: Any) -> Any:
    given = dict(zip(parameters[1:], rest)) | keywords
    dims = given.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    reduced = {dim % len(x.shape) for dim in dims}
    kept = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
    shape = kept if given.get("keepdim") else [size for dim, size in enumerate(x.shape) if dim not in reduced]
    return shape if results == 1 else (shape,) * results
