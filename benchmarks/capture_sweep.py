"""Captures small, randomly initialised transformers architectures, and compares each with eager.

usage: python benchmarks/capture_sweep.py [--backend eager] [--dynamic] [MODEL_TYPE...]

Each is called with one batch to capture, and with another that the captured program must serve. With
`--dynamic` the batches differ in size and length, and the calls are under `inference_mode`.
"""

import argparse
import sys

import torch
import transformers
from torch.utils._pytree import tree_leaves

import lampwork

WIDTH, HEADS, LAYERS, VOCABULARY = 32, 4, 2, 120
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"], WIDTH),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "projection_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 64),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], HEADS),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], HEADS),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"], LAYERS),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_key_value_heads"], LAYERS),
    **dict.fromkeys(["head_dim", "d_kv"], WIDTH // HEADS),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["bos_token_id", "eos_token_id"], 2),
    "vocab_size": VOCABULARY,
    "image_size": 32,
    "patch_size": 8,
}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32], "num_stages": 2}
WAVE = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}


def text():
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, torch.randint(4, 8, ()) :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 9)), "attention_mask": mask}


def decoder():
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 5))}


def translation():
    return text() | decoder()


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def wave():
    return {"input_values": torch.randn(2, 400)}


def each(names, inputs, **config):
    return dict.fromkeys(names.split(), (inputs, config))


ARCHITECTURES = {
    **each("bert roberta distilbert albert electra xlm-roberta deberta-v2 mpnet modernbert convbert", text),
    **each("gpt2 gpt_neox opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 starcoder2", text),
    **each("gptj", text, rotary_dim=4),
    **each("mixtral", text, num_local_experts=4),
    **each("mamba", text, state_size=4),
    **each("t5 bart marian pegasus", translation),
    **each("vit deit beit dinov2 clip_vision_model siglip_vision_model", image),
    **each("resnet regnet", image, **STAGES, groups_width=8),
    **each("convnext", image, **STAGES, patch_size=4),
    **each("swin", image, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4, patch_size=4),
    **each("mobilenet_v2", image, depth_multiplier=0.25),
    **each("segformer", image, depths=[1] * 4, hidden_sizes=[8, 16, 40, 32], num_attention_heads=[1, 2, 5, 8]),
    **each("wav2vec2 hubert wavlm data2vec-audio", wave, **WAVE),
    **each(
        "whisper",
        lambda: {"input_features": torch.randn(2, 8, 40)} | decoder(),
        num_mel_bins=8,
        max_source_positions=20,
    ),
    **each(
        "audio-spectrogram-transformer",
        lambda: {"input_values": torch.randn(2, 32, 16)},
        num_mel_bins=16,
        max_length=32,
    ),
}


def build(model_type):
    """A small model of this architecture, and a function that makes a new batch for it."""
    inputs, chosen = ARCHITECTURES[model_type]
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    config = config_class(**{name: size for name, size in SMALL.items() if name in defaults} | chosen)
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval(), inputs


def resized(batch, step):
    """Larger by some rows, and by some tokens or samples."""

    def grown(tensor):
        tensor = torch.cat([tensor, *[tensor[:1]] * step])
        return torch.cat([tensor[:, : 2 * step], tensor], 1) if tensor.dim() == 2 else tensor

    return {name: grown(tensor) for name, tensor in batch.items()}


@torch.no_grad()
def judge(model_type, backend=None, dynamic=False):
    """Raises if the results differ from eager's. Gives the record of the version that served the last call."""
    model, inputs = build(model_type)
    fast = lampwork.compile(model, backend=backend, dynamic=dynamic or None)
    for step in range(3):
        batch = resized(inputs(), step * dynamic)
        with torch.inference_mode(dynamic), torch.no_grad():
            got, expected = fast(**batch), model(**batch)
        assert type(got) is type(expected)
        assert got.keys() == expected.keys()
        for pair in zip(tree_leaves(got), tree_leaves(expected), strict=True):
            if isinstance(pair[1], torch.Tensor):
                torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4 * pair[1].abs().max().item())
    return max(lampwork.versions(fast), key=lambda version: version.calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", help="a torch.compile back end to use in place of Lampwork's compiler")
    parser.add_argument("--dynamic", action="store_true", help="one symbolic version must serve the batches")
    parser.add_argument("model_types", nargs="*", default=list(ARCHITECTURES))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    native = wrong = 0
    for model_type in options.model_types:
        try:
            version = judge(model_type, options.backend, options.dynamic)
        except Exception as error:
            wrong += 1
            print(f"{model_type:30} FAILED  {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
            continue
        native += version.capture == "native" and version.calls > 0
        left = ", ".join(sorted(set(version.torch_ops)))
        summary = f"{version.calls} calls, {version.kernels} kernels; {version.reason}"
        print(f"{model_type:30} {version.capture:7} {summary}{left and '; in PyTorch: '}{left}", flush=True)
    print(f"{native} of {len(options.model_types)} captured natively, {wrong} failed")
    return int(wrong > 0 or native < 0.9 * len(options.model_types))


if __name__ == "__main__":
    sys.exit(main())
