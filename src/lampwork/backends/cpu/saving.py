"""The sections that spare a load from compiling. Only the compiler that made them can use them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence

from lampwork.backends.cpu.backend import CpuBackend, CpuBlock
from lampwork.backends.cpu.blocks import schedule_block
from lampwork.backends.saving import CodeEntry, Place, Sections
from lampwork.codegen.cpu import protocol
from lampwork.codegen.cpu.target import PAIRED_DOTS, TARGET_NAMES, Target, host_target, runnable_targets, target_named
from lampwork.ir.graph import Graph
from lampwork.runtime import launching
from lampwork.runtime.code_store import object_codes, support_code
from lampwork.runtime.identity import compiler_digest
from lampwork.runtime.loader import Function, Library, ObjectCode, with_support
from lampwork.runtime.native import NativeProgram
from lampwork.runtime.plan import CpuPlan
from lampwork.runtime.stopwatch import Stopwatch


def pack(blocks: Mapping[Place, tuple[Graph, CpuBlock]], targets: Sequence[str]) -> list[tuple[CodeEntry, Sections]]:
    graphs = {number: graph for (number, _), (graph, _) in blocks.items()}
    plans = {number: block.plan for (number, _), (_, block) in blocks.items()}
    if any(block.target.has_paired_dots for _, block in blocks.values()) and host_target().name in targets:
        targets = [*dict.fromkeys([*targets, PAIRED_DOTS])]
    entry = {"system": "any", "compiler": compiler_digest()}
    return [({"target": name} | entry, sections_for(graphs, name, plans)) for name in targets if name in TARGET_NAMES]


def sections_for(graphs: Mapping[int, Graph], name: str, plans: Mapping[int, CpuPlan] | None = None) -> Sections:
    """One target's. `plans` are those that the graphs run by now."""
    target = host_target(name) if name in runnable_targets() else target_named(name)
    sections, objects = {}, [support_code(entry, target) for entry in protocol.ENTRIES]
    for number, graph in graphs.items():
        plan, kernels = (plans and _as_it_runs(plans[number], target)) or _compiled(graph, target)
        sections[f"code/{name}/plan/{number}"] = plan.encode()
        objects += kernels
    index, content = {}, bytearray()
    for code in with_support(objects, lambda wanted: support_code(wanted, target)):
        index[code.name] = [len(content), len(content) + len(code.code), code.imports]
        content += code.code
    return sections | {f"code/{name}/index": json.dumps(index).encode(), f"code/{name}/objects": bytes(content)}


def objects_in(section: Callable[[str], bytes], target: str) -> dict[str, ObjectCode]:
    content = section(f"code/{target}/objects")
    return {
        name: ObjectCode(name, content[start:end], tuple(imports))
        for name, (start, end, imports) in json.loads(section(f"code/{target}/index")).items()
    }


def _as_it_runs(plan: CpuPlan, target: Target) -> tuple[CpuPlan, list[ObjectCode]] | None:
    """This keeps what autotuning chose. None if the plan is for another target, or its code has left the cache."""
    kernels = object_codes([*dict.fromkeys(plan.kernels)], target, None)
    return None if kernels is None else (plan, kernels)


def _compiled(graph: Graph, target: Target) -> tuple[CpuPlan, list[ObjectCode]]:
    scheduled = schedule_block(graph, target)
    return scheduled.plan, object_codes([*scheduled.launches], target, scheduled.emit) or []


def usable_target(code: Sequence[CodeEntry]) -> str | None:
    """The best target whose saved code runs here."""
    ours = {c["target"] for c in code if c["compiler"] == compiler_digest()}
    return next((target for target in reversed(runnable_targets()) if target in ours), None)


def unpack(
    places: Sequence[Place], code: Sequence[CodeEntry], section: Callable[[str], bytes], threads: int | None
) -> Callable[[Place], CpuBlock] | None:
    if (target := usable_target(code)) is None:
        return None
    objects = objects_in(section, target)
    launching.offer(objects)

    @functools.cache
    def link(place: Place) -> CpuBlock:
        """When the block is first needed. It takes a millisecond or two."""
        plan = CpuPlan.decode(section(f"code/{target}/plan/{place[0]}"))
        library = Library(with_support([objects[name] for name in plan.kernels], objects.__getitem__))
        native = NativeProgram(plan, {name: Function(library, name) for name in plan.kernels})
        return CpuBlock(native, target_named(target), threads=threads)

    return link


def rebuild(graphs: Sequence[tuple[Graph, str]], threads: int | None) -> list[CpuBlock]:
    backend = CpuBackend(None, autotunes=False)
    return [backend.compile_graph(graph, Stopwatch(), threads) for graph, _ in graphs]
