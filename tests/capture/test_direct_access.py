"""What PyTorch reads or writes without an operator: the graph follows it, a check pins it, or nothing is proved."""

from collections import deque

import pytest
import torch

import lampwork
from agreeing import agrees, assert_same

aten = torch.ops.aten


def examples():
    return [(torch.randn(5, 4), torch.tensor(places)) for places in ([1, 3], [2, 0], [3, 2], [1, 1])]


def assign_where_listed(x, n):
    row, column = n
    counts = torch.zeros(5, 4, dtype=torch.int64)
    counts[[row, 4], [column, row]] = row
    return counts + x


def overwrite_the_places(x, n):
    grid = torch.arange(16).view(4, 4) % 3
    grid[0, :2] = n
    grid[[grid[0, 0], 0], [grid[0, 1], 0]] = 2
    return grid * x[0]


STACKED = {
    "new_tensor": lambda x, n: x.new_tensor([[x[0, 0], 1], [-0.5, n[0]]]) @ x[:2],
    "new": lambda x, n: x.new([x[1, 1], x.max()]) * 2,
    "itself": lambda x, n: (total := x.sum()).new_tensor([total, total]) + 1,
    "tensor": lambda x, n: torch.tensor((n[0], 7, n[1:])) * 3,
    "keywords": lambda x, n: torch.tensor(data=[x[0, 0], n[0]], dtype=torch.bfloat16).float() * 2,
    "promoted": lambda x, n: torch.as_tensor([x.double().sum(), n[0] > 1, n[1].int()]) - 1,
    "rounded twice": lambda x, n: torch.asarray([n[0] * 2**56 + 2**32 + 1], dtype=torch.float32) % 2**56,
    "legacy": lambda x, n: torch.FloatTensor([x[0, 1], 2]) + torch.LongTensor([n[1], n[0]]),
    "deque": lambda x, n: torch.tensor(deque([x[0, 0], x[1, 1]], 2)) * x[:, deque(n)],
    "returned": lambda x, n: torch.tensor([[x.min()], [x.mean()]]),
    "written": lambda x, n: torch.tensor([x[0, 0], 0.0]).add_(n),
    "index": lambda x, n: x[:, [n[0], -1, n[1]]] * 2,
    "nested index": lambda x, n: x[[[n[0]], [n[1]]], (0, n[0])] + 1,
    "assigned": assign_where_listed,
    "overwritten": overwrite_the_places,
}


@pytest.mark.parametrize("function", STACKED.values(), ids=STACKED)
def test_one_version_follows_the_tensors_in_a_list(agrees, function):
    [version] = lampwork.versions(agrees(function, *examples()))
    assert version.kernels


def test_a_listed_tensor_passes_no_gradient(assert_same):
    weight = torch.randn(2, requires_grad=True)

    def loss(x):
        return (x.new_tensor([(weight * x).sum(), 1.0]) * weight).sum()

    fast = lampwork.compile(loss)
    for x in torch.randn(3, 2):
        assert_same(torch.autograd.grad(fast(x), weight), torch.autograd.grad(loss(x), weight))
    assert lampwork.versions(fast)[0].calls == 2


def test_a_list_leaves_sizes_symbolic(agrees):
    fast = agrees(lambda x: x / x.new_tensor([x.max(), 2]), *[(torch.rand(rows, 2),) for rows in range(2, 8)])
    assert [version.dynamic for version in lampwork.versions(fast)] == [False, False, True]


def test_a_changing_number_in_a_deque_is_not_left_behind(agrees):
    agrees(lambda x, step: x * torch.tensor(deque([step, 1.0])), *[(torch.rand(2), step) for step in range(4)])


