"""Would the tests notice? Yosys breaks the core in random places, one at a time."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from systolica.errors import Error
from systolica.isa.config import ceil_div
from verify import simulators
from verify.bench import DESIGNS, Design
from verify.mutants import Batch, Mutant, draw
from verify.table import Row

LEAST = 200
PERCENT = 97
DRAWN = 800
"""A draw of ``LEAST`` would have a standard error of about a point."""
ROUNDS = ("first_round", 500), ("not first_round", 200)
"""The tests of each round by their marker, and the most mutants in one of its simulators. Each
mutant slows a simulator down, and few outlive the first round."""
PARTS = 4
"""Of a group of mutants that fails a test."""

_T = TypeVar("_T")


class Verdict(StrEnum):
    """What became of a mutant."""

    CAUGHT = "caught"
    PROVEN = "proven equivalent"
    SURVIVES = "survives"


def culprits(suspects: Sequence[_T], fails: Callable[[Sequence[_T]], bool]) -> Iterator[_T]:
    """The suspects with each of which, alone, a test ``fails``. One run clears a whole group."""
    if suspects and fails(suspects):
        if len(suspects) == 1:
            yield suspects[0]
        else:
            for part in range(PARTS):
                yield from culprits(suspects[part::PARTS], fails)


def _catch(markers: str, batch: Batch) -> dict[Mutant, str]:
    """The first test that catches each mutant, if any does, of those that ``markers`` selects."""
    caught: dict[Mutant, str] = {}

    def hunt(name: str, fails: Callable[[], bool]) -> None:
        def fails_with(mutants: Sequence[Mutant]) -> bool:
            with batch.bench(mutants).in_verilators_place():
                return fails()

        found = list(culprits([m for m in batch.mutants if m not in caught], fails_with))
        if found and fails_with([]):
            raise Error(f"{name} fails with no mutant")
        caught.update(dict.fromkeys(found, name))

    simulators.each_test(batch.design, hunt, markers)
    return caught


def row(verdicts: list[Verdict], details: list[str]) -> Row:
    """An equivalent mutant counts against the score, like any other that is not caught."""
    counts = Counter(verdicts)
    drawn = len(verdicts)
    caught = counts[Verdict.CAUGHT]
    measured = (
        f"{caught:,} of {drawn:,} ({caught * 1000 // drawn / 10}%); "
        f"{counts[Verdict.PROVEN]} proven equivalent, {counts[Verdict.SURVIVES]} survive"
    )
    met = drawn >= LEAST and 100 * caught >= PERCENT * drawn
    return Row("Mutants caught", f"{PERCENT}% of {LEAST} or more", measured, met, details)


def _hunt(pool: Executor, design: Design, mutants: list[Mutant]) -> dict[Mutant, str]:
    """The test that catches each of the mutants that any catches."""
    caught: dict[Mutant, str] = {}
    for markers, size in ROUNDS:
        rest = [mutant for mutant in mutants if mutant not in caught]
        parts = ceil_div(len(rest), size)
        batches = [Batch(design, rest[part::parts]) for part in range(parts)]
        for found in pool.map(partial(_catch, markers), batches):
            caught |= found
            print(f"{design.name}: {len(caught)} of {len(mutants)} are caught", file=sys.stderr)
    return caught


def _equivalent(design: Design, rest: list[Mutant], controls: list[Mutant]) -> set[Mutant]:
    """Those of the ``rest`` that ABC proves equivalent. Tests have caught the ``controls``."""
    batch = Batch(design, rest + controls)
    proven = set(filter(batch.is_equivalent, batch.mutants)) if rest else set()
    if proven.intersection(controls):
        raise Error("ABC finds a mutant equivalent that a test caught, so its proofs are void")
    return proven


def run(pool: Executor, seed: int, drawn: int, folder: Path) -> list[Row]:
    """Draw mutants, run the tests on them, and try to prove the rest equivalent."""
    results: list[tuple[Verdict, str]] = []
    for design in DESIGNS:
        mutants = draw(design, seed, math.ceil(design.share * drawn))
        caught = _hunt(pool, design, mutants)
        rest = [mutant for mutant in mutants if mutant not in caught]
        proven = _equivalent(design, rest, [*islice(caught, 2)])
        for mutant, test in caught.items():
            results.append((Verdict.CAUGHT, f"{design.name}: {mutant}: caught by {test}"))
        for mutant in rest:
            verdict = Verdict.PROVEN if mutant in proven else Verdict.SURVIVES
            results.append((verdict, f"{design.name}: {mutant}: {verdict}"))
    (folder / "mutants.txt").write_text("".join(f"{line}\n" for _, line in results))
    uncaught = [line for verdict, line in results if verdict is not Verdict.CAUGHT]
    return [row([verdict for verdict, _ in results], uncaught)]
