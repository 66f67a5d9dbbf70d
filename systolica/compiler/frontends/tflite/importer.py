"""The walk over a model: each operator goes on chip, is folded, or joins a call to the host.

An operator whose operands are all constants is *folded*: LiteRT computes it now. Any other goes on
chip if it has a lowering, and if that lowering reads all that the file says about it. The rest go
to the host, where LiteRT runs them, or are refused by name if it will not.

Every switch between the machine and the host splits the program, so the work is gathered into
*rounds*: even ones on the machine, odd ones on the host. An operator takes the earliest round of
its kind that its inputs allow. In a model with two branches, each CONV_2D, GATHER, CONV_2D, both
first convolutions fall in round 0, both gathers in round 1 and both last convolutions in round 2.
So the host is called once, whatever the order in the file.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.frontends.tflite import audit, edges, runtime, tables
from systolica.compiler.frontends.tflite.lstm import CELL, HIDDEN, LSTM
from systolica.compiler.frontends.tflite.macs import count_macs
from systolica.compiler.frontends.tflite.model import Model, Node, Value
from systolica.compiler.frontends.tflite.refusals import Malformed, Unsupported, require
from systolica.compiler.frontends.tflite.registry import (
    OPERATORS,
    QUANTIZED_TYPES,
    Context,
    has_one_scale,
    quantization,
)
from systolica.compiler.frontends.tflite.writing import cut
from systolica.compiler.ir.graph import Graph, HostCall, Operation, Port
from systolica.compiler.ir.kernel import needed
from systolica.compiler.ir.tensor import Tensor
from systolica.errors import Error

MATCHES = ("litert", "tflite-micro")
"""The runtimes whose rounding can be reproduced."""
STATEFUL = {
    "ASSIGN_VARIABLE",
    "CALL_ONCE",
    "HASHTABLE",
    "MULTINOMIAL",
    "RANDOM_STANDARD_NORMAL",
    "RANDOM_UNIFORM",
    "READ_VARIABLE",
    "VAR_HANDLE",
}
SHAPE_READERS = ("SHAPE", "RANK", "ZEROS_LIKE")
"""The operators whose results do not depend on the values of their input."""
MISFITS = (ValueError, IndexError, TypeError, ArithmeticError)
"""What Python and numpy raise when an operator's operands do not fit together."""
BEFORE_ALL_ROUNDS = -1


