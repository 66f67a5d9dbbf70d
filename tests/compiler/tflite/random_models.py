"""Random operators: each recipe adds one to a model, for whatever tensor it is given."""

import math

import numpy as np

from tests.compiler.tflite.draft import SAME, VALID, Draft, Value
from tests.compiler.tflite.movement_recipes import (
    as_int8,
    computed_reshape,
    concatenation,
    mirror_pad,
    pack,
    pad,
    reshape,
    resize,
    reverse,
    slice_,
    space_to_depth_and_back,
    split,
    split_v,
    strided_slice,
    tile,
    transpose,
    unpack,
)


def conv_2d(d, x, plain=None):
    kernel, fields, sides = plain or d.window(x, dilated=d.pick(False, False, True))
    groups = d.pick(1, 1, *(n for n in (2, 3, 4) if x.shape[3] % n == 0))
    channels, depth = groups * d.pick(1, 2, 5, 18 // groups), x.shape[3] // groups
    shape = (x.shape[0], *sides, channels)
    weights, bias, y = d.weights(x, (channels, *kernel, depth), 0, math.prod(kernel) * depth, shape)
    return d.add("CONV_2D", [x, weights, bias], y, "Conv2D", **fields)


def depthwise_conv_2d(d, x, plain=None):
    kernel, fields, sides = plain or d.window(x, dilated=d.pick(False, False, True))
    multiplier = d.pick(1, 1, 1, 2, 3)
    shape = (x.shape[0], *sides, x.shape[3] * multiplier)
    weights, bias, y = d.weights(x, (1, *kernel, shape[3]), 3, math.prod(kernel), shape)
    fields = {**fields, "depthMultiplier": multiplier}
    return d.add("DEPTHWISE_CONV_2D", [x, weights, bias], y, "DepthwiseConv2D", **fields)


def transpose_conv(d, x):
    kernel, fields, _ = d.window(x)
    stride = np.array([fields["strideH"], fields["strideW"]])
    sides = x.shape[1:3] * stride
    if fields["padding"] == VALID:
        sides += np.maximum(kernel - stride, 0)
    else:
        sides -= d.rng.integers(0, stride)
    shape = [x.shape[0], *sides.tolist(), d.pick(1, 3, 9)]
    weights, bias, y = d.weights(x, (shape[3], *kernel, x.shape[3]), 0, 3 * x.shape[3], shape)
    inputs = [shape, weights, x, bias][: d.pick(3, 4)]
    return d.add("TRANSPOSE_CONV", inputs, y, "TransposeConv", **fields)


def fully_connected(d, x):
    keep = d.pick(False, True)
    depth = x.shape[-1] if keep else math.prod(x.shape[d.number(0, len(x.shape) - 1) :])
    channels = d.pick(1, 2, 10, 37)
    shape = (*(x.shape[:-1] if keep else [math.prod(x.shape) // depth]), channels)
    weights, bias, y = d.weights(x, (channels, depth), 0, depth, shape)
    fields = {"keepNumDims": keep, "fusedActivationFunction": d.activation()}
    inputs = [x, weights, d.pick(bias, bias, None)]
    return d.add("FULLY_CONNECTED", inputs, y, "FullyConnected", **fields)


def batch_matmul(d, x):
    if x.dtype == "uint8":
        x = as_int8(d, x)
    if len(x.shape) < 2:
        x = reshape(d, x, (1, -1))
    flips = {"adjX": d.pick(False, True), "adjY": d.pick(False, True)}
    rows, depth = x.shape[-2:][:: -1 if flips["adjX"] else 1]
    batch = [d.pick(1, n, n) if n > 1 else d.pick(1, 2) for n in x.shape[d.number(0, 1) : -2]]
    columns = d.pick(1, 2, 7, 20)
    y = d.pick(d.input, d.input, d.constant)(
        (*batch, *(depth, columns)[:: -1 if flips["adjY"] else 1])
    )
    shape = (*np.broadcast_shapes(x.shape[:-2], batch), rows, columns)
    result = d.result(shape, scale=d.scale(150 * d.fine * x.scale * y.scale * depth**0.5))
    return d.add("BATCH_MATMUL", [x, y], result, "BatchMatMul", **flips)


def gelu(d, x):
    x = as_int8(d, x) if x.dtype == "int16" else x
    result = d.result(x.shape, scale=d.scale(x.scale))
    return d.add("GELU", [x], result, "Gelu", approximate=d.pick(False, True))


def dilated_by_batches(d, x):
    block, kernel = d.rng.integers(1, 4, 2), d.rng.integers(1, 4, 2)
    before, crop = (kernel - 1) * block // 2, d.rng.integers(0, 2, 2)
    after = (kernel - 1) * block - before
    spare = -(x.shape[1:3] + crop) % block
    sides = (x.shape[1:3] + crop + before + after + spare) // block
    widths = np.stack([before + crop, after + spare], 1).tolist()
    batched = d.result((x.shape[0] * block.prod(), *sides, x.shape[3]), x)
    d.add("SPACE_TO_BATCH_ND", [x, block.tolist(), widths], batched)
    plain = (kernel.tolist(), {"padding": VALID, "strideH": 1, "strideW": 1}, sides - kernel + 1)
    y = d.pick(conv_2d, depthwise_conv_2d)(d, batched, plain)
    y = d.pick(lambda: y, lambda: y, lambda: unary("TANH")(d, y))()
    crops = np.stack([crop, spare], 1).tolist()
    result = d.result((*x.shape[:3], y.shape[3]), y)
    return d.add("BATCH_TO_SPACE_ND", [y, block.tolist(), crops], result)


def conv_1d(d, x):
    x = reshape(d, x, (x.shape[0], -1, x.shape[-1]) if len(x.shape) > 1 else (1, -1, 1))
    image = d.add("EXPAND_DIMS", [x, [-3]], d.result((x.shape[0], 1, *x.shape[1:]), x))
    fields = {"padding": SAME, "strideH": 1, "strideW": 1}
    y = conv_2d(d, image, ((1, d.number(1, 7)), fields, image.shape[1:3]))
    result = d.result((y.shape[0], *y.shape[2:]), y)
    return d.add("SQUEEZE", [y], result, "Squeeze", squeezeDims=[-3])


def pool(operator):
    def recipe(d, x):
        kernel, fields, sides = d.window(x)
        fields |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
        y = d.result((x.shape[0], *sides, x.shape[3]), x)
        return d.add(operator, [x], y, "Pool2D", **fields)

    return recipe


def reduce(operator):
    def recipe(d, x):
        rank, keep = len(x.shape), d.pick(False, True)
        axes = d.rng.integers(-rank, rank, d.number(1, 3)).tolist()
        axes = d.pick(axes, [1, 2]) if rank == 4 else axes
        shape = np.zeros(x.shape).sum(tuple({axis % rank for axis in axes}), keepdims=keep).shape
        same = operator == "REDUCE_MAX" or d.pick(False, True)
        y = d.result(shape, x if same else None)
        return d.add(operator, [x, axes], y, "Reducer", keepDims=keep)

    return recipe


def binary(operator):
    def recipe(d, x):
        thin = tuple(d.pick(n, 1) for n in x.shape[d.number(0, len(x.shape) - 1) :])
        wide = tuple(n if n > 1 else 3 for n in x.shape)
        other = d.pick(d.input, d.input, d.constant)(d.pick(x.shape, x.shape, thin, wide, ()))
        scale = 60 * d.fine * x.scale * other.scale if operator == "MUL" else x.scale + other.scale
        y = d.result(np.broadcast_shapes(x.shape, other.shape), scale=d.scale(scale))
        inputs = d.pick([x, other], [other, x])
        fields = {"fusedActivationFunction": d.activation()}
        if operator != "MUL":
            fields["potScaleInt16"] = False
        return d.add(operator, inputs, y, operator.title(), **fields)

    return recipe


def signed_pair(operator):
    def recipe(d, x):
        x = x if x.dtype == "int8" or (x.dtype, operator) == ("uint8", "PRELU") else as_int8(d, x)
        x = x if len(x.shape) <= 4 else reshape(d, x, (-1,))
        thin = tuple(d.pick(n, 1) for n in x.shape[d.number(0, len(x.shape) - 1) :])
        slope = operator == "PRELU"
        other = d.pick(d.input, d.constant)(d.pick(x.shape, thin))
        scale = x.scale * max(1, 60 * other.scale) if slope else 99 * (x.scale + other.scale) ** 2
        return d.add(operator, [x, other], d.result(x.shape, scale=d.scale(scale)))

    return recipe


def unary(operator):
    def recipe(d, x):
        if x.dtype == "int16" and operator in ONLY_BYTES:
            x = as_int8(d, x)
        low = int(np.iinfo(d.dtype).min)
        fixed = {"scale": 1 / 256, "zero_point": low}
        if operator == "TANH":
            fixed = {"scale": 1 / 128, "zero_point": low + 128}
        elif operator not in ("LOGISTIC", "SOFTMAX"):
            fixed = {"scale": d.pick(x.scale, d.scale(x.scale), d.scale(x.scale))}
        if x.dtype == "int16" and "zero_point" in fixed:
            fixed = {"scale": 2**-15}
        options, fields = {
            "LEAKY_RELU": ("LeakyRelu", {"alpha": d.pick(0.01, 0.1, 0.2, 0.5, 1.7)}),
            "SOFTMAX": ("Softmax", {"beta": d.pick(1.0, 1.0, 0.3, 9.0)}),
        }.get(operator, (None, {}))
        return d.add(operator, [x], d.result(x.shape, **fixed), options, **fields)

    return recipe


def quantize(d, x):
    if x.dtype == "int16" or d.wide:
        scale = x.scale * d.fine
        d.dtype = d.pick("int8", "int16", "int16")
        scale /= d.fine
        return d.add(
            "QUANTIZE", [x], d.result(x.shape, scale=d.pick(x.scale, scale, d.scale(scale)))
        )
    d.dtype = d.pick("int8", "uint8")
    moved = x.zero_point + int(np.iinfo(d.dtype).min) - int(np.iinfo(x.dtype).min)
    same = {"scale": x.scale, "zero_point": moved}
    return d.add("QUANTIZE", [x], d.result(x.shape, **d.pick(same, {"scale": d.scale(x.scale)})))


ONLY_BYTES = ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")
"""LiteRT has no int16 kernel for these."""
TABLES = [
    "RELU",
    "RELU6",
    "RELU_N1_TO_1",
    "RELU_0_TO_1",
    "LEAKY_RELU",
    "HARD_SWISH",
    "LOGISTIC",
    "TANH",
]
FOR_IMAGES = {
    "CONV_2D": conv_2d,
    "DEPTHWISE_CONV_2D": depthwise_conv_2d,
    "TRANSPOSE_CONV": transpose_conv,
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": dilated_by_batches,
    "SPACE_TO_DEPTH DEPTH_TO_SPACE": space_to_depth_and_back,
    **{name: pool(name) for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{name: resize(name) for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
}
FOR_ANY_SHAPE = {
    "FULLY_CONNECTED": fully_connected,
    "BATCH_MATMUL": batch_matmul,
    "GELU": gelu,
    "EXPAND_DIMS SQUEEZE": conv_1d,
    "QUANTIZE": quantize,
    "PAD PADV2": pad,
    "RESHAPE": reshape,
    "SHAPE": computed_reshape,
    "TRANSPOSE": transpose,
    "REVERSE_V2": reverse,
    "TILE": tile,
    "MIRROR_PAD": mirror_pad,
    "SLICE": slice_,
    "STRIDED_SLICE": strided_slice,
    "SPLIT": split,
    "SPLIT_V": split_v,
    "UNPACK": unpack,
    "PACK": pack,
    "CONCATENATION": concatenation,
    **{name: reduce(name) for name in ("MEAN", "SUM", "REDUCE_MAX")},
    **{name: binary(name) for name in ("ADD", "SUB", "MUL")},
    **{name: signed_pair(name) for name in ("PRELU", "SQUARED_DIFFERENCE")},
    **{name: unary(name) for name in (*TABLES, "SOFTMAX")},
}
RECIPES = FOR_IMAGES | FOR_ANY_SHAPE
"""By the operators that each is there to test."""


def one_operator(rng, name, dtype):
    """A model of one recipe."""
    d = Draft(rng, dtype)
    x = d.input(d.image_shape() if name in FOR_IMAGES or d.pick(False, True) else d.any_shape())
    return d.model.finish(RECIPES[name](d, x).index)


def network(rng, dtype, draft=Draft):
    """A few recipes, with branches, in which views, fusion and spills meet."""
    d = draft(rng, dtype)
    values = [d.input(d.image_shape())]
    for _ in range(d.number(2, 6)):
        usable = [x for x in values if 0 < len(x.shape) <= 4 and math.prod(x.shape) < 6000]
        x = d.pick(*usable[-1:] * 6, *usable) if usable else d.input(d.any_shape())
        d.dtype, recipes = x.dtype, list(FOR_ANY_SHAPE.values())
        if len(x.shape) == 4:
            recipes += [*FOR_IMAGES.values(), *[conv_2d, depthwise_conv_2d] * 6, pad, quantize] * 2
        values.append(d.pick(*recipes)(d, x))
    return d.model.finish(*{x.index: x for x in [values[-1], d.pick(*values)]})


class Tangled(Draft):
    """A draft whose further operands are earlier results, views, or the host's work."""

    def __init__(self, rng, dtype):
        super().__init__(rng, dtype)
        self.made = []

    def add(self, operator, inputs, outputs, options=None, **fields):
        self.made += [outputs] if isinstance(outputs, Value) else []
        return super().add(operator, inputs, outputs, options, **fields)

    def input(self, shape, like=None, **changes):
        size, shape = math.prod(shape), tuple(map(int, shape))
        fitting = [x for x in self.made if x.dtype == self.dtype and math.prod(x.shape) == size]
        if fitting and shape and like is None and self.pick(False, True, True):
            return reshape(self, self.pick(*fitting), shape)
        x = super().input(shape[::-1], like, **changes)
        if not shape:
            return x
        x = self.pick(lambda: x, lambda: self.add("RELU", [x], self.result(x.shape, x)))()
        backwards = list(range(x.shape[0]))[::-1]
        x = self.pick(
            lambda: x, lambda: self.add("GATHER", [x, backwards], self.result(x.shape, x), "Gather")
        )()
        return self.add("TRANSPOSE", [x, list(range(len(shape)))[::-1]], self.result(shape, x))
