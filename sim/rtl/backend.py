"""What the RTL back ends share. Each simulator adds only a :class:`Simulation`."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from systolica.errors import Error
from systolica.isa.config import Config
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.sim.backend import FaultError, Measurements
from systolica.sim.driver import Driver
from systolica.sim.rtl.view import write_view
from systolica.sim.settings import HOST_BASE, WEIGHT_BASE, Options, settings


class Simulation(ABC):
    """A running ``System``, just out of reset, and its two memories."""

    @abstractmethod
    def __init__(self, config: Config, options: Options) -> None: ...

    @abstractmethod
    def load(self, host: Memory, weights: bytes) -> None:
        """Replace the contents of both memories."""

    @abstractmethod
    def save(self, host: Memory) -> None:
        """Copy host memory into ``host``."""

    @abstractmethod
    def read32(self, address: int) -> int:
        """The register at a byte offset."""

    @abstractmethod
    def write32(self, address: int, value: int) -> None:
        """Set a register or a setting."""

    @abstractmethod
    def wait_for_irq(self, cycles: int) -> bool:
        """Turn the clock until the interrupt is raised, ``cycles`` times at most."""

    @abstractmethod
    def close(self) -> None:
        """End the simulation, and finish its waveform."""


class RtlBackend:
    """The core in a simulator. It starts with the first run, and stays up for the next ones.

    A copy in a forked process starts a simulator of its own.
    """

    def __init__(self, simulator: type[Simulation], config: Config, options: Options) -> None:
        self.config = config
        self.options = options
        self._simulator = simulator
        self._running: tuple[Simulation, Driver] | None = None
        self._owner = os.getpid()

    def start(self) -> tuple[Simulation, Driver]:
        """Build the simulator if need be and start it, so that a run's time is the run's alone."""
        if self._owner != os.getpid():
            self.options.require_copyable()
            self._running = None
            self._owner = os.getpid()
        if self._running is None:
            self._running = self._launch()
        return self._running

    def _launch(self) -> tuple[Simulation, Driver]:
        if self.options.vcd is not None:
            try:
                Path(self.options.vcd).write_bytes(b"")
            except OSError as error:
                raise Error(f"cannot write {self.options.vcd}: {error.strerror}") from None
        simulation = self._simulator(self.config, self.options)
        try:
            return simulation, Driver(simulation, self.config, HOST_BASE, WEIGHT_BASE)
        except BaseException:
            simulation.close()
            raise

    def run(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        """Run ``step``, changing ``memory`` in place. A fault raises :class:`FaultError`."""
        simulation, driver = self.start()
        options = self.options
        values = settings(self.config, options, len(memory), len(program.weights))
        try:
            simulation.load(memory, program.weights)
            for setting, value in values.items():
                simulation.write32(setting, value)
            measurements = driver.run(
                program, step, memory, progress=options.progress, cycle_limit=options.cycle_limit
            )
        except FaultError:
            simulation.save(memory)
            raise
        except BaseException:
            # Ctrl-C included: the simulator may be anywhere, so the next run gets a new one.
            self.close()
            raise
        simulation.save(memory)
        return measurements

    def close(self) -> None:
        """Stop the simulator."""
        if self._running:
            simulation, _ = self._running
            self._running = None
            simulation.close()
            if self.options.vcd is not None and self._owner == os.getpid():
                write_view(Path(self.options.vcd))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
