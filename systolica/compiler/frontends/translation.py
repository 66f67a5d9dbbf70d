"""What the front ends for float models share: the check of a translation, notes, and masks."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from systolica.compiler.real.builder import compact
from systolica.compiler.real.graph import Array, Constant, Host, Node, RealGraph, as_computed
from systolica.compiler.real.movement import View
from systolica.compiler.real.pointwise import Affine
from systolica.compiler.real.products import MatMul
from systolica.isa.program import Layer

TOLERANCE = 1e-3
HALF_TOLERANCE = 1e-2
"""How far a translation may be from the runtime, as a share of the largest result: in float32, and
in float16."""
NEGLIGIBLE = 1e-6
"""A difference that is rounding, even where all results are zero."""
LEAVES_OUT = -1000.0
"""A score that is set to this or less leaves its key out."""
DEEPEST = 32
"""How many operators the walk from a softmax to its mask goes back."""
MOST_STEPS = 4096
"""Of a recurrent layer, which is unrolled."""
LARGEST_BIAS = 30.0
"""A constant up to this size, added to a classifier's scores, is only that layer's bias."""


def agrees(result: Array, expected: Array, tolerance: float, slack: float = 0) -> bool:
    """Whether a result is the runtime's. Where the runtime gives NaN, any result will do.

    ``slack`` is a further distance to allow, where the runtime itself rounds coarsely.
    """
    if result.shape != expected.shape:
        return False
    with np.errstate(all="ignore"):
        expected = as_computed(expected)
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        is_near = np.abs(result - expected) <= tolerance * largest + slack + NEGLIGIBLE
    return bool(is_near.all() or (is_near | (result == expected) | np.isnan(expected)).all())


def host_notes(graph: RealGraph, reasons: Mapping[Layer, str], noun: str) -> list[str]:
    """Why the host runs what it does, with one note for the layers that share a reason.

    ``noun`` is the format's word for a layer.
    """
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for host in (node for node in graph.nodes() if isinstance(node, Host)):
        for layer in host.layers:
            if reason := reasons.get(Layer(layer.name, layer.operator)):
                names[layer.operator, reason][layer.name] = None
    notes = []
    for (operator, reason), (first, *others) in names.items():
        more = f", like {len(others)} more," if others else ""
        notes.append(f"{noun} {first!r} ({operator}){more} runs on the host: {reason}")
    return notes


def is_only_a_bias(scores: Node, term: Array) -> bool:
    """Whether a constant that is added before a softmax is a classifier's bias, and no mask."""
    while isinstance(scores, View | Affine):
        scores = scores.inputs[0]
    return not isinstance(scores, MatMul) and bool(np.abs(term).max() <= LARGEST_BIAS)


def one_number(values: Array) -> float | None:
    """The value of a constant that is the same everywhere."""
    distinct = compact(values)
    return float(distinct.item()) if distinct.size == 1 else None


def constant_output(name: str, values: Array) -> Constant:
    """An output that no input changes. Large integers keep their type, as float32 would round."""
    values = as_computed(values)
    layer = Layer(name, "Constant")
    return Constant(layer=layer, shape=values.shape, dtype=values.dtype, values=values)
