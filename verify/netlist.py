"""The core as Yosys's cells: which bits are constant, and which can reach the core's ports."""

import json
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from systolica import processes
from systolica.sim.rtl import builds, toolchain
from verify import bench
from verify.bench import Design

CORE = "system_core"
MEASURED = f"{CORE}/a:measured"
"""The selection of the cells in a design's measured parts."""
_TIDY = "opt -fine -mux_undef"
"""For a nested ``if``, ``proc`` makes multiplexers with an undefined input, which are in neither
the Verilog nor a chip. This removes them, and folds constants."""
_SCRIPT = f"""
read_verilog -lib {bench.MODULES}; read_verilog -nomem2reg system.v; hierarchy -top system; proc
setattr -mod -set keep_hierarchy 1 {CORE}; flatten
setattr -set measured 1 {{measured}}
{_TIDY}; wreduce; {_TIDY}; memory_share -nosat -nowiden; {_TIDY}; memory_collect; opt_clean
write_rtlil system.il; json -o core.json {CORE}
"""
_SLICED = "$mux", "$pmux", "$dff", "$dffe", "$sdff", "$sdffe", "$sdffce", "$mem_v2"
"""Cells in which a bit of the output depends on one bit of each data word, and on the controls."""
_DATA_PORTS = "A", "B", "D", "WR_DATA", "WR_EN"
_BITWISE = "$and", "$or", "$xor", "$not"
_CARRYING = "$add", "$sub", "$neg", "$mul"


class Pin(NamedTuple):
    """One bit of one port of a cell."""

    cell: str
    port: str
    bit: int


def yosys(script: str, folder: Path) -> None:
    """Run a script in a folder."""
    tool = toolchain.require("yosys")
    (folder / "script.ys").write_text(script)
    processes.run([tool.executable, "-q", "script.ys"], tool.environment, folder)


class Netlist:
    """The system of a design, with the core flattened into one module."""

    def __init__(self, design: Design) -> None:
        sources = design.sources()
        # A cell's name holds its path, with a backslash before each step.
        paths = (part.replace(".", ".?") for part in design.parts)
        script = _SCRIPT.format(measured=" ".join(f"{CORE}/c:*{path}*" for path in paths))

        def make(folder: Path) -> list[Path]:
            for name in "system.v", bench.MODULES:
                (folder / name).symlink_to(sources / name)
            yosys(script, folder)
            return [folder / "system.il", folder / "core.json"]

        folder = builds.cached([script, toolchain.require("yosys").version, sources.name], make)
        self.path = folder / "system.il"
        self._core = json.loads((folder / "core.json").read_text())["modules"][CORE]

    def net(self, pin: Pin) -> int | str:
        """The number of the net at a pin, or "0", "1" or "x"."""
        net: int | str = self._core["cells"][pin.cell]["connections"][pin.port][pin.bit]
        return net

    def is_constant(self, wire: str, bit: int) -> bool:
        """Whether a bit of a wire, which is named by its path within the core, never changes."""
        found = self._core["netnames"].get(wire)
        return found is not None and found["bits"][bit : bit + 1] in (["0"], ["1"])

    @cached_property
    def live(self) -> set[Pin]:
        """The pins with a path to a port of the core. Synthesis would remove the others."""
        drivers = {
            net: Pin(name, port, bit)
            for name, cell in self._core["cells"].items()
            for port, nets in cell["connections"].items()
            if cell["port_directions"][port] == "output"
            for bit, net in enumerate(nets)
        }
        ports = self._core["ports"].values()
        pending = [net for port in ports if port["direction"] == "output" for net in port["bits"]]
        live: set[Pin] = set()
        while pending:
            if (output := drivers.pop(pending.pop(), None)) is not None:
                inputs = set(_inputs(self._core["cells"][output.cell], output)) - live
                live.update(inputs, [output])
                pending += map(self.net, inputs)
        return live


def _inputs(cell: dict[str, Any], output: Pin) -> Iterator[Pin]:
    """The pins of a cell on which a bit of its output may depend."""
    for port, nets in cell["connections"].items():
        bits = range(len(nets))
        if cell["port_directions"][port] == "output":
            continue
        if cell["type"] in _SLICED and port in _DATA_PORTS:
            width = int(cell["parameters"]["WIDTH"], 2)
            bits = bits[output.bit % width :: width]
        elif cell["type"] in _BITWISE:
            bits = bits[output.bit : output.bit + 1] or bits[-1:]
        elif cell["type"] in _CARRYING:
            bits = bits[: output.bit + 1]
        yield from (Pin(output.cell, port, bit) for bit in bits)


@cache
def netlist(design: Design) -> Netlist:
    """This process's one netlist of ``design``."""
    return Netlist(design)
