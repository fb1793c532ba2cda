"""Show how the time of a first call grows with the size of the graph, from BERT's 12 layers to ten times as many.

Each row is a fresh process with an empty cache. The layers are BERT's in structure but narrow, since compiling takes
as long for any width and the weights of 120 real layers would take 3 GB. Equal layers share their kernels; with
`--distinct`, each layer has a width of its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

LAYERS = (12, 24, 48, 120)


def first_call(layers: int, distinct: bool) -> tuple[float, int]:
    """The seconds that a first call takes beyond an eager one, and the kernel launches of its program."""
    import torch
    from transformers import BertConfig, BertModel

    import lampwork

    torch.set_num_threads(1)  # so that processor time, which other processes disturb less, is also the elapsed time

    def bert(layers: int, width: int = 256) -> BertModel:
        sizes = {"vocab_size": 1000, "hidden_size": 192, "intermediate_size": width}
        return BertModel(BertConfig(num_hidden_layers=layers, **sizes)).eval()

    model, tokens = bert(layers), torch.randint(1000, (1, 128))
    if distinct:
        model.encoder.layer = torch.nn.ModuleList(bert(1, 256 + 8 * n).encoder.layer[0] for n in range(layers))

    with torch.no_grad(), tempfile.TemporaryDirectory() as cache:
        os.environ["LAMPWORK_CACHE_DIR"] = cache
        lampwork.compile(torch.sin)(torch.ones(1))  # imports and one-off set-up do not grow with the graph
        model(tokens)
        start = time.process_time()
        expected = model(tokens).last_hidden_state
        eager_seconds = time.process_time() - start
        compiled = lampwork.compile(model)
        start = time.process_time()
        compiled(tokens)
        seconds = time.process_time() - start - eager_seconds
        torch.testing.assert_close(compiled(tokens).last_hidden_state, expected, rtol=1e-3, atol=1e-3)
    [version] = lampwork.versions(compiled)
    assert version.calls and not version.torch_ops, version
    return seconds, version.kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distinct", action="store_true", help="give each layer a feed-forward width of its own")
    distinct = parser.parse_args().distinct
    print("| Layers | Kernel launches | Capture and compile | Per layer |\n|---:|---:|---:|---:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for layers in LAYERS:
            seconds, kernels = pool.submit(first_call, layers, distinct).result()
            print(f"| {layers} | {kernels} | {seconds:.2f} s | {seconds / layers * 1e3:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
