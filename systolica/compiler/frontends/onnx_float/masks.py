"""Take the mask out of a softmax's input.

Exporters write a mask in many ways: they add a large negative number to some scores, or select one
with ``Where``, and may add position biases, scale and reshape on the way. No integer format could
hold such a sum. So we walk back from the softmax, and split its input in two:

    Where(causal, (q @ k + padding) / 8, -inf)  =  (q @ k) / 8  +  Where(causal, padding / 8, -inf)

The first part, the *scores*, comes from the model's products and is the chip's. The second is the
*mask*. We write it as new ONNX nodes, which the host runs. The split follows from the graph alone,
so it holds even if no calibration sample masks anything.
"""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from systolica.compiler.frontends.onnx_float.call import Call
from systolica.compiler.frontends.onnx_float.trace import Step, Trace, steps_for
from systolica.compiler.frontends.translation import DEEPEST, LEAVES_OUT, is_only_a_bias
from systolica.compiler.real.attention import LOWEST
from systolica.compiler.real.builder import compact
from systolica.compiler.real.graph import FLOAT, Array, Node, Shape

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
BROADCASTING: tuple[str, ...] = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Where",
    "And",
    "Or",
    "Xor",
    "Not",
    "Neg",
    "Cast",
)
BROADCASTING += ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Min", "Max")
BROADCASTING += ("Identity", "IsNaN", "Clip")
"""Operators that work value by value on all their inputs."""


@dataclass(frozen=True)
class Split:
    """A tensor as ``scores + mask``. The mask is a float32 tensor's name, and broadcasts."""

    scores: Node
    mask: str | None = None


def split(call: Call, name: str, axes: list[int]) -> Split:
    """The input of a softmax over ``axes``, as scores and a mask."""
    if call.tensors.has_history:
        name = _before_shift(call.trace, name, axes)
    parts = _Walk(call).split(name)
    if parts.mask in call.trace.constants:
        if is_only_a_bias(parts.scores, call.trace.values[parts.mask]):
            return Split(call.tensors.node(name))
    return parts


def as_float(call: Call, name: str) -> str:
    """The tensor in float32."""
    if call.trace.dtypes[name] == FLOAT:
        return name
    return call.emit("Cast", name, to=TensorProto.FLOAT)


def reshaped(call: Call, name: str, shape: Shape) -> str:
    """The tensor in another shape."""
    if call.trace.shapes[name] == shape:
        return name
    return call.emit("Reshape", name, call.trace.constant(np.array(shape, np.int64)))


def expanded(call: Call, name: str, shape: Shape) -> str:
    """A float32 tensor, broadcast to ``shape``."""
    if call.trace.opset < 8:  # It has no Expand, but adding zeros broadcasts too.
        return call.emit("Add", name, call.trace.constant(np.zeros(shape, FLOAT)))
    return call.emit("Expand", name, call.trace.constant(np.array(shape, np.int64)))


def with_rank(call: Call, name: str, rank: int) -> str:
    """The tensor with leading axes of length 1, as broadcasting would give it."""
    shape = call.trace.shapes[name]
    return reshaped(call, name, (1,) * (rank - len(shape)) + shape)


def total(call: Call, *terms: str | None) -> str | None:
    """The sum of those masks that are there."""
    result = None
    for term in filter(None, terms):
        result = call.emit("Add", result, term) if result else term
    return result


def leaving_out(call: Call, keeps: str) -> str:
    """The mask for a tensor of booleans that are true for the keys to keep."""
    constant = call.trace.constant
    return call.emit("Where", keeps, constant(FLOAT.type(0)), constant(LOWEST))


def without_repeats(call: Call, name: str) -> str:
    """The tensor with the length 1 along the axes where no input can make it vary."""
    shape = call.trace.shapes[name]
    for axis, length in enumerate(_varying_shape(call.trace, name, {})):
        if length < shape[axis]:
            name = call.emit("Gather", name, call.trace.constant([0]), axis=axis)
    return name


def operand(call: Call, mask: str | None, rank: int) -> Node | None:
    """The mask as the input of a ``Softmax`` or an ``Attention``, or None if it is all zeros."""
    trace = call.trace
    if mask is None or (mask in trace.constants and not trace.values[mask].any()):
        return None
    mask = without_repeats(call, with_rank(call, mask, rank))
    if mask not in trace.producers and rank != 4:
        # Attention will want four axes, and a result of the host can be given any shape.
        mask = call.emit("Identity", mask)
    return call.tensors.from_host(mask)


