"""Decides which parts of a graph we compile and which PyTorch runs."""

from lampwork.partition.cutting import partition
from lampwork.partition.policy import Policy
from lampwork.partition.steps import Block, Partition, TorchCall

__all__ = ["Block", "Partition", "Policy", "TorchCall", "partition"]
