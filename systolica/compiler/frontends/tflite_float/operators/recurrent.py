"""The float LSTM, unrolled over time. ``tflite/lstm.py`` gives its equations and its operands."""

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from systolica.compiler.frontends.tflite import lstm
from systolica.compiler.frontends.tflite.lstm import CANDIDATE, FORGET, INPUT, OUTPUT
from systolica.compiler.frontends.tflite.refusals import Unsupported
from systolica.compiler.frontends.tflite_float.call import Call, operator, real_values
from systolica.compiler.frontends.translation import MOST_STEPS
from systolica.compiler.real import curves
from systolica.compiler.real.composites import SharedProduct
from systolica.compiler.real.graph import Array, Node


@operator(lstm.LSTM)
def sequence_lstm(call: Call) -> Node:
    """Up to 4,096 steps, also with coupled gates, peepholes, a projection and clips. Its state
    carries over between calls. Layer norm is refused.
    """
    build = call.build
    if any(call.step.operands[lstm.LAYER_NORM :]):
        raise Unsupported("it has layer normalisation")
    cell = _Cell(call)
    time_axis = 0 if cell.options.timeMajor else 1
    x = call.operand()
    if x.shape[time_axis] > MOST_STEPS:
        raise Unsupported(f"it has more than {MOST_STEPS} steps")
    # What the gates take from the input is one product for all steps.
    from_inputs = build.fully_connected(x, cell.joined(lstm.WEIGHTS), cell.joined(lstm.BIASES))
    from_inputs = build.move_axis(from_inputs, time_axis, 0)

    variables = call.value(lstm.HIDDEN), call.value(lstm.CELL)
    if any(value.constant or not value.variable for value in variables):
        raise Unsupported("its state is not a variable without contents")
    batch = from_inputs.shape[1]
    hidden, memory = (build.reshape(call.node(value), (batch, -1)) for value in variables)
    results = []
    for time in range(from_inputs.shape[0]):
        hidden, memory = cell.step(build.index(from_inputs, time), hidden, memory)
        results.append(build.index(hidden, (slice(None),) * time_axis + (None,)))
    for value, last in zip(variables, (hidden, memory), strict=True):
        if value in call.states:
            raise Unsupported(f"it shares '{value.name}' with another layer")
        call.states[value] = build.reshape(last, value.shape)
    return build.concatenate(results, time_axis)


class _Cell:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.build = call.build
        self.options = call.step.options("UnidirectionalSequenceLSTM")
        self.options.pass_over("asymmetricQuantizeInputs")
        self.is_coupled = not call.step.optional(lstm.WEIGHTS + INPUT)
        # The gates lie side by side, with those that take a sigmoid first.
        self.gates = [FORGET, OUTPUT, CANDIDATE]
        if not self.is_coupled:
            self.gates.insert(0, INPUT)
        self.recurrent = SharedProduct(self.build, self.joined(lstm.RECURRENT_WEIGHTS))
        self.projection = None
        self.projection_clip = self.options.projClip or np.inf
        if weights := call.step.optional(lstm.PROJECTION):
            bias = call.step.optional(lstm.PROJECTION_BIAS)
            real_bias = real_values(bias) if bias else None
            self.projection = SharedProduct(self.build, real_values(weights), real_bias)

    def joined(self, first: int) -> Array:
        """The gates' weights or biases, whose operands start at ``first``, as one array."""
        return np.concatenate([real_values(self.call.value(first + gate)) for gate in self.gates])

    def step(self, from_input: Node, hidden: Node, memory: Node) -> tuple[Node, Node]:
        """The next hidden state and cell."""
        build = self.build
        cells = memory.channels
        sums = build.add(from_input, self.recurrent(hidden))
        all_opened = build.function(build.index(sums, np.s_[:, :-cells]), curves.sigmoid)

        def part(x: Node, gate: int) -> Node:
            first = self.gates.index(gate) * cells
            return build.index(x, np.s_[:, first : first + cells])

        def opened(gate: int, memory: Node) -> Node:
            if not self.call.step.optional(lstm.PEEPHOLES[gate]):
                return part(all_opened, gate)
            seen = build.multiply(memory, self.call.operand(lstm.PEEPHOLES[gate]))
            return build.function(build.add(part(sums, gate), seen), curves.sigmoid)

        keep = opened(FORGET, memory)
        admit = build.scale(keep, -1, 1) if self.is_coupled else opened(INPUT, memory)
        candidate = self._squashed(part(sums, CANDIDATE))
        memory = build.add(build.multiply(keep, memory), build.multiply(admit, candidate))
        limit = self.options.cellClip or np.inf
        memory = build.clip(memory, -limit, limit)
        hidden = build.multiply(opened(OUTPUT, memory), self._squashed(memory))
        if self.projection:
            limit = self.projection_clip
            hidden = build.clip(self.projection(hidden), -limit, limit)
        return hidden, memory

    def _squashed(self, x: Node) -> Node:
        if self.options.fusedActivationFunction == Activation.TANH:
            return self.build.function(x, np.tanh)
        return self.call.activated(x, self.options)
