"""What a translation sees of the operator that it translates, and the table of translations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from systolica.compiler.frontends.tflite.fields import Options
from systolica.compiler.frontends.tflite.model import Node as Step
from systolica.compiler.frontends.tflite.model import Value
from systolica.compiler.frontends.tflite.refusals import Unsupported
from systolica.compiler.frontends.tflite.registry import as_bytes, constant
from systolica.compiler.frontends.tflite.rescale import ACTIVATION_RANGES
from systolica.compiler.frontends.tflite_float.trace import Trace, is_real
from systolica.compiler.frontends.translation import one_number
from systolica.compiler.real.builder import RealBuilder
from systolica.compiler.real.graph import FLOAT, Array, Node, Shape
from systolica.isa.program import Layer


@dataclass
class Call:
    """One operator of the file. Its ``step`` remembers which options have been read."""

    step: Step
    trace: Trace
    node_of: Callable[[Value], Node]
    """The node of a tensor that is no constant."""
    masks: dict[object, Node] = field(default_factory=dict)
    """The masks that have been made, for later layers to share."""
    states: dict[Value, Node] = field(default_factory=dict)
    """Collects the value that each variable has after the call."""

    @property
    def build(self) -> RealBuilder:
        """A builder of this layer's nodes."""
        return RealBuilder(Layer(self.step.name, self.step.operator))

    @property
    def result_shape(self) -> Shape:
        """The shape of the first output."""
        return self.step.outputs[0].shape

    def value(self, position: int) -> Value:
        """An operand that must be there."""
        value = self.step.optional(position)
        if value is None:
            raise Unsupported(f"its operand {position} is missing")
        return value

    def node(self, value: Value) -> Node:
        """A tensor, as real numbers."""
        if not value.size:
            raise Unsupported(f"'{value.name}' is empty")
        if value.constant:
            return RealBuilder(Layer(value.name, "Constant")).constant(real_values(value))
        if not is_real(value):
            raise Unsupported("it reads integers that depend on the input")
        return self.node_of(value)

    def operand(self, position: int = 0) -> Node:
        """An operand, as real numbers."""
        return self.node(self.value(position))

    def operands(self) -> list[Node]:
        """All operands that have values."""
        return [self.node(value) for value in self.step.inputs if value.size]

    def activated(self, x: Node, options: Options) -> Node:
        """``x`` after the operator's fused activation."""
        if options.fusedActivationFunction not in ACTIVATION_RANGES:
            raise Unsupported("its fused activation is not a clamp")
        return self.build.clip(x, *ACTIVATION_RANGES[options.fusedActivationFunction])


def real_values(value: Value) -> Array:
    """A constant's real numbers. A dynamic-range model keeps its weights as scaled integers."""
    values = constant(as_bytes(value))
    if value.block_scales is not None:
        blocks = values.reshape(*value.block_scales.shape, -1) * value.block_scales[..., None]
        return np.asarray(blocks.reshape(values.shape), FLOAT)
    if is_real(value) or not len(value.scales):
        return values
    along = [-1 if axis == value.quantized_axis else 1 for axis in range(values.ndim)]
    zero_points = np.resize(value.zero_points, len(value.scales))
    steps = values - zero_points.reshape(along if len(zero_points) > 1 else [])
    return np.asarray(steps * value.scales.reshape(along if len(value.scales) > 1 else []), FLOAT)


def number(value: Value) -> float | None:
    """The value of a float constant that is the same everywhere."""
    if value.data is None or not value.size or not is_real(value):
        return None
    return one_number(value.data)


Translation = Callable[[Call], Node | Sequence[Node]]
"""Gives the node of each output. The first paragraph of its docstring goes into the manual."""

OPERATORS: dict[str, Translation] = {}
"""The modules of ``operators/`` fill it."""


def operator(*names: str) -> Callable[[Translation], Translation]:
    """A decorator that enters a translation in the table."""

    def register(translate: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translate))
        return translate

    return register
