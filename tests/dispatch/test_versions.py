"""Which versions are made as shapes change, which one serves a call, and what happens when none does."""

import logging
import os
import pickle
import warnings

import pytest
import torch
from torch import nn

import lampwork
from lampwork.api.compiling import compiled_function


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def scaled(x):
    return x.sin() * len(x)


def serve(fast, eager, *lengths):
    for length in lengths:
        x = torch.randn(length, 4)
        torch.testing.assert_close(fast(x), eager(x))


def summary(fast):
    return [(version.dynamic, version.calls) for version in lampwork.versions(fast)]


def test_by_default_two_static_versions_and_then_a_symbolic_one():
    fast = lampwork.compile(scaled)
    serve(fast, scaled, 3, 4, *range(5, 25), 3, 4, 4)
    assert summary(fast) == [(False, 1), (False, 2), (True, 19)]


def test_static_versions_only():
    fast = lampwork.compile(scaled, dynamic=False)
    serve(fast, scaled, *[3, 4, 5, 6] * 2)
    assert summary(fast) == [(False, 1)] * 4


def test_one_symbolic_version_and_another_for_size_one():
    fast = lampwork.compile(scaled, dynamic=True)
    serve(fast, scaled, 3, 4, 50, 1, 1, 2)
    assert summary(fast) == [(True, 3), (True, 1)]


@pytest.mark.parametrize("changes_what_it_read", [False, True])
def test_a_frequent_shape_gets_one_static_version(changes_what_it_read):
    def function(x, state):
        if changes_what_it_read and not state["is_used"]:
            state["is_used"] = True
        return scaled(x)

    fast = lampwork.compile(function)
    serve(lambda x: fast(x, {"is_used": False}), scaled, 3, 4, 5, *[9] * 200, 10)
    *_, symbolic, hot = lampwork.versions(fast)
    assert symbolic.dynamic and not hot.dynamic and "frequent" in hot.reason
    assert hot.calls > 130 and symbolic.calls + hot.calls == 200


def test_marked_dimensions_are_symbolic_from_the_first_call():
    fast, x = lampwork.compile(scaled), torch.randn(5, 4)
    torch._dynamo.mark_dynamic(x, 0)
    fast(x)
    serve(fast, scaled, 6, 70)
    [version] = lampwork.versions(fast)
    assert (version.capture, version.shapes, version.calls) == ("native", "x[s0, 4]", 2)


def test_at_the_limit_the_symbolic_version_takes_a_static_ones_place():
    fast = lampwork.compile(scaled, recompile_limit=2)
    serve(fast, scaled, 3, 3, 4, *range(5, 15))
    assert summary(fast) == [(False, 1), (True, 9)]


def test_compiling_again_and_again_is_warned_of_once():
    fast = lampwork.compile(scaled, dynamic=False, recompile_limit=1)
    with pytest.warns(lampwork.LampworkWarning, match=r"recompile_limit \(1\).*x.shape was") as caught:
        serve(fast, scaled, *[3, 4] * 4)
    assert len(caught) == 1


def test_values_that_never_repeat_are_read_in_a_cut_and_leave_no_version_to_try():
    def function(x):
        return x.exp() / x.max().item()

    fast = lampwork.compile(function)
    serve(fast, function, *[3] * 7)
    first, second = sorted(lampwork.versions(fast), key=lambda version: version.resumes_at)
    assert "keeps changing" in first.cut.reason and first.calls == second.calls == 5


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["tensor", "dict"])
def test_one_guard_runs_however_many_versions_there_are(wrap):
    fast = lampwork.compile(lambda x: (x["x"] if isinstance(x, dict) else x).t(), dynamic=False, recompile_limit=20)
    for length in range(2, 22):
        fast(wrap(torch.ones(length, 4)))
    tried = []
    for native in compiled_function(fast)._dispatcher.table.versions:
        native.check = lambda *call, check=native.check: tried.append(check) or check(*call)
    for length in range(2, 22):
        assert fast(wrap(torch.ones(length, 4))).shape == (4, length)
    assert len(tried) == 20 and summary(fast) == [(False, 1)] * 20


def test_a_tensor_that_is_never_read_needs_no_version():
    fast = lampwork.compile(lambda batch: batch["x"] + 1, dynamic=False)
    for length in (2, 3, 4):
        fast({"x": torch.ones(length), "unused": torch.ones(1)})
    assert fast({"x": torch.ones(2), "unused": torch.ones(7)}).tolist() == [2, 2]
    assert summary(fast) == [(False, 1), (False, 0), (False, 0)]


def test_two_compilations_share_weights_and_kernels_but_not_versions():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    first, second = lampwork.compile(model, dynamic=False), lampwork.compile(model, recompile_limit=3)
    serve(first, model, 3, 3, 5)
    files = sorted(os.listdir(kernels := os.path.join(os.environ["LAMPWORK_CACHE_DIR"], "kernels")))
    serve(second, model, 3)
    assert sorted(os.listdir(kernels)) == files
    model[0].weight.mul_(2)
    serve(first, model, 3)
    serve(second, model, 3)
    assert (summary(first), summary(second)) == ([(False, 2), (False, 0)], [(False, 1)])


