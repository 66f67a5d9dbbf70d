"""Runs a program through the core's registers, over any bus that can reach them."""

import time
from collections.abc import Callable
from typing import Protocol

from systolica.errors import Error, MachineError
from systolica.isa import registers
from systolica.isa.config import Config
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.isa.registers import Control, Counter, Fault, Register, Status
from systolica.sim.backend import FaultError, Measurements
from systolica.sim.settings import MAX_CYCLES
from systolica.sim.watchdog import Watchdog

FIRST_WAIT_CYCLES = 256
WAIT_SECONDS = 0.1
"""The driver waits for the interrupt in turns, and reports progress between them. Each turn has
four times the cycles of the last, until one takes this long."""


class Bus(Protocol):
    """A way to the registers and the interrupt."""

    def read32(self, address: int) -> int:
        """The register at a byte offset."""

    def write32(self, address: int, value: int) -> None:
        """Set the register at a byte offset."""

    def wait_for_irq(self, cycles: int) -> bool:
        """Whether the interrupt is raised within about ``cycles`` cycles."""


class Driver:
    """The host's side of the register map, for memory windows at two bus addresses."""

    reset_polls = 100_000
    """So often it reads the status before it gives up on a reset."""

    def __init__(self, bus: Bus, config: Config, host_base: int = 0, weight_base: int = 0) -> None:
        if bus.read32(Register.IDENTITY) != registers.IDENTITY:
            raise Error("no Systolica core answers on this bus")
        if bus.read32(Register.FINGERPRINT) != registers.fingerprint(config):
            raise Error("the core on this bus was built with another config or version")
        self._bus = bus
        self._hardware = config.hardware
        bus.write32(Register.HOST_BASE, host_base)
        bus.write32(Register.WEIGHT_BASE, weight_base)

    def run(
        self,
        program: Program,
        step: DeviceStep,
        memory: Memory,
        *,
        progress: Callable[[int], None] | None = None,
        cycle_limit: int = MAX_CYCLES,
    ) -> Measurements:
        """Run ``step`` on a machine that has ``memory`` already. A fault or a stall resets it."""
        if program.config.hardware != self._hardware:
            raise Error("the program was compiled for another config than this machine's")
        # Code that was linked for this run, as a language model's is, is not in the program.
        code = memory[step.start : step.start + step.size].tobytes()
        bus = self._bus
        bus.write32(Register.HOST_SIZE, len(memory))
        bus.write32(Register.WEIGHT_SIZE, len(program.weights))
        bus.write32(Register.PROGRAM_START, step.start)
        bus.write32(Register.PROGRAM_SIZE, step.size)
        bus.write32(Register.CONTROL, Control.START)
        try:
            status = self._wait(Watchdog(code, program.config, cycle_limit), progress)
        except MachineError:
            # A core that has stalled may never finish its reset, so nothing waits for that.
            bus.write32(Register.CONTROL, Control.RESET)
            raise
        if status & Status.FAULT:
            error = FaultError(Fault(bus.read32(Register.FAULT)), bus.read32(Register.FAULT_INDEX))
            self.reset()
            raise error
        bus.write32(Register.INTERRUPT, 1)
        return Measurements(self.counters(), self.trace())

    def _wait(self, watchdog: Watchdog, progress: Callable[[int], None] | None) -> int:
        """Wait for the halt or a fault, and return the status."""
        bus = self._bus
        cycles = FIRST_WAIT_CYCLES
        while True:
            began = time.monotonic()
            if bus.wait_for_irq(min(cycles, watchdog.cycles_left)):
                # It may be an `interrupt_host`. Clearing comes first, so that no halt is missed.
                bus.write32(Register.INTERRUPT, 1)
            elif time.monotonic() - began < WAIT_SECONDS:
                cycles = min(4 * cycles, MAX_CYCLES)
            status = bus.read32(Register.STATUS)
            if status & (Status.DONE | Status.FAULT):
                return status
            counters = self.counters()
            watchdog.check(counters)
            if progress:
                progress(counters[Counter.CYCLES])

    def reset(self) -> None:
        """Abandon whatever runs, and clear the fault and the interrupt."""
        self._bus.write32(Register.CONTROL, Control.RESET)
        if all(self._bus.read32(Register.STATUS) & Status.BUSY for _ in range(self.reset_polls)):
            raise MachineError("the core does not finish its reset: memory does not answer")
        self._bus.write32(Register.INTERRUPT, 1)

    def counters(self) -> dict[Counter, int]:
        """Every counter."""
        return {counter: self._bus.read32(counter) for counter in Counter}

    def trace(self) -> list[tuple[int, int]]:
        """Each debug tag of the last run, with its cycle."""
        bus = self._bus
        entries = []
        for index in range(bus.read32(Register.TRACE_COUNT)):
            bus.write32(Register.TRACE_INDEX, index)
            entries.append((bus.read32(Register.TRACE_TAG), bus.read32(Register.TRACE_CYCLE)))
        return entries
