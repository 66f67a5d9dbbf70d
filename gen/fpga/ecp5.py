"""The open flow for an ECP5: Yosys synthesises, nextpnr places and routes, ecppack writes."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from systolica import output
from systolica.errors import MachineError
from systolica.gen.fpga.boards import SDRAM_RANGE_MHZ, Board, Use
from systolica.gen.fpga.floorplan import pin_multipliers
from systolica.gen.fpga.tools import run_tool
from systolica.hdl.lib.ram import NO_COLLISIONS
from systolica.isa.config import Config

NAME = "systolica"
MAPPING = "&scorr; &sweep; &dc2; &dch -f -r; &if -W 700 -t; &mfs"
"""How ABC turns gates into LUTs: Yosys's own steps, with two options of the mapper ``&if``.

Left to itself, the mapper saves LUTs by letting every path grow as long as the longest. It knows
neither that block RAM answers late nor which wires will be long, so some of those paths then set
the clock. With ``-t``, each path stays as short as it can be, for about a tenth more LUTs. ``-W``
is the picoseconds of a wire between two LUTs, as nextpnr routes them on a full chip.
"""
SYNTHESIS = {
    "script_after_read": f"""
proc
memory_collect
setparam -set RD_COLLISION_X_MASK 1'b1 t:$mem_v2 a:{NO_COLLISIONS} %i r:RD_CLK_ENABLE=1'1 %i
synth_ecp5 -top {NAME} -run :map_gates
techmap t:$alu r:Y_WIDTH<8 %i
scratchpad -set abc9.script "+{MAPPING}"
""",
    "synth_opts": "-nowidelut -run map_gates:check",
    "script_after_synth": "stat; check -noinit; blackbox =A:whitebox",
}
"""Yosys's own recipe, with that mapping and four more changes. Memories may say that a collision
does not matter. Short adders become LUTs, which merge with the logic around them as a carry chain
cannot. No LUT has more than four inputs, since wider ones make a rotator up to four times as large.
And cells keep their numbers, since naming them takes minutes."""

# Sixteen words of four bits take four LUTs, and the write port takes the places of two more.
MEMORY_LUTS = {"TRELLIS_DPR16X4": 6}
LUTS = {"LUT4": 1, "CCU2C": 2} | MEMORY_LUTS
FLIP_FLOPS = {"TRELLIS_FF": 1}
MULTIPLIERS = {"MULT18X18D": 1}
RAM_BLOCKS = {"DP16KD": 1, "PDPW16KD": 1}
"""For each resource, how much of it each of Yosys's cells takes."""
RESOURCES = {
    "TRELLIS_COMB": "LUTs",
    "TRELLIS_FF": "flip-flops",
    "MULT18X18D": "multipliers",
    "DP16KD": "RAM blocks",
}
"""The names of nextpnr's cells, and ours."""

PLACE_AND_ROUTE = "--placer", "static", "--timing-allow-fail"
"""The electrostatic placer's wires are a fifth shorter than the default's, and route far sooner."""
SKEW_NS = 0.5
"""What is allowed for the difference between two outputs of one PLL."""
SEEDS = 4
NARROW_MISS = 0.07
"""About as much as one seed's clock differs from another's."""


class Clock(NamedTuple):
    """A clock of a routed design."""

    name: str
    wanted_mhz: float
    achieved_mhz: float

    @property
    def shortfall(self) -> float:
        """The share of its frequency that it lacks. It is at most 0 if timing is met."""
        return 1 - self.achieved_mhz / self.wanted_mhz


class Routed(NamedTuple):
    """What one run of nextpnr came to."""

    seed: int
    core: Clock
    others: list[Clock]
    use: Use

    @property
    def worst(self) -> Clock:
        """The clock with the least to spare."""
        return max([self.core, *self.others], key=lambda clock: clock.shortfall)


