"""Carries symbols through the recorder: from the inputs, across each call into PyTorch, to each operator's results."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from lampwork import logs
from lampwork.capture.interpreter.sources import Source
from lampwork.capture.schemas import traits_of, with_defaults
from lampwork.capture.symbolic import stand_ins
from lampwork.capture.symbolic.floats import fits, form_with_tensors
from lampwork.capture.symbolic.fresh import FreshSymbols
from lampwork.capture.symbolic.history import CaptureOptions
from lampwork.capture.symbolic.leaves import map_leaves
from lampwork.capture.symbolic.numbers import (
    TRACKED,
    Computation,
    Numbers,
    Place,
    Sized,
    Varying,
    is_late_number,
    plain,
    same_float,
)
from lampwork.capture.symbolic.probes import exclude_bad_empties, innermost_first, telling_results
from lampwork.capture.symbolic.ranges import range_of_scalars, scalars_of
from lampwork.capture.symbolic.stand_ins import Wrapper
from lampwork.capture.trace import LateFloat, TracedCall, TracedTensor, spec_of_tensor
from lampwork.graph.late_numbers import is_from_data
from lampwork.graph.normal_form import TensorSpec
from lampwork.graph.shape_rules import KEYWORDS, NoRule, assume, name_of, shape_rule_for
from lampwork.graph.view_rules import VIEW_RULES
from lampwork.ir.index import Formula, Index, Symbol

if TYPE_CHECKING:
    from lampwork.capture.recorder import Recorder
    from lampwork.capture.symbolic.attempts import PossibleView

_CAST = torch.ops.aten._to_copy.default
_SCALAR, _NONZERO = torch.ops.aten.scalar_tensor.default, torch.ops.aten.nonzero.default
_INDEX = torch.ops.aten.index.Tensor
_SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbolic(spec: TensorSpec) -> bool:
    return not {int}.issuperset(map(type, spec.shape + spec.strides))


class Tracer:
    def __init__(self, recorder: Recorder, policy: CaptureOptions) -> None:
        self.recorder, self.policy, self.numbers = recorder, policy, Numbers(self._place)
        self.site: Callable[[], Any] = lambda: None
        self.is_active = False  # until something becomes a symbol, the capture is static and pays nothing
        self.marked: dict[int, Any] = {}  # by the id of an argument, the dimensions that the user named
        self.bindings: dict[Symbol, tuple[Source, str, int]] = {}  # where each size symbol is read: method, dimension
        self.bounds: dict[Symbol, tuple[int, int]] = {}  # the ranges that the user gave
        self.read_numbers: dict[Source, Any] = {}  # the Python numbers from before the call that are symbols
        self.float_inputs: dict[str, tuple[Varying, torch.Tensor]] = {}  # by name, those that operators take
        self._by_history: dict[Any, Symbol] = {}
        self.takes_fresh_symbols = False  # the C++ that is running can be given a result with a symbolic size
        self.possible_views: list[PossibleView] = []
        self.meanings: dict[str, str] = {}  # of the symbols that are read from results
        self.selected: dict[TracedCall, torch.Tensor] = {}  # the positions that each mask selects
        # Where a result's sizes follow from those of the operands: the latter, and the reads of the former.
        self.numbers.keeps_changing = self._keeps_changing
        self.unruled: dict[TracedCall, tuple[list[Index], list[TracedCall]]] = {}
        self.places: Counter[Any] = Counter()  # how often each line has called each operator that was measured

    def _place(self) -> Place:
        return Place(str(self.recorder.trace.where()), self.site())

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """For recording an operator of which nothing is known, so that even fixed operands don't fix its results."""
        self.is_active = self.takes_fresh_symbols = True
        try:
            yield
        finally:
            self.takes_fresh_symbols = False

    # Inputs

    def input_spec(self, tensor: torch.Tensor, source: Source) -> TensorSpec:
        """Sizes 0 and 1 never become symbols, as they broadcast and are laid out differently from all others."""
        policy, spec = self.policy, spec_of_tensor(tensor)
        seen = policy.history.observe(source.place(), spec)  # the place may have held a number
        earlier = [old for old in seen if type(old) is TensorSpec and len(old.shape) == len(spec.shape)]
        marks = vars(tensor)
        free = {*marks.get("_dynamo_dynamic_indices", ()), *marks.get("_dynamo_weak_dynamic_indices", ())}
        free.update(self.marked.get(id(tensor), ()))
        free.update(policy.carried.get((id(tensor), spec.shape), ()))
        if policy.frees_arguments and source.is_under_argument() and not isinstance(tensor, torch.nn.Parameter):
            free.update(range(tensor.dim()))
        if policy.follows_sizes or (policy.follows_state and not source.is_under_argument()):
            free.update(dim for old in earlier for dim, size in enumerate(spec.shape) if old.shape[dim] != size)
        free = {dim for dim in free - set(marks.get("_dynamo_static_indices", ())) if tensor.size(dim) > 1}
        if not free or not policy.allows_symbols:
            return spec

        def symbol(method: str, dim: int, values: list[Any]) -> Symbol:
            # Sizes that have always been equal share a symbol. If they part, the next capture will know.
            key = (tuple(values), dim if len(set(values)) == 1 else None)
            if key not in self._by_history:
                self._by_history[key] = self.numbers.new_symbol(values[-1], 2, max(values))
                self.bindings[self._by_history[key]] = source, method, dim
            return self._by_history[key]

        self.is_active = True
        specs = [*earlier, spec]
        shape = [symbol("size", d, [s.shape[d] for s in specs]) if d in free else n for d, n in enumerate(spec.shape)]
        for dim, bounds in self.marked.get(id(tensor), {}).items():
            if isinstance(size := shape[dim], Symbol):
                self.bounds[size] = bounds
        strides: list[Index] = list(spec.strides)
        dense: Index = 1
        for dim in innermost_first(spec):
            if self.numbers.value(dense) == tensor.stride(dim):
                strides[dim] = dense
            elif tensor.size(dim) > 1 and tensor.stride(dim) > 1 and any(s.strides[dim] != strides[dim] for s in specs):
                strides[dim] = symbol("stride", dim, [s.strides[dim] for s in specs])
            if tensor.size(dim) > 1 and tensor.stride(dim):
                dense = strides[dim] * shape[dim]
        return dataclasses.replace(spec, shape=tuple(shape), strides=tuple(strides))

    def carry(self, tensor: torch.Tensor) -> None:
        """The next segment needn't find out for itself which sizes vary."""
        if (spec := self.symbolic_spec(tensor)) is not None:
            dims = [dim for dim, size in enumerate(spec.shape) if type(size) is not int]
            self.policy.carried[id(tensor), tuple(tensor.shape)] = dims

    def input_number(self, value: Any, source: Source) -> Any:
        """A symbolic stand-in for an int or float from before the call, or None if it is to be guarded by value."""
        earlier = self.policy.history.observe(source.place(), value)
        has_changed = any(type(old) is type(value) and old != value for old in earlier)
        follows = self.policy.follows_numbers or (self.policy.follows_state and not source.is_under_argument())
        is_ordinary = type(value) is int or abs(value) < 1 << 62
        if not (has_changed and follows and self.policy.allows_symbols and is_ordinary):
            return None
        self.is_active = True
        number = self.read_numbers[source] = self.numbers.new_number(value)
        return number

    def follows_anything(self) -> bool:
        """Whether any symbol is left that the call didn't pin."""
        numbers = self.numbers
        computations = [step for step in numbers.steps.values() if isinstance(step, Computation)]
        fixed = {step.arguments[0].name for step in computations if step.function is same_float}
        floats = {number.name for number in self.read_numbers.values() if type(number) is Varying}
        return bool(floats - fixed) or any(symbol not in numbers.replacements for symbol in numbers.given)

    # Calls into PyTorch

    def simplified(self, spec: Any) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(self.simplified, spec))
        if isinstance(spec, Formula):
            return self.numbers.simplify(spec)
        if not isinstance(spec, TensorSpec) or not self.numbers.can_simplify() or not is_symbolic(spec):
            return spec
        shape, strides = (tuple(map(self.numbers.simplify, part)) for part in (spec.shape, spec.strides))
        return TensorSpec(shape, strides, spec.dtype, spec.device)

    def symbolic_spec(self, tensor: torch.Tensor) -> TensorSpec | None:
        value = self.recorder.find(tensor)
        if value is None or not is_symbolic(value.spec):
            return None
        value.spec = spec = self.simplified(value.spec)
        return spec if is_symbolic(spec) else None

    def lift(self, value: Any, wrappers: dict[int, Any]) -> Any:
        """Puts stand-ins in place of symbolic tensors and numbers. `wrappers` gains an entry for each."""

        def lift_leaf(leaf: Any) -> Any:
            if id(leaf) not in wrappers:
                if type(leaf) in TRACKED:
                    wrappers[id(leaf)] = stand_ins.to_torch(self.numbers, leaf)
                elif isinstance(leaf, torch.Tensor) and (spec := self.symbolic_spec(leaf)):
                    wrappers[id(leaf)] = stand_ins.wrap(self.numbers, leaf, spec.shape, spec.strides)
                    if self.recorder.is_above_autograd and leaf.requires_grad:  # some composites choose by this
                        wrappers[id(leaf)].requires_grad = True
            return wrappers.get(id(leaf), leaf)

        return map_leaves(lift_leaf, value)

    def lower(self, value: Any, wrappers: dict[int, Any] | None = None) -> Any:
        """Undoes `lift`. With `wrappers`, the value is an operator's arguments, and its wrappers are noted there."""

        def lower_leaf(leaf: Any) -> Any:
            if type(leaf) is Wrapper:
                if wrappers is not None:
                    wrappers[id(leaf.real_tensor)] = leaf
                return leaf.real_tensor
            if type(leaf) in _SYMBOLIC_NUMBERS:
                return stand_ins.from_torch(self.numbers, leaf)
            if wrappers is not None and isinstance(leaf, torch.Tensor):
                self.pin(leaf)  # C++ saw its real sizes, and may have used them
            return leaf

        return map_leaves(lower_leaf, value)

    def pin(self, value: Any) -> Any:
        """Fixes every size and number in some arguments, and gives them with plain numbers."""

        def pin_leaf(leaf: Any) -> Any:
            spec = (
                leaf.spec if type(leaf) is TracedCall else isinstance(leaf, torch.Tensor) and self.symbolic_spec(leaf)
            )
            if spec:
                self.numbers.pin(*spec.shape, *spec.strides)
            elif type(leaf) is Sized:
                self.numbers.pin(leaf.formula)
            elif type(leaf) is Varying:
                self.numbers.fix(leaf)
            return plain(leaf)

        return map_leaves(pin_leaf, value)

    # Operators

    def with_float_tensors(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Records an operator whose float operand is symbolic, in a form that takes it as an input, if it has one."""
        floats = [number for number in (*args, *kwargs.values()) if type(number) is Varying]
        if not floats or not isinstance(result, torch.Tensor):
            return None
        found = form_with_tensors(op, args, result)
        if found is None or not all(fits(self.numbers, number, found[1]) for number in floats):
            return None
        form, dtype = found

        def as_tensor(number: Any) -> Any:
            if type(number) is not Varying:
                return number
            place = {} if result.is_cpu else {"device": result.device}
            return self.recorder.apply(_CAST, self._scalar(number), dtype=dtype, **place)

        return self.recorder.expand(form, *map(as_tensor, args), **map_leaves(as_tensor, kwargs))

    def _scalar(self, number: Varying) -> torch.Tensor:
        if number.name in self.float_inputs:
            return self.float_inputs[number.name][1]
        options: dict[str, Any] = {"dtype": torch.float64, "device": torch.device("cpu")}
        scalar = torch.scalar_tensor(float(number), **options)
        if is_late_number(number):
            call = self.recorder.trace.emit(_SCALAR, (LateFloat(number.name),), options, spec_of_tensor(scalar))
            self.recorder.add_twin(scalar, TracedTensor(call))
        else:
            self.float_inputs[number.name] = number, scalar
            self.recorder.add_input(scalar)
        return scalar

    def follow(self, call: TracedCall) -> None:
        """Gives a call, which has the spec of its real result, one with symbols. The program reads any fresh ones."""
        op, args, kwargs, static = call.target, call.args, call.kwargs, call.spec
        found: list[Any] = []

        def describe(leaf: Any) -> Any:
            if type(leaf) is TracedCall:
                spec = self.simplified(leaf.spec)
                found.extend([spec] * is_symbolic(spec))
                return spec
            if type(leaf) is Sized:
                found.append(size := self.numbers.simplify(leaf.formula))
                return size
            return self.numbers.fix(leaf)

        described = [_as_lists(map_leaves(describe, argument)) for argument in with_defaults(op, args)]
        keywords = {name: value for name, value in map_leaves(describe, kwargs).items() if name in KEYWORDS}
        traits = traits_of(op)
        may_select = self.takes_fresh_symbols and (traits.depends_on_data or op.namespace not in ("aten", "prims"))
        if not found and not (may_select and op is not _INDEX):
            return
        self._bound_scalars(op, args, kwargs, [*found, *described, static])
        fresh = FreshSymbols(self, call, found)
        try:
            assume(not traits.is_composite)
            call.spec = self._by_rule(call, described, keywords, fresh)
            if self.meanings and _is_lowered(op):
                exclude_bad_empties(self.numbers, call)
        except (NoRule, ArithmeticError, AttributeError, IndexError, TypeError):  # the last for forms no rule expects
            is_list = any(isinstance(result.type, torch.ListType) for result in op._schema.returns)
            if op.is_view or is_list or not self.takes_fresh_symbols:  # a list's length may follow from the sizes
                logs.recompiles.info("%s at %s needs fixed sizes", op, self.recorder.trace.where())
                self.pin((args, kwargs))
                return
            call.spec, call.is_unruled = self._by_measuring(static, fresh, may_select or traits.is_composite), True
            if not (may_select or traits.is_composite):
                self.unruled[call] = fresh.operand_sizes, fresh.reads
        fresh.emit_reads()

    def _keeps_changing(self, setting: int) -> bool:
        """Unless every size was made a symbol in advance, only one that has changed, or was marked, is a symbol."""
        line = "setting at", str(self.recorder.trace.where())
        self.places[line] += 1
        earlier = self.policy.history.observe((line, self.places[line]), setting)
        return not self.policy.frees_arguments or any(value != setting for value in earlier)

    def _bound_scalars(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], specs: list[Any]) -> None:
        """An integer is followed only while the tensors' types hold it."""
        if bounds := range_of_scalars(op, [spec.dtype for spec in specs if type(spec) is TensorSpec]):
            test, (least, most) = self.numbers.test, bounds
            for number in scalars_of(op, args, kwargs):
                if type(number) is Sized and not (
                    test("le", number.formula, most) and test("ge", number.formula, least)
                ):
                    self.numbers.fix(number)

    def _by_rule(self, call: TracedCall, args: list[Any], keywords: dict[str, Any], fresh: FreshSymbols) -> Any:
        op, static = call.target, call.spec
        is_single = isinstance(static, TensorSpec)
        reals = [static] if is_single else list(static)
        if view_rule := VIEW_RULES.get(name_of(op)):
            layouts = view_rule(self.numbers, *args)
            assume(is_single or len(layouts) == len(reals))
            specs = [
                self._checked([size for size, _ in dims], [stride for _, stride in dims], real)
                for dims, real in zip([layouts] if is_single else layouts, reals)
            ]
        else:
            import lampwork.lowering  # noqa: F401  (it registers the rules, and a static start does without it)

            rule = shape_rule_for(op)
            if rule is None:
                raise NoRule
            shapes = rule(self.numbers, *args, **keywords)
            assume(isinstance(shapes, tuple) != is_single)
            if op is _NONZERO:  # column by column, which a short result would not show
                shape = fresh.counted(shapes, static, 0)
                return self._checked(shape, (1, shape[0]), static)
            if "empty_strided" in name_of(op):
                return self._checked(shapes, args[-1], static)
            specs, telling = list(reals), telling_results(self.numbers, call) if self.meanings else reals
            for at, (shape, real) in enumerate(zip([shapes] if is_single else shapes, reals)):
                if shape is not None and real is not None:
                    order = innermost_first(telling[at] or real)
                    specs[at] = self._laid_out(fresh.counted(shape, real, at), real, order, args[0])
        return specs[0] if is_single else tuple(specs)

    def _by_measuring(self, static: Any, fresh: FreshSymbols, may_depend_on_data: bool) -> Any:
        def measured(real: Any, position: int) -> TensorSpec:
            shape = [fresh.size(size, position, dim, may_depend_on_data) for dim, size in enumerate(real.shape)]
            try:
                return self._laid_out(shape, real, innermost_first(real), None)
            except NoRule:
                strides = [fresh.stride(stride, position, dim) for dim, stride in enumerate(real.strides)]
                return self._checked(shape, strides, real)

        if isinstance(static, TensorSpec):
            return measured(static, 0)
        return tuple([real and measured(real, position) for position, real in enumerate(static)])

    def _laid_out(self, shape: list[Index], real: Any, order: list[int], first: Any) -> TensorSpec:
        """A result is dense, with its dimensions in this order from the innermost, or else is laid out like `first`."""
        strides, value = list(real.strides), self.numbers.value
        assume(len(shape) == len(strides))
        dense: Index = 1
        may_grow = [is_from_data(size) for size in shape]
        for dim in order:
            if value(dense) == real.strides[dim] or (any(may_grow) and (real.shape[dim] < 2 or 0 in real.shape)):
                strides[dim] = dense
            elif real.shape[dim] != 1 and 0 not in real.shape:
                assume(isinstance(first, TensorSpec))
                return self._checked(shape, first.strides, real)
            dense = dense * (shape[dim] if real.shape[dim] or may_grow[dim] else 1)
        return self._checked(shape, strides, real)

    def _checked(self, shape: Any, strides: Any, real: TensorSpec) -> TensorSpec:
        """Holds a rule's answer against the real result, and keeps sizes from being 0 or 1 unless data decides."""
        numbers = self.numbers
        sizes = tuple(map(numbers.value, shape))
        assume(sizes == real.shape)
        is_empty = 0 in real.shape
        for size, stride, real_size, real_stride in zip(shape, strides, sizes, real.strides, strict=True):
            assume(real_size == 1 or is_empty or numbers.value(stride) == real_stride)
            if not is_from_data(numbers.simplify(size)):
                numbers.test("ge" if real_size > 1 else "eq", size, min(real_size, 2))
        shape = [size if n > 1 or is_from_data(size) else n for size, n in zip(map(numbers.simplify, shape), sizes)]
        return TensorSpec(tuple(shape), tuple(map(numbers.simplify, strides)), real.dtype, real.device)


def _is_lowered(op: Any) -> bool:
    from lampwork.lowering import lowering_of

    return lowering_of(op) is not None


def _as_lists(argument: Any) -> Any:
    return list(argument) if isinstance(argument, tuple) else argument
