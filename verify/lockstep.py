"""The flat form against the delivered Verilog, cycle by cycle.

Users simulate the flat form (``sim/rtl/flat``), and synthesise ``systolica.v``. Two writers make
those from one source. So this joins both in one simulator, each with a memory of its own::

                 ┌─► flat: the system as `verilator` builds it ────┬─► harness
    harness ─────┤                                                 ≠  ends the run
                 └─► delivered: the system round `systolica.v` ────┘

Both get the same inputs, and the run ends in the first cycle in which an output differs. The
outputs are the interrupt, the registers' answers, and every beat that either memory moves.

Run as a module, it reads a config's TOML from stdin and writes ``system.v``.
"""

import sys
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from amaranth.hdl import ClockSignal, Instance, ResetSignal
from amaranth.lib import wiring

from systolica import processes
from systolica.errors import Error
from systolica.gen.amaranth_internals import Direction, Ports
from systolica.gen.verilog import package
from systolica.gen.verilog.emit import clock_port, emit, ports_of
from systolica.hdl.core import Core
from systolica.isa.config import Config
from systolica.sim.rtl import builds, system, verilator
from systolica.sim.rtl.sources import source_files
from systolica.sim.settings import NOTICE_FILE, RESET_CYCLES, Options, Setting
from verify import simulators

DIFFERENCE = "the flat form and the delivered Verilog differ"
_PAIR = """
module system({declarations});
  {wires}
  // With `+slower`, the delivered core's memory takes a cycle more. That must be noticed.
  reg slower;
  initial slower = $test$plusargs("slower") != 0;
  wire [31:0] delivered_value = access_value + (slower && access_address == {latency});
  flat flat({flat_ports});
  delivered delivered({delivered_ports});

  reg [63:0] cycle = 0;
  always @(posedge clk) begin
    cycle <= cycle + 1;
    if (cycle > {reset_cycles}) begin
{checks}
    end
  end
endmodule
"""
_CHECK = """\
      if ({when} && {bits} != delivered_{bits}) begin
        $display("{difference} in {bits}, in cycle %0d", cycle);
        $c("std::exit(1);");
      end"""


class _Delivered(wiring.Component):
    """An instance of ``systolica.v``, with the ports of :class:`Core`."""

    irq: Any

    def __init__(self, config: Config) -> None:
        super().__init__(Core(config).signature)

    def elaborate(self, platform: object) -> Instance:
        pins: dict[str, Any] = {"i_aclk": ClockSignal(), "i_aresetn": ~ResetSignal()}
        pins["o_irq"] = self.irq
        for path, member, value in self.signature.flatten(self):
            if path != ("irq",):
                bus, channel, part = path
                way = "i" if member.flow == wiring.In else "o"
                fields = {part: value}
                if part == "payload":
                    fields = {field: value[field] for field, _ in value.shape()}
                pins |= {f"{way}_{bus}_{channel}{name}": pin for name, pin in fields.items()}
        return Instance(package.TOP, **pins)


def _compared(ports: Ports) -> Iterator[tuple[str, str]]:
    """Each output, or byte of one, and the condition on which it has a meaning."""
    for name, (value, direction) in ports.items():
        enable = f"{name.rpartition('_')[0]}_enable"
        if direction is Direction.Input:
            continue
        if name == "host_write_data":
            for byte in range(len(value) // 8):
                yield f"{name}[{8 * byte}+:8]", f"{enable} && host_write_strb[{byte}]"
        else:
            yield name, enable if enable in ports and enable != name else "1"


def _pair(ports: Ports) -> str:
    """The module that holds both systems, and compares them."""
    ranges = {name: f"[{len(value) - 1}:0]" for name, (value, _) in ports.items()}
    outputs = [name for name, (_, direction) in ports.items() if direction is Direction.Output]
    others = {name: f"delivered_{name}" for name in outputs} | {"access_value": "delivered_value"}
    declarations = (f"{'output' if n in outputs else 'input'} {ranges[n]} {n}" for n in ports)
    return _PAIR.format(
        declarations=", ".join(declarations).replace("[0:0] ", ""),
        wires=" ".join(f"wire {ranges[name]} delivered_{name};" for name in outputs),
        latency=Setting.LATENCY.value,
        flat_ports=", ".join(f".{name}({name})" for name in ports),
        delivered_ports=", ".join(f".{name}({others.get(name, name)})" for name in ports),
        reset_cycles=RESET_CYCLES,
        checks="\n".join(
            _CHECK.format(bits=bits, when=when, difference=DIFFERENCE)
            for bits, when in _compared(ports)
        ),
    )


def write(config: Config, folder: Path) -> None:
    """Write ``system.v``, with both forms in it."""
    file = folder / "system.v"
    system.write(config, folder, initial_values=False, flat=True)
    if (folder / NOTICE_FILE).exists():
        raise Error((folder / NOTICE_FILE).read_text("utf-8"))
    flat = file.read_text("utf-8").replace("module system", "module flat", 1)
    with mock.patch.object(system, "Core", _Delivered):
        around = system.System(config)
    ports = {"clk": clock_port(around.sync), **ports_of(around)}
    delivered = emit(around, "delivered", ports, initial_values=False).text
    file.write_text("\n".join([package.verilog(config), delivered, flat, _pair(ports)]), "utf-8")


@cache
def _build(config: Config) -> Path:
    def write_apart(folder: Path) -> None:
        processes.run_module(__name__, folder=folder, stdin=config.to_toml(), name="Amaranth")

    key = [Path(__file__), *source_files(package.__name__), *builds.design_key(config)]
    return simulators.build(config, write_apart, 0, verilator.FLAT_FLAGS, key)


class Lockstep(verilator.VerilatorSimulation):
    """Both forms, as one simulation."""

    def _command(self, config: Config, options: Options) -> list[str]:
        return [str(_build(config.hardware))]


class OutOfStep(Lockstep):
    """The same with a difference of timing alone, to show that the comparison can fail."""

    def _command(self, config: Config, options: Options) -> list[str]:
        return [*super()._command(config, options), "+slower"]


if __name__ == "__main__":
    write(Config.from_dict(tomllib.loads(sys.stdin.read())), Path.cwd())
