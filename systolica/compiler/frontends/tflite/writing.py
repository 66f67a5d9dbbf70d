"""Writes ``.tflite`` files: from the schema's tables, or cut from a larger model."""

import copy
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from systolica.compiler.frontends.tflite.fields import Table, listed
from systolica.compiler.frontends.tflite.model import (
    ABSENT,
    IDENTIFIER,
    SCHEMA_VERSION,
    Model,
    Node,
    Value,
    callee_fields,
    has_misplaced_axis,
)


def cut(
    model: Model, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> bytes:
    """A file that holds only ``nodes``, with the shapes and constants known by now."""
    return _Cut(model).write(nodes, inputs, outputs)


def pack(
    codes: list[Table],
    subgraphs: list[Table],
    buffers: list[Table],
    signatures: list[Table] | None = None,
) -> bytes:
    """The file that holds these tables of the schema."""
    model = schema.ModelT(SCHEMA_VERSION, operatorCodes=codes, subgraphs=subgraphs, buffers=buffers)
    model.signatureDefs = signatures
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


class _Cut:
    """A new file in the making. Its tables refer to one another by index, so all are renumbered."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.file = model.file
        self.main = schema.SubGraphT(tensors=[], operators=[])
        self.subgraphs = [self.main]
        self.buffers = [schema.BufferT()]  # By convention, buffer 0 is empty.
        self.codes: list[Table] = []
        self.tensor_numbers = {ABSENT: ABSENT}
        self.subgraph_numbers: dict[int, int] = {}

    def write(
        self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> bytes:
        self.main.inputs = [self._add_tensor(value.index) for value in inputs]
        self.main.outputs = [self._add_tensor(value.index) for value in outputs]
        for node in nodes:
            operator = self._copy_operator(node.source)
            for role in ("inputs", "outputs", "intermediates"):
                indices = listed(getattr(operator, role))
                setattr(operator, role, [self._add_tensor(index) for index in indices])
            self.main.operators.append(operator)
        return pack(self.codes, self.subgraphs, self.buffers)

    def _add_tensor(self, index: int) -> int:
        """The new index of a tensor of the main subgraph."""
        if index in self.tensor_numbers:
            return self.tensor_numbers[index]
        value = self.model.values[index]
        tensor = self._copy_tensor(self.model.main.tensors[index], value.data)
        tensor.name = value.name
        tensor.shape = value.shape
        tensor.shapeSignature = None
        self.tensor_numbers[index] = len(self.main.tensors)
        self.main.tensors.append(tensor)
        if tensor.quantization:
            tensor.quantization = copy.copy(tensor.quantization)
            if has_misplaced_axis(value):
                tensor.quantization.quantizedDimension = 0
            # Quantisation by blocks keeps its scales and zero points in other tensors.
            details = tensor.quantization.details = copy.copy(tensor.quantization.details)
            for role in ("scales", "zeroPoints"):
                if hasattr(details, role):
                    setattr(details, role, self._add_tensor(getattr(details, role)))
        return self.tensor_numbers[index]

    def _add_subgraph(self, index: int) -> int:
        """The new index of a subgraph that an operator calls."""
        if index not in self.subgraph_numbers:
            subgraph = copy.copy(self.file.subgraphs[index])
            self.subgraph_numbers[index] = len(self.subgraphs)
            self.subgraphs.append(subgraph)
            subgraph.tensors = [self._copy_tensor(tensor) for tensor in listed(subgraph.tensors)]
            subgraph.operators = [self._copy_operator(op) for op in listed(subgraph.operators)]
        return self.subgraph_numbers[index]

    def _copy_tensor(self, tensor: Table, data: NDArray[Any] | None = None) -> Table:
        tensor = copy.copy(tensor)
        if data is None:
            self.buffers.append(self.file.buffers[tensor.buffer])
        else:
            self.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        tensor.buffer = len(self.buffers) - 1
        return tensor

    def _copy_operator(self, operator: Table) -> Table:
        operator = copy.deepcopy(operator)
        code = self.file.operatorCodes[operator.opcodeIndex]
        if code not in self.codes:
            self.codes.append(code)
        operator.opcodeIndex = self.codes.index(code)
        for options, name in callee_fields(operator):
            old = getattr(options, name)
            if isinstance(old, int):
                setattr(options, name, self._add_subgraph(old))
            else:
                setattr(options, name, [self._add_subgraph(index) for index in listed(old)])
        return operator
