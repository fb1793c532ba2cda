"""The options that TensorRT's provider is given. Only the last test needs it: the others run on the CPU provider."""

from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn

import lampwork
from lampwork.engines.tensor_rt import PROVIDER
from partition.routes import error_of, program_of, served

IS_THERE = PROVIDER in onnxruntime.get_available_providers() and torch.cuda.is_available()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def asked(monkeypatch):
    """Stands in for a GPU, and gives the TensorRT options of each session."""
    asked, real = [], onnxruntime.InferenceSession
    stream = SimpleNamespace(device=torch.device("cuda", 1), cuda_stream=1234, wait_stream=lambda other: None)

    def session(model, options, providers, **keywords):
        assert [name for name, _ in providers] == [PROVIDER, "CUDAExecutionProvider", "CPUExecutionProvider"]
        asked.append(providers[0][1])
        made = real(model, options, ["CPUExecutionProvider"], **keywords)
        if not asked[-1].get("fail_to_load"):
            made.get_providers = lambda: [PROVIDER]
        return made

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [PROVIDER])
    cuda = SimpleNamespace(
        is_available=lambda: True, Stream=lambda _: stream, current_stream=lambda _: stream, get_device_name=str
    )
    for module in ("tensor_rt", "onnx_runtime"):
        monkeypatch.setattr(f"lampwork.engines.{module}.cuda", cuda)
    return asked


@pytest.mark.skipif(IS_THERE, reason="TensorRT is installed")
def test_without_the_provider_it_says_what_to_install():
    for attempt in (
        lambda: lampwork.compile(torch.relu, backend="tensorrt"),
        lambda: lampwork.create_backend(engine="tensorrt"),
    ):
        with pytest.raises(lampwork.SettingsError, match="pip install onnx onnxruntime-gpu"):
            attempt()
    with pytest.raises(Exception, match="pip install onnx onnxruntime-gpu"):
        torch.compile(lambda x: x + 1, backend="lampwork", options={"engine": "tensorrt"})(torch.ones(2))
    assert "tensorrt" not in torch.compiler.list_backends(exclude_tags=())


def test_a_provider_that_fails_to_load_is_no_quiet_fallback(asked):
    options = {"provider_options": {"fail_to_load": True}}
    with pytest.raises(lampwork.SettingsError, match="TensorRT's libraries"):
        lampwork.compile(torch.relu, backend="tensorrt", engine_options=options)(torch.ones(2))


def test_settings_reach_the_provider(asked, tmp_path):
    model, x = nn.Linear(8, 4), torch.randn(16, 8)
    options = {"workspace_size": 1 << 20, "optimization_level": 4, "max_aux_streams": 0, "engine_cache": tmp_path}
    ranges = {"input": {0: (2, 64)}}
    compiled = lampwork.compile(model, backend="tensorrt", precision="fp16", dynamic=ranges, engine_options=options)
    assert error_of(served(compiled, x), model(x)) < 1e-6  # the precision is the provider's to lower
    [given], [folder] = asked, tmp_path.iterdir()
    name = given["trt_profile_min_shapes"].partition(":")[0]
    assert given == {
        "device_id": 1,
        "user_compute_stream": "1234",
        "trt_max_workspace_size": 1 << 20,
        "trt_builder_optimization_level": 4,
        "trt_auxiliary_streams": 0,
        "trt_fp16_enable": True,
        "trt_layer_norm_fp32_fallback": True,
        "trt_profile_min_shapes": f"{name}:2x8",
        "trt_profile_opt_shapes": f"{name}:16x8",
        "trt_profile_max_shapes": f"{name}:64x8",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(folder),
    }


def test_the_engine_cache_follows_the_frozen_weights(asked):
    first, second, x = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False), torch.randn(1, 32)
    for model in (first, second, first):
        served(lampwork.compile(model, backend="tensorrt", freeze=True), x)
    folders = [options["trt_engine_cache_path"] for options in asked]
    assert folders[0] == folders[2] != folders[1]


def test_int8_needs_a_calibration_table(asked):
    with pytest.raises(lampwork.SettingsError, match="calibration table"):
        lampwork.compile(torch.relu, backend="tensorrt", precision="int8", freeze=True)


@pytest.mark.skipif(not IS_THERE, reason="needs a GPU and ONNX Runtime's TensorRT provider")
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 5e-3), ("fp16", 2e-2)])  # the first allows for TF32
@pytest.mark.parametrize("freeze", [False, True])
def test_on_hardware(precision, bound, freeze):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).cuda()
    chosen = {"precision": precision, "freeze": freeze, "require_full_compilation": True}
    compiled = lampwork.compile(model, backend="tensorrt", dynamic={"input": {0: (2, 64)}}, **chosen)
    with torch.cuda.stream(torch.cuda.Stream()):
        for rows in (8, 33):
            x = torch.randn(rows, 64, device="cuda")
            assert error_of(served(compiled, x), model(x)) < bound
    assert [block.name for block in program_of(compiled).blocks.values()] == ["tensorrt"]
