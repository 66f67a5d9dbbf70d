"""The back ends by name. Each is imported only when it is asked for."""

import dataclasses
import importlib
import re
from pathlib import Path
from typing import Any

from systolica.errors import Error
from systolica.isa.config import Config
from systolica.isa.link import Fact
from systolica.isa.memory import MemorySystem
from systolica.sim.backend import Backend
from systolica.sim.settings import Options

SIMULATORS = {
    "verilator": ("verilator", "VerilatorSimulation"),
    "amaranth": ("pysim", "AmaranthSimulation"),
    "icarus": ("icarus", "IcarusSimulation"),
}
"""The back ends that simulate the RTL, each with its module and class."""
BACKENDS = (*SIMULATORS, "golden", "timing")


def is_port(name: str) -> bool:
    """Whether a back end's name is that of a serial port: a path, ``COM3`` or a pyserial URL."""
    return bool(re.search(r"[/\\]|^COM\d+$", name, re.IGNORECASE))


def is_board(name: str) -> bool:
    """Whether a back end's name leads to real hardware."""
    return is_port(name) and not name.lower().startswith("simulated:")


def canonical(name: str) -> str:
    """A back end's name as it is listed. Only a port's letter case matters."""
    name = name.strip()
    return name if is_port(name) else name.lower()


def config_for(name: str, given: Config | str | Path | None) -> Config | None:
    """The config that is ``given``, if any. A board is asked for its own, and refuses another."""
    config = None if given is None else Config.parse(given)
    if not is_port(name):
        return config
    from systolica.sim.board.connection import Connection

    with Connection(canonical(name)) as board:
        board.require_config(config or board.config)
        return config or board.config


def board_clock_mhz(name: str) -> float:
    """The clock of the core on the port ``name``, which must not be open."""
    from systolica.sim.board.connection import Connection

    with Connection(canonical(name)) as board:
        return board.facts[Fact.CLOCK_HZ] / 1e6


def open_backend(name: str, config: Config, **options: Any) -> Backend:
    """A machine of ``config``. The keywords are those of :class:`~systolica.sim.settings.Options`.

    An RTL back end is an ``RtlBackend``. It builds and starts its simulator on ``start`` or on its
    first run, and stops it on ``close`` or when it is dropped. It serves one
    thread; several of them share a build and run side by side.
    """
    chosen, kind = Options(**options), canonical(name)
    if kind not in BACKENDS and not is_port(kind):
        known = ", ".join(BACKENDS)
        raise Error(f"unknown back end {name!r}; the back ends are {known} and serial ports")
    memory = MemorySystem.parse(chosen.memory, config)
    chosen = dataclasses.replace(chosen, memory=memory)
    if is_port(kind) and memory != MemorySystem.parse(None, config):
        raise Error(f"a board has its own memory, and cannot simulate {memory.name}")
    if chosen.random_state and kind != "verilator":
        raise Error(f"only verilator can start from random state, not {kind}")
    if kind in SIMULATORS:
        from systolica.sim.rtl.backend import RtlBackend

        module, simulator = SIMULATORS[kind]
        simulation = getattr(importlib.import_module(f"systolica.sim.rtl.{module}"), simulator)
        return RtlBackend(simulation, config, chosen)
    if chosen.vcd is not None:
        raise Error(f"{kind} has no waveform; these do: {', '.join(SIMULATORS)}")
    if is_port(kind):
        from systolica.sim.board.backend import BoardBackend

        return BoardBackend(kind, config, chosen)
    if kind == "timing":
        from systolica.sim.timing import TimingBackend

        return TimingBackend(config, memory)
    from systolica.sim.golden.model import GoldenBackend

    return GoldenBackend()
