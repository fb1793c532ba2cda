"""Measures greedy text generation: tokens a second under eager PyTorch, Lampwork and Inductor.

usage: python benchmarks/generation.py [--dtype bfloat16] [--cache static] [--engines A,B] [--tokens N] [MODEL...]

Engines take turns, each with the same new prompt. The rate leaves out the first token, which is the prompt's cost.
The limit is the rate at which this machine can read the weights once a token.
"""

import argparse
import copy
import functools
import statistics
import time

import torch
import transformers

import lampwork

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
WARM_UP = ["The river", "Once upon a time, in a", "A compiler is a program that turns"]
PROMPTS = ["The history of glass begins with", "To bake a good loaf of bread, you first", "On a cold morning she"]


class Clock(transformers.StoppingCriteria):
    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores, **kwargs):
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def under_inductor(model):
    """Only the steps that are timed are compiled, which halves the wait."""
    twin, step = copy.copy(model), torch.compile(model.forward, dynamic=True)

    @functools.wraps(model.forward)
    def forward(input_ids, **kwargs):
        return (step if input_ids.shape[1] == 1 else model.forward)(input_ids=input_ids, **kwargs)

    twin.forward = forward
    return twin


ENGINES = {"eager": lambda model: model, "lampwork": lampwork.compile, "inductor": under_inductor}


def bytes_a_second():
    data = torch.ones(1 << 27)

    def seconds():
        started = time.perf_counter()
        data.sum()
        return time.perf_counter() - started

    return data.nbytes / min(seconds() for _ in range(10))


def measure(name, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=options.dtype).eval()
    engines = {engine: ENGINES[engine](model) for engine in dict.fromkeys(["eager", *options.engines.split(",")])}

    def generate(engine, prompt, count):
        clock = Clock()
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "max_cache_len": 128}
        text = engines[engine].generate(
            **tokenizer(prompt, return_tensors="pt"),
            **lengths,
            do_sample=False,
            cache_implementation=options.cache,
            stopping_criteria=[clock],
        )
        return text, (count - 1) / (clock.times[-1] - clock.times[0])

    warming = {}
    for engine in engines:
        started = time.perf_counter()
        for prompt in WARM_UP:
            generate(engine, prompt, 6)
        warming[engine] = time.perf_counter() - started
    rounds = [{engine: generate(engine, prompt, options.tokens) for engine in engines} for prompt in PROMPTS]
    limit = bytes_a_second() / sum(parameter.nbytes for parameter in model.parameters())
    print(f"{name}, {options.dtype}, {options.cache} cache; memory allows {limit:.1f} tokens/s")
    rates = {engine: statistics.median(results[engine][1] for results in rounds) for engine in engines}
    for engine, rate in rates.items():
        same = sum(torch.equal(results[engine][0], results["eager"][0]) for results in rounds)
        print(
            f"  {engine:9} {rate:5.1f} tokens/s, {rate / rates['eager']:.2f}x eager, {rate / limit:.0%} of the limit; "
            f"eager's tokens for {same} of {len(rounds)} prompts; warm-up {warming[engine]:.1f} s",
            flush=True,
        )
    if options.verbose:
        print(lampwork.versions(engines["lampwork"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cache", default="dynamic", choices=["dynamic", "static"])
    parser.add_argument("--engines", default="lampwork,inductor")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--verbose", action="store_true", help="also print Lampwork's versions")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