PINNED = {
    "narrowed": lambda x, n: x.new_tensor([n[0], n[1]], dtype=torch.int8) * x[0, 0],
    "mask": lambda x, n: x[:2, [n[0] > 1, True, False, n[1] > 1]] * 2,
    "long index": lambda x, n: x[[n[0], n[1]] * 16] * 2,
    "split by itself": lambda x, n: [part * 2 for part in aten.tensor_split(n, n)],
    "dimension": lambda x, n: x.sum(n[0] % 2) * x.size(n[1] % 2),
    "scalar": lambda x, n: torch.full((2,), n[0]) + torch.add(x, x, alpha=n[1])[0, :2],
    "sizes": lambda x, n: x.repeat(n[0], 1).roll([n[1]], [0]) + 1,
    "format": lambda x, n: x * len(f"{n[0] ** 3:d}"),
}


@pytest.mark.parametrize("function", PINNED.values(), ids=PINNED)
def test_other_values_that_are_read_never_go_stale(agrees, function):
    agrees(function, *examples()[:3])


def replace_data(x):
    x.data = x * 2
    return x + 1


UNSEEN = {
    "apply": lambda x: x.apply_(int) + 1,
    "saturate": lambda x: torch._saturate_weight_to_fp16(x * 1e6) + 1,
    "statistics": lambda x: torch.batch_norm_update_stats(x * 2, x[0], x[1], 0.5)[0] + x,
    "flag": lambda x: torch.asarray(x, requires_grad=True).detach() + 1,
    "data": replace_data,
    "address": lambda x: x + x.data_ptr() % 4,
    "storage": lambda x: x + x.untyped_storage()[0],
    "dlpack": lambda x: torch.from_dlpack(x) + 1,
    "version": lambda x: x + x._version,
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False) + 1,
}


@pytest.mark.parametrize("function", UNSEEN.values(), ids=UNSEEN)
def test_what_no_operator_shows_is_never_proved(function):
    fast = lampwork.compile(function)
    for _ in range(4):
        twin = (x := torch.randn(3, 2)).clone()
        assert torch.equal(fast(x), function(twin)) and torch.equal(x, twin)
    assert all(version.cut or version.resumes_at for version in lampwork.versions(fast))


def test_a_custom_composite_is_not_taken_for_the_operators_that_it_ran():
    library, settings = torch.library.Library("lampwork_test_composite", "DEF"), {"gain": 2}
    library.define("amplify(Tensor x) -> Tensor")
    library.impl("amplify", lambda x: x * settings["gain"], "CompositeImplicitAutograd")
    fast = lampwork.compile(lambda x: torch.ops.lampwork_test_composite.amplify(x) + 1)
    for settings["gain"] in (2, 2, 2, 5):
        assert fast(torch.ones(2)).tolist() == [settings["gain"] + 1] * 2
    assert lampwork.versions(fast)[-1].calls >= 2


@pytest.mark.parametrize("part", ["audit.Audit.close", "literals.record", "value_checks.pin"])
def test_a_fault_in_following_a_call_never_reaches_its_handler(monkeypatch, part):
    handled = []

    def function(x):
        try:
            return x.new_tensor([x[0], *x.tolist()]) * 2
        except ZeroDivisionError:
            handled.append(x)

    monkeypatch.setattr(f"lampwork.capture.{part}", lambda *args: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):  # the tests make our faults fatal
        lampwork.compile(function)(torch.ones(2))
    assert not handled


def test_positions_that_are_computed_and_dropped_are_not_pinned():
    pool = torch.nn.MaxPool1d(3)
    fast = lampwork.compile(pool)
    for x in torch.randn(3, 2, 4, 12):
        assert torch.equal(fast(x), pool(x))
    assert [version.calls for version in lampwork.versions(fast)] == [2]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(0.1, torch.bfloat16), (-0.0, None), (torch.nan, torch.float16), (1e39, None), (2**62 + 1, None), (True, None)],
)
def test_a_tensor_of_one_number_is_new_in_each_call(number, dtype):
    def function(x):
        made, written = torch.tensor(number, dtype=dtype), torch.tensor(1.5)
        written += x.sum()
        return made, 1 / made, x * made, written

    agrees(function, *[lambda: (torch.randn(5),)] * 2, compare=assert_same)
