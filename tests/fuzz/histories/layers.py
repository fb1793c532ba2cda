"""What the fuzzer's models are made of. To add a kind of layer, mark its class with `@layer`.

Each maps (batch, length, WIDTH) to the same, and is smooth and well conditioned, so that rounding stays small.
"""

import collections
import contextlib
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS = 8, 11
LAYERS = {}
Given = collections.namedtuple("Given", "tokens gain position")


def layer(cls):
    LAYERS[cls.__name__] = cls
    return cls


class Model(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.first, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(LAYERS[name]() for name in names)
        self.temperature, self.refuses = 1.0, False

    def forward(self, x, tokens, gain, position):
        y = feature = self.first(x).tanh()
        for each in self.layers:
            y = each(y, Given(tokens, gain, position))
        if self.refuses:
            raise LookupError("refused")
        return {"y": y * self.temperature, "feature": feature, "mean": y.square().mean()}


class WithLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)


class WithBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn(WIDTH))


@layer
class Dense(WithLinear):
    def forward(self, x, given):
        return x + F.gelu(self.linear(x))


@layer
class Scaled(WithLinear):
    def forward(self, x, given):
        return torch.add(x, self.linear(x), alpha=given.gain) / (1 + abs(given.gain))


@layer
class Positions(nn.Module):
    def forward(self, x, given):
        places = torch.arange(given.position, given.position + x.shape[1])
        return x + (places[:, None] % 5) * 0.25 if given.position < 6 else x.roll(given.position, 1)


@layer
class Lookup(nn.Embedding):
    def __init__(self):
        super().__init__(WORDS, WIDTH)

    def forward(self, x, given):
        return x + super().forward(given.tokens)


@layer
class LayerNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH, eps=0.1)

    def forward(self, x, given):
        return super().forward(x)


@layer
class BatchNorm(WithLinear):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def forward(self, x, given):
        return self.norm(self.linear(x).flatten(0, 1)).view_as(x)


@layer
class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x, given):
        return x + super().forward(x.mT).mT


@layer
class Attention(WithLinear):
    def forward(self, x, given):
        heads = self.linear(x).tanh().unflatten(2, (2, -1)).transpose(1, 2)
        return x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


@layer
class Dropout(nn.Module):
    def forward(self, x, given):
        return F.dropout(x, 0.25, self.training)


@layer
class Noise(nn.Module):
    def forward(self, x, given):
        return x + torch.rand(x.shape[1], 1)


@layer
class InPlace(WithLinear):
    def forward(self, x, given):
        y = self.linear(x)
        y[:, :1].mul_(0.5)
        return y.add_(x)


@layer
class WritingArgument(nn.Module):
    def forward(self, x, given):
        given.tokens[:, 0].add_(1).remainder_(WORDS)
        return x + given.tokens[..., None] / 16


@layer
class Masked(nn.Module):
    def forward(self, x, given):
        scores = (x @ x.mT / 8).tanh().masked_fill(given.tokens[:, None] < 3, -1e4)
        return x + scores.softmax(-1) @ x if (given.tokens >= 3).any(1).all() else x


@layer
class Routed(WithLinear):
    def forward(self, x, given):
        chosen = given.tokens < 2
        return x.index_put((chosen,), self.linear(x[chosen]).tanh().to(x.dtype), accumulate=True)


@layer
class WithoutShapeRule(nn.Module):
    def forward(self, x, given):
        return x + torch.kron(x[..., :2], x.new_ones(1, 1, WIDTH // 2)).tanh()


@layer
class Spectral(WithLinear):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.linear)

    def forward(self, x, given):
        return x + self.linear(x)


@layer
class Encoder(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 2, 16, activation="gelu", layer_norm_eps=0.1, batch_first=True)

    def forward(self, x, given):
        return super().forward(x)


@layer
class Tied(WithLinear):
    def forward(self, x, given):
        return x + F.linear(self.linear(x).sin(), self.linear.weight.t())


@layer
class StraightThrough(WithLinear):
    def forward(self, x, given):
        y = self.linear(x)
        return y + (y.sin() - y).detach()


@layer
class FullPrecision(WithLinear):
    def forward(self, x, given):
        with torch.autocast("cpu", enabled=False):
            return x + self.linear(x.to(self.linear.weight.dtype))


@layer
class Average(WithBuffer):
    def forward(self, x, given):
        if self.training:
            with torch.no_grad():
                self.state.mul_(0.5).add_(x.mean((0, 1)), alpha=0.5)
        return x - self.state


@layer
class AverageThroughData(WithBuffer):
    def forward(self, x, given):
        self.state.data.mul_(0.5).add_(x.detach().mean((0, 1)).tanh())
        return x - self.state


@layer
class Carried(nn.Module):
    last = None

    def forward(self, x, given):
        y = x if self.last is None else x + self.last
        self.last = y.detach().mean((0, 1)).tanh()
        return y


@layer
class Counting(WithBuffer):
    count = 0

    def forward(self, x, given):
        self.count += 1
        return x + self.state / self.count


@layer
class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = 0
        self.register_buffer("rows", torch.zeros(3, WIDTH))

    def forward(self, x, given):
        self.rows[self.place] = x.detach()[0, 0]
        self.place = (self.place + 1) % 3
        return x + self.rows.mean(0)


@layer
class Stretching(WithBuffer):
    reach = 3

    def forward(self, x, given):
        if x.shape[1] > self.reach:
            self.reach = x.shape[1]
            self.state = torch.linspace(0, 3, WIDTH, dtype=self.state.dtype) / self.reach
        return x + self.state


@layer
class Cached(nn.Module):
    table = None

    def forward(self, x, given):
        if self.table is None or self.table.shape[0] < x.shape[1]:
            self.table = torch.arange(x.shape[1])[:, None] / 16
        return x + self.table[: x.shape[1]]


@layer
class Branching(WithLinear):
    def forward(self, x, given):
        return self.linear(x) if given.tokens[0, 0] % 2 else x.cos()


@layer
class Handling(nn.Module):
    def forward(self, x, given):
        try:
            return x + x[:, given.position, None]
        except IndexError:
            return -x


@layer
class Checkpointed(WithLinear):
    def forward(self, x, given):
        return x + checkpoint(self.linear, x.sin(), use_reentrant=False)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@layer
class Reversing(nn.Module):
    def forward(self, x, given):
        return ReverseGradient.apply(x)


@layer
class Hooked(WithLinear):
    def forward(self, x, given):
        if (y := self.linear(x)).requires_grad:
            y.register_hook(lambda gradient: None if gradient is None else gradient / 2)
        return x + y


@layer
class Slope(WithLinear):
    def forward(self, x, given):
        if not (torch.is_grad_enabled() and x.requires_grad):
            return x
        return x + torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)[0]