def test_the_table_of_versions_gives_the_nearest_reason():
    fast = lampwork.compile(lambda x, shift=0: x + shift, dynamic=False)
    fast(torch.ones(2)), fast(torch.ones(2)), fast(torch.ones(2), shift=1), fast(torch.ones(3))
    heading, *rows, stalls, time = [" ".join(line.split()) for line in str(lampwork.versions(fast)).splitlines()]
    assert stalls.startswith("compiling has stalled") and "explain" in time
    assert heading == "capture shapes calls compile kernels reason"
    assert rows[0].startswith("1 native x[2] 1 ") and rows[0].endswith(" s 1 first call")
    assert rows[2].endswith("x.shape was (2,), is now (3,)")


def test_frozen_weights_belong_to_one_model():
    fast = lampwork.compile(lambda model, x: model(x), freeze=True)
    models = [nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).eval() for _ in range(2)]
    for model in models * 2:
        x = torch.randn(1, 4, 3)
        torch.testing.assert_close(fast(model, x), model(x))
    assert summary(fast) == [(False, 1)] * 2
    assert "was frozen, and is now another tensor" in lampwork.versions(fast)[1].reason


# Serving

RANGES = {"input": {0: (1, 40)}}


def precompiled(**settings):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    return model, lampwork.precompile(model, (torch.randn(3, 4),), dynamic=RANGES, **settings)


def test_precompiled_ranges_serve_from_the_first_call():
    model, fast = precompiled(on_miss="error")
    count = len(lampwork.versions(fast))
    serve(fast, model, *range(1, 41), *[7] * 100)
    assert len(lampwork.versions(fast)) == count and sum(calls for _, calls in summary(fast)) == 140


def test_a_miss_can_be_an_error():
    _, fast = precompiled(on_miss="error")
    with pytest.raises(lampwork.MissError, match=r"input.shape was .*, is now \(2, 3, 4\)"):
        fast(torch.randn(2, 3, 4))
    with torch.enable_grad(), pytest.raises(lampwork.MissError, match="is_grad_enabled"):
        fast(torch.randn(3, 4))
    with torch.device("cpu"), pytest.raises(lampwork.MissError, match="default device"):
        fast(torch.randn(3, 4))


def test_a_miss_can_run_in_pytorch(caplog):
    model, fast = precompiled(on_miss="eager")
    before, x = summary(fast), torch.randn(2, 3, 4)
    with caplog.at_level(logging.INFO, "lampwork.recompiles"):
        logging.getLogger("lampwork.recompiles").addHandler(caplog.handler)
        try:
            for _ in range(3):
                torch.testing.assert_close(fast(x), model(x))
        finally:
            logging.getLogger("lampwork.recompiles").removeHandler(caplog.handler)
    assert summary(fast) == before and "no version serves it" in caplog.text


def test_a_miss_never_evicts_a_precompiled_version():
    model, fast = precompiled(recompile_limit=1)
    count = len(lampwork.versions(fast))
    for shape in [(2, 3, 4), (4,)]:
        fast(torch.randn(shape))
    serve(fast, model, 1, 9)
    assert len(lampwork.versions(fast)) == count + 1 and sum(calls for _, calls in summary(fast)[:count]) == 2


@pytest.mark.posix
def test_a_forked_worker_serves_without_compiling():
    model, fast = precompiled(on_miss="error")
    x, (reader, writer) = torch.randn(11, 4), os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        child = os.fork()
    if not child:
        try:
            os.write(writer, pickle.dumps((fast(x).tolist(), sum(calls for _, calls in summary(fast)))))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        values, calls = pickle.load(pipe)
    os.waitpid(child, 0)
    torch.testing.assert_close(torch.tensor(values), model(x))
    assert calls == 1


def test_a_version_that_keeps_stopping_is_tried_last():
    runs = []

    @torch.library.custom_op("test_versions::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x + 1

    def function(x):
        y = counted(x) * 2
        return y.sin() if y.sum() > 0 else y.cos()

    def runs_in_a_call(sign):
        x, before = (torch.rand(8) + 2) * sign, len(runs)
        result, count = compiled(x), len(runs) - before
        torch.testing.assert_close(result, function(x))
        return count

    compiled = lampwork.compile(function)
    for sign in (1, 1, -1, -1):
        runs_in_a_call(sign)
    assert [runs_in_a_call(1) for _ in range(5)] == [2, 2, 1, 1, 1]
    assert [runs_in_a_call(sign) for sign in (-1, 1, 1)] == [2, 1, 1]  # one odd call changes nothing
    assert [runs_in_a_call(-1) for _ in range(4)] == [2, 2, 1, 1]
    assert [version.calls > 4 for version in lampwork.versions(compiled)] == [True, True]
