"""Verilator's line and toggle coverage of the core, under the tests of the whole core."""

import re
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from systolica.errors import Error
from systolica.sim.rtl.verilator import HARNESS
from verify import simulators
from verify.bench import DESIGNS, Design
from verify.netlist import netlist
from verify.table import Row

TARGETS = {"line": 100, "toggle": 95}
WAIVERS = Path(__file__).with_name("waivers.toml")
CONSTANT = "Yosys finds that the bit is constant in this config."
_FLAGS = "--coverage-line", "--coverage-toggle"
_WRITE_COUNTS = """
context.coveragep()->forcePerInstance(true);
context.coveragep()->write(argument(context, "coverage="));
"""
_RECORD = re.compile(r"^C '(.*)' (\d+)$", re.MULTILINE)


class Point(NamedTuple):
    """A block or a branch of the Verilog, or a rise or a fall of one bit."""

    kind: str
    design: Design
    module: str
    what: str
    line: int


def read_counts(design: Design, text: str, verilog: str) -> Counter[Point]:
    """How often each point of a design's measured parts was hit, from Verilator's file."""
    lines = verilog.splitlines()
    parts = tuple(f"core.{part}" for part in design.parts)
    counts = Counter[Point]()
    for key, count in _RECORD.findall(text):
        fields = dict(field.split("\x02") for field in key.split("\x01")[1:])
        module = fields["h"].partition("system.")[2]
        if f"{module}.".startswith(parts) and "head_start" not in module:
            line = int(fields["l"])
            if fields["page"].startswith("v_toggle"):
                name = re.sub(r"__0(\w\w)", lambda code: chr(int(code[1], 16)), fields["o"])
                counts[Point("toggle", design, module, name, line)] += int(count)
            else:
                # Verilator puts an `else` one column after its `if`, or after the first choice.
                column = int(fields["n"]) - fields["o"].endswith("else")
                source = f"{fields['o']}: {_statement(lines, line, column)}"
                counts[Point("line", design, module, source, line)] += int(count)
    return counts


def _statement(lines: list[str], line: int, column: int) -> str:
    """The statement at a place, which ``►`` marks in it.

    The numbers that the writer gives to names become ``N``. So a waiver that matches this text
    outlasts changes to other parts of the hardware.
    """
    ends = ";", "begin", "end", "endcase"
    first = last = line - 1
    while first and lines[first - 1].strip() and not lines[first - 1].endswith(ends):
        first -= 1
    while last < len(lines) - 1 and not lines[last].endswith(ends):
        last += 1
    marked = f"{lines[line - 1][: column - 1]}►{lines[line - 1][column - 1 :]}"
    text = " ".join(map(str.strip, [*lines[first : line - 1], marked, *lines[line : last + 1]]))
    return re.sub(r"(\b_t|_)\d+\b", r"\1N", text)


def _measure(design: Design, path: Path) -> None:
    """Run the tests on a harness that writes the counts as the last statement of its ``main``."""
    with tempfile.TemporaryDirectory() as scratch:
        harness = Path(scratch, HARNESS.name)
        text = HARNESS.read_text().rpartition("}")[0]
        harness.write_text(f'#include "verilated_cov.h"\n{text}{_WRITE_COUNTS}}}\n')
        simulator = simulators.build_bench(design, flags=_FLAGS, harness=harness)
    path.unlink(missing_ok=True)
    # A random start would count as a toggle of half of all bits.
    process = simulators.Bench(design, simulator, f"+coverage={path}", random_state=False)

    def run_once(name: str, fails: Callable[[], bool]) -> None:
        if fails():
            raise Error(f"{name} fails while its coverage is measured")

    with process.in_verilators_place():
        simulators.each_test(design, run_once)
        process.wait_for_exit()


def is_constant(point: Point) -> bool:
    """Whether the point is a toggle of a bit that Yosys finds constant."""
    found = re.fullmatch(r"(.*?)(?:\[(\d+)\])?:.->.", point.what)
    if not found:
        return False
    wire = f"{point.module}.{found[1]}".removeprefix("core.")
    return netlist(point.design).is_constant(wire, int(found[2] or 0))


def rows(
    counts: Counter[Point], folder: Path, constant: Callable[[Point], bool] = is_constant
) -> list[Row]:
    """The two measures. The points that were not hit go to a file, each under its waiver."""
    waivers = tomllib.loads(WAIVERS.read_text("utf-8"))
    result = []
    for kind, target in TARGETS.items():
        points = [point for point in counts if point.kind == kind]
        missed: dict[str | None, list[str]] = defaultdict(list)
        for point in (point for point in points if not counts[point]):
            name = f"{point.design.name} {point.module} {point.what}"
            reasons = (w["reason"] for w in waivers.get(kind, ()) if re.search(w["match"], name))
            reason = CONSTANT if kind == "toggle" and constant(point) else next(reasons, None)
            missed[reason].append(f"  {name} (line {point.line})\n")
        path = folder / f"missed-{kind}.txt"
        path.write_text(
            "".join(f"{why or 'No waiver:'}\n{''.join(sorted(x))}" for why, x in missed.items())
        )
        hit = len(points) - sum(map(len, missed.values()))
        wanted = hit + len(missed[None])
        measured = (
            f"{hit:,} of {wanted:,} ({hit * 1000 // wanted / 10}%), "
            f"and {len(points) - wanted:,} waived"
        )
        met = 100 * hit >= target * wanted
        details = [f"{kind} points that were not hit: {path}"]
        result.append(Row(f"Verilator {kind} coverage", f"{target}%", measured, met, details))
    return result


def run(folder: Path) -> list[Row]:
    """Build, run the tests, and count."""
    counts = Counter[Point]()
    for design in DESIGNS:
        path = folder / f"coverage-{design.name}.dat"
        _measure(design, path)
        verilog = (design.sources() / "system.v").read_text()
        counts.update(read_counts(design, path.read_text(), verilog))
    return rows(counts, folder)
