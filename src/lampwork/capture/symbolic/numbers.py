"""Symbolic numbers, and the facts about them that a call relied on.

In interpreted code a symbolic number is a subclass of int or float with its present value, so that code which we
can't see into still computes the right answer with it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lampwork import logs
from lampwork.capture.symbolic import widths
from lampwork.capture.symbolic.equations import progression, respelled, shorter_spelling
from lampwork.graph.late_numbers import CALCULATED, GIVEN, is_from_data, is_late
from lampwork.graph.shape_rules import ShapeEnv, assume
from lampwork.ir import index
from lampwork.ir.index import Formula, Index, Symbol
from lampwork.program.numbers import FUNCTIONS


class Sized(int):
    formula: Formula

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Varying(float):
    name: str  # the variable that holds it in the guards

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


TRACKED = frozenset([Sized, Varying])


@dataclass(frozen=True, slots=True)
class Fact:
    """`formula`, compared with zero, gives true."""

    formula: Formula
    relation: str  # ">=", "==" or "!="


@dataclass(frozen=True, slots=True, eq=False)
class Computation:
    """A step that the guards repeat in Python. Its result gets a name, or else must be `expected`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    name: str | None
    expected: Any


class Place(NamedTuple):
    line: str
    site: Any  # the interpreter's instruction, where a call can be cut if a check keeps failing


def plain(number: Any) -> Any:
    return int(number) if type(number) is Sized else float(number) if type(number) is Varying else number


def formula_of(number: Any) -> Index:
    return number.formula if type(number) is Sized else int(number)


def _identity(number: Any) -> Any:
    if type(number) in TRACKED:
        return number.formula if type(number) is Sized else number.name
    return type(number), repr(number)


def same_float(left: float, right: float) -> bool:
    return left.hex() == right.hex()


