"""Drawing mutants, building one simulator for all of them, and proving one equivalent.

A mutant inverts one bit of one cell's port, ties it to 0 or 1, or inverts it whenever another bit
of the port is 0, or is 1. Its number, on the input ``mutant``, switches it on.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from systolica.sim import builds, toolchain
from verify import bench, simulators
from verify.netlist import CORE, Pin, netlist, yosys

PROOF_SECONDS = 20
_SELECT = """
  initial if (!$value$plusargs("mutant=%d", mutant)) mutant = 0;
endmodule"""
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

    def changes_logic(self) -> bool:
        """Not so on a clock, on logic that drives nothing, or for a constant tied to itself."""
        pin, net = self.pin, netlist().net(self.pin)
        if pin.port.endswith("CLK") or "head_start" in pin.cell or pin not in netlist().live:
            return False
        return net != "x" and self._option("mode") != f"const{net}"


class Draw:
    """``count`` mutants of the core, which are numbered from 1."""

    def __init__(self, seed: int, count: int) -> None:
        script = f"read_rtlil system.il; mutate -list {2 * count + 20} -seed {seed} -o all {CORE}"

        def make(folder: Path) -> list[Path]:
            (folder / "system.il").symlink_to(netlist().path)
            yosys(script, folder)
            return [folder / "all"]

        lines = (builds.cached([script, netlist().path], make) / "all").read_text().splitlines()
        self.mutants = [m for m in map(Mutant, lines) if m.changes_logic()][:count]
        self._bits, self._netlist = count.bit_length(), netlist().path
        netlist.cache_clear()  # Each run of pytest ends with garbage collections.

    def _script(self, ending: str) -> str:
        commands = (
            f"{mutant.command} -ctrl mutant {self._bits} {number}"
            for number, mutant in enumerate(self.mutants, 1)
        )
        return "\n".join(["read_rtlil system.il", *commands, ending])

    def simulator(self) -> Path:
        """The simulator, in which ``+mutant=N`` switches a mutant on."""
        script = self._script("delete -input system/mutant; opt_clean -purge; write_verilog all.v")

        def write(folder: Path) -> None:
            (folder / "system.il").symlink_to(self._netlist)
            yosys(script.replace("write_verilog", "write_verilog -noattr"), folder)
            before, top = (folder / "all.v").read_text().split("module system(")
            top = re.sub(r"wire (\S+ mutant;)", r"reg \1", top).replace("endmodule", _SELECT, 1)
            modules = (bench.sources() / bench.MODULES).read_text()
            (folder / "system.v").write_text(f"{before}module system({top}{modules}")

        return simulators.build_bench(write, more_key=[script, self._netlist])

    def _choose(self, number: int) -> str:
        ties = (f"cof mutant[{bit}] {number >> bit & 1}" for bit in range(self._bits))
        return f"read logic.aig; logic; {'; '.join(ties)}; strash"

    def _logic(self) -> Path:
        """The folder of the core's logic with all mutants, and with none."""
        script, steps = self._script(_GATES), f"{_LOGIC}; {self._choose(0)}; write sound.aig"

        def make(folder: Path) -> list[Path]:
            (folder / "system.il").symlink_to(self._netlist)
            yosys(script, folder)
            _abc(steps, folder)
            return [folder / "logic.aig", folder / "sound.aig"]

        return builds.cached([script, steps, self._netlist], make)

    def is_equivalent(self, number: int) -> bool:
        """Whether ABC proves that, in any state, a mutant changes no output and no next state."""
        script = f"{self._choose(number)}; cec -n -T {PROOF_SECONDS} sound.aig"
        return "Networks are equivalent" in _abc(script, self._logic())


def _abc(script: str, folder: Path) -> str:
    tool = toolchain.require("yosys")
    return toolchain.run([tool.which("yosys-abc"), "-c", script], tool.environment, folder)
