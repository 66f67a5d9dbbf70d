"""Real numbers as integers on a grid."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from systolica.compiler.ir.builder import type_limits

Reals = float | NDArray[np.float64]
"""One number, or one for each channel."""

INT8_MAX = type_limits(np.int8)[1]
INT16_MAX = type_limits(np.int16)[1]
TINY = 1e-20
"""The range of a tensor that was always zero."""


class Need(IntEnum):
    """What a reader needs of a grid. Each need includes those before it."""

    NOTHING = 0
    """Any scale and offset for each channel: a layer's weights and bias absorb both."""
    ZERO_POINT = 1
    """The same integer stands for zero in all channels, as padding and multiplying need."""
    POWERS_OF_TWO = 2
    """The channels' scales differ by powers of two, as the second operand of an add needs."""
    ONE_SCALE = 3
    """All channels have the same scale, as anything that compares or sums them needs."""


def _simplest(values: Reals) -> Reals:
    array = np.asarray(values, np.float64)
    return float(array.flat[0]) if (array == array.flat[0]).all() else array


@dataclass(frozen=True, eq=False)
class Grid:
    """An integer ``q`` of ``dtype`` stands for ``q * scale + offset``."""

    dtype: DTypeLike
    scale: Reals
    offset: Reals = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", _simplest(self.scale))
        object.__setattr__(self, "offset", _simplest(self.offset))

    @property
    def bits(self) -> int:
        """Of an integer."""
        return 8 * np.dtype(self.dtype).itemsize

    @cached_property
    def zero_point(self) -> int | None:
        """The integer that stands for zero in every channel, if there is one."""
        zeros = np.asarray(-self.offset / self.scale)
        nearest = np.rint(zeros.flat[0])
        low, high = type_limits(np.int16 if self.bits > 16 else self.dtype)
        close = np.allclose(zeros, nearest, rtol=0, atol=1e-6) and low <= nearest <= high
        return int(nearest) if close else None

    @property
    def ends(self) -> tuple[Reals, Reals]:
        """What the least and the greatest integer stand for."""
        low, high = type_limits(self.dtype)
        return low * self.scale + self.offset, high * self.scale + self.offset

    def meets(self, need: Need) -> bool:
        """Whether a reader with this need can take the grid as it is."""
        if need >= Need.ZERO_POINT and self.zero_point is None:
            return False
        if need == Need.POWERS_OF_TWO:
            return differ_by_powers_of_two(self.scale)
        return need != Need.ONE_SCALE or np.ndim(self.scale) == 0

    def quantize(self, values: NDArray[Any]) -> NDArray[Any]:
        """The nearest integers."""
        steps = np.rint((values.astype(np.float64) - self.offset) / self.scale)
        return np.asarray(steps.clip(*type_limits(self.dtype)), self.dtype)

    def rounded(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """The nearest values on the grid: what is left of ``values`` once they are stored."""
        scale = np.float32(self.scale)
        offset = np.float32(self.offset)
        steps = np.rint((values - offset) / scale).clip(*type_limits(self.dtype))
        return np.asarray(steps * scale + offset)

    def take(self, channels: NDArray[Any] | slice) -> "Grid":
        """The grid of some of the channels."""
        scale = self.scale[channels] if isinstance(self.scale, np.ndarray) else self.scale
        offset = self.offset[channels] if isinstance(self.offset, np.ndarray) else self.offset
        return Grid(self.dtype, scale, offset)

    def times(self, gain: Reals, bias: Reals = 0.0) -> "Grid":
        """The grid on which the same integers stand for ``value * gain + bias``."""
        return Grid(self.dtype, self.scale * gain, self.offset * gain + bias)


def differ_by_powers_of_two(values: Reals) -> bool:
    """Whether all of ``values`` have the same sign and, to rounding, the same mantissa."""
    ratios = np.asarray(values) / np.ravel(values)[0]
    if not (ratios > 0).all():
        return False
    exponents = np.log2(ratios)
    return bool(np.allclose(exponents, np.rint(exponents), rtol=0, atol=1e-6))


def byte_grid(low: float, high: float) -> Grid:
    """The 8-bit grid of one scale from ``low`` to ``high``. Zero is on it, unless far away."""
    first, last = type_limits(np.int8)
    width = max(high - low, abs(low) * 1e-6, TINY)
    if low > width or high < -width:
        scale = width / (last - first)
        return Grid(np.int8, scale, low - first * scale)
    low = min(low, 0)
    scale = max(max(high, 0) - low, TINY) / (last - first - (low < 0 < high))
    return Grid(np.int8, scale, (np.floor(low / scale + 1e-9) - first) * scale)


def symmetric_grid(reach: Reals) -> Grid:
    """The 16-bit grid from ``-reach`` to ``reach``."""
    return Grid(np.int16, np.maximum(reach, TINY) / INT16_MAX)
