"""The shape of a register tile. It is apart from the loops, which a saved model need not import."""

from __future__ import annotations

from typing import NamedTuple


class TileShape(NamedTuple):
    rows: int
    vectors: int
