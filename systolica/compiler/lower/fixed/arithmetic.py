"""Changing grids, adding and multiplying, as steps of the activation unit.

Every operation of the machine ends by rounding its wide result to a grid of our choice. That choice
is best made by whoever reads the result. So lowering an operator gives a *pending* result: a
function that emits the last operation once it is told the target. A convolution followed by ReLU
and read by a table thus becomes one operation, which rounds once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.builder import Builder, type_limits
from systolica.compiler.ir.graph import Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.lower.fixed.grid import Grid, Reals, differ_by_powers_of_two
from systolica.isa.instructions import SHIFT_BITS, Function

MULTIPLIER_BITS = 30
MOST_SHIFT = 2**SHIFT_BITS - 1
PRODUCT_BITS = 62
"""What a lane's product of a value and a multiplier may reach, leaving room to round."""
LARGEST_BIAS = 2.0**30
"""It leaves half of an accumulator's range to the sum."""
LARGEST_EXACT_BIAS = 2.0**44


@dataclass(frozen=True, eq=False)
class Fixed:
    """A tensor, and what its integers stand for."""

    tensor: Tensor
    grid: Grid


@dataclass(frozen=True, eq=False)
class Target:
    """How a result is to be written: rounded to ``grid``, clamped, and then looked up."""

    grid: Grid
    limits: tuple[int, int] | None = None
    table: NDArray[Any] | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest integer, before the table."""
        return self.limits or type_limits(self.grid.dtype)

    def new(self, builder: Builder, shape: tuple[int, ...]) -> Tensor:
        """A tensor to write the result to."""
        return builder.new(self.grid.dtype if self.table is None else self.table.dtype, shape)

    def take(self, channels: slice) -> "Target":
        """The target of some of the channels."""
        return replace(self, grid=self.grid.take(channels))


Pending = Callable[[Target], Tensor]
"""A result whose last operation is not emitted yet. Call it once."""


def write(pending: Pending, grid: Grid) -> Fixed:
    """A pending result, stored on ``grid``."""
    return Fixed(pending(Target(grid)), grid)


def multiplier_bits(reach: int) -> int:
    """The precision that is left to a multiplier of values up to ``reach``."""
    return min(MULTIPLIER_BITS, PRODUCT_BITS - reach.bit_length())


def fixed_point(gain: Reals, bits: int = MULTIPLIER_BITS) -> tuple[Any, Any]:
    """``gain`` as ``multiplier / 2**shift``: two whole numbers, or two arrays."""
    gain = np.clip(gain, -(2.0**bits), 2.0**bits)
    shift = np.clip(bits - np.frexp(gain)[1], 0, MOST_SHIFT)
    multiplier = np.rint(np.ldexp(gain, shift)).astype(np.int64)
    return (multiplier, shift.astype(np.int64)) if np.ndim(gain) else (int(multiplier), int(shift))


def scaled(gain: Reals, **settings: Any) -> Requantize:
    """Multiply by ``gain``."""
    return Requantize(*fixed_point(gain), **settings)


def regrid(meaning: Grid, target: Target, channels: int, reach: float = 0) -> Requantize:
    """The end of an operation whose wide values lie on the grid ``meaning``.

    A lane computes ``(value + bias) * gain + zero_point``. An offset that differs between channels
    thus has to go before the gain, in units of the value.

    ``reach`` is for sums with a 16-bit operand: their greatest magnitude. Those can be kept in more
    than 32 bits if need be, which leaves fewer bits to the multiplier.
    """
    zero_point, offset = _offsets(meaning.offset, target.grid)
    limit = LARGEST_EXACT_BIAS if reach else LARGEST_BIAS
    gain = _large_enough(meaning.scale / target.grid.scale, offset, limit)
    bias = _bias(offset, gain, channels, limit)
    total = reach + (0 if bias is None else int(np.abs(bias).max()))
    return Requantize(
        *fixed_point(gain, multiplier_bits(int(total))),
        bias=bias,
        zero_point=zero_point,
        limits=target.bounds,
        table=target.table,
        exact=total >= 2 * LARGEST_BIAS or (bias is not None and bias.dtype == np.int64),
    )


def _offsets(offset: Reals, target: Grid) -> tuple[int, Reals]:
    """What to add for values with ``offset``, in steps of ``target``: a zero point and the rest."""
    if target.zero_point is not None:
        return target.zero_point, offset / target.scale
    return 0, (offset - target.offset) / target.scale


def _large_enough(gain: Reals, offset: Reals, limit: float = LARGEST_BIAS) -> Reals:
    """A gain so small that the bias would not fit is as good as none, so it may be raised."""
    least = np.abs(offset) / limit
    return np.where(np.abs(gain) < least, least, gain) if np.any(np.abs(gain) < least) else gain


def _bias(
    offset: Reals, gain: Reals, channels: int, limit: float = LARGEST_BIAS
) -> NDArray[Any] | None:
    if not np.any(offset):
        return None
    bias = np.rint(offset / np.where(gain == 0, np.inf, gain)).clip(-limit, limit)
    fits = np.abs(bias).max() <= LARGEST_BIAS
    return np.broadcast_to(bias, channels).astype(np.int32 if fits else np.int64)


def with_whole_pixels(builder: Builder, tensor: Tensor) -> Tensor:
    """``tensor``, copied if need be so that the lanes can read its channels side by side."""
    contiguous = tensor.shape[-1] == 1 or tensor.strides[-1] in (0, tensor.dtype.itemsize)
    return tensor if contiguous else builder.copy(tensor)


def about_zero(value: Fixed) -> tuple[int, Grid]:
    """What a lane adds to the integers to take away their zero point, and their grid after that."""
    zero_point = value.grid.zero_point
    return (0, value.grid) if zero_point is None else (-zero_point, replace(value.grid, offset=0.0))


def convert(builder: Builder, value: Fixed, into: Tensor | None = None) -> Pending:
    """The same values, to be written on another grid."""

    def emit(target: Target) -> Tensor:
        source = with_whole_pixels(builder, value.tensor)
        offset, meaning = about_zero(value)
        requantize = regrid(meaning, target, source.shape[-1])
        output = into or target.new(builder, source.shape)
        return builder.elementwise(source, output, offset=offset, requantize=requantize)

    return emit


def multiply(
    builder: Builder, first: Fixed, second: Fixed, into: Tensor | None = None, reach: float = 0
) -> Pending:
    """The product of two tensors of up to 17 bits, whose grids have a zero point.

    It must fit 32 bits. ``reach`` is its greatest magnitude, if the types alone do not tell that.
    """
    meaning = Grid(np.int32, first.grid.scale * second.grid.scale)
    reach = reach or 2.0 ** (first.grid.bits + second.grid.bits - 1)

    def emit(target: Target) -> Tensor:
        bias = np.abs(_offsets(0.0, target.grid)[1] * target.grid.scale / meaning.scale)
        if np.max(bias) > max(min(2 * LARGEST_BIAS - reach, LARGEST_BIAS), 0):
            # The product is first cut down, to leave room for the bias.
            coarser = meaning.times(np.maximum(2 * bias / LARGEST_BIAS, 4))
            return convert(builder, write(multiply(builder, first, second), coarser), into)(target)
        shape = np.broadcast_shapes(first.tensor.shape, second.tensor.shape)
        return builder.elementwise(
            with_whole_pixels(builder, first.tensor),
            into or target.new(builder, shape),
            offset=about_zero(first)[0],
            function=Function.MULTIPLY,
            second=with_whole_pixels(builder, second.tensor),
            second_offset=about_zero(second)[0],
            requantize=regrid(meaning, target, shape[-1]),
        )

    return emit


def can_add(second: Grid, target: Grid) -> bool:
    """Whether :func:`add` can write to ``target`` if its second operand is on ``second``."""
    return target.zero_point is not None and differ_by_powers_of_two(second.scale / target.scale)


def add(builder: Builder, first: Fixed, second: Fixed, into: Tensor | None = None) -> Pending:
    """The sum of two tensors, rounded once. The target must pass :func:`can_add`.

    A lane computes ``((a + bias) * multiplier + b * second_multiplier) >> shift``. Bias, multiplier
    and shift may differ between channels, but the second multiplier may not. So ``a`` can have any
    scales, while those of ``b`` and the target must differ by powers of two, for the shift to make
    up. With gains of 0.75 and 0.375 for ``b`` in two channels, its multiplier is 3, and the shifts
    are 2 and 3.
    """

    def emit(target: Target) -> Tensor:
        shape = np.broadcast_shapes(first.tensor.shape, second.tensor.shape)
        first_offset, first_grid = about_zero(first)
        second_offset, second_grid = about_zero(second)
        zero_point, offset = _offsets(first_grid.offset + second_grid.offset, target.grid)
        first_gain = _large_enough(first_grid.scale / target.grid.scale, offset)
        second_gain = np.asarray(second_grid.scale / target.grid.scale)

        # The larger of the two multipliers gets all the bits that there are.
        common = float(second_gain.flat[0])
        lead = max(float(np.abs(first_gain / second_gain).max()), 1)
        _, common_shift = fixed_point(common * lead)
        shift = common_shift + np.rint(np.log2(common / second_gain)).astype(np.int64)
        shift = np.clip(shift, 0, MOST_SHIFT)
        multiplier = _whole(np.ldexp(first_gain, shift))
        multiplier, shift = np.broadcast_arrays(multiplier, shift)
        by_channel = np.ptp(multiplier) or np.ptp(shift)
        requantize = Requantize(
            multiplier if by_channel else int(multiplier.flat[0]),
            shift if by_channel else int(shift.flat[0]),
            bias=_bias(offset, np.ldexp(multiplier, -shift), shape[-1]),
            zero_point=zero_point,
            limits=target.bounds,
            table=target.table,
        )
        return builder.elementwise(
            with_whole_pixels(builder, first.tensor),
            into or target.new(builder, shape),
            offset=first_offset,
            function=Function.ADD,
            second=with_whole_pixels(builder, second.tensor),
            second_offset=second_offset,
            second_multiplier=int(_whole(common * 2.0**common_shift)),
            requantize=requantize,
        )

    return emit


def _whole(multiplier: Reals) -> NDArray[np.int64]:
    """A multiplier too large to hold saturates every result that is not zero, as its limit does."""
    limit = 2.0**MULTIPLIER_BITS
    return np.asarray(np.rint(np.clip(multiplier, -limit, limit)), np.int64)


def clipped(target: Target, low: float, high: float) -> Target | None:
    """``target`` with limits that also clip to a real range, if one pair serves all channels."""
    grid = target.grid
    ends = np.broadcast_arrays(*((end - grid.offset) / grid.scale for end in (low, high)))
    least, most = np.rint(np.sort(ends, axis=0).clip(*target.bounds))
    if np.ptp(least) or np.ptp(most):
        return None
    return replace(target, limits=(int(np.max(least)), int(np.max(most))))
