"""LSTM, GRU and plain recurrent layers, unrolled over time.

What the gates take from the input does not depend on the state. So that is one product for all
steps, and each step adds only the product of its state.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from systolica.compiler.frontends.onnx_float import masks
from systolica.compiler.frontends.onnx_float.call import Call, UnsupportedError, operator
from systolica.compiler.frontends.onnx_float.operators.functions import FUNCTIONS
from systolica.compiler.frontends.translation import MOST_STEPS
from systolica.compiler.real.builder import RealBuilder
from systolica.compiler.real.composites import SharedProduct
from systolica.compiler.real.graph import FLOAT, Constant, Node

Activation = Callable[[Node], Node]
State = list[Node]
"""The hidden state, and for an LSTM then the cell state. Each is ``[batch, hidden]``."""

DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
CURVES = FUNCTIONS | {
    "Affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "ScaledTanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
}


class _Cell:
    """One direction of a layer."""

    def __init__(self, call: Call, direction: int, activations: list[Activation]) -> None:
        self.call = call
        self.build = call.build
        self.direction = direction
        self.activations = activations
        self.weights = call.constant(2)[direction]
        self.hidden = self.weights.shape[1]
        zeros = np.zeros((2, 2 * len(self.weights)))
        self.input_bias, self.state_bias = np.split(call.constant(3, zeros)[direction], 2)
        self.prepare()

    def prepare(self) -> None:
        """Make the products of the state. Its bias joins the input's, where it can."""
        self.product = SharedProduct(self.build, self.weights)
        self.input_bias = self.input_bias + self.state_bias

    def gates(self, x: Node, first: int, count: int = 1) -> Node:
        """Some of the gates that lie side by side in ``x``."""
        return self.build.index(x, np.s_[:, first * self.hidden : (first + count) * self.hidden])

    def step(self, from_input: Node, state: State) -> State:
        """The next state."""
        return [self.activations[0](self.build.add(from_input, self.product(state[0])))]


class _GatedCell(_Cell):
    """A GRU. Its gates are update, reset and candidate."""

    def prepare(self) -> None:
        self.resets_late = self.call.attribute("linear_before_reset", 0)
        if self.resets_late:
            self.product = SharedProduct(self.build, self.weights, self.state_bias)
        else:
            self.product = SharedProduct(self.build, self.weights[: 2 * self.hidden])
            self.candidate_product = SharedProduct(self.build, self.weights[2 * self.hidden :])
            self.input_bias = self.input_bias + self.state_bias

    def step(self, from_input: Node, state: State) -> State:
        build = self.build
        gate, squash = self.activations
        (hidden,) = state
        from_state = self.product(hidden)
        both = gate(build.add(self.gates(from_input, 0, 2), self.gates(from_state, 0, 2)))
        update = self.gates(both, 0)
        reset = self.gates(both, 1)
        if self.resets_late:
            recalled = build.multiply(reset, self.gates(from_state, 2))
        else:
            recalled = self.candidate_product(build.multiply(reset, hidden))
        candidate = squash(build.add(self.gates(from_input, 2), recalled))
        return [build.add(candidate, build.multiply(update, build.subtract(hidden, candidate)))]


class _MemoryCell(_Cell):
    """An LSTM. Its gates are input, output, forget and candidate."""

    def step(self, from_input: Node, state: State) -> State:
        build = self.build
        gate, squash, squash_cell = self.activations
        hidden, cell = state
        sums = build.add(from_input, self.product(hidden))
        peepholes = self.call.constant(7)
        all_gates = gate(self.gates(sums, 0, 3))

        def opened(number: int, cell: Node) -> Node:
            if peepholes is None:
                return self.gates(all_gates, number)
            weights = build.constant(peepholes[self.direction].reshape(3, -1)[number])
            return gate(build.add(self.gates(sums, number), build.multiply(cell, weights)))

        admit = opened(0, cell)
        is_coupled = self.call.attribute("input_forget", 0)
        keep = build.scale(admit, -1, 1) if is_coupled else opened(2, cell)
        candidate = squash(self.gates(sums, 3))
        cell = build.add(build.multiply(keep, cell), build.multiply(admit, candidate))
        return [build.multiply(opened(1, cell), squash_cell(cell)), cell]


