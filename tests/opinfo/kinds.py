"""The kinds of version that a sample is run through, besides the static one.

Each takes a `Trial`, and gives the operators that were left to PyTorch, or None if eager refuses the sample. It counts
only the calls that a version of its own kind took, since a first call or a fallback would compare eager with eager.
"""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import lampwork
from lampwork.api.compiling import compiled_function
from lampwork.errors import ArtifactError, MissError
from lowering.reference import copies_of
from opinfo import gaps, variations
from opinfo.agreement import Disagreement, outcome_of
from opinfo.cases import DTYPES, GRADIENTS, given_last, modules
from opinfo.journal import NO_PROGRAM
from opinfo.trial import Trial, left_to_pytorch


@dataclass(frozen=True)
class Kind:
    run: Callable
    dtypes: list
    takes_numbers: bool = False


def static(trial):
    compiled = lampwork.compile(trial.case.function)
    return _at_fixed_sizes(trial, compiled, compiled)


def _at_fixed_sizes(trial, compiled, recorded, is_of_kind=lambda version: True):
    if (ran := trial.until_a_program_runs(compiled, recorded)) is None:
        return None
    left = left_to_pytorch(recorded, ran)
    if any(map(is_of_kind, ran)):
        trial.count(True)
        if not left:
            trial.try_special_values(compiled)
    return left


# Symbolic, live and saved


def symbolic(trial):
    if (compiled := _with_symbols(trial)) is None:
        return None
    dispatcher = compiled_function(compiled)._dispatcher

    def without_compiling(*arguments):
        if not dispatcher.serves(arguments, {}):
            raise MissError
        return compiled(*arguments)

    left = left_to_pytorch(compiled, lampwork.versions(compiled))
    if any(version.dynamic for version in lampwork.versions(compiled)):
        calls = trial.verdict.calls
        _vary(trial, without_compiling, special_values=not left)
        if not any(version.dynamic and version.calls for version in lampwork.versions(compiled)):
            trial.verdict.calls = calls
    return left


def saved(trial):
    if (compiled := _with_symbols(trial)) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            lampwork.save(compiled, path := Path(folder) / "sample.lamp")
        except ArtifactError:
            return [NO_PROGRAM]
        left = left_to_pytorch(compiled, True)
        loaded = lampwork.load(path)

        def as_tensors(*arguments):
            result = loaded(*arguments)  # given no tensor, a file gives arrays
            return result if trial.case.first else pytree.tree_map(_as_tensor, result)

        _vary(trial, as_tensors, special_values=not left)
    return left


