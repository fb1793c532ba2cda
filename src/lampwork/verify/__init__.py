"""Compares a program with eager on real inputs, and names the first kernel that differs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lampwork.codegen.cpu.target import Target
from lampwork.errors import CompilerError
from lampwork.program import Program
from lampwork.verify.comparison import find_difference
from lampwork.verify.culprit import Compiler, name_culprit

__all__ = ["find_difference", "name_culprit", "verified"]

Runner = Callable[..., tuple[Any, ...]]


def verified(
    program: Program, compile: Compiler, target: Target, *, precision: str | None = None, is_backward: bool = False
) -> Runner:
    """Runs as the program does, once it has agreed with eager on a call's inputs. If it differs, every call raises."""
    has_agreed, fault = False, ""

    def run(*inputs: Any) -> tuple[Any, ...]:
        nonlocal has_agreed, fault
        if not has_agreed and not fault:
            if difference := find_difference(program, inputs, precision):
                fault = name_culprit(program, inputs, difference, compile, target, precision)
            has_agreed = not difference
        if fault:
            raise CompilerError(
                f"verify=True found that a compiled {'backward pass' if is_backward else 'call'} differs from eager: "
                f"{fault}. This is a bug in Lampwork: please report it with the output of LAMPWORK_LOGS=graph,kernels. "
                "Until it is fixed, name that operator in torch_executed_ops."
            )
        return program.run(*inputs)

    return run
