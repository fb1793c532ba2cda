"""Backward operators, on the graph of a forward and a backward pass together."""

import pytest
import torch
import torch.nn.functional as F

from lowering.routes import assert_lowered, both_routes

ROWS = torch.tensor([[0, 3, 3], [1, 0, 2]])

CASES = {
    "activations": (lambda x: F.gelu(x).tanh() + F.silu(x).relu().sigmoid() + F.elu(x), [(9,)]),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1), [(3, 5)]),
    "cross entropy": (lambda x: F.cross_entropy(x, ROWS[0], ignore_index=0), [(3, 5)]),
    "embedding": (lambda table: F.embedding(ROWS, table, padding_idx=1, scale_grad_by_freq=True), [(4, 5)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (5,), w, b), [(2, 3, 5), (5,), (5,)]),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), [(3, 4, 5), (3, 1, 1)]),
    "weight norm by the last dimension": (lambda v, g: torch._weight_norm(v, g, 2), [(3, 4, 5), (1, 1, 5)]),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(2, 4, 5), (4,), (4,)]),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(2, 4, 5), (4,), (4,)]),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 1, 1, 2, 2), [(2, 4, 6, 7), (6, 2, 3, 2), (6,)]),
    "depthwise convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 3), [(2, 3, 6, 7), (3, 1, 3, 3)]),
    "strided convolution": (lambda x, w: F.conv2d(x, w, None, (2, 3), 1, (1, 2)), [(2, 3, 8, 9), (4, 3, 3, 3)]),
    "transposed convolution": (lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1, 2), [(2, 4, 5), (4, 3, 3)]),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 2, 7, 6)]),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [(2, 2, 7, 6)]),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 8)), [(2, 2, 7, 6)]),
    "upsampling": (lambda x: F.interpolate(x, (8, 7)) + F.interpolate(x, (8, 7), mode="bicubic"), [(1, 2, 4, 5)]),
    "padding": (lambda x: F.pad(x, (2, 1), "reflect") * F.pad(x, (1, 2), "replicate"), [(2, 2, 5)]),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)],
    ),
}


@both_routes
@pytest.mark.parametrize("name", CASES)
def test_gradients_agree(route, name):
    function, shapes = CASES[name]
    calls = [tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes) for _ in range(2)]
    assert_lowered(route, function, *calls, gradients=True)
