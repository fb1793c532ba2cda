"""Rewrites of the tensor graph that keep every value, NaN, infinity and the sign of zero included."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.ir.graph import Graph
from lampwork.passes.attention import fuse_attention
from lampwork.passes.common_subexpressions import merge_common_subexpressions
from lampwork.passes.constants import fold_constants
from lampwork.passes.dead_code import remove_dead_code
from lampwork.passes.gather_ranges import slice_sources_of_gathers
from lampwork.passes.narrowing import narrow_to_what_is_used
from lampwork.passes.proven_checks import drop_proven_checks
from lampwork.passes.views import compose_views

Pass = Callable[[Graph], Graph]  # leaves its argument as it was

SIMPLIFYING: tuple[Pass, ...] = (
    fold_constants,
    compose_views,
    merge_common_subexpressions,
    drop_proven_checks,
    remove_dead_code,
)
# Each of these returns its argument if it finds nothing to do. Otherwise the result is simplified again.
RESTRUCTURING: tuple[Pass, ...] = (
    fuse_attention,
    slice_sources_of_gathers,
    narrow_to_what_is_used,
)


def optimise(graph: Graph) -> Graph:
    graph = _simplified(graph)
    for run in RESTRUCTURING:
        if (changed := run(graph)) is not graph:
            graph = _simplified(changed)
    return graph


def _simplified(graph: Graph) -> Graph:
    for run in SIMPLIFYING:
        graph = run(graph)
    return graph
