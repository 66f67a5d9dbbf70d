"""Take the mask out of a softmax's input.

A model masks its scores by adding a huge negative number to some, or by selecting one in their
place. No integer format could hold such a sum, so the real graph wants the two apart. We walk back
from the softmax, through the operators that keep a sum a sum, to the tensors of plain scores:

    SELECT_V2(causal, (q @ k + padding) / 8, -1e9)  =  (q @ k) / 8  +  mask

The mask is what those same operators give if the scores are zero. So it needs no new operators: the
host runs that part of the file, with a constant in place of ``q @ k``.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from systolica.compiler.frontends.tflite import audit, runtime
from systolica.compiler.frontends.tflite.model import Node as Step
from systolica.compiler.frontends.tflite.model import Value
from systolica.compiler.frontends.tflite.refusals import Unsupported
from systolica.compiler.frontends.tflite.registry import integers
from systolica.compiler.frontends.tflite.writing import cut
from systolica.compiler.frontends.tflite_float.call import Call, number
from systolica.compiler.frontends.tflite_float.host import host_node, sources_of
from systolica.compiler.frontends.translation import DEEPEST, LEAVES_OUT, is_only_a_bias
from systolica.compiler.real.attention import LOWEST
from systolica.compiler.real.builder import compact
from systolica.compiler.real.graph import FLOAT, Array, Constant, Node

ARITHMETIC = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
"""With the names of their options."""
BROADCASTING = (*ARITHMETIC, "SELECT_V2")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass
class _Split:
    """A tensor as ``scores + mask``."""

    scores: Node
    roots: list[Value]
    """The tensors that are zero in the mask."""
    path: list[Step] = field(default_factory=list)
    """The operators from the roots on. There are none if there is no mask."""
    fills: list[Value] = field(default_factory=list)
    """The constants that are selected for the keys to leave out."""


class Inseparable(Unsupported):
    """The chip cannot take this mask. The host must run ``steps``, which apply it, too."""

    def __init__(self, reason: str, steps: list[Step]) -> None:
        super().__init__(reason)
        self.steps = steps


def split(call: Call, value: Value, refusal: str | None = None) -> tuple[Node, Node | None]:
    """A softmax's input as its scores, and its mask if it has one.

    With a ``refusal``, a mask raises ``Inseparable`` for that reason.
    """
    parts = _Walk(call).split(value)
    if not parts.path:
        return parts.scores, None
    trace = call.trace
    made = {step.outputs[0] for step in parts.path}
    own = made.union(parts.roots)
    steps = trace.steps_for(
        [value], lambda x: x in parts.roots or (x in trace.after_products and x not in made)
    )
    if any(not own.isdisjoint(step.inputs) for step in steps if step not in parts.path):
        raise Inseparable("its mask depends on its scores", steps)
    # The layers of a transformer apply the same mask in the same way, and so can share it.
    key = tuple(
        (step.operator, step.outputs[0].shape, *(x not in own and x for x in step.inputs))
        for step in parts.path
    )
    if key not in call.masks:
        call.masks[key] = _mask(call, value, parts, steps)
    mask = call.masks[key]
    if isinstance(mask, Constant) and is_only_a_bias(parts.scores, mask.values):
        return call.node(value), None
    if refusal:
        raise Inseparable(refusal, steps)
    return parts.scores, mask


def _mask(call: Call, value: Value, parts: _Split, steps: list[Step]) -> Node:
    trace = call.trace
    # A single zero keeps the mask as small as it can be, if every operator on the way broadcasts.
    broadcasts = all(step.operator in BROADCASTING for step in parts.path)
    constants = {
        root: np.zeros((1,) * len(root.shape) if broadcasts else root.shape, FLOAT)
        for root in parts.roots
    }
    constants |= {fill: np.full(fill.shape, LOWEST) for fill in parts.fills}
    with _replaced(constants, value):
        sources = sources_of(steps)
        part = cut(trace.model, steps, sources, [value])
        (values,) = runtime.run(part, [trace.values[source] for source in sources]).values()
        if not sources:
            return call.build.constant(compact(values))
        value.resize(values.shape)
        return host_node(trace, steps, value, call.node_of)


@contextmanager
def _replaced(constants: Mapping[Value, Array], result: Value) -> Iterator[None]:
    """Make some tensors constants for a while. Afterwards they and ``result`` are as they were."""
    before = {value: replace(value) for value in (*constants, result)}
    for value, data in constants.items():
        value.constant = True
        value.data = data
        value.resize(data.shape)
    try:
        yield
    finally:
        for value, original in before.items():
            vars(value).update(vars(original))


class _Walk:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.trace = call.trace
        self.build = call.build
        self.budget = DEEPEST

    def split(self, value: Value) -> _Split:
        step = self.trace.producers.get(value)
        self.budget -= 1
        if step and self.budget > 0 and value.type == "float32" and _is_plain(step):
            if parts := self._behind(step):
                parts.scores = self.build.broadcast_to(parts.scores, value.shape)
                parts.path.append(step)
                return parts
        return _Split(self.call.node(value), [value])

    def _behind(self, step: Step) -> _Split | None:
        """The split of the result of ``step``, or None if it holds no mask."""
        if step.operator in ("ADD", "SUB"):
            return self._sum(step)
        if step.operator in ("MUL", "DIV"):
            return self._scaled(step)
        if step.operator in ("SELECT", "SELECT_V2"):
            return self._selected(step)
        if step.operator in (*RESHAPES, "TRANSPOSE"):
            return self._moved(step)
        return None

    def _rank(self, value: Value) -> int:
        """How much a term looks like scores. Of two that differ, the lesser is a mask."""
        if value in self.trace.after_products:
            return 2
        return int(value in self.trace.after_floats)

    def _sum(self, step: Step) -> _Split | None:
        best = max(map(self._rank, step.inputs))
        signs = (1, 1 if step.operator == "ADD" else -1)
        terms = []
        for value, sign in zip(step.inputs, signs, strict=True):
            if self._rank(value) == best:
                terms.append(self.split(value))
                terms[-1].scores = self.build.scale(terms[-1].scores, sign)
                if sign < 0 and terms[-1].fills:
                    return None
        if len(terms) == 1:
            return terms[0]
        first, second = terms
        if not (first.path or second.path):
            return None
        return _Split(
            self.build.add(first.scores, second.scores),
            first.roots + second.roots,
            first.path + second.path,
            first.fills + second.fills,
        )

    def _scaled(self, step: Step) -> _Split | None:
        x, factor = step.inputs
        if step.operator == "MUL" and x.constant:
            x, factor = factor, x
        gain = number(factor)
        if gain is None or not 0 < gain < math.inf:
            return None
        parts = self.split(x)
        parts.scores = self.build.scale(parts.scores, gain if step.operator == "MUL" else 1 / gain)
        return parts if parts.path else None

    def _selected(self, step: Step) -> _Split | None:
        kept, fill = step.inputs[1:]
        if _leaves_out(kept):
            kept, fill = fill, kept
        if kept.constant or not _leaves_out(fill):
            return None
        parts = self.split(kept)
        parts.fills.append(fill)
        return parts

    def _moved(self, step: Step) -> _Split | None:
        parts = self.split(step.inputs[0])
        if not parts.path:
            return None
        if step.operator == "TRANSPOSE":
            parts.scores = self.build.transpose(parts.scores, integers(step, 1))
        else:
            parts.scores = self.build.reshape(parts.scores, step.outputs[0].shape)
        return parts


def _leaves_out(value: Value) -> bool:
    return value.data is not None and bool((value.data <= LEAVES_OUT).all())


def _is_plain(step: Step) -> bool:
    """Whether an operator does what its name says, with no activation or unknown option."""
    try:
        audit.before_lowering(step)
    except Unsupported:
        return False
    if step.operator in ARITHMETIC:
        options = step.options(ARITHMETIC[step.operator])
        options.pass_over("potScaleInt16")
        return not (options.fusedActivationFunction or step.unread())
    return True
