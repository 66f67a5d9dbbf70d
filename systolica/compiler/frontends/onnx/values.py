"""What the importer knows of a tensor of the model.

A tensor is one of three things: a plain constant array, integer ``Weights`` with their scales, or a
``Value``, which the machine computes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from systolica.compiler.ir.builder import Builder, most_steps, type_limits
from systolica.compiler.ir.graph import Requantize
from systolica.compiler.ir.tensor import Tensor

Array = NDArray[Any]

UINT16_OFFSET = 2**15
"""The machine has no uint16, so it holds such a value as the int16 that is this much less."""


def all_values(dtype: DTypeLike) -> NDArray[np.int64]:
    """The values of an 8-bit or a 16-bit type, in the order of a table: by their bits, unsigned."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype).astype(np.int64)


def stored(values: Array) -> Array:
    """Integers of the model as the machine holds them."""
    if values.dtype != np.uint16:
        return values
    return (values.astype(np.int32) - UINT16_OFFSET).astype(np.int16)


def with_other_sign(builder: Builder, tensor: Tensor) -> Tensor:
    """A uint16 tensor of the host as the machine holds it, or the reverse.

    Either way the top bit flips. Adding 2**15 does that, since only the low 16 bits are stored.
    """
    flipped = builder.elementwise(
        replace(tensor, dtype=np.dtype(np.int16)),
        tensor.like(tensor.storage.name, np.int16),
        requantize=Requantize(zero_point=UINT16_OFFSET, limits=type_limits(np.uint16)),
    )
    return flipped if tensor.dtype == np.uint16 else replace(flipped, dtype=np.dtype(np.uint16))


