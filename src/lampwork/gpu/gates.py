"""Reads the results of checks, which means waiting for the GPU. Where it is safe, that is put off to the call's end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.errors import CheckFailed


class Flag:
    """The result of a check, which the GPU may not have computed yet."""

    def __init__(self, holds: torch.Tensor, label: int | None) -> None:
        self.holds, self.label = holds, label
        self._copy: torch.Tensor = holds
        self._arrival: Any = None

    def send(self) -> Flag:
        """Queues a copy to the host, so that reading it will wait for no kernel that is launched later."""
        if self.holds.is_cuda:
            self._copy = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)
            self._copy.copy_(self.holds, non_blocking=True)
            self._arrival = torch.cuda.current_stream(self.holds.device).record_event()
        return self

    def check(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        if not self._copy.item():
            raise CheckFailed(self.label)


class _State(threading.local):
    pending: list[Flag] | None = None  # None unless checks are being put off
    recording = False  # a CUDA graph, during which nothing may wait


_state = _State()


def meet(holds: torch.Tensor, label: int | None, before_writes: bool) -> None:
    flag, pending = Flag(holds, label), _state.pending
    if pending is None:
        flag.check()
    else:
        pending.append(flag if _state.recording else flag.send())
        if before_writes:
            settle()


def settle() -> None:
    """Raises for the first check that was put off and has failed. This must come before any write to an input."""
    if _state.pending and not _state.recording:
        check_all(_state.pending)
        _state.pending.clear()


def check_all(flags: Sequence[Flag]) -> None:
    for flag in flags:
        flag.check()


def putting_off(run: Callable[..., Any], inputs: Sequence[Any], *, recording: bool = False) -> tuple[Any, list[Flag]]:
    """The results of a call, which are of no use unless all the flags hold."""
    flags: list[Flag] = []
    _state.pending, _state.recording = flags, recording
    try:
        return run(*inputs), flags
    finally:
        _state.pending, _state.recording = None, False
