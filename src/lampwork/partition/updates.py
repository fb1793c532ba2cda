"""Has PyTorch write to a part of a large tensor in place, where no one block can.

In normal form each such write makes a new tensor. Within a block the scheduler turns that back into a write. But one
that PyTorch runs, or whose tensor comes from an earlier step, would copy all of it, in every lap of a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from lampwork import _torch
from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.normal_form import TensorSpec, spec_of, tensor_spec
from lampwork.ir.index import dense_strides, estimate, product
from lampwork.lowering import lowering_of
from lampwork.partition.editing import add_blank, add_call
from lampwork.partition.effects import computes, is_opaque, storage_of

_aten = torch.ops.aten
_COPY = _aten.copy_.default
_VIEWS: dict[Any, Any] = {
    _aten.slice_scatter.default: _aten.slice.Tensor,
    _aten.select_scatter.default: _aten.select.int,
    _aten.diagonal_scatter.default: _aten.diagonal.default,
}
_IN_PLACE: dict[Any, Any] = {
    getattr(getattr(_aten, name), overload): getattr(getattr(_aten, f"{name}_"), overload)
    for name, overloads in {
        "copy": "default",
        "index_put": "default",
        "index_add": "default",
        "index_copy": "default",
        "index_fill": "int_Scalar int_Tensor",
        "scatter": "src value",
        "scatter_add": "default",
    }.items()
    for overload in overloads.split()
}
_FEW_ELEMENTS = 1 << 15  # copying these takes about as long as the calls that would replace it
_FEWEST_STEPS, _MOST_IN_A_STEP = 3, 4
REASON = "it writes in place, between other calls of PyTorch's"


@dataclass(frozen=True, slots=True)
class _Update:
    """`out[a:b, t] = x` is a scatter into `out` of a scatter into `out[a:b]` of a copy of `x`."""

    nodes: list[fx.Node]  # outermost first
    op: Any  # which makes the innermost write. None if that stores what is already there, as the end of a `+=` does
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def result(self) -> fx.Node:
        return self.nodes[0]

    @property
    def base(self) -> fx.Node:
        return self.result.all_input_nodes[0]

    @property
    def operands(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg((self.args, dict(self.kwargs)), found.append)
        return found


def is_update(node: fx.Node) -> bool:
    """Of a tensor that is large enough for it to matter, or may become so."""
    if node.target not in _VIEWS and (node.target not in _IN_PLACE or node.target is _aten.copy.default):
        return False
    spec = spec_of(node)
    if not isinstance(spec, TensorSpec) or spec.device.type != "cpu" or spec != spec_of(node.all_input_nodes[0]):
        return False
    return type(count := product(spec.shape)) is not int or count >= _FEW_ELEMENTS


def write_in_place(
    graph: fx.Graph, steps: Mapping[fx.Node, int], left: Container[fx.Node], writes: list[fx.Node]
) -> set[fx.Node] | None:
    """Rewrites the graph, and gives the blank tensors that it added. None if nothing was worth rewriting.

    `steps` numbers the step that each operator is in, `left` are PyTorch's, and `writes` the final ones to inputs.
    """
    blanks: set[fx.Node] = set()
    has_changed = False
    for run in _runs(graph):
        nodes = [node for update in run for node in update.nodes]
        is_left, spread = any(node in left for node in nodes), {steps.get(node) for node in nodes}
        if write := _write_that_only_needs(run, writes):
            if is_left or spread != {steps.get(write)}:
                _write_to_input(run, write)
                writes.remove(write)
                has_changed = True
        elif (is_left and len(nodes) > 1) or _FEWEST_STEPS <= len(spread) >= len(run) / _MOST_IN_A_STEP:
            blanks.add(_write_to_a_copy(run))
            has_changed = True
    return blanks if has_changed else None


def _runs(graph: fx.Graph) -> list[list[_Update]]:
    """Of updates that could each take over the tensor of the one before."""
    position = {node: at for at, node in enumerate(graph.nodes)}
    inner: set[fx.Node] = set()
    updates: list[_Update] = []
    for node in reversed(position):
        if node not in inner and is_update(node) and _is_of_a_part(update := _parse(node)):
            updates.append(update)
            inner.update(update.nodes)
    runs: list[list[_Update]] = []
    ending: dict[fx.Node, list[_Update]] = {}
    for update in reversed(updates):
        run = ending.pop(update.base, None)
        readers = [reader for reader in _readers(update.base) if reader not in update.nodes] if run else []
        if run is None or any(position[node] > position[update.result] or _may_keep(node) for node in readers):
            runs.append(run := [])
        run.append(update)
        ending[update.result] = run
    return runs


def _parse(node: fx.Node) -> _Update:
    nodes = [node]
    while node.target in _VIEWS:
        patch: Any = node.args[1]
        is_nested = (patch.target in _VIEWS or patch.target in _IN_PLACE) and len(patch.users) == 1
        if not (is_nested and _is_part_written_by(patch.args[0], node)):
            return _Update(nodes, _COPY, (patch,), {})
        nodes.append(node := patch)
    if node.target is _aten.copy.default and _are_same_view(*node.args[:2]):
        return _Update(nodes, None, (), {})
    return _Update(nodes, _IN_PLACE[node.target], node.args[1:], node.kwargs)


def _is_part_written_by(view: fx.Node, scatter: fx.Node) -> bool:
    is_same = view.args == (scatter.args[0], *scatter.args[2:]) and view.kwargs == scatter.kwargs
    return view.target is _VIEWS[scatter.target] and is_same


def _are_same_view(first: Any, second: Any) -> bool:
    if first is second or not isinstance(second, fx.Node) or first.target not in _VIEWS.values():
        return first is second
    is_same_step = (first.target, first.args[1:], first.kwargs) == (second.target, second.args[1:], second.kwargs)
    return is_same_step and _are_same_view(first.args[0], second.args[0])


def _is_of_a_part(update: _Update) -> bool:
    """Writing most of a tensor in place would save little, and part it from the kernels around it."""
    scatters = [node for node in update.nodes if node.target in _VIEWS]
    patches: list[Any] = [spec_of(node.args[1]) for node in scatters]  # type: ignore[arg-type]
    if any(node.kwargs for node in scatters) or not all(isinstance(patch, TensorSpec) for patch in patches):
        return False
    whole = product(tensor_spec(update.result).shape)
    return update.op is not _COPY or type(whole) is not int or 2 * estimate(product(patches[-1].shape)) <= whole


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Of a tensor or of any view of it. The graph's output is one."""
    for user in node.users:
        is_view = user.op != "output" and user.target not in LATE_STEPS and not computes(user)
        yield from _readers(user) if is_view else [user]


