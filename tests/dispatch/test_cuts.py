"""Calls that are cut: they do what eager does, once and in order, and settle on programs for everything else."""

import collections
import contextlib
import copy
import ctypes
import logging
import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import lampwork
from lampwork.api.compiling import compiled_function
from lampwork.building.request import Request

PRODUCTS = {"aten::addmm", "aten::mm", "aten::linear", "aten::matmul"}


def settles(make, *, calls=8, size=lambda call: 4, cuts=None, in_pytorch=(), **arguments):
    """`make()` gives a function of one tensor, and what it may change. The last calls must need no capture."""

    def history(wrap):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        function, state = make()
        target, results = wrap(function), []
        for call in range(calls + 3):
            if call == calls and wrap is not plain:
                captures = compiled_function(target)._dispatcher.captures
                profile = stack.enter_context(torch.profiler.profile())
            results.append(copy.deepcopy(target(torch.randn(size(call), 8))))
        if wrap is not plain:
            stack.close()
            assert compiled_function(target)._dispatcher.captures == captures, lampwork.versions(target)
            assert PRODUCTS & {event.key for event in profile.key_averages()} <= set(in_pytorch)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return target, (results, state, torch.rand(1), random.random())

    def plain(function):
        return function

    with contextlib.ExitStack() as stack:
        (_, expected), (fast, got) = history(plain), history(lambda f: lampwork.compile(f, **arguments))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    versions = lampwork.versions(fast)
    assert {version.capture for version in versions} == {"native"}
    assert cuts is None or len({version.cut for version in versions if version.cut}) == cuts, versions
    return versions


def layers(count=3):
    return nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)).requires_grad_(False)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.inner, self.extra = layers(1)[0], extra

    def forward(self, x):
        return self.extra(self.inner(x))


def between_layers(extra, count=3):
    return lambda: (nn.Sequential(*[Block(extra) for _ in range(count)]), None)


def read_through_a_pointer(x):
    doubled = x * 2
    address = doubled[1:].data_ptr()
    litter = [torch.full_like(x, 7) for _ in range(4)]
    return x + ctypes.c_float.from_address(address).value + litter[0]


def written_through_numpy(x):
    x.numpy()[0] += 1
    return x


def timed(x):
    started = time.perf_counter()
    x = x.sin()
    return x if time.perf_counter() >= started else -x


def under_a_lock(x, lock=threading.Lock()):  # noqa: B008
    with lock:
        return x * 2


OPAQUE = {
    "branch": lambda x: x if random.random() < 0.5 else -x,
    "factor": lambda x: x * random.uniform(1, 2),
    "numpy": lambda x: torch.from_numpy(np.sort(x.numpy(), axis=1) * 2 + 1),
    "numpy scalar": lambda x: x * float(np.float32(2) + np.random.rand(3).mean()),
    "own value": lambda x: x / max(x.abs().max().item(), 1e-6),
    "disabled": torch.compiler.disable(lambda x: x.flip(0)),
    "list of values": lambda x: x * sum(x[0].tolist()),
    "pointer": read_through_a_pointer,
    "shared memory": written_through_numpy,
    "clock": timed,
    "lock": under_a_lock,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_the_layers_around_an_opaque_call_stay_compiled(name):
    settles(between_layers(OPAQUE[name]), calls=14 if name in ("numpy scalar", "list of values") else 8)


def test_layers_of_one_kind_share_their_versions():
    assert len(settles(between_layers(OPAQUE["branch"], count=12), cuts=1)) <= 5


def test_sizes_become_symbols_in_every_segment():
    assert len(settles(between_layers(OPAQUE["disabled"]), size=lambda call: call + 3)) <= 9


def test_branches_on_values_add_up_and_do_not_multiply():
    versions = settles(between_layers(lambda x: x if torch.rand(()) < 0.5 else x.flip(1), count=8), calls=24)
    assert len(versions) <= 6


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("cpu")]
)
def test_a_cut_inside_a_mode(mode):
    def make():
        first, second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(x):
            with mode():
                y = first(x)
                os.getpid()
                y = y.relu()
                facts = [y.requires_grad, y.is_inference(), y.dtype is torch.float32]
            z = second(x)
            return y.detach().float().mul(4).round() * 0 + z.detach(), facts, z.requires_grad

        return forward, None

    settles(make, in_pytorch=PRODUCTS)


