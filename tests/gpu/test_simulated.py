"""The tests that are meant for hardware, on a simulated GPU."""

import json
import platform
import re
import shutil

import pytest
import torch

from gpu.harness import PYTEST, run_with_triton

pytestmark = [
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"),
    pytest.mark.skipif(
        (platform.system(), platform.machine(), torch.version.cuda) != ("Linux", "x86_64", None),
        reason="is made for PyTorch's CPU build on x86-64 Linux",
    ),
]


@pytest.mark.parametrize("files", ["kernels models steps", "calls hardware libraries replay sizes"])
def test_the_device_tests_pass(files):
    paths = [f"tests/gpu/on_device/test_{name}.py" for name in files.split()]
    output = run_with_triton(*PYTEST, "-p", "gpu.simulated", *paths, interpreted=False)
    assert int(re.search(r"(\d+) passed", output)[1]) > 40


def test_the_command_for_hardware_runs_through(tmp_path):
    arguments = ["one_launch", "--compilers", "lampwork", "--cores", "1", "-k", "test_the_report_shows"]
    command = ["-m", "gpu.simulated", "benchmarks/gpu_check.py", *arguments, "-o", tmp_path / "gpu.json"]
    run_with_triton(*command, interpreted=False)
    record = json.loads((tmp_path / "gpu.json").read_text())
    assert record["tests"]["passed"] == 1 and not record["tests"]["failed"]
    assert record["speed"]["one_launch"]["lampwork"]["times"]
