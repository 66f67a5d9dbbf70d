"""Division by a power of two, in each of the ISA's roundings.

An arithmetic shift gives the floor of the quotient, and the bits that drop out are its fraction.
Every rounding is that floor or the next integer. To choose, it is enough to know the fraction's
top bit, which is worth one half, and whether any bit below it is set. With a shift of 2:

    =======  ========  =====  ====  ====  =======  =========  =========
    product  quotient  floor  half  rest  HALF_UP  HALF_AWAY  HALF_EVEN
    =======  ========  =====  ====  ====  =======  =========  =========
    9        2.25      2      0     1     2        2          2
    10       2.5       2      1     0     3        3          2
    -10      -2.5      -3     1     0     -2       -3         -2
    =======  ========  =====  ====  ====  =======  =========  =========

The other two roundings imitate runtimes that round twice, and so treat a fraction that is very
near one half as a tie. ``DOUBLE`` first rounds at bit 31, and then away from zero. ``FLOAT32``
first rounds to 24 significant bits, and then to even.
"""

from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed

from systolica.hdl.lib.pipeline import delay, passing, select, select_flat
from systolica.isa.config import Config
from systolica.isa.instructions import ACCUMULATOR_BITS, Rounding

QUOTIENT = signed(ACCUMULATOR_BITS + 1)
"""A quotient that needs more is past any limit, whatever the zero point."""
FIRST_ROUNDING = 31
"""The bit at which ``Rounding.DOUBLE`` rounds first."""
FLOAT_PRECISION = 24
"""Significant bits of a float32."""
FLOAT_INTEGER_BITS = 10
"""``Rounding.FLOAT32`` imitates a float32 for quotients of at most this many integer bits."""


class Quotient:
    """``product / 2**shift``, a cycle after ``step.finish``: its floor, and whether it rounds up.

    No rounding adds anything to the wide product. Each only decides whether to add 1 to the floor,
    which costs the next adder's carry input.

    Latency: 1 cycle. Throughput: 1 per cycle.
    """

    floor: Value
    up: Value
    """``step.rounding`` gives the next integer."""
    is_late: bool
    """``up`` settles late in the cycle, and does not come from a register."""
    negative: Value
    overflow: Value
    """The floor does not fit: only ``negative`` means anything."""

    def __init__(self, m: Module, config: Config, product: Value, shift: Value, step: Any) -> None:
        # The half and the bit below it are kept beneath the floor, or as many as a float32 has.
        kept = FLOAT_PRECISION + 1 if config.float_rounding else 2
        sign = product[-1]
        shifted = _shift(m, config, product, shift, kept)
        floor = shifted.bits[kept:].as_signed()
        half = shifted.bits[kept - 1]
        # The fraction below its half. The lowest bit stands for all that were not kept.
        rest = _named(m, Cat(shifted.inexact, shifted.bits[: kept - 1]))

        exact = rest == 0
        odd = floor[0]
        # A small FPGA has more time after the register than before it, and a chip has less.
        self.is_late = config.float_rounding and config.for_small_fpga
        up = Signal()
        with m.Switch(step.rounding):
            with m.Case(Rounding.HALF_UP):
                m.d.comb += up.eq(half)
            with m.Case(Rounding.HALF_AWAY):
                m.d.comb += up.eq(half & ~(sign & exact))
            with m.Case(Rounding.HALF_EVEN):
                m.d.comb += up.eq(half & (odd | ~exact))
            with m.Case(Rounding.DOUBLE):
                m.d.comb += up.eq(Mux(shifted.nudged, ~sign, half))
            if config.float_rounding:
                with m.Default():
                    m.d.comb += up.eq(half if self.is_late else _as_float32(m, floor, half, rest))
        # In one register, since a simulator would shift anew for each of several.
        held = passing(m, Cat(up, sign, shifted.overflow, floor), step.finish)
        self.up, self.negative, self.overflow = held[:3]
        self.floor = held[3:].as_signed()
        if self.is_late:
            is_float = delay(m, step.rounding == Rounding.FLOAT32)
            as_float = _as_float32(m, self.floor, self.up, delay(m, rest, enable=step.finish))
            self.up = Mux(is_float, as_float, self.up)


