"""Runs operators only as far as autograd needs in order to choose its formulas: layouts are real, and floats are not.

Whatever gives positions or masks does run, so those are valid.
"""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch import fx

from lampwork import _torch
from lampwork._torch import TorchDispatchMode
from lampwork.capture.gradients.sizes import at_sizes, is_fixed, symbols_in
from lampwork.capture.recorder import Recorder, is_ordinary, tensors_in
from lampwork.capture.symbolic import stand_ins
from lampwork.capture.symbolic.leaves import map_leaves
from lampwork.capture.symbolic.numbers import Numbers, plain
from lampwork.graph.late_numbers import is_from_data
from lampwork.graph.nodes import aten, is_view
from lampwork.graph.normal_form import TensorSpec, spec_of


def zeros(spec: TensorSpec) -> torch.Tensor:
    layout: Any = spec.shape, spec.strides
    span = 0 if 0 in spec.shape else 1 + sum((size - 1) * stride for size, stride in zip(*layout))
    if spec.device.type != "cpu" or not span:
        storage = torch.zeros(span, dtype=spec.dtype, device=spec.device).untyped_storage()
    else:  # NumPy asks the system for zero pages, which cost nothing unless they are written
        storage = torch.from_numpy(numpy.zeros(span * spec.dtype.itemsize, numpy.uint8)).untyped_storage()
    return torch.empty(0, dtype=spec.dtype, device=spec.device).set_(storage, 0, *layout)


def standing_in(tensor: Any, spec: Any, numbers: Numbers) -> Any:
    """The tensor, or several, as autograd must see it for its formulas to be in terms of the spec's symbols."""
    if isinstance(tensor, list | tuple):
        if isinstance(spec, TensorSpec):  # of a part of an operator that autograd looks into
            raise RuntimeError("an operator has other results than were recorded")
        return type(tensor)([standing_in(*pair, numbers) for pair in zip(tensor, spec)])
    if not isinstance(spec, TensorSpec) or is_fixed(spec):
        return tensor
    if tensor.shape != at_sizes(spec.shape, numbers.values):
        raise RuntimeError("a result has other sizes than were recorded")
    return stand_ins.wrap(numbers, tensor, spec.shape, spec.strides)


def real(value: Any) -> Any:
    """Undoes `standing_in`."""
    if type(value) is stand_ins.Wrapper:
        return value.real_tensor
    return value.node.numbers.value(value.node.size) if type(value) is torch.SymInt else value


class ForwardMode(TorchDispatchMode):
    """Runs the node that comes next on stand-ins. If `is_abstract`, its spec answers for the operator where it can."""

    def __init__(self, numbers: Numbers, *, is_abstract: bool) -> None:
        super().__init__()
        self.numbers, self._is_abstract = numbers, is_abstract
        self.node: fx.Node | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the base class would import Dynamo

    def __enter__(self) -> ForwardMode:
        _torch.push_dispatch_mode(self)  # the base class also sets flags that all threads share
        return self

    def __exit__(self, *error: Any) -> None:
        _torch.pop_dispatch_mode(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        node, numbers = self.node, self.numbers
        assert node is not None
        operands, options = map_leaves(real, (args, kwargs or {})) if numbers.values else (args, kwargs or {})
        if self._is_abstract and op is node.target and not is_view(node) and _is_of_floats(spec_of(node)):
            result = _like(at_sizes(spec_of(node), numbers.values))
        elif torch.Tag.dynamic_output_shape in op.tags and op is node.target and _is_selected(node):
            result = _like(at_sizes(spec_of(node), numbers.values))  # other values would select another number
        else:
            result = op(*operands, **options)
        if not numbers.values:
            return result
        if op._schema.is_mutable:
            return args[0]
        if op is aten.detach.default:
            return standing_in(result, _layout_of(args[0]), numbers)
        return standing_in(result, spec_of(node), numbers)


def _is_selected(node: fx.Node) -> bool:
    return node.target is not aten.index.Tensor and any(map(is_from_data, symbols_in(spec_of(node))))


def _layout_of(tensor: torch.Tensor) -> TensorSpec:
    def sizes(parts: Any) -> tuple[Any, ...]:
        return tuple([part if type(part) is int else part.node.size for part in parts])

    return TensorSpec(sizes(tensor.shape), sizes(tensor.stride()), tensor.dtype, tensor.device)


class AbstractBackward(Recorder):
    """No spec is known here beforehand. But the costliest operators' are plain, and equal layers need only run once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._specs: dict[str, Any] = {}
        self.unpacked: torch.Tensor | None = None  # autograd is about to detach it, and to give that its history

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op is aten.detach.default and id(args[0]) == id(self.unpacked):
            self.unpacked = None
            self.add_twin(self.execute(op, args, kwargs), self.value_of(args[0]))
        else:
            super()._record(op, args, kwargs)

    def execute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (shape := _shape_if_contiguous(op, args)) is not None:
            return super().execute(aten.new_empty.default, (args[0], list(map(plain, shape))), {})
        if op is aten.index_put.default and args[0].is_contiguous():  # a mask of zeros would select too little
            return super().execute(aten.empty_like.default, (args[0],), {})
        if op.is_view or op._schema.is_mutable or torch.Tag.dynamic_output_shape in op.tags:
            return super().execute(op, args, kwargs)
        key = repr((op, fx.node.map_aggregate((args, kwargs), _spec_of)))
        if key in self._specs:
            return super().execute(_like, (self._specs[key],), {})
        result = super().execute(op, args, kwargs)
        operands = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs)) if is_ordinary(tensor)}
        spec = fx.node.map_aggregate(result, _spec_of)
        if _is_of_floats(spec) and all(t.untyped_storage()._cdata not in operands for t in tensors_in(result)):
            self._specs[key] = spec
        return result


def _shape_if_contiguous(op: Any, args: tuple[Any, ...]) -> list[int] | None:
    """Of a result that is sure to be contiguous, and of the first operand's type."""
    if op in (aten.mm.default, aten.bmm.default):
        return [*args[0].shape[:-1], args[1].shape[-1]]
    if op is aten.embedding_dense_backward.default:
        return [args[2], args[0].shape[-1]]
    if op is aten.add.Tensor and _is_of_floats(spec := _spec_of(args[0])) and spec == _spec_of(args[1]):
        return list(spec.shape) if args[0].is_contiguous() and min(spec.shape, default=0) > 1 else None
    return None


def _spec_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and is_ordinary(value):
        return TensorSpec(tuple(value.shape), value.stride(), value.dtype, value.device)
    return id(value) if isinstance(value, torch.Tensor) else value


def _is_of_floats(spec: Any) -> bool:
    parts = [part for part in (spec if type(spec) is tuple else [spec]) if part is not None]
    return bool(parts) and all(isinstance(part, TensorSpec) and part.dtype.is_floating_point for part in parts)


def _like(spec: Any) -> Any:
    return tuple(map(_like, spec)) if type(spec) is tuple else None if spec is None else zeros(spec)
