import pytest
import torch
import torch.nn.functional as F

from compiler.agreeing import agrees, normal

attend = F.scaled_dot_product_attention


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (37, 37), (20, 601), (300, 300), (40, 7)])
def test_attention_is_one_kernel(queries, keys, causal):
    make = normal((2, 3, queries, 20), (2, 3, keys, 20), (2, 3, keys, 20))
    assert agrees(lambda q, k, v: attend(q, k, v, is_causal=causal), make).kernels == 1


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
    assert agrees(attend, *makers, dynamic=True).dynamic
