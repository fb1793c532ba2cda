"""Random loop bodies, some of whose laps are alike and some of which only seem so. `python FILE N` tries N of them."""

import random
import sys

import torch

import lampwork

_TENSORS = ["h", "g", "x[t]", "x[t - 1]", "x[n - 1 - t]", "out[t - 1]", "total", "held['k']", "pair[0]", "box[1]", "h0"]
_TENSORS += ["turned[:, t]", "first", "state.value"]
_PLACES = ["h", "g", "held['k']", "box[1]", "state.value", "out[t]", "turned[:, t]", "x[t]", "total[:]"]
_ALIKE = [
    "{place} = ({a} + {b}).sin()",
    "{place} = ({a} @ weight).tanh()",
    "{place} = {a} * 0.5 + t / 64",
    "{place} = {a}.clone()",
    "{place} = {a}.softmax(1)",
    "pair = (pair[1], {a}.cos())",
    "h, g = g, h",
    "total += 0.1 * {a}.tanh()",
    "out[t, 1:] += {a}[:-1].sin()",
    "outs.append({a}.cos())",
    "if t == 1: {place} = {a}.cos()",
    "if t == n - 1: {place} = {a}.cos()",
]
_TREACHEROUS = [
    "{place} = {a}",
    "outs.append({a})",
    "h.mul_(0.9)",
    "if t > 4: {place} = {a}.cos()",
    "if t % 3: continue",
    "if t == 6: break",
    "count += 1",
    "h = h + count",
    "box.reverse()",
]
_FUNCTION = """
class State: pass
def function(x, h0, weight):
    n, count, outs, out, total, state = len(x), 0, [h0 * 1], x * 2, h0 * 3, State()
    h, g, turned, first = {h}, {g}, out.transpose(0, 1), out[0]
    held, pair, box, state.value = {{"k": h0 * 4}}, (h0 * 5, h0 * 6), [h0 * 7, h0 * 8], h0 * 9
    for t in {laps}:
        {body}
    return h, g, out, total, held, pair, box, state.value, count, t, torch.stack(outs)
"""


def program(seed):
    choose = random.Random(seed)

    def line():
        text = choose.choice(_TREACHEROUS if choose.random() < 0.15 else _ALIKE)
        return text.format(place=choose.choice(_PLACES), a=choose.choice(_TENSORS), b=choose.choice(_TENSORS))

    return _FUNCTION.format(
        h=choose.choice(["h0", "h0 * 2", "x[0]"]),
        g=choose.choice(["h0", "h0 + 1", "total"]),
        laps=choose.choice(["range(1, n)", "range(1, n)", "reversed(range(1, n))", "range(1, n, 2)"]),
        body="\n        ".join(line() for _ in range(choose.randint(1, 4))),
    )


def has_one_program(seed):
    """Whether one program served another length than it was made for. Each call is compared with eager."""
    exec(text := program(seed), scope := {"torch": torch, "__name__": __name__})
    compiled = lampwork.compile(scope["function"], dynamic=True, fullgraph=True)
    for length in (14, 14, 17):
        ours = [torch.randn(shape, dtype=torch.float64) for shape in ((length, 3, 4), (3, 4), (4, 4))]
        theirs = [tensor.clone() for tensor in ours]
        expected = scope["function"](*theirs), theirs
        torch.testing.assert_close((compiled(*ours), ours), expected, msg=lambda message: f"{text}\n{message}")
    return len(lampwork.versions(compiled)) == 1


def test_random_loops_agree_with_eager():
    assert sum(map(has_one_program, range(8))) >= 2


if __name__ == "__main__":
    import lampwork.building.programs

    lampwork.building.programs.raise_internal_errors = True
    print(sum(map(has_one_program, range(int(sys.argv[1])))), "were served by one program")