def test_an_error_from_an_opaque_call_goes_to_its_handler_and_restores_modes():
    def make():
        (first, second), seen = layers(2), []

        def forward(x):
            x = first(x)
            try:
                with torch.no_grad():
                    os.stat("." if random.random() < 0.5 else "\0")
                    seen.append(1)
            except ValueError:
                x = second(x)
            finally:
                seen.append(int(torch.is_grad_enabled()))
            return x

        return forward, seen

    settles(make, calls=14)


def test_an_error_that_leaves_the_call_keeps_what_was_done():
    log = []

    def function(x, path):
        x.add_(1)
        with torch.no_grad():
            log.append(os.stat(path).st_nlink > 0)
        return x

    fast, x = lampwork.compile(function), torch.zeros(2)
    for _ in range(4):
        fast(x, ".")
        with pytest.raises(FileNotFoundError) as caught:
            fast(x, "no such file")
        assert torch.is_grad_enabled()
        assert [entry.lineno + 1 for entry in caught.traceback if entry.name == "function"] == [
            function.__code__.co_firstlineno + 3
        ]
    assert x.tolist() == [8, 8] and log == [True] * 4


def test_layers_that_a_generator_runs_stay_compiled():
    def make():
        stack = layers()

        def outputs(x):
            for _, layer in stack.named_children():
                x = layer(x) * random.random()
                yield x

        return lambda x: (sum(outputs(x)), torch.stack(list(outputs(x))), [y + 1 for y in outputs(x)]), None

    settles(make)


def test_a_compiled_generator_function_runs_programs():
    stack = layers()

    @torch.no_grad()
    def stream(x):
        for layer in stack:
            x = layer(x) + (yield x)

    fast = lampwork.compile(stream)
    for x in torch.randn(4, 2, 8):
        got, expected = ([next(each), each.send(1.5), each.send(2.5)] for each in (fast(x), stream(x)))
        torch.testing.assert_close(got, expected)
        assert torch.is_grad_enabled()
    assert sum(version.calls for version in lampwork.versions(fast) if version.kernels) >= 4


def test_gradients_flow_across_cuts():
    def make():
        stack = layers().requires_grad_()

        def forward(x):
            kept = []
            for layer in stack:
                x = layer(x)
                kept.append(x[0])
                x = (x * random.random()).relu_()
            return x.sum() + torch.stack(kept).square().sum()

        return forward, stack

    def gradients(wrap):
        torch.manual_seed(0), random.seed(0)
        forward, stack = make()
        target = wrap(forward)
        for _ in range(5):
            target(torch.randn(4, 8)).backward()
        return target, [parameter.grad for parameter in stack.parameters()]

    fast, got = gradients(lampwork.compile)
    torch.testing.assert_close(got, gradients(lambda function: function)[1])
    assert sum(version.calls for version in lampwork.versions(fast) if version.kernels) >= 12


def test_only_the_uses_of_a_sparse_tensor_are_cut():
    def make():
        (first, second), edges = layers(2), torch.eye(4).to_sparse()
        return lambda x: second(torch.sparse.mm(edges, first(x)) + edges.shape[0]), None

    settles(make, in_pytorch={"aten::addmm"})
    fast = lampwork.compile(lambda x, edges: (edges @ x.sin()).cos())
    for edges in [torch.eye(2).to_sparse()] * 3 + [torch.eye(2)] * 2:
        torch.testing.assert_close(fast(x := torch.randn(2, 2), edges), x.sin().cos())
    assert [(bool(v.cut), v.calls) for v in lampwork.versions(fast)] == [(True, 2), (False, 2), (False, 1)]


def test_a_call_that_failed_leaves_no_cut_behind():
    model = torch.no_grad()(nn.Sequential(*layers()))
    fast = lampwork.compile(model)
    with pytest.raises(RuntimeError, match="shapes"):
        fast(torch.ones(2, 7))
    fast(torch.ones(2, 8))
    assert [version.cut for version in lampwork.versions(fast)] == [None]


