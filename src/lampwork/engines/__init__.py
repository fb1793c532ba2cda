"""Other runtimes that can run a block, given as ONNX. See docs/engines.md for how to add one."""

from lampwork.engines.interface import Engine, Model, Runner
from lampwork.engines.registry import load_engine

__all__ = ["Engine", "Model", "Runner", "load_engine"]
