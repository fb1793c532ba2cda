"""What the scheduler knows of the processor."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.dtypes import DType

CACHE_LINE = 64


@dataclass(frozen=True, slots=True)
class Machine:
    vector_bytes: int
    # The register tile of a matrix product. Its accumulators, one row of vectors and a broadcast fill the registers.
    tile_rows: int
    tile_vectors: int
    l1_bytes: int
    l2_bytes: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.size, 4)

    def panel_width(self, dtype: DType) -> int:
        return self.lanes(dtype) * self.tile_vectors
