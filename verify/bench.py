"""The Verilog that coverage and mutants are measured on: two systems, with counters that can jump.

Counting to 2**23 instructions or 2**31 cycles would take hours. So wherever the core would clear a
wide counter, it loads a head start from a small module. At power-up that is zero.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from systolica.errors import Error
from systolica.hdl.control.controller import COUNT_BITS
from systolica.isa.config import Config
from systolica.isa.instructions import INDEX_BITS
from systolica.isa.registers import REGISTER_BITS, Counter
from systolica.sim.rtl import builds
from tests.configs import ODD, WINOGRAD

FIRST_INDEX = 0x1F0
"""The address of the head start of instruction indices and of each unit's counts."""
FIRST_COUNT = 0x1F4
"""That of the counters. The core has a register at neither."""
INDEX_STEP = 64
"""A first index is a multiple of this, since the controller's logs start at zero."""
MODULES = "head_starts.v"

_KINDS = {"index": (FIRST_INDEX, INDEX_BITS), "counter": (FIRST_COUNT, REGISTER_BITS)}
"""The address of each head start, and its width."""
_REGISTERS = {
    "controller": ("index", {"index": INDEX_BITS, "dealt": COUNT_BITS, "finished": COUNT_BITS}),
    "counters": ("counter", {counter.name.lower(): REGISTER_BITS for counter in Counter}),
}
"""For a module, its kind of head start, and the registers that load it with their counts' width."""
_MODULE = """\
module head_start_{kind}(output [{bits}-1:0] q);
`ifndef YOSYS
  // verilator coverage_off
  reg [31:0] start = 0;
  always @(posedge system.clk)
    if (system.access_start && system.access_write && system.access_address == {address})
      start <= system.access_value;
  assign q = start[{bits}-1:0];
`endif
endmodule
"""


@dataclass(frozen=True)
class Design:
    """A config, and which parts of its core are measured."""

    name: str
    """Also that of the fixture by which a test asks for it."""
    config: Config
    parts: tuple[str, ...]
    """How the paths of the measured instances begin, within the core."""
    share: float
    """Of all mutants."""

    def sources(self) -> Path:
        """The folder of ``system.v`` and ``MODULES``, from the cache if they are there."""

        def write(folder: Path) -> list[Path]:
            builds.write_system(self.config, folder, initial_values=False)
            system = folder / "system.v"
            modules = folder / MODULES
            system.write_text(_with_head_starts(system.read_text()))
            modules.write_text(
                "".join(
                    _MODULE.format(kind=kind, address=address, bits=bits)
                    for kind, (address, bits) in _KINDS.items()
                )
            )
            return [system, modules]

        return builds.cached([Path(__file__), *builds.design_key(self.config)], write)


PLAIN_CORE = Design("odd", ODD, ("",), 0.85)
"""All of a core for a chip, with plain cells and every feature."""
WINOGRAD_PARTS = Design(
    "winograd",
    WINOGRAD,
    ("matrix.array", "matrix.weight_fifo", "weight_fetcher.gatherer", "activation.datapath.lane"),
    0.15,
)
"""What that core lacks: Winograd's array, the way of its weights, and a small FPGA's lane."""
DESIGNS = PLAIN_CORE, WINOGRAD_PARTS


def _with_head_starts(verilog: str) -> str:
    for module, (kind, registers) in _REGISTERS.items():
        start = verilog.index("\n);\n", verilog.index(f"module system_{module}(")) + len("\n);\n")
        stop = verilog.index("endmodule", start)
        text = verilog[start:stop]
        for name, bits in registers.items():
            # A register of several counts takes a copy for each. Its name may have got a number.
            copies = rf"\1 <= {{(\2 / {bits}){{_start[{bits - 1}:0]}}}};"
            text, found = re.subn(rf"\b({name}(?:_\d+)?) <= (\d+)'d0;", copies, text)
            if not found:
                raise Error(f"{__file__} looks for a register `{name}` in the core's {module}")
        _, bits = _KINDS[kind]
        source = f"  wire [{bits - 1}:0] _start; head_start_{kind} head_start(.q(_start));\n"
        verilog = verilog[:start] + source + text + verilog[stop:]
    return verilog
