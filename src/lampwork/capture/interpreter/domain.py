"""The interpreter's one link to the objects that it knows nothing of."""

from __future__ import annotations

import types
from collections.abc import Container, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lampwork.capture.interpreter.models import Model
from lampwork.capture.interpreter.sources import MISSING, Source


class LoopRoller:
    """What records many laps of a loop as one. This one never does."""

    def is_rolling(self, counter: Any) -> bool:
        """Whether it has taken the counter's loop on to its last lap, or still may."""
        return False

    def counted_length(self, sequence: Any) -> int | None:
        """The length of one of the domain's objects, if a loop had better index that than iterate over it."""
        return None


class Domain:
    """What the interpreter is told about foreign objects, such as tensors. This one knows of none."""

    atom_types: frozenset[type] = frozenset()  # immutable values, compared by equality
    tuple_types: frozenset[type] = frozenset()  # C subclasses of tuple that hold nothing else
    number_types: frozenset[type] = frozenset()  # subclasses of int, float and str, for values that are followed
    models: Mapping[int, Model] = {}  # by the id of the function that each stands for
    package = ""  # the library whose objects these are
    rolls_loops = False  # it may record many laps of a loop over a counter as one
    roller: Any = LoopRoller()
    strangers: Container[int] = ()  # the ids of old objects that look like the domain's, but that it can't follow
    work: Sized = ()  # it grows as the domain records

    def adopt(self, value: Any, source: Source) -> bool:
        """Sees each old object as it is first read. True means that the domain guards it, type and all."""
        return False

    def follow(self, value: Any, source: Source, is_changing: bool = False) -> Any:
        """Sees each int, float and str that is read on its own. Gives one of `number_types`, or None to guard it."""
        return None

    def is_changing(self, value: Any, source: Source) -> bool:
        """Whether the place held another value in an earlier call."""
        return False

    def compute(self, function: Any, *args: Any) -> Any:
        """Applies a pure function to numbers, some of which the domain follows."""
        return function(*args)

    def fix(self, value: Any) -> Any:
        """Guards the followed numbers in a value, which is about to be used unseen, and gives it with plain ones."""
        return value

    def places(self, indexed: Any, bounds: tuple[Any, ...]) -> Any:
        """What indexes that object as `range(*bounds)` would, without fixing the bounds. None if there is nothing."""
        return None

    def is_leaf(self, value: Any) -> bool:
        """Whether the domain sees whatever C code does with this object."""
        return False

    def would_look_at_a_stranger(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        return False

    def form_of(self, value: Any) -> Any:
        """It is equal for two values if one version would serve both."""
        return id(value)

    def are_aliases(self, first: Any, second: Any) -> bool:
        """Whether two objects are the domain's, and share their memory."""
        return False

    def snapshot(self, value: Any) -> Any:
        """A copy of one of the domain's objects that prints like it, or MISSING."""
        return MISSING

    def model_for(self, function: Any) -> Model | None:
        """The model of a C function that has none in the tables."""
        return None

    def read_attribute(self, descriptor: Any, owner: Any) -> Any:
        """The value of a foreign C-level attribute, or MISSING if it isn't one that the domain can follow."""
        return MISSING

    def obstacle(self, function: types.FunctionType) -> str | None:
        """Why a Python function must not be interpreted, if so."""
        return None

    def where(self) -> Any:
        """The line that is running, for a message."""
        return None

    def at_loop_head(self, frame: Any, counter: Any) -> None:
        """Just before a counter that this segment made is advanced. It may take the loop on to its last lap."""

    def is_library(self, file: str) -> bool:
        return False

    def paused(self) -> AbstractContextManager[Any]:
        """A context in which the domain records nothing."""
        return nullcontext()

    def can_cut(self) -> bool:
        """False inside a scope that a segment can't leave open."""
        return True

    def scope_site(self) -> Any:
        """Where that scope was opened."""
        return None

    def stop(self) -> None:
        """The interpreter has given up."""
