"""The results of one call are connected to one another for autograd, as they are in eager."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lampwork
from autodiff.harness import ROUTES, compiler, gradients, settles, steps_agree
from lampwork.autodiff.backward import PieceBackward

both_routes = pytest.mark.parametrize("route", ROUTES)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def feature_and_score(x, w):
    feature = (x @ w).tanh()
    return feature, (feature @ w).sin()


def chain(x, w):
    first = x.sin() @ w
    second = F.dropout(first, 0.3) @ w + x
    return first, second, (second * first).cos()


def around_a_result(x, w):
    """The last result depends on the first, and also on what that was made from."""
    trunk = F.layer_norm(x @ w, (3,))
    mean, spread = trunk.sigmoid(), trunk.exp()
    return mean, spread, mean * spread + trunk


def views(x, w):
    whole = F.linear(x.view(2, 2, 3), w, w[0])
    left, right = whole.chunk(2)
    row = x[0]
    return whole, left, row, (left * right.sin()).sum(0) + whole.sum() * row


def written_in_place(x, w):
    hidden = F.linear(x.view(2, 2, 3), w).relu_()
    total = x.new_zeros(2, 3)
    total[1] = hidden[0, 0]
    total += hidden[1].square()
    return hidden.contiguous(), total


def across_modes(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        logits = x.exp() * w[0]
        with torch.no_grad():
            best = logits.softmax(-1)
        return logits, logits.argmax(), (logits * best).sum() * (best.sign().float() @ w.sign().float() + 1 / 512)


def many(x, w):
    found = []
    for _ in range(4):
        found += [(x @ w).sin(), x.cos()]
        x = x + found[-2] * found[-1]
    return *found, x


def loss_of(results):
    return sum((result * (at + 1)).square().mean() for at, result in enumerate(results))


def observed(fast, rows=4):
    """All the ways to see or change a gradient at a result."""

    def call():
        x, w = leaf(rows, 3), leaf(3, 3)
        return [x, w], [result for result in fast(x, w) if result.requires_grad]

    seen = []
    inputs, results = call()
    seen.append(torch.autograd.grad(loss_of(results), results + inputs))

    inputs, results = call()
    results[0].retain_grad()
    results[0].register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(-0.1, 0.1))
    results[0].grad_fn.register_prehook(lambda grads: seen.append("before"))
    loss_of([results[0], results[-1]]).backward()
    seen.append((results[0].grad, [x.grad for x in inputs]))

    inputs, results = call()
    results[-1].sum().backward(inputs=results[:1])
    seen.append((results[0].grad, [x.grad for x in inputs]))
    return seen


@both_routes
@pytest.mark.parametrize("function", [feature_and_score, chain, around_a_result, views, written_in_place, across_modes])
def test_a_result_sees_the_gradient_of_what_was_computed_from_it(route, function):
    steps_agree(lambda compile_: (lambda fast: lambda: observed(fast))(compile_(function)), route)


def test_many_results_share_nodes_and_stay_connected():
    steps_agree(lambda compile_: (lambda fast: lambda: observed(fast))(compile_(many)))


@both_routes
def test_under_a_budget_and_at_changing_sizes(route):
    def scenario(compile_):
        fast, rows = compile_(chain), itertools.count(4)
        return lambda: observed(fast, next(rows))

    records = steps_agree(scenario, route, activation_memory_budget=0)
    assert route == "native" or records[-1].dynamic


@both_routes
def test_a_class_activation_map_from_a_feature_that_a_forward_hook_stores(route):
    def scenario(compile_):
        model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 3))
        model[1].register_forward_hook(lambda module, inputs, output: setattr(module, "feature", output))
        fast = compile_(model)

        def step():
            score = fast(torch.randn(1, 1, 4, 4))[0, 1]
            [slope] = torch.autograd.grad(score, model[1].feature)
            model[1].feature.backward(slope)  # the first pass freed only what it went through
            return slope, gradients(model)

        return step

    steps_agree(scenario, route)


@both_routes
def test_second_derivatives_with_respect_to_a_result(route):
    def scenario(compile_):
        fast = compile_(chain)

        def step():
            x, w = leaf(4, 3), leaf(3, 3)
            first, second, last = fast(x, w)
            slopes = torch.autograd.grad(last.sum(), (first, second, x), create_graph=True)
            return slopes, torch.autograd.grad(loss_of(slopes), (first, second, x, w))

        return step

    steps_agree(scenario, route)


def test_a_head_that_the_loss_does_not_use_is_left_alone():
    def scenario(compile_):
        fast = compile_(lambda x, a, b: ((trunk := x.tanh()) @ a, trunk @ b))

        def step():
            x, a, b, seen = leaf(2, 3), leaf(3, 3), leaf(3, 3), []
            used, unused = fast(x, a, b)
            unused.register_hook(seen.append)
            b.register_hook(seen.append)
            used.sum().backward()
            return x.grad, list(seen), torch.autograd.grad(unused.sum(), b), seen

        return step

    steps_agree(scenario)


def test_results_with_nothing_in_common_have_backward_passes_of_their_own():
    def scenario(compile_):
        fast = compile_(lambda x, y: (x.sin().sum(), y.cos().sum()))

        def step():
            x, y = leaf(3), leaf(3)
            y.register_hook(lambda grad: grad * 2)
            for loss in fast(x, y):
                loss.backward()
            return x.grad, y.grad

        return step

    steps_agree(scenario)


@both_routes
def test_a_result_that_eager_does_not_save_may_be_overwritten(route):
    def scenario(compile_):
        fast = compile_(lambda x: (hidden := x @ x, (hidden * 2).sin()))

        def step():
            hidden, wave = fast(x := leaf(3, 3))
            return torch.autograd.grad((hidden.abs_() + wave).sum(), x)

        return step

    steps_agree(scenario, route)


def test_later_nodes_hold_neither_a_dropped_result_nor_a_cycle():
    fast = lampwork.compile(lambda x: (logits := x @ x, logits.exp() + logits.detach().cos() * x))
    gc.disable()
    try:
        for _ in range(3):
            x = leaf(3, 3) * 1
            logits, loss = fast(x)
        gone = [weakref.ref(tensor.untyped_storage()) for tensor in (logits, loss, x)]
        del logits, loss, x
        assert [storage() for storage in gone] == [None] * 3
    finally:
        gc.enable()
    assert lampwork.versions(fast)[0].calls


def test_under_a_budget_a_chain_of_results_is_computed_again_only_once():
    def function(x, w):
        return [x := (x @ w).tanh() for _ in range(6)]

    def products_in_backward(returns):
        fast = compiler("native", activation_memory_budget=0)(lambda x, w: function(x, w)[returns])
        for _ in range(2):
            fast(leaf(64, 8), leaf(8, 8))[-1].sum().backward()
        graphs = [built.program.graph.graph for built in lampwork.versions(fast)[0].built if built.is_backward]
        return sum(node.target is torch.ops.aten.mm.default for graph in graphs for node in graph.nodes)

    assert 12 < products_in_backward(slice(None)) <= products_in_backward(slice(-1, None))


def test_a_result_that_is_read_inside_vmap():
    def function(x, w):
        return (hidden := x.sin()), torch.vmap(lambda row: (hidden * row).cos())(w)

    steps_agree(lambda compile_: (lambda fast: lambda: observed(fast))(compile_(function)), "dynamo")


def test_an_unused_result_beside_a_size_that_depends_on_data_gives_no_gradient():
    def function(x, y):
        return x[x > 0].sin().sum(), (y * 0).log()

    x, y = leaf(5), leaf(5)
    fast = torch.compile(function, backend="lampwork", fullgraph=True)
    got = torch.autograd.grad(fast(x, y)[0], (x, y), allow_unused=True)
    torch.testing.assert_close(got[0], x.cos() * (x > 0))
    assert got[1] is None and lampwork.versions(fast)[0].calls


def test_a_loss_from_logits_whose_number_depends_on_data():
    def function(x):
        logits = x[x > -9].sin()
        return logits, logits.square().sum()

    fast = torch.compile(function, backend="lampwork", fullgraph=True)
    logits, loss = fast(leaf(5))
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], 2 * logits)
    assert lampwork.versions(fast)[0].calls


@pytest.mark.parametrize("budget", [1, 0])
def test_with_other_ranks_gradients_arrive_as_the_backward_pass_goes(monkeypatch, budget):
    monkeypatch.setattr("lampwork.capture.gradients.settling._bucket_bytes", lambda: 500)
    events = []
    run = PieceBackward.__call__
    monkeypatch.setattr(PieceBackward, "__call__", lambda *arguments: (events.append("pass"), run(*arguments))[1])

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def scenario(compile_):
        model = nn.Sequential(*[Block(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(3)])
        model[0][1].weight = model[2][1].weight
        for block in model:
            block[3].weight.register_post_accumulate_grad_hook(lambda weight: events.append("gradient"))
        fast = compile_(model)

        def step(size):
            events.clear()
            fast(torch.randn(2, size, 8)).square().mean().backward()
            return gradients(model)

        return step

    settles(scenario, activation_memory_budget=budget)
    assert events == ["pass", "gradient"] * 3
