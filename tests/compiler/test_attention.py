import pytest
import torch
import torch.nn.functional as F

from agreeing import agrees, normal, only_version

attend = F.scaled_dot_product_attention


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (37, 37), (20, 601), (300, 300), (40, 7)])
def test_attention_is_one_kernel(queries, keys, causal):
    make = normal((2, 3, queries, 20), (2, 3, keys, 20), (2, 3, keys, 20))
    assert only_version(agrees(lambda q, k, v: attend(q, k, v, is_causal=causal), make)).kernels == 1


def test_attention_on_each_target(any_target):
    agrees(lambda q, k, v: attend(q, k, v, is_causal=True), normal(*[(1, 2, 290, 24)] * 3))


def test_grouped_queries():
    agrees(lambda q, k, v: attend(q, k, v, enable_gqa=True), normal((2, 6, 19, 16), *[(2, 2, 23, 16)] * 2))


@pytest.mark.parametrize("shape", [(19, 300), (2, 1, 1, 300), (2, 3, 19, 300)])
def test_masks(shape):
    make = normal((2, 3, 19, 8), (2, 3, 300, 8), (2, 3, 300, 8), shape)
    agrees(attend, make)
    agrees(lambda q, k, v, mask: attend(q, k, v, mask > 0), make)


def test_a_query_that_sees_no_key_gives_zeros_and_one_that_sees_late_keys_does_not():
    mask = torch.ones(5, 400, dtype=torch.bool)
    mask[1] = False
    mask[2, :390] = False
    agrees(attend, lambda: (*normal((1, 1, 5, 8), (1, 1, 400, 8), (1, 1, 400, 8))(), mask))


def test_nan_reaches_only_its_query():
    def make():
        q, k, v = normal(*[(1, 1, 20, 8)] * 3)()
        q[0, 0, 3, 2] = torch.nan
        return q, k, v

    agrees(attend, make)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_attention_in_other_types(dtype):
    agrees(attend, normal(*[(1, 2, 21, 12)] * 3, dtype=dtype))


def test_one_version_serves_every_length():
    makers = [normal((2, 3, queries, 8), *[(2, 3, keys, 8)] * 2) for queries, keys in [(20, 30), (5, 700), (33, 2)]]
    assert only_version(agrees(attend, *makers, dynamic=True)).dynamic


def hiding_late_keys(hidden, spoil=lambda q, k, v: None):
    def make():
        q, k, v = normal((2, 2, 40, 8), *[(2, 2, 300, 8)] * 2)()
        mask = torch.full((2, 1, 40, 300), hidden).triu(3)
        mask[1, 0, 20] = hidden  # this query must look at every key, if the mask is finite
        spoil(q, k, v)
        return q, k, v, mask

    return make


def written_out(q, k, v, mask):
    return (q @ k.mT * 0.3 + mask).softmax(-1) @ v


def test_keys_that_a_mask_hides(any_target):
    agrees(written_out, hiding_late_keys(torch.finfo(torch.float32).min), hiding_late_keys(-torch.inf))


def test_hidden_keys_and_values_still_count_if_they_are_not_finite():
    def spoil(q, k, v):
        k[0, 1, 290, 3], v[1, 0, 299, 7] = torch.nan, torch.inf

    def huge(q, k, v):
        q[0, 0, 5], k[0, 0, 250] = 1e16, 1e16

    agrees(written_out, hiding_late_keys(-torch.inf, spoil), hiding_late_keys(-2e30, huge))


WRITTEN_OUT = {
    "plain": lambda q, k, v, mask: (q @ k.mT).softmax(-1) @ v,
    "added": lambda q, k, v, mask: (mask + q @ k.mT / 3).softmax(-1) @ v,
    "filled": lambda q, k, v, mask: (0.5 * (q @ k.mT)).masked_fill(mask > 1, -torch.inf).softmax(-1) @ v,
    "kept": lambda q, k, v, mask: torch.where(mask > 0, q @ k.mT, -2.0).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_attention_that_is_written_out_is_fused(name):
    def make():
        q, k, v, mask = normal((2, 3, 19, 8), (2, 3, 33, 8), (2, 3, 33, 5), (19, 33))()
        mask[4], k[0, 0, 7, 1] = 5, torch.nan
        return q, k, v, mask

    assert only_version(agrees(WRITTEN_OUT[name], make)).kernels == 1 + (name != "plain")  # the mask comes first


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).flip(0).softmax(-1) @ v,
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: (2 / (q @ k.mT).clamp(min=1)).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(v.sum(-1, True) > 0, 0.0).softmax(-1) @ v,
    ],
)
def test_what_only_looks_like_attention(function):
    agrees(function, normal(*[(2, 12, 12)] * 3))


