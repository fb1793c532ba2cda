"""Writes a block as an ONNX graph."""

from lampwork.engines.export.block import Exported, export_block
from lampwork.engines.export.primitives import refuses

__all__ = ["Exported", "export_block", "refuses"]
