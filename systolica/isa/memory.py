"""The memory behind the core's two ports. It changes a program's cycles, and never its values.

A config describes the core, and this describes what the core is plugged into. The simulators, the
timing model and the compiler's costs all read the one description.
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from systolica.errors import Error
from systolica.isa import fields
from systolica.isa.config import KIB, Config
from systolica.isa.fields import number
from systolica.isa.link import WORD_BYTES

MOST_BANKS = 16
MOST_BURSTS = 64
SLOWEST_BEAT = 32
"""Cycles. With slower beats, a queue of writes could not be told from a core that has stalled."""
SLOWEST_WEIGHT_BEAT = 16_384
"""Likewise for a separate weight memory, which takes no writes."""


@dataclass(frozen=True, kw_only=True)
class Dram:
    """A DRAM chip by its data sheet, and its controller. Times are in nanoseconds.

    A DRAM reads and writes only the one *open row* of each *bank*. A burst to that row is a *row
    hit*. Any other must first close the row (``t_rp``) and open its own (``t_rcd``). Every
    ``t_refi`` the chip stops to refresh, which closes all rows. Consecutive addresses fill a row,
    and go on in the next bank.

    The defaults are a 16-bit SDRAM behind LiteDRAM's AXI ports, on the core's own clock of 65 MHz.
    """

    clock_mhz: float = number(65.0, 1, 2000, "The core's clock, which turns times into cycles")
    banks: int = number(4, 1, MOST_BANKS, "Banks", power_of_two=True)
    row_bytes: int = number(KIB, 256, 64 * KIB, "Size of a row", power_of_two=True)
    t_rcd: float = number(20.0, 0, 100, "From opening a row to reading or writing it")
    t_rp: float = number(20.0, 0, 100, "From closing a row to opening another")
    t_ras: float = number(45.0, 0, 100, "From opening a row to closing it")
    t_wr: float = number(14.0, 0, 100, "From a write to closing its row")
    t_rfc: float = number(67.5, 0, 1000, "The length of a refresh")
    t_refi: float = number(7812.5, 100, 10**6, "From one refresh to the next")
    beat_gap: int = number(1, 0, 8, "Controller: cycles that a port rests after each beat")
    row_gap: int = number(2, 0, 100, "Controller: cycles lost in opening a row or refreshing")
    turnaround: int = number(3, 0, 100, "Controller: cycles lost between reading and writing")

    def __post_init__(self) -> None:
        fields.check(self)
        if 4 * self.refresh_cycles > self.refresh_interval:
            raise Error(
                f"a refresh may take a quarter of the time at most, and takes "
                f"{self.refresh_cycles} cycles in {self.refresh_interval}: check t_refi and t_rfc"
            )

    def cycles(self, nanoseconds: float) -> int:
        """The whole cycles that cover a time."""
        return math.ceil(nanoseconds * self.clock_mhz / 1000)

    @property
    def open_cycles(self) -> int:
        """What a burst waits if its bank has no open row."""
        return self.cycles(self.t_rcd) + self.row_gap

    @property
    def refresh_cycles(self) -> int:
        """How long the chip stops, to close all rows and refresh."""
        return self.cycles(self.t_rp) + self.cycles(self.t_rfc) + self.row_gap

    @property
    def refresh_interval(self) -> int:
        """Cycles from one refresh to the next."""
        return math.floor(self.t_refi * self.clock_mhz / 1000)


@dataclass(frozen=True, kw_only=True)
class MemorySystem:
    """One memory that both ports share, or one for each.

    With a ``bandwidth``, code, tensors and weights all pass through one memory, and take turns by
    the burst. Without one, each port has a memory of its own, which keeps up with it.

    Raises:
        Error: A setting is out of range, or needs the other kind of memory.

    Example:
        ``systolica.Device(memory=MemorySystem(bandwidth=4, latency=20))``
    """

    name: str = field(default="custom", compare=False)
    """What reports call it."""
    latency: int = number(32, 2, 1000, "Cycles from a burst's turn to its first beat")
    bandwidth: float = number(0.0, 0, 256, "Bytes a cycle, of one memory behind both ports")
    bursts: int = number(0, 0, MOST_BURSTS, "Bursts in flight in that memory; 0 is any number")
    weight_bandwidth: float = number(0.0, 0, 128, "Bytes a cycle, of a separate weight memory")
    dram: Dram | None = None
    """The shared memory's banks, rows and refresh, if it has those."""

    def __post_init__(self) -> None:
        fields.check(self)
        if not isinstance(self.dram, Dram | None):
            raise Error(f"dram must be a table of settings, or a Dram, got {self.dram!r}")
        if not self.shared and (self.bursts or self.dram):
            raise Error("bursts and dram describe one memory behind both ports: give its bandwidth")
        if self.shared and self.weight_bandwidth:
            raise Error(
                "give bandwidth for one memory behind both ports, or weight_bandwidth for a "
                "separate weight memory, but not both"
            )

    @property
    def shared(self) -> bool:
        """Whether one memory serves both ports."""
        return self.bandwidth > 0

    def beat_cycles(self, bus_bytes: int) -> float:
        """For how long a beat keeps a shared memory from the other ports."""
        return bus_bytes / self.bandwidth if self.shared else 0

    def host_pace(self, config: Config) -> float:
        """The least cycles from one beat of the host port to the next."""
        return self._pace(config.host_bus_bytes)

    def weight_pace(self, config: Config) -> float:
        """The least cycles from one beat of the weight port to the next."""
        if self.weight_bandwidth:
            return max(config.weight_bus_bytes / self.weight_bandwidth, 1)
        return self._pace(config.weight_bus_bytes)

    def _pace(self, bus_bytes: int) -> float:
        return max(self.beat_cycles(bus_bytes), 1) + (self.dram.beat_gap if self.dram else 0)

    @classmethod
    def parse(cls, spec: "MemorySpec", config: Config) -> "MemorySystem":
        """The memory that ``spec`` names, for a core of ``config``: a preset or a TOML file.

        ``ideal``, like ``None``, has the config's ``memory_latency`` and ``weight_bandwidth``.
        Every other memory leaves those two aside.

        Raises:
            Error: There is no such preset or file, or the file is no valid description.
        """
        name = "ideal" if spec is None else str(spec).strip().lower()
        if name == "ideal":
            spec = cls(
                name=name, latency=config.memory_latency, weight_bandwidth=config.weight_bandwidth
            )
        memory = spec if isinstance(spec, MemorySystem) else MEMORIES.get(name) or _read(str(spec))
        least = config.weight_bus_bytes / SLOWEST_WEIGHT_BEAT
        if 0 < memory.weight_bandwidth < least:
            raise Error(
                f"{memory.name}: weight_bandwidth must be 0, or at least {least:g} for a port of "
                f"{config.weight_bus_bytes} bytes, got {memory.weight_bandwidth:g}"
            )
        widest = max(config.host_bus_bytes, config.weight_bus_bytes)
        if memory.beat_cycles(widest) > SLOWEST_BEAT:
            raise Error(
                f"{memory.name}: bandwidth must be at least {widest / SLOWEST_BEAT:g} "
                f"for a port of {widest} bytes, got {memory.bandwidth:g}"
            )
        return memory

    def describe(self) -> str:
        """Its name and its main settings, for a report."""
        if self.shared:
            facts = [f"one for both ports, {self.bandwidth:g} bytes a cycle"]
        else:
            facts = ["one for each port"]
        if self.weight_bandwidth:
            facts.append(f"{self.weight_bandwidth:.3g} bytes of weights a cycle")
        facts.append(f"latency {self.latency}")
        if self.bursts:
            facts.append(f"{self.bursts} bursts in flight")
        if self.dram:
            facts.append(f"DRAM at {self.dram.clock_mhz:g} MHz")
        return f"{self.name} ({', '.join(facts)})"


