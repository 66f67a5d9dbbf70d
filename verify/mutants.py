"""Drawing mutants, building one simulator for many of them, and proving one equivalent.

A mutant inverts one bit of one cell's port, ties it to 0 or 1, or inverts it whenever another bit
of the port is 0, or is 1.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from systolica import processes
from systolica.sim.rtl import builds, toolchain
from verify import bench, simulators
from verify.bench import Design
from verify.netlist import CORE, MEASURED, Netlist, Pin, netlist, yosys

PROOF_SECONDS = 5
_UNUSED = "CLK", "WR_CLK", "RD_CLK", "RD_EN", "RD_ARST", "RD_SRST"
"""Clocks, and the controls of a RAM's output register, which here is a cell of its own."""
_SWITCH = r'reg \1; initial \1 = $test$plusargs("\1") != 0;'
_GATES = f"""
hierarchy -top {CORE}; expose -evert t:$mem_v2 t:$mul t:head_start_*
techmap; dffunmap; setundef -zero -undriven; aigmap; write_aiger -zinit -symbols core.aig
"""
"""The inputs of RAMs and multipliers become outputs, and their outputs become inputs."""
_LOGIC = "read core.aig; scleanup -c -e; comb; write_aiger -s logic.aig"
"""The same for the registers, except those that drive nothing."""


@dataclass(frozen=True)
class Mutant:
    """A command of Yosys's ``mutate``."""

    command: str

    def _option(self, name: str) -> str:
        found = re.search(rf" -{name} (\S+)", self.command)
        return found[1] if found else ""

    @property
    def pin(self) -> Pin:
        """Where it is."""
        return Pin(self._option("cell"), self._option("port"), int(self._option("portbit")))

    @property
    def name(self) -> str:
        """What it does, and where."""
        cell, port, bit = self.pin
        name = f"{self._option('mode')} {cell} {port}[{bit}]"
        if control := self._option("ctrlbit"):
            name += f" by {port}[{control}]"
        return name

    def __str__(self) -> str:
        wire = self._option("wire")
        return f"{self.name}, on {wire}[{self._option('wirebit') or 0}]" if wire else self.name

    def changes_logic(self, core: Netlist) -> bool:
        """Not so on a clock, on logic that drives nothing, or for a constant tied to itself."""
        pin = self.pin
        net = core.net(pin)
        if pin.port in _UNUSED or "head_start" in pin.cell or pin not in core.live:
            return False
        return net != "x" and self._option("mode") != f"const{net}"


def draw(design: Design, seed: int, count: int) -> list[Mutant]:
    """``count`` mutants of the measured parts of ``design``."""
    core = netlist(design)
    script = f"mutate -list {2 * count + 20} -seed {seed} -o all {MEASURED}"

    def make(folder: Path) -> list[Path]:
        _edit(core.path, script, folder)
        return [folder / "all"]

    lines = (builds.cached([script, core.path], make) / "all").read_text().splitlines()
    return [mutant for mutant in map(Mutant, lines) if mutant.changes_logic(core)][:count]


class Batch:
    """The core with some ``mutants`` in it, each behind a switch."""

    def __init__(self, design: Design, mutants: Sequence[Mutant]) -> None:
        self.design = design
        self.mutants = mutants
        self._netlist = netlist(design).path
        self._switches = {mutant: f"mutant_{n}_on" for n, mutant in enumerate(mutants)}
        self._script = "".join(
            f"{m.command} -ctrl {name} 1 1\n" for m, name in self._switches.items()
        )

    def bench(self, mutants: Sequence[Mutant]) -> simulators.Bench:
        """A new simulation, in which ``mutants`` are switched on."""
        switches = (f"+{self._switches[mutant]}" for mutant in mutants)
        return simulators.Bench(self.design, self._simulator, *switches)

    @cached_property
    def _simulator(self) -> Path:
        script = f"{self._script}delete -input system/mutant_*; opt_clean -purge\n"

        def write(folder: Path) -> None:
            _edit(self._netlist, f"{script}write_verilog -noattr all.v", folder)
            verilog = re.sub(
                r"(?s)module system\(.*?endmodule",
                lambda top: re.sub(r"wire (mutant_\w+);", _SWITCH, top[0]),
                (folder / "all.v").read_text(),
            )
            modules = (self.design.sources() / bench.MODULES).read_text()
            (folder / "system.v").write_text(verilog + modules)

        return simulators.build_bench(self.design, write, more_key=[script, _SWITCH, self._netlist])

    def _choose(self, mutant: Mutant | None) -> str:
        ties = (f"cof {name} {other == mutant:d}" for other, name in self._switches.items())
        return f"read logic.aig; logic; {'; '.join(ties)}; strash"

    @cached_property
    def _logic(self) -> Path:
        """The folder of the core's logic with all mutants, and with none."""
        script = self._script + _GATES
        steps = f"{_LOGIC}; {self._choose(None)}; write sound.aig"

        def make(folder: Path) -> list[Path]:
            _edit(self._netlist, script, folder)
            _abc(steps, folder)
            return [folder / "logic.aig", folder / "sound.aig"]

        return builds.cached([script, steps, self._netlist], make)

    def is_equivalent(self, mutant: Mutant) -> bool:
        """Whether ABC proves that, in any state, a mutant changes no output and no next state."""
        script = f"{self._choose(mutant)}; cec -n -T {PROOF_SECONDS} sound.aig"
        return "Networks are equivalent" in _abc(script, self._logic)


def _edit(design: Path, script: str, folder: Path) -> None:
    (folder / "system.il").symlink_to(design)
    yosys(f"read_rtlil system.il\n{script}", folder)


def _abc(script: str, folder: Path) -> str:
    tool = toolchain.require("yosys")
    return processes.run([tool.which("yosys-abc"), "-c", script], tool.environment, folder)
