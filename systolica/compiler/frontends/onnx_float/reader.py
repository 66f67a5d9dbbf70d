"""Walk the file's nodes, and give each to the chip or to the host.

Each node is translated twice. The first time its operands are stand-ins that hold ONNX Runtime's
own values, and the result must be ONNX Runtime's too. Only then does it join the graph.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from systolica.compiler.frontends.onnx_float.call import Call, Tensors, UnsupportedError
from systolica.compiler.frontends.onnx_float.dynamic import float_steps
from systolica.compiler.frontends.onnx_float.host import HostParts
from systolica.compiler.frontends.onnx_float.masked import Masked
from systolica.compiler.frontends.onnx_float.operators import OPERATORS
from systolica.compiler.frontends.onnx_float.trace import Step, Trace, steps_for
from systolica.compiler.frontends.translation import (
    HALF_TOLERANCE,
    TOLERANCE,
    agrees,
    constant_output,
    host_notes,
)
from systolica.compiler.real.builder import RealBuilder
from systolica.compiler.real.graph import (
    Array,
    Constant,
    Input,
    Node,
    Output,
    RealGraph,
    as_computed,
    evaluate,
)
from systolica.compiler.real.pins import ON_THE_HOST, Precision, pinned_bits
from systolica.isa.program import Layer

ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Cast"}
MASKED = "no integers hold a mask's huge numbers, and only a softmax can do without them"


class Reader:
    """Turns one model into a graph, in which no pattern has been looked for yet."""

    has_history = True

    def __init__(self, model: ModelProto, specimen: Sequence[Array], precision: Precision) -> None:
        self._precision = precision
        self._trace = trace = Trace(model, specimen)
        self._inputs = [
            Input(layer=Layer(name, "Input"), shape=trace.shapes[name], dtype=trace.dtypes[name])
            for name in (value.name for value in model.graph.input)
        ]
        self._outputs = [value.name for value in model.graph.output]
        self._nodes: dict[str, Node] = {node.layer.name: node for node in self._inputs}
        """The inputs, and the tensors that the chip can compute."""
        self._host = HostParts(trace, self._nodes)
        self._masked = Masked(trace)
        self._reasons: dict[Layer, str] = {}

        producers = {name: step for step in float_steps(model) for name in step.outputs}
        self._steps = steps_for(self._outputs, producers, trace.shapes.__contains__)
        self._readers = Counter(name for step in self._steps for name in step.inputs)
        self._readers.update(self._outputs)

    def read(self) -> RealGraph:
        """The graph."""
        trace = self._trace
        waiting = self._readers.copy()
        for step in self._steps:
            trace.run(step)
            self._masked.follow(step)
            if any(name in self._masked for name in step.outputs):
                if trace.after_products.intersection(step.outputs):
                    self._reasons[step.layer] = MASKED
            elif self._is_for_the_chip(step):
                try:
                    self._check(step)
                    self._nodes.update(self._translate(step, self))
                except UnsupportedError as reason:
                    self._reasons[step.layer] = str(reason)
            waiting.subtract(step.inputs)
            for name in step.inputs:
                if not waiting[name]:
                    trace.release(name)
        outputs = [Output(name, self._output(name), trace.dtypes[name]) for name in self._outputs]
        graph = RealGraph(self._inputs, outputs)
        graph.notes += host_notes(graph, self._reasons, "node")
        return graph

    def node(self, name: str) -> Node:
        """See :class:`Tensors`."""
        if name in self._masked:
            raise UnsupportedError(MASKED)
        return self._node(name)

    def _node(self, name: str) -> Node:
        if name in self._trace.constants:
            return _constant(self._trace, name)
        return self._nodes.get(name) or self._host.compute(name, self._nodes.__contains__)

    def from_host(self, name: str) -> Node:
        """See :class:`Tensors`."""
        trace = self._trace

        def is_given(source: str) -> bool:
            from_chip = source in self._nodes and source in trace.after_products
            return source not in trace.producers or (from_chip and source != name)

        if name in trace.constants or is_given(name):
            return self.node(name)
        return self._host.compute(name, is_given)

    def _output(self, name: str) -> Node:
        if name in self._trace.constants:
            return constant_output(name, self._trace.values[name])
        return self._node(name)

    def _is_for_the_chip(self, step: Step) -> bool:
        trace = self._trace
        if not any(trace.is_float(name) and name not in trace.constants for name in step.outputs):
            return False
        if pinned_bits(self._precision, step.layer) == ON_THE_HOST:
            return False

        # The host looks up a token's embeddings. Their sum is then one tensor to send, not three.
        def is_from_host(name: str) -> bool:
            is_early = name not in self._nodes and name not in trace.after_products
            return is_early and self._readers[name] == 1

        variables = [name for name in step.inputs if name not in trace.constants]
        return not (step.operator in ARITHMETIC and all(map(is_from_host, variables)))

    def _translate(self, step: Step, tensors: Tensors) -> dict[str, Node]:
        if step.operator not in OPERATORS:
            raise UnsupportedError("the machine has no such operator")
        call = Call(step, self._trace, tensors)
        with np.errstate(all="ignore"):
            results = OPERATORS[step.operator].translate(call)
        if call.unread:
            raise UnsupportedError(f"its attribute {min(call.unread)} is not supported")
        nodes = [results] if isinstance(results, Node) else results
        named = zip(step.proto.output, nodes, strict=False)
        return {name: node for name, node in named if name and node}

    def _check(self, step: Step) -> None:
        trace = self._trace
        stand_ins = _StandIns(trace)
        is_half = any(trace.dtypes[name] == np.float16 for name in step.inputs + step.outputs)
        for name, node in self._translate(step, stand_ins).items():
            result = evaluate(node, stand_ins.values)
            if not agrees(result, trace.values[name], HALF_TOLERANCE if is_half else TOLERANCE):
                raise UnsupportedError("on chip its result would differ from ONNX Runtime's")


class _StandIns:
    """Nodes without inputs, that hold the specimen's values. See :class:`Tensors`."""

    has_history = False

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.values: dict[Node, Array] = {}

    def node(self, name: str) -> Node:
        if name in self._trace.constants:
            return _constant(self._trace, name)
        node = Node(layer=Layer(name, "Input"), shape=self._trace.shapes[name])
        # A NaN is what a guard after a softmax selects away. The chip has a number there.
        values = as_computed(self._trace.values[name])
        self.values[node] = np.where(np.isnan(values), 0, values)
        return node

    from_host = node


def _constant(trace: Trace, name: str) -> Constant:
    return RealBuilder(Layer(name, "Constant")).constant(trace.values[name])
