"""The functional graph of a call, built as its operators run.

Tensors that share memory form a tree: a root, and views of it. A write to any of them is carried up to the root
through the inverse of each view, and the others are taken again from the new root when next read.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.capture.symbolic.numbers import Sized, plain
from lampwork.capture.symbolic.size_nodes import SizeNodes
from lampwork.graph.late_numbers import LATE_STEPS
from lampwork.graph.normal_form import NormalForm, TensorSpec, annotate
from lampwork.ir.index import Formula, Symbol, dense_strides, product
from lampwork.ir.origin import Origin

aten = torch.ops.aten
_LITERAL_TYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Inexpressible(Exception):
    """The normal form can't express what the call did. The text completes "the call is unproved because ..."."""


class Underivable(Inexpressible):
    """The fault lies with the derivative of one operator, so the rest of the call can do without that."""

    def __init__(self, reason: str, place: tuple[Origin | None, Any]) -> None:
        super().__init__(reason)
        self.place = place


@dataclass(slots=True, eq=False)
class TracedCall:
    target: Any  # an operator; a tensor, for a constant; None, for an input
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spec: Any
    origin: Origin | None = None
    untracked: bool = False  # autograd didn't follow it: grad mode was off, or it is a `detach`
    needs_no_history: bool = False  # a write that autograd didn't see, or one to an input, replaces it or gives it
    keeps_history: bool = False  # a `copy` that stands for a write through `.data`: gradients go to what it replaces
    new_history: bool = False  # a `detach` whose value requires grad: a new leaf, or a result of a custom function
    transient: bool = False  # it ran inside a checkpoint
    is_unruled: bool = False  # see `Notes`

    @property
    def is_view(self) -> bool:
        """Whether autograd would take its value for a view."""
        target = self.args[0].target if self.target is operator.getitem else self.target
        return getattr(target, "is_view", False) and target is not aten.detach.default


@dataclass(frozen=True, slots=True)
class TracedView:
    """How a tensor was taken from its parent."""

    call: TracedCall  # as first recorded, with the parent as its first argument
    piece: int | None  # which of several results it is


@dataclass(frozen=True, slots=True)
class LateFloat:
    """As an argument or an output, a float that the program calculates."""

    name: str


class TracedTensor:
    """One tensor of the call."""

    __slots__ = (
        "has_raw_view", "history", "is_data", "node", "parent", "placeholder", "root", "spared_copies", "spec", "view",
        "writes",
    )  # fmt: skip

    def __init__(self, node: TracedCall, parent: TracedTensor | None = None, view: TracedView | None = None) -> None:
        self.node, self.parent, self.view = node, parent, view
        self.spec: TensorSpec = node.spec
        self.root: TracedTensor = parent.root if parent else self
        self.writes: int = parent.root.writes if parent else 0  # how many writes to the root `node` reflects
        self.placeholder = node if node.target is None else None
        self.history: TracedCall | None = None  # the node that gets its gradient, if the call made it a leaf
        self.has_raw_view = False  # something addresses this root's memory by strides
        self.is_data: bool = parent is not None and parent.is_data  # it is some tensor's `.data`, or a view of that
        # The functions that would have copied this root had it other strides, each with the writes to it until then.
        self.spared_copies: dict[str, int] = {}

    def under_other_strides(self) -> str | None:
        """How a saved program, which copies an input to the recorded strides, must treat this one."""
        if self.has_raw_view or any(writes < self.writes for writes in self.spared_copies.values()):
            return "refused"
        return "unshared" if "contiguous" in self.spared_copies else None


