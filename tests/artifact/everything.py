"""The model in `version-1.lamp`. Between them, its graphs have every operation of version 1.

That file stands for those that users have saved. It is never written again, and this model never changes.
"""

import torch
import torch.nn.functional as F

RANGES = {"ids": {1: (2, 16)}}


def wave(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).mul(0.7).sin().view(shape)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(wave(12, 8))
        self.filters = torch.nn.Parameter(wave(8, 8, 3))
        self.register_buffer("counts", torch.zeros(12))
        self.register_buffer("last", torch.zeros(8))

    def forward(self, ids, options, scale=0.5):
        x = F.embedding(ids, self.table) + torch.arange(ids.shape[1])[:, None] * scale + options["bias"]
        x = F.conv1d(x.transpose(1, 2), self.filters, padding=1).transpose(1, 2).tanh().contiguous()
        x = F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]
        y = torch.cat([F.pad(x, (1, 0)).cumsum(-1), x @ self.table.T], -1)
        self.counts.index_add_(0, ids[0], torch.ones_like(ids[0], dtype=torch.float32))
        change, self.last = x.sum((0, 1)) - self.last, x.sum((0, 1))
        return {"y": y, "rest": [y[:, 1:, 2], self.counts + 0, change], "length": ids.shape[1]}


def arguments(length):
    return torch.arange(2 * length).view(2, length) * 5 % 12, {"bias": wave(8)}
