"""A program being written. Each statement is run in eager at once, at every set of sizes, and kept if valid."""

import math

import torch

from fuzz.program import NAMESPACE, Freedom, Input, Statement, make_input

FLOATS = ["float32"] * 9 + ["float64", "float16", "bfloat16"]
INTEGERS = ["int64"] * 3 + ["int32", "int16", "int8", "uint8"]
# On both sides of every vector width and tile size.
SIZES = [1, 1, 2, 2, 3, 3, *range(4, 10), 12, 13, 15, 16, 17, 24, 31, 32, 33, 47, 49, 64, 65, 97, 130, 257, 400, 1030]
MOST_ELEMENTS = 150_000


class Unsuitable(Exception):
    """A rule does not apply to the operands that it drew."""


class Draft:
    """A size is a tuple of integers, one for each set of sizes."""

    def __init__(self, random, size_sets):
        self.random = random
        self.scopes = [dict(NAMESPACE) for _ in range(size_sets)]
        self.inputs, self.statements, self.names = [], [], []
        self.main_float = random.choice(FLOATS)
        self.values = random.choice([["normal"], ["normal", "quarters"], ["quarters"], ["normal", "special"]])

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def fixed(self, size):
        return (size,) * len(self.scopes)

    def size(self, most=2000):
        choices = [size for size in SIZES if size <= most] + [0] * self.chance(0.1)
        if self.chance(0.5):
            return self.fixed(self.random.choice(choices))
        return tuple(self.random.choice(choices) for _ in self.scopes)

    def random_shape(self, rank):
        shape, room = [], self.one_of(300, 5000, 5000, MOST_ELEMENTS)
        for left in range(rank, 0, -1):
            shape.append(self.size(max(3, room // 3 ** (left - 1))))
            room //= max(*shape[-1], 1)
        return self.random.sample(shape, rank)

    def tensor(self, name):
        return self.scopes[0][name]

    def rank(self, name):
        return self.tensor(name).dim()

    def dtype(self, name):
        return str(self.tensor(name).dtype).removeprefix("torch.")

    def shape(self, name):
        return list(zip(*[scope[name].shape for scope in self.scopes]))

    def dim(self, name):
        return self.random.randrange(self.rank(name))

    def random_dtype(self, kinds):
        choices = {"f": [self.main_float] * 7 + [self.random.choice(FLOATS)], "i": [self.random.choice(INTEGERS)]}
        return self.random.choice([dtype for kind in kinds for dtype in choices.get(kind, ["bool"])])

    def new_input(self, shape, dtype, finite=False, scale=1.0):
        shapes = tuple(tuple(size[number] for size in shape) for number in range(len(self.scopes)))
        if max(map(math.prod, shapes)) > 4 * MOST_ELEMENTS:
            raise Unsuitable
        spec = Input(
            name=f"x{len(self.inputs)}",
            dtype=dtype,
            shapes=shapes,
            values=self.values[0] if finite else self.random.choice(self.values),
            order=tuple(self.random.sample(range(len(shape)), len(shape))) if self.chance(0.2) else None,
            step=2 if self.chance(0.07) else 1,
            gap=3 if self.chance(0.07) else 0,
            scale=scale,
        )
        self.inputs.append(spec)
        for number, scope in enumerate(self.scopes):
            scope[spec.name], _ = make_input(spec, number, torch.Generator().manual_seed(0))
        return spec.name

    def matching(self, kinds, test):
        def kind(tensor):
            return "b" if tensor.dtype == torch.bool else "f" if tensor.is_floating_point() else "i"

        return [name for name in self.names if kind(self.tensor(name)) in kinds and test(name)]

    def pick(self, kinds="fib", ranks=range(6)):
        """Mostly the latest value that fits, so that statements chain and fuse. Kinds are float, integer and bool."""
        if (found := self.matching(kinds, lambda name: self.rank(name) in ranks)) and self.chance(0.95):
            return found[-1] if self.chance(0.65) else self.random.choice(found)
        rank = self.random.choice([rank for rank in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if rank in ranks])
        return self.new_input(self.random_shape(rank), self.random_dtype(kinds))

    def shaped(self, shape, dtype):
        """A value of just this shape and type."""
        found = self.matching("fib", lambda name: self.shape(name) == shape and self.dtype(name) == dtype)
        return self.random.choice(found) if found and self.chance(0.7) else self.new_input(shape, dtype)

    def partner(self, name, kinds="fib"):
        """A value that broadcasts with this one."""
        shape, one = self.shape(name), self.fixed(1)

        def fits(other):
            return all(a == b or one in (a, b) for a, b in zip(shape[::-1], self.shape(other)[::-1]))

        if (found := self.matching(kinds, fits)) and self.chance(0.6):
            return self.random.choice(found)
        if self.chance(0.5):
            shape = [one if self.chance(0.3) else size for size in shape[self.random.randint(0, len(shape)) :]]
        alike = self.matching(kinds, lambda other: other == name) and self.chance(0.8)
        return self.new_input(shape, self.dtype(name) if alike else self.random_dtype(kinds))

    def emit(self, expression, freedom=Freedom.NONE, writes=False):
        statement = Statement(f"v{len(self.statements)}", expression, freedom, writes)
        try:
            results = [eval(expression, scope) for scope in self.scopes]
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
            raise Unsuitable from error
        if any(result.numel() > 2 * MOST_ELEMENTS or result.dim() != results[0].dim() for result in results):
            raise Unsuitable
        for scope, result in zip(self.scopes, results):
            scope[statement.target] = result
        self.statements.append(statement)
        self.names += [name for name in statement.operands if name not in self.names] + [statement.target]
        return statement.target
