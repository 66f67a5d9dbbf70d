"""The arithmetic of layers that have a 16-bit operand or result.

ONNX Runtime has no integer kernels for these. It dequantises, computes in float32 and quantises
again, so there is no rounding to imitate. The machine computes the exact result and rounds it once,
which is at most one step from what the floats give. Only a softmax is approximate.
"""

import math
from dataclasses import replace

import numpy as np

from systolica.compiler.frontends.onnx.registry import UnsupportedError
from systolica.compiler.frontends.onnx.values import (
    Array,
    Quantization,
    channels_last,
    channels_second,
)
from systolica.compiler.ir.builder import Builder, type_limits
from systolica.compiler.ir.graph import PLANE_LIMIT, Convolution, Requantize, plane_reach
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.ir.windows import Window
from systolica.compiler.lower.fixed import attention
from systolica.compiler.lower.fixed.arithmetic import (
    MULTIPLIER_BITS,
    Fixed,
    Target,
    fixed_point,
    multiplier_bits,
    with_whole_pixels,
)
from systolica.compiler.lower.fixed.grid import Grid
from systolica.isa.instructions import Function

FEWEST_MULTIPLIER_BITS = 19
"""With so many, a multiplier's own error moves a 16-bit result by a quarter of a step at most."""
LARGEST_SUM = 2**31 - 1
LARGEST_BIAS = 2**47 - 1
"""Of an exact sum."""
FRACTION_BITS = 8
"""What an intermediate result keeps below the steps of the final one."""

Operand = tuple[Tensor, Quantization]


def scaling(gains: Array | float, zero_point: int, bits: int = MULTIPLIER_BITS) -> Requantize:
    """Multiply by one gain, or by one for each channel."""
    gains = np.asarray(gains, np.float64)
    if np.abs(gains).max() >= 2.0**bits:
        raise UnsupportedError("its scales are too far apart")
    gain = float(gains.flat[0]) if np.ptp(gains) == 0 else gains
    return Requantize(*fixed_point(gain, bits), zero_point=zero_point)


def scaling_of_sums(gains: Array, zero_point: int, reach: int) -> Requantize:
    """``scaling`` for sums of up to ``reach``, which leave fewer bits to the multiplier."""
    bits = multiplier_bits(reach)
    if bits < FEWEST_MULTIPLIER_BITS:
        raise UnsupportedError("its sums are too large to scale precisely")
    return replace(scaling(gains, zero_point, bits), exact=reach > LARGEST_SUM)


def mean(terms: int, divisor: int, source: Quantization, target: Quantization) -> Requantize:
    """For the sum of ``terms`` values, less their zero point, divided by ``divisor``."""
    if terms * source.most_steps > LARGEST_SUM:
        raise UnsupportedError("its sums can pass 32 bits")
    return scaling(float(source.scale) / float(target.scale) / divisor, target.zero_point)


