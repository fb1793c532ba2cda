"""Integer arithmetic for sizes, strides and subscripts.

An index is a Python `int` or a `Formula`: a polynomial whose factors are size symbols, loop axes, and floor
quotients, remainders and maxima of other indices. Python's `+ - * // %` work on both and simplify as they go, using
the ranges of the axes, so that a chain of views collapses to plain strides wherever it can.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

Index: TypeAlias = "int | Formula"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_memoised = lru_cache(maxsize=1 << 14)


class Formula:
    """A sum of products of atoms. Equal formulas have equal keys, which also give them a stable order."""

    __slots__ = ("_hash", "key", "terms", "variables")

    terms: Terms
    variables: frozenset[Variable]

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [atom.key for atom in term[0]])))
        self.variables = frozenset().union(*[atom.variables for monomial in terms for atom in monomial])
        self._identify("+".join(f"{n}*" + "*".join([atom.key for atom in atoms]) for atoms, n in self.terms.items()))

    def _identify(self, key: str) -> None:
        self.key = key
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self.key == other.key)

    def __add__(self, other: Index) -> Index:
        return _add(self, other)

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _quotient(other, self)

    def __mod__(self, other: Index) -> Index:
        return _remainder(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _remainder(other, self)

    def __repr__(self) -> str:
        """The formula as a Python expression."""
        products = [
            "*".join(([str(n)] if n != 1 or not atoms else []) + [repr(atom) for atom in atoms])
            for atoms, n in self.terms.items()
        ]
        return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ")


class Atom(Formula):
    """A formula that is one indivisible factor."""

    __slots__ = ()

    def _become(self, key: str, variables: Iterable[Variable]) -> None:
        self._identify(key)
        self.terms = {(self,): 1}
        self.variables = frozenset(variables)


class Variable(Atom):
    __slots__ = ("name",)

    name: str

    def __repr__(self) -> str:
        return self.name


class Symbol(Variable):
    """An integer known only at run time. It is at least `least`, unless that is None; `hint` is a typical value."""

    __slots__ = ("hint", "least")

    def __init__(self, name: str, least: int | None = 1, hint: int = 64) -> None:
        self.name, self.least, self.hint = name, least, hint
        self._become(f"{name}>{least}~{hint}", [self])


class Axis(Variable):
    """A loop variable, from 0 up to but not including `extent`."""

    __slots__ = ("extent",)

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent = name, extent
        self._become(f"{name}<({key_of(extent)})", [self])


class Binary(Atom):
    __slots__ = ("left", "right")

    spelling: str

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right = left, right
        self._become(self.spelling.format(key_of(left), key_of(right)), variables(left) | variables(right))

    def __repr__(self) -> str:
        sides = (self.left, self.right)
        return self.spelling.format(*[side if isinstance(side, int | Atom) else f"({side})" for side in sides])

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        raise NotImplementedError


class Quotient(Binary):
    __slots__ = ()
    spelling = "({} // {})"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return left // right


class Remainder(Binary):
    __slots__ = ()
    spelling = "({} % {})"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return left % right


class Maximum(Binary):
    __slots__ = ()
    spelling = "max({}, {})"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return maximum(left, right)


def key_of(index: Index) -> str:
    return str(index) if isinstance(index, int) else index.key


def terms_of(index: Index) -> Terms:
    if isinstance(index, int):
        return {(): index} if index else {}
    return index.terms


def variables(index: Index) -> frozenset[Variable]:
    return frozenset() if isinstance(index, int) else index.variables


def symbols(indices: Iterable[Index]) -> list[Symbol]:
    """The symbols in the indices, those in the extents of their axes included, ordered by name."""
    found: set[Symbol] = set()
    for variable in frozenset().union(*map(variables, indices)):
        if isinstance(variable, Symbol):
            found.add(variable)
        elif isinstance(variable, Axis) and not isinstance(variable.extent, int):
            found.update(symbols([variable.extent]))
    return sorted(found, key=key_of)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def ceil_div(index: Index, divisor: Index) -> Index:
    return (index + divisor - 1) // divisor


def round_up(index: Index, multiple: int) -> Index:
    return ceil_div(index, multiple) * multiple


def maximum(left: Index, right: Index) -> Index:
    if never_negative(left - right):
        return left
    if never_negative(right - left):
        return right
    return Maximum(*sorted((left, right), key=key_of))


def minimum(left: Index, right: Index) -> Index:
    if never_negative(left - right):
        return right
    if never_negative(right - left):
        return left
    return left + right - maximum(left, right)


def substitute(index: Index, values: Mapping[Variable, Index]) -> Index:
    """Replaces variables, all at once."""
    if isinstance(index, int):
        return index
    if isinstance(index, Variable):
        return values.get(index, index)
    relevant = frozenset([(variable, values[variable]) for variable in index.variables if variable in values])
    return _substitute(index, relevant) if relevant else index


def estimate(index: Index) -> int:
    """The value of a size when each symbol is at its hint. For choosing between correct plans only."""
    if isinstance(index, int):
        return index
    value = substitute(index, {symbol: symbol.hint for symbol in symbols([index])})
    assert isinstance(value, int), f"{index} is not a size"
    return value


def stride_along(index: Index, axis: Axis) -> Index | None:
    """How far the index moves for each step of the axis, or None if that varies from step to step."""
    stride: Terms = {}
    for atoms, coefficient in terms_of(index).items():
        moving = [atom for atom in atoms if axis in atom.variables]
        if moving == [axis]:
            stride[tuple(atom for atom in atoms if atom != axis)] = coefficient
        elif moving:
            return None
    return from_terms(stride)


def dense_strides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


@_memoised
def flatten(subscripts: tuple[Index, ...], strides: tuple[Index, ...]) -> Index:
    """The offset of an element."""
    return _recombine(sum([subscript * stride for subscript, stride in zip(subscripts, strides, strict=True)]))


@_memoised
def unflatten(offset: Index, shape: tuple[Index, ...]) -> tuple[Index, ...]:
    """The subscripts of the element at an offset into a dense tensor that is not empty."""
    subscripts: list[Index] = []
    for dim, (size, stride) in enumerate(zip(shape, dense_strides(shape), strict=True)):
        outermost = all(outer == 1 for outer in shape[:dim])
        subscripts.append(0 if size == 1 else offset // stride if outermost else offset // stride % size)
    return tuple(subscripts)


def binaries(index: Index) -> Iterator[Binary]:
    """Every quotient, remainder and maximum in the index, nested ones included."""
    for atoms in terms_of(index):
        for atom in atoms:
            if isinstance(atom, Binary):
                yield atom
                yield from binaries(atom.left)
                yield from binaries(atom.right)


def from_terms(terms: Terms) -> Index:
    terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    if not terms:
        return 0
    if len(terms) == 1:
        [(atoms, coefficient)] = terms.items()
        if not atoms:
            return coefficient
        if len(atoms) == 1 and coefficient == 1:
            return atoms[0]
    return Formula(terms)


# Ranges


def never_negative(index: Index) -> bool:
    """Whether the index is provably at least zero, for every value of its variables."""
    return index >= 0 if isinstance(index, int) else _never_negative(index)


def bounds_of(index: Index) -> tuple[int | None, int | None]:
    """Numbers that the index is never below and never above, or None where there is none to be proved."""

    def followed(end: Index | None, upper: bool) -> int | None:
        if end is None or isinstance(end, int):
            return end
        return None if (further := _bound(end, upper)) == end else followed(further, upper)

    return followed(index, upper=False), followed(index, upper=True)


@_memoised
def _never_negative(index: Formula) -> bool:
    # A lower bound has fewer axes and quotients than its index, so following bounds ends at symbols alone.
    lowest = _bound(index, upper=False)
    if lowest is None or lowest != index:
        return lowest is not None and never_negative(lowest)
    shifted = substitute(index, {symbol: symbol + (symbol.least or 0) for symbol in symbols([index])})
    return all(coefficient >= 0 for coefficient in terms_of(shifted).values())


def _bound(index: Index, upper: bool) -> Index | None:
    """An index that is never above (or below) this one, found by moving one kind of atom to the end of its range."""
    atoms = [atom for monomial in terms_of(index) for atom in monomial]
    if any(isinstance(atom, Symbol) and atom.least is None for atom in atoms):
        return None
    movable = [atom for atom in atoms if not isinstance(atom, Symbol)]
    if not movable:
        return index
    # Axes go first: their extents may cancel against the sizes that remain.
    chosen = max(movable, key=lambda atom: (any(isinstance(v, Axis) for v in atom.variables), len(atom.key)))
    total: Index = 0
    for monomial, coefficient in terms_of(index).items():
        term: Index = coefficient
        for atom in monomial:
            if len(monomial) > 1 and not _is_natural(atom):
                return None
            end = _end_of_range(atom, upper == (coefficient > 0)) if atom == chosen else atom
            if end is None or (end != atom and monomial.count(atom) > 1 and not never_negative(end)):
                return None
            term = term * end
        total = total + term
    return total


def _is_natural(atom: Atom) -> bool:
    return (atom.least is not None and atom.least >= 0) if isinstance(atom, Symbol) else never_negative(atom)


def _end_of_range(atom: Atom, upper: bool) -> Index | None:
    if isinstance(atom, Axis):
        return atom.extent - 1 if upper else 0
    assert isinstance(atom, Binary)
    if isinstance(atom, Maximum):
        sides = sorted((atom.left, atom.right), key=lambda side: not isinstance(side, int))
        return None if upper else sides[0]
    if not never_negative(atom.right - 1):
        return None
    if isinstance(atom, Remainder):
        return atom.right - 1 if upper else 0
    if any(isinstance(variable, Axis) for variable in variables(atom.left)) and (end := _bound(atom.left, upper)):
        return end // atom.right
    if upper:
        return atom.left if never_negative(atom.left) else None
    return 1 if never_negative(atom.left - atom.right) else 0 if never_negative(atom.left) else None


# Simplification


@_memoised
def _add(left: Formula, right: Index) -> Index:
    if right == 0:
        return left
    terms = dict(left.terms)
    for atoms, coefficient in terms_of(right).items():
        terms[atoms] = terms.get(atoms, 0) + coefficient
    return from_terms(terms)


@_memoised
def _multiply(left: Formula, right: Index) -> Index:
    if right == 1:
        return left
    terms: Terms = {}
    for first, m in left.terms.items():
        for second, n in terms_of(right).items():
            atoms = tuple(sorted(first + second, key=key_of))
            terms[atoms] = terms.get(atoms, 0) + m * n
    return from_terms(terms)


@_memoised
def _substitute(index: Formula, pairs: frozenset[tuple[Variable, Index]]) -> Index:
    values = dict(pairs)
    if isinstance(index, Binary):
        return index.apply(substitute(index.left, values), substitute(index.right, values))
    total = sum([n * product([substitute(atom, values) for atom in atoms]) for atoms, n in index.terms.items()])
    return _recombine(total)


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Finds `whole` and `rest` with `index == whole * divisor + rest`, taking the terms that divide exactly."""
    leading, scale = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    whole: Terms = {}
    for atoms, coefficient in terms_of(index).items():
        remaining = list(atoms)
        for atom in leading:
            if atom in remaining:
                remaining.remove(atom)
        if len(remaining) + len(leading) == len(atoms) and (coefficient % scale == 0 or not atoms):
            whole[tuple(remaining)] = coefficient // scale
    multiples = from_terms(whole)
    rest = index - multiples * divisor
    if isinstance(divisor, Formula) and terms_of(rest).get((), 0) < 0 and _is_below(rest + divisor, divisor):
        return multiples - 1, rest + divisor  # counted from the end of a row
    return (multiples, rest) if len(terms_of(rest)) <= len(terms_of(index)) else (0, index)


