"""From process start to first result, and resident memory, for saved models. See docs/saving.md."""

from __future__ import annotations

import argparse
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from suite import MODELS

from lampwork.bench.engines import SAVED
from lampwork.bench.loaders import LOADERS
from lampwork.bench.process import WorkerProcess
from lampwork.bench.startup import median_start, store_inputs, time_start
from lampwork.bench.table import SAVED_HEADINGS, saved_cells
from lampwork.bench.worker import Worker
from lampwork.cli import positive_integer
from lampwork.runtime.threads import usable_cores


def build(model: str, engine: str, folder: Path) -> float | None:
    """Gives the seconds that it took, or None if the file was there already."""
    if (folder / "filled").exists():
        return None
    print(f"building {model} for {engine}", file=sys.stderr, flush=True)
    with closing(WorkerProcess(folder, {})) as process:
        seconds, _ = process.call(Worker.export, engine, MODELS[model], folder)
        store_inputs(folder, process.call(Worker.examples))
    (folder / "filled").touch()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are kept; those found there are not built again")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=LOADERS, default=[SAVED, "onnxruntime", "aotinductor"])
    parser.add_argument("--rounds", type=positive_integer, default=5)
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()

    print(f"| model | {' | '.join(SAVED_HEADINGS)} |\n|---|---|{'---:|' * (len(SAVED_HEADINGS) - 1)}")
    for model in options.models:
        folders = {engine: options.folder.absolute() / model / engine for engine in options.engines}
        seconds = {engine: build(model, engine, folder) for engine, folder in folders.items()}
        if options.build_only:
            continue
        starts = {engine: [] for engine in folders}
        for engine in [*folders] * options.rounds:
            starts[engine].append(time_start(engine, folders[engine], usable_cores(), {"HF_HUB_OFFLINE": "1"}))
        for engine in folders:
            cells = saved_cells(replace(median_start(starts[engine]), build_seconds=seconds[engine]))
            print(f"| {model} | {engine} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
