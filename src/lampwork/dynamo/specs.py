"""Brings a graph from AOTAutograd to the normal form, by describing its fake values as specs."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from lampwork.capture.origins import is_library_file
from lampwork.capture.symbolic.widths import LIMIT, is_wide
from lampwork.graph.late_numbers import UNGUARDED
from lampwork.graph.normal_form import NormalForm, Spec, TensorSpec, annotate, origin_of
from lampwork.ir import index
from lampwork.ir.index import Index, Symbol
from lampwork.ir.origin import Origin

_STACK_ENTRY = re.compile(r'File "([^"]+)", line (\d+)')


class _Inexpressible(Exception):
    """A size that `ir.index` has no formula for."""


def to_normal_form(module: torch.fx.GraphModule) -> NormalForm:
    """Gives each node its notes, and shares the graph with the module."""
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if value is None and node.op == "get_attr":
            value = functools.reduce(getattr, node.target.split("."), module)
        annotate(node, spec=spec_of_value(value), origin=_origin_of(node) or origin_of(node))
    return NormalForm.of(module)


def spec_of_value(value: object) -> Spec:
    try:
        if isinstance(value, tuple | list):
            return tuple(map(spec_of_value, value))
        if isinstance(value, torch.SymInt) or type(value) is int:
            return _index_of(value)
        if isinstance(value, torch.Tensor) and _is_ordinary(value):
            shape, strides = (tuple(map(_index_of, sizes)) for sizes in (value.shape, value.stride()))
            return TensorSpec(shape, strides, value.dtype, value.device)
    except _Inexpressible:
        pass
    return None


def _is_ordinary(tensor: torch.Tensor) -> bool:
    plain_type = type(tensor) in (torch.Tensor, torch.nn.Parameter) or type(tensor).__name__ == "FakeTensor"
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return plain_type and tensor.layout is torch.strided and not special and not tensor._is_zerotensor()


def _index_of(size: Any) -> Index:
    if isinstance(size, int):
        return size
    formula, hint = _formula(size.node.expr, size.node.shape_env), size.node.hint
    if hint is not None and (abs(hint) >= LIMIT or is_wide(formula, index.estimate)):
        raise _Inexpressible  # in the 64 bits of a kernel
    return formula


def _formula(expression: Any, shapes: Any) -> Index:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return _symbol(expression, shapes)
    operands = [_formula(operand, shapes) for operand in expression.args]
    match type(expression).__name__, operands:
        case "Add", _:
            return sum(operands)
        case "Mul", _:
            return index.product(operands)
        case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
            return index.product([base] * exponent)
        case "FloorDiv" | "CleanDiv", [left, right]:
            return left // right
        case "Mod" | "PythonMod", [left, right]:
            return left % right
        case "Max", _:
            return functools.reduce(index.maximum, operands)
        case "Min", _:
            return functools.reduce(index.minimum, operands)
    raise _Inexpressible


def _symbol(symbol: Any, shapes: Any) -> Symbol:
    bounds = shapes.var_to_range.get(symbol)
    if not symbol.is_integer:
        raise _Inexpressible
    hints = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    # Dynamo's guards enforce the range. Beyond 2 a bound simplifies nothing more, and would only split the cache.
    least = min(int(bounds.lower), 2) if bounds is not None and bounds.lower >= 0 else None
    name = symbol.name if least else UNGUARDED + symbol.name
    return Symbol(name, least, int(hints[symbol])) if symbol in hints else Symbol(name, least)


def _origin_of(node: torch.fx.Node) -> Origin | None:
    entries = _STACK_ENTRY.findall(node.meta.get("stack_trace") or "")
    if not entries:
        return None
    file, line = next((entry for entry in reversed(entries) if not is_library_file(entry[0])), entries[-1])
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    callers = tuple((_module_path(path), cls) for path, cls in modules if isinstance(cls, type))
    return Origin(file, int(line), _module_path(modules[-1][0]) if modules else "", callers)


def _module_path(source: str) -> str:
    """Turns Dynamo's `L['self']._modules['encoder'].layer.0` into `encoder.layer.0`."""
    path = re.sub(r"^\w\['\w+'\]", "", source)
    return re.sub(r"(?:\._modules)?\['?(\w+)'?\]", r".\1", path).lstrip(".")
