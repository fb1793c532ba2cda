"""CUDA graphs, as PyTorch offers them. All that `replay.py` needs of the hardware is here."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


class CudaGraphs:
    """Graphs that are recorded one after another and share their memory, and so must be replayed in that order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._last_stream: Any = None

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.version.hip

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        # A collection could destroy some other graph, which CUDA forbids while one is being recorded.
        collects = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream(self._device)):
                self._begin()
                try:
                    yield
                finally:
                    self._end()
        finally:
            if collects:
                gc.enable()

    def cut(self) -> None:
        """Ends one graph and starts the next."""
        self._graphs[-1].capture_end()
        self._begin()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # The generator keeps tensors that are made here, and later updates them in any mode.
        with torch.inference_mode(False):
            # Other threads, such as a data loader's, may go on using CUDA.
            self._graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        try:
            self._graphs[-1].capture_end()
        except Exception:
            # The random generator now refuses to draw outside a recording, until one ends well.
            with contextlib.suppress(Exception):
                self._pool = torch.cuda.graph_pool_handle()
                self._begin()
                torch.zeros(1, device=self._device)
                self._graphs[-1].capture_end()
            raise

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """For one use of the graphs and their memory, which must follow the last even on another stream."""
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def replay(self, number: int) -> None:
        self._graphs[number].replay()


def is_recording() -> bool:
    """Whether the caller is recording a CUDA graph of their own."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
