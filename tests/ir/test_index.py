"""Index arithmetic against Python's integers, on random expressions."""

import math
import operator
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from lampwork.ir import index as ix
from lampwork.ir.index import Axis, Maximum, Quotient, Remainder, Symbol, Variable

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
thoroughly = settings(max_examples=EXAMPLES or 250, derandomize=not EXAMPLES, deadline=None, database=None)
# One seed stands for many expressions, which is a hundred times quicker than drawing each choice from Hypothesis.
seeded = given(st.randoms(use_true_random=True))

N, M, EMPTY, BIG, SIGNED = Symbol("n"), Symbol("m", 2), Symbol("e", 0), Symbol("b", 5), Symbol("s", None)
ABOVE_MINUS_3 = Symbol("t", -3)
SYMBOLS = [N, M, EMPTY, BIG, SIGNED, ABOVE_MINUS_3]
EXTENTS = [2, 3, 4, 6, 12, 24, N, M, EMPTY, N * M, 4 * N, N + 1, BIG - 2, (BIG + 1) // 2, ix.minimum(N, 4), N % 3 + 1]
ON_INTEGERS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": max,
    "min": min,
}
ON_INDICES = {**ON_INTEGERS, "max": ix.maximum, "min": ix.minimum}


def value_of(index, values):
    """Reads a formula with none of the simplifier's help."""
    if isinstance(index, int):
        return index
    if isinstance(index, Variable):
        return values[index]
    if function := {Quotient: operator.floordiv, Remainder: operator.mod, Maximum: max}.get(type(index)):
        return function(value_of(index.left, values), value_of(index.right, values))
    return sum(n * math.prod(value_of(atom, values) for atom in atoms) for atoms, n in index.terms.items())


def fold(tree, operations, leaf):
    if isinstance(tree, tuple):
        return operations[tree[0]](fold(tree[1], operations, leaf), fold(tree[2], operations, leaf))
    return leaf(tree)


def simplified(tree):
    return fold(tree, ON_INDICES, lambda index: index)


def meaning(tree, values):
    """None if it divides by zero."""
    try:
        return fold(tree, ON_INTEGERS, lambda index: value_of(index, values))
    except ZeroDivisionError:
        return None


def random_axes(random):
    return [Axis(name, random.choice(EXTENTS)) for name in "ijk"]


def random_tree(random, leaves, depth):
    if depth == 0 or random.random() < 0.15:
        return random.choice(leaves if random.random() < 0.7 else [-5, -2, -1, 0, 1, 2, 3, 4, 6, 12])
    name = random.choice([*ON_INTEGERS, "+", "+", "*", "//", "%"])
    if name in ("*", "//", "%") and random.random() < 0.7:
        right = random.choice([*EXTENTS, 2, 3, 4, -1, -2])
    else:
        right = random_tree(random, leaves, random.randrange(depth))
    return name, random_tree(random, leaves, depth - 1), right


def assignments(random, axes, count=12):
    """Values for every variable, often at the ends of their ranges."""
    for _ in range(count):
        values = {s: (-6 if s.least is None else s.least) + random.choice([0, 0, 1, 2, 3, 7, 12]) for s in SYMBOLS}
        extents = [value_of(axis.extent, values) for axis in axes]
        if all(extent > 0 for extent in extents):
            yield values | {a: random.choice([0, n - 1, random.randrange(n)]) for a, n in zip(axes, extents)}


def cases(random, count=8):
    """A tree, its formula, its axes, and the points at which it is defined with its value there."""
    for _ in range(count):
        axes = random_axes(random)
        tree = random_tree(random, axes * 2 + random.sample(SYMBOLS, 2), random.randint(1, 4))
        points = [(values, meaning(tree, values)) for values in assignments(random, axes)]
        if points := [point for point in points if point[1] is not None]:
            yield tree, simplified(tree), axes, points


