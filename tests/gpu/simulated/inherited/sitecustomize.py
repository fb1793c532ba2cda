import sys

if not sys.orig_argv[-1].endswith("worker.py"):  # which only compiles kernels
    import gpu.simulated  # noqa: F401