def spoiled(make, place, values):
    """A maker for each of these values in the keys, and then in the values."""

    def maker(operand, value):
        def made():
            operands = make()
            operands[operand][place] = value
            return operands

        return made

    return [maker(operand, value) for operand in (1, 2) for value in values]


@pytest.mark.parametrize("key", [37, 550])
def test_later_keys_never_count_and_later_values_spread_nan_as_far_as_in_eager(key):
    makers = spoiled(normal(*[(1, 2, 560, 8)] * 3), (0, 1, key, 3), [torch.nan, -torch.inf])
    agrees(lambda q, k, v: attend(q, k, v, is_causal=True)[:, :, :key], *makers)


@pytest.mark.parametrize("keys", [24, 300])
def test_a_boolean_mask_over_keys_and_values_that_are_not_finite(keys):
    mask = (torch.arange(keys) < 9) & (torch.arange(5) != 2)[:, None]
    makers = spoiled(normal((1, 2, 5, 8), *[(1, 2, keys, 8)] * 2), (0, 1, -1, 3), [1e30, torch.nan, torch.inf])
    agrees(lambda q, k, v: attend(q, k, v, mask), *makers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", ["key_padding_mask", "attn_mask"])
def test_the_mask_of_a_multihead_layer_replaces_scores_that_overflow(mask, dtype):
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True, dtype=dtype).eval()
    layer.in_proj_weight.data[:32].abs_().mul_(8)
    layer.in_proj_weight.data[32:].mul_(1e-2)
    lengths = [5, 0, 7] if mask == "key_padding_mask" else [5, 0, 5, 1, 2, 7, 7]
    hidden = torch.arange(7) >= torch.tensor(lengths)[:, None]

    def make():
        x = torch.rand(3, 7, 16, dtype=dtype) / 8
        x[0, 6] = 2e37
        return (x,)

    agrees(lambda x: layer(x, x, x, need_weights=False, **{mask: hidden})[0][:, :5], make)


def shifted_windows(q, k, v, table, positions, mask):
    """As Swin writes it."""
    bias = table[positions.view(-1)].view(*positions.shape, -1).permute(2, 0, 1)
    scores = q @ k.transpose(-2, -1) + bias
    scores = scores.view(-1, len(mask), *scores.shape[1:]) + mask[None, :, None]
    return scores.flatten(0, 1).softmax(-1) @ v


@pytest.mark.parametrize("hidden", [-100.0, -torch.inf])
def test_a_position_bias_and_a_window_mask_fuse(any_target, hidden, monkeypatch):
    def make():
        mask = torch.where((torch.rand(4, 49, 49) < 0.3) & ~torch.eye(49, dtype=torch.bool), hidden, 0.0)
        return *normal(*[(8, 3, 49, 16)] * 3, (169, 3))(), torch.randint(169, (49, 49)), mask

    # A check of the positions, a turned copy of each bias, and the attention.
    assert only_version(agrees(shifted_windows, make)).kernels == 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_corner_of_a_mask_that_heads_share(dynamic):
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask[:, None, : q.shape[2], 1 : q.shape[2] + 1])

    agrees(attend, *[normal((2, 3, length, 8), (2, 90, 90)) for length in (70, 21)[: 1 + dynamic]], dynamic=dynamic)


@pytest.mark.parametrize("causal", [False, True])
def test_a_last_query_or_two_over_several_blocks_of_keys(any_target, causal):
    queries = 1026 if causal else 66
    shapes = (1, 1, queries, 64), (1, 1, 1026, 64), (1, 1, 1026, 64)
    agrees(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal), normal(*shapes))
