"""What autograd does around a call, it does around a compiled one."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lampwork
from autodiff.harness import ROUTES, compiler, differentiating, gradients, leaf, steps_agree, training

both_routes = pytest.mark.parametrize("route", ROUTES)


def perceptron():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Dropout(0.25), nn.Linear(9, 4))


def warmed(function, *shapes, route="native"):
    fast = compiler(route)(function)
    for _ in range(2):
        fast(*[leaf(*shape) for shape in shapes])
    assert lampwork.versions(fast)[0].calls
    return fast


class TiedModel(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=padding)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, tokens):
        logits = F.linear(self.block(self.table(tokens)), self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten(), ignore_index=3) / 8


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 3, 3, 2)
    )


@both_routes
@pytest.mark.parametrize("padding", [None, 0])
def test_a_transformer_with_tied_weights_leaves_nothing_to_pytorch(route, padding):
    [record] = steps_agree(training(lambda: TiedModel(padding), lambda: torch.randint(11, (2, 5))), route)
    assert record.torch_ops == () and record.saved_bytes > 0


@both_routes
def test_a_convolutional_net_updates_its_statistics(route):
    [record] = steps_agree(training(convolutional, lambda: torch.randn(3, 2, 10, 10)), route)
    assert record.torch_ops == ()


def test_a_channels_last_net_with_global_pooling_stays_on_our_own_capture():
    def make():
        layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 3, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    [record] = steps_agree(training(make, lambda: torch.randn(3, 2, 6, 6).to(memory_format=torch.channels_last)))
    assert record.torch_ops == ()


@pytest.mark.parametrize("budget", [1, 0])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind, budget):
    def scenario(compile_):
        model = kind(4, 3, num_layers=2)
        fast = compile_(lambda x: model(x)[0].sin())
        return lambda: (fast(torch.randn(2, 2, 4)).sum().backward(), gradients(model))

    steps_agree(scenario, activation_memory_budget=budget)


@both_routes
def test_gradients_accumulate_and_frozen_weights_get_none(route):
    def scenario(compile_):
        model = perceptron()
        model[0].weight.requires_grad_(False)
        fast = compile_(model)

        def step():
            for _ in range(2):
                fast(torch.randn(5, 6)).sum().backward()
            return gradients(model)

        return step

    steps_agree(scenario, route)


@both_routes
def test_two_forwards_before_one_backward(route):
    def scenario(compile_):
        model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5), nn.Sigmoid())
        fast = compile_(model)

        def step():
            (fast(torch.randn(7, 6)) * fast(torch.randn(7, 6))).mean().backward()
            return gradients(model), [buffer.clone() for buffer in model.buffers()]

        return step

    steps_agree(scenario, route)


@both_routes
def test_retain_graph_allows_a_second_backward_and_nothing_else_does(route):
    fast, x = warmed(lambda x: (x @ x).tanh().sum(), (3, 3), route=route), leaf(3, 3)
    fast(x).backward()
    once, loss = x.grad.clone(), fast(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 3 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@both_routes
def test_overwriting_a_saved_tensor_is_an_error(route):
    x, y = leaf(4), leaf(4)
    loss = warmed(lambda x, y: (x * y).sum(), (4,), (4,), route=route)(x, y)
    with torch.no_grad():
        y.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@both_routes
def test_what_eager_does_not_save_may_be_overwritten(route):
    def scenario(compile_):
        fast = compile_(lambda x: (x + 1).sin() + 2)

        def step():
            start = leaf(5)
            x = start * 2
            change = fast(x)
            change *= 3
            x += change
            return torch.autograd.grad(x.square().sum(), start)

        return step

    steps_agree(scenario, route)


@both_routes
def test_saved_tensors_pass_through_hooks(route):
    def scenario(compile_):
        fast = compile_(lambda x: (x @ x.t()).sin())
        fast(leaf(4, 3))

        def step():
            packed, x = [], leaf(4, 3)

            def pack(tensor):
                packed.append(tensor.detach().t().contiguous())  # so it comes back with other strides
                return len(packed) - 1

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda at: packed[at].t()):
                result = fast(x)
            assert packed
            return torch.autograd.grad(result.sum(), x)

        return step

    steps_agree(scenario, route)


@both_routes
def test_hooks_on_weights_fire_once_a_step(route):
    def scenario(compile_):
        model, log = perceptron(), []
        model[0].bias.register_hook(lambda grad: log.append("bias") or -grad)
        model[3].weight.register_post_accumulate_grad_hook(lambda weight: log.append("weight"))
        fast = compile_(model)
        return lambda: (fast(torch.randn(2, 6)).sum().backward(), sorted(log), gradients(model))

    steps_agree(scenario, route)


@both_routes
def test_autocast(route):
    def scenario(compile_):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        for parameter in model.parameters():
            parameter.data = torch.randint(-2, 3, parameter.shape) / 2  # so that every sum is exact
        fast = compile_(model)

        def step():
            with torch.autocast("cpu", torch.bfloat16):
                result = fast(torch.randint(-2, 3, (4, 8)).float())
            result.sum().backward()
            return result, gradients(model)

        return step

    steps_agree(scenario, route, tolerances={"rtol": 0, "atol": 0})


@both_routes
@pytest.mark.parametrize("settings", [{}, {"torch_executed_ops": ["aten.mm"]}], ids=["kernels", "left to PyTorch"])
def test_a_region_without_autocast_keeps_its_types_in_both_passes(route, settings):
    def function(x, weight):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).tanh()

    def scenario(compile_):
        fast = compile_(function)

        def step():
            inputs = leaf(4, 5), leaf(5, 3)
            with torch.autocast("cpu", torch.bfloat16):
                result = fast(*inputs)
            return result, torch.autograd.grad(result.sum(), inputs)

        return step

    steps_agree(scenario, route, **settings)


@both_routes
def test_dropout_of_a_transposed_tensor_has_eagers_mask(route):
    steps_agree(differentiating(lambda x: F.dropout(x.t().sin(), 0.4) * torch.rand(6, 1), (5, 6)), route)


@both_routes
def test_a_custom_function_keeps_its_backward(route):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.floor()

        @staticmethod
        def backward(ctx, grad):
            return -grad * ctx.saved_tensors[0]

    steps_agree(differentiating(lambda x: Reversed.apply(x * 3).sin(), (7,)), route)


def test_a_hook_made_inside_the_call_fires_every_time():
    def function(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 5)
        return hidden.exp()

    steps_agree(differentiating(function, (7,)))


def test_backward_hooks_on_a_submodule():
    def scenario(compile_):
        layer = nn.Tanh()
        layer.register_full_backward_hook(lambda module, of_input, of_output: (of_input[0] * 2,))
        return differentiating(lambda x: layer(x.sin()).exp(), (3, 6))(compile_)

    steps_agree(scenario)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_call_saves_less_and_keeps_its_mask(route, reentrant):
    def block(x, weight):
        return F.dropout(x @ weight, 0.5).tanh() @ weight

    def function(x, weight):
        return checkpoint(block, x, weight, use_reentrant=reentrant)

    def scenario(compile_):
        fast = compile_(function)

        def step():
            x, weight = leaf(4096, 4), leaf(4, 4)
            fast(x, weight).mean().backward()
            return x.grad, weight.grad

        return step

    [record] = steps_agree(scenario, route)
    assert record.saved_bytes < 4096 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call(reentrant):
    def scenario(compile_):
        model = perceptron()
        fast = compile_(model)
        return lambda: (checkpoint(fast, leaf(3, 6), use_reentrant=reentrant).sum().backward(), gradients(model))

    steps_agree(scenario)


def test_a_checkpoint_around_two_calls_and_more():
    def scenario(compile_):
        model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Tanh())
        fast = compile_(model)

        def region(x):
            return fast(fast(x.sin()).exp()[1:]).cos()

        return lambda: (checkpoint(region, leaf(3, 6), use_reentrant=False).sum().backward(), gradients(model))

    steps_agree(scenario)


@pytest.mark.parametrize(
    "region", [lambda f, x: f(x), lambda f, x: f(x).cos(), lambda f, x: f(x.sin()), lambda f, x: f(f(x).exp()).cos()]
)
def test_a_checkpoint_around_a_call_repeats_its_effects_once(region):
    def outcome(compile_):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        fast, seen = compile_(model), []
        for _ in range(3):
            checkpoint(region, fast, leaf(3, 6), use_reentrant=False).sum().backward()
            seen.append((gradients(model), [buffer.clone() for buffer in model.buffers()]))
        return seen

    torch.testing.assert_close(outcome(lampwork.compile), outcome(lambda model: model))


def test_every_call_under_saved_tensor_hooks():
    def scenario(compile_):
        model = perceptron()
        fast = compile_(model)

        def step():
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().cpu().numpy().copy(), torch.from_numpy):
                loss = fast(leaf(3, 6)).sum()
            return loss.backward(), gradients(model)

        return step

    steps_agree(scenario)


@both_routes
def test_an_unused_result_gives_no_gradient_and_no_nan(route):
    def scenario(compile_):
        fast, turn = compile_(lambda x, y, z: (x * z, (y * 0).log() * z, x.argmax())), iter([0, 0, 1])

        def step():
            inputs = [leaf(4) for _ in range(3)]
            results = fast(*inputs)
            return results, torch.autograd.grad(results[next(turn)].sum(), inputs, allow_unused=True)

        return step

    steps_agree(scenario, route)


@both_routes
def test_an_unused_piece_of_a_split_counts_as_zeros(route):
    def scenario(compile_):
        fast = compile_(lambda x: [piece.sin() for piece in x.exp().chunk(2)])
        return lambda: torch.autograd.grad(fast(x := leaf(6))[1].sum(), x)

    steps_agree(scenario, route)


def test_results_that_are_views_or_inputs_stay_so():
    def function(x):
        y = x * 2
        return y, y[1:], x.t(), x, y.detach()

    def scenario(compile_):
        fast = compile_(function)

        def step():
            x = leaf(3, 3)
            y, tail, turned, same, detached = fast(x)
            tail.mul_(turned[0])
            return y, same is x, detached, torch.autograd.grad(y.sum(), x)

        return step

    steps_agree(scenario)


def writes_through_views(x, y):
    z = torch.zeros(4, 3)
    row = z[1]
    z[:2] = x[:2].sin()
    with torch.no_grad():
        scale = row.sum()
    z[3].add_(y[0])
    return (z.relu_() * scale + row * x.detach()).t_()


def stops_gradients(x, y):
    with torch.no_grad():
        weights = (x * y).softmax(-1)
    return x * weights + y.data * y


def branches_on_values(x, y):
    return (x * y)[x.abs() < 100] if (y < 100).all() else x


@pytest.mark.parametrize("function", [writes_through_views, stops_gradients, branches_on_values])
def test_autograd_follows_just_what_it_follows_in_eager(function):
    steps_agree(differentiating(function, (4, 3), (4, 3)))


def writes_under_no_grad(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(3)
    return y.sin()


def writes_through_detach(x):
    y = x + 1
    y.detach().mul_(3)
    return y.sin()


@pytest.mark.parametrize("function", [writes_under_no_grad, writes_through_detach])
def test_a_write_that_autograd_does_not_see_leaves_the_history_alone(function):
    steps_agree(differentiating(function, (5,)))


@both_routes
def test_an_input_may_gain_a_history(route):
    def scenario(compile_):
        fast = compile_(lambda total, x: total.mul_(x.sin()).sum())

        def step():
            x = leaf(4)
            total = x + 1
            return torch.autograd.grad(fast(total, x) + total.sum(), x), total

        return step

    steps_agree(scenario, route)


@both_routes
def test_a_buffer_is_read_as_it_was_before_the_call_wrote_it(route):
    def scenario(compile_):
        average = torch.ones(4)

        def function(x):
            result = (x * (average + 1)).sin()
            average.lerp_(x.detach(), 0.5)
            return result

        return differentiating(function, (4,))(compile_)

    steps_agree(scenario, route)


def test_a_failed_check_makes_another_version_with_the_same_random_numbers():
    def scenario(compile_):
        fast = compile_(lambda x: F.dropout(x, 0.5).sin() * (2 if x.sum() > 0 else 3))

        def step():
            inputs = [(leaf(6).abs() * sign) for sign in (1, -1)]
            return [torch.autograd.grad(fast(x).sum(), x) for x in inputs]

        return step

    assert len(steps_agree(scenario)) == 2


def test_a_bad_index_raises_eagers_error():
    model = nn.Embedding(4, 2)
    fast = lampwork.compile(model)
    for _ in range(2):  # once before the program is built, and once after
        fast(torch.tensor([1]))
        with pytest.raises(IndexError):
            fast(torch.tensor([4]))
    assert lampwork.versions(fast)[0].calls == 1


@both_routes
def test_a_gradient_penalty(route):
    def scenario(compile_):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Softplus())
        model[0].weight.register_hook(lambda grad: grad * 2)
        fast = compile_(model)

        def step():
            start = leaf(9, 4)
            x = start.cos()
            score = fast(x).mean()
            torch.rand(3)
            [slope] = torch.autograd.grad(score, x, create_graph=True)
            (score + slope.square().sum()).backward()
            return start.grad, gradients(model), model[1].running_var.clone()

        return step

    steps_agree(scenario, route)


@both_routes
def test_third_derivatives(route):
    fast, x = warmed(lambda x: x.sin() * x, (3,), route=route), leaf(3)
    slope = fast(x)
    for _ in range(3):
        [slope] = torch.autograd.grad(slope.sum(), x, create_graph=True)
    torch.testing.assert_close(slope, -3 * x.sin() - x * x.cos())


@both_routes
def test_second_derivatives_through_views_autocast_and_two_calls(route):
    def function(x, weight):
        hidden = (x @ weight).float().square()
        return hidden[1:], x.t(), hidden[:2], (x * 3).view(-1)

    def scenario(compile_):
        fast = compile_(function)

        def step():
            x, weight = (torch.randint(-1, 2, (3, 3)).float().requires_grad_() for _ in range(2))  # so sums are exact
            with torch.autocast("cpu", torch.bfloat16):
                flat = fast(x, weight)[3]
                tail, turned, head, _ = fast(flat.view(3, 3), weight)
            [slope] = torch.autograd.grad((tail + head).sum() + turned.square().sum(), x, create_graph=True)
            return slope, torch.autograd.grad(slope.sum(), (x, weight))

        return step

    steps_agree(scenario, route)


def test_batched_jacobians():
    fast, x = warmed(lambda x: x.sin() * x, (3,)), leaf(3)
    jacobian = torch.autograd.functional.jacobian(fast, x, vectorize=True)
    torch.testing.assert_close(jacobian, (x.sin() + x * x.cos()).diag())


def test_forward_mode_runs_in_pytorch():
    fast, x = warmed(lambda x: x.sin(), (3,)), leaf(3)
    with torch.autograd.forward_ad.dual_level():
        result = fast(torch.autograd.forward_ad.make_dual(x, torch.ones(3)))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(result).tangent, x.cos())


def test_dynamo_refuses_higher_derivatives_of_a_custom_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad * ctx.saved_tensors[0] ** 2

    x = leaf(3)
    loss = warmed(lambda x: Cube.apply(x + 1).sum(), (3,), route="dynamo")(x)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)


@both_routes
def test_unused_results_beside_a_written_input_at_changing_sizes(route):
    def function(total, x, y):
        total.mul_(x.sin())
        return x.argmax(), y.exp(), torch.cat([x, y]).cos()

    def scenario(compile_):
        fast, sizes = compile_(function), iter(range(2, 99))

        def gradients_through(used):
            inputs = [leaf(size) for size in [next(sizes)] * 3]
            total = inputs[0] * 2
            results = total, *fast(total, *inputs[1:])
            return torch.autograd.grad(results[used].sum(), inputs, allow_unused=True)

        return lambda: [gradients_through(used) for used in (0, 2, 3)]

    steps_agree(scenario, route)


@both_routes
def test_a_call_leaves_no_cycle_and_keeps_no_input_after_backward(route):
    fast = warmed(lambda x: x.exp(), (3,), route=route)
    gc.disable()
    try:
        x = leaf(3) * 2
        x += fast(x)
        gone = weakref.ref(x.untyped_storage())
        del x
        assert gone() is None
        x = leaf(3) * 2
        result, gone = fast(x), weakref.ref(x.untyped_storage())
        del x
        result.sum().backward()
        assert gone() is None
    finally:
        gc.enable()


@both_routes
def test_changing_sizes(route):
    def scenario(compile_):
        sizes = iter(range(3, 99))
        inner = training(perceptron, lambda: torch.randn(next(sizes), 6))(compile_)
        return lambda: (inner(), inner())

    records = steps_agree(scenario, route, activation_memory_budget=0)
    assert records[-1].dynamic and records[-1].calls > 1
