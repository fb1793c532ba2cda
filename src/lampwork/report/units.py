"""The things that a program runs, one after another: our kernels, PyTorch's operators and engines."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import fx

from lampwork.backends.interface import CompiledBlock, KernelView
from lampwork.graph.nodes import is_view
from lampwork.graph.normal_form import origin_of
from lampwork.graph.repeat import Repeat
from lampwork.ir.graph import Graph, Loop
from lampwork.ir.index import Symbol
from lampwork.ir.loops import IntegerProduct
from lampwork.ir.origin import Origin
from lampwork.partition import Partition, TorchCall
from lampwork.schedule.integers import quantises
from lampwork.schedule.kernels import Launch

_OPERATORS_NAMED = 3
_NOISE = re.compile(r"^_?(native_|scaled_dot_product_flash_)?|_legit\w*|_for_cpu")


@dataclass(slots=True, eq=False)
class Unit:
    kind: Literal["kernel", "torch", "engine"]
    name: str  # shared by the kernels that have the same operators and code
    nodes: list[fx.Node]
    step: int  # which of the program's steps it is part of
    position: int | None = None  # in the plan of a CPU block
    launch: Launch | None = None
    listings: Callable[[], dict[str, str]] = dict  # its code, by language
    reason: str = ""  # why PyTorch runs it
    loops: Sequence[Loop] = ()  # those that it is in
    # Filled in by a report.
    laps: int = 1  # how often those loops launch it
    seconds: float | None = None
    flops: int = 0
    bytes: int = 0

    @property
    def is_integer(self) -> bool:
        return self.launch is not None and isinstance(self.launch.kernel.core, IntegerProduct)

    @property
    def origins(self) -> list[Origin]:
        return [origin for node in self.nodes if (origin := origin_of(node))]


@dataclass(slots=True)
class Units:
    """Those of one program."""

    all: list[Unit] = field(default_factory=list)
    # By the number of a step that is a block.
    backends: dict[int, str] = field(default_factory=dict)
    optimised: dict[int, Graph] = field(default_factory=dict)
    symbols: dict[int, Sequence[Symbol]] = field(default_factory=dict)


def operator_name(node: fx.Node) -> str:
    """Without its namespace and overload."""
    if isinstance(node.target, Repeat):
        return "loop"
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def units_of(partition: Partition, blocks: Sequence[CompiledBlock]) -> Units:
    graph, steps, compiled_blocks = partition.graph, partition.steps, iter(blocks)
    left = {step.node for step in steps if isinstance(step, TorchCall)}
    by_origin = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op.startswith("call_") and node not in left and operator_name(node) != "getitem" and not is_view(node):
            by_origin[origin_of(node)].append(node)

    def kernel(view: KernelView, step: int) -> Unit:
        nodes = sorted(node for origin in view.origins for node in by_origin[origin])
        name = _name(nodes, view.function, view.launch)
        return Unit("kernel", name, nodes, step, view.position, view.launch, view.listings, loops=view.loops)

    units = Units()
    for number, step in enumerate(steps):
        if isinstance(step, TorchCall):
            if step.computes:
                name = str(step.node.target) if hasattr(step.node.target, "_schema") else operator_name(step.node)
                units.all.append(Unit("torch", name, [step.node], number, reason=step.reason))
            continue
        compiled = next(compiled_blocks, None)  # a dry run has none
        units.backends[number] = compiled.name if compiled else "planned"
        if compiled and (inspection := compiled.inspect(step.graph)):
            units.optimised[number], units.symbols[number] = inspection.optimised, compiled.symbols
            units.all += [kernel(view, number) for view in inspection.kernels]
        else:
            units.all.append(Unit("engine", units.backends[number], list(step.operators), number))
    return units


def _name(nodes: Iterable[fx.Node], function: str, launch: Launch | None) -> str:
    """Such as `addmm_gelu_3fa2`, which ends as the name of its function does."""
    operators = list(dict.fromkeys(_NOISE.sub("", operator_name(node)) for node in nodes))
    # An integer product is two kernels, and comes between two scalings.
    if launch and isinstance(launch.kernel.core, IntegerProduct):
        operators = ["integer_linear", *[name for name in operators if name not in ("integer_linear", "mul")]]
    elif launch and any(quantises(stage.statements) for stage in launch.kernel.stages):
        operators = [*[name for name in operators if name not in ("integer_linear", "mul")][:2], "quantise"]
    more = ["etc"] * (len(operators) > _OPERATORS_NAMED)
    return "_".join([*(operators[:_OPERATORS_NAMED] or ["copy"]), *more, function[-4:]])
