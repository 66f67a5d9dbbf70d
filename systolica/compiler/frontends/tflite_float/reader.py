"""Walk the file's operators, and give each to the chip or to the host.

Each is translated twice. The first time its operands are stand-ins that hold LiteRT's own values,
and the result must be LiteRT's too. Only then does it join the graph. An operator that sets an
option which its translation never reads goes to the host, as in ``tflite/audit.py``.
"""

from collections.abc import Sequence

import numpy as np

from systolica.compiler.frontends import translation
from systolica.compiler.frontends.tflite import audit
from systolica.compiler.frontends.tflite.importer import MISFITS
from systolica.compiler.frontends.tflite.lstm import LSTM
from systolica.compiler.frontends.tflite.model import Model, Value
from systolica.compiler.frontends.tflite.model import Node as Step
from systolica.compiler.frontends.tflite.refusals import Malformed, Unsupported, require
from systolica.compiler.frontends.tflite_float.call import Call
from systolica.compiler.frontends.tflite_float.host import host_node
from systolica.compiler.frontends.tflite_float.masks import Inseparable
from systolica.compiler.frontends.tflite_float.operators import OPERATORS
from systolica.compiler.frontends.tflite_float.operators.products import rounding_error
from systolica.compiler.frontends.tflite_float.trace import Trace, is_real
from systolica.compiler.real.graph import (
    Array,
    Input,
    Node,
    Output,
    RealGraph,
    as_computed,
    evaluate,
)
from systolica.compiler.real.pins import ON_THE_HOST, Precision, pinned_bits
from systolica.errors import Error
from systolica.isa.program import Layer

ROUNDED_RECURRENCE = 0.1
"""The tolerance for an LSTM with int8 weights, whose state LiteRT rounds to 8 bits in each step."""


class Reader:
    """Turns one model into a graph, in which no pattern has been looked for yet."""

    def __init__(self, model: Model, specimen: Sequence[Array], precision: Precision) -> None:
        self._precision = precision
        self._model = model
        self._trace = Trace(model, specimen)
        self._inputs = [
            Input(layer=Layer(name, "Input"), shape=value.shape, dtype=value.dtype)
            for name, value in model.named_inputs.items()
        ]
        self._nodes: dict[Value, Node] = dict(zip(model.inputs, self._inputs, strict=True))
        """The inputs, the tensors that the chip can compute, and those asked of the host so far."""
        self._masks: dict[object, Node] = {}
        self._states: dict[Value, Node] = {}
        self._reasons: dict[Layer, str] = {}

    def read(self) -> RealGraph:
        """The graph."""
        for step in self._trace.steps_for(self._model.outputs, is_given=lambda value: False):
            if any(map(is_real, step.outputs)) or step.operator == LSTM:
                self._add(step)
        named = self._model.named_outputs.items()
        outputs = [Output(name, self._output(value), value.dtype) for name, value in named]
        outputs += [Output(value.name, last) for value, last in self._states.items()]
        graph = RealGraph(self._inputs, outputs)
        graph.notes += translation.host_notes(graph, self._reasons, "layer")
        return graph

    def _add(self, step: Step) -> None:
        """Give an operator to the chip, or else note why the host must run it."""
        layer = Layer(step.name, step.operator)
        if pinned_bits(self._precision, layer) == ON_THE_HOST:
            require(step.operator != LSTM, f"{step.title} has state, so the host cannot run it")
            return
        try:
            self._check(step)
            call = Call(step, self._trace, self._node, self._masks, self._states)
            self._nodes.update(zip(step.outputs, _translate(call), strict=True))
        except (Unsupported, Malformed) as reason:
            if step.operator == LSTM:  # The host's share of a program keeps nothing between calls.
                raise Error(f"{step.title}: this kind of LSTM is not supported: {reason}") from None
            self._reasons[layer] = str(reason)
            if isinstance(reason, Inseparable):
                for value in (value for earlier in reason.steps for value in earlier.outputs):
                    self._nodes.pop(value, None)

    def _node(self, value: Value) -> Node:
        if value.variable and value not in self._nodes:  # See ``state.py``.
            self._inputs.append(Input(layer=Layer(value.name, "Input"), shape=value.shape))
            self._nodes[value] = self._inputs[-1]
        if value not in self._nodes:
            steps = self._trace.steps_for([value], self._nodes.__contains__)
            require(steps, f"nothing computes '{value.name}'")
            self._nodes[value] = host_node(self._trace, steps, value, self._node)
        return self._nodes[value]

    def _output(self, value: Value) -> Node:
        if not value.constant:
            return self._node(value)
        return translation.constant_output(value.name, self._trace.values[value])

    def _check(self, step: Step) -> None:
        trace = self._trace
        known: dict[Node, Array] = {}

        def stand_in(value: Value) -> Node:
            node = Node(layer=Layer(value.name, "Input"), shape=value.shape)
            known[node] = as_computed(trace.values[value])
            return node

        call = Call(step, trace, stand_in)
        nodes = _translate(call)
        is_half = any(value.type == "float16" for value in step.inputs + step.outputs)
        tolerance = translation.HALF_TOLERANCE if is_half else translation.TOLERANCE
        if step.operator == LSTM and not all(map(is_real, step.inputs)):
            tolerance = ROUNDED_RECURRENCE
        for value, node in zip(step.outputs, nodes, strict=True):
            result = evaluate(node, known)
            if not translation.agrees(result, trace.values[value], tolerance, rounding_error(call)):
                raise Unsupported("on chip its result would differ from LiteRT's")


def _translate(call: Call) -> Sequence[Node]:
    step = call.step
    if step.operator not in OPERATORS:
        raise Unsupported("the machine has no such operator")
    audit.before_lowering(step)
    try:
        with np.errstate(all="ignore"):
            results = OPERATORS[step.operator](call)
    except MISFITS as error:  # LiteRT has run it, so the host can.
        raise Unsupported(f"its operands are of an unusual form: {error}") from None
    audit.require_all_read(step)
    nodes = [results] if isinstance(results, Node) else results
    require(len(nodes) == len(step.outputs), f"it should have {len(nodes)} outputs")
    return nodes
