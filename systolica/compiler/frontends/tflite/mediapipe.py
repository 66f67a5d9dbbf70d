"""MediaPipe's transposed convolution, as the builtin operator that means the same.

MediaPipe's segmenters end in the custom operator ``Convolution2DTransposeBias``, from the time
before ``TRANSPOSE_CONV`` had a bias. LiteRT runs it only in its XNNPACK delegate, which shows no
inner tensors. So the compiler and its reference both get a copy of the file with the builtin.

    custom:   (input, filter, bias), and the C struct {padding, stride_width, stride_height}
    builtin:  (the result's shape, filter, input, bias), and a table of options
"""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from systolica.compiler.frontends.tflite.fields import listed
from systolica.compiler.frontends.tflite.model import Model, Node
from systolica.compiler.frontends.tflite.writing import pack

CUSTOM = "Convolution2DTransposeBias"
PARAMETERS = struct.Struct("<3i")
PADDINGS = {1: schema.Padding.SAME, 2: schema.Padding.VALID}
"""By the value of C's ``TfLitePadding``, which counts differently from the schema."""
VERSION_WITH_BIAS = 3


def with_builtins(model: Model) -> bytes:
    """The file of ``model``, or a copy with those operators replaced."""
    nodes = [node for node in model.nodes if node.operator == CUSTOM and _is_plain(node)]
    if not nodes:
        return model.data
    file = model.file
    builtin = schema.BuiltinOperator.TRANSPOSE_CONV
    code = schema.OperatorCodeT(builtin, version=VERSION_WITH_BIAS, builtinCode=builtin)
    file.operatorCodes.append(code)
    for node in nodes:
        shape = np.array(node.outputs[0].shape, "<i4")
        file.buffers.append(schema.BufferT(data=shape.view(np.uint8)))
        model.main.tensors.append(
            schema.TensorT(shape.shape, schema.TensorType.INT32, buffer=len(file.buffers) - 1)
        )
        padding, across, down = PARAMETERS.unpack(_options(node))
        operator = node.source
        image, weights, bias = operator.inputs
        operator.opcodeIndex = len(file.operatorCodes) - 1
        operator.inputs = [len(model.main.tensors) - 1, weights, image, bias]
        operator.customOptions = None
        operator.builtinOptionsType = schema.BuiltinOptions.TransposeConvOptions
        operator.builtinOptions = schema.TransposeConvOptionsT(PADDINGS[padding], across, down)
    return pack(file.operatorCodes, file.subgraphs, file.buffers, file.signatureDefs)


def _is_plain(node: Node) -> bool:
    """Whether it has the form above, and a result of a fixed shape. LiteRT refuses all others."""
    options = _options(node)
    if len(options) != PARAMETERS.size or PARAMETERS.unpack(options)[0] not in PADDINGS:
        return False
    return len(node.operands) == 3 and len(node.outputs) == 1 and not node.outputs[0].open_axes


def _options(node: Node) -> bytes:
    return bytes(listed(node.source.customOptions))
