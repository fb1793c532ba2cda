"""The activation memory budget: what is saved, what is alive at once, and that the gradients don't change."""

import itertools
import random
import weakref

import pytest
import torch
from torch import nn
from torch._functorch import config as functorch_config
from torch.nn import functional as F

import lampwork
from autodiff.harness import ROUTES, compiler, differentiating, leaf, steps_agree, training
from lampwork.autodiff import flow, randomness
from lampwork.codegen.cpu.target import host_target, target_named
from lampwork.program import tensors
from lampwork.runtime import native

ROWS, WIDTH, DEPTH = 4096, 32, 12
ACTIVATION = ROWS * WIDTH * 4


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1)


def tower(depth=DEPTH):
    return nn.Sequential(*[Residual() for _ in range(depth)])


def saved_by(budget, route, depth=3):
    scenario = training(lambda: tower(depth), lambda: torch.randn(ROWS, WIDTH))
    [record] = steps_agree(scenario, route, activation_memory_budget=budget)
    return record.saved_bytes


@pytest.mark.parametrize("route", ROUTES)
def test_each_budget_gives_eagers_gradients_and_saves_no_more_than_it_may(route):
    most = saved_by(1, route)
    assert 0.3 * most < saved_by(0.6, route) <= 0.6 * most
    assert 0 < saved_by("600KiB", route) <= 600 * 1024
    assert saved_by(0, route) == 3 * randomness.state_bytes(torch.device("cpu"))


@pytest.mark.parametrize("budget", [1, 0.4, 0])
def test_the_record_counts_what_autograd_is_given(budget):
    model, x, packed = tower(2), torch.randn(ROWS, WIDTH), []
    fast = lampwork.compile(model, activation_memory_budget=budget)
    fast(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor) or tensor, lambda same: same):
        fast(x)
    inputs = {tensor.data_ptr() for tensor in (x, *model.parameters())}

    def is_a_copy_of_a_bias(tensor):
        biases = [layer.bias for block in model for layer in (block.up, block.down)]
        return any(tensor.data_ptr() != bias.data_ptr() and tensor.equal(bias) for bias in biases)

    given = sum(tensor.nbytes for tensor in packed if tensor.data_ptr() not in inputs)
    assert (
        given - sum(copy.nbytes for copy in packed if is_a_copy_of_a_bias(copy))
        == lampwork.versions(fast)[0].saved_bytes
        > 0
    )


def test_the_fastest_cut_computes_again_what_fuses():
    def function(x, weight):
        return (x @ weight).sin().cos().exp()

    [record] = steps_agree(differentiating(function, (64, 32), (32, 16)))
    assert record.saved_bytes == 64 * 16 * 4  # eager keeps three of these


def test_pytorchs_setting_applies_to_the_back_end_unless_ours_is_given():
    def saved(**settings):
        torch.compiler.reset()
        fast = compiler("dynamo", **settings)(lambda x: (x @ x).sin())
        fast(leaf(64, 64))
        return lampwork.versions(fast)[0].saved_bytes

    with functorch_config.patch(activation_memory_budget=0.0):
        assert (saved(), saved(activation_memory_budget=1)) == (0, 64 * 64 * 4)


@pytest.mark.parametrize("route", ROUTES)
def test_other_draws_are_repeated_without_moving_the_generator(route):
    def function(x):
        return (x * torch.randn_like(x)).sin() * torch.rand(4000) * x[torch.randperm(4000)]

    [record] = steps_agree(differentiating(function, (4000,)), route, activation_memory_budget=0)
    assert record.saved_bytes == 3 * randomness.state_bytes(torch.device("cpu"))


@pytest.mark.parametrize("budget", [1, 0.5, 0])
def test_a_maximum_still_finds_where_it_came_from(budget):
    function = differentiating(lambda x, w: (x @ w).tanh().amax(0) + (x @ w.sin()).max(), (40, 3), (3, 5))
    steps_agree(function, activation_memory_budget=budget)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("budget", [0.5, 0])
