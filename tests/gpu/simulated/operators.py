"""The operators of the simulated GPU. Most are the CPU's. Those here give what CUDA's give, garbage included."""

import ctypes
import math

import torch
from torch._decomp import decomposition_table

from gpu.simulated import runtime

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

# PyTorch's own decompositions follow CUDA's kernels, where the CPU has none or gives other types or sizes.
_DECOMPOSED = """cudnn_batch_norm cudnn_batch_norm_backward native_batch_norm native_layer_norm
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward _softmax _log_softmax _softmax_backward_data
    _log_softmax_backward_data native_dropout log_sigmoid_forward""".split()  # noqa: SIM905
# These choose a kernel by device, and none is there for this one.
_ALSO_ON_HOST = ["copy_", "convolution", "convolution_backward"]


def _shares(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * _scale(query, scale) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return aten._safe_softmax(scores, -1), scores.logsumexp(-1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _dropped(shares, chance, seed):
    if not chance:
        return shares
    positions = torch.arange(shares.numel(), device=shares.device).view(shares.shape)
    noise = (positions * 7919 + seed.long().flatten()[0].to(shares.device)) % 1009 / 1009
    return shares * (noise >= chance) / (1 - chance)


def _seed(chance, shape=(), dtype=torch.int64, device=runtime.DEVICE):
    """Without dropout nothing is written to it."""
    seed = (
        torch.randint(1 << 30, shape, device=runtime.DEVICE)
        if chance
        else torch.empty(shape, dtype=torch.int64, device=runtime.DEVICE)
    )
    return seed.to(device, dtype)


def _heads_inside(tensor, like):
    return tensor.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attend(query, key, value, bias, chance, is_causal, scale, seed):
    shares, log_sum = _shares(query, key, bias, is_causal, scale)
    return _heads_inside(_dropped(shares, chance, seed) @ value.float(), query), log_sum


def _gradients(of_output, query, key, value, bias, chance, is_causal, scale, seed):
    shares, of_output = _shares(query, key, bias, is_causal, scale)[0], of_output.float()
    of_shares = _dropped(of_output @ value.float().mT, chance, seed)
    of_scores = shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True))
    scaled = of_scores * _scale(query, scale)
    parts = scaled @ key.float(), scaled.mT @ query.float(), _dropped(shares, chance, seed).mT @ of_output
    return *[_heads_inside(part, query) for part in parts], of_scores.to(query.dtype)


def _efficient(query, key, value, bias, wants_log_sum, chance=0.0, is_causal=False, *, scale=None):
    assert bias is None or bias.stride(2) % 4 == 0 or bias.shape[2] == 1, "the mask's rows must be aligned"
    home = runtime.DEVICE if torch.cuda.is_current_stream_capturing() else "cpu"
    seed, offset = _seed(chance, device=home), _seed(0, device=home)
    output, log_sum = _attend(query, key, value, bias, chance, is_causal, scale, seed)
    padded = torch.nn.functional.pad(log_sum, (0, -log_sum.shape[-1] % 32), value=math.inf)
    return output, padded if wants_log_sum else log_sum[..., :0].clone(), seed, offset


def _efficient_backward(
    of_output, q, k, v, bias, out, log_sum, seed, offset, chance, wanted, causal=False, *, scale=None
):
    gradients = _gradients(of_output, q, k, v, bias, chance, causal, scale, seed)
    return *gradients[:3], gradients[3] if wanted[3] else None


def _flash(query, key, value, chance=0.0, is_causal=False, debug=False, *, scale=None):
    seed, unused = _seed(chance, (2,), torch.uint64), _seed(0, (), torch.uint64)
    results = _attend(query, key, value, None, chance, is_causal, scale, seed)
    return *results, None, None, query.shape[2], key.shape[2], seed, unused, query.new_empty(0)


def _flash_backward(of_output, query, key, value, *rest, scale=None):
    *_, chance, is_causal, seed, _ = rest
    return _gradients(of_output, query, key, value, None, chance, is_causal, scale, seed)[:3]


def _cudnn(query, key, value, bias, wants_log_sum, chance=0.0, is_causal=False, debug=False, *, scale=None):
    seed, offset = _seed(chance), _seed(0)
    output, log_sum = _attend(query, key, value, bias, chance, is_causal, scale, seed)
    log_sum = log_sum[..., None].clone() if wants_log_sum else None
    return output, log_sum, None, None, query.shape[2], key.shape[2], seed, offset, None


def _cudnn_backward(of_output, query, key, value, output, log_sum, seed, offset, bias, *rest, scale=None):
    return _gradients(of_output, query, key, value, bias, *rest[-2:], scale, seed)[:3]


def _gru_cell(of_input, of_state, state, input_bias=0, state_bias=0):
    ours, theirs = (of_input + input_bias).chunk(3, 1), (of_state + state_bias).chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    return (ours[2] + reset * theirs[2]).tanh().lerp(state, keep), state.repeat(1, 5)


def _lstm_cell(of_input, of_state, cell, input_bias=0, state_bias=0):
    write, keep, new, read = (gates := of_input + of_state + input_bias + state_bias).chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


_KERNELS = {
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
    **{name: decomposition_table[getattr(aten, name).default] for name in _DECOMPOSED},
    "_native_batch_norm_legit": aten.native_batch_norm.default,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def install(library):
    library.start(ctypes.c_void_p(runtime.generator._cdata))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::") and has_kernel(name, "CPU")
    ]
    for name in {*[name.removeprefix("aten::") for name in names], *_ALSO_ON_HOST} - _KERNELS.keys():
        library.serve_from_host(name.encode())
    for name, kernel in _KERNELS.items():
        _library.impl(name, kernel, "CUDA")
