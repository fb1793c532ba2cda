"""The printer, the verifier and the evaluator, on graphs written by hand."""

import ast

import numpy as np
import pytest

from lampwork.errors import CheckFailed
from lampwork.ir import graph as ir
from lampwork.ir.dtypes import DType
from lampwork.ir.evaluator import evaluate
from lampwork.ir.graph import Check, Graph, Node, Output, Write, axes_of
from lampwork.ir.index import Symbol, dense_strides
from lampwork.ir.origin import Origin
from lampwork.ir.printer import format_graph
from lampwork.ir.scalar_ops import SCALAR_OPS
from lampwork.ir.verifier import InvalidGraph, verify

F32, I64, BOOL = DType.float32, DType.int64, DType.bool


def given(position, shape, dtype=F32):
    return Node(ir.Input(position, dense_strides(shape)), (), shape, dtype)


def graph_of(*nodes, **parts):
    return Graph(list(nodes), [Output(nodes[-1], dense_strides(nodes[-1].shape))], **parts)


def test_a_graph_prints_as_python():
    rows = Symbol("rows")
    x = given(0, (rows, 3))
    d0, d1 = axes_of((3, rows))
    turned = Node(ir.View((d1, 2 - d0)), (x,), (3, rows), F32, Origin("model.py", 7))
    total = Node(ir.Reduce("add", (0, 1)), (turned,), (), F32)
    holds = Node(ir.Map("eq"), (total, total), (), BOOL)
    fails = Node(ir.Map("not"), (holds,), (), BOOL)
    text = format_graph(graph_of(x, turned, total, holds, fails, checks=[Check(holds, 4)], writes=[Write(x, x)]))
    assert text.splitlines() == [
        "def graph():",
        "    t0: f32[rows, 3] = input(position=0, strides=[3, 1])",
        "    t1: f32[3, rows] = view(t0, subscripts=[d1, -1*d0 + 2])  # model.py:7",
        "    t2: f32 = reduce(t1, combiner='add', dims=[0, 1])",
        "    t3: bool = eq(t2, t2)",
        "    t4: bool = not_(t3)",
        "    check(t3, label=4)",
        "    write(t0, t0)",
        "    return [output(t4, strides=[])]",
    ]
    ast.parse(text)


X, HALF, PLACES, EMPTY = given(0, (2, 3)), given(1, (2, 3), DType.float16), given(2, (2, 3), I64), given(3, (0, 3))
D0, D1 = axes_of((2, 3))


@pytest.mark.parametrize(
    ("op", "args", "shape", "dtype", "complaint"),
    [
        (ir.Map("add"), (X, PLACES), (2, 3), F32, "bad type"),
        (ir.Map("add"), (HALF, HALF), (2, 3), DType.float16, "bad type"),
        (ir.Map("exp"), (PLACES,), (2, 3), I64, "bad type"),
        (ir.Map("add"), (X,), (2, 3), F32, "not a scalar operation"),
        (ir.Map("lt"), (X, X), (2, 3), F32, "wrong type"),
        (ir.Map("neg"), (X,), (3, 2), F32, "another shape"),
        (ir.Map("neg"), (given(4, (2, 3)),), (2, 3), F32, "does not come before"),
        (ir.Map("neg"), (EMPTY,), (0, 3), F32, "is empty"),
        (ir.Reduce("add", (0,)), (EMPTY,), (3,), F32, "empty operand"),
        (ir.Reduce("add", (1, 0)), (X,), (), F32, "bad dimensions"),
        (ir.Reduce("add", (0,)), (HALF,), (3,), DType.float16, "bad type"),
        (ir.Fill(1), (), (), F32, "needs a float"),
        (ir.Fill(300), (), (), DType.uint8, "out of range"),
        (ir.Input(0, ()), (), (), F32, "repeats"),
        (ir.View((D0, D1)), (X,), (3, 2), F32, "not its own"),
        (ir.View((2, 0)), (X,), (), F32, "out of bounds"),
        (ir.Gather((None, D1)), (X, X), (2, 3), F32, "bad positions"),
        (ir.Scatter((None, 2 - D1), None), (X, X, PLACES), (2, 3), F32, "plain, distinct axes"),
        (ir.Concat(0), (X, X), (5, 3), F32, "wrong size"),
        (ir.Matmul(), (X, X), (2, 3), F32, "right operand"),
        (ir.Attention(1.0, False), (X, X), (2, 3), F32, "number of operands"),
    ],
)
def test_the_verifier_names_the_broken_rule(op, args, shape, dtype, complaint):
    verify(graph_of(X, HALF, PLACES, EMPTY))
    with pytest.raises(InvalidGraph, match=complaint):
        verify(graph_of(X, HALF, PLACES, EMPTY, Node(op, args, shape, dtype)))


@pytest.mark.parametrize("parts", [{"checks": [Check(X, None)]}, {"writes": [Write(X, HALF)]}])
def test_the_verifier_covers_checks_and_writes(parts):
    with pytest.raises(InvalidGraph):
        verify(graph_of(X, HALF, **parts))


@pytest.mark.parametrize("name", SCALAR_OPS)
def test_the_evaluator_knows_every_scalar_operation(name):
    op = SCALAR_OPS[name]
    dtype = F32 if "f" in op.accepts else I64
    x, condition = given(0, (2,), dtype), given(1, (2,), BOOL)
    args = (condition, x, x) if name == "where" else (x,) * op.arity
    graph = graph_of(x, condition, Node(ir.Map(name), args, (2,), BOOL if op.compares else dtype))
    verify(graph)
    [result] = evaluate(graph, [np.ones(2, dtype.name), np.ones(2, bool)])
    assert (result.shape, result.dtype.name) == ((2,), graph.nodes[-1].dtype.name)


def test_the_evaluator_takes_sizes_from_symbols():
    size = Symbol("n")
    graph = graph_of(Node(ir.Iota(size - axes_of((size,))[0] // 2), (), (size,), I64))
    assert evaluate(graph, [], {size: 5})[0].tolist() == [5, 5, 4, 4, 3]


def test_writes_come_after_every_read_and_every_check():
    a, b, holds = given(0, (2,)), given(1, (2,)), given(2, (), BOOL)
    graph = graph_of(holds, b, a, checks=[Check(holds, 9)], writes=[Write(a, b), Write(b, a)])
    arrays = [np.zeros(2, np.float32), np.ones(2, np.float32)]
    with pytest.raises(CheckFailed) as failure:
        evaluate(graph, [*arrays, np.array(False)])
    assert (failure.value.label, arrays[0][0], arrays[1][0]) == (9, 0, 1)
    [result] = evaluate(graph, [*arrays, np.array(True)])
    assert (result[0], arrays[0][0], arrays[1][0]) == (0, 1, 0)
