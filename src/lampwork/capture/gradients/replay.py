"""Gives a recorded call its backward pass, by running its graph again under autograd and recording what that does.

The first call's own autograd graph is the user's, with their hooks on it, so it is never probed. The graph's nodes
carry the marks `untracked` and `needs_no_history` of `capture.trace.TracedCall` in their `meta`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import fx

from lampwork import _torch, logs
from lampwork.capture.gradients.abstract import AbstractBackward, ForwardMode, real, standing_in, zeros
from lampwork.capture.gradients.eager_formulas import follow_eager_formulas
from lampwork.capture.gradients.joint import Joint
from lampwork.capture.gradients.layer_norm import LayerNormBackward
from lampwork.capture.gradients.pieces import Division, Piece
from lampwork.capture.gradients.plan import Derivative
from lampwork.capture.gradients.sizes import Sizes, at_sizes, is_size, symbol_nodes, symbols_in
from lampwork.capture.recorder import tensors_in
from lampwork.capture.symbolic.leaves import map_leaves
from lampwork.capture.symbolic.numbers import Computation, Fact, Numbers, Varying, spelling_of
from lampwork.capture.symbolic.stand_ins import IntNode
from lampwork.capture.trace import Inexpressible, LateFloat, Trace, TracedCall, TracedTensor, Underivable
from lampwork.errors import CheckFailed
from lampwork.graph.late_numbers import LATE_STEPS, calculate
from lampwork.graph.nodes import aten, copy_into, is_view, is_write, operand_of, placeholder
from lampwork.graph.normal_form import NormalForm, TensorSpec, annotate, notes, origin_of, spec_of, tensor_spec
from lampwork.graph.repeat import Repeat
from lampwork.graph.shape_rules import NoRule
from lampwork.ir.index import Symbol, dense_strides
from lampwork.program.rollback import without_random_draws

_T = TypeVar("_T")
_weakly: Any = _torch.WeakTensorRef


class NeedsFixedSizes(Exception):
    """A derivative has no symbolic form. The symbols that it met have been pinned, so another attempt gets further."""


def run_node(node: fx.Node, value_of: Callable[[fx.Node], Any], strides: Any = None) -> Any:
    """Runs one operator so that autograd follows it if and only if it did in eager."""
    op: Any = node.target
    operands: Any = fx.map_arg((node.args, node.kwargs), value_of)
    args, kwargs = operands
    if notes(node).new_history:
        return args[0].detach().requires_grad_()
    if notes(node).untracked:
        with torch.no_grad():
            result = op(*args, **kwargs)
        return fx.node.map_aggregate(result, torch.detach) if is_view(node) else result  # type: ignore[arg-type]
    if op is aten.copy.default:  # which has no derivative of its own
        result = args[0].new_empty_strided(args[0].shape, strides).copy_(args[0])
        with torch.set_grad_enabled(not notes(node).keeps_history):
            return result.copy_(args[1])
    return op(*args, **kwargs)


def _only_restrides(node: fx.Node) -> bool:
    """Whether it changes no more than the strides of dimensions of size 1, as pooling a channels-last image does."""
    if node.target is not aten.as_strided.default or notes(node).untracked or node.kwargs:
        return False
    old, new = tensor_spec(operand_of(node)), tensor_spec(node)
    keeps_offset = len(node.args) < 4 or node.args[3] is None
    same_steps = all(size == 1 or a == b for size, a, b in zip(old.shape, old.strides, new.strides))
    return keeps_offset and old.shape == new.shape and same_steps


def _restride(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    return _Restrided.apply(value_of(operand_of(node)), tensor_spec(node).strides)


class _Restrided(torch.autograd.Function):
    """PyTorch's derivative of `as_strided` writes through raw memory, which no graph in normal form can."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        return x.as_strided(x.shape, strides)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], None


