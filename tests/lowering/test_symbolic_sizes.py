"""One lowering serves every size."""

import pytest
import torch
import torch.nn.functional as F

from lowering.routes import assert_lowered, both_routes

# Each takes an image `[n, 4, h, w]`.
FUNCTIONS = {
    "reshape": lambda x: x.transpose(1, 2).reshape(x.shape[0], -1).exp(),
    "slices": lambda x: x[:, 1:, 1:-1, ::2] + x[-1, :3, 2:, :1],
    "sizes as numbers": lambda x: x * x.shape[2] + torch.arange(x.shape[3]),
    "sizes as floats": lambda x: x / x.shape[3] ** 0.5 + 1 / x.shape[2],
    "statistics": lambda x: (x.mean((2, 3)), x.var(3), x.flatten(1).argmax(1), x.softmax(2), x.cumsum(3)),
    "join and pad": lambda x: F.pad(torch.cat([x, x.flip(2)], 2), (1, 2, 0, 1), value=3.0).tril(),
    "edge padding": lambda x: F.pad(x, (2, 1, 1, 2), "reflect") + F.pad(x, (2, 1, 1, 2), "replicate"),
    "roll and repeat": lambda x: x.roll(-3, 3).repeat(1, 1, 2, 1),
    "matmul": lambda x: x @ x.transpose(2, 3),
    "convolution": lambda x: F.conv2d(x, x[:2, :, :3, 2:], stride=2, padding=1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "upsampling": lambda x: F.interpolate(x, (x.shape[2] * 2, 9), mode="bilinear"),
    "scatter": lambda x: x.scatter_add(1, (x[:, :2, :, :5] > 0).long()[:, :, : x.shape[0]], x).gather(
        1, (x > 0).long()
    ),
    "indexing": lambda x: x[:, :, torch.arange(x.shape[2]) // 2],
}


@both_routes
@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_can_change(route, name):
    calls = [(torch.randn(n, 4, h, w),) for n, h, w in [(2, 7, 10), (3, 12, 6), (5, 9, 17)]]
    assert_lowered(route, FUNCTIONS[name], *calls, symbolic=True)
