"""Fold gains, biases and zero padding into the layers beside them, where they cost nothing.

Batch norm after a convolution is the usual case: ``(x @ W + b) * g + c`` is ``x @ (W * g)`` plus
``b * g + c``. A step is folded backwards only if nothing else reads the layer before it.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from systolica.compiler.ir.builder import by_output
from systolica.compiler.real.attention import Attention
from systolica.compiler.real.builder import RealBuilder, positions, without_gain
from systolica.compiler.real.graph import FLOAT, Array, Node, RealGraph
from systolica.compiler.real.movement import Resample, View
from systolica.compiler.real.pointwise import Add, Affine, Clip
from systolica.compiler.real.products import Convolution
from systolica.compiler.real.reductions import Norm


def fold_linear_steps(graph: RealGraph) -> None:
    """Fold all that can be folded."""
    uses = Counter({node: len(readers) for node, readers in graph.readers().items()})

    def fold(node: Node) -> Node:
        count = uses[node]
        while folded := _folded(node, uses):
            node = folded
        uses[node] = max(uses[node], count)
        return node

    graph.rewrite(fold)


def fold_through_views(graph: RealGraph) -> None:
    """Fold a gain or a bias into a projection of which it sees only some channels.

    One projection often gives queries, keys and values, and a model scales only the queries.
    """
    readers = graph.readers()

    def fold(step: Node) -> Node | None:
        if not (isinstance(step, Affine) and isinstance(view := step.inputs[0], View)):
            return None
        source = view.inputs[0]
        if not isinstance(source, Convolution) or view not in readers[source]:
            return None
        if len(readers[view]) > 1:
            return None
        others = [reader for reader in readers[source] if reader is not view]
        if not all(isinstance(reader, View) for reader in others):
            return None

        def channels(reader: Any) -> Array:
            return np.asarray(positions(reader)[1] % source.channels)

        own = channels(view)
        if any(np.isin(channels(reader), own).any() for reader in others):
            return None
        gain = np.ones(source.channels, FLOAT)
        bias = np.zeros(source.channels, FLOAT)
        gain[own] = step.gain
        bias[own] = step.bias
        if (gain[own] != step.gain).any() or (bias[own] != step.bias).any():
            return None
        # The projection changes in place, since the other views go on reading it.
        source.weights = source.weights * gain.reshape(-1, 1, 1, 1)
        source.bias = source.bias * gain + bias
        readers[view] = readers[step]
        return view

    graph.rewrite(fold)


def _folded(node: Node, uses: Counter[Node]) -> Node | None:
    """``node`` with one of its inputs folded in, or None if there is nothing to fold."""
    if isinstance(node, Add):
        return _with_gains(node)
    if isinstance(node, Attention):
        return _with_score_gain(node)
    source = node.inputs[0] if node.inputs else None
    if isinstance(node, Affine) and source and uses[source] == 1:
        return _into_producer(node, source)
    if isinstance(node, Clip) and isinstance(source, Clip):
        low, high = np.clip([source.low, source.high], node.low, node.high).tolist()
        return replace(node, inputs=source.inputs, low=low, high=high)
    if isinstance(node, Convolution) and isinstance(source, Affine):
        return _into_weights(node, source)
    if isinstance(node, Convolution) and isinstance(source, Resample):
        return _into_padding(node, source)
    if isinstance(node, Convolution) and isinstance(source, View):
        return _into_columns(node, source)
    return None


def _into_producer(step: Affine, source: Node) -> Node | None:
    if isinstance(source, Convolution):
        weights = source.weights * step.gain.reshape(-1, 1, 1, 1)
        return replace(source, weights=weights, bias=source.bias * step.gain + step.bias)
    if isinstance(source, Affine | Norm):
        bias = np.asarray(source.bias * step.gain + step.bias)
        return replace(source, gain=np.asarray(source.gain * step.gain), bias=bias)
    return None


def _into_weights(node: Convolution, step: Affine) -> Node | None:
    """Padding is zeros after the step, so a bias cannot move past a convolution that pads."""
    if (node.pads and step.bias.any()) or (np.ptp(step.gain) and node.codes):
        return None

    def by_weight(values: Array) -> Array:
        by_input = np.broadcast_to(values, step.channels)
        return by_output(by_input, node.groups, node.channels)[:, None, None]

    bias = node.bias + (node.weights * by_weight(step.bias)).sum(axis=(1, 2, 3))
    return replace(node, inputs=step.inputs, weights=node.weights * by_weight(step.gain), bias=bias)


def _into_columns(node: Convolution, view: View) -> Node | None:
    """A view that only shuffles each row, as flattening an image does, shuffles the weights."""
    if not node.is_pointwise or node.groups > 1 or not view.is_whole:
        return None
    base, places = positions(view)
    rows = places.reshape(-1, view.channels)
    order = rows[0]
    in_order = np.arange(view.channels)
    if base.size != view.size or np.array_equal(order, in_order):
        return None
    starts = np.arange(0, view.size, view.channels)[:, None]
    if not (np.array_equal(np.sort(order), in_order) and np.array_equal(rows, starts + order)):
        return None
    if node.codes:
        return None
    source = RealBuilder(view.layer).reshape(base, view.shape)
    return replace(node, inputs=(source,), weights=node.weights[..., np.argsort(order)])


def _into_padding(node: Convolution, pad: Resample) -> Node | None:
    if node.transposed or len(node.shape) != 4 or pad.axis not in (1, 2) or not pad.only_moves:
        return None
    kept = np.flatnonzero(pad.weights)
    in_order = np.arange(pad.inputs[0].shape[pad.axis])
    if not np.array_equal(pad.indices[kept, 0], in_order) or np.ptp(kept) != len(kept) - 1:
        return None
    windows = list(node.windows)
    window = windows[pad.axis - 1]
    windows[pad.axis - 1] = replace(window, padding=window.padding + int(kept[0]))
    return replace(node, inputs=pad.inputs, windows=(windows[0], windows[1]))


def _with_gains(node: Add) -> Node | None:
    (first, first_gain), (second, second_gain) = map(without_gain, node.inputs)
    if (first, second) == node.inputs:
        return None
    gains = node.gains[0] * first_gain, node.gains[1] * second_gain
    return replace(node, inputs=(first, second), gains=gains)


def _with_score_gain(node: Attention) -> Node | None:
    (queries, query_gain), (keys, key_gain) = map(without_gain, node.inputs[:2])
    if (queries, keys) == node.inputs[:2]:
        return None
    inputs = (queries, keys, *node.inputs[2:])
    return replace(node, inputs=inputs, gain=node.gain * query_gain * key_gain)