def fitted_weights(builder: Builder, source: Tensor, weights: Array) -> tuple[Tensor, Array]:
    """An NCHW input and its weights, these in the narrowest type that needs no zero point.

    A weight less its zero point can take 17 bits. Then each input channel comes twice, and the
    weight is split in halves: 40,001 becomes 20,000 + 20,001.
    """
    least, most = type_limits(np.int16)
    parts = math.ceil(max(weights.min() / least, weights.max() / most))
    if parts > 1:
        repeated = {len(source.shape) - 1: np.arange(source.shape[1]).repeat(parts)}
        source = channels_second(builder.take(channels_last(source), repeated))
        shares = np.stack([(weights + part) // parts for part in range(parts)], axis=2)
        weights = shares.reshape(len(weights), -1, *weights.shape[2:])
    least, most = type_limits(np.int8)
    fits_a_byte = least <= weights.min() and weights.max() <= most
    weights = weights.astype(np.int8 if fits_a_byte else np.int16)
    if plane_reach(weights) > PLANE_LIMIT:
        raise UnsupportedError("its sums are too long")
    return source, weights


def remove_zero_points(builder: Builder, first: int) -> None:
    """Rewrite the convolutions among the operations from ``first`` on, to have no zero point.

    The array subtracts none from a 16-bit input. But ``sum((x - z) * w)`` is ``sum(x * w)`` less
    the constant ``z * sum(w)``, which joins the bias. That holds only if every tap meets an ``x``.
    So the padding, which stands for ``z``, is first written around a copy of the image.
    """
    operations = builder.graph.operations
    built = operations[first:]
    del operations[first:]
    for op in built:
        if isinstance(op, Convolution) and op.input_zero_point:
            op = _without_zero_point(builder, op)
        operations.append(op)


def _without_zero_point(builder: Builder, op: Convolution) -> Convolution:
    assert isinstance(op.weights, np.ndarray)
    widths = []
    windows = map(Window, op.weights.shape[1:3], op.stride, op.dilation, op.padding)
    for window, size, count in zip(windows, op.input.shape[1:3], op.output.shape[1:3], strict=True):
        end = (count - 1) * window.stride + window.extent - window.padding
        widths.append((max(window.padding, 0), max(end - size, 0)))
    bias = -op.input_zero_point * op.weights.sum(axis=(1, 2, 3), dtype=np.int64)
    if op.requantize.bias is not None:
        bias += op.requantize.bias
    return replace(
        op,
        input=builder.pad(op.input, [(0, 0), *widths, (0, 0)], op.input_zero_point),
        input_zero_point=0,
        padding=(min(op.padding[0], 0), min(op.padding[1], 0)),
        requantize=replace(op.requantize, bias=bias.astype(bias_type(op.requantize))),
    )


def bias_type(requantize: Requantize) -> type[np.integer]:
    """The type of the bias that goes with a sum."""
    return np.int64 if requantize.exact else np.int32


def add(builder: Builder, first: Operand, second: Operand, output: Operand, sign: int) -> Tensor:
    """``first + sign * second``."""
    step = float(output[1].scale)
    gains = float(first[1].scale) / step, sign * float(second[1].scale) / step
    zero_points = first[1].zero_point, second[1].zero_point
    return _weighted_sum(builder, (first[0], second[0]), zero_points, gains, output)


def _weighted_sum(
    builder: Builder,
    terms: tuple[Tensor, Tensor],
    zero_points: tuple[int, int],
    gains: tuple[float, float],
    output: Operand,
) -> Tensor:
    """The terms less their zero points, times gains that are in steps of the output."""
    result, target = output
    shift = int(scaling(max(map(abs, gains)), 0).shift)
    if shift < FEWEST_MULTIPLIER_BITS:
        raise UnsupportedError("its scales are too far apart")
    return builder.elementwise(
        terms[0],
        result,
        offset=-zero_points[0],
        function=Function.ADD,
        second=terms[1],
        second_offset=-zero_points[1],
        second_multiplier=round(gains[1] * 2**shift),
        requantize=Requantize(round(gains[0] * 2**shift), shift, zero_point=target.zero_point),
    )


def multiply(builder: Builder, first: Operand, second: Operand, output: Operand) -> Tensor:
    """``first * second``.

    Two values less their zero points can have 17 bits each, and a lane's product has 32. Then the
    second keeps its zero point ``z``, and an add takes it out: ``a * (b - z) = a * b - z * a``.
    """
    left, a = first
    right, b = second
    result, target = output
    gain = float(a.scale) * float(b.scale) / float(target.scale)
    product = {"offset": -a.zero_point, "function": Function.MULTIPLY, "second": right}
    if a.most_steps * b.most_steps <= LARGEST_SUM:
        requantize = scaling(gain, target.zero_point)
        return builder.elementwise(
            left, result, second_offset=-b.zero_point, requantize=requantize, **product
        )
    unit = 2.0**-FRACTION_BITS
    if gain > unit:
        raise UnsupportedError("its scales are too far apart")
    products = result.like(result.storage.name, np.int32)
    builder.elementwise(left, products, requantize=scaling(gain / unit, 0), **product)
    gains = unit, -gain * b.zero_point
    return _weighted_sum(builder, (products, left), (0, a.zero_point), gains, output)


def softmax(builder: Builder, source: Operand, target: Quantization) -> Tensor:
    """Along the last axis, as in a float model. No softmax notices its input's zero point."""
    tensor, meaning = source
    scores = Fixed(with_whole_pixels(builder, tensor), Grid(tensor.dtype, float(meaning.scale)))
    shares = attention.softmax(builder, scores, 0, None, attention.Exponential.INTERPOLATED)
    step = float(target.scale)
    return shares(Target(Grid(target.dtype, step, -target.zero_point * step)))
