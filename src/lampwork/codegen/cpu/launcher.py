"""The native code that runs a whole program in one call: it walks a table of kernels, on every thread of a team.

A call is described by an array of 64-bit words:

    [table, numbers, threads, 0, arena, tensor, tensor, ...]

Each argument of a kernel is one of the words from the 0 on, plus one of the `numbers`: so a tensor, a slot of the
arena, or a size. The table is `[steps, most arguments]` and then, for each step,

    [function, flags, argument count, word, number, word, number, ...]

A step without a function is a gate: if the byte at its one argument is zero, the call returns that step's number,
counted from 1. The arena starts with a header, and `numbers` with where each thread's scratch lies in it.
"""

from __future__ import annotations

from collections.abc import Callable

from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.frame import BARRIER
from lampwork.codegen.cpu.target import Target
from lampwork.codegen.cpu.values import I8, I32, I64, POINTER, VOID, Cell, Type, Value

_TABLE, _NUMBERS, _THREADS, FIRST_WORD, _ARENA = range(5)
SCRATCH_START, SCRATCH_STRIDE = range(2)
AFTER_BARRIER, ALONE = 1, 2

ARENA_HEADER_BYTES = 256
_ARRIVALS, _STATUS, _STARTED, _TEAM_SIZE = (
    0,
    16,
    17,
    18,
)  # words of the header; arrivals have a cache line to themselves

# The three ways to run a program, each `(call) -> status`.
ON_THIS_THREAD, IN_OPENMP, ON_NEW_THREADS = "lampwork_on_this_thread", "lampwork_in_openmp", "lampwork_on_new_threads"
_MEMBER, _OPENMP_MEMBER, _NEW_MEMBER = "lampwork_member", "lampwork_openmp_member", "lampwork_new_member"

# About 20 microseconds. A longer wait suggests that the thread being waited for needs this core.
_SPINS_BEFORE_YIELDING = 1000


def _word(b: Builder, array: Value, number: int | Value, type_: Type = I64) -> Value:
    return b.load(b.offset(array, I64, number), type_)


def _member(target: Target) -> Builder:
    """`(call, thread, threads) -> status`. For more than one thread, the header's count of arrivals must be 0."""
    b = Builder(target, _MEMBER, [POINTER, I64, I64], I64)
    call, thread, threads = b.parameters
    table, numbers, arena = (_word(b, call, field, POINTER) for field in (_TABLE, _NUMBERS, _ARENA))
    scratch = b.offset(arena, I8, _word(b, numbers, SCRATCH_START) + thread * _word(b, numbers, SCRATCH_STRIDE))
    steps = _word(b, table, 0)
    arguments = b.pinned(POINTER, f"alloca i64, {_word(b, table, 1)}")

    entry, done, status = Cell(b.offset(table, I64, 2)), Cell(b.constant(0)), Cell(b.constant(0))
    with b.repeat(steps > 0, carry=[entry, done, status]) as again:
        function, flags, count = _word(b, entry.value, 0, POINTER), _word(b, entry.value, 1), _word(b, entry.value, 2)
        with b.loop(count) as number:
            word = _word(b, call, _word(b, entry.value, 2 * number + 3) + FIRST_WORD)
            b.store(b.offset(arguments, I64, number), word + _word(b, numbers, _word(b, entry.value, 2 * number + 4)))
        with b.when((flags & AFTER_BARRIER).differs(0)):
            b.call(BARRIER, VOID, arena, threads)
        entry.value, done.value = b.offset(entry.value, I64, 2 * count + 3), done.value + 1
        with b.when(function.equals(0), carry=[status]):
            status.value = b.select(b.load(_word(b, arguments, 0, POINTER), I8).equals(0), done.value, 0)
        alone = (flags & ALONE).differs(0)
        with b.when(function.differs(0) & (~alone | thread.equals(0))):
            b.call(function, VOID, arguments, scratch, thread, b.select(alone, 1, threads), arena)
        again.value = (done.value < steps) & status.value.equals(0)
    b.result = status.value
    return b


