"""Random programs that write through views, with operators and views of PyTorch's between ours.

cd tests && python -m fuzz.writes FIRST_SEED COUNT
"""

import random
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch

import lampwork
from lampwork.building import programs
from lampwork.partition import updates

SIZES = (9, 10, 12, 13, 14, 17, 13, 13)
POSITIONS = ("0", "1", "-1", "i", "j", "i - 1", "j - i", "-i", "len(o) - j", "i + j")
VIEWS = (
    "{v}[{p}]", "{v}[:, {p}]", "{v}[{p} : {p} + 2]", "{v}[:, {p} : {p} + 3]", "{v}[{p} :]", "{v}[: {p}]", "{v}[i:j]",
    "{v}[{p}, 1::2]", "{v}[{p} : {p} + 2, {q} : {q} + 2]", "{v}[..., :2]", "{v}.transpose(0, 1)", "{v}.diagonal()",
    "{v}.view(-1, 4)", "{v}[None]", "{v}.narrow(0, {p}, 2)", "{v}.chunk(2)[1]", "{v}.detach()",
)  # fmt: skip
READS = (
    "{v}.sin()", "{v} * 0.5 + 1", "{v}.flip(0)", "{v}.sum(0, keepdim=True) / 9", "{v}.mean()", "{v}.clone()",
    "torch.fft.fft({v}).real / 4", "{v}.real.logcumsumexp(-1)", "{v}.real.median()", "{v}.unfold(0, 2, 1).sum(-1)",
    "({v}.view(torch.int32) * 0).sum() + {v}.view(torch.int32).view({v}.dtype)", "{v} + torch.rand(())",
)  # fmt: skip
WRITES = (
    "{t}[...] = {x}", "{t}.copy_({x})", "{t}.add_({x})", "{t}.mul_(0.5)", "{t}.zero_()", "{t}[{p}] = {x}",
    "{t}[{p}] += {x}", "{t}[{p} : {p} + 2] = {x}", "{t}[{p}, {q}] = {x}", "{t}[{p} : {p} + 2, {q} : {q} + 2] -= {x}",
    "{t}[torch.arange(2) + i] = {x}", "{t}.index_add_(0, torch.arange(2) + i, {t}[:2].sin())", "{t}[{p}] = {v}",
    "{t}.index_fill_(0, torch.arange(1) + i, 3)", "if {v}.abs().sum() >= 0: {t}[{p}] = 1",
)  # fmt: skip


def arguments(n, dtype):
    generator = torch.Generator().manual_seed(n)
    return [*[torch.randn(n, n + 1, 4, dtype=dtype, generator=generator) for _ in range(2)], n // 4, n // 2 + 1]


def function_of(lines, results):
    scope = {"torch": torch}
    exec("\n    ".join(["def program(o, x, i, j):", *lines, f"return {', '.join(results)},"]), scope)
    return scope["program"]


def outcome(function, n, dtype, trains):
    """Last come the arguments once the results have been overwritten, which shows what shares memory."""
    torch.manual_seed(n)
    given = arguments(n, dtype)
    given[1].requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        results = function(*given)
    seen = [tensor.detach().clone() for tensor in (*results, *given[:2])]
    if trains:
        sum((result * result).real.sum() for result in results).backward()
        return [*seen, given[1].grad]
    for result in results:
        result.zero_()
    return [*seen, *given[:2]]


def generate(seed):
    """Keeps each random line with which eager still runs at every size."""
    rng = random.Random(seed)
    dtype, trains = rng.choice([torch.float32] * 3 + [torch.complex64]), rng.random() < 0.2
    lines, targets, values = ["b = x * 2"], ["b"] if trains else ["o", "b"], ["x"]
    favourite = rng.choice(targets)
    for _ in range(60):
        kind, name = rng.choice([VIEWS, READS, WRITES, WRITES]), f"v{len(lines)}"
        v, t = rng.choice(targets + values[-2:]), favourite if rng.random() < 0.6 else rng.choice(targets)
        x = rng.choice([*values[-3:], f"({rng.choice(READS).format(v=f'{t}[{rng.choice(POSITIONS)}]')})"])
        line = rng.choice(kind).format(v=v, t=t, x=x, p=rng.choice(POSITIONS), q=rng.choice(POSITIONS))
        line = line if kind is WRITES else f"{name} = {line}"
        if len(lines) > 14 or (kind is WRITES and line.endswith(f"] = {v}") and v in targets):
            continue  # eager's own result is undefined where a copy's two sides overlap
        try:
            for n in {*SIZES}:
                outcome(
                    function_of([*lines, line], [*targets, *values, *[name] * (kind is not WRITES)]), n, dtype, trains
                )
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        lines.append(line)
        if kind is not WRITES:
            (targets if kind is VIEWS and v in targets else values).append(name)
    others = [*targets[1:], *values[1:]]
    return lines, ["b", *rng.sample(others, min(len(others), rng.randint(0, 3)))], dtype, trains


def check(seed):
    """Gives the number of calls that versions served. Raises if any call differs from eager's."""
    lines, results, dtype, trains = generate(seed)
    function = function_of(lines, results)
    compiled, source = lampwork.compile(function), "\n".join([f"seed {seed}, {dtype}", *lines, f"return {results}"])

    def compare(target, n):
        got, expected = (outcome(each, n, dtype, trains) for each in (target, function))
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, equal_nan=True, msg=lambda m: f"{source}\n{m}")

    with mock.patch.object(updates, "_FEW_ELEMENTS", 0), mock.patch.object(programs, "raise_internal_errors", True):
        for n in (SIZES[0], *SIZES):
            compare(compiled, n)
        if not trains and not any(version.cut for version in lampwork.versions(compiled)):
            with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
                try:
                    lampwork.save(compiled, Path(folder, "program.lamp"))
                except lampwork.ArtifactError:
                    pass
                else:
                    compare(lampwork.load(Path(folder, "program.lamp")), SIZES[-1])
    return sum(version.calls for version in lampwork.versions(compiled))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = served = 0
    for seed in range(first, first + count):
        try:
            served += bool(check(seed))
        except Exception as error:
            failures += 1
            print(f"{seed}: {type(error).__name__}: {error}\n", flush=True)
    print(f"{count} programs: {failures} failed, and versions served {served}")
    sys.exit(bool(failures))
