"""Teaches the interpreter about tensors, and makes sure that the recorder sees all that PyTorch does with them."""

from __future__ import annotations

import functools
import math
import re
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from lampwork import _torch
from lampwork.capture import (
    costly_writes,
    direct_access,
    literals,
    model_tables,
    scripted,
    torch_models,
    value_checks,
    wrapper_tensors,
)
from lampwork.capture.audit import Audit
from lampwork.capture.gradients.transforms import Shadows
from lampwork.capture.interpreter import attributes, deferred
from lampwork.capture.interpreter.cuts import Site
from lampwork.capture.interpreter.domain import Domain
from lampwork.capture.interpreter.frames import Code
from lampwork.capture.interpreter.machine import Interpreter
from lampwork.capture.interpreter.models import Model
from lampwork.capture.interpreter.operators import read_plain
from lampwork.capture.interpreter.sources import IDENTICAL, MISSING, Source, helper_step
from lampwork.capture.origins import is_library_file
from lampwork.capture.random_generators import without_generators
from lampwork.capture.recorder import NEEDS_GRADIENTS, Recorder, is_ordinary, tensors_in
from lampwork.capture.rolling.roller import Roller
from lampwork.capture.symbolic import size_models  # noqa: F401  (it registers models)
from lampwork.capture.symbolic.attempts import FAILED, Attempts
from lampwork.capture.symbolic.history import CaptureOptions
from lampwork.capture.symbolic.integers import is_integer
from lampwork.capture.symbolic.leaves import map_leaves
from lampwork.capture.symbolic.numbers import TRACKED, Fact, Sized
from lampwork.capture.symbolic.selections import SELECTING
from lampwork.capture.trace import Inexpressible, TracedTensor
from lampwork.ir.index import product
from lampwork.ir.origin import Origin
from lampwork.runtime.interrupts import is_interrupt, raise_if_interrupt

# One cut around a function of these is cheaper than the dozens inside it.
_WITHOUT_COMPUTING = tuple(
    f"torch.{name}" for name in ("serialization", "_tensor_str", "utils.data.dataloader", "utils.tensorboard", "hub")
)
_MODULE_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


@dataclass(frozen=True, slots=True)
class Input:
    tensor: torch.Tensor
    value: TracedTensor
    version: int | None  # when it was first read. An inference tensor has none

    def has_same_version(self) -> bool:
        return self.version is not None and self.tensor._version == self.version


class TensorInterpreter(Interpreter):
    domain: TensorDomain

    def __init__(
        self,
        models: dict[int, Model],
        on_give_up: Callable[[], None],
        policy: CaptureOptions,
        codes: dict[int, Code] | None = None,
    ) -> None:
        super().__init__(TensorDomain(self, models, on_give_up, policy), codes)


