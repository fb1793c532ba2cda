"""The half that makes a file from programs. It needs PyTorch, and knows nothing of how a program was captured."""

from lampwork.artifact.writing.draft import Draft, parse_targets
from lampwork.artifact.writing.steps import StepWriter

__all__ = ["Draft", "StepWriter", "parse_targets"]
