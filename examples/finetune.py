"""Fine-tunes a causal language model as a YAML file says. Needs transformers and omegaconf.

python examples/finetune.py examples/finetune.yaml --compare
torchrun --nproc-per-node 2 examples/finetune.py examples/finetune.yaml
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoTokenizer

from lampwork.transforms import apply_model_transforms

RANK = int(os.environ.get("RANK", "0"))


def train(config, tokens, transforms):
    """Returns the loss and the seconds of each step."""
    model = AutoModelForCausalLM.from_pretrained(config["model"]).train()
    model = apply_model_transforms(model, transforms)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["learning_rate"], fused=True)
    windows = tokens.unfold(0, config["length"], 1)
    torch.manual_seed(config["seed"] + RANK)
    history = []
    for step in range(config["steps"]):
        batch = windows[torch.randint(len(windows), (config["batch_size"],))]
        started = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), time.perf_counter() - started))
        if RANK == 0:
            print("step {:3}  loss {:.5f}  {:.2f} s".format(step + 1, *history[-1]), flush=True)
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--text", type=Path, help="what to learn (default: the language reference in Python's help)")
    parser.add_argument("--compare", action="store_true", help="train again without `compile`, from the same seed")
    options = parser.parse_args()
    config = OmegaConf.load(options.config)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(config["model"])(text, verbose=False).input_ids)

    history = train(config, tokens, config["model_transforms"])
    if options.compare:
        eager = train(config, tokens, [entry for entry in config["model_transforms"] if entry["_name"] != "compile"])
        difference = max(abs(ours - theirs) for (ours, _), (theirs, _) in zip(history, eager))
        print(f"The largest difference from eager's loss in {len(history)} steps is {difference:.1e}.")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
