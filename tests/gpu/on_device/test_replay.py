"""mode="reduce-overhead": on a GPU with CUDA graphs, and in the interpreter with a model of them."""

import contextlib
import copy

import pytest
import torch

import lampwork
from gpu.fake_graphs import FakeGraphs
from gpu.harness import TRITON, calls
from lampwork.backends.triton import cuda_graphs

pytestmark = pytest.mark.filterwarnings("error::lampwork.LampworkWarning")
REPLAYED = TRITON | {"mode": "reduce-overhead"}


@pytest.fixture
def graphs(device, monkeypatch):
    class Counted(FakeGraphs if device == "cpu" else cuda_graphs.CudaGraphs):
        recordings = replays = 0

        def recording(self):
            Counted.recordings += 1
            return super().recording()

        def turn(self):
            Counted.replays += 1
            return super().turn()

    monkeypatch.setattr("lampwork.backends.triton.replay.CudaGraphs", Counted)
    monkeypatch.setattr("lampwork.backends.triton.calls.CudaGraphs", Counted)
    return Counted


@pytest.fixture
def model(device):
    return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.GELU(), torch.nn.LayerNorm(12)).to(device)


def test_results_stay_valid_after_later_calls(graphs, model, randn):
    compiled, inputs = lampwork.compile(model, **REPLAYED), [randn(3, 6) for _ in range(6)]
    torch.testing.assert_close([compiled(x) for x in inputs], [model(x) for x in inputs])
    assert (graphs.recordings, graphs.replays) == (1, 4)


def test_changed_and_replaced_weights_are_noticed(graphs, model, randn):
    compiled, x, old = lampwork.compile(model, **REPLAYED), randn(3, 6), []
    changes = [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[0].weight, "data", randn(12, 6)),
        lambda: setattr(model[2], "bias", torch.nn.Parameter(randn(12))),
    ]
    for change in changes:
        old += [parameter.data for parameter in model.parameters()]  # so that no address comes round again
        change()
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x))
    assert (graphs.recordings, graphs.replays) == (3, 10)


def test_an_input_that_stayed_and_then_moves_is_copied_from_then_on(graphs, randn):
    compiled, first = lampwork.compile(lambda x: x.t().sin(), **REPLAYED), randn(4, 6)[:, ::2]
    for x in [first] * 4 + [randn(4, 6)[:, ::2] for _ in range(4)]:
        torch.testing.assert_close(compiled(x), x.t().sin())
    assert graphs.recordings == 2


def test_a_recording_does_not_outlive_the_precision_that_it_was_made_under(graphs, randn, request):
    def function(x, w):
        return (x @ w).sin()

    compiled = lampwork.compile(function, **REPLAYED)
    x, w = randn(256, 256), randn(256, 256)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        for _ in range(4):
            torch.testing.assert_close(compiled(x, w), function(x, w))
    assert graphs.recordings == 2


def test_results_share_memory_as_in_eager(graphs, randn):
    def function(x):
        y = x.exp()
        return y, y[1], y, x.t()[1:], x

    compiled = lampwork.compile(function, **REPLAYED)
    for x in [randn(5, 4)[1:] for _ in range(4)]:
        torch.testing.assert_close(results := compiled(x), function(x), check_stride=True)
    y, row, same, view, itself = results
    assert graphs.replays and same is y and itself is x
    assert (row.data_ptr(), view.data_ptr()) == (y[1].data_ptr(), x.t()[1:].data_ptr())


@pytest.mark.parametrize("moves", [False, True])
def test_checks_come_before_writes_and_undo_draws(graphs, randn, moves):
    def function(x, w, total):
        result = (x @ w + torch.rand_like(x)) * (2 if (x > 0).all() else 3)
        total.add_(result)
        return result

    compiled, w, totals = lampwork.compile(function, **REPLAYED), randn(4, 4), [randn(3, 4)]
    expected = totals[0].clone()
    for sign in (1, 1, 1, 1, -1, 1, -1):
        totals.append(total := totals[-1].clone() if moves else totals[-1])
        x, version, outcomes = sign * (randn(3, 4).abs() + 1), total._version, []
        for run, into in ((compiled, total), (function, expected)):
            torch.manual_seed(len(totals))
            outcomes.append((run(x, w, into), into, torch.rand_like(x)))
        torch.testing.assert_close(*outcomes)
        assert total._version > version
    assert graphs.replays >= 4


