"""Builds the program of a version that our own capture made, where the call needs gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lampwork.building.programs import build_backward, build_program, report_internal_error
from lampwork.building.request import Request
from lampwork.building.uncounted import hiding_writes
from lampwork.building.version import Version
from lampwork.capture.tensor_guards import has_saved_tensor_hooks
from lampwork.capture.trace import Inexpressible
from lampwork.errors import LampworkError
from lampwork.graph.normal_form import NormalForm
from lampwork.settings import Budget, Settings
from lampwork.system import system

if TYPE_CHECKING:
    from lampwork.autodiff.halves import Halves
    from lampwork.capture.gradients.plan import GradientPlan
    from lampwork.capture.recording import Recording


Program = Callable[..., Sequence[Any]]
CompileFunction = Callable[[Callable[..., Any], Request], Program]


def watching_within_budget(request: Request) -> contextlib.AbstractContextManager[None]:
    """For the call that the capture watches, which is eager's and would save as eager does."""
    budget = request.settings.parsed_budget()
    is_limited = budget is not None and budget.share != 1
    if not torch.is_grad_enabled() or not (is_limited or has_saved_tensor_hooks()):
        return contextlib.nullcontext()
    from lampwork.capture.gradients import spill

    return spill.saving_within(budget) if budget and is_limited else spill.hooks_unrecorded()


def is_inspected(settings: Settings) -> bool:
    """Whether the user is waiting to see the graphs, which one call and its backward pass must then produce."""
    wishes = settings.trace_dir, settings.fw_compiler, settings.bw_compiler
    return settings.debug or any(wish is not None for wish in wishes)


def compile_recording(
    request: Request,
    recording: Recording,
    inputs: Sequence[Any],
    record: Version,
    compile_function: CompileFunction,
) -> Program:
    """Raises `Inexpressible` if only PyTorch can make the call, and `CheckFailed` if these inputs aren't its kind."""
    plan = recording.gradients
    assert plan is not None
    if plan.is_spent:
        from lampwork.autodiff.early_updates import update_early
        from lampwork.autodiff.spent import with_spent_results

        update_early(recording.graph.graph)
        program = with_spent_results(_build(recording.graph, request, recording, record), plan)
    else:
        try:
            program = _with_backward(request, recording, plan, inputs, record, compile_function)
        except (Inexpressible, LampworkError):
            raise
        except Exception as error:
            report_internal_error(error, "differentiation", fatal=request.fullgraph)
            raise Inexpressible(f"its differentiation failed with {type(error).__name__}") from error
        program = _switching_on(program, plan.switched_on) if plan.switched_on else program
    return _setting_grads(program, plan.grads) if plan.grads else program


@contextlib.contextmanager
def _releasing_memory() -> Iterator[None]:
    """Neither the compiler nor an arena can use what eager's step has left free, so it would count twice."""
    system.release_free_memory()
    yield
    system.release_free_memory()


def _build(graph: NormalForm, request: Request, recording: Recording, record: Version) -> Program:
    def build(part: NormalForm) -> Program:
        program = build_program(part, request.settings, record, check_inputs=False, fullgraph=request.fullgraph)
        return program or part.to_module()

    is_whole_step = recording.gradients is not None and recording.gradients.is_spent
    with _releasing_memory():
        if is_whole_step and graph.devices() - {"cpu"} and not is_inspected(request.settings):
            from lampwork.building.host_work import without_host_work

            program = without_host_work(graph, build)
        else:
            program = build(graph)
    return hiding_writes(program, graph.graph, recording.uncounted)


def _with_backward(
    request: Request,
    recording: Recording,
    plan: GradientPlan,
    inputs: Sequence[Any],
    record: Version,
    compile_function: CompileFunction,
) -> Program:
    from lampwork.autodiff.function import Compilers, TrainingProgram
    from lampwork.capture.gradients.custom_functions import call_backward
    from lampwork.capture.gradients.settling import derivative_of

    settings, fullgraph = request.settings, request.fullgraph

    def compile_forward(halves: Halves, is_higher: bool) -> Program:
        if is_higher:
            run = build_program(
                halves.forward, settings, record, check_inputs=True, fullgraph=fullgraph, is_backward=True
            )
            return run or halves.forward.to_module()
        record.backward_graph = halves.backward
        return _build(halves.forward, request, recording, record)

    def compile_backward(graph: NormalForm, whole: NormalForm | None) -> Callable[[list[Any]], list[Any]]:
        with _releasing_memory():
            return build_backward(graph, settings, record, fullgraph=fullgraph, whole=whole)

    def compile_custom_backward() -> Program:
        """A custom function's `backward` is a call of its own, which may do anything."""
        if settings.on_miss not in ("compile", "background") or request.is_for_another_compiler:
            return call_backward
        relaxed = replace(settings, require_full_compilation=False, freeze=False)
        return compile_function(call_backward, Request(relaxed, dynamic=recording.is_symbolic or request.dynamic))

    if plan.derivative is None:
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        with _releasing_memory():
            plan = replace(plan, derivative=derivative_of(recording.graph, tensors, plan, recording.written))
    budget = settings.parsed_budget() or Budget(share=1.0)
    compilers = Compilers(compile_forward, compile_backward, compile_custom_backward, budget)
    # After a cut the call may write to what this part read. A higher derivative needs the old values.
    later = frozenset(at for at, value in enumerate(inputs) if recording.cut and _is_state(value))
    program = TrainingProgram(recording.graph, plan, recording.written, compilers, written_later=later)
    record.saved_bytes = program.saved_bytes
    if is_inspected(settings):
        program.compile_backward()
    return program


def _is_state(value: object) -> bool:
    return type(value) is torch.Tensor and not value.requires_grad


def _switching_on(program: Program, positions: Sequence[int]) -> Program:
    """For the inputs on which the call does `requires_grad_()`."""

    def run(*inputs: Any) -> Sequence[Any]:
        for at in positions:
            inputs[at].requires_grad_()
        try:
            return program(*inputs)
        except BaseException:
            for at in positions:
                inputs[at].requires_grad_(False)
            raise

    return run


def _setting_grads(program: Program, pairs: Sequence[tuple[int, int]]) -> Program:
    def run(*inputs: Any) -> Sequence[Any]:
        outputs = program(*inputs)
        for leaf, grad in pairs:
            outputs[leaf].grad = outputs[grad]
        return outputs

    return run
