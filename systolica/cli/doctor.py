"""``systolica doctor``."""

import platform
import sys
from pathlib import Path

import systolica
from systolica.cli import options
from systolica.cli.options import Arguments, Commands

REPORT = Path("systolica-report.txt")
EXTRAS = {
    "onnx": "ONNX models",
    "language": "Language models",
    "micro": "--check against TFLite Micro",
    "plot": "Charts",
    "tb": "cocotb testbenches",
    "fpga": "FPGA synthesis",
    "litex": "LiteX SoCs",
    "dask": "Clusters",
}
"""The extras that users may want, and what for."""


def add_commands(commands: Commands) -> None:
    """``doctor``."""
    add = options.command(commands, "doctor", doctor).add_argument
    add("--backend", metavar="PORT", help="test the link, memory and core of the board on PORT")
    add("-o", "--output", type=Path, metavar="FILE", help=f"the board's report (default: {REPORT})")


def doctor(args: Arguments) -> None:
    """Show which tools are there and how to get the others, or test a board."""
    if args.backend is not None:
        _examine_board(args.backend, args.output or REPORT)
    elif args.output:
        raise systolica.Error("--output is for the report on a board: give its --backend")
    else:
        _show_tools()


def _examine_board(backend: str, path: Path) -> None:
    from systolica import output
    from systolica.api.doctor import examine
    from systolica.cli import report

    output.require_writable(path)
    found = examine(backend)
    report.print_facts(found.rows)
    output.write(path, found.report())
    print(f"\nThe report to send us is {path}. It names no path, machine or user.")
    if found.failed:
        raise systolica.MachineError(f"the board's {found.failed} fails")


def _show_tools() -> None:
    from importlib.metadata import version

    from systolica import extras
    from systolica.cli import report
    from systolica.sim.rtl import toolchain

    rows = [
        ("Systolica", systolica.__version__),
        ("Python", f"{platform.python_version()}, {sys.executable}"),
        ("Amaranth", version("amaranth")),
        ("LiteRT", version("ai-edge-litert")),
    ]
    for name, requirement in toolchain.REQUIREMENTS.items():
        tool = toolchain.find(name)
        absent = "none, or too old; the first run that needs it installs it from conda-forge"
        rows.append((requirement.title, f"{tool.version}, {tool.executable}" if tool else absent))
    for extra, purpose in EXTRAS.items():
        absent = f"needs the {extra!r} extra: {extras.install_command(extra)}"
        rows.append((purpose, "ready" if extras.is_installed(extra) else absent))
    rows.append(("Cache", f"{toolchain.cache_folder()} (set by {toolchain.CACHE_VARIABLE})"))
    report.print_facts(rows)
