"""The shape of a register tile. It is apart from the loops, which a saved model need not import."""

from __future__ import annotations

from typing import NamedTuple


class TileShape(NamedTuple):
    rows: int
    vectors: int
    in_pairs: bool = False  # it multiplies bfloat16, two steps of the depth to each 32-bit lane


PAIRED_STEPS = 32  # of the depth, in one instruction of the matrix unit
PAIRED_COLUMNS = 32  # that are paired up at a time
