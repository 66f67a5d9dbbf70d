"""LiteDRAM's controller and its half-rate PHY, as the Verilog that ``SdramController`` instances.

The parts are LiteDRAM's own, with one native port. Two things that a LiteX SoC would add are left
to Amaranth: the commands of start-up, for which LiteX has a processor, and the I/O cells.
"""

import math
from types import SimpleNamespace
from typing import Any

from litedram.core.controller import ControllerSettings, LiteDRAMController
from litedram.core.crossbar import LiteDRAMCrossbar
from litedram.modules import SDRModule, _SpeedgradeTimings, _TechnologyTimings
from litedram.phy import HalfRateGENSDRPHY
from litex.build.io import SDROutput, SDRTristate
from migen import Cat, ClockDomain, If, Module, ResetInserter, Signal
from migen.fhdl.verilog import convert

from systolica.hdl.board.sdram import words
from systolica.hdl.board.sdram.controller import LITEDRAM, PINS
from systolica.hdl.board.sdram.start_up import ADDRESS_LINES, CAS_LATENCY

REFRESH_NS = 64e6 / words.ROWS
_TO_THE_PHY = "cke cs_n ras_n cas_n we_n bank address wrdata wrdata_en wrdata_mask".split()
_REGISTER_CYCLES = 3
"""What registers add to a read: two cycles around the PHY, and one on the way to the pins."""


class _Chip(SDRModule):  # type: ignore[misc]
    """Boards come with the chips of several makers, so these times have room beyond any one's.

    The usual IS42S16160G-7 needs only 15 ns for tRP and tRCD, 37 for tRAS and 60 for tRFC.
    """

    nbanks = words.BANKS
    nrows = words.ROWS
    ncols = words.COLUMNS
    technology_timings = _TechnologyTimings(
        tREFI=REFRESH_NS, tWTR=(2, None), tCCD=(1, None), tRRD=(None, 15)
    )
    speedgrade_timings = {  # noqa: RUF012
        "default": _SpeedgradeTimings(tRP=21, tRCD=21, tWR=15, tRFC=(None, 70), tFAW=None, tRAS=45)
    }


def verilog(chip_mhz: float) -> str:
    """The module, for a chip whose clock is ``chip_mhz``."""
    hertz = chip_mhz * 1e6 / 2
    top = Module()
    top.clock_domains.sys = ClockDomain("sys")
    top.clock_domains.sys2x = ClockDomain("sys2x", reset_less=True)
    pins = {name: Signal(member.shape) for name, member in PINS.members.items()}
    pads = SimpleNamespace(**pins, dq=Signal(words.DATA_LINES))
    phy = HalfRateGENSDRPHY(pads, hertz, cl=CAS_LATENCY)

    chip = _Chip(hertz, "1:2")
    # LiteDRAM rounds this up like the other times, but it is a longest time and not a shortest.
    chip.timing_settings.tREFI = math.floor(REFRESH_NS * hertz / 1e9)
    # With one port, a longer queue or a look ahead in it would only take logic.
    settings = ControllerSettings(cmd_buffer_depth=2, with_auto_precharge=False)
    controller = LiteDRAMController(
        phy.settings, chip.geom_settings, chip.timing_settings, hertz, settings
    )
    crossbar = LiteDRAMCrossbar(controller.interface)
    crossbar.read_latency += _REGISTER_CYCLES
    port = crossbar.get_port()
    top.submodules += [phy, ResetInserter()(controller), crossbar]

    start = {
        "start_command": Signal(3),
        "start_address": Signal(ADDRESS_LINES),
        "started": Signal(),
    }
    top.comb += controller.reset.eq(~start["started"])
    _join(top, controller.dfi, phy.dfi, **start)

    ports = {
        **pins,
        **start,
        "cmd_valid": port.cmd.valid,
        "cmd_ready": port.cmd.ready,
        "cmd_addr": port.cmd.addr,
        "cmd_we": port.cmd.we,
        "wdata_ready": port.wdata.ready,
        "wdata_data": port.wdata.data,
        "wdata_we": port.wdata.we,
        "rdata_valid": port.rdata.valid,
        "rdata_data": port.rdata.data,
    }
    for name, signal in ports.items():
        signal.name_override = name
    ios = {top.sys.clk, top.sys.rst, top.sys2x.clk, *ports.values()}
    return str(convert(top, ios, name=LITEDRAM, special_overrides=_wires_for_io_cells(pads)))


def _join(
    top: Any, controller: Any, phy: Any, start_command: Any, start_address: Any, started: Any
) -> None:
    """Put registers between the controller and the PHY, and give start-up's commands their way in.

    The PHY's clock is twice as fast, so what passes between the two has only half a cycle.
    """
    for ours, theirs in zip(controller.phases, phy.phases, strict=True):
        top.sync += [getattr(theirs, name).eq(getattr(ours, name)) for name in _TO_THE_PHY]
        top.sync += ours.rddata.eq(theirs.rddata)
        for data in ours.rddata, theirs.wrdata:
            data.reset_less = True
    first = phy.phases[0]
    top.sync += If(
        ~started,
        first.cs_n.eq(0),
        Cat(first.we_n, first.cas_n, first.ras_n).eq(start_command),
        first.address.eq(start_address),
    )


def _wires_for_io_cells(pads: Any) -> dict[Any, Any]:
    """What Migen writes in place of the PHY's I/O cells: wires to the module's ports."""

    def output(cell: Any) -> Any:
        wires = Module()
        wires.comb += cell.o.eq(cell.i)
        return wires

    def data_line(cell: Any) -> Any:
        line = cell.io.start
        wires = Module()
        wires.comb += [pads.dq_o[line].eq(cell.o), cell.i.eq(pads.dq_i[line])]
        if line == 0:
            wires.comb += pads.dq_oe.eq(cell.oe)
        return wires

    return {SDROutput: SimpleNamespace(lower=output), SDRTristate: SimpleNamespace(lower=data_line)}
