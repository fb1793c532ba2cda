"""Greedy decoding and sampling, with the library's results and draws, and next to no Python between two steps."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMixin

from lampwork.dispatch.foresight import expecting_changes
from lampwork.dispatch.generation.callbacks import may_change
from lampwork.dispatch.generation.sequences import Sequences
from lampwork.dispatch.generation.steps import DECODER, Steps, own_cache

_UNKNOWN_SETTINGS = (
    "is_assistant",
    "prefill_chunk_size",
    "compile_config",
    "output_attentions",
    "output_hidden_states",
)
_CACHE_NAMES = ("cache", "past_key_values")
_FOR_EACH_TOKEN, _OF_AN_ENCODER = ("attention_mask", "position_ids"), ("encoder_outputs", "attention_mask")
_CONSTANT = ("use_cache", "logits_to_keep", *_CACHE_NAMES)
# A model that has its own of these feeds itself in a way that we don't know.
_FEEDING = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_STEERING = ("_prefill", "_has_unfinished_sequences")


def try_to_generate(
    stand_in: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """None, having done nothing, if the library's own loop must run."""
    cache_name = next((name for name in _CACHE_NAMES if arguments.get(name) is not None), None)
    if cache_name is None or synced_gpus:
        return None
    cache, has_encoder = arguments[cache_name], stand_in.config.is_encoder_decoder
    if not _can_choose_tokens(stand_in, input_ids, generation_config, arguments):
        return None
    takes_own_steps = (
        _is_known_model(stand_in)
        and _is_known_call(input_ids, arguments, has_encoder)
        and has_encoder == (own_cache(cache) is not cache)
        and _is_known_cache(own_cache(cache), stopping_criteria.max_length)
        and not may_change(stand_in._lampwork_original, [logits_processor, stopping_criteria, streamer])
    )

    outputs = stand_in._prefill(input_ids, generation_config, arguments)
    words = outputs.logits.shape[-1]
    sequences = Sequences(input_ids, words, logits_processor, stopping_criteria, generation_config, streamer)
    if not (takes_own_steps and outputs.get(cache_name) is cache and _has_every_token(own_cache(cache), input_ids)):
        with expecting_changes():
            while True:
                arguments = stand_in._update_model_kwargs_for_generation(
                    outputs, arguments, is_encoder_decoder=has_encoder
                )
                logits, outputs = _last_logits(outputs), None  # a prompt's may be large
                if not sequences.extend(logits):
                    break
                given = stand_in.prepare_inputs_for_generation(sequences.ids, next_sequence_length=1, **arguments)
                outputs = stand_in(**given, return_dict=True)
    elif sequences.extend(_last_logits(outputs)):
        given = {name: value for name, value in arguments.items() if value is not None}
        steps = Steps(stand_in, cache_name, given, stopping_criteria.max_length)
        try:
            while sequences.extend(steps.logits_after(sequences.last_tokens)):
                pass
        finally:
            if generation_config.return_dict_in_generate or getattr(cache, "_is_user_defined", False):
                steps.close()
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return sequences.ids
    kept = {"scores": sequences.scores, "logits": sequences.logits, cache_name: arguments[cache_name]}
    return (GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput)(sequences=sequences.ids, **kept)


def _last_logits(outputs: Any) -> torch.Tensor:
    logits: torch.Tensor = outputs.logits[:, -1].to(torch.float32, copy=True)
    return logits


def _has_every_token(cache: Any, input_ids: torch.Tensor) -> bool:
    """Only running the prompt tells. A layer may share another's keys, or keep something else there."""
    held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return bool(held) and all(
        type(x) is torch.Tensor and x.is_cpu and x.dim() == 4 and x.shape[::2] == input_ids.shape for x in held
    )


def _can_choose_tokens(stand_in: Any, input_ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> bool:
    """Whether our loop does all that the library's would, if the model feeds itself."""
    if any(getattr(config, name, None) for name in _UNKNOWN_SETTINGS) or arguments.get("use_cache") is not True:
        return False
    is_plain = type(input_ids) is torch.Tensor and input_ids.is_cpu and input_ids.dtype is torch.int64
    if not (is_plain and input_ids.dim() == 2 and input_ids.numel()) or stand_in.device.type != "cpu":
        return False
    return _has_the_library_s(stand_in._lampwork_original, _STEERING) and not torch.is_grad_enabled()


def _has_the_library_s(model: Any, names: tuple[str, ...]) -> bool:
    return all(
        name not in vars(model) and getattr(type(model), name, 0) is getattr(GenerationMixin, name, 1) for name in names
    )


def _is_known_model(stand_in: Any) -> bool:
    model = stand_in._lampwork_original
    if not stand_in._lampwork_parts.may_compile or stand_in._lampwork_forward is not stand_in._lampwork_compiled:
        return False
    # Such a model gives its keys and values to one of the library's attention functions, which take any strides.
    takes_views = any(
        hasattr(sys.modules.get(cls.__module__), "eager_attention_forward") for cls in type(model).__mro__
    )
    return takes_views and _has_the_library_s(model, _FEEDING)


def _is_known_call(input_ids: torch.Tensor, arguments: dict[str, Any], has_encoder: bool) -> bool:
    given = {name: value for name, value in arguments.items() if value is not None}
    for_each_token = [DECODER * has_encoder + name for name in _FOR_EACH_TOKEN]
    if given.keys() - {*for_each_token, *_CONSTANT, *_OF_AN_ENCODER * has_encoder}:
        return False
    tensors = [input_ids, *[given[name] for name in for_each_token if name in given]]
    if isinstance(given.get("logits_to_keep"), torch.Tensor):
        return False
    return all(type(x) is torch.Tensor and x.is_cpu and x.shape == input_ids.shape for x in tensors)


def _is_known_cache(cache: Any, most: int | None) -> bool:
    """A sliding window that the sequence can't fill keeps every key."""

    def keeps_all(layer: Any) -> bool:
        if type(layer) is DynamicSlidingWindowLayer:
            return most is not None and most < layer.sliding_window and not layer.get_seq_length()
        return type(layer) is DynamicLayer

    return type(cache) is DynamicCache and not cache.offloading and all(map(keeps_all, cache.layers))
