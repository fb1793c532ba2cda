"""Blocks that ONNX Runtime runs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork
from agreeing import assert_close
from lampwork.engines import onnx_runtime
from lampwork.runtime.arena import idle_arenas
from partition.routes import both_routes, compile_by, error_of, outline, program_of, run_by_pytorch, served

pytestmark = pytest.mark.filterwarnings("error::lampwork.LampworkWarning")


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def models(monkeypatch):
    """Each model that a session was made for, which must be valid ONNX."""
    made, make = [], onnx_runtime.OnnxRuntime.session

    def spy(self, model, tf32):
        onnx.checker.check_model(model.with_weights(), full_check=True)
        made.append(model)
        return make(self, model, tf32)

    monkeypatch.setattr(onnx_runtime.OnnxRuntime, "session", spy)
    # An earlier test's session stays shared until it is collected.
    monkeypatch.setattr(onnx_runtime, "_sessions", type(onnx_runtime._sessions)())
    return made


def kinds(model):
    return {node.op_type for node in model.proto.graph.node}


def written(x):
    old = x.sum(0)
    x[1:, ::2] += 1
    return old


def attend(x, **options):
    heads = x.unflatten(1, (2, 3)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads + 1, heads * 2, **options).transpose(1, 2).flatten(2)


def integers(x):
    return (x * 50).long()


# Each takes a matrix of six columns.
FUNCTIONS = {
    "views": lambda x: (x.t()[1:5:2] * 2, x[:, 2] + 1, x.flip(0, 1), x[None].expand(2, -1, -1).clone(), x.t() + 1),
    "reshapes": lambda x: (x.view(-1, 2, 3).permute(2, 0, 1).reshape(3, -1) * 2, x.t().reshape(-1)[3:] + 1),
    "assembly": lambda x: (torch.cat([x, x * 2], 1), x.tril(), F.pad(x, (1, 2), value=3), x.roll(2, 1), x.repeat(2, 1)),
    "reductions": lambda x: (x.amax(0), x.argmin(1), x.var(1), x.mean(1), x.prod(), x.cumsum(0), (x > 0).any(1)),
    "nan": lambda x: (x.log().amax(1), x.log().amin(), torch.maximum(x.log(), x), x.log().relu(), x.log() != x.log()),
    "maths": lambda x: (
        (x * 1e-9).expm1(),
        (x.abs() * 1e-9).log1p(),
        x.expm1(),
        x.exp2(),
        (x * 9).trunc(),
        x.fmod(0.3),
    ),
    "activations": lambda x: (F.gelu(x), F.silu(x), F.relu6(x * 9), F.hardswish(x), F.leaky_relu(x), x.log_softmax(0)),
    "integers": lambda x: (
        integers(x) // 7,
        integers(x) % -7,
        integers(x).char() * 9,
        ~integers(x) & 5,
        (x > 0) ^ (x < 1),
    ),
    "halves": lambda x: (x.half() * 3 + 1, x.bfloat16().t().contiguous().softmax(0), torch.where(x > 0, x.half(), 2)),
    "gathers": lambda x: (x.gather(1, integers(x) % 6), x[:, integers(x[0]) % 6], F.embedding(integers(x) % 2, x)),
    "scatters": lambda x: (x.scatter_add(1, integers(x) % 6, x), x.scatter(1, integers(x[:, :1]) % 6, 2)),
    "products": lambda x: (x @ x.t(), torch.addmm(x[0], x, x.t() @ x), torch.addmm(x, x, x.t() @ x, alpha=2), x @ x[0]),
    "attention": lambda x: (
        attend(x),
        attend(x, is_causal=True),
        attend(x, attn_mask=(x @ x.t() > 0) & (x[:, :1] > 0)),
    ),
    "norms": lambda x: (F.layer_norm(x, [6]), F.group_norm(x[:, :, None] * x[:, None], 2), F.rms_norm(x, [6])),
    "images": lambda x: (
        F.max_pool2d(x[None, None], 2),
        F.avg_pool2d(x[None, None], 3, 2, 1),
        F.conv_transpose2d(x[None, None], x[None, None, :2, :2].clone(), stride=2),
        F.conv2d(x[None, None], x[None, None, :3, :3].clone(), x[0, :1], stride=2, padding=1),
    ),
    "writes": written,
    "constants": lambda x: (torch.arange(x.shape[0]) * 2, torch.ones_like(x), x.clone(), x[:0] * 2, x / x.shape[0]),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_agree_with_eager(name, dynamic, models):
    function = FUNCTIONS[name]
    compiled = lampwork.compile(function, engine="onnxruntime", dynamic={"x": {0: (4, 99)}} if dynamic else False)
    compiled(torch.randn(8, 6))
    for rows in (9, 13) if dynamic else (8, 8):
        ours = torch.randn(rows, 6)
        theirs = ours.clone()
        assert_close((compiled(ours), ours), (function(theirs), theirs))
    [version] = lampwork.versions(compiled)
    assert version.calls == 2 and len(models) == 1 and outline(compiled) == "block"


def exactly(function, *operands):
    """Compares every bit but a NaN's, and gives the operators that were left to PyTorch."""
    compiled = lampwork.compile(function, engine="onnxruntime")
    for ours, eagers in zip(served(compiled, *operands), function(*operands), strict=True):
        torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.signbit() & (ours == 0), eagers.signbit() & (eagers == 0))
    return lampwork.versions(compiled)[0].torch_ops


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_sums_of_integers_are_exact_and_wrap(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (5, 5), dtype=dtype)
    x[0, :2] = torch.tensor([limits.min, limits.max])
    assert not exactly(lambda x: (x.sum(), x.sum(0), x.sum(1, dtype=dtype), x @ x, x.cumsum(0), x.amax(1)), x)
    exactly(lambda x: ((x + 1).prod(1),), x)


