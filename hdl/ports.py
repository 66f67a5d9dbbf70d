"""The interfaces between the machine's units. Signatures are as the requesting side sees them."""

from amaranth.hdl import Shape, signed, unsigned
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from systolica.isa import encoding
from systolica.isa.config import Config
from systolica.isa.instructions import ACCUMULATOR_BITS, INDEX_BITS, OPERAND_BITS, Instruction
from systolica.isa.registers import Fault

BUFFER_READ_LATENCY = 3
"""Cycles from a read that the Unified Buffer accepts to its data."""
BUFFER_WRITE_LATENCY = 2
"""Cycles from a write that the Unified Buffer accepts to the first read that is sure to see it."""
ACCUMULATOR_READ_LATENCY = BUFFER_READ_LATENCY
"""The same as the buffer's, so that the activation unit's two sources stay in step."""


def operand_layout(kind: type[Instruction], config: Config) -> data.StructLayout:
    """The operands of an instruction, bit for bit as they follow its header in the code."""
    return data.StructLayout(
        {field.name: Shape(field.bits, field.signed) for field in encoding.fields(kind, config)}
    )


def command_layout(kind: type[Instruction], config: Config) -> data.StructLayout:
    """An instruction as its unit gets it: operands, and its index in the program."""
    return data.StructLayout({**operand_layout(kind, config).members, "index": INDEX_BITS})


FAULT_LAYOUT = data.StructLayout({"cause": range(len(Fault)), "index": INDEX_BITS})


class UnitSignature(wiring.Signature):
    """How the controller drives a unit.

    - ``command``: instructions whose operands are each legal and whose waits are over. A unit
      takes the next while earlier ones drain.
    - ``done``: high for one cycle for each instruction, in order, once its effects can be seen.
    - ``fault``: a cause other than ``Fault.NONE``, for at least one cycle. The unit makes no
      access out of range; apart from that it may do anything until the controller resets it.
    - ``active``: high while the unit works or waits for memory. It is low when the unit has
      nothing to do or is blocked on the Weight FIFO, which is how the controller sees a deadlock.
    """

    def __init__(self, kind: type[Instruction], config: Config) -> None:
        super().__init__(
            {
                "command": Out(stream.Signature(command_layout(kind, config))),
                "done": In(1),
                "fault": In(FAULT_LAYOUT),
                "active": In(1),
            }
        )


def word_layout(config: Config) -> data.ArrayLayout:
    """The consecutive bytes of one access to the Unified Buffer."""
    return data.ArrayLayout(unsigned(8), config.word_bytes)


def row_layout(config: Config) -> data.ArrayLayout:
    """A row of the accumulators."""
    return data.ArrayLayout(signed(ACCUMULATOR_BITS), config.cols)


def weight_row_layout(config: Config) -> data.ArrayLayout:
    """A row of a tile, less its zero point."""
    return data.ArrayLayout(signed(OPERAND_BITS if config.weight_zero_point else 8), config.cols)


class BufferReadSignature(wiring.Signature):
    """A read of the Unified Buffer at any byte address.

    ``data[i]`` is the byte at ``address + i``, ``BUFFER_READ_LATENCY`` cycles after the request is
    accepted, for ``i < size``; the other bytes are arbitrary. The requester keeps the bytes that
    it asks for within the buffer. ``request.ready`` depends combinationally on all requests.
    """

    def __init__(self, config: Config) -> None:
        request = {"address": range(config.buffer_bytes), "size": range(config.word_bytes + 1)}
        super().__init__(
            {
                "request": Out(stream.Signature(data.StructLayout(request))),
                "data": In(word_layout(config)),
            }
        )


def buffer_write_signature(config: Config, width: int) -> stream.Signature:
    """Writes to the Unified Buffer: ``data[i]`` goes to ``address + i``, for ``i < size``.

    The port has ``width`` bytes: a power of two, and at most a word.
    """
    return stream.Signature(
        data.StructLayout(
            {
                "address": range(config.buffer_bytes),
                "size": range(width + 1),
                "data": data.ArrayLayout(unsigned(8), width),
            }
        )
    )


class AccumulatorReadSignature(wiring.Signature):
    """A read of a row, whose ``data`` comes ``ACCUMULATOR_READ_LATENCY`` cycles after it is taken.

    The array has priority, so a request may have to wait.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(
            {
                "request": Out(stream.Signature(range(config.accumulator_rows))),
                "data": In(row_layout(config)),
            }
        )
