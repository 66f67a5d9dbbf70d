"""Single layers on users' arrays. Each function gives a graph, and the array to run it on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from systolica.api.samples import as_array, describe
from systolica.compiler.ir.builder import COPY, Builder
from systolica.compiler.ir.graph import Graph, Port, Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.ir.windows import Window
from systolica.compiler.lower.contraction import largest_sum, sum_type
from systolica.compiler.lower.fixed.arithmetic import MULTIPLIER_BITS, multiplier_bits
from systolica.errors import Error
from systolica.isa.config import ceil_div
from systolica.isa.instructions import Function, Rounding

Call = tuple[Graph, NDArray[Any]]
Pair = int | Sequence[int]
"""One number for both axes, or one for the height and one for the width."""
Padding = str | Pair | Sequence[Sequence[int]]
"""``valid``, ``same``, a pair, or ``((top, bottom), (left, right))``."""

BYTES = ("int8", "uint8")
FACTORS = (*BYTES, "int16")
"""What the array multiplies."""
LARGEST_TENSOR_BYTES = 1 << 30
SAFE_TERMS = 2**15 - 1
"""An accumulator holds the sum of this many products of any bytes."""


def matrices(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """The operands of ``a @ b``, checked."""
    left = integers(a, "a", "[M, K]", (2,))
    right = integers(b, "b", "[K, N]", (2,))
    if left.shape[1] != right.shape[0]:
        raise Error(f"cannot multiply {describe(left)} by {describe(right)}: K differs")
    return left, right


def matmul(left: NDArray[Any], right: NDArray[Any]) -> Call:
    """``left @ right``, with ``right`` as the weights, for sums of at most ``SAFE_TERMS``."""
    builder, source = _begin("matmul", left)
    builder.count_macs(left.size * right.shape[1])
    dtype = sum_type(left, right, len(right))
    sums = Requantize(exact=dtype == np.int64)
    return finish(builder, builder.fully_connected(source, right.T, dtype, requantize=sums)), left


def conv2d(image: ArrayLike, kernel: ArrayLike, **settings: Any) -> Call:
    """A convolution. See ``Device.conv2d``."""
    weights = integers(kernel, "kernel", "[KH, KW] or [outputs, KH, KW, inputs]", (2, 4))
    if weights.ndim == 2:
        return depthwise_conv2d(image, weights, **settings)
    return _convolve("conv2d", _image(image), weights, **settings)


def depthwise_conv2d(image: ArrayLike, kernel: ArrayLike, **settings: Any) -> Call:
    """A convolution in which channels do not mix. See ``Device.depthwise_conv2d``."""
    values = _image(image)
    weights = integers(kernel, "kernel", "[KH, KW] or [KH, KW, outputs]", (2, 3))
    if weights.ndim == 2:
        weights = np.dstack([weights] * np.atleast_3d(values).shape[-1])
    return _convolve("depthwise_conv2d", values, np.moveaxis(weights, 2, 0)[..., None], **settings)


def pool2d(
    name: str,
    function: Function,
    image: ArrayLike,
    size: Pair,
    stride: Pair | None,
    padding: Padding,
) -> Call:
    """The maximum or the mean over windows."""
    values = _image(image, BYTES)
    builder, source = _begin(name, values)
    source = _as_nhwc(source)
    sizes = _pair(size, "size")
    windows, shape = _slide(source, sizes, sizes if stride is None else stride, 1, padding)
    output = builder.new(values.dtype, (*shape, source.shape[3]))

    def requantize(count: int) -> Requantize:
        return _scaled(1 / count) if function == Function.SUM and count else COPY

    builder.pool(source, output, function, windows, requantize)
    return finish(builder, _as_given(output, values)), values


def _convolve(
    name: str,
    values: NDArray[Any],
    weights: NDArray[Any],
    *,
    bias: ArrayLike | None,
    stride: Pair,
    dilation: Pair,
    padding: Padding,
    scale: float | None,
) -> Call:
    builder, source = _begin(name, values)
    source = _as_nhwc(source)
    channels = source.shape[3]
    outputs = len(weights)
    depth = weights.shape[3]
    if channels % depth or outputs % (channels // depth):
        raise Error(
            f"a kernel with {outputs} outputs of {depth} inputs each does not fit an image with "
            f"{channels} channels (channels come last)"
        )
    offsets = None
    largest_bias = 0
    if bias is not None:
        offsets = integers(bias, "bias", "[outputs]", (1,), ("int32",))
        if len(offsets) != outputs:
            raise Error(f"bias must have a value for each of {outputs} outputs, got {len(offsets)}")
        largest_bias = int(np.abs(offsets, dtype=np.int64).max())
    dtype = sum_type(values, weights, weights[0].size, largest_bias)
    if values.itemsize == weights.itemsize == 1:
        heaviest = np.abs(weights, dtype=np.int64).reshape(outputs, -1).sum(axis=1).max()
        if heaviest * np.abs(values, dtype=np.int16).max() + largest_bias >= 2**31:
            raise Error("a sum of these values and this bias could pass 32 bits")
    requantize = COPY
    if scale is not None:
        # The product of a sum and the multiplier has 64 bits.
        largest = largest_sum(values, weights, weights[0].size) + largest_bias
        bits = multiplier_bits(largest) if dtype == np.int64 else MULTIPLIER_BITS
        requantize = _scaled(scale, bits)
    requantize = replace(requantize, bias=offsets, exact=dtype == np.int64)
    (y, x), shape = _slide(source, weights.shape[1:3], stride, dilation, padding)
    output = builder.new(dtype if scale is None else values.dtype, (*shape, outputs))
    builder.count_macs(math.prod(shape) * weights.size)
    builder.convolve(
        source,
        output,
        weights,
        stride=(y.stride, x.stride),
        dilation=(y.dilation, x.dilation),
        padding=(y.padding, x.padding),
        requantize=requantize,
    )
    return finish(builder, _as_given(output, values)), values


def _begin(name: str, values: NDArray[Any]) -> tuple[Builder, Tensor]:
    builder = Builder()
    source = Tensor.new("input", values.dtype, values.shape)
    builder.begin(name, name)
    builder.graph.inputs.append(Port("input", source))
    return builder, source


def finish(builder: Builder, output: Tensor) -> Graph:
    """The graph, with ``output`` as its result."""
    limit(output.shape, output.dtype.itemsize)
    builder.graph.outputs.append(Port("output", output))
    return builder.graph


def limit(shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuse a result that is too large."""
    if math.prod(shape) * itemsize > LARGEST_TENSOR_BYTES:
        raise Error(f"a result of shape {list(shape)} is past the limit of 1 GiB")