@pytest.mark.parametrize("channels", [1, 16])
def test_max_pooling_keeps_nan_and_infinities(channels):
    x = torch.randn(1, channels, 12, 12)
    x[..., :4, :4], x[..., :4, 8:] = -torch.inf, torch.finfo(x.dtype).min
    x[..., 6, 1], x[..., 9, 10], x[..., 9, 4] = torch.nan, torch.nan, torch.inf
    assert not exactly(lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (1, 3))), x)


def test_the_sign_of_zero_is_kept():
    def function(x, y):
        pairs = torch.stack([x, y])
        chosen = torch.where(y > 0, x, y), torch.where(y != 1, x, 2), x.masked_fill(y > 0, -0.0), x.tril()
        return *chosen, x.trunc(), (x * 0).log1p(), (x * 0).expm1(), (x + 0) * y, pairs.sum(0) * y, pairs.cumsum(0)

    values = torch.tensor([0.0, -0.0, 1, -0.5, torch.inf, torch.nan])
    assert not exactly(function, values.repeat(6, 1), values.repeat(6, 1).t().contiguous())


def test_half_precision_scatters_round_as_in_eager():
    def function(x, rows):
        return x[:2].index_add(0, rows, x * 2), x[:2].scatter_add(0, rows, x)

    left = exactly(function, torch.ones(2000, dtype=torch.bfloat16), torch.zeros(2000, dtype=torch.int64))
    assert left == ("aten.index_add.default",)


def test_attention_over_hidden_keys_and_values_that_are_not_finite():
    def function(q, k, v, mask):
        causal = F.scaled_dot_product_attention(q, k, q, is_causal=True)
        return causal[:, :, :5], F.scaled_dot_product_attention(q, q, v, mask)

    q, k, v = torch.randn(3, 1, 2, 6, 4)
    k[0, 0, 5, 1], v[0, 1, 5, 2] = torch.nan, torch.inf
    operands = q, k, v, torch.ones(6, 6, dtype=torch.bool).tril(-1)
    assert_close(served(lampwork.compile(function, engine="onnxruntime"), *operands), function(*operands))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 16), layer).eval()


@both_routes
@pytest.mark.parametrize("freeze", [False, True])
def test_weights_are_inputs_unless_frozen_and_are_followed_either_way(route, freeze, models):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)), torch.randn(3, 32)
    compiled, before = compile_by(route, model, engine="onnxruntime", freeze=freeze), model(x)
    assert error_of(served(compiled, x), before) < 1e-5
    model[0].weight.data.neg_()
    assert error_of(compiled(x), model(x)) < 1e-5
    assert len(models) == (2 if freeze else 1)
    built = models[-1]
    assert kinds(built) - {"Identity"} == {"Gemm", "Gelu", "LayerNormalization"}
    assert len(built.proto.graph.input) == (1 if freeze else 5)


