"""One lane of the activation unit: a channel's way from operands to result.

Its everyday work is to *requantise*: to turn a 32-bit sum into the next layer's byte. The real
factor between the two is written as an integer multiplier over a power of two. For a sum of 1000, a
bias of 24, a factor of 3/64 and a zero point of -5::

    OFFSET          operand = 1000 + 24              = 1024
    POOL            pool    = 1024
    SPLIT to SUM    product = 1024 * 3 + constant 0  = 3072
    SHIFT, ROUND    clamped = round(3072 / 64) - 5   = 43
    TABLE           result  = 43, or the table's entry 43

Other functions take several steps for one result. Pooling adds a value to ``pool`` with each step,
and an add puts a second term into ``product``. Only the step that has ``finish`` goes on from
there. The registers of a stage that has no work rest, or hold zero.
"""

from typing import Any, Protocol

from amaranth.hdl import Module, Mux, Shape, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from systolica.hdl.activation import scaler
from systolica.hdl.activation.rounding import QUOTIENT, Quotient
from systolica.hdl.activation.step import (
    TABLE_WORDS,
    VALUE,
    VALUE_BYTES,
    Stage,
    Target,
    settings_layout,
    step_layout,
    wide_add,
)
from systolica.hdl.lib.pipeline import delay, passing
from systolica.hdl.lib.ram import Ram, Read
from systolica.isa.config import Config
from systolica.isa.instructions import FACTOR_BITS, PLANE_BITS, SHIFT_BITS

SETTINGS = (
    *("multiplier", "second_multiplier", "constant", "shift"),
    *("zero_point", "minimum", "maximum"),
)
"""The operands that reach the lanes straight from the instruction, and not with each step."""

PASS = (
    "multiplying",  # There is a pass.
    "upper",  # It is for an upper half,
    "operands",  # or for the two operands of a `multiply`.
    "own",  # Its multiplier is the channel's own.
)
"""The flags of a pass through the multiplier, which the datapath derives from the steps."""

CONTROLS = {
    Stage.OFFSET: ("pool", "product", "target", "offset", "use_bias"),
    Stage.POOL: ("pool", "restart", "greatest", "next_byte"),
    Stage.SPLIT: ("target", "scale", "halves", "late"),
    Stage.FEED: ("multiplying", "upper", "operands", "own", "chosen_multiplier"),
    Stage.MULTIPLY: ("multiplying", "per_channel", "shift"),
    Stage.JOIN: ("multiplying",),
    Stage.SUM: ("multiplying", "upper", "base", "chosen_constant"),
    Stage.SHIFT: ("finish", "rounding"),
    Stage.ROUND: ("finish", "zero_point", "minimum", "maximum", "least_floor", "greatest_floor"),
    Stage.TABLE: ("finish", "use_table"),
}
"""The fields of a step or a pass, and the settings, that each stage of a lane looks at."""


class TableWrite(Protocol):
    """A write to a lane's table."""

    valid: Signal
    address: Signal
    """Of a word."""
    entries: Signal
    """The word's four entries."""


TABLE_WRITE = wiring.Signature(
    {"valid": Out(1), "address": Out(range(TABLE_WORDS)), "entries": Out(VALUE.width)}
)


def _control_shapes(config: Config) -> dict[str, Any]:
    derived = {
        **dict.fromkeys(PASS, Shape(1)),
        "base": range(len(scaler.Base)),
        "late": 1,  # The value to scale is the product of a `multiply`, and not the pool.
        "chosen_multiplier": VALUE,  # The instruction's first or second.
        "chosen_constant": VALUE,  # The instruction's, or zero.
        "least_floor": QUOTIENT,  # The minimum and the maximum, less the zero point.
        "greatest_floor": QUOTIENT,
    }
    return {**step_layout(config).members, **settings_layout(config, *SETTINGS).members, **derived}