def _as_tensor(leaf):
    if not hasattr(leaf, "__array_interface__"):
        return leaf
    if leaf.dtype.name == "bfloat16":  # which NumPy itself lacks
        return torch.from_numpy(leaf.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(leaf)


def _with_symbols(trial):
    """Makes the symbolic version without the two static ones that would come first by default."""
    case = trial.case
    compiled = lampwork.compile(case.function, dynamic=True)
    if case.numbers:  # these become symbols once they have changed; a call without tensors builds nothing
        with contextlib.suppress(Exception):
            compiled(*[None] * len(case.first), *[n + 1 if abs(n) < 1e9 else type(n)(1) for n in case.numbers])
    bound = Trial(case.with_numbers(case.numbers), trial.verdict)
    return compiled if bound.compare(given_last(compiled, case.numbers), case.first) else None


def _vary(trial, compiled, *, special_values):
    """Whatever call the version takes, it must agree on. `compiled` raises `MissError` for the others."""
    case = trial.case

    def is_taken(tensors, numbers, specials=()):
        bound, call = Trial(case.with_numbers(numbers), trial.verdict), given_last(compiled, numbers)
        try:
            trial.count(bound.compare(call, tensors))
            bound.try_special_values(call, specials if special_values else ())
        except MissError:
            return False
        except Disagreement as failure:
            raise Disagreement(f"at {[list(t.shape) for t in tensors]} and {numbers}, {failure}") from failure
        return True

    def shapes(numbers):
        outcome = outcome_of(given_last(case.function, numbers), case.second)
        return [leaf.shape for leaf in pytree.tree_leaves(outcome.result) if isinstance(leaf, torch.Tensor)]

    is_taken(case.second, case.numbers, (True, False))
    for tensors, numbers in variations.other_sizes(case.second, case.numbers):
        # With fewer classes, the same labels are bad indices.
        if not (
            gaps.reason("ordinary_integers", trial.verdict.name) and tensors[0].shape[-1] < case.second[0].shape[-1]
        ):
            is_taken(tensors, numbers)
    for position, number in enumerate(case.numbers):
        taken = [ns for ns in variations.nearby_numbers(case.numbers, position) if is_taken(case.second, ns, (True,))]
        # Eager loops up to a degree, and allocates up to a least length.
        counts_steps = "poly" in trial.verdict.name or trial.verdict.name == "bincount"
        if (
            type(number) is int
            and taken
            and not counts_steps
            and all(shapes(ns) in ([], shapes(case.numbers)) for ns in taken)
        ):
            for numbers in variations.large_numbers(case.numbers, position):
                is_taken(case.second, numbers)


# Under a budget, under autocast, frozen


def under_a_budget(trial):
    trial = trial.on(function=_then_squared(trial.case.function), referee=_then_squared(trial.case.referee))
    compiled = lampwork.compile(trial.case.function, activation_memory_budget=0 if trial.verdict.tried % 3 else 0.5)
    return _at_fixed_sizes(trial, compiled, compiled, lambda version: version.backward_graph is not None)


def _then_squared(function):
    """So that the backward pass needs the results, and a budget has it run the operator again."""

    def run(*tensors):
        results = function(*tensors)
        results = results if isinstance(results, tuple | list) else [results]
        return [r * r if isinstance(r, torch.Tensor) and r.requires_grad else r for r in results]

    return run


def second_derivatives(trial):
    """The trial differentiates the slopes, which are taken outside the compiled call and inside it by turns."""
    function = trial.case.function
    trial = trial.on(function=_slopes(function), referee=_slopes(trial.case.referee))
    if trial.verdict.tried % 2:
        return _at_fixed_sizes(trial, _slopes(compiled := lampwork.compile(function)), compiled)
    return _at_fixed_sizes(trial, compiled := lampwork.compile(trial.case.function), compiled)


def _slopes(function):
    def run(*tensors):
        results = [r for r in pytree.tree_leaves(function(*tensors)) if isinstance(r, torch.Tensor) and r.requires_grad]
        tangents = [result.sin() for result in results]
        tracked = [tensor for tensor in tensors if tensor.requires_grad]
        return torch.autograd.grad(results, tracked, tangents, create_graph=True, allow_unused=True)

    return run


def under_autocast(trial):
    def cast(function):
        def run(*tensors):
            with torch.autocast("cpu", torch.bfloat16):
                return function(*tensors)

        return run

    compiled = lampwork.compile(trial.case.function)
    return _at_fixed_sizes(trial.on(function=cast(trial.case.function)), cast(compiled), compiled)


def frozen(trial):
    """A module has weights of its own. An operator's are its tensors after the first, or else its only one."""
    case = trial.case
    arguments = len(case.first) if trial.verdict.name in modules() else int(len(case.first) > 1)
    values = case.first[arguments:]
    weights = [torch.nn.Parameter(tensor, requires_grad=False) for tensor in copies_of(values)]
    compiled, results = lampwork.compile(case.function, freeze=True), []

    def with_weights(tensors):
        for result in results:  # a caller may overwrite a result, so none may be the program's own copy
            if _is_writable(result) and not any(torch._C._is_alias_of(result, weight) for weight in weights):
                result.zero_()
        for weight, value in zip(weights, values):
            if weight.layout is torch.strided and not torch.equal(weight, value):
                weight.copy_(value)  # the operator writes it
        return [*copies_of(tensors[:arguments]), *weights]

    def keeping_results(*tensors):
        results[:] = pytree.tree_leaves(result := compiled(*tensors))
        return result

    trial = trial.on(second=[*case.second[:arguments], *values])
    if (ran := trial.until_a_program_runs(keeping_results, compiled, prepare=with_weights)) is None:
        return None
    if any(built.program.frozen for version in ran for built in version.built):
        trial.count(True)
        trial.count(trial.compare(keeping_results, case.first, prepare=with_weights))
    return left_to_pytorch(compiled, ran)


def _is_writable(leaf):
    is_plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.requires_grad
    return is_plain and 0 not in leaf.stride()


KINDS = {
    "symbolic": Kind(symbolic, [*DTYPES, GRADIENTS], takes_numbers=True),
    "saved": Kind(saved, DTYPES, takes_numbers=True),
    "budget": Kind(under_a_budget, [GRADIENTS]),
    "second": Kind(second_derivatives, [GRADIENTS]),
    "autocast": Kind(under_autocast, ["float32", "bfloat16", GRADIENTS]),
    "frozen": Kind(frozen, DTYPES),
}