@thoroughly
@seeded
def test_simplifying_keeps_the_value(random):
    for tree, formula, _, points in cases(random):
        for values, expected in points:
            assert value_of(formula, values) == expected, (tree, formula, values)
            assert eval(repr(formula), {v.name: n for v, n in values.items()}) == expected, (formula, values)


@thoroughly
@seeded
def test_never_negative_tells_the_truth(random):
    for _, formula, _, points in cases(random):
        found = [value for _, value in points]
        assert not ix.never_negative(formula - min(found) - 1), (formula, points)
        assert not ix.never_negative(max(found) - 1 - formula), (formula, points)


@thoroughly
@seeded
def test_substituting_keeps_the_value(random):
    for tree, formula, axes, points in cases(random, 4):
        for values, expected in points[:3]:
            assert ix.substitute(formula, values) == expected, (formula, values)
        inner_axes = random_axes(random)
        trees = {axis: ("%", random_tree(random, inner_axes, 2), axis.extent) for axis in axes}
        for values in assignments(random, inner_axes, 4):
            outer = values | {axis: meaning(inner, values) for axis, inner in trees.items()}
            if None not in outer.values() and (expected := meaning(tree, outer)) is not None:
                replaced = ix.substitute(formula, {axis: simplified(inner) for axis, inner in trees.items()})
                assert value_of(replaced, values) == expected, (formula, trees, values)


@thoroughly
@seeded
def test_a_stride_holds_at_every_step(random):
    for tree, formula, axes, points in cases(random):
        for axis in axes:
            if (stride := ix.stride_along(formula, axis)) is None:
                continue
            for values, here in points:
                if (start := meaning(tree, values | {axis: 0})) is not None:
                    assert here == start + values[axis] * value_of(stride, values), (formula, axis, values)


def random_regrouping(random, factors):
    factors, shape = random.sample(factors, len(factors)), [1]
    for factor in factors:
        shape = [*shape, factor] if random.random() < 0.6 else [*shape[:-1], shape[-1] * factor]
    return tuple(shape)


@thoroughly
@seeded
def test_chains_of_reshapes_and_permutations_reach_the_same_element(random):
    factors = random.choices([2, 2, 3, 4, 5, N, M, EMPTY, N + 1, (BIG + 1) // 2], k=random.randint(1, 5))
    shape = random_regrouping(random, factors)
    axes = [Axis(f"d{dim}", size) for dim, size in enumerate(shape)]
    subscripts = tuple(axes)
    points = [(values, [values[axis] for axis in axes]) for values in assignments(random, axes)]
    for _ in range(random.randint(1, 3)):
        order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.6 else range(len(shape))
        permuted, shape = tuple(shape[dim] for dim in order), random_regrouping(random, factors)
        offset = ix.flatten(tuple(subscripts[dim] for dim in order), ix.dense_strides(permuted))
        subscripts = ix.unflatten(offset, shape)
        for values, position in points:
            flat = 0
            for dim, size in zip(order, permuted):
                flat = flat * value_of(size, values) + position[dim]
            position.clear()
            for size in reversed(shape):
                flat, subscript = divmod(flat, value_of(size, values))
                position.insert(0, subscript)
            assert [value_of(subscript, values) for subscript in subscripts] == position, (subscripts, values)


def test_a_reshape_and_its_inverse_leave_plain_strides():
    for shape in [(2, 3, 4), (N, 12, 64), (N, M, 4)]:
        offset = Axis("i", ix.product(shape))
        assert ix.flatten(ix.unflatten(offset, shape), ix.dense_strides(shape)) == offset
        axes = tuple(Axis(f"d{dim}", size) for dim, size in enumerate(shape))
        assert ix.unflatten(ix.flatten(axes, ix.dense_strides(shape)), shape) == axes


def test_a_negative_divisor_leaves_no_constant_unfolded():
    i = Axis("i", 9)
    assert (2 * i - 5) // -2 == 2 - i
    assert (2 * i - 5) % -2 == -1
