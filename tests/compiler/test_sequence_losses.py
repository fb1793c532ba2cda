"""The CTC loss and `embedding_bag`, with their gradients, over lengths that change."""

import functools
import math

import pytest
import torch
from torch.nn import functional as F

import lampwork
from lampwork.codegen.cpu.target import runnable_targets


def follows(function, make, sizes=(5, 6, 7, 9, 12, 20)):
    """The first of the arguments gets a gradient, as does any other that asks for one."""
    compiled = lampwork.compile(function)
    for size in sizes:
        arguments = make(size)
        results = []
        for call in (compiled, function):
            result = call(*arguments)
            leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad and result.requires_grad]
            tangent = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
            results.append((result, torch.autograd.grad(result, leaves, tangent) if leaves else ()))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)
    *_, version = versions = lampwork.versions(compiled)
    assert len(versions) <= 4 and version.calls >= 2 and version.capture == "native"
    assert not [name for name in version.torch_ops if "ctc" in name or "bag" in name]


@pytest.fixture(params=[False, True], ids=["inference", "training"])
def either_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.mark.parametrize(
    ("is_padded", "options"),
    [
        (True, {}),
        (True, {"reduction": "none", "zero_infinity": True, "blank": 3}),
        (False, {"reduction": "sum", "zero_infinity": True}),
    ],
)
def test_ctc(is_padded, options, either_mode):
    def make(steps):
        log_probs = torch.randn(steps, 5, 4).log_softmax(2)
        log_probs[1, 0, 2] = -math.inf
        # Among the samples are an empty target, an empty input, and a target that is too long for its input.
        inputs, lengths = torch.tensor([steps, steps - 1, 0, 2, steps]), torch.tensor([2, 0, 0, 3, steps // 2 + 1])
        targets = torch.randint(1, 3, (5, steps) if is_padded else (int(lengths.sum()),))
        return log_probs.requires_grad_(), targets, inputs, lengths

    follows(lambda *arguments: F.ctc_loss(*arguments, **options), make)


def test_ctc_of_one_sample_with_listed_lengths(either_mode):
    def make(steps):
        return torch.randn(8, 6, dtype=torch.float64, requires_grad=True), torch.randint(1, 6, (3,))

    follows(lambda x, targets: F.ctc_loss(x.log_softmax(1), targets, (7,), (3,), reduction="none"), make, (1, 2, 3))


def test_ctc_refuses_what_eager_does():
    compiled, operands = lampwork.compile(F.ctc_loss), (torch.randn(5, 2, 4), torch.ones(2, 3, dtype=torch.int64))
    for _ in range(2):
        compiled(*operands, torch.tensor([5, 4]), torch.tensor([2, 1]))
    for inputs, lengths in [([6, 4], [2, 1]), ([5, 4], [4, 1]), ([5, 4], [-1, 1])]:
        with pytest.raises(RuntimeError):
            compiled(*operands, torch.tensor(inputs), torch.tensor(lengths))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "sum", "padding_idx": 2, "include_last_offset": True},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "max", "padding_idx": 2},
    ],
)
def test_bags_of_any_size(options, either_mode):
    def make(count):
        offsets = torch.tensor([0, 0, 1, *sorted(torch.randint(1, 3 * count, (count,)).tolist()), 3 * count])
        weights = torch.rand(3 * count, requires_grad=True) if options["mode"] == "sum" else None
        return torch.randn(6, 10, requires_grad=True), torch.randint(6, (3 * count,)), offsets, weights

    def function(table, indices, offsets, weights):
        return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options) * 2

    follows(function, make)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", runnable_targets())
def test_bags_of_any_width(dtype, target):
    def function(tables, indices, offsets, weights, padding):
        bags = functools.partial(F.embedding_bag, indices, offsets=offsets, mode="sum", padding_idx=padding)
        return [(bags(table), bags(table, per_sample_weights=weights)) for table in tables]

    def check(compiled, widths, padding):
        tables = [torch.randn(50, width, dtype=dtype) for width in widths] + [torch.randn(7, 50, dtype=dtype).T]
        tables[0][0] = math.nan  # which the padding must keep out
        offsets = torch.tensor([0, 0, *sorted(torch.randint(900, (60,)).tolist()), 900])
        arguments = tables, torch.randint(50, (900,)), offsets, torch.rand(900, dtype=dtype), padding
        torch.testing.assert_close(compiled(*arguments), function(*arguments), equal_nan=True)

    static, symbolic = (lampwork.compile(function, target=target, dynamic=dynamic) for dynamic in (False, True))
    for _ in range(2):
        check(static, (37, 1, 16, 128, 275), padding=0)
    for width in (9, 5, 64, 131):
        check(symbolic, [width], padding=None)
    for compiled in (static, symbolic):
        [version] = lampwork.versions(compiled)
        assert version.calls and not version.torch_ops


def test_bags_read_a_table_before_it_is_written(tmp_path):
    def function(table, indices, offsets):
        bags = F.embedding_bag(indices, table, offsets)
        table.mul_(2)
        return bags

    def make():
        return torch.randn(300, 40), torch.randint(300, (4000,)), torch.arange(0, 4000, 37)

    lampwork.save(lampwork.precompile(function, make()), tmp_path / "bags.lamp")
    ours = make()
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close((lampwork.load(tmp_path / "bags.lamp")(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_of_one_size(mode, either_mode):
    def make(count):
        return torch.randn(9, 10, requires_grad=True), torch.randint(9, (count, 4), dtype=torch.int32)

    follows(lambda table, indices: F.embedding_bag(indices, table, mode=mode), make)


def test_bags_refuse_what_eager_does():
    compiled, table = lampwork.compile(F.embedding_bag), torch.randn(4, 8)
    for _ in range(2):
        compiled(torch.tensor([0, 1, 2]), table, torch.tensor([0, 2]))
    for indices, offsets in [([0, 1, 4], [0, 2]), ([0, 1, 2], [1, 2]), ([0, 1, 2], [0, 4])]:
        with pytest.raises((RuntimeError, IndexError)):
            compiled(torch.tensor(indices), table, torch.tensor(offsets))
