"""`detach()` and `.data` share memory without being views, and a write through `.data` is hidden from autograd."""

import copy

import pytest
import torch
from torch import nn

import lampwork


def ties(tensors):
    """Each tensor's base among them, and which of them autograd would see as changed by a write to it."""
    found = []
    for tensor in tensors:
        before = [other._version for other in tensors]
        torch.autograd.graph.increment_version(tensor)
        changed = [other._version > version for other, version in zip(tensors, before)]
        found.append((tensor._is_view(), [tensor._base is other for other in tensors], changed))
    return found


def written_through_a_view(x):
    doubled = x.detach() * 2
    doubled.view(-1).add_(1)
    return [doubled]


RESULTS = {
    "detached": lambda x: [(h := x * 2), h.detach(), x.detach()],
    "view of detached": lambda x: [(d := x.detach()), d[0], (x * 2).detach().t()],
    "detached view": lambda x: [x[0].detach(), (h := x * 2), h.t().detach()],
    "in place": lambda x: [(x * 2).detach_(), (x.detach() * 3).unsqueeze_(0)],
    "data": lambda x: [x.data, (h := x * 2), h.data, x.data[0]],
    "written through a view": written_through_a_view,
    "written data": lambda x: [x.data.mul_(2), x.detach()[0], x.detach(), x, x * 2],
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("function", RESULTS.values(), ids=RESULTS)
def test_results_are_tied_to_other_tensors_as_in_eager(assert_same, function, requires_grad):
    fast = lampwork.compile(function)
    for _ in range(2):
        x = torch.rand(2, 3)
        ours, theirs = x.clone().requires_grad_(requires_grad), x.requires_grad_(requires_grad)
        got, expected = [ours, *fast(ours)], [theirs, *function(theirs)]
        assert_same(got, expected)
        assert ours._version == theirs._version
        assert ties(got) == ties(expected)
    assert [(version.capture, version.calls) for version in lampwork.versions(fast)] == [("native", 1)]


@pytest.mark.parametrize(
    ("write", "is_hidden"),
    [
        (lambda w: w.data.clamp_(max=0.5), True),
        (lambda w: w.data[1:].zero_(), True),
        (lambda w: torch.add(w.data, 1, out=w.data), True),
        (lambda w: w.detach().mul_(2), False),
        (lambda w: (w.data.mul_(2), w.detach().add_(1)), False),
    ],
)
def test_a_pending_backward_pass_learns_of_a_write_as_in_eager(write, is_hidden):
    fast, weight = lampwork.compile(write), nn.Parameter(torch.rand(4))
    for _ in range(2):
        loss = weight.square().sum()
        fast(weight)
        if is_hidden:
            torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], 2 * weight.detach())
        else:
            with pytest.raises(RuntimeError, match="inplace"):
                loss.backward()
    assert lampwork.versions(fast)[0].calls == 1


def averages_then_reads(layer, x):
    layer.table.data.lerp_(x.detach().mean(0), 0.3)
    return layer.weight @ (x @ layer.table.t()).t()[:1].expand(4, -1)


def reads_then_averages(layer, x):
    scores = (x * layer.table[1]).tanh() @ layer.weight
    layer.table.data[1:].add_(x.detach().sum(0))
    return scores


def averages_what_needs_gradients(layer, x):
    hidden = x @ layer.weight
    layer.table.data.mul_(0.9).add_(hidden.mean(0), alpha=0.1).div_(2)
    layer.table[0].data[1:] = hidden[0, 1:]
    return hidden @ layer.table.t()


def clips_its_weight(layer, x):
    before = x @ layer.weight
    layer.weight.data.mul_(1.5).clamp_(max=0.8)
    return before.sin() @ layer.weight.t()


def rounds_with_a_straight_gradient(layer, x):
    levels = (x @ layer.weight).sigmoid()
    levels.data.copy_((levels.data * 4).round() / 4)
    return levels * x


def clears_a_mask_after_using_it(layer, x):
    mask = layer.table[0] + 1
    masked = (x @ layer.weight) * mask
    mask.data[:2] = 0
    return masked


@pytest.mark.parametrize("budget", [None, 0.0])
@pytest.mark.parametrize(
    "forward",
    [
        averages_then_reads,
        reads_then_averages,
        averages_what_needs_gradients,
        clips_its_weight,
        rounds_with_a_straight_gradient,
        clears_a_mask_after_using_it,
    ],
)
def test_a_backward_pass_reads_what_was_written_through_data(assert_same, forward, budget):
    ours = nn.Linear(4, 4, bias=False).double()
    ours.register_buffer("table", torch.rand(3, 4).double())
    theirs, fast = copy.deepcopy(ours), lampwork.compile(forward, activation_memory_budget=budget)

    def step(function, layer, x):
        loss = function(layer, x).sum() + function(layer, x * 2).square().sum()
        return loss, torch.autograd.grad(loss, [x, layer.weight]), layer.state_dict()

    for _ in range(2):
        x = torch.rand(2, 4, dtype=torch.float64, requires_grad=True)
        assert_same(step(fast, ours, x), step(forward, theirs, x))
    assert [(version.capture, version.calls) for version in lampwork.versions(fast)] == [("native", 3)]


def test_a_history_that_only_the_data_has_is_never_dropped():
    def through_data(x):
        kept = torch.zeros(3).data
        kept.add_(x)
        return kept * x

    fast = lampwork.compile(through_data)
    for _ in range(5):
        x = torch.rand(3, requires_grad=True)
        torch.testing.assert_close(torch.autograd.grad(fast(x).sum(), x)[0], 2 * x.detach())
    assert all(version.cut or version.resumes_at for version in lampwork.versions(fast))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_writes_are_tracked_when_sizes_are_symbols_or_autograd_is_off(mode, dynamic):
    table = torch.rand(9)

    def function(x, *written):
        written[0].add_(1), written[1][1:].square_(), written[2].data.mul_(2)
        torch._foreach_mul_(written[3:], 2)
        views = [x[1:], x[0, 0], x.reshape(-1), x.narrow(0, 1, 2), x.unsqueeze(0).chunk(1)[0], x.T, table[: len(x)]]
        return [*views, table, x.detach(), x.detach()[0], x.data]

    def outcome(target):
        inputs = [torch.rand(3, 2) for _ in range(4)] + [torch.rand(1)]
        with mode():
            results = target(*inputs)
        return [x._version for x in inputs], ties(inputs + results)

    fast = lampwork.compile(function, dynamic=dynamic)
    assert outcome(fast) == outcome(fast) == outcome(function)
    assert [(version.dynamic, version.calls) for version in lampwork.versions(fast)] == [(dynamic, 1)]
