"""Takes the CPU's share out of a GPU's training step, so that a CUDA graph can hold the rest.

An optimizer counts its steps in CPU tensors, and works out its rates in Python. The rates go to the GPU together,
before the program. The counters are written after it, once no check can fail.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lampwork.capture.gradients.sizes import symbols_in
from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.nodes import ancestors, aten, call, copy_into, is_number, is_random, is_write, placeholder
from lampwork.graph.normal_form import NormalForm, TensorSpec, annotate, spec_of, tensor_spec
from lampwork.ir.index import symbols
from lampwork.pipeline import compile_graph
from lampwork.settings import Settings

Program = Callable[..., Sequence[Any]]
Kind = tuple[torch.dtype, torch.dtype, torch.device]  # of a transfer: from which type, and to which type and device


def without_host_work(form: NormalForm, build: Callable[[NormalForm], Program]) -> Program:
    nodes, inputs = list(form.graph.nodes), list(form.graph.find_nodes(op="placeholder"))
    writes = [node for node in nodes if is_write(node) and all(map(_is_plain_cpu_work, ancestors([node])))]
    transfers = {node: kind for node in nodes if (kind := _transfer(node))}
    if not (writes or transfers) or any(node.target in LATE_STEPS for node in nodes) or any(w.users for w in writes):
        return build(form)

    sent: dict[Kind, dict[fx.Node, None]] = {}
    for node, kind in transfers.items():
        sent.setdefault(kind, {})[node.all_input_nodes[0]] = None
    only_for_writes = set(writes)
    for node in reversed(nodes):
        if node.op != "placeholder" and node.users and only_for_writes.issuperset(node.users):
            only_for_writes.add(node)
    on_device = [node for node in nodes if node.op != "placeholder" and node not in only_for_writes]
    device_graph, taken = _device_part(inputs, on_device, transfers, sent)
    run = build(NormalForm(device_graph, form.constants))
    counted = ancestors(writes)
    counters = [at for at, node in enumerate(inputs) if node in counted]
    count = compile_graph(NormalForm(_host_part(sorted(counted)), form.constants), Settings(), check_inputs=False).run
    parcels = [([*map(inputs.index, sources)], dtype, device) for (_, dtype, device), sources in sent.items()]

    def step(*given: Any) -> Sequence[Any]:
        numbers = [
            torch.stack([given[at] for at in places]).to(dtype).to(device, non_blocking=True)
            for places, dtype, device in parcels
        ]
        results = run(*[given[at] for at in taken], *numbers)
        count(*[given[at] for at in counters])
        return results

    return step


def _is_plain_cpu_work(node: fx.Node) -> bool:
    spec = spec_of(node)
    is_small = isinstance(spec, TensorSpec) and spec.device.type == "cpu" and not spec.shape
    return is_small and (node.op != "call_function" or (hasattr(node.target, "_schema") and not is_random(node)))


def _transfer(node: fx.Node) -> Kind | None:
    """For a number that the call was given, on its way to another device."""
    if node.target is not aten._to_copy.default or (source := node.all_input_nodes[0]).op != "placeholder":
        return None
    spec = tensor_spec(node)
    goes_over = _is_plain_cpu_work(source) and spec.device.type != "cpu"
    return (tensor_spec(source).dtype, spec.dtype, spec.device) if goes_over else None


def _device_part(
    inputs: list[fx.Node], nodes: list[fx.Node], transfers: dict[fx.Node, Kind], sent: dict[Kind, dict[fx.Node, None]]
) -> tuple[fx.Graph, list[int]]:
    """Also gives the places of the inputs that it keeps. After those, it takes one vector of each kind."""
    read = {operand for node in nodes if node not in transfers for operand in node.all_input_nodes}
    sizes = {symbol for node in (*read, *nodes[:-1]) for symbol in symbols_in(spec_of(node))}
    taken = [
        at
        for at, node in enumerate(inputs)
        if node in read or (is_number(node) and not sizes.isdisjoint(symbols([spec_of(node)])))  # type: ignore[list-item]
    ]
    graph = fx.Graph()
    vectors: dict[Kind, fx.Node] = {}
    copies = {inputs[at]: placeholder(graph, inputs[at]) for at in taken}
    for kind, sources in sent.items():
        vectors[kind] = graph.placeholder(f"numbers_{len(vectors)}")
        annotate(vectors[kind], spec=TensorSpec((len(sources),), (1,), *kind[1:]))
    for node in nodes:
        if node in transfers:
            kind = transfers[node]
            place = list(sent[kind]).index(node.all_input_nodes[0])
            picked = call(graph, aten.select.int, (vectors[kind], 0, place), tensor_spec(node), node)
            copies[node] = call(graph, aten.clone.default, (picked,), tensor_spec(node), node)
        else:
            copy_into(graph, node, copies)
    return graph, taken


def _host_part(nodes: list[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        copy_into(graph, node, copies)
    graph.output(())
    return graph
