"""A few architectures, unmodified. `benchmarks/capture_sweep.py` runs many more."""

import pathlib
import runpy

import pytest
import torch

import lampwork

transformers = pytest.importorskip("transformers")
sweep = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "benchmarks" / "capture_sweep.py"))


@pytest.mark.parametrize("model_type", ["bert", "llama", "bart", "vit", "resnet", "wav2vec2"])
def test_an_architecture_is_captured_natively(model_type):
    version = sweep["judge"](model_type)
    assert version.capture == "native" and version.calls and version.kernels


def test_one_symbolic_version_serves_a_model_under_inference_mode():
    version = sweep["judge"]("bert", dynamic=True)
    assert (version.capture, version.dynamic, version.calls, version.torch_ops) == ("native", True, 2, ())


@torch.no_grad()
def test_caches_are_rebuilt_and_updated():
    model, inputs = sweep["build"]("gpt2")
    fast = lampwork.compile(model)
    for _ in range(2):
        prompt, token = inputs()["input_ids"], torch.randint(3, 100, (2, 1))
        seen = []
        for target in (fast, model):
            cache = target(prompt).past_key_values
            step = target(token, past_key_values=cache)
            assert step.past_key_values is cache
            seen.append((step.last_hidden_state, [(layer.keys, layer.values) for layer in cache.layers]))
        torch.testing.assert_close(*seen)
    assert [(version.capture, version.calls) for version in lampwork.versions(fast)] == [("native", 1)] * 2


@torch.no_grad()
def test_hidden_states_which_are_collected_by_hooks():
    model, inputs = sweep["build"]("bert")
    fast = lampwork.compile(model)
    for _ in range(3):
        batch = inputs() | {"output_hidden_states": True}
        torch.testing.assert_close(fast(**batch).hidden_states, model(**batch).hidden_states)
    assert [(version.capture, version.calls) for version in lampwork.versions(fast)] == [("native", 1)]
