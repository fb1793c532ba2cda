import pytest
import torch

import lampwork
from agreeing import agrees, normal, only_version


def test_an_update_is_one_pass_and_happens_once_to_each_element():
    def step(weight, gradient, momentum):
        momentum.mul_(0.9).add_(gradient)
        weight.sub_(momentum, alpha=0.1)

    assert only_version(agrees(step, normal(*[(100_003,)] * 3))).kernels == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (old := a.clone(), a.copy_(b), b.copy_(old)),
        lambda a, b: a.copy_(a.t() + b),
        lambda a, b: a.copy_(a @ b),
        lambda a, b: a.add_(b @ b),
        lambda a, b: (a @ b, a.mul_(2), a @ b),
        lambda a, b: a.sub_(a.mean(1, keepdim=True)),
    ],
    ids=["swap", "transposed", "operand", "accumulated", "read before and after", "centred"],
)
def test_readers_of_the_old_values_still_get_them(function):
    agrees(function, normal((150, 150), (150, 150)))


def append(cache, position, token):
    before = cache.sum()
    cache.index_copy_(1, position, token)
    return before, cache.sum(1)


def test_a_cache_is_updated_without_being_copied(caplog):
    with caplog.at_level("INFO", "lampwork.kernels"):
        agrees(append, lambda: (torch.rand(4, 50, 16), torch.tensor([7, 2]), torch.rand(4, 2, 16)))
    assert "scatter(" in caplog.text
    assert not [line for line in caplog.text.splitlines() if line.strip().startswith("b") and "] = b" in line]


def test_a_bad_index_raises_before_anything_is_written():
    compiled, cache, token = lampwork.compile(append), torch.zeros(4, 50, 16), torch.ones(4, 1, 16)
    for _ in range(2):
        compiled(cache, torch.tensor([0]), token)
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([50]), token)
    assert lampwork.versions(compiled)[0].calls and not cache[:, 1:].any()


def test_autograd_notices_a_write():
    double, x = lampwork.compile(lambda x: x.mul_(2)), torch.ones(3)
    double(x)
    with torch.enable_grad():
        product = torch.ones(3, requires_grad=True) * x
    double(x)
    assert lampwork.versions(double)[0].calls
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int32, torch.bool])
@pytest.mark.parametrize("length", [3, 9, 17, 49, 257])
def test_a_last_vector_of_one_lane_leaves_its_neighbours_alone(dtype, length):
    def update(x, y):
        x.copy_(x * 3 + y)

    compiled, wide = lampwork.compile(update), torch.float32 if dtype.is_floating_point else torch.int64
    for _ in range(2):
        ours = torch.randint(1, 20, (5, length + 3)).to(dtype)
        eagers, y = ours.clone(), torch.randint(1, 20, (5, length)).to(wide)
        compiled(ours[:, :length], y)
        update(eagers[:, :length], y)
    [version] = lampwork.versions(compiled)
    assert torch.equal(ours, eagers) and version.calls == 1 and version.kernels and not version.torch_ops
