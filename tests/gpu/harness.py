"""What the GPU tests share."""

import importlib.util
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import agreeing
import lampwork
from lampwork.backends.triton.running import kernel_for

ROOT = Path(__file__).parents[2]
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
# Without verification, which would hide a fault behind PyTorch's result.
TRITON = {"target": "triton", "verify": False}


agrees = partial(agreeing.agrees, **TRITON)


def calls(compiled):
    return sum(version.calls for version in lampwork.versions(compiled))


def blocks(compiled):
    programs = [built.program for version in lampwork.versions(compiled) for built in version.built]
    return [block for program in programs for block in program.blocks]


def sources(compiled):
    return [kernel_for(block.plan, launch).source for block in blocks(compiled) for launch in block.plan.launches]


def run_with_triton(*arguments, interpreted):
    """Runs Python in a process of its own: Triton fixes its mode on import, and changes what Dynamo does.

    LAMPWORK_TEST_TRITON may name a folder that has Triton, which keeps it out of the environment.
    """
    folder = os.environ.get("LAMPWORK_TEST_TRITON")
    if not folder and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    paths = [folder, ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "TRITON_INTERPRET": str(int(interpreted))}
    settings |= {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-4000:]
    return run.stdout
