"""These tests run on the GPU, or with TRITON_INTERPRET=1 on CPU tensors. Otherwise they are skipped."""

import pytest
import torch

from lampwork.gpu.installed import interprets


@pytest.fixture(autouse=True)
def device():
    if not (interprets() or torch.cuda.is_available()):
        pytest.skip("needs a GPU; test_interpreted.py runs it without one")
    torch.manual_seed(0)
    # TF32 would make eager's own convolutions differ from call to call of a test.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if interprets() else "cuda"


@pytest.fixture
def on_cuda(device):
    if device != "cuda":
        pytest.skip("needs hardware, real or simulated")


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.float32: torch.randn(shape, device=device).to(dtype)
