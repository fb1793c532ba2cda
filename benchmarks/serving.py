"""A small embedding service under `gunicorn --preload`: its latencies, and the memory that its workers share.

usage: python benchmarks/serving.py [--requests N] [--workers N]     (Linux; pip install gunicorn)

It starts a server on this machine for eager PyTorch and another for Lampwork, and sends each request to both in turn.
"""

import argparse
import contextlib
import gc
import json
import os
import pathlib
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["glass", "lamp", "a", "the", "flame", "borosilicate", "shapes", "slowly", "in", "molten", "of"]
MOST_TEXTS, MOST_TOKENS = 4, 128


def application(engine):
    """Runs once, in gunicorn's master process, before it forks the workers."""
    import torch
    import transformers

    torch.set_num_threads(1)  # a core for each worker; and PyTorch's own thread pool would not survive the fork
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def tokenize(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")

    example = tokenize(["A short one.", "A rather longer one."])
    with torch.no_grad():
        if engine == "lampwork":
            import lampwork

            ranges = {"input_ids": {0: (1, MOST_TEXTS), 1: (2, MOST_TOKENS)}}
            model = lampwork.precompile(model, example, dynamic=ranges, on_miss="error")
        model(**example)
    gc.freeze()  # or a worker's first full collection would write to, and so copy, every page of Python objects

    @torch.no_grad()
    def embed(environ, start_response):
        texts = json.loads(environ["wsgi.input"].read())
        body = json.dumps(model(**tokenize(texts)).last_hidden_state[:, 0].tolist()).encode()
        start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
        return [body]

    return embed


@contextlib.contextmanager
def server(engine, workers, cache):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", f"--workers={workers}", "--log-level=warning"]
        command += [f"--bind=fd://{listener.fileno()}", f"serving:application({engine!r})"]
        environment = os.environ | {"LAMPWORK_CACHE_DIR": cache, "TOKENIZERS_PARALLELISM": "false"}
        process = subprocess.Popen(
            command, env=environment, cwd=pathlib.Path(__file__).parent, pass_fds=[listener.fileno()]
        )
        try:
            while len(workers_of(process)) < workers and process.poll() is None:
                time.sleep(0.1)
            time.sleep(0.5)
            yield process, f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            process.terminate()
            process.wait()


def workers_of(process):
    listing = subprocess.run(["ps", "-o", "pid=", "--ppid", str(process.pid)], capture_output=True, check=False)
    return listing.stdout.decode().split()


def megabytes(pid):
    lines = pathlib.Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    sizes = {name: int(size) * 1024 / 1e6 for name, size, _ in map(str.split, lines)}
    return sizes["Rss:"], sizes["Private_Dirty:"]


def ask(url, texts):
    opener, started = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.perf_counter()
    with opener.open(url, json.dumps(texts).encode(), timeout=60) as response:
        return json.load(response), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    options, generator = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(server(name, options.workers, cache)) for name in ("eager", "lampwork")}
        latencies, error = {name: [] for name in servers}, 0.0
        for _ in range(options.requests):
            lengths = [generator.randint(1, 50) for _ in range(generator.randint(1, MOST_TEXTS))]
            texts = [" ".join(generator.choices(WORDS, k=length)) for length in lengths]
            answers = {name: ask(url, texts) for name, (_, url) in servers.items()}
            for name, (_, seconds) in answers.items():
                latencies[name].append(seconds * 1e3)
            rows = zip(answers["eager"][0], answers["lampwork"][0], strict=True)
            error = max(error, *(abs(a - b) for pair in rows for a, b in zip(*pair)))
        for name, (process, _) in servers.items():
            resident, own = map(statistics.mean, zip(*map(megabytes, workers_of(process))))
            print(
                f"{name:9} median {statistics.median(latencies[name]):.1f} ms, worst {max(latencies[name]):.1f} ms; "
                f"a worker has {resident:.0f} MB resident, of which {own:.0f} MB is its own and the rest shared"
            )
        print(f"largest difference from eager {error:.1e}")


if __name__ == "__main__":
    main()
