"""The instructions that the controller carries out itself."""

from dataclasses import dataclass

from systolica.isa import operands as kind
from systolica.isa.instructions.common import (
    Instruction,
)
from systolica.isa.operands import operand


@dataclass(frozen=True, kw_only=True)
class Nop(Instruction):
    """Hold later instructions back until the waits are over, and do nothing else."""

    opcode, mnemonic = 6, "nop"


@dataclass(frozen=True, kw_only=True)
class Sync(Instruction):
    """Hold later instructions back until all earlier ones have finished."""

    opcode, mnemonic = 7, "sync"


@dataclass(frozen=True, kw_only=True)
class DebugTag(Instruction):
    """Record ``tag`` and the cycle in the trace when the waits are over. Later work goes on."""

    opcode, mnemonic = 8, "debug_tag"

    tag: int = operand("Any number", kind.unsigned(16))


@dataclass(frozen=True, kw_only=True)
class InterruptHost(Instruction):
    """Sync, raise the interrupt, and carry on."""

    opcode, mnemonic = 9, "interrupt_host"


@dataclass(frozen=True, kw_only=True)
class Halt(Instruction):
    """Sync, raise the interrupt, and stop. Tiles left in the Weight FIFO are dropped."""

    opcode, mnemonic = 10, "halt"