def test_one_session_serves_every_size(models):
    model = transformer()
    compiled = lampwork.compile(model, backend="onnxruntime", freeze=True, dynamic=True)
    for shape in (2, 5), (3, 7), (4, 19):
        tokens = torch.randint(50, shape)
        assert error_of(compiled(tokens), model(tokens)) < 1e-5
    assert [version.calls for version in lampwork.versions(compiled)] == [2] and len(models) == 1


def test_equal_blocks_are_built_once(models):
    def function(x):
        for _ in range(3):
            x = (x.exp() + 1).digamma()
        return x

    x, both = torch.randn(4), [lampwork.compile(function, engine="onnxruntime") for _ in range(2)]
    for compiled in both:
        torch.testing.assert_close(served(compiled, x), function(x))
    assert outline(both[0]).count("block") == 3 and len(models) == 1


def test_tensors_are_bound_where_they_lie():
    def function(image):
        return image.relu() * 2

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    compiled = lampwork.compile(function, engine="onnxruntime")
    assert error_of(served(compiled, image), function(image)) == 0
    assert not run_by_pytorch(compiled, image) & {"copy_", "clone"}


def test_a_tensor_with_gaps_is_copied():
    compiled, x = lampwork.compile(torch.exp, engine="onnxruntime"), torch.randn(2, 4, 6)
    compiled(x[0, :, ::2])
    torch.testing.assert_close(compiled(x[1, :, ::2]), x[1, :, ::2].exp())
    assert lampwork.versions(compiled)[0].calls == 1


def test_a_failed_check_comes_before_any_write():
    def function(table, rows, total):
        total += 1
        return F.embedding(rows, table)

    compiled, table, total = lampwork.compile(function, engine="onnxruntime"), torch.randn(3, 2), torch.zeros(())
    served(compiled, table, torch.tensor([1]), total)
    for row in (3, -1):
        with pytest.raises(IndexError):
            compiled(table, torch.tensor([row]), total)
    assert total == 3  # as eager adds before it raises


def test_gradients_go_through_the_engine(models):
    model, x = (
        nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.LayerNorm(3), nn.GELU(), nn.Conv2d(3, 2, 2)),
        torch.randn(2, 2, 6, 6),
    )
    compiled = lampwork.compile(model, engine="onnxruntime")
    with torch.enable_grad():
        compiled(x + 1).sum().backward()
        assert_close(*[torch.autograd.grad(run(x).square().sum(), [*model.parameters()]) for run in (compiled, model)])
    assert len(models) >= 2 and not lampwork.versions(compiled)[0].torch_ops


def test_what_onnx_lacks_is_left_to_pytorch():
    compiled, x = lampwork.compile(lambda x: x.exp().lgamma() + 1, engine="onnxruntime"), torch.rand(4)
    torch.testing.assert_close(served(compiled, x), x.exp().lgamma() + 1)
    assert outline(compiled) == "block lgamma block"


def test_threads_share_a_session():
    model = transformer()
    compiled, batches = lampwork.compile(model, engine="onnxruntime"), list(torch.randint(50, (24, 2, 5)))
    compiled(batches[0])

    def call(tokens):
        with torch.no_grad():
            return compiled(tokens)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, batches)), [model(tokens) for tokens in batches])
    assert lampwork.versions(compiled)[0].calls


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
@pytest.mark.parametrize(
    ("route", "reset"),
    [("lampwork.compile", lampwork.reset), ("torch.compile", lampwork.reset), ("torch.compile", torch.compiler.reset)],
)
def test_reset_releases_engines_code_constants_and_arenas(route, engine, reset):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(3, 8)
    compiled = compile_by(route, model, engine=engine, freeze=True, precision="bf16")
    served(compiled, x)
    program = program_of(compiled)
    [block], [binding] = program.blocks, program.frozen._bindings.values()
    held = [weakref.ref(part) for part in (getattr(block, "_run", block), *binding.constants)]
    del program, block, binding
    reset()
    gc.collect()
    assert [part() is None for part in held] == [True] * 3 and not idle_arenas
    assert error_of(served(compiled, x), model(x)) < 2e-2