def read(
    data: bytes,
    *,
    match: str = "litert",
    expose: bool = False,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Graph:
    """The graph of a ``.tflite`` file, rounding as the runtime ``match`` does.

    With ``expose``, every operator's outputs follow the model's own, under their tensors' names.
    ``signature`` chooses the entry point, and ``shapes`` gives, by name, those of the inputs that
    have open sizes.
    """
    if match not in MATCHES:
        raise Error(f"cannot match the runtime '{match}': choose {' or '.join(MATCHES)}")
    model = Model(data, signature)
    refuse_unfit(model)
    if is_float(model):
        raise Error("the model computes in floating point, so it has to be quantised first")
    model.fix_sizes(shapes or {})
    model.settle_sizes()
    importer = _Importer(model, micro=match == "tflite-micro")
    with np.errstate(all="ignore"):  # Float32 overflows to infinity in the kernels too.
        return importer.graph(expose)


def is_float(model: Model) -> bool:
    """Whether the model computes in floating point only, however it stores its weights."""
    computed = set(model.inputs)
    for node in model.nodes:
        if node.operator not in SHAPE_READERS and not computed.isdisjoint(node.inputs):
            computed.update(node.outputs)
    results = computed.difference(model.inputs)
    has_floats = any(value.type in ("float16", "float32") for value in results)
    return has_floats and not any(x.type in QUANTIZED_TYPES and len(x.scales) for x in results)


def refuse_unfit(model: Model) -> None:
    """Raise an ``Error`` if no front end can take the model."""
    operators = {node.operator for node in model.all_nodes()}
    if "edgetpu-custom-op" in operators or "ethos-u" in operators:
        raise Error("the model is compiled for another accelerator: use the file it was made from")
    stateful = {node.operator for node in model.all_nodes() if _has_other_state(model, node)}
    if stateful:
        raise Error(
            f"the model keeps state between calls ({', '.join(sorted(stateful))}), which is only "
            "supported inside an LSTM: export it unrolled, with its state as inputs and outputs"
        )
    require(model.outputs, "the model has no outputs")


def _has_other_state(model: Model, node: Node) -> bool:
    """Whether ``node`` keeps any state but that of an LSTM, which the machine can hold."""
    variables = {
        place: value for place, value in enumerate(node.operands) if value and value.variable
    }
    if node.operator == LSTM and node in model.nodes:
        return any(
            place not in (HIDDEN, CELL) or value in model.inputs
            for place, value in variables.items()
        )
    return bool(variables) or node.operator in STATEFUL


@contextmanager
def _blame(node: Node) -> Iterator[None]:
    """Name the layer in an error."""
    try:
        yield
    except Error as error:
        raise Error(f"{node.title}: {error}") from None
    except MISFITS as error:
        raise Error(f"{node.title} is malformed: {error}") from None


def _chip_round(earliest: int) -> int:
    return earliest if earliest % 2 == 0 else earliest + 1


def _host_round(earliest: int) -> int:
    return earliest if earliest % 2 == 1 else earliest + 1


class _Importer:
    def __init__(self, model: Model, micro: bool) -> None:
        self.model = model
        self.context = Context(micro=micro)
        self.layers: dict[Node, int] = {}
        self.rounds: dict[Value, int] = {}
        """The round in which each value is computed."""
        self.producers: dict[Value, Node] = {}
        self.on_chip: dict[int, list[Operation]] = defaultdict(list)
        self.on_host: dict[int, list[Node]] = defaultdict(list)

    def graph(self, expose: bool) -> Graph:
        model = self.model
        graph = self.context.graph
        graph.inputs = [self._input(name, value) for name, value in model.named_inputs.items()]

        nodes = {node: node for node in model.nodes}
        if not self.context.micro:  # The tables would round as LiteRT does.
            nodes = tables.collapse(model, expose)
        for original in model.nodes:
            layer = self.context.begin(original.name, original.operator)
            if node := nodes.get(original):
                self.layers[node] = layer
                with _blame(node):
                    self._add(node)

        outputs = {
            name: value
            for name, value in model.results(all_tensors=expose).items()
            if name in model.named_outputs or not value.constant
        }
        graph.outputs = [replace(self._port(value), name=name) for name, value in outputs.items()]
        operations = self._in_order(list(nodes.values()), list(outputs.values()))
        graph.operations = needed(operations, {port.tensor.storage for port in graph.ports})
        return graph

    def _input(self, name: str, value: Value) -> Port:
        require(value.size, f"the input '{name}' has an empty axis")
        # An input may come with contents, which are only its default.
        value.constant = False
        value.data = None
        self._place(value, Tensor.new(value.name, value.dtype, value.shape), BEFORE_ALL_ROUNDS)
        low, high = edges.unclipped_range(self.model, value) or (None, None)
        return replace(self._port(value), name=name, low=low, high=high)

    def _in_order(self, nodes: list[Node], outputs: list[Value]) -> list[Operation]:
        """All operations, round by round."""
        last_reads = dict.fromkeys(outputs, math.inf)
        for node in nodes:
            round_ = self.rounds.get(node.outputs[0], BEFORE_ALL_ROUNDS)
            for value in node.inputs:
                last_reads[value] = max(last_reads.get(value, round_), round_)
        # This comes first, since a call can add a copy to a round on chip.
        calls = {round_: self._calls(round_, last_reads) for round_ in self.on_host}
        work = self.on_chip | calls
        return [operation for round_ in sorted(work) for operation in work[round_]]

    def _place(self, value: Value, tensor: Tensor, round_: int) -> None:
        self.context.tensors[value] = tensor
        self.rounds[value] = round_

    def _take_operations(self, earliest: int) -> None:
        """Move what the context has built into the first round on chip from ``earliest`` on."""
        self.on_chip[_chip_round(earliest)] += self.context.graph.operations
        self.context.graph.operations = []

    def _add(self, node: Node) -> None:
        computed = _computed_inputs(node)
        for value in computed:
            require(value in self.rounds, f"nothing computes its input '{value.name}' before it")
        require(node.outputs, "it has no output")
        for value in node.outputs:
            fresh = not (value.constant or value in self.rounds or value in self.producers)
            require(fresh, f"its output '{value.name}' already has a value")
            self.producers[value] = node
        earliest = max((self.rounds[value] for value in computed), default=0)

        if isinstance(node, tables.TableNode):
            require(node.inputs[0].size, "its input is empty")
            self._keep(node, [node.lower(self.context)], _chip_round(earliest))
        elif not computed and not _has_state(node):
            self._fold(node)
        elif node.operator not in OPERATORS or not self._try_on_chip(node, _chip_round(earliest)):
            self._leave_to_host(node, _host_round(earliest))

    def _try_on_chip(self, node: Node, round_: int) -> bool:
        """Lower ``node``. If the host must run it instead, leave only a note, and return False."""
        declared = [value.shape for value in node.outputs]
        try:
            self._lower(node, round_)
            return True
        except (Unsupported, Malformed) as reason:
            self.context.graph.operations = []
            for value, shape in zip(node.outputs, declared, strict=True):
                value.resize(shape)
            if isinstance(reason, Malformed):
                if _has_state(node) or not self._litert_accepts(node):
                    raise
            elif _has_state(node):  # The host's share of a program keeps nothing between calls.
                raise Error(f"this kind of LSTM is not supported: {reason}") from None
            if edges.kind(node) is None and node.outputs[0].type in QUANTIZED_TYPES:
                self.context.graph.notes.append(f"{node.title} runs on the host: {reason}")
            return False

    def _lower(self, node: Node, round_: int) -> None:
        audit.before_lowering(node)
        self.context.doubts = []
        results = OPERATORS[node.operator](self.context, node)
        doubts = self.context.doubts + audit.after_lowering(node)
        if doubts and not (self.context.micro or _has_state(node)):
            self._settle(node, doubts[0])
        if isinstance(results, np.ndarray):
            _make_constant(node.outputs[0], results)
        else:
            self._keep(node, results if isinstance(results, list) else [results], round_)

    def _settle(self, node: Node, doubt: str) -> None:
        """Have LiteRT run an odd node once. Its kernel either ignores what is odd, or refuses."""
        inputs = _computed_inputs(node)
        zeros = [np.zeros(value.shape, value.dtype) for value in inputs]
        try:
            runtime.run(cut(self.model, [node], inputs, node.outputs), zeros)
        except Error as error:
            raise Error(f"{doubt}, and {error}") from None

    def _keep(self, node: Node, tensors: list[Tensor], round_: int) -> None:
        """Take the node's results, and the operations that make them."""
        require(len(tensors) == len(node.outputs), f"it should have {len(tensors)} outputs")
        for value, tensor in zip(node.outputs, tensors, strict=True):
            if not tensor.size or value.type != tensor.dtype.name:
                raise Unsupported(f"'{value.name}' is empty or of another type")
            value.resize(tensor.shape)
            self._place(value, tensor, round_)
        self._take_operations(round_)

    def _prepare(self, node: Node) -> bytes:
        """The file of one node, once LiteRT has accepted it and worked out its outputs' shapes."""
        data = cut(self.model, [node], _computed_inputs(node), node.outputs)
        for value, shape in zip(node.outputs, runtime.output_shapes(data), strict=True):
            value.resize(shape)
        return data

    def _litert_accepts(self, node: Node) -> bool:
        try:
            self._prepare(node)
        except Error:
            return False
        return True

    def _fold(self, node: Node) -> None:
        """Compute an operator of constants now, such as the arithmetic on a shape."""
        results = runtime.run(self._prepare(node), [])
        for value in node.outputs:
            _make_constant(value, results[value.name])

    def _leave_to_host(self, node: Node, round_: int) -> None:
        if edges.kind(node):
            node.outputs[0].resize(node.inputs[0].shape)
        else:
            self._prepare(node)
            if self.context.micro:
                self.context.unlike_micro()
        self.context.count_macs(count_macs(node))
        self.on_host[round_].append(node)
        for value in node.outputs:
            self._place(value, Tensor.new(value.name, value.dtype, value.shape), round_)

    def _port(self, value: Value) -> Port:
        """A value as the host reads or writes it, copied if it is only a view."""
        context = self.context
        if value.data is not None:
            tensor = Tensor.constant(value.name, value.data)
        else:
            require(value in self.rounds, f"nothing computes the output '{value.name}'")
            if value in self.producers:
                context.layer = self.layers[self.producers[value]]
                context.tensors[value] = context.alone(context.tensors[value])
                self._take_operations(self.rounds[value])
            tensor = context.tensors[value]
        if has_one_scale(value):
            meaning = quantization(value)
            return Port(value.name, tensor, meaning.double, meaning.zero_point)
        return Port(value.name, tensor)

    def _calls(self, round_: int, last_reads: dict[Value, float]) -> list[Operation]:
        """A round on the host: steps to and from floats each alone, or else one call to LiteRT."""
        nodes = self.on_host[round_]
        if all(edges.kind(node) for node in nodes):
            return [
                self._call([node], str(edges.kind(node)), node.inputs, node.outputs)
                for node in nodes
            ]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys(value for node in nodes for value in _computed_inputs(node))
        inputs = [value for value in used if value not in made]
        outputs = [value for value in made if last_reads.get(value, round_) > round_]
        return [self._call(nodes, "litert", inputs, outputs)]

    def _call(
        self, nodes: list[Node], runtime: str, inputs: list[Value], outputs: list[Value]
    ) -> HostCall:
        return HostCall(
            layers=tuple(self.layers[node] for node in nodes),
            runtime=runtime,
            model=cut(self.model, nodes, inputs, outputs) if runtime == "litert" else b"",
            inputs=tuple(map(self._port, inputs)),
            outputs=tuple(map(self._port, outputs)),
        )


def _computed_inputs(node: Node) -> list[Value]:
    """The operands that come from the model's inputs or from other nodes, each once."""
    computed = [value for value in node.inputs if not (value.constant or value.variable)]
    return list(dict.fromkeys(computed))


def _has_state(node: Node) -> bool:
    return any(value.variable for value in node.inputs)


def _make_constant(value: Value, data: NDArray[Any]) -> None:
    value.resize(data.shape)
    value.constant = True
    value.data = data
