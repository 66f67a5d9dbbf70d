"""Rewrites of the real graph that keep its meaning, and find the layers that a file spelled out."""

from collections.abc import Callable

from systolica.compiler.real.graph import RealGraph
from systolica.compiler.real.patterns.attention import find_attention
from systolica.compiler.real.patterns.folding import fold_linear_steps, fold_through_views
from systolica.compiler.real.patterns.functions import join_functions
from systolica.compiler.real.patterns.magnitudes import find_magnitudes
from systolica.compiler.real.patterns.norms import find_norms
from systolica.compiler.real.patterns.views import merge_views

PATTERNS: tuple[Callable[[RealGraph], None], ...] = (
    find_norms,
    merge_views,
    find_attention,
    merge_views,
    join_functions,
    find_magnitudes,
    fold_linear_steps,
    fold_through_views,
)
"""In the order in which they run. Each changes the graph in place."""


def find_patterns(graph: RealGraph) -> None:
    """Apply all of ``PATTERNS`` to ``graph``."""
    for pattern in PATTERNS:
        pattern(graph)
