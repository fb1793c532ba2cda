"""RNN, GRU and LSTM layers: one version for every length, forward and backward."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import lampwork
from agreeing import assert_close

LAYERS = {
    "lstm": functools.partial(nn.LSTM, 6, 10, num_layers=2, bidirectional=True),
    "projected": functools.partial(nn.LSTM, 6, 10, proj_size=4, batch_first=True),
    "gru": functools.partial(nn.GRU, 6, 10, num_layers=2, batch_first=True, dropout=0.3),
    "gru without biases": functools.partial(nn.GRU, 6, 10, bias=False, bidirectional=True, dtype=torch.float64),
    "tanh": functools.partial(nn.RNN, 6, 10),
    "relu": functools.partial(nn.RNN, 6, 10, nonlinearity="relu", bidirectional=True),
}
LENGTHS = (4, 5, 7, 9, 2, 30)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.batch_first = layer, layer.batch_first

    def forward(self, x, lengths):
        outputs, last = self.layer(pack_padded_sequence(x, lengths, self.batch_first, enforce_sorted=False))
        return pad_packed_sequence(outputs, self.batch_first, padding_value=-1.0), last


def arguments(model, steps, batch=3):
    dtype = next(model.parameters()).dtype
    x = torch.randn((batch, steps, 6) if model.batch_first else (steps, batch, 6), dtype=dtype)
    if not isinstance(model, Packed):
        return (x,)
    lengths = torch.randint(1, steps + 1, (batch,))
    lengths[1] = max(steps - 1, 2)
    return x, lengths


def outcome(call, model, inputs):
    """The results and, in grad mode, every gradient."""
    torch.manual_seed(1)
    x = inputs[0].clone().requires_grad_(torch.is_grad_enabled())
    results = call(x, *inputs[1:])
    if not torch.is_grad_enabled():
        return results
    floats = [result for result in torch.utils._pytree.tree_leaves(results) if result.is_floating_point()]
    gradients = torch.autograd.grad(sum(result.sin().sum() for result in floats), [x, *model.parameters()])
    return results, [gradient.contiguous() for gradient in gradients]


def follows(model, lengths=LENGTHS, batches=None):
    """Gives the version that served the last call."""
    compiled, twin = lampwork.compile(model), copy.deepcopy(model)
    for steps, batch in zip(lengths, batches or [3] * len(lengths)):
        inputs = arguments(model, steps, batch)
        assert_close(outcome(compiled, model, inputs), outcome(twin, twin, inputs))
    *_, version = versions = lampwork.versions(compiled)
    assert len(versions) <= 4 and version.capture == "native" and version.calls >= 2
    assert {name.split(".")[1] for name in version.torch_ops} <= {"sort", "nonzero", "bernoulli", "_local_scalar_dense"}
    return version


@pytest.mark.parametrize("name", LAYERS)
def test_one_version_serves_every_length(name):
    follows(LAYERS[name]())


@pytest.mark.parametrize("name", ["lstm", "projected", "gru"])
def test_packed_sequences(name):
    follows(Packed(LAYERS[name]()))


@pytest.mark.parametrize("name", ["projected", "gru without biases", "relu"])
def test_gradients(name):
    with torch.enable_grad():
        follows(LAYERS[name]())


@pytest.mark.parametrize("name", ["lstm", "gru", "tanh"])
def test_gradients_of_packed_sequences(name):
    with torch.enable_grad():
        follows(Packed(LAYERS[name]()))


def test_the_batch_may_change_too():
    follows(LAYERS["gru"]().eval(), batches=(2, 3, 4, 5, 17, 6))


def test_a_given_state_without_a_batch():
    layer = LAYERS["lstm"]()
    compiled = lampwork.compile(layer)
    for steps in LENGTHS:
        inputs = torch.randn(steps, 6), (torch.randn(4, 10), torch.randn(4, 10))
        assert_close(compiled(*inputs), layer(*inputs))
    assert lampwork.versions(compiled)[-1].calls >= 2


def test_a_half_type():
    layer = nn.GRU(6, 10, dtype=torch.bfloat16)
    compiled = lampwork.compile(layer)
    for _ in range(2):
        x = torch.randn(5, 3, 6, dtype=torch.bfloat16)
        assert_close(compiled(x), layer(x))
    assert lampwork.versions(compiled)[0].calls


def test_second_derivatives():
    layer = nn.GRU(3, 4, dtype=torch.float64)

    def penalty(call, x):
        [slope] = torch.autograd.grad(call(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    compiled = lampwork.compile(layer)
    with torch.enable_grad():
        for _ in range(3):
            x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
            assert_close(penalty(compiled, x), penalty(layer, x))


def test_what_eager_refuses_is_refused():
    layer = nn.GRU(6, 10)
    compiled = lampwork.compile(lambda data, sizes, state: layer(PackedSequence(data, sizes), state)[0].data)
    for _ in range(2):
        compiled(torch.randn(7, 6), torch.tensor([3, 2, 2]), torch.zeros(1, 3, 10))
    assert lampwork.versions(compiled)[0].calls
    with pytest.raises((RuntimeError, IndexError)):
        compiled(torch.randn(7, 6), torch.tensor([3, 3, 3]), torch.zeros(1, 3, 10))
    packed = lampwork.compile(Packed(layer))
    for _ in range(2):
        packed(torch.randn(4, 2, 6), torch.tensor([4, 2]))
    with pytest.raises(RuntimeError, match="greater than 0"):
        packed(torch.randn(4, 2, 6), torch.tensor([4, 0]))


def test_a_saved_layer_takes_any_length(tmp_path):
    layer = LAYERS["lstm"]().eval()
    compiled = lampwork.precompile(layer, (torch.randn(5, 3, 6),), dynamic={"input": {0: (2, 100)}})
    lampwork.save(compiled, tmp_path / "lstm.lamp")
    loaded = lampwork.load(tmp_path / "lstm.lamp")
    for steps in (2, 64):
        x = torch.randn(steps, 3, 6)
        assert_close(loaded(x), layer(x))


def test_other_lengths_of_one_shape_need_no_other_version():
    model = Packed(LAYERS["tanh"]())
    compiled = lampwork.compile(model)
    for lengths in ([5, 2, 3], [1, 1, 1], [4, 4, 2]):
        inputs = torch.randn(5, 3, 6), torch.tensor(lengths)
        assert_close(compiled(*inputs), model(*inputs))
    assert [version.calls for version in lampwork.versions(compiled)] == [2]


def test_the_batch_of_packed_sequences_may_change():
    follows(Packed(LAYERS["tanh"]()), batches=(2, 3, 4, 5, 17, 6))
