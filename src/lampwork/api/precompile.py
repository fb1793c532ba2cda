"""Builds versions from examples, before any real call."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.api import compiling as api
from lampwork.api.examples import (
    Example,
    Fillings,
    Resizer,
    as_example,
    copied,
    filled,
    fillings_of,
    is_mask,
    leaves_of,
    without_expansion,
)
from lampwork.api.exported import as_module, exported_inputs
from lampwork.api.setting_up import resizers_for, set_up_unnoticeably, snapshot_for
from lampwork.building.version import Version
from lampwork.capture.tensor_guards import is_intercepted
from lampwork.dispatch.dispatcher import Dispatcher
from lampwork.dispatch.native import NativeVersion
from lampwork.errors import LampworkError, LampworkWarning, SettingsError
from lampwork.graph import normal_form
from lampwork.graph.late_numbers import MEASURED
from lampwork.runtime.interrupts import raise_if_interrupt

# One call may only set something up, a few more may find where cuts must fall, and the last runs the programs.
_MOST_CALLS = 6
_LATER_ROUNDS = 2  # the second finds the state that every example of the first has had a hand in
_MOST_PATCHES = 8  # versions for the sizes in a range that the typical ones leave out


class _NeverSettles(Exception):
    """Each call leaves a state that needs another version."""


def precompile(model: Any, *examples: Any, **arguments: Any) -> Any:
    """Like `compile`, but the versions for the examples, and for the ranges in `dynamic`, are built before it returns.

    An example is a tuple of positional arguments, a mapping of keyword arguments, or an `Example`. The versions serve
    calls in the grad mode that is on now. The model, the examples and the random state stay as they were. What
    `torch.export` made brings its own example and ranges.
    """
    model = as_module(model)
    if not examples and (inputs := exported_inputs(model)):
        examples = (inputs.example(),)
    if not examples:
        raise SettingsError("precompile needs at least one example, such as precompile(model, (x,))")
    calls = [copied(as_example(example)) for example in examples]
    compiled = api.compile(model, **arguments)
    if (function := api.compiled_function(compiled)) is not None:  # or else compiling is disabled
        _Precompiler(function._dispatcher, compiled, calls).run()
    return compiled


def precompile_again(earlier: Dispatcher) -> Dispatcher:
    """The same examples, for the model and the grad mode as they are now."""
    dispatcher = Dispatcher(earlier.function, earlier.request, earlier.signed)
    _Precompiler(dispatcher, lambda *args, **kwargs: dispatcher.call(args, kwargs), earlier.examples).run()
    return dispatcher


def _measures_sizes(native: NativeVersion) -> bool:
    return any(symbol.name[0] == MEASURED for symbol in native.outline.numbers.values)


class _Precompiler:
    """Serves each call from the state in which the model is now, and then from those that calls leave it in."""

    def __init__(self, dispatcher: Dispatcher, compiled: Callable[..., Any], examples: Sequence[Example]) -> None:
        self._dispatcher, self._compiled, self._examples = dispatcher, compiled, list(examples)
        self._ranges = dispatcher.request.ranges
        owner = getattr(dispatcher.function, "__self__", dispatcher.function)
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._snapshot = snapshot_for(dispatcher, examples)
        self._changes_state = self._is_continuing = False

    def run(self) -> None:
        dispatcher, resizers = self._dispatcher, resizers_for(self._dispatcher, self._examples)
        dispatcher.examples, dispatcher.is_precompiling, dispatcher.backups = self._examples, True, []
        try:
            for example in self._examples:
                self._find_writes(example)
            self._serve_all(resizers)
            self._is_continuing = True
            with contextlib.suppress(_NeverSettles):
                for _ in range(_LATER_ROUNDS if self._changes_state else 0):
                    self._serve_all(resizers)
        finally:
            self._restore()
            dispatcher.is_precompiling, dispatcher.backups = False, None
        for record in dispatcher.records:
            record.calls = 0

    def _serve_all(self, resizers: list[Resizer]) -> None:
        branches = [self._branches(example) for example in self._examples]
        with self._mode_for_ranges():
            for resizer, ways in zip(resizers, branches):
                for fillings in ways:
                    self._cover(resizer, fillings)

    def _restore(self) -> None:
        backups = self._dispatcher.backups or []
        for tensor, contents in backups:
            self._snapshot.keep(tensor, contents)
        backups.clear()
        self._changes_state |= self._snapshot.has_changed()
        self._snapshot.restore()

    def _find_writes(self, example: Example) -> None:
        """A capture reports them too, but not those of what it leaves to PyTorch."""
        call = copied(example)
        try:
            with self._snapshot.finding_writes():
                self._compiled(*call.args, **call.kwargs)
        finally:
            self._restore()

    def _serve(self, example: Example, *, is_static: bool = False) -> NativeVersion | None:
        """Calls until a program has run, and gives its version unless the call is cut or goes through Dynamo."""
        if self._is_continuing:
            return self._settle(example, is_static)
        dispatcher = self._dispatcher
        if dispatcher.obstacles() and not dispatcher.must_set_up:
            self._find_writes(example)
        for _ in range(_MOST_CALLS):
            count = len(dispatcher.records)
            try:
                record = self._call(example, is_static)
            except BaseException:
                self._restore()
                raise
            if not dispatcher.must_set_up:
                ran_in_pytorch = len(dispatcher.records) == count and not (record or dispatcher.obstacles())
                has_set_up = ran_in_pytorch and not is_intercepted() and self._snapshot.has_changed()
                self._restore()
                if has_set_up:
                    self._get_past_setting_up(example)
            if record is not None:
                return self._native(record)
        return None

    def _get_past_setting_up(self, example: Example) -> None:
        """No version can make this model's first call. If its work can't be left done, PyTorch must do it again."""
        dispatcher = self._dispatcher
        if set_up_unnoticeably(dispatcher, self._snapshot):
            self._snapshot, self._changes_state = snapshot_for(dispatcher, self._examples), False
            for each in self._examples:
                self._find_writes(each)
        else:
            dispatcher.must_set_up, call = True, copied(example)
            dispatcher.function(*call.args, **call.kwargs)

    def _settle(self, example: Example, is_static: bool) -> NativeVersion | None:
        """Calls until a version serves the state that it has left itself."""
        last = None
        for _ in range(_MOST_CALLS + _LATER_ROUNDS):
            try:
                record = self._call(example, is_static)
            except LampworkError:
                raise
            except Exception as error:  # as from a cache that these calls have filled
                raise_if_interrupt(error)
                self._restore()
                return None
            if record is not None and (record is last or record.capture != "native"):
                return self._native(record)
            last = record
        raise _NeverSettles

    def _call(self, example: Example, is_static: bool) -> Version | None:
        """Gives the version whose program ran."""
        call, dispatcher = copied(example), self._dispatcher
        for tensor in leaves_of(call) if is_static and self._ranges else ():
            if isinstance(tensor, torch.Tensor):
                tensor._dynamo_static_indices = set(range(tensor.dim()))  # type: ignore[attr-defined]
        before, captures = {record: record.calls for record in dispatcher.records}, dispatcher.captures
        self._compiled(*call.args, **call.kwargs)
        if dispatcher.captures > captures:  # some segment of it has yet to run
            return None
        return next((record for record in dispatcher.records if record.calls > before.get(record, 0)), None)

    def _native(self, record: Version) -> NativeVersion | None:
        whole = (native for native in self._dispatcher.table.versions if native.cut is None)
        return next((native for native in whole if native.record is record), None)

    def _branches(self, example: Example) -> list[Fillings]:
        """Builds the example's versions. Gives a way to fill its masks for each path that they can send Python down."""
        if (dense := without_expansion(example)) is not None:
            self._serve(dense, is_static=True)
        own = self._serve(example, is_static=True)
        ways: dict[NativeVersion | None, Fillings] = {}
        for fillings in fillings_of(self._steering_masks(own, example) if own else []):
            try:
                ways.setdefault(self._serve(filled(example, fillings), is_static=True), fillings)
            except (LampworkError, _NeverSettles):
                raise
            except Exception as error:  # the model refuses such a mask, so there is nothing to cover
                raise_if_interrupt(error)
        ways.setdefault(own, {})
        return list(ways.values())

    def _steering_masks(self, native: NativeVersion, example: Example) -> list[int]:
        """The positions, among the example's leaves, of the masks on which a branch depends."""
        graph = native.graph.graph
        checks = graph.find_nodes(op="call_function", target=normal_form.check)
        steering = {check for check in checks if native.checks[check.args[1]].branch is not None}
        for node in reversed(graph.nodes) if steering else ():
            if node in steering:
                steering.update(node.all_input_nodes)
        found = native.check(self._dispatcher.function, example.args, example.kwargs) if steering else None
        inputs = zip(graph.find_nodes(op="placeholder"), found[0] if found else ())
        used = {id(value) for node, value in inputs if node in steering and isinstance(value, torch.Tensor)}
        return [position for position, leaf in enumerate(leaves_of(example)) if id(leaf) in used and is_mask(leaf)]

    def _mode_for_ranges(self) -> contextlib.AbstractContextManager[Any]:
        """A model in evaluation mode is being made ready to serve, even if gradients are on."""
        dispatcher = self._dispatcher
        if not self._ranges or not any(native.needs_gradients for native in dispatcher.table.versions):
            return contextlib.nullcontext()
        if self._module is None or self._module.training or dispatcher.request.settings.on_miss != "compile":
            return contextlib.nullcontext()
        self._warn(
            "The model is in evaluation mode, so its ranges of sizes are compiled for calls under torch.no_grad(). "
            "Call precompile there too."
        )
        return torch.no_grad()

    def _cover(self, resizer: Resizer, fillings: Fillings) -> None:
        function = self._dispatcher.function

        def serve(sizes: Sequence[int]) -> NativeVersion | None:
            try:
                return self._serve(filled(resizer.at(sizes), fillings))
            except Exception as error:
                raise_if_interrupt(error)
                error.add_note(f"precompile was trying {resizer.describe(sizes)}, which is in the ranges of `dynamic`")
                raise

        family = [serve(sizes) for sizes in resizer.typical_sizes()]
        # Guards don't show what a measured size must be, nor how state follows the largest size so far.
        if self._is_continuing or any(native and _measures_sizes(native) for native in family):
            family += [serve(sizes) for sizes in resizer.corners()]
        limit = len(family) + _MOST_PATCHES
        for sizes in resizer.probed_sizes():
            if None in family:  # only a call could tell whether the rest of one that is cut would be served
                return
            probe = resizer.at(sizes, has_values=False)
            if any(native and native.check(function, probe.args, probe.kwargs) for native in family):
                continue
            if len(family) == limit:
                self._warn(
                    f"The versions don't cover all of the ranges: none serves {resizer.describe(sizes)}. The model "
                    "depends on the exact size, and LAMPWORK_LOGS=recompiles says where."
                )
                return
            if (native := serve(sizes)) not in family:
                family.append(native)

    def _warn(self, message: str) -> None:
        if not self._is_continuing:
            warnings.warn(message, LampworkWarning, stacklevel=6)
