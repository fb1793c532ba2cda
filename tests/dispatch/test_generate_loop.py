"""`generate` on a compiled model runs our own loop, and gives what the library's gives."""

import copy
import inspect

import pytest
import torch

import lampwork

transformers = pytest.importorskip("transformers")
SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=1, initializer_range=0.3, pad_token_id=0, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    return model, lampwork.compile(model)


@pytest.fixture
def repeats(monkeypatch):
    """Whether each unguarded step ran."""
    from lampwork.dispatch.repeating import Repeat

    ran, run = [], Repeat.run
    monkeypatch.setattr(Repeat, "run", lambda self, size: ran.append(run(self, size)) or ran[-1])
    return ran


def agree(models, extra=dict, rows=1, **settings):
    """`extra` makes the arguments that can't be used twice. Gives each model's."""
    ids, results, extras = torch.randint(1, 50, (rows, 6)), [], []
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    for model in models:
        torch.manual_seed(1)
        extras.append(extra())
        results.append(model.generate(ids, attention_mask=mask, **{"max_new_tokens": 12, **settings}, **extras[-1]))
    assert torch.equal(*results) and results[0].stride() == results[1].stride()
    return extras


def test_greedy_steps_repeat_and_the_cache_outgrows_its_room(models, repeats, monkeypatch):
    monkeypatch.setattr("lampwork.dispatch.generation.steps._LEAST_ROOM", 4)
    agree(models, max_new_tokens=40)
    assert sum(repeats) >= 36


def test_sampling_draws_the_same(models, repeats):
    agree(models, do_sample=True, temperature=1.5, top_k=20, repetition_penalty=1.2)
    assert any(repeats)


def test_padded_rows_end_at_different_times(models, repeats):
    for least in (0, 5):
        agree(models, rows=3, eos_token_id=list(range(10, 22)), min_new_tokens=least)
    assert any(repeats)


def test_the_users_cache_is_left_as_the_library_leaves_it(models, repeats):
    extras = agree(models, lambda: {CACHE: transformers.DynamicCache()})
    theirs, ours = ([(x.keys, x.values) for x in next(iter(given.values())).layers] for given in extras)
    torch.testing.assert_close(ours, theirs, check_stride=True, rtol=1e-4, atol=1e-4)
    assert any(repeats)


class Keeper:
    def __init__(self):
        self.kept = []

    def __call__(self, input_ids, scores):
        self.kept.append((input_ids, scores))
        return scores

    def put(self, tokens):
        self.kept.append(tokens)

    def end(self):
        self.kept.append(torch.zeros(()))


def test_callbacks_may_keep_what_they_are_given(models, repeats):
    theirs, ours = agree(models, lambda: {"logits_processor": [Keeper()], "streamer": Keeper()})
    for pick in (lambda given: given["logits_processor"][0], lambda given: given["streamer"]):
        torch.testing.assert_close(pick(ours).kept, pick(theirs).kept, rtol=1e-4, atol=1e-4)
    assert any(repeats)


def test_a_callback_that_changes_the_model_is_followed(models, repeats):
    model = copy.deepcopy(models[0])

    def extra():
        model.model.norm.variance_epsilon = 1e-6

        def steer(input_ids, scores):
            model.model.norm.variance_epsilon = 1e-6 if input_ids.shape[1] < 10 else float("inf")
            return scores

        return {"logits_processor": [steer]}

    agree((model, lampwork.compile(model)), extra)
    assert not repeats


def test_a_hook_runs_at_every_step(models, repeats):
    model, calls = copy.deepcopy(models[0]), []
    model.model.norm.register_forward_hook(lambda *arguments: calls.append(1))
    agree((model, lampwork.compile(model)), max_new_tokens=5)
    assert len(calls) == 10 and not repeats


@pytest.mark.parametrize(("window", "is_repeated"), [(30, True), (8, False)])
def test_a_sliding_window(repeats, window, is_repeated):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=50, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, sliding_window=window, **sizes
    )
    model = transformers.MistralForCausalLM(config).eval()
    agree((model, lampwork.compile(model)), max_new_tokens=6)
    assert any(repeats) is is_repeated


def test_a_cache_with_a_layer_that_the_model_never_fills(models, repeats):
    def extra():
        cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=2))
        return {CACHE: cache}

    agree(models, extra, max_new_tokens=4)
    assert not repeats


def test_scores_logits_and_the_cache_are_returned(models, repeats):
    settings = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "eos_token_id": 7}
    ids = torch.randint(1, 50, (1, 6))
    theirs, ours = (dict(model.generate(ids, min_new_tokens=5, max_new_tokens=5, **settings)) for model in models)
    for result in (theirs, ours):
        result[CACHE] = [(layer.keys, layer.values) for layer in result[CACHE].layers]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_stride=True)
    assert any(repeats)


def test_an_encoder_decoder(repeats):
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDE.items()}
    config = transformers.BartConfig(vocab_size=50, d_model=32, init_std=0.3, forced_eos_token_id=None, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    bans = {"suppress_tokens": list(range(20, 40)), "begin_suppress_tokens": list(range(3, 15)), "min_new_tokens": 9}
    agree((model, lampwork.compile(model)), rows=2, **bans)
    assert any(repeats)


def test_a_model_that_feeds_itself_still_has_its_tokens_chosen_here(models, repeats, monkeypatch):
    class Feeding(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids.flip(0), **kwargs)

    model = Feeding(models[0].config).eval()
    fast, settings = (
        lampwork.compile(model),
        {"rows": 2, "suppress_tokens": [3, 4], "eos_token_id": list(range(10, 16))},
    )
    agree((model, fast), **settings)
    agree((model, fast), do_sample=True, **settings)
    monkeypatch.setattr(transformers.SuppressTokensLogitsProcessor, "__call__", None)
    fast.generate(torch.ones(2, 3, dtype=torch.int64), max_new_tokens=3, suppress_tokens=[3])
    assert not repeats and any(version.calls for version in lampwork.versions(fast))
