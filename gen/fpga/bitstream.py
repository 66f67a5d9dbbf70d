"""From a config to a board's bitstream, through amaranth-boards and the YoWASP tools."""

import dataclasses
import importlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from systolica import extras, progress
from systolica.errors import Error
from systolica.gen.amaranth_internals import nextpnr_chip_options
from systolica.gen.files import write_together
from systolica.gen.fpga import ecp5
from systolica.gen.fpga.boards import Board, Use
from systolica.gen.fpga.ecp5 import NAME
from systolica.gen.fpga.tools import run_program
from systolica.gen.fpga.top import Top, with_sdram_clock
from systolica.hdl.board.design import BoardDesign
from systolica.hdl.board.pll import Ecp5Pll, Pll, Series7Pll
from systolica.isa.config import Config
from systolica.isa.link import BAUD

CLOCK_RANGE_MHZ = 25, 400
"""At the slowest, a bit of the serial line lasts eight cycles, and is sampled near its middle."""
PLLS: dict[str, type[Pll]] = {"ecp5": Ecp5Pll, "series7": Series7Pll}


@dataclass(frozen=True)
class Build:
    """What came of a build. A Vivado project has no bitstream and no figures yet."""

    clock_mhz: float
    bitstream: Path | None = None
    project: Path | None = None
    fmax_mhz: float | None = None
    seed: int | None = None
    """The seed of place and route that met timing."""
    resources: Use = dataclasses.field(default_factory=dict)


def build(
    board: Board, config: Config, folder: Path, announce: Callable[[str], None], seed: int = 1
) -> Build:
    """Build in ``folder``, which keeps the tools' logs. ``announce`` is told each step.

    The folder holds a bitstream afterwards only if it meets timing.
    """
    slowest, fastest = CLOCK_RANGE_MHZ
    if not slowest <= board.clock_mhz <= fastest:
        raise Error(f"the clock must be from {slowest} to {fastest} MHz, got {board.clock_mhz:g}")
    if not 0 <= seed < 2**31:
        raise Error(f"the seed must be from 0 to {2**31 - 1}, got {seed}")
    board.require_fit(board.least_use(config), "at least ")
    with extras.needs("fpga", "Building for a board"):
        module, _, name = board.platform.partition(".")
        platform = getattr(importlib.import_module(f"amaranth_boards.{module}"), name)()
    source_mhz = Fraction(round(platform.default_clk_frequency), 10**6)
    pll = PLLS[board.chip.family].at_most(board.clock_mhz, source_mhz)
    board = dataclasses.replace(board, clock_mhz=float(pll.mhz))
    board = with_sdram_clock(board, source_mhz)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{NAME}.bit").unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None

    announce("Elaborating")
    design = BoardDesign(config, board.facts, divisor=board.clock_mhz * 1e6 / BAUD)
    options = ecp5.SYNTHESIS if board.chip.family == "ecp5" else {}
    with progress.stage("Elaborating"):
        plan = platform.prepare(Top(design, pll, board), NAME, **options)
    write_together(folder, {f"{NAME}.toml": config.to_toml(), **plan.files})
    if board.chip.family != "ecp5":
        return Build(board.clock_mhz, project=folder / f"{NAME}.tcl")
    flow = ecp5.Flow(board, nextpnr_chip_options(platform), folder, announce)
    flow.synthesise(config)
    routed = flow.place_and_route(seed)
    fmax_mhz = round(routed.core.achieved_mhz, 2)
    return Build(board.clock_mhz, flow.write_bitstream(), None, fmax_mhz, routed.seed, routed.use)


def loader(board: Board) -> Callable[[Path], None]:
    """What loads a bitstream into the board's FPGA, until it loses power."""
    if board.chip.family != "ecp5":
        raise Error("this board gets a Vivado project, so there is no bitstream to load yet")
    tool = shutil.which(os.environ.get("OPENFPGALOADER", "openFPGALoader"))
    if tool is None:
        raise Error("loading a board needs openFPGALoader, which is not on the PATH")
    return lambda file: run_program(tool, ["--board", board.loader, file.name], file.parent)
