"""The `lampwork` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from lampwork.bench import DEFAULT_ROUNDS
from lampwork.bench.engines import ENGINES
from lampwork.errors import LampworkError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except LampworkError as error:
        print(f"lampwork: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lampwork", description="A compiler for PyTorch programs.")
    parser.add_argument("--version", action="version", version=f"lampwork {version('lampwork')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "measure a model's accuracy, first call, steady time and memory, beside other engines"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "target",
        metavar="TARGET",
        help="file.py:function, returning (model, example inputs); or a Hugging Face model's name or folder",
    )
    bench.add_argument("--batch", type=positive_integer, help="a Hugging Face model's batch size (default: 1)")
    bench.add_argument(
        "--length",
        type=positive_integer,
        help="its tokens (default: 128), image side (default: the model's own) or audio samples (default: 16000)",
    )
    bench.add_argument(
        "--engines",
        type=engine_names,
        metavar="A,B",
        help=f"what to compare with eager, from {', '.join(ENGINES)} (default: lampwork and the installed peers)",
    )
    bench.add_argument(
        "--rounds", type=positive_integer, default=DEFAULT_ROUNDS, help="turns for each engine (default: %(default)s)"
    )
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")

    summary = "print the target, threads, cache and optional parts found"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=_doctor)
    return parser


def _bench(options: argparse.Namespace) -> int:
    from lampwork.bench.measure import measure
    from lampwork.bench.table import format_table
    from lampwork.bench.target import Target

    report = measure(Target(options.target, options.batch, options.length), options.engines, options.rounds)
    print(report.to_json() if options.json else format_table(report))
    return 1 if report.lampwork_failed else 0


def _doctor(options: argparse.Namespace) -> int:
    from lampwork.doctor import diagnose

    print(diagnose())
    return 0


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def engine_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in ENGINES:
            raise argparse.ArgumentTypeError(f"unknown engine {name!r}: choose from {', '.join(ENGINES)}")
    return names
