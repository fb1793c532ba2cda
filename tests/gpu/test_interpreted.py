"""Generated kernels, run by Triton's interpreter on CPU tensors."""

import re

from gpu.harness import PYTEST, run_with_triton


def test_the_device_tests_pass_in_the_interpreter():
    output = run_with_triton(*PYTEST, "tests/gpu/on_device", interpreted=True)
    assert int(re.search(r"(\d+) passed", output)[1]) > 50
    assert all("hardware" in line for line in output.splitlines() if line.startswith("SKIPPED"))


def test_a_slice_of_the_operator_database_agrees_with_eager(tmp_path):
    arguments = ["--journal", tmp_path / "journal.jsonl", "--shard", "3/29", "--samples", "1"]
    arguments += ["--dtypes", "float32", "bfloat16", "int64", "bool", "gradients"]
    output = run_with_triton("tests/gpu/sweep.py", "opinfo", *arguments, interpreted=True)
    assert int(re.search(r"(\d+) distinct kernels ran", output)[1]) > 50


def test_random_programs_agree_with_eager():
    output = run_with_triton("tests/gpu/sweep.py", "fuzz", "--seed", "0", "--programs", "12", interpreted=True)
    assert int(re.search(r"(\d+) agreed", output)[1]) >= 6
