"""Finds the version that serves a call, and makes one when none does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lampwork.frontend.request import Request
from lampwork.frontend.version import Version


class Dispatcher:
    def __init__(self, function: Callable[..., Any], request: Request) -> None:
        self.function, self.request = function, request
        self.reset()

    def reset(self) -> None:
        self.records: list[Version] = []
        self.dynamo: Any = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.dynamo is None:
            from lampwork.frontend.dynamo_route import DynamoRoute

            self.dynamo = DynamoRoute(self.function, self.request, self.records)
        return self.dynamo.call("first call", args, kwargs)