class Flow:
    """The steps, on the files that Amaranth has put in ``folder``. ``announce`` is told of each."""

    def __init__(
        self,
        board: Board,
        chip_options: Sequence[str],
        folder: Path,
        announce: Callable[[str], None],
    ) -> None:
        self._board = board
        self._chip_options = chip_options
        self._folder = folder
        self._announce = announce
        self._log = folder / f"{NAME}.tim"

    def synthesise(self, config: Config) -> None:
        """Make the netlist, refuse it if it is too large, and pin its multipliers."""
        self._announce(f"Synthesising (log: {self._folder / NAME}.rpt)")
        run_tool("yosys", ["-q", "-l", f"{NAME}.rpt", f"{NAME}.ys"], self._folder)
        file = self._folder / f"{NAME}.json"
        netlist = json.loads(file.read_bytes())
        use = self._count(netlist["modules"][NAME])
        self._board.require_fit(use)
        shares = (f"{used / there:.0%} of the {name}" for name, (used, there) in use.items())
        self._announce(f"The design takes {', '.join(shares)}")
        pin_multipliers(netlist, self._board.chip, config)
        output.write(file, json.dumps(netlist))

    def _count(self, module: Any) -> Use:
        cells = Counter(cell["type"] for cell in module["cells"].values())
        chip = self._board.chip
        resources = {
            "LUTs": (LUTS, chip.luts),
            "flip-flops": (FLIP_FLOPS, chip.luts),  # There is one beside each LUT.
            "multipliers": (MULTIPLIERS, chip.multipliers),
            "RAM blocks": (RAM_BLOCKS, chip.ram_blocks),
        }
        return {
            name: (sum(share * cells[cell] for cell, share in shares.items()), there)
            for name, (shares, there) in resources.items()
        }

    def place_and_route(self, first_seed: int) -> Routed:
        """The first run that meets timing. A narrow miss leads to the next seed."""
        misses = []
        for seed in range(first_seed, first_seed + SEEDS):
            routed = self._try(seed % 2**31)
            worst = routed.worst
            if worst.shortfall <= 0:
                return routed
            self._announce(f"That reaches {worst.achieved_mhz:.1f} MHz of {worst.wanted_mhz:g}")
            misses.append(routed)
            best = min(misses, key=lambda miss: miss.worst.shortfall)
            if best.worst.shortfall > NARROW_MISS:
                break
        worst = best.worst
        what = "the design" if worst is best.core else f"the clock {worst.name}"
        cure = f"--clock {int(worst.achieved_mhz)} or " if worst is best.core else ""
        if self._board.sdram_mhz and worst is not best.core:
            slower = int(self._board.sdram_mhz * (1 - worst.shortfall))
            cure = f"--sdram-clock {slower} or " if slower >= min(SDRAM_RANGE_MHZ) else ""
        raise MachineError(
            f"timing is not met: {what} reaches {worst.achieved_mhz:.1f} MHz of "
            f"{worst.wanted_mhz:g}, so there is no bitstream. Try {cure}--seed {seed + 1}; "
            f"the last critical path is in {self._log}"
        )

    def _try(self, seed: int) -> Routed:
        self._announce(f"Placing and routing with seed {seed} (log: {self._log})")
        inputs = "--json", f"{NAME}.json", "--lpf", f"{NAME}.lpf", "--seed", str(seed)
        outputs = "--log", self._log.name, "--report", "report.json", "--textcfg", f"{NAME}.config"
        options = [*self._chip_options, *inputs, *outputs, "--quiet", *PLACE_AND_ROUTE]
        run_tool("nextpnr-ecp5", options, self._folder)
        report = json.loads((self._folder / "report.json").read_bytes())

        # nextpnr works out each clock from its PLL, and names it after any of its net's names.
        core_mhz = self._board.clock_mhz
        clocks = [Clock(name, c["constraint"], c["achieved"]) for name, c in report["fmax"].items()]
        # If another has the core's frequency, the slower of the two counts as the core's.
        core, *others = sorted(
            clocks, key=lambda clock: (round(abs(clock.wanted_mhz - core_mhz), 1), -clock.shortfall)
        )
        if self._board.sdram_mhz:
            others += self._between_sdram_clocks(report, clocks)
        cells = report["utilization"]
        use = {name: (cells[c]["used"], cells[c]["available"]) for c, name in RESOURCES.items()}
        return Routed(seed, core._replace(wanted_mhz=core_mhz), others, use)

    def _between_sdram_clocks(self, report: Any, clocks: list[Clock]) -> list[Clock]:
        """The paths between the SDRAM's controller and its pins, as the clocks that they allow.

        nextpnr takes all clocks as unrelated, and only reports the longest path from each to each.
        That does for the core's, which has asynchronous queues. But these two clocks come from one
        PLL, and a path between them has one cycle of the faster.
        """
        chip_mhz = self._board.sdram_mhz
        # A clock's name is any of its net's, so the two are known by their frequencies.
        rates = {
            f"posedge {clock.name}": rate
            for clock in clocks
            for rate in (1, 2)
            if math.isclose(clock.wanted_mhz, rate * chip_mhz / 2, rel_tol=1e-3)
        }
        found = []
        for path in report["critical_paths"]:
            if {rates.get(path["from"]), rates.get(path["to"])} == {1, 2}:
                allowed_mhz = 1000 / (sum(step["delay"] for step in path["path"]) + SKEW_NS)
                found.append(Clock("of the SDRAM's pins", chip_mhz, allowed_mhz))
        if not found:
            raise MachineError(f"nextpnr has timed no path to the SDRAM's pins: see {self._log}")
        return found

    def write_bitstream(self) -> Path:
        """The bitstream of the last run."""
        self._announce("Writing the bitstream")
        run_tool("ecppack", ["--compress", f"{NAME}.config", "draft.bit"], self._folder)
        # ecppack may end well after a write has failed. If the disk is full, this copy fails too.
        draft = self._folder / "draft.bit"
        bitstream = self._folder / f"{NAME}.bit"
        try:
            output.write(bitstream, draft.read_bytes())
        finally:
            draft.unlink()
        return bitstream
