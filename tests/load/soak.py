"""The load tests that take minutes or gigabytes. They run only when named: `pytest -s tests/load/soak.py`."""

import functools
import sys
from pathlib import Path

import torch

import lampwork
from load.harness import Model, assert_close, in_own_process, memory_bytes, native_calls


@in_own_process
def test_a_tensor_of_over_two_to_the_31_elements():
    def function(x):
        return x + 1, x.amax()

    compiled, count = lampwork.compile(function), 2**31 + 77
    x = torch.zeros(count, dtype=torch.uint8)
    for marker, place in enumerate([5, 2**31 + 3, count - 1], 10):
        x[place] = marker
        result, largest = compiled(x)
        assert largest == marker
        assert all(torch.equal(ours, part + 1) for ours, part in zip(result.split(2**26), x.split(2**26)))
        del result
    assert native_calls(compiled) >= 2


@in_own_process
def test_memory_does_not_grow_over_100_000_calls():
    model, inputs = Model(), [torch.randn(2, length, 64) for length in (4, 7, 9, 16)]
    compiled = lampwork.compile(model)

    def call(times):
        for number in range(times):
            compiled(inputs[number % len(inputs)])
        return memory_bytes()

    before = call(2_000)
    growth = call(100_000) - before
    print(f"Resident memory grew by {growth >> 10} KiB")
    assert growth < 1 << 20  # ten bytes a call
    assert native_calls(compiled) > 100_000
    assert_close(compiled(inputs[0]), model(inputs[0]))


def executable_bytes():
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]  # those without a file
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def empty_bounded_tables():
    """The compiler's memo tables take thousands of models to fill, and until then would hide a leak."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("lampwork.") else ():
            if isinstance(value, functools._lru_cache_wrapper) and value.cache_info().maxsize is not None:
                value.cache_clear()


@in_own_process
def test_memory_does_not_grow_over_1_000_models_compiled_and_dropped():
    def cycle(numbers):
        for number in numbers:
            # A size of its own, so that each model needs new machine code.
            model = torch.nn.Sequential(torch.nn.Linear(64, 2000 - number), torch.nn.Tanh()).requires_grad_(False)
            compiled = lampwork.compile(model)
            for x in torch.randn(2, 3, 64):
                assert_close(compiled(x), model(x))
            assert native_calls(compiled)
            if number % 20 == 0:
                empty_bounded_tables()
        return memory_bytes(), sys.getallocatedblocks(), executable_bytes()

    before = cycle(range(101))
    resident, objects, code = (now - then for now, then in zip(cycle(range(101, 1101)), before))
    print(f"Resident memory grew by {resident >> 10} KiB, Python's objects by {objects}, and code by {code} bytes")
    # Resident memory also moves with the heap's fragmentation, so the other two are the finer measures.
    assert resident < 10 << 20 and objects < 2000 and code == 0, (resident, objects, code)
