"""The record of a sweep: one line of JSON for each operator or module in each type."""

import json
from dataclasses import asdict, dataclass, field

NO_PROGRAM = "(no program)"  # in place of an operator's name: the call was not captured as one graph


@dataclass
class Verdict:
    name: str
    dtype: str
    samples: int = 0
    native: int = 0  # samples on which a program of ours ran, with nothing left to PyTorch
    left: list = field(default_factory=list)  # what PyTorch ran for the others
    failures: list = field(default_factory=list)

    @property
    def is_native(self):
        return 0 < self.samples == self.native and not self.failures


def read_journal(path):
    verdicts = [Verdict(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return {(verdict.name, verdict.dtype): verdict for verdict in verdicts}


def record(path, verdict):
    with path.open("a") as journal:
        journal.write(json.dumps(asdict(verdict)) + "\n")