MemorySpec: TypeAlias = MemorySystem | str | Path | None
"""What :meth:`MemorySystem.parse` takes."""

ULX3S_CLOCKS_MHZ = {"ulx3s-85f": 71.875, "ulx3s-25f": 65}
"""The core's clock on each board that has an SDRAM."""
ULX3S_SDRAM_MHZ = 142.5
"""The chip may run at 143 MHz, and a PLL comes this near."""


def _ulx3s(name: str, clock_mhz: float) -> MemorySystem:
    """A ULX3S's SDRAM, in cycles of its core. The delays are fitted to the board's design."""
    dram = Dram(clock_mhz=clock_mhz, beat_gap=0, row_gap=round(0.075 * clock_mhz))
    latency = 8 + round(0.2 * clock_mhz)  # The controller's 200 ns, and the queues to and from it.
    # At most a word crosses from the SDRAM's clock in a cycle of the core.
    bandwidth = min(2 * ULX3S_SDRAM_MHZ / clock_mhz, WORD_BYTES)
    return MemorySystem(name=name, bandwidth=bandwidth, latency=latency, dram=dram)


MEMORIES = {
    memory.name: memory
    for memory in (
        MemorySystem(name="ideal"),
        MemorySystem(name="shared", bandwidth=8),
        MemorySystem(name="ddr", bandwidth=16, latency=60, bursts=8),
        MemorySystem(name="sdram", bandwidth=2, latency=18, dram=Dram()),
        *(_ulx3s(name, clock_mhz) for name, clock_mhz in ULX3S_CLOCKS_MHZ.items()),
    )
}
"""The presets."""


def _read(path: str) -> MemorySystem:
    try:
        settings = _settings(MemorySystem, tomllib.loads(Path(path).read_text("utf-8-sig")))
        if isinstance(settings.get("dram"), dict):
            settings["dram"] = Dram(**_settings(Dram, settings["dram"]))
        return MemorySystem(name=path, **settings)
    except FileNotFoundError:
        raise Error(f"memory {path!r} is no preset ({', '.join(MEMORIES)}) or file") from None
    except (OSError, ValueError, RecursionError, Error) as error:
        raise Error(f"{path}: {error}") from None


def _settings(kind: type[MemorySystem | Dram], table: Mapping[str, Any]) -> dict[str, Any]:
    """A TOML table as the arguments of ``kind``. The file's own name is the memory's."""
    settings = fields.in_lower_case(table)
    fields.require_known(settings, (name for name in kind.__dataclass_fields__ if name != "name"))
    return settings