class Lane(wiring.Component):
    """Offset, pool, scale, round, clamp and look up one value.

    Latency: a cycle for each :class:`Stage` from ``OFFSET`` on. Throughput: 1 step per cycle, with
    no stall.
    """

    control: wiring.PureInterface
    """For each stage, the ``CONTROLS`` of what is in it, with ``minimum <= maximum``."""
    fetched: Signal
    """What the step in ``Stage.OFFSET`` has read, or zero if it has ``offset_alone``."""
    table: TableWrite
    """The table's new entries, of the step in the stage that addresses the table."""
    product: Signal
    """Holds from ``Stage.SHIFT`` until the next pass. It is a ``whole`` result."""
    result: Signal
    """Holds from the cycle after ``Stage.TABLE`` until the next result."""

    def __init__(self, config: Config) -> None:
        self._config = config
        shapes = _control_shapes(config)
        stages = {
            stage.name.lower(): Out(wiring.Signature({name: Out(shapes[name]) for name in names}))
            for stage, names in CONTROLS.items()
        }
        super().__init__(
            {
                "control": In(wiring.Signature(stages)),
                "fetched": In(VALUE),
                "table": In(TABLE_WRITE),
                "product": Out(scaler.PRODUCT),
                "result": Out(VALUE),
            }
        )

    def at(self, stage: Stage) -> Any:
        """The controls of ``stage``."""
        return getattr(self.control, stage.name.lower())

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bias = Signal(VALUE, reset_less=True)
        operand = self._offset(m, bias)
        pool = self._pool(m, operand)
        product = self._scale(m, operand, pool, bias)
        quotient = Quotient(m, self._config, product, self._shift(m, pool), self.at(Stage.SHIFT))
        result = self._look_up(m, *self._round(m, quotient))
        m.d.comb += self.product.eq(product)
        m.d.comb += self.result.eq(delay(m, result, enable=self.at(Stage.TABLE).finish))
        return m

    def _offset(self, m: Module, bias: Signal) -> Value:
        """The operand, in ``Stage.POOL``.

        One adder serves for both the offset and the bias. The step that loads a bias adds the
        offset to it, and the step that needs the bias adds that sum in place of the offset.
        """
        step = self.at(Stage.OFFSET)
        offset = Mux(step.use_bias, bias, step.offset)
        total = wide_add(self._config, self.fetched, offset, VALUE.width)
        working = step.pool | step.product
        operand: Value = passing(m, total, working)
        with m.If(working), m.If(step.target == Target.BIAS):
            m.d.sync += bias.eq(total)
        return operand

    def _pool(self, m: Module, operand: Value) -> Value:
        """The sum or the maximum of the operands so far, in ``Stage.SPLIT``."""
        step = self.at(Stage.POOL)
        pool = Signal(VALUE, reset_less=True)
        so_far: Value = pool
        if self._config.wide_operands:
            # It moves up by a byte if the plane to be added is a less significant one.
            so_far = Mux(step.next_byte, pool.shift_left(PLANE_BITS), pool)
        # One adder serves all three cases: a restart and a new maximum add the operand to zero.
        so_far = Mux(step.restart | step.greatest, 0, so_far)
        with m.If(step.pool):
            with m.If(step.restart | ~step.greatest | (operand > pool)):
                m.d.sync += pool.eq(wide_add(self._config, operand, so_far, VALUE.width))
        return pool

    def _parameter(self, m: Module, pool: Value, target: Target) -> Any:
        """The channel's own value of a parameter, which an earlier step has put in the pool."""
        return delay(m, pool, enable=self.at(Stage.SPLIT).target == target)

    def _scale(self, m: Module, operand: Value, pool: Value, bias: Value) -> Value:
        """The product, in ``Stage.SHIFT``. ``scaler.py`` explains the passes."""
        product = Signal(scaler.PRODUCT, reset_less=True)
        step = self.at(Stage.SPLIT)
        scaled = Mux(step.late, product[: VALUE.width].as_signed(), pool)
        last_part = passing(m, scaler.last_part(scaled, step.halves), step.scale)

        feed = self.at(Stage.FEED)
        value = Mux(feed.upper, scaler.upper_half(scaled), last_part)
        own_multiplier = self._parameter(m, pool, Target.MULTIPLIER)
        multiplier = Mux(feed.own, own_multiplier, feed.chosen_multiplier)
        if self._config.multiply:
            value = Mux(feed.operands, pool[:FACTOR_BITS].as_signed(), value)
            multiplier = Mux(feed.operands, operand[:FACTOR_BITS].as_signed(), multiplier)
        passes = [self.at(stage).multiplying for stage in (Stage.FEED, Stage.MULTIPLY, Stage.JOIN)]
        multiply = scaler.term_in_dsp_blocks if self._config.for_small_fpga else scaler.term
        term = multiply(m, value, multiplier, passes)
        scaler.accumulate(m, self._config, product, term, bias, self.at(Stage.SUM))
        return product

    def _shift(self, m: Module, pool: Value) -> Any:
        """The shift, in ``Stage.SHIFT``. The channel's own lasts only until ``Stage.MULTIPLY``."""
        step = self.at(Stage.MULTIPLY)
        own_shift = self._parameter(m, pool[:SHIFT_BITS], Target.SHIFT)
        shift = Mux(step.per_channel, own_shift, step.shift)
        return delay(m, shift, Stage.SHIFT - Stage.MULTIPLY)

    def _round(self, m: Module, quotient: Quotient) -> tuple[Value, Value]:
        """The rounded and clamped result: in ``Stage.ROUND``, and a stage later.

        Rounding adds at most 1 to the floor. So the floor alone tells whether the result is at or
        past a limit, and the comparisons need not wait for the sum. If the choice to add that 1
        is late, it has no time to ripple through the sum. Then only the later result has it.
        """
        step = self.at(Stage.ROUND)
        carry = 0 if quotient.is_late else quotient.up
        rounded = wide_add(self._config, quotient.floor, step.zero_point, VALUE.width, carry=carry)
        # A quotient that has overflowed is past the limit on the side of its sign.
        too_low = Mux(quotient.overflow, quotient.negative, quotient.floor < step.least_floor)
        too_high = quotient.overflow | (quotient.floor >= step.greatest_floor)
        clamping = Mux(too_low, step.minimum, Mux(too_high, step.maximum, rounded))
        clamped = passing(m, clamping, step.finish)
        if not quotient.is_late:
            return clamping, clamped
        lacking = passing(m, quotient.up & ~too_low & ~too_high, step.finish)
        completed = Signal(VALUE)
        m.d.comb += completed.eq(clamped + lacking)
        return clamping, completed

    def _look_up(self, m: Module, clamping: Value, clamped: Value) -> Value:
        """The result, in ``Stage.TABLE``: the value, or the table's entry for its low byte."""
        if not self._config.table:
            return clamped
        # Four entries to a word: a table loads four times as fast, in the same LUT RAM.
        kind = Read.CLOCKED if self._config.asic else Read.ASYNCHRONOUS
        m.submodules.table = ram = Ram(VALUE.width, TABLE_WORDS, kind)
        index = data.StructLayout({"entry": range(VALUE_BYTES), "word": range(TABLE_WORDS)})
        # A clocked read takes its address a stage sooner.
        address = clamping if self._config.asic else clamped
        m.d.comb += [
            ram.write.en.eq(self.table.valid),
            ram.write.addr.eq(self.table.address),
            ram.write.data.eq(self.table.entries),
            ram.read.addr.eq(index(address[: index.size]).word),
        ]
        entry = ram.read.data.word_select(index(clamped[: index.size]).entry, 8)
        return Mux(self.at(Stage.TABLE).use_table, entry, clamped)