def _barrier(target: Target) -> Builder:
    """`(arena, threads)`. Arrivals are only ever counted up, so that there is nothing to reset between barriers."""
    b = Builder(target, BARRIER, [POINTER, I64])
    arena, threads = b.parameters
    with b.when(threads > 1):
        arrivals = b.offset(arena, I64, _ARRIVALS)
        all_arrived = (b.pinned(I64, f"atomicrmw add {arrivals}, i64 1 acq_rel") // threads + 1) * threads
        spins = Cell(b.constant(0))
        with b.repeat(carry=[spins]) as again:
            again.value = b.pinned(I64, f"load atomic i64, {arrivals} acquire, align 8") < all_arrived
            with b.when(again.value):
                if target.architecture == "x86_64":
                    b.call("llvm.x86.sse2.pause", VOID)
                with b.when(spins.value > _SPINS_BEFORE_YIELDING):
                    b.call("sched_yield", I32)
            spins.value = spins.value + 1
    return b


def _on_this_thread(target: Target) -> Builder:
    b = Builder(target, ON_THIS_THREAD, [POINTER], I64)
    b.result = b.call(_MEMBER, I64, b.parameters[0], b.constant(0), b.constant(1))
    return b


def _in_openmp(target: Target) -> Builder:
    """On PyTorch's OpenMP threads: as many of those asked for as come."""
    b = Builder(target, IN_OPENMP, [POINTER], I64)
    [call] = b.parameters
    arena = _word(b, call, _ARENA, POINTER)
    b.store(b.offset(arena, I64, _ARRIVALS), b.constant(0))
    member = b.function(_OPENMP_MEMBER, VOID, [POINTER])
    b.call("GOMP_parallel", VOID, member, call, _word(b, call, _THREADS).to(I32), b.constant(0, I32))
    b.result = _word(b, arena, _STATUS)
    return b


def _openmp_member(target: Target) -> Builder:
    b = Builder(target, _OPENMP_MEMBER, [POINTER])
    [call] = b.parameters
    thread, threads = (b.call(name, I32).to(I64) for name in ("omp_get_thread_num", "omp_get_num_threads"))
    status = b.call(_MEMBER, I64, call, thread, threads)
    with b.when(thread.equals(0)):
        b.store(b.offset(_word(b, call, _ARENA, POINTER), I64, _STATUS), status)
    return b


def _on_new_threads(target: Target) -> Builder:
    """On threads that last for this call, and so leave nothing for a fork or an interrupt to break."""
    b = Builder(target, ON_NEW_THREADS, [POINTER], I64)
    [call] = b.parameters
    arena, wanted = _word(b, call, _ARENA, POINTER), _word(b, call, _THREADS)
    for word in (_ARRIVALS, _STARTED, _TEAM_SIZE):
        b.store(b.offset(arena, I64, word), b.constant(0))
    handles, started, null = b.pinned(POINTER, f"alloca i64, {wanted}"), Cell(b.constant(0)), b.constant(0, POINTER)
    with b.loop(wanted - 1, carry=[started]):
        member = b.function(_NEW_MEMBER, POINTER, [POINTER])
        error = b.call("pthread_create", I32, b.offset(handles, I64, started.value), null, member, call)
        started.value = started.value + error.equals(0).to(I64, signed=False)
    b.do(f"store atomic {started.value + 1}, {b.offset(arena, I64, _TEAM_SIZE)} release, align 8")
    b.result = b.call(_MEMBER, I64, call, b.constant(0), started.value + 1)
    with b.loop(started.value) as number:
        b.call("pthread_join", I32, _word(b, handles, number), null)
    return b


def _new_member(target: Target) -> Builder:
    b = Builder(target, _NEW_MEMBER, [POINTER], POINTER)
    [call] = b.parameters
    arena, threads = _word(b, call, _ARENA, POINTER), Cell(b.constant(0))
    thread = b.pinned(I64, f"atomicrmw add {b.offset(arena, I64, _STARTED)}, i64 1 acq_rel") + 1
    with b.repeat(carry=[threads]) as again:
        threads.value = b.pinned(I64, f"load atomic i64, {b.offset(arena, I64, _TEAM_SIZE)} acquire, align 8")
        again.value = threads.value.equals(0)
        with b.when(again.value):
            b.call("sched_yield", I32)
    b.call(_MEMBER, I64, call, thread, threads.value)
    b.result = b.constant(0, POINTER)
    return b


LAUNCHER_FUNCTIONS: dict[str, Callable[[Target], Builder]] = {
    _MEMBER: _member,
    BARRIER: _barrier,
    ON_THIS_THREAD: _on_this_thread,
    ON_NEW_THREADS: _on_new_threads,
    _NEW_MEMBER: _new_member,
    IN_OPENMP: _in_openmp,
    _OPENMP_MEMBER: _openmp_member,
}