def evaluate(
    graph: NormalForm,
    inputs: Sequence[Any],
    wanted: Sequence[fx.Node],
    read: Callable[[fx.Node, fx.Node, Any], Any],
    seen: Callable[[fx.Node, Any], None] | None = None,
    mode: ForwardMode | None = None,
    last: fx.Node | None = None,
) -> list[Any]:
    """Runs a graph in PyTorch as far as `last`, without its writes.

    `seen` is told each value. `read` is told a node, an operand and its value, and gives what the node gets for it.
    """
    nodes = [node for node in graph.graph.nodes if node.op != "output" and not is_write(node)]
    nodes = nodes if last is None else nodes[: nodes.index(last) + 1]
    last_reader = {operand: node for node in nodes for operand in (node, *node.all_input_nodes)}
    found, values = dict.fromkeys(wanted), dict(zip(nodes, inputs))
    sizes: dict[Any, Any] = {}

    def size(formula: Any) -> Any:
        if mode is None or type(formula) is int:
            return at_sizes(formula, sizes)
        return torch.SymInt(IntNode(mode.numbers, formula))

    with torch.enable_grad(), _torch.without_autocast(), mode or contextlib.nullcontext():
        for node in nodes:
            if mode is not None:
                mode.node = node
            operands = {operand: read(node, operand, values[operand]) for operand in node.all_input_nodes}
            if node.op == "get_attr":
                constant = graph.constants[node.target]
                is_rehearsal = mode is not None and isinstance(constant, torch.Generator)
                values[node] = constant.clone_state() if is_rehearsal else constant
            elif mode is not None and is_size(node):
                values[node] = size(spec_of(node))
            elif mode is not None and node.target in LATE_STEPS:  # its checks have held, and a float has no gradient
                values[node] = _calculated(node, operands, mode.numbers) if node.target is calculate else None
            elif mode is not None and mode.numbers.values and _is_tracked_layer_norm_backward(node):
                values[node] = LayerNormBackward.apply(*fx.map_arg(node.args, operands.__getitem__))
            elif mode is not None and isinstance(node.target, Repeat):  # it has no derivative, and knows no stand-ins
                with _torch.without_dispatch_modes():
                    results = run_node(node, lambda operand: real(operands[operand]))  # noqa: B023
                values[node] = standing_in(results, spec_of(node), mode.numbers)
            elif node.target is aten.copy.default:
                values[node] = run_node(node, operands.__getitem__, list(map(size, tensor_spec(node).strides)))
            elif mode is not None and mode.numbers.values and _needs_no_derivative(node, operands):
                args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
                with _torch.without_dispatch_modes(), torch.no_grad():
                    values[node] = mode.__torch_dispatch__(node.target, (), args, kwargs)
            elif node.op == "call_function":
                values[node] = (_restride if _only_restrides(node) else run_node)(node, operands.__getitem__)
            if isinstance(spec_of(node), Symbol):
                sizes[spec_of(node)] = values[node]
            if node in found:
                found[node] = values[node]
            if seen is not None:
                seen(node, values[node])
            for operand in (node, *node.all_input_nodes):
                if last_reader[operand] is node:
                    del values[operand]
    return [found[node] for node in wanted]


def _needs_no_derivative(node: fx.Node, operands: dict[fx.Node, Any]) -> bool:
    """Such an operator can go round autograd, whose layer would take a composite apart and fix its sizes."""
    if not isinstance(node.target, _torch.OpOverload) or notes(node).new_history or is_view(node):
        return False
    return bool(notes(node).untracked) or not any(t.requires_grad for t in tensors_in(list(operands.values())))


def _is_tracked_layer_norm_backward(node: fx.Node) -> bool:
    return node.target is aten.native_layer_norm_backward.default and not notes(node).untracked


def _calculated(node: fx.Node, operands: dict[fx.Node, Any], numbers: Numbers) -> Any:
    """A float, or a bool. The backward pass may use it only by way of the tensor that is made of it."""
    return run_node(node, lambda operand: real(operands[operand])) if numbers.values else 1.0


