"""Index formulas as JSON values."""

from __future__ import annotations

from typing import Any

from lampwork.ir.index import Atom, Axis, Binary, Index, Maximum, Quotient, Remainder, Symbol, product

_BINARIES: dict[str, type[Binary]] = {kind.__name__: kind for kind in (Quotient, Remainder, Maximum)}


def encode_index(index: Index) -> Any:
    """An integer, or a list of terms, each a coefficient followed by its factors."""
    if isinstance(index, int):
        return index
    return [[scale, *map(_encode_atom, atoms)] for atoms, scale in index.terms.items()]


def decode_index(encoded: Any) -> Index:
    if isinstance(encoded, int):
        return encoded
    return sum([scale * product(map(_decode_atom, atoms)) for scale, *atoms in encoded])


def _encode_atom(atom: Atom) -> list[Any]:
    if isinstance(atom, Symbol):
        return ["Symbol", atom.name, atom.least, atom.hint]
    if isinstance(atom, Axis):
        return ["Axis", atom.name, encode_index(atom.extent)]
    assert isinstance(atom, Binary)
    return [type(atom).__name__, encode_index(atom.left), encode_index(atom.right)]


def _decode_atom(encoded: list[Any]) -> Index:
    kind, *fields = encoded
    if kind == "Symbol":
        return Symbol(*fields)
    if kind == "Axis":
        return Axis(fields[0], decode_index(fields[1]))
    return _BINARIES[kind].apply(*map(decode_index, fields))
