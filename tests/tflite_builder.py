"""Small ``.tflite`` files, built operator by operator.

model = TfliteBuilder()
x = model.input((1, 8), scale=0.1)
y = model.add("TANH", [x], model.tensor((1, 8), scale=1 / 128))
data = model.finish(y)
"""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from systolica.compiler.frontends.tflite.writing import pack

LAST_SHORT_CODE = 127


class TfliteBuilder:
    """Tensors are known by their index."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.buffers = [schema.BufferT()]
        self.codes = []
        self.subgraphs = [self.graph]
        self.signatures = []

    def subgraph(self):
        """A builder of one more subgraph in the same file."""
        other = copy.copy(self)
        other.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.subgraphs.append(other.graph)
        return other

    def sign(self, key, inputs, outputs):
        """Make this subgraph a signature. ``inputs`` and ``outputs`` give tensors by name."""

        def entries(named):
            return [schema.TensorMapT(name, index) for name, index in named.items()]

        index = self.subgraphs.index(self.graph)
        self.signatures.append(schema.SignatureDefT(entries(inputs), entries(outputs), key, index))

    def tensor(self, shape=(), dtype="int8", scale=None, zero_point=0, axis=0, name=None):
        """A tensor for an operator to write. Runtimes work out its shape if it is wrong.

        A size of None is open.
        """
        index = len(self.graph.tensors)
        tensor = schema.TensorT(
            shape=[1 if n is None else int(n) for n in shape],
            type=getattr(schema.TensorType, np.dtype(dtype).name.upper()),
            name=f"t{index}" if name is None else name,
        )
        if any(n is None for n in shape):
            tensor.shapeSignature = [-1 if n is None else int(n) for n in shape]
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales,
                zeroPoint=np.full(len(scales), zero_point, np.int64),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(tensor)
        return index

    def input(self, *arguments, **settings):
        self.graph.inputs.append(self.tensor(*arguments, **settings))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", **settings):
        values = np.asarray(values, dtype)
        index = self.tensor(values.shape, dtype, **settings)
        self.graph.tensors[index].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def int4(self, codes, block_scales=None, **settings):
        """A constant of 4-bit ``codes``, perhaps with float16 scales for blocks of each row."""
        nibbles = np.pad(np.ravel(codes) % 16, (0, codes.size % 2))
        index = self.constant(nibbles[::2] + 16 * nibbles[1::2], "uint8", **settings)
        tensor = self.graph.tensors[index]
        tensor.shape = list(codes.shape)
        tensor.type = schema.TensorType.INT4
        if block_scales is not None:
            scales = self.constant(block_scales, "float16")
            tensor.quantization = schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(scales, -1, codes.size // block_scales.size),
            )
        return index

    def add(self, operator, inputs, outputs, options=None, version=1, **fields):
        """Add an operator, with ``fields`` in the schema's table ``<options>Options``.

        An input may be None to leave it out, or a list for an int32 constant. Returns ``outputs``.
        """
        number = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(
            min(number, LAST_SHORT_CODE), version=version, builtinCode=number
        )
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode = operator
        self.codes.append(code)
        node = schema.OperatorT(
            len(self.codes) - 1,
            [-1 if i is None else self.constant(i) if isinstance(i, list) else i for i in inputs],
            outputs if isinstance(outputs, list) else [outputs],
        )
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            node.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(node)
        return outputs

    def finish(self, *outputs):
        """The file."""
        self.graph.outputs = list(outputs)
        return pack(self.codes, self.subgraphs, self.buffers, self.signatures or None)
