"""What the steps of a program allow: whether its checks can be put off, and whether a CUDA graph can hold it."""

from __future__ import annotations

from lampwork.program.data import CallOperator, Program, RunBlock, Step, operands_of, refs_in
from lampwork.program.numbers import Named
from lampwork.settings import TRITON

# These only queue work. They never wait for the GPU, write to an operand, or fail on any values.
_ONLY_QUEUE = frozenset(
    """mm addmm bmm baddbmm addbmm mv addmv _addmm_activation convolution convolution_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_flash_attention_for_cpu native_dropout rand rand_like randn randn_like randint randint_like
    uniform normal_functional exponential bernoulli.p empty empty_like empty_strided sort topk
    _fused_rms_norm _thnn_fused_lstm_cell _thnn_fused_gru_cell""".split()  # noqa: SIM905
)
_ATTENTION = "aten._scaled_dot_product_efficient_attention"


def can_put_off_checks(program: Program, first_with_checks: RunBlock, device: str) -> bool:
    """Whether all that follows the first check is harmless on values that the check would have stopped."""
    later = program.steps[program.steps.index(first_with_checks) :]
    return all(_only_queues(program, step, device) for step in later)


def obstacle_to_replay(program: Program, device: str) -> str | None:
    used = [*[ref for step in program.steps for ref in operands_of(step)], *refs_in(program.result)]
    if program.conditions or any(isinstance(given, Named) for given in program.inputs):
        return "its sizes are symbolic"
    seeds = _seeds_of_attention(program)
    for ref in [ref for ref in dict.fromkeys(used) if ref not in seeds]:
        if (kind := program.type_of(ref)) is not None and kind.device != device:
            return f"it has tensors on {kind.device} as well as {device}"
        if kind is None and (ref in program.inputs or isinstance(ref, str)):
            return "it takes an argument that is not an ordinary tensor"
    for step in program.steps:
        if not _only_queues(program, step, device):
            name = step.name if isinstance(step, CallOperator) else "another back end"
            return f"it calls {name}, which may wait for the GPU"
    return None


def _seeds_of_attention(program: Program) -> set[object]:
    """Those that only its own backward pass reads. They are on the CPU, but on the GPU while a graph is recorded."""
    calls = [step for step in program.steps if isinstance(step, CallOperator)]
    attentions = {step.output for step in calls if step.name == f"{_ATTENTION}.default"}
    seeds: set[object] = set()
    for step in calls:
        if not step.computes and any(ref in attentions or ref in seeds for ref in operands_of(step)):
            seeds |= {step.output} if (kind := program.type_of(step.output)) and kind.device == "cpu" else set()
    for other in program.steps:
        if not isinstance(other, CallOperator) or (other.computes and other.name != f"{_ATTENTION}_backward.default"):
            seeds.difference_update(operands_of(other))
    return seeds.difference(refs_in(program.result))


def _only_queues(program: Program, step: Step, device: str) -> bool:
    if isinstance(step, RunBlock):
        return (step.backend, step.device) == (TRITON, device)
    if not isinstance(step, CallOperator) or not step.computes:
        return True
    if not step.name.startswith("aten.") or "generator" in step.kwargs.keys:
        return False
    _, name, overload = step.name.split(".")
    # One with several results has no type of its own, and gives them where its operands are.
    tensor = next(filter(None, map(program.type_of, (step.output, *operands_of(step)))), None)
    is_there = tensor is not None and tensor.device == device
    return is_there and not _ONLY_QUEUE.isdisjoint([name.removesuffix("_backward"), f"{name}.{overload}"])