@dataclass(frozen=True)
class Quantization:
    """What the integers on chip mean: ``(value - zero_point) * scale``.

    Both conversions use float32, as ONNX Runtime does, so that they round alike.
    """

    scale: np.float32
    zero_point: int
    dtype: np.dtype[np.generic]

    @classmethod
    def of(cls, scale: np.float32, zero_point: int, dtype: np.dtype[Any]) -> "Quantization":
        """For a tensor that the model gives this scale, zero point and type."""
        if dtype == np.uint16:
            return cls(scale, zero_point - UINT16_OFFSET, np.dtype(np.int16))
        return cls(scale, zero_point, dtype)

    @property
    def is_wide(self) -> bool:
        """Whether the integers have 16 bits."""
        return self.dtype == np.int16

    @property
    def most_steps(self) -> int:
        """How far an integer can be from the zero point."""
        return most_steps(self.dtype, self.zero_point)

    @property
    def levels(self) -> Array:
        """The float that each integer stands for, in the order of a table's entries."""
        return (all_values(self.dtype) - self.zero_point).astype(np.float32) * self.scale

    def quantize(self, values: Array) -> Array:
        """The nearest integers, ties to even."""
        steps: Array = np.rint(values / self.scale) + self.zero_point
        return steps.clip(*type_limits(self.dtype)).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class Weights:
    """Constant integers, with one scale and zero point, or with one for each index of ``axis``.

    Those that are quantised in blocks have scales and zero points in the shape of the values.
    """

    values: Array
    scales: Array
    zero_points: Array
    axis: int

    @property
    def is_blocked(self) -> bool:
        """Whether the scales differ along several axes."""
        return self.scales.ndim > 1

    @property
    def real(self) -> Array:
        """The floats that the values stand for."""
        if self.is_blocked:
            steps = self.values.astype(np.int32) - self.zero_points
            return np.asarray(steps.astype(np.float32) * self.scales)
        along_axis = [-1 if axis == self.axis else 1 for axis in range(self.values.ndim)]
        shape = along_axis if self.scales.size > 1 else []
        zero_points = self.zero_points.reshape(shape if self.zero_points.size > 1 else [])
        steps = self.values.astype(np.int32) - zero_points
        return np.asarray(steps.astype(np.float32) * self.scales.reshape(shape))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that the machine computes: its bytes, and what remains to be done to them.

    Two kinds of work are put off, since a later node can often do them for free.

    *Reordering channels.* A channel shuffle only records the new ``order``. If the shuffle turns
    channels a, b, c, d into a, c, b, d, the bytes stay, and the order is [0, 2, 1, 3]. The next
    convolution rearranges its weights to match. A node that cannot do so calls ``plain``, which
    copies.

    *Float functions.* A float tensor is held as bytes with ``levels``, the float that each byte
    stands for. After ``DequantizeLinear`` with the scale 0.5, byte 3 has the level 1.5. A ``Neg``
    makes that -1.5, and touches no data. The ``QuantizeLinear`` at the end turns the levels into
    one table.
    """

    tensor: Tensor
    """A view with ONNX's axes, channels second. Its storage usually has the channels last."""
    order: Array | None = None
    """The value is ``tensor[:, order]``. With several axes, it splits the channels into those."""
    levels: Array | None = None
    """For a float tensor, the float that each of ``all_values`` stands for. For a uint16 tensor,
    likewise the model's own integers."""
    quantization: Quantization | None = None
    """The scale and zero point of ``levels``, while those are evenly spaced."""
    rounded: bool = False
    """Whether the floats are already rounded as the ``QuantizeLinear`` ahead would round them.
    Only operators that commute with that rounding, such as clamps and maxima, may follow."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in the model."""
        shape = self.tensor.shape
        return shape if self.order is None else (shape[0], *self.order.shape, *shape[2:])

    @property
    def domain(self) -> Array:
        """The number that each byte is in the model: its level, or else the integer itself."""
        dtype = self.tensor.dtype
        return all_values(dtype).astype(dtype) if self.levels is None else self.levels

    def of(self, tensor: Tensor, order: Array | None = None) -> "Value":
        """A value of other bytes, which mean the same as these."""
        return replace(self, tensor=tensor, order=order)

    def plain(self, builder: Builder) -> Tensor:
        """The bytes in the model's order. They are copied if ``order`` is pending."""
        if self.order is None:
            return self.tensor
        source = channels_last(self.tensor)
        taken = builder.take(source, {len(source.shape) - 1: self.order.ravel()})
        return builder.reshape(channels_second(taken), self.shape)

    def runs(self) -> tuple[list[Tensor], Array]:
        """The runs of adjacent channels that are in use, and ``order`` within their concatenation.

        The order [5, 0, 4, 1] uses channels 0 to 1 and 4 to 5. Side by side, those are four
        channels, in which the order is [3, 0, 2, 1]. Whole runs are cheap to copy.
        """
        if self.order is None:
            return [self.tensor], np.arange(self.tensor.shape[1])
        used = np.sort(self.order, axis=None)
        runs = np.split(used, np.flatnonzero(np.diff(used) > 1) + 1)
        parts = [self.tensor[:, run[0] : run[-1] + 1] for run in runs]
        return parts, np.searchsorted(used, self.order)

    def packed(self, builder: Builder, rank: int) -> "Value":
        """The value as a product can take it: with ``rank`` axes, and with no unused channels.

        What is left of ``order`` is then a permutation.
        """
        if self.order is None or self.order.ndim > 1 or len(self.tensor.shape) != rank:
            return self.of(self.plain(builder))
        parts, order = self.runs()
        return self.of(concatenate(builder, parts, 1), order)


def channels_last(tensor: Tensor) -> Tensor:
    """The NHWC view of an NCHW tensor, of any rank from 2."""
    return tensor.transpose([0, *range(2, len(tensor.shape)), 1])


def channels_second(tensor: Tensor) -> Tensor:
    """The NCHW view of an NHWC tensor, of any rank from 2."""
    last = len(tensor.shape) - 1
    return tensor.transpose([0, last, *range(1, last)])


def layout(tensor: Tensor) -> tuple[list[int], list[int]]:
    """The transposition that puts the axes in the order they have in memory, and its inverse.

    An operation is fastest on a view in that order. For an NCHW view of NHWC storage, the two are
    [0, 2, 3, 1] and [0, 3, 1, 2]. Among axes of equal stride, the channels come last.
    """
    axes = sorted(range(len(tensor.shape)), key=lambda a: (-abs(tensor.strides[a]), a == 1))
    return axes, np.argsort(axes).tolist()


def concatenate(builder: Builder, parts: list[Tensor], axis: int) -> Tensor:
    """``parts`` joined along ``axis``, with the memory layout of the largest."""
    there, back = layout(max(parts, key=lambda part: part.size))
    joined = builder.concatenate([part.transpose(there) for part in parts], back[axis])
    return joined.transpose(back)