def empty_rows(call: Call, condition: str) -> str | None:
    """For the condition ``IsNaN(Softmax(x))``, the same booleans from the mask alone.

    A softmax gives NaN for a row that is all minus infinity, and exporters guard against that. The
    chip gives no NaN, so the host must tell which rows those are. Any other condition gives None.
    """
    trace = call.trace
    test = trace.producer(condition, "IsNaN")
    source = test.inputs[0] if test else ""
    while cast := trace.producer(source, "Cast", "Identity"):
        source = cast.inputs[0]
    softmax = trace.producer(source, "Softmax")
    if not softmax or not call.tensors.has_history:
        return None
    mask = _Walk(call, keeps_fills=True).split(softmax.inputs[0]).mask
    if mask is None or not _can_be_infinite(trace, mask, trace.dtypes[source]):
        return trace.constant(False)
    rank = len(trace.shapes[source])
    mask = without_repeats(call, with_rank(call, mask, rank))
    axis = Call(softmax, trace, call.tensors).attribute("axis", -1 if trace.opset >= 13 else 1)
    rows = call.emit("IsNaN", call.emit("Softmax", mask, axis=axis % rank))
    return call.emit("Gather", rows, trace.constant([0]), axis=axis % rank)


def _before_shift(trace: Trace, name: str, axes: list[int]) -> str:
    """``x`` for ``x - max(x)``. Taking one number from a whole row changes no softmax."""
    difference = trace.producer(name, "Sub")
    if not difference or not trace.producer(difference.inputs[1], "ReduceMax"):
        return name
    x, largest = difference.inputs
    shape = trace.shapes[largest]
    if len(shape) != len(trace.shapes[name]) or trace.shapes[x] != trace.shapes[name]:
        return name
    return x if all(shape[axis] == 1 for axis in axes) else name


class _Walk:
    """Goes back from a softmax through the operators that keep a sum a sum."""

    def __init__(self, call: Call, keeps_fills: bool = False) -> None:
        self.call = call
        self.trace = call.trace
        self.keeps_fills = keeps_fills
        """Whether ``Where`` puts its own number in the mask, and not the lowest."""
        self.budget = DEEPEST

    def split(self, name: str) -> Split:
        step = self.trace.producers.get(name)
        self.budget -= 1
        parts = None
        if (
            step
            and name not in self.trace.constants
            and self.budget > 0
            and self.call.tensors.has_history
        ):
            parts = self._behind(step, self.trace.shapes[name])
        if parts is None or parts.mask is None:
            return Split(self.call.tensors.node(name))
        return Split(
            self.call.build.broadcast_to(parts.scores, self.trace.shapes[name]), parts.mask
        )

    def _behind(self, step: Step, shape: Shape) -> Split | None:
        if step.operator in ("Add", "Sub"):
            return self._sum(step)
        if step.operator in ("Mul", "Div"):
            return self._scaled(step)
        if step.operator == "Where":
            return self._selected(step)
        if step.operator in ("Cast", "Identity", "Dropout"):
            is_real = self.trace.is_float(step.inputs[0])
            return self.split(step.inputs[0]) if is_real else None
        if step.operator == "Max" and len(step.inputs) == 2:
            # Some models keep the masked scores above the lowest float, as the softmax here does.
            floors = [self._leaves_out(name) for name in step.inputs]
            if any(floors) and not self.keeps_fills:
                return self.split(step.inputs[floors.index(False)])
        if step.operator in (*RESHAPES, "Transpose"):
            return self._moved(step, shape)
        return None

    def _sum(self, step: Step) -> Split:
        call = self.call
        ranks = [self._rank(name) for name in step.inputs]
        scores = []
        terms: list[str | None] = []
        for name, rank in zip(step.inputs, ranks, strict=True):
            sign = -1 if step.operator == "Sub" and terms else 1
            if rank < max(ranks):
                mask: str | None = as_float(call, name)
            else:
                parts = self.split(name)
                scores.append(call.build.scale(parts.scores, sign))
                mask = parts.mask
            terms.append(call.emit("Neg", mask) if mask and sign < 0 else mask)
        summed = scores[0] if len(scores) == 1 else call.build.add(*scores)
        return Split(summed, total(call, *terms))

    def _rank(self, name: str) -> int:
        """How much a term looks like scores. Of two that differ, the lesser is a mask."""
        trace = self.trace
        if name in trace.after_products:
            return 2
        steps = steps_for([name], trace.producers, lambda x: x not in trace.producers)
        sources = {name, *(x for step in steps for x in step.inputs)} - trace.producers.keys()
        return int(any(trace.is_float(x) for x in sources - trace.constants))

    def _scaled(self, step: Step) -> Split | None:
        x, factor = step.inputs
        if step.operator == "Mul" and x in self.trace.constants:
            x, factor = factor, x
        if factor not in self.trace.constants or self.trace.values[factor].size != 1:
            return None
        gain = float(self.trace.values[factor].item())
        if not 0 < gain < math.inf:
            return None
        gain = gain if step.operator == "Mul" else 1 / gain
        parts = self.split(x)
        if parts.mask is None:
            return None
        mask = self.call.emit("Mul", parts.mask, self.trace.constant(FLOAT.type(gain)))
        return Split(self.call.build.scale(parts.scores, gain), mask)

    def _selected(self, step: Step) -> Split | None:
        call = self.call
        condition, *branches = step.inputs
        fills = [self._leaves_out(name) for name in branches]
        if sum(fills) != 1:
            return None
        parts = self.split(branches[fills.index(False)])
        kept = parts.mask or self.trace.constant(FLOAT.type(0))
        fill = self.trace.constant(LOWEST)
        if self.keeps_fills:
            fill = as_float(call, branches[fills.index(True)])
        choices = (fill, kept) if fills[0] else (kept, fill)
        return Split(parts.scores, call.emit("Where", condition, *choices))

    def _leaves_out(self, name: str) -> bool:
        return name in self.trace.constants and bool((self.trace.values[name] <= LEAVES_OUT).all())

    def _moved(self, step: Step, shape: Shape) -> Split | None:
        call = self.call
        parts = self.split(step.inputs[0])
        if parts.mask is None:
            return None
        before = parts.scores.shape
        if step.operator == "Transpose":
            axes = Call(step, self.trace, call.tensors).attribute("perm", range(len(shape))[::-1])
            mask = call.emit("Transpose", with_rank(call, parts.mask, len(shape)), perm=list(axes))
            return Split(call.build.transpose(parts.scores, axes), mask)
        full = expanded(call, parts.mask, before)
        return Split(call.build.reshape(parts.scores, shape), reshaped(call, full, shape))


