"""Bytes on a serial line: a start bit, eight data bits from the lowest, and a stop bit.

A bit is seldom a whole number of cycles: at 65 MHz and 3 Mbaud it is 21.67. To round that would
add up over a byte, the more so the slower the clock. So an accumulator gains a cycle's share of a
bit in each cycle, and a bit is over when it overflows. Bits then last 22, 21, 22, 22, 21... cycles.
"""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2

SYMBOL_BITS = 10
BYTE_PULSES = stream.Signature(8, always_ready=True)
"""A line cannot be made to wait."""
_STEP_BITS = 9
"""The accumulator's step has about so many bits, which makes the rate right to 0.1%."""


def _ticks(m: Module, divisor: float, running: Value, first: float) -> Value:
    """A pulse every ``divisor`` cycles, the first about ``first`` after ``running`` rises."""
    bits = ceil_log2(int(divisor)) + _STEP_BITS
    step = round(2**bits / divisor)
    phase = Signal(bits, reset_less=True)
    tick = Signal(reset_less=True)
    m.d.sync += Cat(phase, tick).eq(Mux(running, phase + step, 2**bits - round(first * step)))
    return tick


class Receiver(wiring.Component):
    """Sample each bit of ``line`` in its middle. A byte without its stop bit is dropped.

    Latency: 4 cycles from the middle of the stop bit. Throughput: a bit in ``divisor`` cycles,
    which must be 4 or more.
    """

    line: Signal
    """The pin, which need not be synchronous to the clock."""
    o: stream.Interface
    """The bytes, each for one cycle."""

    def __init__(self, divisor: float) -> None:
        self._divisor = divisor
        super().__init__({"line": In(1, init=1), "o": Out(BYTE_PULSES)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        level = Signal()
        m.submodules.synchronizer = FFSynchronizer(self.line, level, init=1, reset_less=False)
        left = Signal(range(SYMBOL_BITS + 1))
        # `left` counts the bits still to sample, and so is also the state.
        idle = left == 0
        at_start_bit = left == SYMBOL_BITS
        at_stop_bit = left == 1
        # The first sample comes half a bit after the start bit's edge. Two cycles have passed.
        tick = _ticks(m, self._divisor, ~idle, first=self._divisor / 2 - 2)
        m.d.sync += self.o.valid.eq(0)
        with m.If(idle):
            with m.If(~level):
                m.d.sync += left.eq(SYMBOL_BITS)
        with m.Elif(tick):
            m.d.sync += left.eq(left - 1)
            with m.If(at_stop_bit):
                m.d.sync += self.o.valid.eq(level)
            with m.Elif(at_start_bit & level):
                m.d.sync += left.eq(0)  # A glitch, not a start bit.
            with m.Else():
                m.d.sync += self.o.payload.eq(Cat(self.o.payload[1:], level))
        return m


class Transmitter(wiring.Component):
    """Put bytes on ``line``, which is a register.

    Latency: 1 cycle. Throughput: a bit in ``divisor`` cycles, and one more cycle between bytes.
    """

    i: stream.Interface
    """The bytes."""
    line: Signal
    """The pin. It is high while idle."""

    def __init__(self, divisor: float) -> None:
        self._divisor = divisor
        super().__init__({"i": In(stream.Signature(8)), "line": Out(1, init=1)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        left = Signal(range(SYMBOL_BITS))
        bits = Signal(8)
        sending = Signal()
        m.d.comb += self.i.ready.eq(~sending)
        # The line changes a cycle after a tick, and another half cycle rounds to the nearest.
        tick = _ticks(m, self._divisor, sending, first=self._divisor - 1.5)
        with m.If(~sending):
            m.d.sync += [
                sending.eq(self.i.valid),
                self.line.eq(~self.i.valid),
                bits.eq(self.i.payload),
                left.eq(SYMBOL_BITS - 1),
            ]
        with m.Elif(tick):
            m.d.sync += [
                sending.eq(left != 0),
                # The ones that shift in behind the data become the stop bit.
                Cat(self.line, bits).eq(Cat(bits, Const(1))),
                left.eq(left - 1),
            ]
        return m
