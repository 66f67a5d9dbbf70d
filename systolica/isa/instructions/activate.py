"""The instruction of the activation unit."""

from dataclasses import dataclass
from math import fmod

from systolica.isa import operands as kind
from systolica.isa.instructions.common import (
    CURVES,
    FACTOR_BITS,
    MAX_INTEGER_BITS,
    SHIFT_BITS,
    WHOLE_BYTES,
    Function,
    Instruction,
    Rounding,
    Type,
    Unit,
)
from systolica.isa.operands import operand


@dataclass(frozen=True, kw_only=True)
class Activate(Instruction):
    """Requantise, combine or pool ``height × width`` pixels of ``channels`` values.

    Channel ``c`` of pixel ``(y, x)`` comes from column ``c % cols`` of accumulator row
    ``accumulator + (c // cols * height + y)*width + x``. If ``from_buffer`` it comes from
    ``source + y*y_step + x*x_step + c*size``, as the second operand does from its own address.
    With ``a = value + offset`` and ``b = second value + second_offset``, all wrapping at 32 bits::

        v = sum or max of a over the pool window   (sum, max; accumulators have no window)
        v = a                                      (add)
        v = a * b, each wrapped to 17 bits         (multiply)
        p = (v + bias[c]) * multiplier + constant  (wraps at 64 bits)
        p += b * second_multiplier                 (add)
        result = min(max(round(p / 2**shift) + zero_point, minimum), maximum)
        result = table[result % 256]               (if use_table; an unsigned byte)

    The result's low bytes are stored.

    A sum from the accumulators joins the planes of ``wide`` 16-bit operands. Each pixel then has
    ``2**wide`` rows, and ``v`` is ``(a0 << 8) + a1`` or ``(a0 << 16) + (a1 + a2 << 8) + a3``. If
    ``exact``, only the last row plus the bias wraps at 32 bits, ``v`` has 64, and there is no
    constant. ``high_bias`` then adds ``b << 8*(wide + 1)`` to ``v``, and ``whole`` stores ``p`` as
    an int64 in place of the result. Other functions and sources ignore these four operands.

    Softmax instead reads a pixel's channels as 8-bit values from the buffer, and writes 8-bit
    values. With ``d = max(pixel) - value``::

        total = sum of the uint32 second[d]; n = its length in bits
        r = gemmlowp's reciprocal of total / 2**(n - 1), in Q0.31
        p = (int32 table[d]) * r

    and ``p`` is double-rounded by ``min(shift + n, 63)`` bits, offset and clamped as above.

    Sigmoid and tanh read int16 values with ``integer_bits`` from the buffer. ``p`` is the result of
    gemmlowp's 16-bit routine, in Q0.15, and is rounded, offset and clamped as above. They use no
    offset, bias, multiplier, constant, broadcast or table.
    """

    opcode, mnemonic, unit = 4, "activate", Unit.ACTIVATE

    function: int = operand(
        "What to compute",
        Function,
        Function.SUM,
        needs={
            Function.MULTIPLY: "multiply",
            Function.SOFTMAX: "softmax",
            **dict.fromkeys(CURVES, "sigmoid"),
        },
    )
    channels: int = operand("Values in a pixel", kind.count, 1, derived=lambda i, c: c.cols)
    width: int = operand("Pixels in a line", kind.count, 1)
    height: int = operand("Lines", kind.count, 1)

    accumulator: int = operand("First row of the source", kind.accumulator_row)
    from_buffer: int = operand("Read the Unified Buffer, not the accumulators", kind.flag)
    source: int = operand("First byte of the source", kind.buffer_address)
    source_type: int = operand("Type of the source in the buffer", Type, Type.INT8)
    x_step: int = operand(
        "From pixel to pixel",
        kind.buffer_step,
        derived=lambda i, c: i.from_buffer * i.channels * Type(i.source_type).size % c.buffer_bytes,
    )
    y_step: int = operand(
        "From line to line",
        kind.buffer_step,
        derived=lambda i, c: int(fmod(i.width * i.x_step, c.buffer_bytes)),
    )
    offset: int = operand("Added to each source value", kind.signed(FACTOR_BITS))
    pool_width: int = operand("Values across the pool window", kind.count, 1)
    pool_x_step: int = operand("From one to the next", kind.buffer_step)
    pool_height: int = operand("Values down the pool window", kind.count, 1)
    pool_y_step: int = operand("From one to the next", kind.buffer_step)
    broadcast: int = operand("Every channel takes the source's first", kind.flag)
    integer_bits: int = operand(
        "Of the argument of a sigmoid or a tanh",
        lambda c: range(MAX_INTEGER_BITS + 1),
        feature="sigmoid",
    )

    second: int = operand("First byte of the second operand", kind.buffer_address)
    second_type: int = operand("Its type", Type, Type.INT8)
    second_x_step: int = operand("From pixel to pixel", kind.buffer_step)
    second_y_step: int = operand("From line to line", kind.buffer_step)
    second_offset: int = operand("Added to each of its values", kind.signed(FACTOR_BITS))
    second_multiplier: int = operand("Its weight in an add", kind.signed(32), 1)
    second_broadcast: int = operand("Every channel takes its first", kind.flag)

    use_bias: int = operand("Add a bias to each channel", kind.flag)
    bias: int = operand("Address of the int32 biases", kind.buffer_address)
    multiplier: int = operand("Multiplier of every channel", kind.signed(32), 1)
    shift: int = operand("Right shift of every channel", kind.unsigned(SHIFT_BITS))
    per_channel: int = operand("Each channel has its own multiplier and shift", kind.flag)
    multipliers: int = operand("Address of the int32 multipliers", kind.buffer_address)
    shifts: int = operand("Address of the shifts: a byte each, modulo 64", kind.buffer_address)
    constant: int = operand("Added before the shift", kind.signed(32))
    rounding: int = operand(
        "How the shift rounds",
        Rounding,
        Rounding.HALF_UP,
        needs={Rounding.FLOAT32: "float_rounding"},
    )
    zero_point: int = operand("Added after the shift", kind.signed(FACTOR_BITS))

    destination: int = operand("First byte of the result", kind.buffer_address)
    type: int = operand("Type of the result", Type, Type.INT8)
    destination_x_step: int = operand(
        "From pixel to pixel",
        kind.buffer_step,
        derived=lambda i, c: i.channels * i.result_bytes % c.buffer_bytes,
    )
    destination_y_step: int = operand(
        "From line to line",
        kind.buffer_step,
        derived=lambda i, c: int(fmod(i.width * i.destination_x_step, c.buffer_bytes)),
    )
    minimum: int = operand(
        "Least result", kind.signed(32), derived=lambda i, c: Type(i.type).range[0]
    )
    maximum: int = operand(
        "Greatest result", kind.signed(32), derived=lambda i, c: Type(i.type).range[-1]
    )
    use_table: int = operand("Look the result up in the table", kind.flag, feature="table")
    table: int = operand("Address of the table's 256 entries", kind.buffer_address)
    keep_table: int = operand(
        "Use the table that was last loaded, and load none", kind.flag, feature="table"
    )

    wide: int = operand(
        "16-bit operands behind each sum", lambda c: range(3), feature="wide_operands"
    )
    exact: int = operand("Join the planes in 64 bits", kind.flag, feature="wide_operands")
    high_bias: int = operand(
        "The second operand is the bias's upper part", kind.flag, feature="wide_operands"
    )
    whole: int = operand("Store the product as an int64", kind.flag, feature="wide_operands")

    @property
    def planes(self) -> int:
        """Accumulator rows for each pixel of a group."""
        return 1 << self.wide if self.function == Function.SUM and not self.from_buffer else 1

    @property
    def is_exact(self) -> bool:
        """Whether ``exact`` has its effect."""
        return bool(self.exact and self.function == Function.SUM and not self.from_buffer)

    @property
    def result_bytes(self) -> int:
        """Size of a stored value."""
        return WHOLE_BYTES if self.is_exact and self.whole else Type(self.type).size
