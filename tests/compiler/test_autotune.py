import pytest
import torch.nn.functional as F

from agreeing import agrees, normal
from lampwork.backends.cpu import autotune


def network(x, w, image, filters):
    q = F.linear(x, w / 100).view(1, 1, 300, 64)
    return F.scaled_dot_product_attention(q, q, q), F.conv2d(image, filters)


@pytest.mark.parametrize("pick", [1, -1])
def test_any_candidate_is_right_and_the_winner_is_remembered(monkeypatch, pick):
    contests = []

    def fastest(programs, buffers):
        contests.append(measure(programs, buffers) in programs)
        return list(programs)[pick]

    measure = autotune._fastest
    monkeypatch.setattr(autotune, "_fastest", fastest)
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    make = normal((300, 1700 + pick), (64, 1700 + pick), (1, 104, 22, 22), (16, 104, 3, 3))
    agrees(network, make, mode="max-autotune")
    assert contests and all(contests)
    contests.clear()
    agrees(network, make, mode="max-autotune")
    assert not contests
