"""A seeded slice of the fuzzer, and proof that it notices faults. `python -m fuzz` is the long run."""

import signal
from contextlib import closing

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fuzz.fence_probe import read_at
from fuzz.program import Freedom, Input, Program, Statement, make_inputs
from fuzz.referee import disagreement
from fuzz.shrink import shrink
from fuzz.trial import Outcome, Worker

PROGRAM = Program(
    inputs=(Input("x0", "float32", ((5, 33),), "quarters", gap=3), Input("x1", "float32", ((33,),))),
    statements=(
        Statement("v0", "x0 + x1"),
        Statement("v1", "v0.softmax(-1)", Freedom.ROUNDING),
        Statement("v2", "x0.neg_()", writes=True),
        Statement("v3", "x0.floor()"),
    ),
    outputs=("v1", "v3"),
    options={"dynamic": False},
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("count", "symbolic_share"), [(80, 0), (8, 1)], ids=["static", "symbolic"])
def test_random_programs_agree_with_eager(count, symbolic_share):
    outcomes = []

    # Hypothesis chooses the seeds. Shrinking is ours: cutting statements takes far fewer compiles than cutting choices.
    @settings(max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(st.integers(0, 10**9))
    def run(seed):
        if program := worker.generate(seed, symbolic_share):
            outcomes.append((program, worker.attempt(program)))

    with closing(Worker()) as worker:
        run()
        for program, outcome in outcomes:
            if outcome.fault:
                program, outcome = shrink(program, outcome, worker.attempt)
                pytest.fail(f"{program}{outcome.fault}", pytrace=False)
    assert sum(outcome.native for _, outcome in outcomes) >= 0.8 * count  # some programs only make views


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda results: None, None),
        (lambda results: results[0].mul_(1 + 2e-7), None),
        (lambda results: results[0][4, 32].add_(1e-4), "values"),
        (lambda results: results[0][0, 0].fill_(float("nan")), "values"),
        (lambda results: results[1].add_(0.0), "values"),  # loses the sign of -0
        (lambda results: results[2][33].add_(1), "values"),  # between two rows of the input
        (lambda results: results.__setitem__(1, results[1].t().contiguous().t()), "layout"),
    ],
)
def test_the_referee_allows_rounding_and_nothing_else(damage, kind):
    tensors, buffers = make_inputs(PROGRAM, 0, 0)
    results = PROGRAM.function()(*tensors) + buffers
    damage(results)
    assert Outcome(disagreement(PROGRAM, 0, 0, results)).kind == kind


@pytest.mark.parametrize(("inside", "outside"), [(19, 20), (0, -1)])
def test_a_byte_beyond_a_fenced_buffer_crashes_only_the_worker(inside, outside):
    with closing(Worker()) as worker:
        assert worker.call(read_at, inside).fault is None
        assert worker.call(read_at, outside).fault in [
            f"crash: exit status {-number}" for number in (signal.SIGSEGV, signal.SIGBUS)
        ]


def test_shrinking_leaves_only_the_guilty_statement():
    def attempt(program):
        return Outcome("values: softmax" if "softmax" in program.source else None)

    program, _ = shrink(PROGRAM, attempt(PROGRAM), attempt)
    assert [len(program.inputs), len(program.statements), len(program.outputs)] == [1, 1, 1]
