"""A seeded slice of the fuzzer of histories, and proof that it notices faults. The long run is in `histories`."""

import pytest

from fuzz.histories.machine import History, fuzz, shortened
from fuzz.histories.twins import totals
from lampwork.api.trials.snapshot import Snapshot


def test_random_histories_agree_with_eager():
    totals.clear()
    for failure in fuzz(seed=2, histories=8, steps=16):
        history, error = shortened(*failure, attempts=30)
        pytest.fail(f"{error!r}\n{history}", pytrace=False)
    assert totals["calls"] >= 60 and totals["compiled calls"] >= totals["calls"] / 2


def test_a_planted_fault_is_found_and_printed_as_a_short_script(monkeypatch):
    history = History({"layers": ["Dense", "Counting"]}, [("reset", {}), ("cast", {}), ("precompile", {})])
    assert history.error() is None
    monkeypatch.setattr(Snapshot, "restore", lambda self: None)
    short, _ = shortened(history, history.error(), attempts=6)
    assert short == History({"layers": ["Counting"]}, [("precompile", {})])
    with pytest.raises(AssertionError, match=r"layers\.0\.count"):
        exec(str(short), {})


def _whole_steps(optimizer="SGD", kind="plain", grows=False):
    return "whole_steps", {"optimizer": optimizer, "kind": kind, "grows": grows}


def _call(shape, then="backward"):
    return "call", {"times": 3, "shape": shape, "requires_grad": False, "then": then}


ONCE_FAILED = {
    "a gather from one element after a product": History({"layers": ["Sorted"]}, [_call((1, 1))]),
    "a weight that joins a fused optimizer late": History(
        {"layers": ["Branching"]},
        [("grad", {"mode": "enable_grad"}), *[_whole_steps(kind="fused", grows=True)] * 3],
    ),
    "a trial of a composite under autocast": History(
        {"layers": ["Recurrent"]},
        [("toggle", {"name": "autocast"}), ("grad", {"mode": "inference_mode"}), ("precompile", {})],
    ),
    "precompiling a fused layer under autocast": History(
        {"layers": ["Encoder"]},
        [("train", {"flag": False, "layer": None}), ("toggle", {"name": "autocast"}), ("precompile", {})],
    ),
    "precompiling what can't be compiled": History(
        {"layers": ["Cached"]},
        [("grad", {"mode": "enable_grad"}), ("toggle", {"name": "anomalies"}), ("precompile", {})],
    ),
    "a write after a cut, and a second derivative": History(
        {"layers": ["Rows", "WritingArgument"]},
        [
            ("grad", {"mode": "enable_grad"}),
            ("sweep", {"change": "batch", "by": 1}),
            ("call", {"times": 3, "shape": None, "requires_grad": True, "then": "second order"}),
        ],
    ),
    "a loop among reordered blocks": History({"layers": ["Scanning", "Rows"]}, [_whole_steps(grows=True)]),
}


@pytest.mark.parametrize("name", ONCE_FAILED)
def test_a_history_that_once_failed(name):
    if (error := ONCE_FAILED[name].error()) is not None:
        raise error