def test_an_operators_error_that_is_caught_cuts_only_the_call_that_raised_it():
    def make():
        (first, second), narrow = layers(2), nn.Conv1d(3, 3, 1)

        def forward(x):
            x = first(x)
            try:
                x = narrow(x)
            except RuntimeError:
                x = second(x)
            return x

        return forward, None

    assert {version.cut.file for version in settles(make) if version.cut} == {__file__}


def test_a_subclass_runs_in_pytorch_and_other_calls_are_still_compiled():
    class Tagged(torch.Tensor):
        pass

    fast = lampwork.compile(lambda x: x.sin() + 1)
    for _ in range(2):
        assert type(fast(torch.ones(2).as_subclass(Tagged))) is Tagged
        assert type(fast(torch.ones(2))) is torch.Tensor
    assert sum(version.calls for version in lampwork.versions(fast)) >= 1


def test_a_view_and_its_base_still_share_memory_after_a_cut():
    def make():
        def forward(x):
            base = x * 2
            row = base[0]
            os.getpid()
            row.add_(1)
            return base + row

        return forward, None

    settles(make)


def test_printing_logging_and_stored_values_need_no_cut(capsys, tmp_path):
    logger = logging.Logger("cuts")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    handler.setFormatter(logging.Formatter("%(funcName)s:%(lineno)d %(message)s"))

    def make():
        (layer,), losses, totals = layers(1), [], {"sum": 0.0}

        def forward(x):
            y = layer(x)
            losses.append(y.mean().item())
            totals["sum"] += float(y.max()) * len(x) / 2
            print(f"{len(losses)}: {y.min():.2f}", y.shape, y[0, :2].round(decimals=1), sep=" | ")
            logger.info("loss %.2f and %s", losses[-1], "{:.1f}".format(round(losses[-1], 1)))  # noqa: UP032
            return y.mul_(2)

        return forward, (losses, totals)

    settles(make, cuts=0)
    handler.close()
    for lines in (capsys.readouterr().out.splitlines(), (tmp_path / "log").read_text().splitlines()):
        assert len(lines) == 22 and lines[:11] == lines[11:]