def _named(m: Module, value: Value) -> Signal:
    """``value`` as a signal. Amaranth builds an expression anew for each use of it."""
    signal = Signal(value.shape())
    m.d.comb += signal.eq(value)
    return signal


class _Shifted(NamedTuple):
    """A shifted product, and what became of its other bits."""

    bits: Value
    """The floor, above the kept bits of the fraction."""
    inexact: Value
    """A 1 has dropped out below them."""
    overflow: Value
    """The floor has lost a bit that was no copy of the sign."""
    nudged: Value
    """A first rounding at bit 31 would move the fraction to or from one half."""


def _shift(m: Module, config: Config, product: Value, shift: Value, kept: int) -> _Shifted:
    """Shift right in three levels: by 0 to 3 *chunks* of 16 bits, then of 4 bits, then of 1.

    Each level is narrower than the one before, since the rest of the shift is less than its chunk.
    What it cuts off are whole chunks, at the bottom those that it shifts out and at the top those
    that it does not shift in. So a few gates for each chunk tell whether anything was lost.

    A first rounding reaches the half only if its carry runs all the way up. That is so when every
    bit from 30 to just below the half is unlike the sign. Those are the bits that come to lie just
    below the half, or pass that place, once the shift has reached 32.
    """
    # The tree is smaller in the four-input LUTs of a small FPGA.
    choose = select if config.for_small_fpga else select_flat
    sign = product[-1]
    value = product.shift_left(kept)
    inexact = []
    overflow = []
    carries = [shift > FIRST_ROUNDING]
    for place in reversed(range(0, len(shift), 2)):
        size = 1 << place
        count = shift[place : place + 2]
        width = kept + QUOTIENT.width + size - 1
        value = Cat(value, sign.replicate(max(width + 3 * size - len(value), 0)))
        for chunk in range(3):
            start = chunk * size
            moves = count > chunk
            inexact.append(moves & value[start:][:size].any())
            overflow.append(~moves & (value[width + start :][:size] != sign.replicate(size)))
            if start > FIRST_ROUNDING or place + 2 < len(shift):
                carries.append(
                    ~moves | (value[kept - 2 + start :][:size] == (~sign).replicate(size))
                )
        choices = [value[chunks * size :][:width] for chunks in range(4)]
        value = _named(m, choose(count, choices))
    overflow.append(value[-1] != sign)
    carries.append(value[kept - 2] != sign)
    return _Shifted(value, reduce(or_, inexact), reduce(or_, overflow), reduce(and_, carries))


def _as_float32(m: Module, floor: Value, half: Value, rest: Value) -> Value:
    """Whether ``Rounding.FLOAT32`` gives the next integer."""
    tie = (half & (rest == 0)) | _float_tie(m, floor, half, rest)
    return Mux(tie, floor[0], half)


def _float_tie(m: Module, floor: Value, half: Value, rest: Value) -> Any:
    """Whether the fraction is so close to one half that a float32 holds exactly one half.

    A float32 has 24 significant bits, so each bit of the integer part costs it a bit of fraction.
    Near 100, which has 7 bits, its last place is ``2**-17``. Whatever lies within ``2**-18`` of
    100.5 thus becomes 100.5, and is then rounded as a tie.
    """
    above = floor[FLOAT_INTEGER_BITS:]
    short = above.all() | ~above.any()
    magnitude = _named(m, Mux(floor[-1], ~floor, floor)[:FLOAT_INTEGER_BITS])
    # A mask of the bits of `rest` that are worth less than half of the float's last place.
    lost = _named(m, Cat(1, (magnitude[bit:].any() for bit in range(FLOAT_INTEGER_BITS))))
    # The one bit above that mask.
    half_last_place = Cat(0, lost) ^ Cat(0, lost[1:])
    just_above = ((rest | lost) == lost) | (rest == half_last_place)
    just_below = (rest | lost).all()
    return short & Mux(half, just_above, just_below)
