"""Formal proofs with SymbiYosys, on small instances of the very components that the core uses."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

from amaranth.back import rtlil  # type: ignore[attr-defined]

from systolica.errors import Error
from systolica.sim.rtl import toolchain
from verify.formal import arithmetic, buses, control, storage, weights
from verify.formal.proof import Proof, Statement
from verify.table import Row

_MODULES = storage, buses, control, weights, arithmetic
STATEMENTS = {s.name: s for module in _MODULES for s in module.STATEMENTS}
SECONDS = 1200
COVER_DEPTH = 40
_SCRIPT = """\
[options]
mode {mode}
depth {depth}
timeout {seconds}
{options}

[engines]
{engine}

[script]
read_rtlil design.il
prep -flatten -top top
memory_map; opt -full
{edit}

[files]
design.il
"""


def _sby(folder: Path, task: str, **settings: object) -> str:
    """The outcome: PASS, FAIL, TIMEOUT, UNKNOWN or ERROR."""
    tool = toolchain.require("yosys")
    scripts = Path(sys.executable).parent
    if not (sby := shutil.which("yowasp-sby", path=scripts)):
        raise Error("the proofs need SymbiYosys and Z3: install systolica[verify]")
    (folder / f"{task}.sby").write_text(_SCRIPT.format(seconds=SECONDS, **settings))
    environment = {**tool.environment, "PATH": f"{tool.search_path}:{scripts}"}
    helpers = {"yosys": "yosys", "abc": "yosys-abc", "smtbmc": "yosys-smtbmc"}
    command = [sby, "-f", *(f"--{k}={name}" for k, name in helpers.items()), f"{task}.sby"]
    log = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    outcome = re.search(r"DONE \((\w+)", log.stdout)
    return outcome[1] if outcome else "ERROR"


def design(statement: Statement) -> str:
    """The component with its assumptions, assertions and covers, as RTLIL."""
    proof = Proof()
    statement.describe(proof)
    text: str = rtlil.convert(proof.m, ports=proof.inputs)
    return text


def check(statement: Statement, folder: Path) -> str | None:
    """What goes wrong in proving the assertions, or in reaching the covers."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "design.il").write_text(design(statement))
    if statement.cycles:
        settings = {"mode": "bmc", "depth": statement.cycles, "engine": "abc bmc3"}
    else:
        settings = {"mode": "prove", "depth": 1, "engine": "abc pdr"}
    if (outcome := _sby(folder, "prove", options="aigsmt z3", edit="", **settings)) != "PASS":
        return f"{outcome}, see {folder / 'prove'}"
    settings = {"mode": "cover", "depth": statement.cycles or COVER_DEPTH, "engine": "smtbmc z3"}
    edit = "chformal -assert -remove; opt_clean"
    outcome = _sby(folder, "cover", options="", edit=edit, **settings)
    return None if outcome == "PASS" else f"its covers {outcome}, see {folder / 'cover'}"


def _check(folder: Path, name: str) -> tuple[bool, str]:
    statement = STATEMENTS[name]
    failure = check(statement, folder / "formal" / name)
    reach = f"for {statement.cycles} cycles" if statement.cycles else "without bound"
    line = f"{name}: {failure or f'proven {reach}'}"
    print(line, file=sys.stderr)
    return not failure, line


def run(pool: Executor, folder: Path) -> list[Row]:
    """Prove every statement."""
    toolchain.require("yosys")
    proven, lines = zip(*pool.map(partial(_check, folder), STATEMENTS), strict=True)
    unbounded = sum(ok and not s.cycles for ok, s in zip(proven, STATEMENTS.values(), strict=True))
    measured = f"{sum(proven)} of {len(proven)}, {unbounded} of them without bound"
    return [Row("Formal proofs", "all proven", measured, all(proven), lines)]
