"""Prove that an ``activate`` gives the same results if it is ``narrow``, and so twice as fast.

A narrow instruction saturates each value to ``NARROW_BITS`` before it scales it. That changes
nothing if the value always fits, as a byte does. Nor does it if the result has stopped changing by
then. With a factor of 1/1000, any sum from 127,000 on gives the byte 127. So it does no harm to
take 524,287 in place of a million.

Results only rise or only fall with the value, so it is enough to compare those at the two ends of
each stretch that saturation folds into one value.

Trained networks also have *dead* channels: a huge bias and a tiny factor, so that the result is the
same for any sum that the weights allow. Saturating would change that result. But any other
parameters that give it will do, so such a channel gets some that suit a narrow instruction.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.graph import Convolution, Requantize
from systolica.isa import instructions as isa
from systolica.isa.arithmetic import Integers, round_shift
from systolica.isa.instructions import Function, Type

Ends = tuple[Any, Any]
"""The least and the greatest of some integers: two numbers, or an array of each by channel."""


def _signed(bits: int) -> Ends:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


NARROW = -isa.NARROW_LIMIT, isa.NARROW_LIMIT
ANY_VALUE = _signed(isa.ACCUMULATOR_BITS)
ALWAYS_SATURATES = 2**30
"""The new bias of a dead channel."""
LEVELS = isa.NARROW_LIMIT // 4
"""Up to here, a dead channel's new product rounds to the result that it should."""


class _Proof(NamedTuple):
    """Parameters, and for each channel or for all, whether a narrow instruction may use them."""

    requantize: Requantize
    holds: NDArray[np.bool_]


def narrowed(
    i: isa.Activate, requantize: Requantize, channels: range, sums_of: Convolution | None = None
) -> Requantize | None:
    """The parameters with which ``i`` may be ``narrow``, if there are any.

    ``i`` is to apply ``requantize`` to ``channels``. Its values may be the ``sums_of`` a layer.
    """
    adds = i.function == Function.ADD
    if i.is_exact or i.function > Function.MULTIPLY or (adds and i.second_type == Type.INT32):
        return None
    second = _times(_operand(i.second_type, i.second_offset), (i.second_multiplier,) * 2)
    limits = i.minimum, i.maximum
    proof = _proof(requantize, _values(i), second if adds else (0, 0), limits)
    if proof.holds.all():
        return requantize
    if sums_of:
        proof = _proof_from_weights(sums_of, limits) or proof
    holds = proof.holds[channels.start : channels.stop] if len(proof.holds) > 1 else proof.holds
    return proof.requantize if holds.all() else None


@lru_cache(maxsize=256)
def _operand(kind: int, offset: int) -> Ends:
    values = Type(kind).range
    return values[0] + offset, values[-1] + offset


def _times(first: Ends, second: Ends) -> Ends:
    products = [a * b for a in first for b in second]
    return min(products), max(products)


def _wrapped(ends: Ends, bits: int) -> Ends:
    """What becomes of values that wrap at ``bits``."""
    least, greatest = _signed(bits)
    return ends if least <= ends[0] and ends[1] <= greatest else (least, greatest)


def _values(i: isa.Activate) -> Ends:
    """Of the value that ``i`` adds its bias to."""
    source = _operand(i.source_type, i.offset) if i.from_buffer else ANY_VALUE
    if i.function == Function.MULTIPLY:
        second = _operand(i.second_type, i.second_offset)
        return _times(_wrapped(source, isa.FACTOR_BITS), _wrapped(second, isa.FACTOR_BITS))
    terms = i.pool_height * i.pool_width if i.function == Function.SUM else 1
    return source[0] * terms, source[1] * terms


@lru_cache(maxsize=256)
def _proof(requantize: Requantize, values: Ends, addends: Ends, limits: Ends) -> _Proof:
    """For any ``values``, with an add's second term among the ``addends``."""
    ends = _biased(requantize, values)
    return _Proof(requantize, _unharmed(requantize, ends, addends, limits))


@lru_cache(maxsize=64)
def _proof_from_weights(op: Convolution, limits: Ends) -> _Proof | None:
    """For the sums that the weights of ``op`` allow, if they are constant and all is in bytes."""
    if not isinstance(op.weights, np.ndarray) or op.planes > 1:
        return None
    weights = op.weights.reshape(op.channels, -1).astype(np.int16) - np.int16(op.weight_zero_point)
    positive = np.maximum(weights, 0).sum(axis=1, dtype=np.int64)
    negative = weights.sum(axis=1, dtype=np.int64) - positive
    low, high = _operand(op.input.type, -op.input_zero_point)
    requantize = op.requantize
    sums = positive * low + negative * high, positive * high + negative * low
    ends = _biased(requantize, sums)
    holds = _unharmed(requantize, ends, (0, 0), limits)

    lowest, highest = (_results(requantize, end, 0, limits) for end in ends)
    dead = ~holds & (lowest == highest) & (np.abs(lowest - requantize.zero_point) < LEVELS)
    dead &= (sums[0] > -ALWAYS_SATURATES // 2) & (sums[1] < ALWAYS_SATURATES)
    # The new parameters are only right if narrow, so every instruction of the layer has to be.
    helps = dead.any() and (holds | dead).all() and not requantize.constant
    if not helps or requantize.bias is None or not requantize.scales_per_channel:
        return _Proof(requantize, holds)
    # The value saturates to just under 2**19, so the multiplier over 2**19 is the result.
    revived = replace(
        requantize,
        bias=np.where(dead, ALWAYS_SATURATES, requantize.bias).astype(np.int32),
        multiplier=np.where(dead, lowest - requantize.zero_point, requantize.multiplier),
        shift=np.where(dead, isa.NARROW_BITS - 1, requantize.shift),
    )
    return _Proof(revived, holds | dead)


def _biased(requantize: Requantize, values: Ends) -> Ends:
    """The ends of ``values`` plus the bias, as arrays. That sum wraps at 32 bits."""
    bias = np.atleast_1d(0 if requantize.bias is None else requantize.bias).astype(np.int64)
    low = values[0] + bias
    high = values[1] + bias
    wraps = (low < ANY_VALUE[0]) | (high > ANY_VALUE[1])
    return np.where(wraps, ANY_VALUE[0], low), np.where(wraps, ANY_VALUE[1], high)


def _results(requantize: Requantize, values: Integers, addend: int, limits: Ends) -> Integers:
    """The clamped results for ``values``, which have their bias."""
    product = values * requantize.multiplier + (requantize.constant + addend)
    rounded = round_shift(product, requantize.shift, requantize.rounding) + requantize.zero_point
    return np.asarray(np.minimum(np.maximum(rounded, limits[0]), limits[1]))


def _unharmed(requantize: Requantize, ends: Ends, addends: Ends, limits: Ends) -> NDArray[np.bool_]:
    """Whether saturating the values between ``ends`` changes no result."""

    def agrees(end: Integers) -> NDArray[np.bool_]:
        saturated = end.clip(*NARROW)
        results = [
            _results(requantize, values, addend, limits)
            for values in (end, saturated)
            for addend in set(addends)
        ]
        return np.asarray((end == saturated) | (np.ptp(results, axis=0) == 0))

    return agrees(ends[0]) & agrees(ends[1])
