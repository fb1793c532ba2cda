"""Other `torch.compile` back ends, given our graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.frontend.request import Request


def call_backend(request: Request, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Calls the request's back end as `torch.compile` would."""
    backend, keywords = request.backend, request.backend_keywords
    if backend == "inductor":
        backend = torch._TorchCompileInductorWrapper(keywords.get("mode"), keywords.get("options"), request.dynamic)
        keywords = {}
    elif isinstance(backend, str):
        from torch._dynamo import lookup_backend

        backend = lookup_backend(backend)
    assert callable(backend)
    compiled: Callable[..., Any] = backend(graph, list(inputs), **keywords)
    if not callable(compiled):
        raise TypeError(f"a back end must return a callable, but {request.backend!r} returned {compiled!r}")
    return compiled
