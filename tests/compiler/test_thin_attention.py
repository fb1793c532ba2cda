"""Attention for a query or a few, whose vectors run along the rows of the keys and values."""

import pytest
import torch
import torch.nn.functional as F

from agreeing import agrees, normal
from lampwork.codegen.cpu import attention


@pytest.fixture(autouse=True)
def is_thin(monkeypatch, tmp_path):
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))
    emitted, emit = [], attention.emit_thin_attention
    monkeypatch.setattr(attention, "emit_thin_attention", lambda *arguments: emitted.append(emit(*arguments)))
    yield
    assert emitted


@pytest.mark.parametrize(("keys", "depth"), [(3, 16), (37, 40), (600, 64), (50, 144)])
def test_grouped_heads(any_target, keys, depth):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).tanh()

    agrees(attend, normal((2, 4, 1, depth), (2, 2, keys, depth), (2, 2, keys, depth)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_causal_queries(dtype):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    agrees(attend, normal((1, 3, 2, 32), (1, 3, 300, 32), (1, 3, 300, 32), dtype=dtype))


def test_masks_hidden_rows_and_nan():
    def make():
        q, k, v = normal((4, 2, 1, 48), (4, 2, 290, 48), (4, 2, 290, 48))()
        mask = torch.rand(4, 1, 1, 290) < 0.5
        mask[0], mask[1, ..., :270], mask[2, ..., 9] = False, False, True
        k[2, 0, 9, 0] = torch.nan
        return q, k, v, mask

    agrees(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), make)


def test_a_cache_of_any_length():
    def step(q, k, new):
        k = torch.cat([k, new], 2)
        return (q @ k.mT * 0.2).softmax(-1) @ k, k

    makers = [normal((1, 2, 1, 32), (1, 2, length, 32), (1, 2, 1, 32)) for length in (5, 15, 16, 255, 700)]
    agrees(step, *makers, dynamic={"k": {2: (2, 1000)}})
