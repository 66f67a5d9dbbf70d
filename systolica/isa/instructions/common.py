"""What the instructions share: widths, named values, and the waits."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

WAIT_BITS = 6
INDEX_BITS = 24
"""Width of an instruction's index: a program has fewer than 2**24 instructions."""
OPERAND_BITS = 9
"""Width of an 8-bit value less its zero point, as the array multiplies it."""
ACCUMULATOR_BITS = 32
FACTOR_BITS = 17
"""Width of a 16-bit value less its zero point, as element-wise multiplication takes it."""
NARROW_BITS = 20
"""Width of a value that the activation unit scales in one cycle."""
NARROW_LIMIT = 2 ** (NARROW_BITS - 1) - 1
"""The greatest magnitude of such a value."""
WHOLE_BYTES = 8
"""Size of a product that is stored as it is."""
SHIFT_BITS = 6
TABLE_ENTRIES = 256
MAX_INTEGER_BITS = 6
"""The most integer bits that the 16-bit argument of a sigmoid or a tanh can have."""


class Unit(IntEnum):
    """The five units. Each runs its own instruction, in order, from a queue of its own."""

    READ_HOST = 0
    READ_WEIGHTS = 1
    MATRIX = 2
    ACTIVATE = 3
    WRITE_HOST = 4


class Rounding(IntEnum):
    """How ``product / 2**shift`` becomes an integer."""

    HALF_UP = 0
    HALF_AWAY = 1
    HALF_EVEN = 2
    DOUBLE = 3
    """gemmlowp's: half up at bit 31, then half away from zero. Half up if ``shift <= 31``."""
    FLOAT32 = 4
    """Half to even at 24 significant bits, then half to even. From 1,024 on, only the latter."""


Waits = tuple[int, ...]
NO_WAITS: Waits = (0,) * len(Unit)


Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def instruction(kind: Class) -> Class:
    """Make a frozen dataclass that stores only the operands that it is given.

    It reads the others from its class, which has their defaults. An ``activate`` has some fifty
    operands, and a program may have a million instructions.
    """

    def __init__(self: Any, **operands: Any) -> None:
        if not operands.keys() <= names:
            raise TypeError(f"{kind.__name__} has no operand {min(operands.keys() - names)!r}")
        object.__setattr__(self, "__dict__", operands)

    dataclass(frozen=True, kw_only=True, init=False)(kind)
    names = {field.name for field in fields(kind)}
    kind.__init__ = __init__  # type: ignore[misc]
    return kind


@instruction
class Instruction:
    """What every instruction has: an opcode and its waits.

    ``waits[unit] == n`` holds the instruction back until ``unit`` has finished the n-th most
    recent instruction that it was dealt; 0 is no wait. A unit starts and finishes instructions in
    order but overlaps them. That is safe, except for an ``activate`` that reads what an earlier
    one wrote: it waits for its own unit.
    """

    opcode: ClassVar[int]
    mnemonic: ClassVar[str]
    unit: ClassVar[Unit | None] = None

    waits: Waits = NO_WAITS

    def but(self, **changes: Any) -> Self:
        """A copy with some other operands. It is quicker than ``dataclasses.replace``."""
        copy = type(self)(**changes)  # This checks their names.
        object.__setattr__(copy, "__dict__", vars(self) | changes)
        return copy
