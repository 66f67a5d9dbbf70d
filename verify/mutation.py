"""Would the tests notice? Yosys breaks the core in random places, one at a time."""

import sys
import tomllib
from collections import Counter
from concurrent.futures import Executor
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path

from systolica.errors import Error
from verify import simulators
from verify.mutants import Draw
from verify.simulators import Bench, first_failure
from verify.table import Row

MUTANTS = 200
DRAWN = 220
"""Enough to leave ``MUTANTS`` that are not equivalent."""
ARGUMENTS = Path(__file__).with_name("equivalent.toml")


class Verdict(StrEnum):
    """What became of a mutant."""

    CAUGHT = "caught"
    PROVEN = "proven equivalent"
    ARGUED = "argued equivalent"
    SURVIVES = "survives"


def _judge(draw: Draw, simulator: Path, number: int) -> tuple[Verdict, str]:
    """The verdict, and the test that failed. A proof spares a mutant the longest tests."""
    with Bench(simulator, f"+mutant={number}").in_verilators_place():
        failure = first_failure(simulators.SHORT_TESTS) or first_failure(simulators.LONG_TESTS)
        if not failure and number and draw.is_equivalent(number):
            return Verdict.PROVEN, ""
        failure = failure or first_failure(simulators.LONGEST_TESTS)
    return (Verdict.CAUGHT, failure) if failure else (Verdict.SURVIVES, "")


def _try(draw: Draw, simulator: Path, number: int) -> tuple[Verdict, str]:
    """The verdict, and a line that tells of it. An argument counts only if no test fails."""
    mutant, (verdict, why) = draw.mutants[number - 1], _judge(draw, simulator, number)
    arguments = tomllib.loads(ARGUMENTS.read_text("utf-8"))
    if verdict is Verdict.SURVIVES and mutant.name in arguments:
        verdict, why = Verdict.ARGUED, " ".join(arguments[mutant.name].split())
    line = f"mutant {number}, {mutant}: {verdict}{why and ': '}{why}"
    print(line, file=sys.stderr)
    return verdict, line


def row(verdicts: list[Verdict], details: list[str]) -> Row:
    """No test can catch an equivalent mutant. The share of all that were drawn stands beside it."""
    counts, drawn = Counter(verdicts), len(verdicts)
    caught, survivors = counts[Verdict.CAUGHT], counts[Verdict.SURVIVES]
    real = caught + survivors
    measured = (
        f"{caught} of {drawn} drawn ({caught / drawn:.1%}); "
        f"{counts[Verdict.PROVEN]} {Verdict.PROVEN}, {counts[Verdict.ARGUED]} {Verdict.ARGUED}; "
        f"{caught} of the other {real} ({caught / max(real, 1):.1%})"
    )
    target = f"no survivor among {MUTANTS} that are not equivalent"
    return Row("Mutants caught", target, measured, real >= MUTANTS and not survivors, details)


def run(pool: Executor, seed: int, count: int, folder: Path) -> list[Row]:
    """Draw ``count`` mutants, and run the tests on each until one fails."""
    draw = Draw(seed, count)
    simulator = draw.simulator()
    if failure := pool.submit(_judge, draw, simulator, 0).result()[1]:
        raise Error(f"{failure} fails with no mutant")
    results = list(pool.map(partial(_try, draw, simulator), range(1, len(draw.mutants) + 1)))
    caught = (n for n, (verdict, _) in enumerate(results, 1) if verdict is Verdict.CAUGHT)
    if any(map(draw.is_equivalent, islice(caught, 2))):
        raise Error("ABC finds a mutant equivalent that a test caught, so its proofs are void")
    (folder / "mutants.txt").write_text("".join(f"{line}\n" for _, line in results))
    details = [line for verdict, line in results if verdict is not Verdict.CAUGHT]
    return [row([verdict for verdict, _ in results], details)]