def _varying_shape(trace: Trace, name: str, known: dict[str, Shape]) -> Shape:
    """The tensor's shape, with the length 1 along the axes that only repeat its values."""
    shape = trace.shapes[name]
    if name in trace.constants:
        return compact(trace.values[name]).shape
    if name in known or len(known) > DEEPEST:
        return known.get(name, shape)
    known[name] = shape
    if step := trace.producer(name, *BROADCASTING, "Expand"):
        sources = step.inputs[:1] if step.operator == "Expand" else step.inputs
        shapes = [_varying_shape(trace, source, known) for source in sources]
        known[name] = np.broadcast_shapes((1,) * len(shape), *shapes)
    elif step := trace.producer(name, *RESHAPES):
        # Number the distinct values, reshape the numbers, and see along which axes they repeat.
        varying = _varying_shape(trace, step.inputs[0], known)
        numbers: Array = np.arange(math.prod(varying), dtype=np.int32).reshape(varying)
        numbers = np.broadcast_to(numbers, trace.shapes[step.inputs[0]])
        known[name] = compact(numbers.reshape(shape)).shape
    return known[name]


def _can_be_infinite(trace: Trace, mask: str, dtype: np.dtype[np.generic]) -> bool:
    """Whether a mask might hold minus infinity. If in doubt, it might.

    It cannot if it only moves and selects finite constants, adds small ones, and multiplies one
    huge constant by flags.
    """
    if mask in trace.constants:
        return not np.isfinite(trace.values[mask]).all()
    steps = steps_for(
        [mask], trace.producers, lambda x: x in trace.constants or x not in trace.producers
    )
    harmless = {*BROADCASTING, *RESHAPES, "Expand", "Gather", "Slice", "Transpose", "Concat"}
    largest = float(np.finfo(dtype).max)  # type: ignore[type-var]
    # For each float tensor, how many huge constants can have been summed in one of its values.
    huge: dict[str, int] = {}
    for step in steps:
        counts = []
        for name in filter(trace.is_float, step.inputs):
            if name in trace.constants:
                size = float(np.abs(trace.values[name]).max(initial=0))
                if not math.isfinite(size):
                    return True
                counts.append(int(size > math.sqrt(largest)))
            elif name in huge:
                counts.append(huge[name])
            else:
                return True
        count = sum(counts) if step.operator in ("Add", "Sub", "Mul") else max(counts, default=0)
        is_real = trace.is_float(step.outputs[0])
        if is_real and (count > 1 or step.operator not in harmless - {"Div"}):
            return True
        huge.update(dict.fromkeys(step.outputs, count))
    return not steps
