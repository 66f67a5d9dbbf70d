"""The machine's rounding rules on numpy arrays, for the compiler's proofs and the golden model."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from systolica.isa.instructions import SHIFT_BITS, Rounding

Integers = NDArray[np.int64]

Q31 = 31
"""Fraction bits of a gemmlowp multiplier."""
FLOAT32_BITS = 24
"""Significant bits of a float32."""
FLOAT32_INTEGER_BITS = 10
"""``Rounding.FLOAT32`` imitates a float32 for quotients of at most this many integer bits."""


def wrap(values: Integers, bits: int) -> Integers:
    """``values`` as two's complement numbers of ``bits`` bits."""
    return values << (64 - bits) >> (64 - bits)


def round_shift(product: ArrayLike, shift: ArrayLike, rounding: int) -> Integers:
    """``product / 2**shift``, rounded to an integer."""
    p, s = np.asarray(product, np.int64), np.asarray(shift, np.int64)
    floor = p >> s
    # Twice the remainder, against the divisor, without leaving 64 bits.
    rest, half = p - (floor << s), 1 << np.maximum(s - 1, 0)
    if rounding == Rounding.HALF_UP:
        return np.asarray(floor + (rest >= half))
    if rounding == Rounding.DOUBLE:
        # The first rounding moves the second one's boundary by half a step, towards zero.
        nudge = np.where(s > Q31, 1 << (Q31 - 1), 0)
        return np.asarray(floor + (rest >= half + np.where(p < 0, nudge, -nudge)))
    if rounding == Rounding.HALF_AWAY:
        return np.asarray(floor + (rest >= half + (p < 0)))
    tie, gap = rest == half, np.abs(rest - half)
    if rounding == Rounding.FLOAT32 and (gap <= half >> FLOAT32_BITS - FLOAT32_INTEGER_BITS).any():
        # A float32 takes all within half a unit in its last place of k + 1/2 for k + 1/2 itself.
        length = np.frexp(np.minimum(floor ^ (floor >> 63), 1 << FLOAT32_INTEGER_BITS))[1]
        reach = half >> (FLOAT32_BITS - length)
        tie |= (length <= FLOAT32_INTEGER_BITS) & (gap <= reach)
    rounded: Integers = floor + (
        np.where(tie, floor & 1, rest > half) if tie.any() else rest > half
    )
    return rounded


def twice_reciprocal(fraction: Integers, bits: int = Q31) -> Integers:
    """gemmlowp's ``2 / (1 + fraction)``: three Newton steps, from Q0.``bits`` to Q2."""

    def times(a: Integers, b: Integers | int) -> Integers:
        return round_shift(a * b, bits, Rounding.HALF_UP)

    one = 1 << (bits - 2)
    half_denominator = (fraction + 2**bits) >> 1
    estimate = round(48 / 17 * one) + times(half_denominator, round(-32 / 17 * one))
    for _ in range(3):
        error = one - times(half_denominator, estimate)
        estimate = estimate + (times(estimate, error) << 2)
    return estimate


def reciprocal(fraction: Integers, bits: int = Q31) -> Integers:
    """gemmlowp's ``1 / (1 + fraction)``, from Q0.``bits`` to the same."""
    return np.asarray(np.minimum(2 * twice_reciprocal(fraction, bits), 2**bits - 1))


def softmax(rows: Integers, terms: Integers, numerators: Integers, shift: int) -> Integers:
    """The softmax unit's results along the last axis, before their zero point and limits."""
    distance = rows.max(axis=-1, keepdims=True) - rows
    mantissa, length = np.frexp(terms[distance].sum(axis=-1, keepdims=True))
    fraction = np.ldexp(mantissa, Q31 + 1).astype(np.int64) % 2**Q31
    shifts = np.minimum(shift + length, 2**SHIFT_BITS - 1)
    return round_shift(numerators[distance] * reciprocal(fraction), shifts, Rounding.DOUBLE)