def gradients_of(
    results: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], again: bool
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad`, whose checks would import SymPy. With `again` the gradients can be differentiated."""
    engine: Any = _torch.autograd_engine
    with _torch.without_autocast():
        return engine.run_backward(
            tuple(results), tuple(tangents), again, again, tuple(inputs), allow_unreachable=True, accumulate_grad=False
        )


@dataclass(frozen=True, slots=True)
class Backward:
    """A backward pass as its recorder has it."""

    recorder: AbstractBackward
    tangents: list[TracedTensor]
    saved: dict[fx.Node, TracedTensor]  # its other inputs, by the nodes of the forward graph that they are
    gradients: list[TracedCall | None]
    freed: set[fx.Node]  # the nodes whose saved tensors it has used

    def splice(
        self,
        target: NormalForm,
        copies: dict[fx.Node, fx.Node],
        tangents: Sequence[fx.Node],
        floats: dict[str, fx.Node],
        **marks: Any,
    ) -> list[fx.Node | None]:
        """Adds it to a graph that has `copies` of the forward graph's nodes, and gives the gradients' nodes.

        `floats` are the graph's placeholders for symbolic floats, by name.
        """
        recorder, symbols = self.recorder, symbol_nodes(list(target.graph.nodes))
        used = recorder.tracer.float_inputs
        inputs = [*self.tangents, *self.saved.values(), *(recorder.value_of(tensor) for _, tensor in used.values())]
        given = [*tangents, *map(copies.__getitem__, self.saved), *map(floats.__getitem__, used), *symbols.values()]
        gradients: list[Any] = self.gradients
        backward = calculating_floats(recorder.trace, recorder.tracer.numbers).to_graph(
            inputs, gradients, list(symbols)
        )
        spliced = dict(zip(backward.graph.find_nodes(op="placeholder"), given))
        for node in backward.graph.nodes:
            if node.op == "get_attr":
                node.target, name = f"{node.target}_of_backward{len(target.constants)}", node.target
                target.constants[node.target] = backward.constants[name]
            if node.op in ("call_function", "get_attr"):
                annotate(copy_into(target.graph, node, spliced), **marks)
        output: Any = backward.graph.output_node()
        return [node and spliced[node] for node in output.args[0]]


def calculating_floats(trace: Trace, numbers: Numbers) -> Trace:
    """A copy of a part of a call's trace that works out by itself the floats which follow from late sizes."""
    steps = {step.name: step for step in numbers.late_steps if isinstance(step, Computation)}
    whole = copy.copy(trace)
    whole.nodes, whole.late_floats = [], {}

    def calculated(number: Any) -> Any:
        if not isinstance(number, Varying | LateFloat) or number.name not in steps:
            return number
        if number.name not in whole.late_floats:
            name, operands = spelling_of(steps[number.name])
            whole.nodes.append(node := TracedCall(calculate, (name, *map(calculated, operands)), {}, None))
            whole.late_floats[number.name] = node
        return whole.late_floats[number.name]

    for node in trace.nodes if steps else ():
        map_leaves(calculated, (node.args, node.kwargs))
    whole.nodes += trace.nodes
    return whole


def record_gradients(
    graph: NormalForm,
    inputs: Sequence[Any],
    tracked: Sequence[bool],
    numbers: Numbers,
    results: Sequence[tuple[fx.Node, TensorSpec]],
    wanted: Sequence[fx.Node],
    *,
    again: bool,
) -> Backward:
    """The operators of `torch.autograd.grad`. Each result comes with the spec of its tangent."""

    def record(replay: _Replay) -> Backward:
        values = replay.forward(graph, inputs, tracked, [*(node for node, _ in results), *wanted])
        if not all(value.requires_grad for value in values):
            raise Inexpressible("its tensors require grad otherwise than its operators say")
        specs = [spec for _, spec in results]
        return replay.backward(values[: len(results)], specs, values[len(results) :], again=again)

    return _attempting(record, [], numbers)


def record_joint(
    graph: NormalForm,
    inputs: Sequence[Any],
    tracked: Sequence[bool],
    division: Division,
    written: frozenset[int],
    numbers: Numbers,
    adopt_floats: Callable[[Any], dict[str, int]] = lambda floats: {},
) -> Derivative:
    """Leaves the inputs and the random state as they are.

    No gradient passes from one piece to another within the graph: one returns it, and the other takes a tangent.
    `adopt_floats` is given the symbolic floats that the backward pass uses, and says which inputs they are.

    Raises `CheckFailed` if these inputs fail one of the graph's checks, and `Inexpressible` if the backward pass is
    beyond the normal form.
    """

    def record(replay: _Replay) -> tuple[Backward, list[fx.Node], list[tuple[int, fx.Node]]]:
        nodes = [node for piece in division.pieces for node in piece.gives]
        given = {n: v for n, v in zip(nodes, replay.forward(graph, inputs, tracked, nodes)) if v.requires_grad}
        specs = [tangent_spec(tensor_spec(node), numbers.values) for node in given]
        backward = replay.backward(list(given.values()), specs, list(replay.leaves.values()), again=False)
        return backward, list(given), list(replay.leaves)

    backward, given, sources = _attempting(record, division.pieces, numbers)
    positions = adopt_floats(backward.recorder.tracer.float_inputs)
    if positions.keys() != backward.recorder.tracer.float_inputs.keys():
        raise NeedsFixedSizes

    joint = NormalForm(fx.Graph(), dict(graph.constants))
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    copies = {node: placeholder(joint.graph, node) for node in placeholders}
    tangents = [joint.graph.placeholder(f"tangent{at}") for at in range(len(given))]
    for node, tangent in zip(tangents, backward.tangents):
        annotate(node, spec=tangent.spec, backward=True)
    for node in graph.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            copy_into(joint.graph, node, copies)
    floats = {name: copies[placeholders[at]] for name, at in positions.items()}
    found = dict(zip(sources, backward.splice(joint, copies, tangents, floats, backward=True)))

    # The inputs' gradients come first, each in its input's place.
    free = {node: at for at, node in enumerate(placeholders)}
    gradients: list[fx.Node | None] = [None] * len(placeholders)
    pieces: list[Piece] = []
    places: list[list[int]] = []
    for home, piece in enumerate(division.pieces):
        if gives := [node for node in piece.gives if node in given]:
            if not (reads := [node for node in piece.reads if found.get((home, node)) is not None]):
                raise Inexpressible("a result requires grad, and passes no gradient on")
            pieces.append(Piece(piece.nodes, reads, gives))
            places.append([])
            for node in reads:
                places[-1].append(at := free.pop(node, len(gradients)))
                gradients[at : at + 1] = [found[home, node]]
    joint.graph.output((*map(copies.__getitem__, division.results), *gradients))
    return Derivative(division, Joint(*joint, len(placeholders), len(division.results), written), pieces, places)


def tangent_spec(spec: TensorSpec, sizes: Sizes) -> TensorSpec:
    """A gradient is expected with its tensor's strides, unless those leave gaps or overlap."""
    fixed = at_sizes(spec, sizes)
    if 0 not in fixed.shape:
        order = sorted((stride, size) for size, stride in zip(fixed.shape, fixed.strides) if size != 1)[::-1]
        if tuple(stride for stride, _ in order) == dense_strides([size for _, size in order]):
            return spec
    return replace(spec, strides=dense_strides(spec.shape))


def _attempting(record: Callable[[_Replay], _T], pieces: list[Piece], numbers: Numbers) -> _T:
    def attempt(*, is_abstract: bool) -> _T:
        replays[:] = [replay := _Replay(pieces, ForwardMode(numbers, is_abstract=is_abstract))]
        with without_random_draws(), torch.autograd.graph.saved_tensors_hooks(replay.pack, replay.unpack):
            try:
                return record(replay)
            except (CheckFailed, Inexpressible) as error:
                if symbols := _open_symbols(replay.culprit, numbers, error):
                    logs.recompiles.info("the derivative of %s needs fixed sizes: %s", replay.culprit, error.__cause__)
                    numbers.pin(*symbols)
                    raise NeedsFixedSizes from error
                raise

    def note(fact: Fact) -> None:
        if fact.relation == "==" and (node := replays[-1].culprit) is not None:
            numbers.fixed_by_derivatives[origin_of(node), node.target] = fact

    replays: list[_Replay] = []
    on_fact, numbers.on_fact = numbers.on_fact, note
    numbers.unasked = []  # nobody sees whether a formula copies
    try:
        return attempt(is_abstract=True)
    except (CheckFailed, Inexpressible):  # a check or a size may depend on the values that the abstract run left out
        try:
            return attempt(is_abstract=False)
        except CheckFailed:
            if (node := replays[-1].culprit) is not None:
                numbers.fixed_by_derivatives[origin_of(node), node.target] = tuple(numbers.values.values())
            raise
    finally:
        numbers.unasked, numbers.on_fact = None, on_fact


def _open_symbols(node: fx.Node | None, numbers: Numbers, error: Exception) -> list[Symbol]:
    """Those that an operator met, if it raised for the reason that PyTorch gives where it has no symbolic form."""
    if node is None or not any(word in str(error.__cause__).lower() for word in ("symbolic", "symint")):
        return []
    met = [symbol for part in (node, *node.all_input_nodes) for symbol in symbols_in(spec_of(part))]
    return [symbol for symbol in met if symbol not in numbers.replacements]


class _Replay:
    """Stands between autograd and what it saves, to learn which node each saved tensor is."""

    def __init__(self, pieces: list[Piece], mode: ForwardMode) -> None:
        self._homes = {node: at for at, piece in enumerate(pieces) for node in piece.nodes}
        self._mode, self._numbers = mode, mode.numbers
        self.leaves: dict[tuple[int, fx.Node], torch.Tensor] = {}  # what each piece gets for a value from outside it
        self.culprit: fx.Node | None = None  # the node that is being run or differentiated
        self._saved: dict[fx.Node, TracedTensor] = {}
        self._freed: set[fx.Node] = set()
        self._nodes: dict[int, tuple[fx.Node, Any]] = {}  # by address, which a weak reference reserves
        self._objection: Inexpressible | None = None
        self._recorder = AbstractBackward(self._origin, self._object)
        self._recorder.tracer.numbers, self._recorder.tracer.is_active = mode.numbers, bool(mode.numbers.values)

    def forward(
        self, graph: NormalForm, inputs: Sequence[Any], tracked: Sequence[bool], wanted: Sequence[fx.Node]
    ) -> list[Any]:
        """`inputs` are the tensors among the graph's."""
        placeholders = graph.graph.find_nodes(op="placeholder")
        leaves = [
            standing_in(tensor.detach(), spec_of(node), self._numbers).requires_grad_(is_tracked)
            for node, tensor, is_tracked in zip(placeholders, inputs, tracked)
        ]
        try:
            return evaluate(graph, leaves, wanted, self._read, self._seen, self._mode)
        except (RuntimeError, IndexError) as error:
            self.culprit = self._mode.node
            raise CheckFailed(None) from error  # for these inputs, eager raises too

    def _read(self, reader: fx.Node, operand: fx.Node, value: Any) -> Any:
        home = self._homes.get(reader)
        if home is None or home == self._homes.get(operand) or not getattr(value, "requires_grad", False):
            return value
        if (leaf := self.leaves.get((home, operand))) is None:
            leaf = self.leaves[home, operand] = value.detach().requires_grad_()
            self._nodes[leaf._cdata] = operand, _weakly(leaf)
        return leaf

    def _seen(self, node: fx.Node, value: Any) -> None:
        if notes(node).needs_no_history and value.requires_grad:
            raise Inexpressible("it writes to a tensor that requires grad, in a way that autograd doesn't follow")
        if isinstance(value, torch.Tensor):
            self._nodes[value._cdata] = node, _weakly(value)
        for tensor in tensors_in(value):
            derivative: Any = tensor.grad_fn
            if derivative is not None and "node" not in derivative.metadata:
                derivative.metadata["node"] = node
                derivative.register_prehook(functools.partial(_blame, weakref.ref(self), node))

    def pack(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Only positions and masks must keep their values, so this holds far less than a real step does."""
        return tensor._cdata, _weakly(tensor), None if tensor.is_floating_point() else real(tensor), self._mode.node

    def unpack(self, packed: tuple[Any, ...]) -> torch.Tensor:
        address, _, tensor, saver = packed
        if address not in self._nodes:
            raise Inexpressible("autograd saves a tensor that no recorded operator made")
        recorder, node = self._recorder, self._nodes[address][0]
        spec = tensor_spec(node)
        self._freed.add(saver)
        with recorder.paused():
            tensor = zeros(at_sizes(spec, self._numbers.values)) if tensor is None else tensor.detach()
            stand_in: torch.Tensor = standing_in(tensor, spec, self._numbers)
        if node in self._saved:
            recorder.add_twin(tensor, self._saved[node])
        else:
            self._saved[node] = recorder.add_input(tensor, spec)
        recorder.unpacked = tensor
        return stand_in

    def backward(
        self, results: list[torch.Tensor], specs: list[TensorSpec], wanted: list[torch.Tensor], *, again: bool
    ) -> Backward:
        recorder, numbers = self._recorder, self._numbers
        tangents = [zeros(at_sizes(spec, numbers.values)) for spec in specs]
        inputs = [recorder.add_input(*pair) for pair in zip(tangents, specs)]
        tangents = standing_in(tangents, specs, numbers)
        follow_eager_formulas(results)
        recorder.install()
        try:
            found = gradients_of(results, tangents, wanted, again=again) if results and wanted else ()
        except (RuntimeError, IndexError, NoRule) as error:
            raise self._refusal(f"its backward pass raises {type(error).__name__}") from error
        finally:
            recorder.uninstall()
        if recorder.internal_error is not None:
            raise recorder.internal_error
        self._watch()
        if any(value.writes for value in [*inputs, *self._saved.values()]):
            self._object("it overwrites what was saved")
        if self._objection is not None:
            raise self._objection
        gradients = [None if g is None else recorder.trace.result(recorder.value_of(real(g))) for g in found]
        return Backward(recorder, inputs, self._saved, gradients, self._freed)

    def _object(self, reason: str, **options: Any) -> None:
        self._objection = self._objection or self._refusal(f"in its backward pass, {reason}")
        self._recorder.is_recording = False

    def _refusal(self, reason: str) -> Inexpressible:
        node = self.culprit
        return Inexpressible(reason) if node is None else Underivable(reason, (origin_of(node), node.target))

    def _watch(self) -> None:
        if self._recorder.checks or self._recorder.is_random:
            self._object("it reads tensor values or draws random numbers")

    def begin(self, node: fx.Node) -> None:
        """The engine is about to differentiate it."""
        self._watch()
        self.culprit = node

    def _origin(self) -> Any:
        """A backward operator belongs to the line of the operator that it differentiates."""
        derivative: Any = _torch.current_autograd_node()
        node = None if derivative is None else derivative.metadata.get("node")
        return None if node is None else origin_of(node)


def _blame(replay: Callable[[], Any], node: fx.Node, tangents: Any) -> None:
    replay().begin(node)
