"""Recordings in normal form: views, writes, composites, and tensor values that reach Python."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lampwork
from lampwork.graph.normal_form import check, has_notes, origin_of

aten = torch.ops.aten


def batches(*shapes, count=2):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(shape, generator=generator) for shape in shapes) for _ in range(count)]


def graph_of(function, *args):
    graphs = []
    lampwork.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)(*args)
    return graphs[0].graph


def through(view):
    def function(x, y):
        fresh = x * 2
        earlier = fresh[1]
        view(fresh).mul_(3)
        view(x).add_(1)
        return fresh, earlier + y[0], view(x), x + y

    return function


VIEWS = {
    "whole": lambda t: t,
    "slice": lambda t: t[1:, ::2],
    "select": lambda t: t[:, -1],
    "transpose": lambda t: t.t()[1],
    "permute": lambda t: t[None].permute(2, 0, 1)[1:],
    "reshape": lambda t: t.view(2, 12)[1].view(3, 4).t(),
    "split": lambda t: t.split(4, -1)[1],
    "sizes": lambda t: t.split([1, 3])[1].unsqueeze(0).squeeze(),
    "unbind": lambda t: t.unbind(1)[2],
    "diagonal": lambda t: t.diagonal(1),
    "detach": lambda t: t.detach().data.T,
    "chunk": lambda t: t.unsafe_chunk(2, 1)[0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_through_views(agrees, view):
    agrees(through(view), *batches((4, 6), (4, 6)))


def assign_in_many_ways(x, y):
    x[0] = 1.5
    x[1:, 2] = y[0, :3]
    x[x > 1] = 0
    x[[0, 2], [1, 1]] += 2
    y.clamp_(max=0.5).masked_fill_(x < 0, -1)[2].zero_()


def change_layout_in_place(x, y):
    z = x + y
    before = z[0]
    z.t_().unsqueeze_(0).add_(1)
    return z, before


def use_out(x, y):
    grown = torch.empty(0)
    torch.add(x, y, out=grown)
    torch.mul(grown, 2, out=y)
    return grown


def keep_dtype_and_strides(x, y):
    narrow = x.t().half()
    narrow += y.t().contiguous()
    flags = x > 0
    flags |= y > 0
    return narrow, flags, (x.t() * 1).tril_()


def update_lists(x, y):
    torch._foreach_add_([x, y], 2.0)


def draw(x, y):
    torch.rand(3)
    return F.dropout(x, 0.5) + torch.empty_like(y).normal_() + y.uniform_(), F.dropout(x.t(), 0.5)


PROGRAMS = {
    "assignments": assign_in_many_ways,
    "layout": change_layout_in_place,
    "out": use_out,
    "dtype": keep_dtype_and_strides,
    "lists": update_lists,
    "random": draw,
    "aliases": lambda x, y: (x, x[1], (z := x + y), z, z.t(), x.contiguous(), x * 1),
    "constants": lambda x, y: (torch.tensor([1.0, 2.0]).add_(x[0, :2]), x.new_tensor(3), torch.LongTensor([1]) + 1),
    "structures": lambda x, y: {"max": x.max(1), "shape": x.shape[1:], "parts": [y.dtype, *y.sort()]},
    "operators": lambda x, y: (aten.add.Tensor(x, y), aten.mul(x, 2), 2 - x, 2 / y, x @ y.T, -x, abs(y), len(x)),
    "numbers": lambda x, y: x * math.sqrt(x.size(1)) / np.sqrt(2) + torch.finfo(x.dtype).eps + int(np.prod(y.shape)),
    "pooling": lambda x, y: F.adaptive_avg_pool2d(x.view(1, 2, 3, 4).to(memory_format=torch.channels_last), 1),
    "pooling in 1-D": lambda x, y: F.max_pool1d(x.view(2, 4, 3).transpose(1, 2), 3, 2, 1),
    "iteration": lambda x, y: sum(a * b for a, b in zip(x, y)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_programs(agrees, program, mode):
    with mode():
        agrees(program, *batches((4, 6), (4, 6)))


def test_random_chains_of_views_and_writes(agrees):
    steps = [
        lambda t: t.transpose(0, -1),
        lambda t: t[1:] if t.dim() and len(t) > 1 else t,
        lambda t: t[..., ::2] if t.dim() else t,
        lambda t: t[0] if t.dim() else t,
        lambda t: t[None],
        lambda t: t.reshape(-1),
        lambda t: t * 2,
        lambda t: t.add_(1),
        lambda t: t.copy_(t.sum()),
        lambda t: t.neg_(),
    ]
    rng = random.Random(0)
    for _ in range(25):
        plan = [(rng.randrange(made + 1), rng.choice(steps)) for made in range(8)]

        def program(x, plan=plan):
            tensors = [x]
            for source, step in plan:
                tensors.append(step(tensors[source]))
            return tensors

        agrees(program, *batches((3, 4, 2)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_graph_is_in_normal_form(mode):
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Flatten())
    with mode():
        nodes = [node for node in graph_of(model, torch.randn(3, 6)).nodes if node.op == "call_function"]
    targets = [node.target for node in nodes]
    assert aten.addmm.default in targets and aten.relu.default in targets
    assert targets[-3:] == [aten.copy_.default] * 3
    assert not any(target._schema.is_mutable for target in targets[:-3] if hasattr(target, "_schema"))
    assert all(map(has_notes, nodes))


def test_nodes_know_the_users_line_and_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Tanh()])

        def forward(self, x):
            return self.layers[0](x)

    [node] = graph_of(Net(), torch.ones(1)).find_nodes(op="call_function", target=aten.tanh.default)
    origin = origin_of(node)
    assert (origin.file, origin.line, origin.module) == (__file__, Net.forward.__code__.co_firstlineno + 1, "layers.0")


def test_batch_norm_in_training_updates_its_statistics(assert_same):
    eager, model = nn.BatchNorm2d(3).requires_grad_(False), nn.BatchNorm2d(3).requires_grad_(False)
    fast = lampwork.compile(model)
    for training in (True, True, True, False, False):
        x = torch.randn(4, 3, 2, 2)
        assert_same(fast.train(training)(x), eager.train(training)(x))
        assert_same(dict(model.state_dict()), dict(eager.state_dict()))
    assert [version.calls for version in lampwork.versions(fast)] == [2, 1]


PADDING = torch.tensor([[False] * 5, [False, False, False, True, True]])
HOLES = torch.tensor([[False, True, False, False, False], [True] * 5])


@pytest.mark.filterwarnings("ignore:.*nested.?tensor")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder(agrees, mode, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2).eval()
    [(x,), (y,)] = batches((2, 5, 8))
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    with mode():
        fast = agrees(model, (x,), (y,), (x, causal), (x, None, PADDING), (y, None, PADDING.flip(0)), (x, None, HOLES))
    assert not any("encoder" in name for version in lampwork.versions(fast) for name in version.torch_ops)


@pytest.mark.parametrize("batch_first", [False, True])
def test_multi_head_attention(agrees, batch_first):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first).eval()

    def attend(x, padding, need_weights):
        x = x if batch_first else x.transpose(0, 1)
        return attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)

    [(x,), (y,)] = batches((2, 5, 8))
    with torch.no_grad():
        fast = agrees(attend, (x, None, True), (y, None, False), (x, PADDING, True), (y, HOLES, False))
    assert not any("multi_head" in name for version in lampwork.versions(fast) for name in version.torch_ops)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(agrees, kind):
    with torch.no_grad():
        agrees(kind(4, 3).eval(), *batches((3, 2, 4)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_autocast_reaches_the_parts_of_an_operator_in_inference_mode(kind, dynamic):
    layer = kind(8, 8)

    def function(x):
        return layer(x)[0], torch.inner(x, x), torch.linalg.multi_dot([x[0], x[0].T, x[1]]), torch.cdist(x, x + 1)

    fast = lampwork.compile(function, dynamic=dynamic)
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        for x in torch.randn(3, 2, 5, 8):
            torch.testing.assert_close(fast(x), function(x), rtol=1.6e-2, atol=1.6e-2)  # bfloat16's rounding
            assert torch.is_autocast_enabled("cpu")
    assert any(version.calls and version.kernels for version in lampwork.versions(fast))


def test_modes_that_the_call_enters(agrees):
    linear = nn.Linear(6, 6)

    @torch.no_grad()
    def mixed(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return linear(linear(x)), linear.weight.detach()

    agrees(mixed, *batches((4, 6)))
    fast = agrees(torch.inference_mode()(lambda x: linear(x)), *batches((4, 6)))
    assert fast(torch.ones(4, 6)).is_inference()


def test_a_custom_function_without_gradients(agrees):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

    agrees(lambda x: Square.apply(x) + 1, *batches((3,)))


VALUE_READS = {
    "branch": lambda x, n: x.sin() if n.sum() > 4 else x.cos(),
    "item": lambda x, n: x * n[0].item(),
    "float": lambda x, n: x * math.sqrt(n[0].float()),
    "tolist": lambda x, n: x * sum(n.tolist()),
    "index": lambda x, n: x[: n[0]] * [1, 2, 3, 4][n[0]],
    "size": lambda x, n: torch.ones(n[0], 2) * x.sum(),
    "range": lambda x, n: sum((x for _ in range(n[0])), x),
    "tensor of tensors": lambda x, n: torch.tensor([n[0], n[1]]) * x[0],
    "tensor_split": lambda x, n: [part * 2 for part in x.tensor_split(n)],
    "mask": lambda x, n: x[torch.arange(6) < n[0]] * 2,
    "nonzero": lambda x, n: (n - 1).nonzero() + 1,
    "repeat": lambda x, n: x[:2].repeat_interleave(n) + 1,
    "equal": lambda x, n: x + torch.equal(n, torch.tensor([1, 2])),
    "allclose": lambda x, n: x + torch.allclose(n.float(), torch.tensor([1.0, 2.0])),
    "one_hot": lambda x, n: F.one_hot(n) * x[0],
    "packed": lambda x, n: nn.utils.rnn.pad_packed_sequence(
        nn.utils.rnn.pack_padded_sequence(x.repeat(2).view(6, 2), n, enforce_sorted=False)
    ),
}


@pytest.mark.parametrize("read", VALUE_READS.values(), ids=VALUE_READS)
def test_values_that_reach_python_never_go_stale(agrees, read):
    [(x,), (y,)] = batches((6,))
    agrees(read, (x, torch.tensor([1, 2])), (x, torch.tensor([3, 4])), (y, torch.tensor([1, 2])))


def test_a_branch_is_one_program_for_each_outcome(agrees):
    log = []

    def function(x):
        log.append(None)
        x.mul_(2)
        noise = torch.rand(3)
        return x + noise if x.sum() else x - noise

    fast = agrees(function, (torch.ones(3),), (torch.zeros(3),), (torch.full((3,), 2.0),), (torch.zeros(3),))
    assert len(log) == 4 * 4
    assert [version.calls for version in lampwork.versions(fast)] == [3, 3]
    assert f"was True at {__file__}" in lampwork.versions(fast)[1].reason


def test_checks_hold_under_another_back_end(agrees):
    def function(x):
        x.add_(torch.rand(3))
        return x * 2 if x.sum() > 0 else x * 3

    def without_checks(graph, inputs):
        assert all(node.target is not check for node in graph.graph.nodes)
        return graph.forward

    agrees(
        function, (torch.ones(3),), (torch.full((3,), -9.0),), (torch.ones(3),), backend=without_checks, kernels=False
    )


HIDDEN_READS = {
    "numpy": lambda x: x * float(x.numpy()[0]),
    "text": lambda x: x * len(repr(x[:1])),
    "offset": lambda x: x * x.storage_offset(),
}


@pytest.mark.parametrize("read", HIDDEN_READS.values(), ids=HIDDEN_READS)
def test_other_reads_are_never_proved(read):
    fast, pool = lampwork.compile(read), torch.tensor([1.0, 1.0, 22.5, 3.0])
    for start in (0, 0, 1, 2, 1):
        assert torch.equal(fast(pool[start : start + 2]), read(pool[start : start + 2]))
    assert all(version.cut or version.resumes_at for version in lampwork.versions(fast))


def test_an_error_comes_after_the_effects_before_it():
    log = []

    def look_up(table, rows):
        log.append("before")
        table.add_(1)
        try:
            return table[rows] * 2
        except IndexError:
            return table

    fast, table = lampwork.compile(look_up), torch.zeros(3)
    results = [fast(table, torch.tensor([row])).tolist() for row in (0, 1, 7, 2)]
    assert results == [[2], [4], [3, 3, 3], [8]]
    assert (len(log), lampwork.versions(fast)[0].calls) == (4, 2)


def test_autograd_notices_a_compiled_write_to_a_saved_tensor():
    fast = lampwork.compile(lambda x: x.add_(1))
    fast(torch.ones(3))
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    fast(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_pytree_functions(agrees):
    from torch.utils._pytree import tree_map_only

    agrees(lambda x: tree_map_only(torch.Tensor, torch.sin, {"x": [x, 1]}), (torch.randn(3),))