def _is_below(index: Index, limit: Index) -> bool:
    return never_negative(index) and never_negative(limit - 1 - index)


def _split_common_factor(index: Index, divisor: Index) -> tuple[Index, Index, Index, Index] | None:
    """Finds a proper factor `f` of the divisor with `index == high * f + low` and `0 <= low < f`.

    Returns `high`, `low`, `f` and the divisor's other factor.
    """
    if len(terms_of(divisor)) != 1:
        return None
    [(divisor_atoms, scale)] = terms_of(divisor).items()
    for atoms, coefficient in terms_of(index).items():
        factor = math.gcd(coefficient, scale) * product(dict.fromkeys(a for a in divisor_atoms if a in atoms))
        if factor not in (1, divisor):
            high, low = _split_multiples(index, factor)
            if _is_below(low, factor):
                return high, low, factor, _split_multiples(divisor, factor)[0]
    return None


@_memoised
def _quotient(index: Index, divisor: Index) -> Index:
    if divisor == 0:
        raise ZeroDivisionError("an index is divided by zero")
    whole, rest = _split_multiples(index, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return whole
    if isinstance(rest, int) and isinstance(divisor, int):
        return whole + rest // divisor
    if never_negative(divisor):
        if isinstance(rest, Quotient) and never_negative(rest.right):
            return whole + rest.left // (rest.right * divisor)
        if isinstance(rest, Remainder) and never_negative(rest.right):
            times, extra = _split_multiples(rest.right, divisor)
            if extra == 0:
                return whole + rest.left // divisor % times
        if split := _split_common_factor(rest, divisor):
            high, _, _, cofactor = split
            return whole + high // cofactor
    if never_negative(index) and not never_negative(rest):
        return Quotient(index, divisor)  # a dividend that is never negative divides faster
    return whole + Quotient(rest, divisor)


@_memoised
def _remainder(index: Index, divisor: Index) -> Index:
    if divisor == 0:
        raise ZeroDivisionError("an index is divided by zero")
    _, rest = _split_multiples(index, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return rest
    if isinstance(rest, int) and isinstance(divisor, int):
        return rest % divisor
    if never_negative(divisor):
        if isinstance(rest, Remainder) and _split_multiples(rest.right, divisor)[1] == 0:
            return rest.left % divisor
        if split := _split_common_factor(rest, divisor):
            high, low, factor, cofactor = split
            return high % cofactor * factor + low
    return Remainder(rest, divisor)


@_memoised
def _recombine(index: Index) -> Index:
    """Undoes a split into quotient and remainder: `(a // n) * n + a % n` is `a`."""
    count = sum(1 for _ in binaries(index))
    if count < 2:
        return index
    for atoms, coefficient in terms_of(index).items():
        for position, atom in enumerate(atoms):
            if not isinstance(atom, Remainder):
                continue
            scale = from_terms({atoms[:position] + atoms[position + 1 :]: coefficient})
            for spelled_out in _other_spellings(atom, index):
                candidate = index + scale * (spelled_out - atom)
                if sum(1 for _ in binaries(candidate)) < count:
                    return _recombine(candidate)
    return index


def _other_spellings(remainder: Remainder, context: Index) -> Iterator[Index]:
    quotient = remainder.left // remainder.right
    yield remainder.left - quotient * remainder.right
    for other in binaries(context):
        if isinstance(other, Remainder) and other.left == quotient and never_negative(other.right):
            yield remainder.left % (remainder.right * other.right) - other * remainder.right
