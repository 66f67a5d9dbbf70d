"""Convolutions and matrix products.

The weights absorb the input's scale for each channel, and the bias its offsets, so those cost
nothing. Each output channel's weights then get a scale of their own, which its lane undoes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.builder import Builder, by_output, type_limits
from systolica.compiler.ir.graph import Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.lower import contraction
from systolica.compiler.lower.fixed.arithmetic import (
    LARGEST_BIAS,
    Fixed,
    Pending,
    Target,
    convert,
    regrid,
    write,
)
from systolica.compiler.lower.fixed.grid import Grid, Reals, symmetric_grid
from systolica.compiler.lower.fixed.rounding import Compensation, keep_codes, round_weights
from systolica.compiler.real.products import Convolution


def by_weight(node: Convolution, values: Reals) -> NDArray[np.float64]:
    """A number for each input channel, as ``[outputs, inputs of a group]`` or as one such row."""
    return by_output(np.broadcast_to(values, node.inputs[0].channels), node.groups, node.channels)


@dataclass(frozen=True, eq=False)
class Sums:
    """A convolution with its weights quantised: a pending result."""

    builder: Builder
    layer: int
    node: Convolution
    source: Tensor
    zero_point: int
    weights: NDArray[Any]
    wide_weights: bool
    meaning: Grid
    """Of the sums in the accumulators."""

    @classmethod
    def of(
        cls,
        builder: Builder,
        node: Convolution,
        source: Fixed,
        mean: Reals,
        bits: int,
        compensation: Compensation | None,
        largest_block_scale: int,
    ) -> "Sums":
        """The sums of ``node`` with weights of ``bits`` bits. ``mean`` is each input channel's.

        Rounding the weights moves each output by its errors times the mean input. That part of the
        error is the same for every sample, so the bias takes it out.
        """
        grid = source.grid
        wide = bits == 16
        zero_point = (grid.zero_point or 0) if grid.bits == 8 else 0
        origin = zero_point * grid.scale + grid.offset  # What the array takes for zero.
        typical = origin if node.transposed else mean  # Its outputs each see only some taps.

        def result_at(values: Reals) -> NDArray[np.float64]:
            products = node.weights.sum(axis=(1, 2), dtype=np.float64) * by_weight(node, values)
            return np.asarray(node.bias + products.sum(axis=1))

        by_input = np.broadcast_to(grid.scale, node.inputs[0].channels).reshape(node.groups, -1)
        bias_must_fit = grid.bits == 8 and not wide  # Beside the sum, in 32 bits.
        limits: dict[str, Any] = {
            "least_scales": 2 * np.abs(result_at(origin)) / LARGEST_BIAS if bias_must_fit else 0,
            "largest_block_scale": largest_block_scale,
        }
        if bits == 4 and node.codes:
            weights, scales = keep_codes(
                node.weights, node.codes, input_scale=by_input.max(), **limits
            )
        else:
            by_term = np.tile(by_input, node.weights[0, ..., 0].size)
            compensation = None if wide else compensation
            weights, scales = round_weights(
                node.weights, bits, compensation, input_scales=by_term, **limits
            )
        steps = by_weight(node, (typical - origin) / grid.scale)
        rounded_at_mean = (weights.sum(axis=(1, 2)) * steps).sum(axis=1) * scales
        meaning = Grid(np.int32, scales, result_at(typical) - rounded_at_mean)
        return cls(builder, builder.layer, node, source.tensor, zero_point, weights, wide, meaning)

    def __call__(self, target: Target) -> Tensor:
        requantize = regrid(self.meaning, target, len(self.weights), self._reach)
        return self._emit(target, requantize)

    def part(self, rows: slice, channels: NDArray[np.intp]) -> "Sums":
        """Some rows and channels of a fully connected layer, as a matrix."""
        return replace(
            self,
            source=self.builder.reshape(self.source, (-1, self.source.shape[-1]))[rows],
            weights=self.weights[channels],
            meaning=self.meaning.take(channels),
        )

    def for_adding(self, reach: float) -> Fixed:
        """The result for an add. Sums of bytes stay bare: the add reads the accumulators."""
        if not self._reach:
            return Fixed(self._emit(Target(self.meaning), Requantize()), self.meaning)
        return write(self, symmetric_grid(reach))

    @property
    def _reach(self) -> float:
        """The greatest magnitude of a sum, as ``regrid`` takes it: 0 for one that is plain."""
        heaviest = (
            np.abs(self.weights.reshape(len(self.weights), -1), dtype=np.int32).sum(axis=1).max()
        )
        low, high = type_limits(self.source.dtype)
        reach = float(heaviest) * max(high - self.zero_point, self.zero_point - low)
        of_bytes = self.source.dtype == np.int8 and not self.wide_weights
        return 0 if of_bytes and reach <= LARGEST_BIAS else reach

    def _emit(self, target: Target, requantize: Requantize) -> Tensor:
        builder = self.builder
        caller, builder.layer = builder.layer, self.layer
        node = self.node
        source = self.source
        shape = (*(source.shape if node.is_pointwise else node.shape)[:-1], len(self.weights))
        if node.is_pointwise and len(shape) != 4:
            source = builder.reshape(source, (1, 1, -1, source.shape[-1]))
        image = target.new(builder, shape if len(shape) == 4 else (*source.shape[:3], shape[-1]))
        settings: dict[str, Any] = {"input_zero_point": self.zero_point, "requantize": requantize}
        if node.transposed:
            builder.convolve_transposed(source, image, self.weights, node.windows, **settings)
        else:
            for name in ("stride", "dilation", "padding"):
                settings[name] = tuple(getattr(window, name) for window in node.windows)
            builder.convolve(source, image, self.weights, **settings)
        builder.layer = caller
        return builder.reshape(image, shape)


def product_reach(left: Fixed, right: Fixed) -> float:
    """The greatest magnitude of a sum in ``left @ right``, as ``regrid`` takes it."""
    reach = left.tensor.shape[-1] * 2.0 ** sum(min(x.grid.bits, 15) for x in (left, right))
    return 0 if left.grid.bits == right.grid.bits == 8 and reach <= LARGEST_BIAS else reach


def matmul(builder: Builder, left: Fixed, right: Fixed, reach: float) -> Pending:
    """The product of two computed tensors with one scale each, which stays below ``reach``."""
    meaning = Grid(np.int32, left.grid.scale * right.grid.scale)
    zero_points = left.grid.zero_point or 0, right.grid.zero_point or 0

    def emit(target: Target) -> Tensor:
        requantize = regrid(meaning, target, right.tensor.shape[-1], product_reach(left, right))
        if requantize.per_channel:
            return convert(builder, write(emit, symmetric_grid(reach)))(target)
        dtype = target.new(builder, ()).dtype
        return contraction.matmul(
            builder, left.tensor, right.tensor, dtype, zero_points, requantize
        )

    return emit