CELLS = {"RNN": _Cell, "GRU": _GatedCell, "LSTM": _MemoryCell}


@operator(
    " ".join(CELLS),
    "products and functions for each step",
    f"constant weights; at most {MOST_STEPS} steps",
)
def recurrent(call: Call) -> list[Node]:
    build = call.build
    call.ignore("hidden_size")
    call.require("layout", 0)  # ONNX Runtime has no other.
    x = call.operand(0)
    steps, batch, _ = x.shape
    if steps > MOST_STEPS:
        raise UnsupportedError(f"it has more than {MOST_STEPS} steps")
    mode = call.attribute("direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[mode]
    running = _running(call)

    sequences = []
    finals = []
    for direction, activations in enumerate(_activations(call, len(backwards))):
        cell = CELLS[call.step.operator](call, direction, activations)
        from_inputs = build.fully_connected(x, call.constant(1)[direction], cell.input_bias)
        zeros = build.constant(np.zeros((batch, cell.hidden)))
        state = [
            build.index(call.operand(index), direction) if call.has(index) else zeros
            for index in ((5, 6) if call.step.operator == "LSTM" else (5,))
        ]
        results = {}
        for time in range(steps)[:: -1 if backwards[direction] else 1]:
            after = cell.step(build.index(from_inputs, time), state)
            # A sequence that has ended keeps its state, and gives zeros.
            flags = build.index(running, time)
            results[time] = build.multiply(after[0], flags)
            state = [_chosen(build, flags, *pair) for pair in zip(after, state, strict=True)]
        sequences.append(build.stack([results[time] for time in range(steps)]))
        # ONNX Runtime gives zeros for a sequence of no steps, whatever its first state.
        finals.append([build.multiply(part, build.index(running, 0)) for part in state])

    # The directions lie side by side along the channels, as the next layer reads them.
    joined = build.reshape(build.concatenate(sequences, -1), (steps, batch, len(backwards), -1))
    return [build.move_axis(joined, 2, 1), *map(build.stack, zip(*finals, strict=True))]


def _running(call: Call) -> Node:
    """``[step, batch, 1]``: 1 while a sequence lasts, and then 0."""
    steps, batch, _ = call.shape(0)
    if not call.has(4):
        return call.build.constant(np.ones((steps, batch, 1)))
    times = call.trace.constant(np.arange(steps, dtype=FLOAT).reshape(-1, 1, 1))
    lengths = call.emit("Reshape", call.name(4), call.trace.constant([-1, 1]))
    lasts = call.emit("Less", times, masks.as_float(call, lengths))
    return call.tensors.from_host(masks.as_float(call, lasts))


def _chosen(build: RealBuilder, flags: Node, new: Node, old: Node) -> Node:
    if isinstance(flags, Constant) and flags.values.all():
        return new
    return build.add(build.multiply(new, flags), build.multiply(old, build.scale(flags, -1, 1)))


def _activations(call: Call, directions: int) -> list[list[Activation]]:
    """For each direction. Those that have an alpha or a beta take the next of the node's list."""
    build = call.build
    defaults = DEFAULT_ACTIVATIONS[call.step.operator]
    names = call.attribute("activations") or defaults * directions
    given = {key: call.attribute(f"activation_{key}", []) for key in ("alpha", "beta")}
    bound = call.attribute("clip", math.inf)
    known = {name.lower(): entry for name, entry in CURVES.items()}

    def activation(name: str, limit: float) -> Activation:
        if name == "relu":
            return lambda x: build.clip(x, 0, limit)
        if name not in known:
            raise UnsupportedError(f"its activation {name!r} is unknown")
        function, usual = known[name]
        settings = {key: given[key].pop(0) if given.get(key) else usual[key] for key in usual}
        curve = partial(function, **settings)
        return lambda x: build.function(build.clip(x, -limit, limit), curve)

    count = len(defaults)
    # The clip applies to the gates, and not to an LSTM's cell state.
    found = [
        activation(name.lower(), math.inf if number % count == 2 else bound)
        for number, name in enumerate(names)
    ]
    return [found[first : first + count] for first in range(0, count * directions, count)]