def _may_keep(reader: fx.Node) -> bool:
    """Whether its result may share an operand's memory without saying so."""
    if reader.target in LATE_STEPS:
        return False
    if is_opaque(reader):
        return True
    op: Any = reader.target
    return lowering_of(op) is None and op.has_kernel_for_dispatch_key(_torch.DispatchKey.CompositeImplicitAutograd)


def _write_that_only_needs(run: list[_Update], writes: list[fx.Node]) -> fx.Node | None:
    """The final write of the run's result to its first tensor, if that can be left out and the run made then instead.

    It can't if an update may raise, as nothing could take back those before it.
    """
    target, last = run[0].base, run[-1].result
    write = next((write for write in writes if write.args[:2] == (target, last)), None)
    if write is None or len(last.users) > 1 or any(update.op not in (_COPY, None) for update in run):
        return None
    if any(storage_of(other.all_input_nodes[-1]) is target for other in writes):
        return None
    for update in run[1:]:
        if set(_readers(update.base)) - {*update.nodes} or update.base in map(storage_of, update.operands):
            return None
    return write


def _write_to_input(run: list[_Update], write: fx.Node) -> None:
    target = run[0].base
    for update in run:
        with write.graph.inserting_before(update.result):
            update = _with_copies(update, lambda storage: storage.op == "placeholder")
        with write.graph.inserting_before(write):
            _make(update, target)
    write.graph.erase_node(write)
    for update in reversed(run):
        _erase(update)


def _write_to_a_copy(run: list[_Update]) -> fx.Node:
    """The copy is allocated here, so that its strides are sure to be those that the blocks expect."""
    first = run[0].result
    with first.graph.inserting_before(first):
        buffer = add_blank(first, run[0].base)
        add_call(first, spec_of(buffer), _COPY, buffer, run[0].base)
    for update in run:
        with first.graph.inserting_before(update.result):
            current = _parse(update.result)  # its operands may have been results of the updates before it
            _make(_with_copies(current, lambda storage: storage is buffer), buffer)
        update.result.replace_all_uses_with(buffer)
        _erase(update)
    return buffer


def _with_copies(update: _Update, is_written: Callable[[fx.Node], bool]) -> _Update:
    """Of the operands that lie in a tensor which is being written."""

    def safe(operand: fx.Node) -> fx.Node:
        if not isinstance(spec := spec_of(operand), TensorSpec) or not is_written(storage_of(operand)):
            return operand
        dense = replace(spec, strides=dense_strides(spec.shape))
        return add_call(update.result, dense, _aten.clone.default, operand, memory_format=torch.contiguous_format)

    args, kwargs = fx.map_arg((update.args, dict(update.kwargs)), safe)
    return replace(update, args=args, kwargs=kwargs)


def _make(update: _Update, target: fx.Node) -> None:
    if update.op is None:
        return
    for node in update.nodes:
        if node.target in _VIEWS:
            target = add_call(node, _part_of(tensor_spec(target), node), _VIEWS[node.target], target, *node.args[2:])
    add_call(update.result, spec_of(target), update.op, target, *update.args, **update.kwargs)


def _part_of(whole: TensorSpec, scatter: fx.Node) -> TensorSpec:
    """The layout of the view that it writes to."""
    patch: Any = scatter.args[1]
    place: list[Any] = [spec_of(given) if isinstance(given, fx.Node) else given for given in scatter.args[2:]]
    strides, rank = list(whole.strides), len(whole.shape)
    if scatter.target is _aten.select_scatter.default:
        del strides[place[0]]
    elif scatter.target is _aten.slice_scatter.default:
        strides[place[0] if place else 0] *= place[3] if len(place) > 3 else 1
    else:
        crossed = [dim % rank for dim in [*place, *[0, 0, 1][len(place) :]][1:]]
        strides = [*[at for dim, at in enumerate(strides) if dim not in crossed], sum(strides[dim] for dim in crossed)]
    return replace(whole, shape=tensor_spec(patch).shape, strides=tuple(strides))


def _erase(update: _Update) -> None:
    """With the views that only it used."""

    def erase(node: fx.Node) -> None:
        views = [operand for operand in node.all_input_nodes if operand.target in _VIEWS.values()]
        node.graph.erase_node(node)
        for view in [view for view in views if not view.users]:
            erase(view)

    for node in update.nodes:
        erase(node)