def integers(
    values: ArrayLike, name: str, form: str, ranks: Sequence[int], types: Sequence[str] = FACTORS
) -> NDArray[Any]:
    """``values`` as an array of one of ``types``. Lists take the first type that holds them."""
    array = as_array(values, name)
    if array.ndim not in ranks or not array.size:
        raise Error(
            f"{name} must have the shape {form}, with no empty axis; got {list(array.shape)}"
        )
    if array.dtype.name in types:
        return array
    if array.dtype.kind == "i" and isinstance(values, list | tuple):
        for kind in types:
            if np.array_equal(array.astype(kind), array):
                return array.astype(kind)
    listed = " or ".join(filter(None, (", ".join(types[:-1]), types[-1])))
    raise Error(f"{name} must be {listed}, got {array.dtype}")


def _image(image: ArrayLike, types: Sequence[str] = FACTORS) -> NDArray[Any]:
    return integers(image, "image", "[H, W], [H, W, C] or [N, H, W, C]", (2, 3, 4), types)


def _as_nhwc(image: Tensor) -> Tensor:
    return {2: image[None, ..., None], 3: image[None], 4: image}[len(image.shape)]


def _as_given(output: Tensor, image: NDArray[Any]) -> Tensor:
    """``output`` without the axes that ``_as_nhwc`` added to ``image``."""
    if image.ndim == 4:
        return output
    return output[0, ..., 0] if image.ndim == 2 and output.shape[3] == 1 else output[0]


def _pair(value: Pair, name: str) -> list[int]:
    pair = as_array(value, name)
    if pair.shape not in ((), (2,)) or pair.dtype.kind not in "iu" or pair.min() < 1:
        raise Error(f"{name} must be a positive whole number or a pair of them, got {value!r}")
    return [int(each) for each in np.broadcast_to(pair, 2)]


def _slide(
    source: Tensor, sizes: Sequence[int], stride: Pair, dilation: Pair, padding: Padding
) -> tuple[list[Window], list[int]]:
    """The window along the height and the width, and the output's shape but for its channels."""
    settings = zip(sizes, _pair(stride, "stride"), _pair(dilation, "dilation"), strict=True)
    windows = []
    shape = [source.shape[0]]
    for axis, window in enumerate(Window(*each) for each in settings):
        length = source.shape[1 + axis]
        before, after = _margins(padding, axis, window, length)
        if before + length + after < window.extent:
            raise Error(
                f"the window spans {window.extent} pixels, but the padded image is only "
                f"{before + length + after} {('high', 'wide')[axis]}"
            )
        windows.append(replace(window, padding=before))
        shape.append((before + length + after - window.extent) // window.stride + 1)
    limit(shape)
    return windows, shape


def _margins(padding: Padding, axis: int, window: Window, length: int) -> tuple[int, int]:
    """The padding before and after ``length`` pixels."""
    mode = padding.lower() if isinstance(padding, str) else None
    if mode == "same":
        total = max(
            (ceil_div(length, window.stride) - 1) * window.stride + window.extent - length, 0
        )
        return total // 2, total - total // 2
    widths = as_array(0 if mode == "valid" else padding, "padding")
    if widths.shape not in ((), (2,), (2, 2)) or widths.dtype.kind not in "iu" or widths.min() < 0:
        raise Error(
            "padding must be 'valid', 'same', a whole number, (height, width) or "
            f"((top, bottom), (left, right)); got {padding!r}"
        )
    before, after = np.broadcast_to(widths[axis] if widths.ndim else widths, 2)
    return int(before), int(after)


def _scaled(scale: float, bits: int = MULTIPLIER_BITS) -> Requantize:
    """Multiply by ``scale``, rounded up to ``bits`` bits, and round halves away from zero.

    The hardware multiplies by an integer and shifts right. With 8 bits, 0.3 is 0.6 / 2, and 0.6 is
    a little under 154 / 256, so the multiplier is 154 and the shift is 9. Rounded up to
    ``MULTIPLIER_BITS``, ``1 / count`` divides any sum of bytes exactly.
    """
    if not (isinstance(scale, Real) and 2.0**-MULTIPLIER_BITS <= scale < 2.0**MULTIPLIER_BITS):
        raise Error(
            f"scale must be from 2**-{MULTIPLIER_BITS} to 2**{MULTIPLIER_BITS}, got {scale!r}"
        )
    mantissa, exponent = math.frexp(scale)
    # At a scale so large that the shift would be negative, all sums but 0 saturate.
    multiplier = math.ceil(math.ldexp(mantissa, bits))
    return Requantize(multiplier, max(bits - exponent, 0), Rounding.HALF_AWAY)
