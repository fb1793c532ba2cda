"""Generated kernels, compiled by Triton for GPUs that need not be here."""

from gpu.harness import PYTEST, run_with_triton


def test_the_compiler_tests_pass():
    output = run_with_triton(*PYTEST, "tests/gpu/compiling.py", interpreted=False)
    assert "skipped" not in output
