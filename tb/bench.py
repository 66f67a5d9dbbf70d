"""The core's surroundings in cocotb, built from cocotbext-axi's bus models."""

import logging
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.task import bridge, resume
from cocotb.triggers import ClockCycles, First, RisingEdge, Timer, with_timeout
from cocotbext import axi

from systolica.isa.config import Config, round_up
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.isa.registers import WINDOW_ALIGNMENT, Control, Register
from systolica.sim.backend import Measurements
from systolica.sim.driver import Driver
from systolica.sim.settings import HOST_BASE, MAX_CYCLES, RESET_CYCLES, WEIGHT_BASE
from systolica.tb.checker import SIGNALS, Checker

PERIOD_NS = 10
ACCESS_TIMEOUT_NS = 10_000 * PERIOD_NS


class _Registers:
    """The driver's bus. The driver blocks, so it runs in a thread and calls back into cocotb."""

    def __init__(self, manager: Any, irq: Any) -> None:
        self._manager = manager
        self._irq = irq

    @resume
    async def read32(self, address: int) -> int:
        return int(await with_timeout(self._manager.read_dword(address), ACCESS_TIMEOUT_NS, "ns"))

    @resume
    async def write32(self, address: int, value: int) -> None:
        await with_timeout(self._manager.write_dword(address, value), ACCESS_TIMEOUT_NS, "ns")

    @resume
    async def wait_for_irq(self, cycles: int) -> bool:
        if not self._irq.value:
            await First(RisingEdge(self._irq), Timer(cycles * PERIOD_NS, "ns"))
        return bool(self._irq.value)


class _Sample(Mapping[str, int | None]):
    """A bus's signals. Each is read only when it is asked for, since most channels are idle."""

    def __init__(self, wires: dict[str, Any]) -> None:
        self._wires = wires

    def __getitem__(self, name: str) -> int | None:
        bits = str(self._wires[name].value)
        return None if bits.strip("01") else int(bits, 2)

    def __iter__(self) -> Iterator[str]:
        return iter(self._wires)

    def __len__(self) -> int:
        return len(self._wires)


class Bench:
    """Clock, reset, a host and two memories for ``dut``: the core, or a top level that wraps it.

    The keywords name the top level's ports, and the prefixes of its buses. Each bus has one of the
    ``checkers``, which fails the test in the cycle in which the protocol is broken.
    """

    def __init__(
        self,
        dut: Any,
        config: Config,
        *,
        clock: str = "aclk",
        reset_n: str = "aresetn",
        irq: str = "irq",
        registers: str = "s_axi",
        host: str = "m_axi_host",
        weight: str = "m_axi_weight",
    ) -> None:
        self.config = config
        self._clock = dut[clock]
        self._reset_n = dut[reset_n]
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="cocotbext")
        for prefix in registers, host, weight:
            logging.getLogger(f"cocotb.{dut._name}.{prefix}").setLevel(logging.WARNING)
        clocking = {"clock": self._clock, "reset": self._reset_n, "reset_active_level": False}
        self.manager = axi.AxiLiteMaster(axi.AxiLiteBus.from_prefix(dut, registers), **clocking)
        self.host = axi.AxiSlave(axi.AxiBus.from_prefix(dut, host), **clocking)
        self.weight = axi.AxiSlaveRead(axi.AxiReadBus.from_prefix(dut, weight), **clocking)
        self.registers = _Registers(self.manager, dut[irq])
        self._reset_n.value = 0
        Clock(self._clock, PERIOD_NS, "ns").start(start_high=False)
        self.checkers = []
        for prefix in registers, host, weight:
            wires = {n: dut[f"{prefix}_{n}"] for n in SIGNALS if hasattr(dut, f"{prefix}_{n}")}
            self.checkers.append(Checker(prefix, len(wires["rdata"]) // 8))
            cocotb.start_soon(self._watch(self.checkers[-1], wires))

    async def _watch(self, checker: Checker, wires: dict[str, Any]) -> None:
        while True:
            await RisingEdge(self._clock)
            if self._reset_n.value == 1:
                checker.sample(_Sample(wires))
            else:
                checker.reset()

    async def reset(self) -> None:
        """Reset the core and the bus models. This comes before the first run."""
        self._reset_n.value = 0
        await ClockCycles(self._clock, RESET_CYCLES)
        self._reset_n.value = 1
        await ClockCycles(self._clock, 1)

    def stall(self, share: float, seed: int = 0) -> None:
        """Pause every channel of every port in a random ``share`` of the cycles."""
        reads = self.manager.read_if, self.host.read_if, self.weight
        writes = self.manager.write_if, self.host.write_if
        channels = [channel for port in reads for channel in (port.ar_channel, port.r_channel)]
        for port in writes:
            channels += [port.aw_channel, port.w_channel, port.b_channel]
        rng = random.Random(seed)
        for channel in channels:
            channel.set_pause_generator(_pauses(random.Random(rng.random()), share))

    def _load(self, program: Program, memory: Memory) -> Any:
        """Fill both memories. The result is the host's."""
        host, host_bus = _memory(memory.tobytes(), HOST_BASE)
        self.host.read_if.target = self.host.write_if.target = host_bus
        _, self.weight.target = _memory(program.weights, WEIGHT_BASE)
        return host

    async def abandon(self, program: Program, step: DeviceStep, cycles: int) -> None:
        """Start ``step``, and pull the reset pin after so many ``cycles``."""
        self._load(program, program.memory())
        for register, value in {
            Register.HOST_BASE: HOST_BASE,
            Register.HOST_SIZE: program.memory_size,
            Register.WEIGHT_BASE: WEIGHT_BASE,
            Register.WEIGHT_SIZE: len(program.weights),
            Register.PROGRAM_START: step.start,
            Register.PROGRAM_SIZE: step.size,
            Register.CONTROL: Control.START,
        }.items():
            await with_timeout(self.manager.write_dword(register, value), ACCESS_TIMEOUT_NS, "ns")
        await ClockCycles(self._clock, cycles)
        await self.reset()

    async def run(
        self, program: Program, step: DeviceStep, memory: Memory, cycle_limit: int = MAX_CYCLES
    ) -> Measurements:
        """Run ``step`` as a back end does. Memory answers with an error outside its pages."""
        host = self._load(program, memory)

        def drive() -> Measurements:
            driver = Driver(self.registers, self.config, HOST_BASE, WEIGHT_BASE)
            return driver.run(program, step, memory, cycle_limit=cycle_limit)

        try:
            measurements = await bridge(drive)()
        finally:
            memory[:] = np.frombuffer(host[: len(memory)], np.uint8)
        for checker in self.checkers[1:]:
            checker.finish()
        return measurements


def _pauses(rng: random.Random, share: float) -> Iterator[bool]:
    while True:
        yield rng.random() < share


def _memory(contents: bytes, base: int) -> tuple[Any, Any]:
    """A memory that holds ``contents``, and an address space that has it at ``base``."""
    region = axi.MemoryRegion(round_up(len(contents) or 1, WINDOW_ALIGNMENT))
    region[: len(contents)] = contents
    space = axi.AddressSpace()
    space.register_region(region, base)
    return region, space
