"""Sizes that change, that depend on data or that bound a loop, and calls that are cut."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork
from agreeing import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::lampwork.LampworkWarning")


def routed(x):
    weights, chosen = x.softmax(-1).max(-1)
    out = torch.zeros_like(x)
    for number in range(2):
        [rows] = torch.where(chosen % 2 == number)
        out.index_add_(0, rows, (x[rows] * (number + 2)).tanh() * weights[rows, None])
    return out


def scanned(x):
    out, state = torch.zeros_like(x), x[0]
    for step in range(len(x)):
        out[step] = state = (state + x[step]).tanh()
    return out


def with_a_cut(x):
    y = x.sin()
    os.getpid()
    return y * x


def sampled(x):
    image = F.pixel_shuffle(F.pad(x.T[None, :, :, None].expand(1, 4, -1, 2), (1, 1, 1, 1), mode="reflect"), 2)
    return F.grid_sample(image, x.view(1, -1, 2, 2).tanh(), align_corners=False)


def spectrum(x):
    return torch.stft(x.flatten(), 4, window=torch.ones(4, device=x.device), return_complex=True).abs().exp()


FUNCTIONS = [lambda x: x[x[:, 0] > 0].tanh(), routed, scanned, with_a_cut, sampled, spectrum]


def settles(function, randn):
    fast = lampwork.compile(function)
    for rows in range(2, 15):
        x, versions, calls = randn(rows, 4), len(lampwork.versions(fast)), kernel_calls(fast)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-5)
    assert len(lampwork.versions(fast)) == versions and kernel_calls(fast) > calls, lampwork.versions(fast)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_it_settles(on_cuda, randn, function):
    settles(function, randn)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_fixes_no_size_around_it(on_cuda, device, randn, kind):
    with torch.backends.cudnn.flags(enabled=bool(torch.version.cuda), allow_tf32=False):  # which isn't simulated
        layer = kind(4, 2).to(device)
        settles(lambda x: layer(x.sin()[:, None])[0].exp(), randn)