def spec_of_tensor(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class Trace:
    def __init__(self, where: Callable[[], Origin | None], simplified: Callable[[Any], Any]) -> None:
        self.nodes: list[TracedCall] = []
        self.late_floats: dict[str, TracedCall | float] = {}
        self._pieces: dict[tuple[TracedCall, int], TracedCall] = {}
        self.where = where
        self.simplified = simplified  # gives a spec or a size without the symbols that have been eliminated

    def emit(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any) -> TracedCall:
        self.nodes.append(node := TracedCall(target, args, kwargs, spec, self.where()))
        return node

    def piece(self, node: TracedCall, position: int) -> TracedCall:
        if (node, position) not in self._pieces:
            self._pieces[node, position] = self.emit(operator.getitem, (node, position), {}, node.spec[position])
        return self._pieces[node, position]

    def read(self, value: TracedTensor) -> TracedCall:
        """The node for a tensor's present contents, laid out as the tensor is."""
        if value.writes != value.root.writes:
            assert value.parent is not None
            value.node, value.writes = self._view(value, self.read(value.parent)), value.root.writes
            if value.history is not None:
                value.node = self.with_history(value.history, value.node, value.spec)
        elif value.node.spec is not value.spec and not self._same_layout(value.node.spec, value.spec):
            layout = {"dtype": value.spec.dtype, "device": value.spec.device}
            blank = self.emit(aten.empty_strided.default, (value.spec.shape, value.spec.strides), layout, value.spec)
            value.node = self.emit(aten.copy.default, (blank, value.node), {}, value.spec)
        return value.node

    def with_history(self, old: TracedCall, contents: TracedCall, spec: TensorSpec) -> TracedCall:
        """New contents for a tensor, whose gradient goes where it went before."""
        node = self.emit(aten.copy.default, (old, contents), {}, spec)
        node.keeps_history = True
        return node

    def _same_layout(self, first: TensorSpec, second: TensorSpec) -> bool:
        return _strides_that_matter(self.simplified(first)) == _strides_that_matter(self.simplified(second))

    def result(self, value: TracedTensor) -> TracedCall:
        """The node to return for a tensor. One that shares an input's memory must go on sharing it."""
        if value.root.placeholder is None or not value.root.writes:
            return self.read(value)
        return value.root.placeholder if value.parent is None else self._view(value, self.result(value.parent))

    def write(self, value: TracedTensor, node: TracedCall, *, requires_grad: bool = False) -> None:
        """Gives a tensor new contents, of its own shape and dtype."""
        if value.root.has_raw_view:
            raise Inexpressible("it writes to a tensor that as_strided has viewed")
        is_unseen = not torch.is_grad_enabled() or (value.root.placeholder is not None and not requires_grad)
        keeps_history = value.is_data or (requires_grad and not torch.is_grad_enabled())
        while value.parent is not None and value.view is not None:
            is_unseen |= value.view.call.untracked
            keeps_history |= value.view.call.target is aten.detach.default and not requires_grad
            node, value = self._invert(value, value.parent, node), value.parent
        if keeps_history:
            node = self.with_history(self.read(value), node, value.spec)
        elif is_unseen:
            value.node.needs_no_history = node.needs_no_history = True
        value.node = node
        value.writes += 1

    def _view(self, value: TracedTensor, parent: TracedCall) -> TracedCall:
        assert value.view is not None
        call = value.view.call
        node = self.emit(call.target, (parent, *call.args[1:]), call.kwargs, call.spec)
        node.untracked = call.untracked
        return node if value.view.piece is None else self.piece(node, value.view.piece)

    def _invert(self, value: TracedTensor, parent: TracedTensor, node: TracedCall) -> TracedCall:
        """The parent's contents, once those of its view are `node`."""
        assert value.view is not None
        call, piece = value.view.call, value.view.piece
        name, rest, shape = call.target.overloadpacket.__name__, call.args[1:], parent.spec.shape
        if name in ("alias", "detach"):
            return node
        is_reshape = name in ("view", "_unsafe_view", "squeeze", "unsqueeze") and value.spec.dtype == parent.spec.dtype
        if is_reshape or (name == "expand" and product(shape) == product(value.spec.shape)):
            return self._reshape(node, shape)
        if name in ("t", "transpose", "permute"):
            order = _permutation(name, rest, len(shape))
            inverse = [order.index(dim) for dim in range(len(shape))]
            spec = dataclasses.replace(node.spec, shape=shape, strides=tuple(node.spec.strides[d] for d in inverse))
            return self.emit(aten.permute.default, (node, inverse), {}, spec)
        if name in ("split", "split_with_sizes"):
            dim = rest[1] if len(rest) > 1 else 0
            start = sum(spec.shape[dim] for spec in call.spec[:piece])
            name, rest = "slice", (dim, start, start + value.spec.shape[dim])
        elif name == "unbind":
            name, rest = "select", (rest[0] if rest else 0, piece)
        if name not in ("slice", "select", "diagonal") or 0 in _strides_that_matter(parent.spec):
            raise Inexpressible(f"it writes through a view made by {call.target}")
        scatter = getattr(aten, f"{name}_scatter").default
        return self.emit(scatter, (self.read(parent), node, *rest), {}, parent.spec)

    def _reshape(self, node: TracedCall, shape: tuple[Any, ...]) -> TracedCall:
        dense = dataclasses.replace(node.spec, strides=dense_strides(node.spec.shape))
        if not self._same_layout(node.spec, dense):
            node = self.emit(aten.clone.default, (node,), {"memory_format": torch.contiguous_format}, dense)
        spec = dataclasses.replace(dense, shape=shape, strides=dense_strides(shape))
        return self.emit(aten.view.default, (node, list(shape)), {}, spec)

    def to_graph(
        self, inputs: Sequence[TracedTensor], outputs: Sequence[TracedCall], symbols: Sequence[Symbol] = ()
    ) -> NormalForm:
        writes = [
            TracedCall(aten.copy_.default, (value.placeholder, value.node), {}, value.spec)
            for value in inputs
            if value.writes
        ]
        graph = torch.fx.Graph()
        constants: dict[str, Any] = {}
        made: dict[Any, torch.fx.Node] = {}

        def convert(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [convert(element) for element in argument]
            if type(argument) is LateFloat:
                return convert(self.late_floats[argument.name])
            if type(argument) is torch.Generator:
                constants[name := f"_generator{len(constants)}"] = argument
                annotate(held := graph.create_node("get_attr", name), spec=None)
                return held
            if type(argument) is Sized or isinstance(argument, Formula):
                return sizes.node(self.simplified(getattr(argument, "formula", argument)))
            return made[argument] if type(argument) is TracedCall else plain(argument)

        for position, value in enumerate(inputs):
            made[value.placeholder] = graph.placeholder(f"arg{position}")
            annotate(made[value.placeholder], spec=self.simplified(value.spec))
            annotate(made[value.placeholder], other_strides=value.under_other_strides())
        sizes, numbers = SizeNodes(graph, symbols), self._literal_numbers(inputs)
        for node in self.nodes + writes:
            if node in numbers:
                continue
            if any(node.target is step for step in LATE_STEPS):  # these keep the symbols that they make redundant
                args = [sizes.node(arg) if isinstance(arg, Formula) else convert(arg) for arg in node.args]
                made[node] = graph.call_function(node.target, tuple(args))
                sizes.define(node.spec, made[node]) if node.spec else annotate(made[node], spec=None)
                continue
            if isinstance(node.target, torch.Tensor):
                constants[name := f"_tensor_constant{len(constants)}"] = node.target
                made[node] = graph.create_node("get_attr", name)
            elif node.target is aten.lift_fresh_copy.default and node.args[0] in numbers:
                kind = {"dtype": node.spec.dtype, "device": node.spec.device}
                made[node] = graph.call_function(aten.scalar_tensor.default, (numbers[node.args[0]],), kind)
            else:
                kwargs = {name: convert(argument) for name, argument in node.kwargs.items()}
                name = node.target.__name__.partition(".")[0]
                made[node] = graph.create_node("call_function", node.target, tuple(convert(node.args)), kwargs, name)
            annotate(made[node], spec=self.simplified(node.spec), is_unruled=node.is_unruled)
            if node.origin is not None:
                annotate(made[node], origin=node.origin)
        for node, copy in made.items():
            if node.untracked or node.needs_no_history:
                annotate(copy, untracked=node.untracked, needs_no_history=node.needs_no_history)
            if node.keeps_history or node.new_history or node.transient:
                annotate(copy, keeps_history=node.keeps_history, new_history=node.new_history, transient=node.transient)
        graph.output(tuple(convert(outputs)))
        return NormalForm(graph, constants)

    def _literal_numbers(self, inputs: Sequence[TracedTensor]) -> dict[TracedCall, bool | int | float]:
        """The constants of calls such as `torch.tensor(2.0)`, which the compiler can fold once it has them as numbers.

        Beside another device's tensors they stay constants, or each would be a CPU kernel among that device's.
        """
        lifted = [node.args[0] for node in self.nodes if node.target is aten.lift_fresh_copy.default]
        constants = [node for node in lifted if isinstance(node.target, torch.Tensor) and not node.spec.shape]
        specs = [value.spec for value in inputs] + [node.spec for node in self.nodes] if constants else []
        if any(isinstance(spec, TensorSpec) and spec.device.type != "cpu" for spec in specs):
            return {}
        return {node: node.target.item() for node in constants if node.spec.dtype in _LITERAL_TYPES}


def _strides_that_matter(spec: TensorSpec) -> list[Any]:
    return [stride for size, stride in zip(spec.shape, spec.strides) if size != 1]


def _permutation(name: str, arguments: tuple[Any, ...], rank: int) -> list[int]:
    if name == "permute":
        return [dim % rank for dim in arguments[0]]
    order = list(range(rank))
    if rank > 1:
        first, second = arguments or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order
