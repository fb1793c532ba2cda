"""Interrupts, exhausted memory and offsets beyond 32 bits. `soak.py` has the slow cases."""

import os
import resource
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import lampwork
from load.harness import Model, assert_close, in_own_process, memory_bytes, native_calls


def first_calls(compiled, x, interrupt_at=None):
    """Counts the calls of Lampwork's Python functions, and presses Ctrl-C at one of them."""
    package, count = str(Path(lampwork.__file__).parent), 0

    def watch(frame, event, argument):
        nonlocal count
        # Python discards an interrupt that arrives while it is finalising a generator.
        if event == "call" and frame.f_code.co_filename.startswith(package) and not frame.f_code.co_flags & 0x20:
            count += 1
            if count == interrupt_at:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        compiled(x)
        compiled(x)
    finally:
        sys.setprofile(None)
    return count


@in_own_process
def test_ctrl_c_at_any_stage_of_compiling_leaves_everything_usable():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, x = Model(), torch.randn(2, 20, 64)

    with tempfile.TemporaryDirectory() as caches, ThreadPoolExecutor(1) as other_thread:

        def afresh():
            lampwork.reset()
            os.environ["LAMPWORK_CACHE_DIR"] = tempfile.mkdtemp(dir=caches)
            return lampwork.compile(model)

        total = min(first_calls(afresh(), x) for _ in range(2))
        for share in [0.001, 0.003, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.4, 0.6, 0.8, 0.97]:
            compiled = afresh()
            with pytest.raises(KeyboardInterrupt):
                first_calls(compiled, x, max(1, int(share * total)))
            assert not is_in_torch_dispatch_mode()
            assert not torch.compiler.is_compiling()
            # On another thread, which would wait for ever for a lock that the interrupt left held.
            inputs = torch.randn(3, *x.shape)
            assert_close(list(other_thread.map(compiled, inputs)), [model(y) for y in inputs])
            assert native_calls(compiled), share


@in_own_process
def test_a_failed_allocation_raises_and_the_next_call_works():
    def large_result(x):
        return x[:, None, 0] + x[None, :, 1]

    def large_intermediate(x):
        return (x @ x.t()).relu() @ x

    small, large = torch.randn(50, 8), torch.randn(60_000, 8)
    functions = {lampwork.compile(function, dynamic=True): function for function in (large_result, large_intermediate)}
    for compiled in functions:
        compiled(small)
        compiled(small)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes("VmSize") + (2 << 30), resource.RLIM_INFINITY))
    for compiled, function in functions.items():
        with pytest.raises(RuntimeError, match="allocate"):
            compiled(large)
        before = native_calls(compiled)
        assert_close(compiled(small + 1), function(small + 1))
        assert native_calls(compiled) == before + 1


@in_own_process
def test_offsets_beyond_32_bits():
    # Pages that are never touched cost nothing.
    spread = torch.empty(2**32 + 100, dtype=torch.uint8).as_strided((5, 40), (2**30, 1))
    rows = torch.tensor([4, 0, 3])

    def function(x):
        results = x.sum(0), x.t().contiguous(), x[rows], x.float() @ x.float().t()
        x[2:].add_(1)
        return results

    compiled = lampwork.compile(function)
    for _ in range(3):
        dense = torch.randint(100, spread.shape, dtype=torch.uint8)
        assert_close(compiled(spread.copy_(dense)), function(dense))
        assert_close(spread, dense)
    assert native_calls(compiled)