_FORMULAS: dict[str, Callable[..., Index]] = {
    **{f"__{name}__": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **dict.fromkeys(["__int__", "__index__", "__pos__", "__trunc__", "__floor__", "__ceil__"], lambda size: size),
}
_COMPARISONS = frozenset(["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"])


def spelling_of(step: Computation) -> tuple[str, tuple[Any, ...]]:
    """The name that a program would know its function by, and the operands in that one's order."""
    name = step.function.__name__.strip("_")
    is_reflected = name not in FUNCTIONS and name.startswith("r") and name[1:] in FUNCTIONS
    return (name[1:], step.arguments[::-1]) if is_reflected else (name, step.arguments)


def is_late_number(number: Any) -> bool:
    return is_late(number.formula) if type(number) is Sized else type(number) is Varying and number.name[0] != GIVEN


def _suits_a_program(step: Computation) -> bool:
    """A power of integers may become a float or grow without limit, and a program tests for neither."""
    name = spelling_of(step)[0]
    is_unsafe = name in ("pow", "lshift") and type(step.expected) is int
    return name in FUNCTIONS and not is_unsafe and all(isinstance(n, int | float) for n in step.arguments)


def _age(symbol: Symbol) -> int:
    return int(symbol.name[1:])


def _proved_positive(fact: Fact) -> Symbol | None:
    """The size that depends on data which the fact keeps from being zero, if there is one."""
    [symbol, *others] = index.symbols([fact.formula])
    if others or symbol.least != 0 or not is_from_data(symbol):
        return None
    if any(index.binaries(fact.formula)):
        return None
    at_zero = index.terms_of(fact.formula).get((), 0)
    return symbol if {">=": at_zero < 0, "!=": at_zero == 0, "==": False}[fact.relation] else None


class Numbers(ShapeEnv):
    def __init__(self, where: Callable[[], Place] = lambda: Place("", None)) -> None:
        self.values: dict[Any, Index] = {}  # of each symbol, in this call
        self.steps: dict[Fact | Computation | int, Fact | Computation] = {}  # in order, and each fact only once
        # Those that need a late number, so that the program takes them instead of the guards. Each with its line.
        self.late_steps: dict[Fact | Computation, Place] = {}
        self.settled: dict[Any, Index] = {}  # late symbols that have turned out to be constants
        self.unasked: list[Fact | None] | None = None  # see `leaves_unasked`
        self.before_fixing: Callable[[Index | None], None] | None = None  # it may raise to keep C++ from doing so
        self.keeps_changing: Callable[[int], bool] = lambda value: False  # is asked of each symbolic setting
        self.on_fact: Callable[[Fact], None] = lambda fact: None  # is told each new one that the guards will test
        self.fixed_by_derivatives: dict[Any, Any] = {}  # by line and operator, what its derivative had to assume
        self._where = where
        self.replacements: dict[Any, Index] = {}  # symbols that a fact has made redundant
        self._spellings: dict[Any, Index] = {}  # likewise for quotients
        self._least: dict[Index, int] = {}  # the lower bounds that facts give to formulas without a constant term
        self._tighter: dict[Any, Index] = {}
        self._count = 0
        self._named: dict[Index, Index] = {}  # the symbol that kernels get for a formula that is too wide for them
        self._evaluated: dict[Formula, int] = {}
        self._computed: dict[Any, Any] = {}  # the results so far, by function and arguments

    @property
    def given(self) -> list[Symbol]:
        """The symbols that have values before the program runs."""
        return [symbol for symbol in self.values if not is_late(symbol)]

    def new_name(self, kind: str = GIVEN) -> str:
        self._count += 1
        return f"{kind}{self._count - 1}"

    def new_symbol(self, value: int, least: int | None, typical: int, kind: str = GIVEN) -> Symbol:
        # A power of two, so that a process that meets other sizes first still finds its program in the cache.
        symbol = Symbol(self.new_name(kind), least, min(1 << max(typical - 1, 0).bit_length(), widths.LIMIT))
        self.values[symbol] = value
        return symbol

    def new_number(self, value: Any, kind: str = GIVEN) -> Any:
        if type(value) is int:
            return self.number(self.new_symbol(value, 0 if value >= 0 else None, abs(value), kind))
        number = Varying(value)
        number.name = self.new_name(kind)
        return number

    def usual_value(self, size: Index) -> int:
        if not is_from_data(size := self.simplify(size)):
            return self.value(size)
        usual = {symbol: 1009 + 2 * _age(symbol) for symbol in index.symbols([size]) if is_from_data(symbol)}
        return self.value(index.substitute(size, usual))  # type: ignore[arg-type]

    def value(self, size: Any) -> int:
        if not isinstance(size, Formula):
            return int(size)
        if size not in self._evaluated:
            self._evaluated[size] = int(index.substitute(size, self.values))  # type: ignore[arg-type]
        return self._evaluated[size]

    def simplify(self, size: Index) -> Index:
        size = index.substitute(size, self.replacements) if self.replacements else size
        size = respelled(size, self._spellings) if self._spellings else size
        return index.substitute(size, self._tighter) if self._tighter else size

    def as_defined(self, size: Index) -> Index:
        """Like `simplify`, but it keeps each late symbol that the program gives a value, for the checks on those."""
        given = {symbol: other for symbol, other in self.replacements.items() if not is_late(symbol)}
        return index.substitute(index.substitute(size, given | self.settled), self._tighter)

    def settle(self, symbol: Index) -> None:
        self.pin(symbol)
        self.settled[symbol] = self.values[symbol]

    def can_simplify(self) -> bool:
        return bool(self.replacements or self._spellings or self._tighter)

    def number(self, size: Index) -> int:
        """The object that stands for a formula in interpreted code."""
        if isinstance(size := self.simplify(size), int):
            return size
        number = Sized(self.value(size))
        number.formula = size
        return number

    # Facts

    def outcome(self, relation: str, left: Index, right: Index) -> tuple[bool, Fact | None]:
        """The result of a comparison in this call, and the fact that keeps it so, unless it always is."""
        difference = self.simplify(left - right)
        if relation in ("eq", "ne"):
            is_equal = self.value(difference) == 0
            is_certain = isinstance(difference, int) or any(map(self._is_natural, (difference - 1, -difference - 1)))
            fact = None if is_certain else Fact(difference, "==" if is_equal else "!=")  # type: ignore[arg-type]
            return is_equal == (relation == "eq"), fact
        slack = {"ge": difference, "gt": difference - 1, "le": -difference, "lt": -difference - 1}[relation]
        holds = self.value(slack) >= 0
        slack = slack if holds else -slack - 1
        return holds, None if isinstance(slack, int) or self._is_natural(slack) else Fact(slack, ">=")

    def _is_natural(self, size: Index) -> bool:
        constant = index.terms_of(size).get((), 0)
        return self._least.get(size - constant, -constant - 1) >= -constant or index.never_negative(size)

    def test(self, relation: str, left: Index, right: Index) -> bool:
        """Compares two sizes, and guards the result."""
        if type(left) is int and type(right) is int:
            return bool(getattr(operator, relation)(left, right))
        holds, fact = self.outcome(relation, left, right)
        if fact is not None:
            self.rely_on(fact)
        return holds

    def leaves_unasked(self, facts: Sequence[Fact], is_true_now: bool) -> bool:
        """Whether to give the general answer to a question about data, where that costs no more than a copy.

        `unasked` gains the facts that would make it the true answer, or None if it isn't that even now.
        """
        if self.unasked is None or not any(is_from_data(fact.formula) for fact in facts):
            return False
        self.unasked += facts if is_true_now else [None]
        return True

    def test_layout(self, relation: str, left: Index, right: Index) -> bool:
        """Like `test`, for a question whose answer only decides whether a tensor is copied."""
        holds, fact = self.outcome(relation, left, right)
        usual = bool(getattr(operator, relation)(self.usual_value(left), self.usual_value(right)))
        return usual if fact and self.leaves_unasked([fact], holds == usual) else self.test(relation, left, right)

    def rely_on(self, fact: Fact) -> None:
        if fact not in self.steps and fact not in self.late_steps:
            if is_late(fact.formula):
                self.late_steps[fact] = self._where()
            else:
                self.steps[fact] = fact
                self.on_fact(fact)
            if fact.relation == ">=":
                bound = -fact.formula.terms.get((), 0)
                self._least[fact.formula + bound] = max(bound, self._least.get(fact.formula + bound, bound))
            elif fact.relation == "==":
                self._eliminate(self.simplify(fact.formula))

    def _eliminate(self, zero: Index) -> None:
        """Solves an equation for one of its symbols, so that the compiler sees equal sizes as equal."""
        solutions: list[tuple[Symbol, Index]] = []
        late = [*filter(is_late, index.symbols([zero]))]
        # Only the newest of the late symbols can go, as the others are in use before it has a value.
        for symbol in [max(late, key=_age)] if late else index.symbols([zero]):
            slope = index.terms_of(zero).get((symbol,), 0)
            rest = zero - symbol * slope
            if slope and isinstance(rest, int):
                solutions.append((symbol, self.values[symbol]))
            elif abs(slope) == 1 and symbol not in index.variables(rest) and not widths.is_wide(rest, self.value):
                solutions.append((symbol, rest * -slope))
        if solutions:
            # Best is to lose no lower bound, and next to lose the newer symbol.
            symbol, solution = max(
                solutions, key=lambda s: (index.never_negative(s[1] - (s[0].least or 0)), _age(s[0]))
            )
            if isinstance(solution, int) and not is_late(symbol):
                logs.recompiles.info("%s is fixed to %d at %s", symbol, solution, self._where().line)
            self._replace(symbol, solution)
        elif not late and not self._divide(zero) and (found := shorter_spelling(zero)):
            self._spellings = {atom: respelled(size, dict([found])) for atom, size in self._spellings.items()}
            self._spellings.update([found])

    def _replace(self, symbol: Symbol, solution: Index) -> None:
        change: Any = {symbol: solution}
        self.replacements = {old: index.substitute(new, change) for old, new in self.replacements.items()} | change
        spellings = [[index.substitute(side, change) for side in pair] for pair in self._spellings.items()]
        self._spellings = dict(filter(None, [shorter_spelling(old - new) for old, new in spellings]))
        self._keep_narrow(widths.inner_parts(solution))

    def _divide(self, zero: Index) -> bool:
        """Writes a size that must be a multiple of 8 as `8 * s`, so that halving it takes no division."""
        found = index.symbols([zero])
        if len(found) != 1 or not found[0].least or not (solutions := progression(zero, found[0])):
            return False
        [symbol], (step, remainder) = found, solutions
        if (value := self.value(symbol) // step) < 1:
            return False
        self.test("ge", symbol, step)
        part = self.new_symbol(value, 1, symbol.hint // step)
        self._add(Computation(int.__floordiv__, (self.number(symbol), step), part.name, self.number(part)))
        self._replace(symbol, part * step + remainder)
        return True

    def tighten(self, symbols: list[Symbol]) -> list[Symbol]:
        """Once the guards are made, gives symbols the lower bounds that the facts prove, as lowering needs some."""
        tighter: dict[Any, Index] = {}
        for symbol in symbols:
            if (symbol.least or 0) < (least := min(self._least.get(symbol, 0), 2)):
                tighter[symbol] = bounded = Symbol(symbol.name, least, symbol.hint)
                self.values[bounded] = self.values[symbol]
        for fact in self.late_steps:
            if isinstance(fact, Fact) and (count := _proved_positive(fact)):
                tighter[count] = bounded = Symbol(count.name, 1, count.hint)
                self.values[bounded] = self.values[count]
        self._tighter = tighter
        return [tighter.get(symbol, symbol) for symbol in symbols]  # type: ignore[misc]

    def pin_settings(self, *numbers: Index) -> None:
        symbolic = [number for number in map(self.simplify, numbers) if not isinstance(number, int)]
        assume(not any(self.keeps_changing(self.value(number)) for number in symbolic))
        self.pin(*symbolic)

    def pin(self, *sizes: Index) -> None:
        """Gives up following these sizes: every symbol in them must keep its present value."""
        for symbol in index.symbols(map(self.simplify, sizes)):
            self.test("eq", symbol, self.values[symbol])

    def fix(self, number: Any) -> Any:
        """The plain value of a number, which from now on is guarded."""
        if type(number) is Sized:
            self.test("eq", number.formula, int(number))
        elif type(number) is Varying:
            self._add(Computation(same_float, (number, float(number)), None, True))
        return plain(number)

    def for_kernels(self, number: Sized) -> Index:
        """A formula that gives the number in 64-bit arithmetic too, for as long as the guards hold."""
        size = self.simplify(number.formula)
        if abs(int(number)) >= widths.LIMIT:
            return int(self.fix(number))
        if widths.is_wide(size, self.value):  # so the guards work it out, with Python's integers
            if size not in self._named:
                self._named[size] = self.compute(int, number).formula
            size = self.simplify(self._named[size])
        self._keep_narrow([size, *widths.inner_parts(size)])
        return size

    def _keep_narrow(self, sizes: list[Index]) -> None:
        for size in filter(widths.may_overflow, sizes):
            self.test("lt", size, widths.LIMIT)
            self.test("gt", size, -widths.LIMIT)

    # Arithmetic

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Applies a method of int or float, or any other pure function of numbers, some of them symbolic."""
        try:
            result = function(*map(plain, args))
        except Exception:
            for argument in args:
                self.fix(argument)
            raise
        if result is NotImplemented or TRACKED.isdisjoint(map(type, args)):
            return result
        if (
            getattr(function, "__objclass__", None) is int
            and (size := self._follow(function.__name__, args)) is not None
        ):
            return size
        kind = CALCULATED if any(map(is_late_number, args)) else GIVEN
        if kind == CALCULATED and not _suits_a_program(Computation(function, args, None, result)):
            for argument in args:
                self.fix(argument)
            return result
        if kind == CALCULATED:  # a program gets no float from the guards
            args = tuple([self.fix(n) if type(n) is Varying and not is_late_number(n) else n for n in args])
        key = (function, *[_identity(argument) for argument in args])
        if key in self._computed:  # an optimizer works out the same numbers for each weight
            return self._computed[key]
        if type(result) is bool:
            self._add(Computation(function, args, None, result))
            self._computed[key] = result
        elif type(result) is float or (type(result) is int and function.__name__ != "__hash__"):
            result = self._computed[key] = self.new_number(result, kind)
            name = result.name if type(result) is Varying else result.formula.name
            self._add(Computation(function, args, name, result))
            if kind == CALCULATED and type(result) is Sized and result.formula.least == 0:  # type: ignore[attr-defined]
                self.rely_on(Fact(result.formula, ">="))
        else:
            for argument in args:
                self.fix(argument)
        return result

    def _follow(self, name: str, args: tuple[Any, ...]) -> Any:
        if not all(isinstance(argument, int) for argument in args):
            return None
        sizes = [formula_of(argument) for argument in args]
        if f"__{name[3:]}" in _FORMULAS and name.startswith("__r"):
            name, sizes = f"__{name[3:]}", sizes[::-1]
        if name in _COMPARISONS:
            return self.test(name.strip("_"), *sizes)
        if name == "__bool__":
            return self.test("ne", sizes[0], 0)
        if name in ("__floordiv__", "__mod__") and not self.test("gt", sizes[1], 0):
            return None
        return self.number(_FORMULAS[name](*sizes)) if name in _FORMULAS else None

    def _add(self, computation: Computation) -> None:
        if any(map(is_late_number, computation.arguments)):
            self.late_steps[computation] = self._where()
        else:
            self.steps[len(self.steps)] = computation
