"""Runs the samples of one operator or module in one type, and says how they went."""

import math
import random
import warnings
from dataclasses import replace

import torch

import lampwork
from lowering.reference import Reference, Untraceable, copies_of
from opinfo import gaps
from opinfo.agreement import Disagreement, assert_agrees, outcome_of
from opinfo.cases import ERRORS, GRADIENTS, cases_of, with_gradients
from opinfo.journal import NO_PROGRAM

SPECIAL_FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0]
SPECIAL_INTEGERS = [0, -1, 1, 100, -100]


def judge(verdict, *, limit=None, layouts=1, evaluator=False, dynamic=False):
    """Takes a verdict further, to the first `limit` samples or to all.

    With `evaluator`, the IR is run by NumPy and not compiled, which tells a rule's fault from a kernel's.
    """
    name, dtype = verdict.name, verdict.dtype
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        makers = cases_of(name, dtype, verdict.seed)
        verdict.available = len(makers) // 2
        for case in (make() for make in makers[verdict.tried : verdict.goal(limit, layouts)]):
            verdict.tried += 1
            case.signed_zeros = dtype != GRADIENTS and gaps.keeps_signed_zeros(name)
            try:
                left = (_evaluate if evaluator else _compile)(case, name, dtype, dynamic)
            except Disagreement as failure:
                verdict.failures.append(f"{case.label}: {failure}")
                left = []
            finally:
                lampwork.reset()
            if left is not None:
                verdict.samples += 1
                verdict.native += not left
                verdict.left = sorted({*verdict.left, *left})


def _agrees(compiled, case, name, tensors, **options):
    options |= {"values": not gaps.reason("layout_only", name), "signed_zeros": case.signed_zeros}
    return assert_agrees(compiled, case.function, tensors, referee=case.referee, **options)


def _compile(case, name, dtype, dynamic):
    """The first call may be eager's own, so what counts is a later one that ran a program."""
    compiled = recorded = lampwork.compile(case.function, dynamic=dynamic or None)
    if dtype == GRADIENTS:
        compiled, case = with_gradients(compiled), replace(case, function=with_gradients(case.function), referee=None)
    succeeded = _agrees(compiled, case, name, case.first)
    for _ in range(2):  # new values may fail a check, and then the call after them runs a new version
        before = sum(version.calls for version in lampwork.versions(recorded))
        succeeded = _agrees(compiled, case, name, case.second) and succeeded
        ran = sum(version.calls for version in lampwork.versions(recorded)) > before
        if ran or not succeeded:
            break
    if not succeeded:
        return [] if dtype == ERRORS else None
    versions = lampwork.versions(recorded)
    # Through Dynamo, the code between two graphs runs in PyTorch unseen.
    whole = ran and (len(versions) == 1 or all(version.capture == "native" for version in versions))
    left = [op for version in versions for op in version.torch_ops] + [NO_PROGRAM] * (not whole)
    if not left and dtype != GRADIENTS:
        _try_special_values(compiled, case, name)
    return left


def _evaluate(case, name, dtype, dynamic):
    if dtype == GRADIENTS:
        case = replace(case, function=with_gradients(case.function), referee=None)
    eager = outcome_of(case.function, case.first)
    if eager.error:
        return None
    if isinstance(eager.result, torch.Size):
        return [NO_PROGRAM]
    try:
        reference = Reference(case.function, case.first, symbolic=dynamic)
    except Untraceable:  # the tracer gives up on values that steer Python
        return [NO_PROGRAM]
    if not reference.torch_ops:
        _agrees(reference, case, name, case.first)
    if not reference.torch_ops and dtype != GRADIENTS and name != "tensor_split":  # the tracer bakes its indices in
        _try_special_values(reference, case, name)
    return reference.torch_ops


def _try_special_values(compiled, case, name):
    """The program is already built, so NaN, infinities, zeros and bad indices cost only a call."""
    if gaps.reason("ordinary_values", name):
        return
    chance = random.Random(case.label)
    for floats in (True, False):
        tensors = copies_of(case.second)
        kind = [t for t in tensors if t.layout is torch.strided and t.numel() and t.is_floating_point() == floats]
        for tensor in kind[:1] if gaps.reason("ordinary_parameters", name) else kind:
            for _ in range(min(1 + tensor.numel() // 8, 12)):
                value = chance.choice(SPECIAL_FLOATS if floats else SPECIAL_INTEGERS)
                tensor[tuple(map(chance.randrange, tensor.shape))] = torch.tensor(value).to(tensor.dtype)
        try:
            if kind:
                _agrees(compiled, case, name, tensors, any_non_finite=bool(gaps.reason("any_non_finite", name)))
        except Disagreement as failure:
            raise Disagreement(f"with special {'floats' if floats else 'integers'}, {failure}") from failure
