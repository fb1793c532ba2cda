"""What the stages make of whole models: their kernels, layouts and memory, and the cache of them."""

import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork
from agreeing import agrees, assert_close, normal, only_version
from lampwork.backends.cpu import backend
from lampwork.codegen.cpu import launcher, llvm
from lampwork.codegen.cpu.functions import emit_kernel, emit_support
from lampwork.codegen.cpu.target import host_target, target_named
from lampwork.codegen.cpu.tile import Tile, emit_tile
from lampwork.ir.dtypes import DType
from lampwork.ir.kernel_printer import format_kernel
from lampwork.passes import optimise
from lampwork.runtime.plan import CpuPlan
from lampwork.schedule.kernels import Launch
from lampwork.schedule.scheduler import schedule


@pytest.fixture
def blocks(monkeypatch, empty_cache):
    """Each block that is compiled, as its graph and its program."""
    seen, compile_block = [], backend.compile_block

    def recording(graph, key, target, watch):
        seen.append((graph, compile_block(graph, key, target, watch)))
        return seen[-1][1]

    monkeypatch.setattr(backend, "compile_block", recording)
    return seen


def feed_forward(layers):
    parts = [(nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 64), nn.LayerNorm(64)) for _ in range(layers)]
    return nn.Sequential(*[module for part in parts for module in part])


def test_more_layers_need_no_more_code_or_memory(blocks):
    for layers in (3, 12):
        assert only_version(agrees(feed_forward(layers), normal((48, 64)))).kernels == 3 * layers
    few, many = (program.plan for _, program in blocks)
    assert set(few.kernels) == set(many.kernels)
    assert few.sizing(()).shared_bytes == many.sizing(()).shared_bytes


def test_linear_weights_are_read_in_place_and_activations_stay_in_one_layout(blocks):
    agrees(feed_forward(3), normal((48, 64)))
    target = target_named("x86-64-v3")
    for launch in schedule(optimise(blocks[0][0]), target)[1:-1]:
        text = emit_kernel(launch.kernel, "kernel", target).finish()
        assert "copied" not in format_kernel(launch.kernel) and "transpose" not in text and "extractelement" not in text


def test_independent_kernels_have_no_barrier_between_them(blocks):
    agrees(lambda x, a, b: ((x @ a).relu(), (x @ b).relu()), normal(*[(64, 64)] * 3))
    assert [step.flags & launcher.AFTER_BARRIER for step in blocks[0][1].plan.steps] == [0, 0]


def test_a_plan_with_symbols_survives_the_cache(blocks):
    agrees(lambda x: (x[1:] @ x.t()).softmax(0).sum(1), normal((20, 30)), dynamic=True)
    plan = blocks[0][1].plan
    sizes = range(7, 7 + len(plan.symbols))
    assert plan.symbols and CpuPlan.decode(plan.encode()).sizing(sizes) == plan.sizing(sizes)


def everything(image, filters, depthwise, weight):
    x = F.conv2d(F.conv2d(image, filters, padding=1).relu(), depthwise, padding=1, groups=16)
    tokens = F.gelu(F.linear(F.max_pool2d(x, 2).flatten(2).transpose(1, 2), weight))[:, None]
    pooled = F.layer_norm(F.scaled_dot_product_attention(tokens, tokens, tokens), (32,)).mean(2)
    return (pooled @ weight).half()


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("x86-64", ["mulps"]),
        ("x86-64-v3", ["vfmadd", "%ymm"]),
        ("x86-64-v4", ["vfmadd", "%zmm"]),
        ("neon", ["fmla", ".4s"]),
    ],
)
def test_each_target_gets_its_own_vector_instructions(blocks, name, wanted):
    agrees(everything, normal((1, 3, 18, 18), (16, 3, 3, 3), (16, 1, 3, 3), (32, 16)))
    target = target_named(name)
    launches = [step for step in schedule(optimise(blocks[0][0]), target) if isinstance(step, Launch)]
    kernels = [emit_kernel(launch.kernel, "kernel", target) for launch in launches]
    support = {name for kernel in kernels for name in kernel.imports if name.startswith("lampwork_")}
    support |= launcher.LAUNCHER_FUNCTIONS.keys()
    functions = kernels + [emit_support(name, target) for name in support]
    assembly = {function: llvm.assembly(function.finish(), target) for function in functions}
    tiles = [text for function, text in assembly.items() if "tile" in function.name]
    assert tiles and all(word in text for text in tiles for word in wanted)
    assert wanted[-1] in assembly[kernels[2]] + assembly[kernels[3]]


def test_threads_compile_the_same_code_as_one_does_and_stop_at_an_error():
    target = host_target()
    tiles = [Tile(DType.float32, rows, vectors, 2, "dense") for rows in range(1, 7) for vectors in (1, 2)]
    texts = [emit_tile(tile, target).finish() for tile in tiles]
    assert llvm.object_codes(texts, target, threads=4) == llvm.object_codes(texts, target, threads=1)
    before = threading.active_count()
    with pytest.raises(RuntimeError, match="parsing error"):
        llvm.object_codes([*texts, "nonsense"], target, threads=4)
    assert threading.active_count() == before


SCRIPT = """
import torch, lampwork
from lampwork.codegen.cpu import llvm
compiled, emit = [], llvm._emit
llvm._emit = lambda *arguments: compiled.append(1) or emit(*arguments)
function = lampwork.compile(lambda x: (x @ x).softmax(-1))
for x in torch.rand(2, 20, 20):
    torch.testing.assert_close(function(x), (x @ x).softmax(-1))
assert lampwork.versions(function)[0].calls
print(len(compiled))
"""


def test_a_second_process_compiles_only_what_the_cache_has_lost(tmp_path):
    def compilations():
        environment = {**os.environ, "LAMPWORK_CACHE_DIR": str(tmp_path / "cache")}
        return int(
            subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, capture_output=True).stdout
        )

    cold = compilations()
    assert cold > 0 and compilations() == 0
    for entry in tmp_path.rglob("*.entry"):
        entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    assert compilations() == cold


def test_an_operator_without_a_lowering_runs_in_pytorch_and_is_listed():
    def function(x):
        return torch.linalg.matrix_exp(x.sin()).t().relu()

    compiled = lampwork.compile(function)
    for x in torch.rand(3, 4, 4):
        assert_close(compiled(x), function(x))
    [version] = lampwork.versions(compiled)
    assert version.calls and version.kernels == 2 and any("matrix_exp" in name for name in version.torch_ops)


def test_a_tensor_whose_memory_is_gone_raises():
    compiled, x = lampwork.compile(lambda x: x + 1), torch.ones(100)
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        compiled(x)


def test_a_pretrained_model_runs_wholly_on_our_kernels_through_torch_compile():
    transformers = pytest.importorskip("transformers")  # whose Rust extensions don't load under Wine
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    compiled = torch.compile(model, backend="lampwork")
    for tokens in torch.randint(1000, 20000, (2, 1, 32)):
        assert_close(compiled(tokens).last_hidden_state, model(tokens).last_hidden_state)
    [version] = lampwork.versions(compiled)
    assert version.calls == 2 and version.kernels > 0 and not version.torch_ops