HISTORIES = {
    "last": lambda history, x: x + history[-1],
    "mean": lambda history, x: x + sum(history) / len(history),
    "window": lambda history, x: x + max(history[-3:]),
    "stacked": lambda history, x: x + torch.tensor(history).std(correction=0),
    "queue": lambda history, x: x + (history.pop(0) if len(history) > 2 else 0),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_that_grows_stops_compiling(name):
    def make():
        (layer,), history, counts = layers(1), [], collections.Counter()

        def forward(x):
            counts["calls"] += 1
            history.append(x.mean().item())
            return layer(HISTORIES[name](history, x))

        return forward, (history, counts)

    settles(make, calls=24)


@pytest.fixture
def unrolled(monkeypatch):
    """As for a loop that can't be one within a program, with short bodies that are quick to compile."""
    monkeypatch.setattr(Request, "runs_loops", False)
    monkeypatch.setattr("lampwork.capture.interpreter.loops._MOST_UNROLLED", 3)


def recurrence(how):
    def make():
        (cell,) = layers(1)

        def forward(x):
            h, outputs = x[0], []
            for row in how(x):
                h = cell(h + row)
                outputs.append(h)
            return torch.stack(outputs)

        return forward, None

    return make


def by_index():
    (cell,) = layers(1)

    def forward(x):
        h, out = x[0], torch.empty_like(x)
        for t in range(len(x)):
            out[t] = h = cell(h + x[t])
        return out

    return forward, None


@pytest.mark.parametrize("make", [by_index, recurrence(iter), recurrence(lambda x: list(x))])
def test_a_loop_of_changing_length_has_one_body(make, unrolled):
    assert len(settles(make, calls=16, size=lambda call: 2 + call)) <= 14


@pytest.mark.parametrize("make", [by_index, recurrence(iter)])
def test_a_long_loop_has_one_body(make, unrolled):
    versions = settles(make, calls=2, size=lambda call: 400)
    assert len(versions) <= 8 and sum(version.kernels for version in versions) < 200


def test_a_loop_of_nothing_but_cuts_goes_to_cpython():
    def make():
        first, second = layers(2)

        def forward(x):
            x, total = first(x), 0
            for _ in range(2000):
                total += random.random()
            return second(x * total / 1000)

        return forward, None

    assert sum(version.calls for version in settles(make, calls=3)) < 200


def test_a_graph_that_grows_too_large_is_cut(monkeypatch):
    monkeypatch.setattr("lampwork.capture.interpreter.machine.MOST_WORK", 10)
    assert "10 nodes" in settles(between_layers(lambda x: x, count=8))[0].cut.reason


def test_a_recursion_without_end_still_overflows():
    def down(x):
        os.getpid()
        return down(x) + 1

    with pytest.raises(RecursionError):
        lampwork.compile(down)(torch.ones(2))


def test_versions_that_go_unused_end_in_a_warning_and_fewer_captures():
    fast = lampwork.compile(lambda x: x * 2, dynamic=False, recompile_limit=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(1, 200):
            assert fast(torch.ones(size)).sum() == 2 * size
    assert [(warning.category, warning.filename) for warning in caught] == [(lampwork.LampworkWarning, __file__)]
    assert compiled_function(fast)._dispatcher.captures <= 8


def test_each_cut_is_listed_with_its_line_and_cost():
    def function(x):
        y = x.sin()
        os.getpid()
        return y.cos()

    fast, x = lampwork.compile(function), torch.ones(3)
    fast(x), fast(x)
    first, second = versions = lampwork.versions(fast)
    place = f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert str(first.cut).endswith(f"getpid, which the capture can't see into, at {place}") and first.cut_seconds > 0
    assert (second.cut, second.resumes_at) == (None, place)
    assert "µs each time" in repr(versions) and "µs each time" in str(lampwork.explain(fast, x))


def test_a_miss_after_a_cut_can_be_an_error():
    def function(x):
        with torch.no_grad():
            return x + len(os.environ.get("NO_SUCH_NAME", "")) + bytearray(sizes).pop() * torch.ones(next(source))

    sizes, source = [1], iter(lambda: len(sizes), None)
    fast = lampwork.precompile(function, (torch.ones(2, 1),), on_miss="error")
    assert fast(torch.ones(2, 1)).shape == (2, 1)
    source = iter(lambda: 3, None)
    with pytest.raises(lampwork.MissError, match=r"from .* on"):
        fast(torch.ones(2, 1))
    assert torch.is_grad_enabled()


def test_threads_go_through_one_chain_together():
    forward, _ = between_layers(lambda x: (time.sleep(0.001), x)[1])()
    fast, inputs, results = lampwork.compile(forward), torch.randn(4, 6, 4, 8), {}

    def work(number):
        results[number] = [fast(x) for x in inputs[number].unbind()]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(results, {number: list(map(forward, inputs[number])) for number in range(4)})


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_weights_that_a_layer_refers_to_weakly_need_no_cut_of_their_own(layer):
    def make():
        recurrent = layer(8, 8, bidirectional=True).requires_grad_(False)

        def function(x):
            time.time()
            return recurrent(x)[0]

        return function, None

    settles(make, cuts=1)


@pytest.mark.parametrize("holder", ["local", "module"])
def test_an_object_that_is_dropped_after_a_cut_ends_there(holder):
    def make():
        model, log = layers(1)[0], []

        class Resource:
            def __del__(self):
                log.append(1)

        @torch.compiler.disable
        def acquire():
            if holder == "local":
                return Resource()
            model.resource = Resource()

        def function(x):
            resource = acquire()
            if holder == "module":
                resource, model.resource = model.resource, None
            del resource
            log.append(2)
            return model(x)

        return function, log

    settles(make)


@pytest.mark.parametrize("as_comprehension", [False, True])
def test_a_loop_over_a_small_changing_batch_settles_as_soon_as_it_has_one_body(as_comprehension):
    def make():
        inner, outer = layers(2)

        def score(row):
            return torch.digamma(inner(row) + 2)  # PyTorch's, so the loop can't be a native one

        def appending(x):
            rows = []
            for at in range(len(x)):
                rows.append(score(x[at]))
            return outer(torch.stack(rows))

        return (
            lambda x: outer(torch.stack([score(x[at]) for at in range(len(x))]))
        ) if as_comprehension else appending, None

    settles(make, calls=4, size=[20, 21, 22, 23, 5, 8, 30].__getitem__)
