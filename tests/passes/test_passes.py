import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.evaluator import evaluate
from lampwork.ir.graph import Check, Graph, Node, Output, axes_of
from lampwork.ir.index import dense_strides
from lampwork.ir.printer import format_graph
from lampwork.ir.verifier import verify
from lampwork.lowering.value import Value, arange, constant, where
from lampwork.passes import optimise
from lampwork.passes.scalars import convert

F32, I64 = DType.float32, DType.int64


def tensor(shape, dtype=F32, position=0):
    return Value(Node(ir.Input(position, dense_strides(shape)), (), shape, dtype))


def graph_of(*outputs, checks=(), unused=()):
    nodes = {}

    def visit(node):
        if node not in nodes:
            for arg in node.args:
                visit(arg)
            nodes[node] = None

    for value in (*unused, *outputs, *checks):
        visit(value.node)
    results = [Output(value.node, dense_strides(value.shape)) for value in outputs]
    return Graph(list(nodes), results, [Check(value.node, label) for label, value in enumerate(checks)])


def optimised(*outputs, **parts):
    graph = graph_of(*outputs, **parts)
    before = format_graph(graph)
    result = optimise(graph)
    verify(result)
    assert format_graph(graph) == before
    return result


def kinds(graph):
    return [getattr(node.op, "name", type(node.op).__name__) for node in graph.nodes]


def test_dead_nodes_go_and_inputs_keep_their_positions():
    unused, used = tensor((3,)), tensor((3,), position=1)
    graph = optimised(-used, unused=[unused + used])
    assert kinds(graph) == ["Input", "neg"]
    assert graph.nodes[0].op.position == 1


def test_equal_nodes_are_computed_once():
    x = tensor((3,))
    assert kinds(optimised((x + 2) * (x + 2))) == ["Input", "Fill", "add", "mul"]


def test_the_two_zeros_are_not_merged():
    x = tensor((3,))
    assert kinds(optimised(x * 0.0, x * -0.0)).count("mul") == 2


def test_a_view_of_a_view_is_one_view_or_none():
    x, (d0, d1), (e0, e1) = tensor((2, 3)), axes_of((3, 2)), axes_of((2, 3))
    turned = Node(ir.View((d1, d0)), (x.node,), (3, 2), F32)
    assert kinds(optimised(Value(Node(ir.View((e1, e0)), (turned,), (2, 3), F32)))) == ["Input"]
    flipped = optimised(Value(Node(ir.View((2 - e1, e0)), (turned,), (2, 3), F32)))
    assert [node.op for node in flipped.nodes[1:]] == [ir.View((e0, 2 - e1))]


@pytest.mark.parametrize(
    ("start", "through", "exact"),
    [("float16", "float32", True), ("uint8", "int64", True), ("float32", "float16", False), ("int64", "int8", False),
     ("float16", "bfloat16", False), ("float32", "int64", False), ("int32", "float32", False)],
)  # fmt: skip
def test_only_an_exact_round_trip_of_casts_goes(start, through, exact):
    graph = optimised(tensor((3,), DType[start]).to(DType[through]).to(DType[start]))
    assert kinds(graph).count("Cast") == (0 if exact else 2)


@pytest.mark.parametrize("formula", [lambda x: x * 1, lambda x: x / 1, lambda x: x - 0.0, lambda x: -0.0 + x])
def test_neutral_operations_go(formula):
    assert kinds(optimised(formula(tensor((3,))))) == ["Input"]


@pytest.mark.parametrize("formula", [lambda x: x * 0, lambda x: x + 0.0, lambda x: x - x, lambda x: 0 - x])
def test_what_changes_nan_or_a_zero_stays(formula):
    assert len(optimised(formula(tensor((3,)))).nodes) > 1


def test_checks_that_cannot_fail_go():
    place, given_places = arange(8).unsqueeze(0) + 2, tensor((3,), I64)
    checks = [
        ((place >= 0) & (place < 10)).all(),
        (place < 9).all(),
        (given_places < 9).all(),
        (given_places < 9).all(),
    ]
    assert [check.label for check in optimised(place, checks=checks).checks] == [1, 2]


def test_a_long_chain_needs_no_recursion():
    nodes = [tensor((2,)).node]
    for _ in range(20_000):
        nodes.append(Node(ir.Map("neg"), (nodes[-1],), (2,), F32))
    assert len(optimise(Graph(nodes, [Output(nodes[-1], (1,))])).nodes) == len(nodes)


def expressions(dtype):
    floats = [0.0, -0.0, 1.0, -1.0, 0.1, 3e38, math.inf, math.nan]
    numbers = st.sampled_from(floats if dtype.is_float else [0, 1, -1, 3, 2**62, -(2**63)])
    leaves = st.sampled_from([tensor((6,), dtype), arange(6).to(dtype)]) | numbers.map(
        lambda n: constant(n, dtype, (6,))
    )
    names = st.sampled_from(["add", "sub", "mul", "maximum", "minimum"] + ["div"] * dtype.is_float)
    comparisons = st.sampled_from(["lt", "le", "eq", "ne"])
    return st.recursive(
        leaves,
        lambda inner: (
            st.builds(Value.map, inner, names, inner)
            | st.builds(lambda x, name, y: where(x.map(name, y), x, -y), inner, comparisons, inner)
            | inner.map(lambda x: x.flip([0]))
        ),
        max_leaves=6,
    )


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(expressions(F32) | expressions(I64))
def test_the_passes_keep_every_value(value):
    special = [0.0, -0.0, 1.5, math.inf, -math.inf, math.nan] if value.dtype.is_float else [0, 1, -1, 7, 2**62, -5]
    inputs = [np.array(special, value.dtype.name)]
    assert repr(evaluate(optimised(value), inputs)[0].tolist()) == repr(evaluate(graph_of(value), inputs)[0].tolist())


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.floats() | st.integers(-(2**63), 2**63 - 1), st.sampled_from(["float16", "bfloat16", "float32", "float64"]))
def test_numbers_round_as_in_pytorch(number, name):
    wide = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
    expected = wide.to(getattr(torch, name)).item()
    assert repr(convert(number, DType[name])) == repr(
        None if math.isinf(expected) and math.isfinite(number) else expected
    )


def test_a_large_integer_rounds_once():
    assert convert(2**60 + 2**36 + 1, F32) == 2**60 + 2**37
