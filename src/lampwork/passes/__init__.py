"""Rewrites of the tensor graph that keep every value, NaN, infinity and the sign of zero included."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.ir.graph import Graph
from lampwork.passes.attention import fuse_attention
from lampwork.passes.common_subexpressions import merge_common_subexpressions
from lampwork.passes.constants import fold_constants
from lampwork.passes.dead_code import remove_dead_code
from lampwork.passes.proven_checks import drop_proven_checks
from lampwork.passes.views import compose_views

# Each pass returns a new graph and leaves its argument as it was.
PASSES: tuple[Callable[[Graph], Graph], ...] = (
    fold_constants,
    compose_views,
    merge_common_subexpressions,
    drop_proven_checks,
    remove_dead_code,
    fuse_attention,
)


def optimise(graph: Graph) -> Graph:
    for run in PASSES:
        graph = run(graph)
    return graph
