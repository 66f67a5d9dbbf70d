"""The system in Verilator: the fast back end."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from systolica.isa.config import Config
from systolica.sim.rtl import builds, toolchain
from systolica.sim.rtl.process import ProcessSimulation, harness_defines
from systolica.sim.settings import NOTICE_FILE, Options

HARNESS = Path(__file__).with_name("harness.cpp")
FLAGS = (
    *("--cc", "--exe", "--build", "--top-module", "system", "-o", "simulator", "--Mdir", "."),
    *("-O3", "--x-assign", "fast", "--x-initial", "unique", "--no-timing"),
    *("--timescale", "1ns/1ns", "--output-split-cfuncs", "500", "-Wno-fatal", "-Wno-lint"),
    *("-MAKEFLAGS", "OPT_FAST=-O2", "-MAKEFLAGS", "OPT_GLOBAL=-O1"),
)
FLAT_FLAGS = (
    *("-fno-split", "-fno-reorder", "-fno-dfg", "--output-split-cfuncs", "1500"),
    *("--output-split", "200000", "-CFLAGS", "-ftree-vectorize"),
)
"""For the flat form's Verilog, whose order is best left as it is, and whose loops suit vectors."""
TRACE_FLAGS = ("--trace", "-MAKEFLAGS", "OPT_FAST=-O1")
"""Writing the waveform takes most of the time, so a quicker build costs little."""
HIERARCHICAL_CELLS = 64 * 64
"""From this size on, each shared module is compiled once and called. The flat form is faster, but
its C++ grows with the cells."""
HIERARCHICAL_FLAGS = ("--hierarchical", "shared.vlt", "-MAKEFLAGS", "OPT_FAST=-O1")


def build(config: Config, *, trace: bool = False) -> Path:
    """The simulator of ``config``, from the cache if it is there. ``trace`` adds waveforms."""
    hierarchical = config.cells >= HIERARCHICAL_CELLS
    # The flat form has lost the names that a waveform needs.
    flat = not hierarchical and not trace
    flags: list[str] = []
    if trace:
        flags += TRACE_FLAGS
    if hierarchical:
        flags += HIERARCHICAL_FLAGS
    if flat:
        flags += FLAT_FLAGS

    def write(folder: Path) -> None:
        builds.write_system(config, folder, initial_values=False, flat=flat)
        if hierarchical:
            _list_shared_modules(folder)

    title = f"Building the {config.rows}×{config.cols} simulator"
    key = builds.design_key(config)
    return compile_design(write, key, HARNESS, harness_defines(config), flags, title)


def _list_shared_modules(folder: Path) -> None:
    """Write the file that tells Verilator which modules of ``system.v`` to compile apart."""
    verilog = (folder / "system.v").read_text()
    names = re.findall(r"^module (systolica_\w+)\(", verilog, re.MULTILINE)
    blocks = "".join(f'hier_block -module "{name}"\n' for name in names)
    (folder / "shared.vlt").write_text(f"`verilator_config\n{blocks}")


def compile_design(
    write: Callable[[Path], None],
    design_key: builds.Key,
    harness: Path,
    defines: Sequence[str],
    more_flags: Sequence[str] = (),
    title: str = "Building the simulator",
) -> Path:
    """The cached build of a ``harness`` and the ``system.v`` that ``write`` puts in a folder.

    If ``write`` also leaves a notice there, every process that uses the build prints it.
    """
    tool = toolchain.require("verilator")
    flags = [*FLAGS, *more_flags]
    library_key = [tool.executable, tool.version, *flags]
    for define in defines:
        flags += ["-CFLAGS", define]

    def make(folder: Path) -> list[Path]:
        if sys.stderr.isatty():
            print(f"{title}, once...", file=sys.stderr)
        write(folder)
        shutil.copy(harness, folder)
        command = [tool.executable, *flags, "-j", str(os.cpu_count()), "system.v", harness.name]
        # Verilator's own library is the same for every design, so only the first build compiles it.
        for file in builds.intact_files(builds.entry(library_key)):
            shutil.copy(file, folder)
            command += ["-MAKEFLAGS", f"--old-file={file.name}"]
        tool.run(command, folder)
        builds.cached(library_key, lambda _: sorted(folder.glob("verilated*.o")), title)
        return [folder / "simulator", *folder.glob(NOTICE_FILE)]

    built = builds.cached([*library_key, *flags, harness, *design_key], make, title)
    _print_notice_once(built / NOTICE_FILE)
    return built / "simulator"


@functools.cache
def _print_notice_once(file: Path) -> None:
    if file.exists():
        print(file.read_text(encoding="utf-8"), file=sys.stderr)


class VerilatorSimulation(ProcessSimulation):
    """The design has no initial values, so one build starts with zeros or with random state."""

    tool_name = "verilator"

    def _command(self, config: Config, options: Options) -> list[str]:
        return [str(build(config, trace=options.vcd is not None))]

    def _arguments(self, options: Options) -> list[str]:
        arguments = super()._arguments(options)
        if options.random_state:
            # Verilator takes seeds from 1 up to 2**31 - 1. For 0, it would pick one itself.
            seed = options.seed % 2**30 + 1
            arguments += ["+verilator+rand+reset+2", f"+verilator+seed+{seed}"]
        return arguments