def test_what_eager_does_not_save_may_change_before_the_backward_pass(route, budget):
    def scenario(compile_):
        table, first, second = nn.Embedding(5000, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        teacher = torch.randn(8, 8)
        fast = compile_(lambda x, at: second(first((x @ teacher + table(at)).relu()).tanh()).sin().mean())

        def step():
            x = torch.randn(16, 8)
            loss = fast(x, torch.randint(5000, (16,)))
            x.normal_()
            for unseen in (teacher, table.weight, first.bias):
                unseen.data.neg_()
            return torch.autograd.grad(loss, [table.weight, first.weight, second.weight])

        return step

    [record] = steps_agree(scenario, route, activation_memory_budget=budget)
    assert record.saved_bytes < 5000 * 8 * 4  # the table's rows are saved, and no copy of it


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("budget", [1, 0])
def test_a_training_pass_may_update_the_statistics_that_another_pass_read(route, budget):
    def scenario(compile_):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
        fast = compile_(model)

        def step():
            model.eval()
            first, second = (fast(torch.randn(6, 4)).square().mean() for _ in range(2))
            model.train()
            fast(torch.randn(6, 4) * 5)
            with_graph = torch.autograd.grad(second, model[3].weight, create_graph=True)
            return torch.autograd.grad(first, list(model.parameters())), with_graph

        return step

    steps_agree(scenario, route, activation_memory_budget=budget)


class Meter:
    """Follows the bytes of the tensors that programs allocate, and of the largest arena, which stays."""

    def __init__(self, monkeypatch):
        self.live = self.peak = self.arena = 0
        self.at_each_launch = []
        allocate, take_arena = tensors.allocate, native.take_arena

        def allocating(*layout):
            storage = (tensor := allocate(*layout)).untyped_storage()
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
            return tensor

        def taking(size):
            self.arena = max(self.arena, size)
            self.at_each_launch.append(self.live)
            return take_arena(size)

        monkeypatch.setattr(tensors, "allocate", allocating)
        monkeypatch.setattr(native, "take_arena", taking)

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def metered_step(budget, route):
    with pytest.MonkeyPatch.context() as patch:
        meter, fast = Meter(patch), compiler(route, activation_memory_budget=budget)(tower())
        fast(torch.randn(ROWS, WIDTH))
        fast(torch.randn(ROWS, WIDTH)).sum().backward()
    return meter


@pytest.mark.parametrize("route", ROUTES)
def test_saved_tensors_are_freed_as_the_backward_pass_proceeds(route):
    meter = metered_step(1, route)
    assert meter.at_each_launch[-1] < meter.peak / 2


def test_a_lower_budget_holds_less_at_once(monkeypatch):
    # The arena includes the threads' scratch, which would otherwise follow this machine's caches and cores.
    monkeypatch.setattr("lampwork.backends.cpu.backend.host_target", lambda name: target_named(host_target().name))
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", "2")
    meters = [metered_step(budget, "native") for budget in (1, 0.6, 0.3, 0)]
    peaks = [round((meter.peak + meter.arena) / ACTIVATION) for meter in meters]
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] < peaks[0] / 2


def held_by_the_first_call(budget):
    """The share of its activations that is still in memory when the call returns, and the gradient that it gives."""

    def function(x):
        for _ in range(8):
            kept.append(x := x * 1.5)
            x = x.t()[1:].sin()
        return x.sum()

    torch.manual_seed(0)
    x, kept = leaf(256, 256), []
    loss = (function if budget is None else lampwork.compile(function, activation_memory_budget=budget))(x)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in kept]
    kept.clear()
    share = sum(storage() is not None for storage in storages) / len(storages)
    [slope] = torch.autograd.grad(loss, x, create_graph=True)
    return share, (slope, torch.autograd.grad(slope.sum(), x))


@pytest.mark.parametrize(("budget", "least", "most"), [(1, 1, 1), (0.5, 0.3, 0.5), ("512KiB", 0.25, 0.25), (0, 0, 0)])
def test_the_first_call_keeps_to_the_budget_too(budget, least, most):
    share, derivatives = held_by_the_first_call(budget)
    assert least <= share <= most
    torch.testing.assert_close(derivatives, held_by_the_first_call(None)[1], rtol=0, atol=0)


def test_without_a_temporary_folder_the_first_call_saves_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    torch.testing.assert_close(held_by_the_first_call(0), held_by_the_first_call(None), rtol=0, atol=0)


def test_the_first_call_under_a_budget_notices_an_overwritten_weight():
    layer = nn.Linear(4, 4)
    loss = lampwork.compile(layer, activation_memory_budget=0)(leaf(2, 4)).sum()
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_the_cut_is_the_least_of_all_cuts():
    numbers = random.Random(0)
    for _ in range(100):
        edges = [(numbers.randrange(7), numbers.randrange(7), numbers.randrange(9)) for _ in range(18)]

        def weight(side, edges=edges):
            return sum(capacity for tail, head, capacity in edges if side[tail] and not side[head])

        sides = [(True, False, *rest) for rest in itertools.product([False, True], repeat=5)]
        assert tuple(flow.source_side(7, edges)) == min(sides, key=lambda side: (weight(side), sum(side)))