class TensorDomain(Domain):
    NEEDS_GRADIENTS = NEEDS_GRADIENTS
    tuple_types = frozenset([torch.Size])
    number_types = TRACKED | deferred.DEFERRED
    package = "torch"

    def __init__(
        self, vm: TensorInterpreter, models: dict[int, Model], on_give_up: Callable[[], None], policy: CaptureOptions
    ) -> None:
        scalar_types = torch_models.numpy_scalar_types()
        self.atom_types = frozenset([*torch_models.ATOM_TYPES, *scalar_types])
        self.models = model_tables.current_models() | models
        self.vm, self.on_give_up = vm, on_give_up
        self.recorder = Recorder(self.where, vm.give_up, policy)
        self.tracer, self.work = self.recorder.tracer, self.recorder.trace.nodes
        self.tracer.site = vm.site
        self.tracer.numbers.on_fact = self._note_fact
        self.check_sites: list[Site | None] = []  # by label, the instruction that needed each check
        self.volatile_checks: set[int] = set()  # those of a float, which is unlikely ever to come again
        self.strangers: set[int] = set()
        self._passing_on = models  # those of compiled functions and modules, which only pass their arguments on
        self._scope_site: Site | None = None
        self.inputs: dict[Source, Input] = {}
        self.open_scopes = 0  # of inference mode, whose exit puts back the dispatch keys that it found on entry
        self.reads_autocast = False
        self.has_written_a_part = False  # of a large input: see `costly_writes`
        self.meets_wrappers = False  # see `wrapper_tensors`
        self.shadows: Shadows | None = None  # once the call has used `torch.func`
        self.functions: set[str] = set()  # the names of those of PyTorch's that were called
        self.roller = Roller(vm)
        self.rolls_loops = policy.runs_loops
        self.padded_twins: dict[int, tuple[Any, Any, Any]] = {}
        self._callers: dict[int, tuple[str, type]] = {}  # by the id of an old module, its path and class

    def _note_fact(self, fact: Fact) -> None:
        if self.vm.frame is not None:
            self.vm.accesses.note_fixed(fact)
            self.vm.note_fixed_size()

    def adopt(self, value: Any, source: Source) -> bool:
        if not self.is_leaf(value):
            return False
        if wrapper_tensors.can_follow(value):
            self.meets_wrappers = True
            wrapper_tensors.guard(value, source)
            return False
        if _is_of_another_layout(value):  # only what is done with it needs a cut
            self.strangers.add(id(value))
            Source(source, _OF_ANOTHER_LAYOUT).tests.append((IDENTICAL, True))
            return False
        if not is_ordinary(value) or _torch.is_functorch_wrapper(value):
            self.vm.give_up(f"{as_written(source.spelled())} isn't an ordinary dense tensor")
        elif self.recorder.find(value) is not None:
            self.vm.give_up("a tensor made in the call turned up in state from before it", may_pass=True)
        else:
            with self._keeping_books():
                spec = self.tracer.input_spec(value, source)
                version = None if value.is_inference() else value._version
                self.inputs[source] = Input(value, self.recorder.add_input(value, spec), version)
        return True

    @contextmanager
    def _keeping_books(self) -> Iterator[None]:
        """For work of our own. The user's `getattr` or `except` would take its errors for theirs."""
        try:
            yield
        except Inexpressible as error:
            self.vm.give_up(str(error))
        except Exception as error:
            raise_if_interrupt(error)
            self.recorder.internal_error = error
            self.vm.give_up("the capture failed")

    def follow(self, value: Any, source: Source, is_changing: bool = False) -> Any:
        if not self.vm.watching:
            return None
        policy = self.tracer.policy
        if type(value) is str:
            earlier = policy.history.observe(source.place(), value)
            is_changing |= policy.follows_numbers and any(type(old) is str and old != value for old in earlier)
        else:
            if is_changing:  # so it needn't wait for a second capture to become a symbol
                policy.history.observe(source.place(), value + 1 if type(value) is int else math.nan)
            if (number := self.tracer.input_number(value, source)) is not None or type(value) is int:
                return number
        return deferred.read(self.vm, value, source) if is_changing else None

    def is_changing(self, value: Any, source: Source) -> bool:
        return any(
            old != value for old in self.tracer.policy.history.observe(source.place(), value) if type(old) is tuple
        )

    def compute(self, function: Any, *args: Any) -> Any:
        return self.tracer.numbers.compute(function, *[deferred.fix(self.vm, argument) for argument in args])

    def fix(self, value: Any) -> Any:
        return map_leaves(self._fix, value) if self.tracer.is_active or self.vm.has_deferred else value

    def _fix(self, leaf: Any) -> Any:
        if type(leaf) not in TRACKED:
            return deferred.fix(self.vm, leaf)
        self.vm.accesses.note_fixed(plain := self.tracer.numbers.fix(leaf))
        return plain

    def places(self, indexed: Any, bounds: tuple[Any, ...]) -> Any:
        if type(indexed) not in (torch.Tensor, torch.nn.Parameter) or len(bounds) > 2:
            return None
        if not all(type(bound) in (int, Sized) for bound in bounds) or not self.is_leaf(indexed):
            return None
        if not self.compute(int.__le__, *(0, *bounds)[-2:]):  # or `arange` would raise
            return None
        return self.call(torch.arange, "arange", bounds, {"device": indexed.device})

    def form_of(self, value: Any) -> Any:
        return value.shape if type(value) is torch.Tensor else type(value) if type(value) in (int, float) else id(value)

    def are_aliases(self, first: Any, second: Any) -> bool:
        values = [self.recorder.find(tensor) for tensor in (first, second) if self.is_leaf(tensor)]
        return len(values) == 2 and None not in values and values[0].root is values[1].root  # type: ignore[union-attr]

    def snapshot(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.requires_grad:  # the others print more than their values
            return MISSING
        return self.call(torch.clone, "clone", (value,), {})

    def is_leaf(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor) and id(value) not in self.strangers

    def would_look_at_a_stranger(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        is_ours = id(function) in self.models or self.model_for(function) is not None
        is_passed_on = id(function) in self._passing_on
        return is_ours and not is_passed_on and not self.strangers.isdisjoint(map(id, arguments))

    def model_for(self, function: Any) -> Model | None:
        return torch_models.model_for(function) or scripted.model_for(function) or _unhidden(function)

    def read_attribute(self, descriptor: Any, owner: Any) -> Any:
        name = descriptor.__name__
        if descriptor.__objclass__ is not _torch.TensorBase or id(owner) in self.strangers:
            return MISSING
        if self.meets_wrappers and wrapper_tensors.is_wrapper(owner):
            return wrapper_tensors.call(self.vm, descriptor.__get__, name, (owner,), {})
        if self.shadows is not None and name == "shape" and _torch.is_functorch_wrapper(owner):
            return self.shadows.shape(owner)
        if name in ("shape", "nbytes") and self.tracer.is_active and (spec := self.tracer.symbolic_spec(owner)):
            number = self.tracer.numbers.number
            return (
                torch.Size(map(number, spec.shape)) if name == "shape" else number(product(spec.shape) * owner.itemsize)
            )
        if name in torch_models.METADATA_ATTRIBUTES and not (name == "shape" and owner.is_nested):
            return descriptor.__get__(owner)
        if name in torch_models.VIEW_ATTRIBUTES:
            view = self.call(descriptor.__get__, name, (owner,), {})
            return self._as_data(view) if name == "data" else view
        if name in torch_models.GUARDED_ATTRIBUTES:
            return self.vm.accesses.read_slot(owner, descriptor)
        return MISSING

    def _as_data(self, detached: torch.Tensor) -> torch.Tensor:
        """`.data` reaches the recorder as a plain `detach`. Of a symbolic tensor, that is also all that it gives."""
        with self.recorder.paused():
            data = detached.data
        if self.vm.watching:
            (value := self.recorder.value_of(detached)).is_data = True
            self.recorder.add_twin(data, value)
        return data

    def obstacle(self, function: types.FunctionType) -> str | None:
        if vars(function).get("_torchdynamo_disable"):
            return "is marked with torch.compiler.disable"
        home = function.__globals__.get("__name__")
        if type(home) is str and home.startswith(_WITHOUT_COMPUTING):
            return "works on memory, files or text"
        if type(home) is str and home.startswith("torch._dynamo."):
            return (
                None
                if home in ("torch._dynamo.external_utils", "torch._dynamo.compiled_autograd")
                else "is for Dynamo to handle"
            )
        return None

    def at_loop_head(self, frame: Any, counter: Any) -> None:
        self.roller.at_head(frame, counter)

    def is_library(self, file: str) -> bool:
        return is_library_file(file)

    def paused(self) -> AbstractContextManager[Any]:
        return self.recorder.paused()

    def open_scope(self) -> None:
        """No cut can fall before `open_scopes` is back at zero. One that must is moved here, from the next call on."""
        if not self.open_scopes:
            self._scope_site = self.vm.site()
        self.open_scopes += 1

    def can_cut(self) -> bool:
        return not (self.open_scopes or self.recorder.depth or _torch.are_transforms_active())

    def scope_site(self) -> Site | None:
        return self._scope_site if self.open_scopes else None

    def note_checks(self, site: Site | None = None) -> None:
        if count := len(self.recorder.checks) - len(self.check_sites):
            self.check_sites += [site or self.vm.site()] * count

    def stop(self) -> None:
        self.recorder.is_recording = False
        self._leave_dispatcher()
        self.on_give_up()

    def _leave_dispatcher(self) -> None:
        if not self.recorder.depth and not self.open_scopes:
            self.recorder.uninstall()

    def call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls one of PyTorch's C functions, and accounts for its every tensor and its result."""
        vm, recorder = self.vm, self.recorder
        if args and type(args[0]) is list and vm.has_gathered(args[0]):
            return vm.opaque(function, *args, **kwargs)
        if vm.can_cut_again() and (reason := costly_writes.reason_to_cut(vm, name, args)):
            vm.cut(reason)
        read_plain(vm, without_generators(vm, (*args, *kwargs.values())), leaves=True, numbers=True)
        if not vm.watching:
            return function(*args, **kwargs)
        if self.meets_wrappers and any(map(wrapper_tensors.is_wrapper, tensors_in((args, kwargs)))):
            return wrapper_tensors.call(vm, function, name, args, kwargs)
        if self.shadows is not None and self.shadows.concern(args, kwargs):
            self.functions.add(name)
            return self.shadows.call(function, None if name in torch_models.METADATA_FUNCTIONS else name, args, kwargs)
        if name in torch_models.METADATA_FUNCTIONS:
            return self._run(function, name, args, kwargs)
        self.functions.add(name)
        try:
            if literals.CONSTRUCTORS.match(name) and (made := self._stack(function, args, kwargs)) is not None:
                return made
            if name in direct_access.INDEXING and type(args[1]) is tuple:
                args = (args[0], tuple([self._as_index(part, args[0].device) for part in args[1]]), *args[2:])
            with self._keeping_books():
                if not direct_access.is_trusted(name):
                    raise Inexpressible(f"it calls {name}, which may reach a tensor's memory without an operator")
                for tensor in direct_access.read_directly(name, args, kwargs):
                    self.pin(tensor)
            return self._call_watched(function, name, args, kwargs) if vm.watching else function(*args, **kwargs)
        except Exception as error:
            # A TypeError comes from parsing the arguments, not from their values.
            if not isinstance(error, TypeError) or is_interrupt(error):
                vm.give_up_on(error, f"{name} raised {type(error).__name__}")
            raise
        finally:
            recorder.unread = {}
            self.note_checks()
            if not vm.watching:
                self._leave_dispatcher()

    def _as_index(self, part: Any, device: torch.device) -> Any:
        """Makes the tensor for a list in an index before PyTorch would, so that it follows the tensors in the list."""
        if not literals.is_list_of_places(part):
            return part
        return self.call(torch.tensor, "tensor", (part,), {"dtype": torch.int64, "device": device})

    def _stack(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Calls a constructor whose data holds tensors. None if the graph can't follow those."""
        if (data := literals.data_of(args, kwargs)) is None:
            return None
        with self.recorder.paused():
            made: torch.Tensor = function(*args, **kwargs)
            if not literals.can_stack(data, made):
                return None
            with self._keeping_books():
                self.tracer.pin(data)
                literals.record(self.recorder, data, made)
        return made

    def _call_watched(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        audit = Audit(self.recorder, name, args, kwargs)
        # In inference mode, composite operators reach the recorder whole.
        is_cast = _torch.is_any_autocast_enabled() and torch.is_inference_mode_enabled()
        self.recorder.autocasts = tuple(filter(torch.is_autocast_enabled, ("cpu", "cuda"))) if is_cast else ()
        try:
            result = self._run(function, name, args, kwargs)
        finally:
            self.recorder.autocasts = ()
        if self.vm.watching:
            with self._keeping_books():
                for tensor in audit.close(result):
                    self.pin(tensor)
        return result

    def _run(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lets C++ see the symbols where it can work with them, and otherwise pins them."""
        tracer, recorder = self.tracer, self.recorder
        may_select = tracer.policy.follows_data and (name in SELECTING or any(map(is_integer, args)))
        if not tracer.is_active and not may_select:
            return _without_autocast_cache(function, args, kwargs)
        stand_ins: dict[int, Any] = {}
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        if not torch_models.WITH_FIXED_SIZES.search(name):
            if tracer.is_active:
                tracer.lift((args, kwargs), stand_ins)
            if not stand_ins and not may_select:
                return _without_autocast_cache(function, args, kwargs)
            with recorder.above_autograd() if is_tracked else nullcontext():
                lifted = tracer.lift((args, kwargs), {} if is_tracked else stand_ins)
                attempts = Attempts(recorder, name, (args, kwargs), lambda way: _without_autocast_cache(way, *lifted))
                if (result := attempts.run(function)) is not FAILED:
                    # A factory has set the flag on the stand-in.
                    return result.requires_grad_() if kwargs.get("requires_grad") is True else result
        return _without_autocast_cache(function, *tracer.pin((args, kwargs)))

    def pin(self, tensor: torch.Tensor, site: Site | None = None) -> None:
        """Makes the program check that the tensor has the values that it has now."""
        with self._keeping_books(), self.recorder.paused(), torch.no_grad():
            value_checks.pin(self.recorder, tensor)
        self.note_checks(site)

    def where(self) -> Origin | None:
        if (frame := self.vm.user_frame()) is None:
            return None
        firsts = [f.locals[0] for f in self.vm.frames() if f.locals]
        modules = {id(first): first for first in reversed(firsts) if issubclass(type(first), torch.nn.Module)}
        callers = tuple([self._callers.get(address) or self._caller(module) for address, module in modules.items()])
        return _shared_origin(frame.code.code.co_filename, frame.line, callers[-1][0] if callers else "", callers)

    def _caller(self, module: torch.nn.Module) -> tuple[str, type]:
        if (old := self.vm.accesses.olds.get(id(module))) is None:
            return "", type(module)
        path = _MODULE_TABLE.sub(r".\1", old.source.spelled()).partition(".")[2]
        return self._callers.setdefault(id(module), (path, type(module)))


def _is_of_another_layout(tensor: torch.Tensor) -> bool:
    """Sparse, quantised and the like. A subclass would spread to every result, and cut the call at every operator."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not _torch.is_functorch_wrapper(tensor)
    return is_plain and not tensor.is_meta and not is_ordinary(tensor)


_OF_ANOTHER_LAYOUT = helper_step(_is_of_another_layout, "whether {0} isn't an ordinary dense tensor")
_shared_origin = functools.lru_cache(maxsize=256)(Origin)


def as_written(text: str) -> str:
    """Spells PyTorch's functions, and the entries of a module's tables, as users know them."""
    text = text.replace("_VariableFunctionsClass.", "torch.")
    return _MODULE_TABLE.sub(lambda entry: f"[{entry[1]}]" if entry[1].isdigit() else f".{entry[1]}", text)


def _unhidden(function: Any) -> Model | None:
    """The first `torch.compile` of a process hides parts of the optimizers, which only Dynamo can't follow."""
    is_hidden = type(function) is types.FunctionType and vars(function).get("_torchdynamo_disable")
    return _call_wrapped if is_hidden and str(function.__module__).startswith("torch.optim") else None


def _call_wrapped(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.tail_call(attributes.get(vm, function, "__wrapped__"), args, kwargs)


def _without_autocast_cache(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A cast that autocast takes from its cache runs no operator."""
    if not (_torch.is_any_autocast_enabled() and torch.is_autocast_cache_enabled()):
        return function(*args, **kwargs)
    torch.set_autocast_cache_enabled(False)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(True)
