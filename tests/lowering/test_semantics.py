"""The corners of eager's behaviour that compilers get wrong."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import tensor as T

from lampwork.lowering import DTYPES
from lampwork.lowering.promotion import common_type
from lampwork.lowering.value import constant
from lowering.routes import assert_lowered, both_routes

NAN, INF = math.nan, math.inf
SPECIAL = T([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 1e30, INF, -INF, NAN])


def test_promotion_follows_eager():
    tensors = [torch.zeros(shape, dtype=dtype) for dtype in DTYPES for shape in [(), (1,)]]
    for x, y in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        ours = [constant(0, DTYPES[v.dtype], tuple(v.shape)) if torch.is_tensor(v) else v for v in (x, y)]
        assert common_type(*ours) is DTYPES[torch.result_type(x, y)], (x, y)


@both_routes
def test_a_shifted_copy_reads_before_it_writes(route):
    def age(ring):
        ring[2:] = ring[:-2].clone()

    assert_lowered(route, age, (torch.arange(18.0).view(6, 3),))


@both_routes
def test_a_snapshot_comes_before_the_update(route):
    def step(previous, current):
        previous[:] = current[:]
        current.mul_(3)

    assert_lowered(route, step, (torch.zeros(2, 3), torch.ones(2, 3)))


@both_routes
def test_neutral_arithmetic_gives_a_new_tensor_and_keeps_nan(route):
    assert_lowered(route, lambda x: (x * 1.0, x * 0 + 1, x + 0, x - x, x * 0), (SPECIAL,), signed_zeros=True)


@both_routes
def test_arg_reductions_find_nan_and_the_first_of_equals(route):
    plain, with_nan = torch.arange(74.0).view(2, 37) % 5, torch.arange(74.0).view(2, 37)
    with_nan[1, 20] = with_nan[1, 30] = NAN
    assert_lowered(route, lambda x: (x.argmax(), x.argmin(1), *x.max(1), *x.cummax(1)), (plain,), (with_nan,))


@both_routes
def test_extremes_of_small_integers(route):
    assert_lowered(route, lambda p: (p.min(), p.argmin(), p.max()), (torch.arange(90, 20, -1, dtype=torch.uint8),))


@both_routes
def test_max_pool_indices_skip_the_padding_and_take_the_last_nan(route):
    images = [torch.zeros(1, 1, 5, 5), torch.full((1, 1, 5, 5), -INF), torch.full((1, 1, 5, 5), NAN)]
    assert_lowered(route, lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), *[(x,) for x in images])


@both_routes
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_narrow_integers_wrap_before_widening(route, dtype):
    top = T([torch.iinfo(dtype).max - 4], dtype=dtype)
    assert_lowered(route, lambda a, b: ((a + b).long(), (a * b).float(), a**3), (top, T([9], dtype=dtype)))


@both_routes
@pytest.mark.parametrize("divide", [operator.mod, operator.floordiv, torch.fmod])
def test_integer_division_rounds_as_eager_and_raises_on_zero(route, divide):
    ids = T([9, -9, 9, -9, 0])
    calls = [(ids, T([2, 2, -2, -2, 5])), (ids, T([2, 0, 5, 1, 1]))]
    assert assert_lowered(route, lambda x, y: divide(x, y), *calls) == [True, False]


@both_routes
def test_float_division_at_special_values(route):
    x, y = (
        side.contiguous() for side in torch.meshgrid(SPECIAL[SPECIAL != 1e30], SPECIAL[SPECIAL != 1e-40], indexing="ij")
    )
    assert_lowered(
        route, lambda x, y: (x // y, x % y, x / y, x.div(y, rounding_mode="trunc")), (x, y), signed_zeros=True
    )


@both_routes
def test_powers_at_special_values(route):
    exponents = [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5]
    assert_lowered(route, lambda x: [x**exponent for exponent in exponents], (SPECIAL,), signed_zeros=True)


@both_routes
def test_a_trip_through_half_rounds(route):
    assert_lowered(route, lambda w: (w - w.half().float(), w - w.bfloat16().float()), (T([2049.0, 4097.0]),))


@both_routes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_after_each_operator(route, dtype):
    x = torch.linspace(-3, 3, 50).to(dtype)
    assert_lowered(route, lambda x: ((x + 2048) - 2048, (x * 1e-8).float(), (x / 1e5).float(), x == 0.1), (x,))


@both_routes
def test_long_sums_keep_their_accuracy(route):
    assert_lowered(route, lambda x: (x.mean(), (x + 1000).var(), x.cumsum(0)[-1:] * 1), (torch.rand(2_000_000),))


@both_routes
def test_a_constant_row_normalises_to_zero(route):
    rows = T([0.1, 1234.1, -7e-5]).unsqueeze(1).repeat(1, 1000)
    assert_lowered(route, lambda x: (F.layer_norm(x, (1000,), eps=1e-12), x.std(1) == 0), (rows,))


@both_routes
def test_a_deviation_fits_where_its_square_does_not(route):
    assert_lowered(route, lambda x: x.std(1).log(), (T([[1e30, -1e30, 0], [1e-30, -1e-30, 0]]),))


@both_routes
def test_output_strides_follow_eager(route):
    assert_lowered(route, lambda m, s: m.copysign(s), (torch.ones(7, 3).t(), -torch.ones(3, 7)))


@both_routes
def test_empty_tensors(route):
    def function(past, new, nothing):
        joined = torch.cat((past, new), -2)
        return (
            joined,
            nothing.sum(0),
            nothing.t() @ nothing,
            nothing.prod(),
            nothing.mean(),
            F.pad(nothing, (0, 0, 1, 0)),
        )

    assert_lowered(route, function, (torch.empty(0), torch.ones(2, 3, 4), torch.ones(0, 3)))


@both_routes
@pytest.mark.parametrize(
    ("read", "wraps"),
    [
        (lambda table, rows: table.abs()[rows], True),
        (lambda table, rows: table.index_put((rows,), table[:1]), True),
        (lambda table, rows: F.embedding(rows, table), False),
        (lambda table, rows: table.gather(0, rows[:, None]), False),
        (lambda table, rows: table.index_copy(0, rows, table[:2]), False),
        (lambda table, rows: F.nll_loss(table.t()[:2], rows), False),
    ],
)
def test_bad_indices_raise_as_in_eager(route, read, wraps):
    calls = [(torch.rand(3, 40), T(rows)) for rows in ([0, 2], [0, 3], [1, -1], [1, -4])]
    assert assert_lowered(route, read, *calls) == [True, False, wraps, False]


@both_routes
def test_a_seed_gives_the_same_random_numbers(route):
    assert_lowered(
        route, lambda x: x.bernoulli() * 3 + torch.rand_like(x), (torch.rand(200),), left=["bernoulli", "rand_like"]
    )


@both_routes
def test_attention_with_groups_and_a_row_that_is_all_masked(route):
    mask = torch.rand(5, 6) < 0.6
    mask[2] = False
    tensors = (torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8), mask)
    assert_lowered(route, lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True), tensors)


@both_routes
def test_sorting_is_stable_with_nan_last(route):
    x = torch.cat([SPECIAL, SPECIAL])
    assert_lowered(
        route, lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)), (x,), signed_zeros=True
    )


@both_routes
def test_an_optimiser_step_on_lists(route):
    def step(a, b, c, d):
        moments = torch._foreach_lerp([a, b], [c, d], 0.1)
        scales = torch._foreach_add(torch._foreach_sqrt(torch._foreach_mul([c, d], [c, d])), 1e-3)
        moved = torch._foreach_addcdiv([a, b], moments, scales, [-0.1, -0.2])
        return *torch._foreach_add(moved, [a, b], alpha=2), *torch._foreach_norm([c, d])

    assert_lowered(route, step, (torch.randn(3), torch.randn(2, 2), torch.randn(3), torch.randn(2, 2)))


@both_routes
@pytest.mark.parametrize(("pool", "space"), [(F.fractional_max_pool2d, (13, 9)), (F.fractional_max_pool3d, (7, 13, 9))])
def test_fractional_pooling_places_its_windows_as_eager(route, pool, space):
    def function(x, shifts):
        return pool(x, 2, output_size=[size // 2 for size in space], return_indices=True, _random_samples=shifts)

    calls = [(torch.randn(2, 3, *space).round(), torch.rand(2, 3, len(space))) for _ in range(4)]
    assert_lowered(route, function, *calls)


@both_routes
def test_a_row_of_labels_ends_at_its_first_minus_one(route):
    labels = [T([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 2, 0]]), T([[0, 4, -1, 0]] * 3), T([[0, -1, -2, 0]] * 3)]
    calls = [(torch.randn(3, 4), rows) for rows in labels]
    assert assert_lowered(route, lambda x, y: F.multilabel_margin_loss(x, y), *calls) == [True, False, False]


@both_routes
@pytest.mark.parametrize("order", [0, 1, INF])
def test_distances_keep_or_drop_nan_as_eager(route, order):
    assert_lowered(route, lambda x: torch.cdist(x, x, order), (SPECIAL.view(4, 3),))


def test_a_quantile_out_of_range_raises():
    calls = [(torch.randn(9), T(shares)) for shares in ([0.2, 1.0], [0.2, 1.1], [-0.1, 0.5])]
    assert assert_lowered("compiled", lambda x, q: x.nanquantile(q), *calls) == [True, False, False]


def test_a_batch_norm_operator_called_directly():
    def function(x, mean, variance):
        return torch._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)

    assert_lowered("compiled", function, (torch.randn(5, 3, 4).permute(2, 1, 0), torch.zeros(3), torch.ones(3)))