def test_training_with_two_calls_before_a_backward_pass(graphs, model, randn):
    eager, compiled = copy.deepcopy(model), lampwork.compile(model, **REPLAYED)
    for _ in range(3):
        inputs = randn(3, 6), randn(3, 6)
        for network in (compiled, eager):
            with torch.enable_grad():
                (network(inputs[0]) * network(inputs[1])).sum().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert graphs.replays > 4


@pytest.mark.parametrize(
    ("function", "options"),
    [(lambda x: x.exp(), {"dynamic": True}), (lambda x: torch.linalg.matrix_exp(x) + 1, {})],
    ids=["symbolic", "waits"],
)
def test_what_a_graph_cannot_hold_is_launched_directly(graphs, randn, function, options):
    compiled = lampwork.compile(function, **REPLAYED | options)
    for x in [randn(3, 3) for _ in range(4)]:
        torch.testing.assert_close(compiled(x), function(x))
    assert calls(compiled) == 3 and not graphs.recordings


@pytest.mark.parametrize("is_faulty", [False, True])
def test_by_default_a_recording_is_compared_with_eager(graphs, randn, monkeypatch, is_faulty):
    def function(x, total):
        return total.add_(x.sin() + torch.rand_like(x))[1:], total * 2

    if is_faulty:
        monkeypatch.setattr(graphs, "replay", lambda self, number: None)
    compiled, total = lampwork.compile(function, **REPLAYED | {"verify": None}), randn(9)
    expected = total.clone()
    with pytest.warns(lampwork.LampworkWarning, match="graph differs") if is_faulty else contextlib.nullcontext():
        for seed, x in enumerate([randn(9) for _ in range(5)]):
            outcomes = []
            for run, into in ((compiled, total), (function, expected)):
                torch.manual_seed(seed)
                outcomes.append((run(x, into), into, torch.rand_like(x)))
            torch.testing.assert_close(*outcomes)
    assert calls(compiled) == 4 and graphs.replays == (1 if is_faulty else 4)


def test_a_failed_recording_warns_once_and_loses_nothing(graphs, randn, monkeypatch):
    monkeypatch.setattr(graphs, "recording", lambda self: 1 / 0)
    compiled, total = lampwork.compile(lambda total: total.add_(1) * 2, **REPLAYED), randn(4).zero_()
    with pytest.warns(lampwork.LampworkWarning, match="could not be recorded") as caught:
        results = [compiled(total)[0].item() for _ in range(5)]
    assert results == [2, 4, 6, 8, 10] and len(caught) == 1 and calls(compiled) == 4


@pytest.mark.parametrize("settings", [{}, {"verify": None}], ids=["trusted", "verified"])
def test_a_whole_step_with_attention_and_a_schedule_is_one_graph(on_cuda, graphs, randn, device, settings):
    def outcome(compile_):
        torch.manual_seed(0)
        linear = torch.nn.Linear(4, 8, bias=False).to(device)
        optimizer = torch.optim.AdamW(linear.parameters(), lr=0.1, eps=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @compile_
        def step(x):
            heads = linear(x)
            loss = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(linear.parameters(), 0.1)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            return loss.detach()

        with torch.enable_grad():
            losses = [step(randn(1, 2, 3, 4)) for _ in range(8)]
        return losses, linear.weight, optimizer.state[linear.weight]

    got = outcome(lambda function: lampwork.compile(function, **REPLAYED | settings))
    torch.testing.assert_close(got, outcome(lambda function: function), rtol=1e-4, atol=1e-5)
    assert graphs.recordings <= 2 and graphs.replays >= 4
