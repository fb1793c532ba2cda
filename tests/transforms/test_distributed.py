"""Two gloo ranks on loopback, sharing one empty kernel cache, against eager PyTorch in a single process."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from transforms import ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = {"LAMPWORK_CACHE_DIR": str(folder / "cache"), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    run = subprocess.run(
        [*torchrun, f"--master-port={port}", ranks.__file__, folder],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", ranks.RECIPES)
def test_two_ranks_train_as_one_process_does(outcomes, name):
    expected, _ = ranks.train(name, [])
    for outcome in outcomes:
        weights, records = outcome[name]
        torch.testing.assert_close(weights, expected)
        assert len(records) == (2 if "each block" in name else 1)
        assert all(capture == "native" and calls == ranks.STEPS - 1 and kernels for capture, calls, kernels in records)
