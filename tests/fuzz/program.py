"""A fuzzer's program as plain data: its inputs, its statements and the ways in which it is to be compiled."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum

import torch

NAMESPACE = {"torch": torch, "F": torch.nn.functional, "inf": float("inf"), "nan": float("nan")}


class Freedom(Enum):
    """How far a right implementation of a statement may be from eager's."""

    NONE = 0
    SIGN_OF_ZERO = 1  # which of two equal zeros a maximum picks
    ROUNDING = 2
    NON_FINITE = 3  # rounding, and what becomes of an infinite or NaN operand, on which eager's own kernels differ


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shapes: tuple  # one for each set of sizes at which the program is called
    values: str = "normal"  # or "quarters", which tie often, or "special", with NaN and infinities
    order: tuple | None = None  # the dimensions from outermost in memory to innermost
    step: int = 1  # between neighbours along the innermost dimension
    gap: int = 0  # unused elements after each innermost row
    scale: float = 1.0


@dataclass(frozen=True)
class Statement:
    target: str
    expression: str
    freedom: Freedom = Freedom.NONE
    writes: bool = False

    @property
    def operands(self):
        return list(dict.fromkeys(re.findall(r"\b[xv]\d+\b", self.expression)))


@dataclass(frozen=True)
class Program:
    inputs: tuple
    statements: tuple
    outputs: tuple
    seed: int = 0
    threads: int = 1
    options: dict = field(default_factory=dict)  # of lampwork.compile

    @property
    def source(self):
        lines = [f"def program({', '.join(x.name for x in self.inputs)}):"]
        lines += [f"    {statement.target} = {statement.expression}" for statement in self.statements]
        return "\n".join([*lines, f"    return [{', '.join(self.outputs)}]\n"])

    def function(self):
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def pruned(self):
        """Without what no output needs. Any write may be seen through a view, so writes stay."""
        needed, kept = set(self.outputs), []
        for statement in reversed(self.statements):
            if statement.writes or statement.target in needed:
                needed.update(statement.operands)
                kept.insert(0, statement)
        return replace(self, inputs=tuple(x for x in self.inputs if x.name in needed), statements=tuple(kept))

    def __str__(self):
        settings = f"seed={self.seed}, threads={self.threads}, options={self.options}"
        return "\n".join([*[f"# {line}" for line in (*self.inputs, settings)], self.source])


def random_values(spec, count, generator):
    dtype = getattr(torch, spec.dtype)
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.6
    if dtype.is_floating_point:
        values = torch.randn(count, generator=generator, dtype=torch.float64)
        values = (values * 4).round() / 4 if spec.values == "quarters" else values
        values *= spec.scale
        special = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0, 60.0, -60.0]
    else:
        values = torch.randint(-20 if dtype.is_signed else 0, 21, (count,), generator=generator)
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0]
    if spec.values == "special" and count:
        places = torch.randint(count, (min(1 + count // 8, 6),), generator=generator)
        picks = torch.randint(len(special), places.shape, generator=generator)
        values[places] = torch.tensor(special, dtype=values.dtype)[picks]
    return values.to(dtype)


def make_input(spec, sizes, generator, place=torch.clone):
    """The tensor, and the flat buffer under it, whose first and last elements are the tensor's."""
    shape, strides, stride = spec.shapes[sizes], {}, spec.step
    for dim in reversed(spec.order or range(len(shape))):
        strides[dim] = stride
        stride = stride * max(shape[dim], 1) + (spec.gap if len(strides) == 1 else 0)
    span = 0 if 0 in shape else 1 + sum((shape[dim] - 1) * stride for dim, stride in strides.items())
    buffer = place(random_values(spec, span, generator))
    return buffer.as_strided(shape, [strides[dim] for dim in range(len(shape))]).detach(), buffer


def make_inputs(program, sizes, call, place=torch.clone):
    """Each input's values depend on its name alone, so that they stay as the program shrinks."""
    seeds = [program.seed * 1_000_003 + int(spec.name[1:]) * 101 + call for spec in program.inputs]
    pairs = [make_input(x, sizes, torch.Generator().manual_seed(seed), place) for x, seed in zip(program.inputs, seeds)]
    return [tensor for tensor, _ in pairs], [buffer for _, buffer in pairs]
