"""What a benchmark found, as plain data. The field names are the keys of `--json`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from lampwork.bench.engines import ENGINES


@dataclass(frozen=True)
class Compilation:
    """`lampwork.versions`, summed over the versions."""

    versions: int
    calls: int
    compile_seconds: float
    kernels: int
    torch_ops: list[str]


@dataclass(frozen=True)
class Start:
    """One fresh process. Both times run from the moment the model was loaded."""

    first_call_seconds: float
    second_call_seconds: float
    peak_bytes: int | None
    compilation: Compilation | None = None


@dataclass
class Result:
    """One engine's row. What could not be measured is None."""

    engine: str
    failure: str | None = None
    error: float | None = None
    steady_seconds: float | None = None
    speedup: float | None = None
    round_seconds: list[float] = field(default_factory=list)
    cold: Start | None = None
    cached: Start | None = None


@dataclass(frozen=True)
class Report:
    target: str
    inputs: str
    threads: int
    machine: str
    packages: dict[str, str]
    results: list[Result]

    @property
    def lampwork_failed(self) -> bool:
        return any(result.failure and ENGINES[result.engine].ours for result in self.results)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)
