"""Softmax, and multi-head attention.

Each may have a *mask* as its last input: a term that is added to the scores before the softmax, and
that broadcasts to them. A mask is an input, a constant or a result of the host, never computed on
chip. It may hold any biases, and huge negative numbers or minus infinity for the keys to leave out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from systolica.compiler.real.graph import Array, Node

LOWEST = np.finfo(np.float32).min


def softmax(scores: Array, *mask: Array) -> Array:
    """Along the last axis. A row that is all minus infinity gets equal shares, not NaN."""
    if mask:
        scores = np.maximum(scores + mask[0], LOWEST)
    terms: Array = scores - scores.max(axis=-1, keepdims=True)
    np.exp(terms, out=terms)
    terms /= terms.sum(axis=-1, keepdims=True)
    return terms


def softmax_gradient(gradient: Array, shares: Array) -> Array:
    """The gradient at the scores of a softmax whose result is ``shares``."""
    return np.asarray(shares * (gradient - (gradient * shares).sum(axis=-1, keepdims=True)))


@dataclass(eq=False, kw_only=True, repr=False)
class Softmax(Node):
    """The softmax along the last axis of the first input, plus the mask if there is one."""

    def forward(self, *inputs: Array) -> Array:
        return softmax(*inputs)

    def backward(self, gradient: Array, result: Array, *inputs: Array) -> Sequence[Array | None]:
        return [softmax_gradient(gradient, result), None][: len(inputs)]


@dataclass(frozen=True)
class Head:
    """Where one head of one sequence finds its operands, and puts its result."""

    sequence: int
    number: int
    queries: slice
    keys: slice
    values: slice
    result: slice
    """Each is a range of channels."""


@dataclass(eq=False, kw_only=True, repr=False)
class Attention(Node):
    """``softmax(gain * queries @ keys.T + mask) @ values`` for each head.

    Queries, keys, values and the result are ``[sequence, token, channel]``, with their heads side
    by side along the channels, as a projection gives them. Neighbouring heads share their keys and
    values if there are fewer of those. The mask is ``[sequence, head, query, key]``.
    """

    heads: int
    gain: float

    @property
    def macs(self) -> int:
        queries, keys = self.inputs[:2]
        return (queries.size + self.size) * keys.shape[1]

    def each_head(self) -> Iterator[Head]:
        """The heads of all sequences."""
        queries, keys = self.inputs[:2]
        depth = queries.channels // self.heads
        width = self.channels // self.heads
        sharing = queries.channels // keys.channels
        for sequence, head in np.ndindex(self.shape[0], self.heads):
            shared = head // sharing
            places = (head, depth), (shared, depth), (shared, width), (head, width)
            yield Head(sequence, head, *(slice(n * size, (n + 1) * size) for n, size in places))

    def operands(self, head: Head, inputs: Sequence[Array]) -> list[Array]:
        """A head's queries, keys and values, and its mask if there is one, as matrices."""
        channels = head.queries, head.keys, head.values
        found = [x[head.sequence, :, part] for x, part in zip(inputs, channels, strict=False)]
        return found + [m[head.sequence % len(m), head.number % m.shape[1]] for m in inputs[3:]]

    def forward(self, *inputs: Array) -> Array:
        result = np.empty(self.shape, inputs[2].dtype)
        for head in self.each_head():
            queries, keys, values, *mask = self.operands(head, inputs)
            shares = softmax(self.gain * queries @ keys.T, *mask)
            result[head.sequence, :, head.result] = shares @ values
        return result

    def backward(self, gradient: Array, result: Array, *inputs: Array) -> Sequence[Array | None]:
        found = [np.zeros(x.shape, gradient.dtype) for x in inputs[:3]]
        for head in self.each_head():
            queries, keys, values, *mask = self.operands(head, inputs)
            shares = softmax(self.gain * queries @ keys.T, *mask)
            outer = gradient[head.sequence, :, head.result]
            inner = self.gain * softmax_gradient(outer @ values.T, shares)
            at_queries, at_keys, at_values = self.operands(head, found)
            at_queries += inner @ keys
            at_keys += inner.T @ queries
            at_values += shares.T @ outer
        return [*found, None][: len(inputs)]
