"""Finds the version that serves a call, and makes one when none does."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from lampwork import logs
from lampwork.capture import tensor_guards
from lampwork.capture.domain import as_written
from lampwork.capture.interpreter import SUPPORTED
from lampwork.capture.interpreter.machine import Unproved
from lampwork.capture.interpreter.models import Model
from lampwork.capture.recorder import NEEDS_GRADIENTS
from lampwork.capture.recording import Capture, Recording
from lampwork.frontend.building import report_internal_error
from lampwork.frontend.native import NativeVersion, Stopped
from lampwork.frontend.request import Request
from lampwork.frontend.version import Version

if TYPE_CHECKING:
    from lampwork.frontend.dynamo_route import DynamoRoute

NESTED_MODELS: dict[int, Model] = {}
# Libraries keep their state in globals while `is_compiling()`, so one thread captures at a time. A thread that has
# waited this long may hold a lock that the capture needs, so it runs its call in PyTorch.
_PATIENCE_SECONDS = 60
_capturing = threading.RLock()


def _forget_lock() -> None:
    global _capturing
    _capturing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


class Dispatcher:
    def __init__(self, function: Callable[..., Any], request: Request, signed: object) -> None:
        self.function, self.request, self._signed = function, request, signed
        self.reset()

    def reset(self) -> None:
        self.records: list[Version] = []
        self.natives: tuple[NativeVersion, ...] = ()  # newest first; replaced whole, as other threads are reading it
        self.dynamo: dict[bool | None, DynamoRoute] = {}  # by the `dynamic` that it was given
        # By grad mode, why calls that no native version serves go to Dynamo, and with what `dynamic`.
        self._handed_over: dict[bool, tuple[str, bool | None]] = {}
        self._second_chances = 2
        if self.request.dynamic or not SUPPORTED:
            reason = "dynamic=True" if self.request.dynamic else "the capture doesn't know this version of Python"
            self._handed_over = dict.fromkeys((False, True), (reason, self.request.dynamic))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        natives, failed_check = self.natives, None
        for native in natives:
            found = native.check(self.function, args, kwargs)
            if found is not None:
                result = native.run(*found)
                if type(result) is not Stopped:
                    return result
                if result.label is None:
                    return self.function(*args, **kwargs)
                failed_check = failed_check or f"{native.checks[result.label]}, and isn't now"
        return self._miss(natives, failed_check, args, kwargs)

    def _miss(
        self, tried: tuple[NativeVersion, ...], failed_check: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if tensor_guards.is_intercepted():
            logs.graph_breaks.info("a call runs in PyTorch, as a dispatch mode, transform or tracer is watching it")
            return self.function(*args, **kwargs)
        if handed_over := self._handed_over.get(torch.is_grad_enabled()):
            return self._through_dynamo(*handed_over, args, kwargs)
        if tensor_guards.has_function_mode():
            return self._through_dynamo("a torch function mode is on", self.request.dynamic, args, kwargs)
        lock = _capturing
        if not lock.acquire(timeout=_PATIENCE_SECONDS):
            return self.function(*args, **kwargs)
        with contextlib.ExitStack() as held:
            held.callback(lock.release)
            if self.natives is tried and torch.is_grad_enabled() not in self._handed_over:
                reason = failed_check or self._explain(args, kwargs)
                if self._make_room(reason):
                    return self._capture(reason, held.close, args, kwargs)
        return self.call(args, kwargs)

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if not self.natives:
            return "first call"
        return self.natives[0].explain(self.function, args, kwargs) or "the state that the call reads changed"

    def _make_room(self, reason: str) -> bool:
        """False if the calls that need another version are to go to Dynamo, which can make one for all sizes."""
        request, name = self.request, getattr(self._signed, "__qualname__", type(self._signed).__name__)
        if self.natives:
            logs.recompiles.info("%s: %s", name, reason)
        if len(self.natives) < request.settings.recompile_limit:
            return True
        if request.dynamic is None and not request.fullgraph:
            reason = f"recompile_limit ({request.settings.recompile_limit}) was reached when {reason}"
            logs.recompiles.info("%s: other calls now go to Dynamo, as %s", name, reason)
            self._handed_over[torch.is_grad_enabled()] = reason, True
            return False
        idlest = min(reversed(self.natives), key=lambda native: native.record.calls - native.calls_at_last_eviction)
        logs.recompiles.info("%s: recompile_limit was reached, so the least used version is dropped", name)
        self.natives = tuple(native for native in self.natives if native is not idlest)
        self.records.remove(idlest.record)
        for native in self.natives:
            native.calls_at_last_eviction = native.record.calls
        return True

    def _capture(self, reason: str, unlock: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started, grad_mode = time.perf_counter(), torch.is_grad_enabled()
        capture = Capture(NESTED_MODELS, on_give_up=unlock)  # unseen code may wait for a thread that wants to capture
        try:
            result = capture.watch(self.function, self._signed, args, kwargs)
            try:
                outcome = capture.conclude(result)
            except Exception as error:
                report_internal_error(error, "capture", fatal=self.request.fullgraph)
                outcome = Unproved(f"the capture failed with {type(error).__name__}", "", 0, False)
            if isinstance(outcome, Recording):
                record = Version(reason, "native", compile_seconds=time.perf_counter() - started)
                self._add(NativeVersion(outcome, self.request, record), capture.inputs, args, kwargs)
                return result
        finally:
            capture.release()
        self._hand_over(outcome, grad_mode, args, kwargs)
        return result

    def _add(self, native: NativeVersion, inputs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A call that changed what it read, by counting or by setting something up, may never be seen again.
        if self.request.settings.require_full_compilation or native.check(self.function, args, kwargs) is not None:
            native.build(inputs)
        self.natives = (native, *self.natives)
        self.records.append(native.record)

    def _hand_over(self, unproved: Unproved, grad_mode: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        reason = as_written(str(unproved))
        if unproved.may_pass and self._second_chances:
            self._second_chances -= 1
            logs.graph_breaks.info("a call ran in PyTorch, as %s; the next will be watched again", reason)
            return
        logs.graph_breaks.info("later calls go through Dynamo, as %s", reason)
        if self.request.fullgraph and unproved.reason != NEEDS_GRADIENTS:
            from lampwork.frontend.dynamo_route import require_one_graph

            require_one_graph(self.function, reason, args, kwargs)
        self._handed_over[grad_mode] = reason, self.request.dynamic

    def _through_dynamo(self, reason: str, dynamic: bool | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (route := self.dynamo.get(dynamic)) is None:
            from lampwork.frontend.dynamo_route import DynamoRoute

            route = self.dynamo.setdefault(dynamic, DynamoRoute(self.function, self.request, dynamic, self.records))
        return route.call(reason, args, kwargs)