@layer
class Mapped(WithLinear):
    def forward(self, x, given):
        return x + torch.func.vmap(lambda rows: self.linear(rows).tanh() - rows.mean(0))(x)


@layer
class Opaque(WithLinear):
    def forward(self, x, given):
        return self.linear(unseen(x))


def unseen(x):
    return torch.compiler.disable(torch.sin)(x)


@layer
class Normalising(WithLinear):
    def forward(self, x, given):
        return self.linear(x) / max(x.abs().max().item(), 1.0)


@layer
class CutInBlocks(WithLinear):
    def forward(self, x, given):
        with torch.no_grad(), contextlib.ExitStack() as stack:
            shift = x.mean()
            stack.callback(os.getpid)
        try:
            os.stat("." if given.position % 2 else "\0")
        except ValueError:
            x = self.linear(x)
        return x - shift


@layer
class CutInAGenerator(WithLinear):
    def forward(self, x, given):
        return sum(self._terms(x)) + [term for _, term in enumerate(self._terms(-x))][1]

    def _terms(self, x):
        for number in range(2):
            x = self.linear(x).tanh()
            yield unseen(x) * (number + 1)


@layer
class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, x, given):
        return x + super().forward(x)[0]


@layer
class Scanning(WithLinear):
    def forward(self, x, given):
        out, h = torch.zeros_like(x), torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            out[:, t] = h = torch.tanh(x[:, t] + 0.5 * self.linear(h))
        return out


@layer
class Bags(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(WORDS, WIDTH, mode="mean")

    def forward(self, x, given):
        return x + super().forward(given.tokens)[:, None]


@torch.library.custom_op("histories::squash", mutates_args=())
def squash(x: torch.Tensor, gain: float) -> torch.Tensor:
    return (x * gain).sin()


def _keep_for_squash(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.gain = inputs[1]


def _squash_backward(ctx, gradient):
    return gradient * (ctx.saved_tensors[0] * ctx.gain).cos() * ctx.gain, None


squash.register_fake(lambda x, gain: torch.empty_like(x))
squash.register_autograd(_squash_backward, setup_context=_keep_for_squash)


@layer
class CustomOperator(WithLinear):
    def forward(self, x, given):
        return x + squash(self.linear(x), float(given.gain))


@layer
class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = torch.Generator().manual_seed(3)

    def forward(self, x, given):
        return x + torch.rand(x.shape[1], 1, generator=self.source)


@layer
class Sorted(nn.Module):
    def forward(self, x, given):
        order = given.tokens.argsort(dim=1, stable=True)
        return x + x.gather(1, order[..., None].expand_as(x)) * given.tokens.topk(1).values[..., None] / 16


@layer
class LastToken(WithLinear):
    def forward(self, x, given):
        return x + self.linear(x + x.cumsum(1) / 8).tanh()[:, -1:]


@layer
class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, given):
        query, key, value = (part(x) for part in self.parts)
        return x + (query @ key.mT / 8).softmax(-1) @ value


@layer
class Picked(nn.Module):
    def forward(self, x, given):
        return x + x[range(len(x)), given.tokens[:, 0] % x.shape[1]][:, None]


@layer
class Rows(WithLinear):
    def forward(self, x, given):
        return torch.stack(
            [self.linear(row[: int(count) + 1]).mean(0) + row for row, count in zip(x, given.tokens[:, 0])]
        )
