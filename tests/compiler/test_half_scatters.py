"""Eager rounds after every update in some of these, and once in others. The totals here tell the two apart."""

import pytest
import torch
import torch.nn.functional as F

import lampwork
from agreeing import agrees

aten = torch.ops.aten
COUNT = 1200


def spread(rows, source):
    return rows[:, None].expand_as(source)


def pooled(x, rows, source):
    places = spread(rows, source).t().contiguous()[None, :, None]
    image, slope = source.t().contiguous()[None, :, None], source.t().contiguous()[None, :, None]
    return aten.max_pool2d_with_indices_backward(slope, image, [1, 1], [1, 1], [0, 0], [1, 1], False, places)


# Each takes a table, a row of it for each row of the source, and the source.
FUNCTIONS = {
    "index_add": lambda x, rows, source: (
        x.index_add(0, rows, source),
        x.t().index_add(-1, rows, source.t()),
        x[:, 0].index_add(0, rows, source[:, 0]),
        x[None].index_add(1, rows, source[None]),
        x.index_add(0, rows.int(), source),
        x.index_add(0, rows, source, alpha=2),
    ),
    "in_place": lambda x, rows, source: x[:, 1].index_add_(0, rows, source[:, 0]) * 2,
    "index_reduce": lambda x, rows, source: (
        x.index_reduce(0, rows, source, "mean"),
        x[:, 0].index_reduce(0, rows, source[:, 0], "mean", include_self=False),
        x.index_reduce(0, rows, source / 1024 + 0.995, "prod"),
        x.index_reduce(0, rows, source, "amax", include_self=False),
    ),
    "scatter": lambda x, rows, source: (
        x.scatter_add(0, spread(rows, source), source),
        x.scatter_add(0, spread(rows, source).contiguous(), source),
        x.scatter_reduce(0, spread(rows, source), source, "mean"),
        x.scatter(0, spread(rows, source), 3, reduce="add"),
    ),
    "put": lambda x, rows, source: (x.index_put((rows,), source, True), x.put(rows, source[:, 0], True)),
    "embedding": lambda x, rows, source: aten.embedding_dense_backward(source, rows, 3, 1, False),
    "pooling": pooled,
    "padding": lambda x, rows, source: aten.replication_pad1d_backward(source.t(), x.t(), [COUNT - 3, 0]),
}


def operands(dtype):
    """Whole numbers, whose sums in float32 are exact in any order."""
    return lambda: (
        torch.randint(1, 4, (3, 19)).to(dtype),
        torch.randint(2, (COUNT,)),
        torch.randint(1, 12, (COUNT, 19)).to(dtype),
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_updates_are_rounded_as_in_eager(name, dtype):
    agrees(FUNCTIONS[name], operands(dtype))


@torch.enable_grad()
@pytest.mark.parametrize("look_up", [lambda x, rows: F.embedding(rows, x), lambda x, rows: x[rows]])
def test_the_gradient_of_a_table(look_up):
    compiled = lampwork.compile(look_up)
    for _ in range(3):
        x, rows, slope = operands(torch.bfloat16)()
        ours, eagers = (torch.autograd.grad(f(x.requires_grad_(), rows), x, slope)[0] for f in (compiled, look_up))
    [version] = lampwork.versions(compiled)
    assert torch.equal(ours, eagers) and version.calls >= 2 and not version.torch_ops
