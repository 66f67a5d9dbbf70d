"""How TensorFlow Lite turns scales into integers, and rounds with them.

An integer ``q`` stands for the real value ``(q - zero_point) * scale``. So a layer's last job is to
multiply an integer by a *ratio* of scales, such as ``input_scale * weight_scale / output_scale``.
The kernels do that without floats. They write the ratio as ``multiplier / 2**shift``, with a
multiplier between ``2**30`` and ``2**31``, multiply, and shift right with rounding.

For example, 0.1875 is ``1610612736 / 2**33``. A sum of 100 becomes 18.75, which rounds to 19.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from numpy.typing import ArrayLike, NDArray

from systolica.compiler.frontends.tflite.refusals import Unsupported
from systolica.compiler.ir.builder import most_steps, type_limits
from systolica.compiler.ir.graph import Requantize
from systolica.isa.arithmetic import Q31, Integers, round_shift
from systolica.isa.instructions import Rounding

ACTIVATION_RANGES = {
    Activation.NONE: (-np.inf, np.inf),
    Activation.RELU: (0.0, np.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
"""The fused activations that integer kernels apply: each is a clamp."""
SHORTENED = 16
"""Bits that a multiplier loses to make room for a 64-bit sum."""
LOG2_TOLERANCE = 1e-3
"""How far from a whole number a scale's logarithm may be, to pass for a power of two."""
FAR_APART = "its scales are so far apart that LiteRT's integers can overflow"


def round_away(values: ArrayLike) -> NDArray[np.float64]:
    """C's ``round``: to the nearest integer, and halves away from zero."""
    fraction, whole = np.modf(np.asarray(values, np.float64))
    return np.asarray(whole + np.trunc(2 * fraction))


def fixed_point(ratio: ArrayLike) -> tuple[Integers, Integers]:
    """``ratio`` as a multiplier of 31 significant bits and a right shift. A tiny one is zero."""
    if not np.all(np.abs(ratio) <= 2**Q31 - 1):
        raise Unsupported(FAR_APART)
    mantissa, exponent = np.frexp(np.asarray(ratio, np.float64))
    multiplier = round_away(np.ldexp(mantissa, Q31)).astype(np.int64)
    # A mantissa just under 1 rounds up to 32 bits. Then halve it, and shift by one less.
    carry = multiplier == 2**Q31
    multiplier = multiplier >> carry
    shift = Q31 - exponent.astype(np.int64) - carry
    tiny = shift > 2 * Q31
    return np.where(tiny, 0, multiplier), np.where(tiny, Q31, shift)


def short_fixed_point(ratio: ArrayLike) -> tuple[Integers, Integers]:
    """``fixed_point`` cut to 15 bits, as kernels with 64-bit sums take it. They round half up."""
    multiplier, shift = fixed_point(ratio)
    if shift.min() <= SHORTENED:
        raise Unsupported(FAR_APART)
    short = round_shift(multiplier, SHORTENED, Rounding.HALF_UP)
    return np.minimum(short, 2 ** (Q31 - SHORTENED) - 1), shift - SHORTENED


def require_headroom(largest: ArrayLike, ratio: ArrayLike) -> None:
    """Leave a layer to the host if LiteRT can overflow as it rescales values up to ``largest``.

    For a ratio of 1 or more, the kernels first shift the value left within 32 bits, where it can
    wrap. The machine would saturate. With a ratio of 100,000 they shift by 17 bits, which is too
    much for the product of two bytes.
    """
    left_shift = np.frexp(np.asarray(ratio, np.float64))[1]
    shifted = np.ldexp(np.asarray(largest, np.float64), left_shift)
    if np.any((shifted >= 2**Q31) & ((left_shift > 0) | np.greater(largest, 2**Q31))):
        raise Unsupported(FAR_APART)


def whole_log2(scale: float) -> int | None:
    """The exponent of a scale that the kernels take for a power of two, computed as they do."""
    exponent = np.log(np.float32(scale)) * (1 / np.log(np.float32(2)))
    return round(exponent) if abs(exponent - round(exponent)) < LOG2_TOLERANCE else None


def rescale(values: Integers, ratio: ArrayLike) -> Integers:
    """``values * ratio`` as the integer kernels compute it, rounding twice."""
    require_headroom(np.abs(values).max(), ratio)
    multiplier, shift = fixed_point(ratio)
    return round_shift(multiplier * values, shift, Rounding.DOUBLE)


def requantize(
    multiplier: ArrayLike, shift: ArrayLike, rounding: Rounding = Rounding.DOUBLE, **settings: Any
) -> Requantize:
    """A ``Requantize`` that has arrays only if the channels differ."""
    multipliers, shifts = np.array([multiplier, shift], np.int64).reshape(2, -1)
    if np.all(multipliers == multipliers[0]) and np.all(shifts == shifts[0]):
        return Requantize(int(multipliers[0]), int(shifts[0]), rounding, **settings)
    return Requantize(multipliers, shifts, rounding, **settings)


def with_scale(
    finish: Requantize, multiplier: ArrayLike, shift: ArrayLike, rounding: Rounding
) -> Requantize:
    """``finish`` with another scale, as ``requantize`` makes it."""
    scale = requantize(multiplier, shift)
    return replace(finish, multiplier=scale.multiplier, shift=scale.shift, rounding=rounding)


@dataclass(frozen=True)
class Quantization:
    """An integer ``q`` of ``dtype`` stands for ``(q - zero_point) * scale``.

    ``q - zero_point`` is its number of *steps*. Arithmetic on ``scale`` stays in float32, as in
    some kernels. Most use ``double``.
    """

    scale: np.float32
    zero_point: int
    dtype: np.dtype[Any]

    @property
    def double(self) -> float:
        """The scale as a float64."""
        return float(self.scale)

    @property
    def steps(self) -> Integers:
        """The steps of every value of the type, in a table's order: by their bits, unsigned."""
        codes = np.arange(256**self.dtype.itemsize, dtype=f"u{self.dtype.itemsize}")
        return codes.view(self.dtype).astype(np.int64) - self.zero_point

    @property
    def most_steps(self) -> int:
        """How far a value can be from the zero point."""
        return most_steps(self.dtype, self.zero_point)

    def limits(self, low: float = -np.inf, high: float = np.inf) -> tuple[int, int]:
        """The integers that stand for ``low`` and ``high``, within the type's range."""
        steps = round_away(np.array([low, high], np.float32) / self.scale)
        if np.any(np.isfinite([low, high]) & (np.abs(steps) >= 2**Q31)):
            raise Unsupported(FAR_APART)
        least, greatest = self.saturate(steps)
        return int(least), int(greatest)

    def activation_limits(self, activation: int) -> tuple[int, int]:
        """The least and the greatest result of a fused activation."""
        if activation not in ACTIVATION_RANGES:
            raise Unsupported("its fused activation is not a clamp")
        return self.limits(*ACTIVATION_RANGES[activation])

    def from_real(self, values: NDArray[np.floating]) -> NDArray[Any]:
        """Float32 ``values`` as the kernels that fill a table quantise them."""
        steps = round_away(values * (1 / self.scale))
        if not np.all(np.abs(steps) < 2**Q31):
            raise Unsupported(FAR_APART)
        return self.saturate(steps)

    def saturate(self, steps: NDArray[Any], limits: tuple[int, int] | None = None) -> NDArray[Any]:
        """``steps`` from the zero point, as values of the type."""
        low, high = limits or type_limits(self.dtype)
        return np.asarray(np.clip(steps + self.zero_point, low, high), self.dtype)
