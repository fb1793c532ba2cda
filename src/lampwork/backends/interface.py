"""What the pipeline asks of a back end, and of a block that it has compiled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import fx

    from lampwork.ir.graph import Graph, Loop, Node
    from lampwork.ir.index import Symbol
    from lampwork.ir.origin import Origin
    from lampwork.partition import Block
    from lampwork.program.compiled import CompiledGraph
    from lampwork.program.executor import Run
    from lampwork.runtime.stopwatch import Stopwatch
    from lampwork.schedule.kernels import Launch

LOOPS, LLVM_IR, ASSEMBLY, TRITON_SOURCE = "Loop IR", "LLVM IR", "Assembly", "Triton"  # the languages of listings
Sizes = tuple[int, ...]


class NeedsAnotherCut(Exception):
    """A back end has failed, and the graph must be cut again without it."""


class KernelView(NamedTuple):
    """One launch, for a report."""

    function: str
    origins: Sequence[Origin]
    listings: Callable[[], dict[str, str]]  # its code, by language
    position: int | None = None  # among the steps that `clocked` times and `profiled` names
    launch: Launch | None = None
    loops: Sequence[Loop] = ()  # those that it is in, the outermost first


class Inspection(NamedTuple):
    optimised: Graph
    kernels: Sequence[KernelView]


class CompiledBlock(ABC):
    """A program's `Executable`, and what reports and the cache need to know of it."""

    name: str  # of its back end
    key: str | None = None  # by which its back end finds it again in the disk cache
    launches: int  # the kernels, or engines, that a call starts
    symbols: Sequence[Symbol]
    written: Sequence[int]
    addresses: tuple[Sequence[int], Sequence[int]] | None = None

    @abstractmethod
    def at(self, *sizes: int) -> Run: ...

    def inspect(self, graph: Graph) -> Inspection | None:
        """Takes the block's graph through the stages again, as only its code is kept. None if it has no kernels."""
        return None

    def clocked(self, note: Callable[[Sizes, list[float]], None]) -> CompiledBlock:
        """A twin that gives `note` each call's sizes and the seconds of each step, if the back end can tell them."""
        return self

    def profiled(self, names: Callable[[], Mapping[int | None, str]]) -> CompiledBlock:
        """A twin whose steps are events of `torch.profiler`, named by position, unless they are events already."""
        return self


class Backend(ABC):
    """One is made for each graph, from the settings. Devices are named as PyTorch names them."""

    name: str

    @abstractmethod
    def takes(self, device: str) -> bool:
        """Whether blocks on the device are meant for it."""

    def serves(self, device: str) -> bool:
        """Whether it can run them here. If not, it says why, and PyTorch runs their operators."""
        return True

    def refuses(self, node: Node) -> str | None:
        """The reason for which the operator that this node comes from must stay in PyTorch."""
        return None

    def identity(self) -> object:
        """All that its answers and code depend on, besides the graph. None keeps its programs out of the cache."""
        return None

    @abstractmethod
    def compile(
        self, blocks: Sequence[Block], frozen: Mapping[fx.Node, Any], watch: Stopwatch
    ) -> Sequence[CompiledBlock | None]:
        """It may build in the tensors that are `frozen`. None leaves a block to the next back end."""

    def restore(self, blocks: Sequence[tuple[str, str]]) -> Sequence[CompiledBlock] | None:
        """From the key and device of each. None if the cache no longer has them all."""
        return None

    def wrap(self, compiled: CompiledGraph, *, check_inputs: bool) -> Run:
        """What goes around the whole of a program that has blocks of this back end."""
        return compiled.run
