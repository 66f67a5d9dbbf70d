"""Many random cases on many configs, and the replay of one that failed."""

import itertools
import random
import sys
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

from systolica.errors import Error
from systolica.isa import program_file
from systolica.isa.config import PRESETS
from systolica.isa.disassembly import format_instruction
from systolica.isa.registers import Counter
from systolica.sim.debug.first_wrong import only_step
from systolica.sim.random_programs import random_config
from systolica.sim.rtl import verilator
from tests.configs import MINIMAL, ODD, WINOGRAD
from verify import cover, lockstep
from verify.cases import Case, shrink
from verify.simulators import OrdinaryBuild, QuickBuild
from verify.table import Row

INSTRUCTIONS = 1_000_000
CONFIGS = 30
SEEDS_PER_CONFIG = 1_000_000
"""A case's seed, divided by this, is its config's number."""
CONFIGS_PER_SEED = 1_000
STANDING = ODD, MINIMAL, WINOGRAD
"""The first configs. The tests' builds of them are optimised, so they do most of the work."""
FLAT_PRESETS = [c.hardware for c in PRESETS.values() if c.cells < verilator.HIERARCHICAL_CELLS]
"""The next configs. They run as the flat form and as the delivered Verilog, in lockstep."""
FIXED = *STANDING, *FLAT_PRESETS
"""All later configs are drawn at random."""
PRESET_SHARE = 0.015
DRAWN_SHARE = 0.06
"""The share of the instructions that goes to all presets, and to all drawn configs."""
MOST_FAILURES = 3
"""A config is given up after so many."""


@dataclass
class Tally:
    """What ran on one config."""

    instructions: int = 0
    cycles: int = 0
    covered: set[str] = field(default_factory=set)
    failures: dict[int, str] = field(default_factory=dict)


def case_of(seed: int) -> Case:
    """The case that a seed stands for."""
    number = seed // SEEDS_PER_CONFIG
    if number < len(STANDING):
        return Case(STANDING[number], seed, OrdinaryBuild)
    if number < len(FIXED):
        return Case(FIXED[number], seed, lockstep.Lockstep)
    return Case(random_config(number), seed, QuickBuild)


def run_cases(first_seed: int, instructions: float) -> Tally:
    """Run one case after another, until they have passed with so many instructions."""
    tally = Tally()
    for seed in itertools.count(first_seed):
        case = case_of(seed)
        try:
            measured = case.run()
        except Error as error:
            tally.failures[seed] = str(error)
        else:
            tally.instructions += len(case.code)
            tally.cycles += measured.counters[Counter.CYCLES]
            tally.covered |= cover.hits(case, measured, tally.covered)
        if tally.instructions >= instructions or len(tally.failures) == MOST_FAILURES:
            break
    return tally


def _run_config(first_seed: int, instructions: float) -> Tally:
    tally = run_cases(first_seed, instructions)
    number = first_seed // SEEDS_PER_CONFIG
    if case_of(first_seed).simulator is lockstep.Lockstep:
        control = Case(case_of(first_seed).hardware, first_seed, lockstep.OutOfStep)
        if lockstep.DIFFERENCE not in (control.failure() or ""):
            raise Error(f"on config {number}, the lockstep misses a slower memory, so it is void")
    print(f"config {number}: {tally.instructions:,} instructions", file=sys.stderr)
    for case, failure in tally.failures.items():
        print(f"  {failure}\n  make verify ARGS='--replay {case}'", file=sys.stderr)
    return tally


def config_numbers(seed: int, count: int) -> list[int]:
    """The numbers of ``count`` configs: the fixed ones, and then those that ``seed`` draws.

    A few configs drawn blindly would often miss a cover point. So for as long as a point of the
    configs is missed, a config that comes to no new one is passed over.
    """
    numbers = list(range(min(count, len(FIXED))))
    missed = {name for name in cover.points() if name.startswith("config:")}
    missed = missed.difference(*map(cover.of_config, FIXED))
    for number in itertools.count(len(FIXED) + seed * CONFIGS_PER_SEED):
        if len(numbers) == count:
            break
        new = missed & cover.of_config(random_config(number))
        if new or not missed:
            numbers.append(number)
            missed -= new
    return numbers


def _lockstep_row(tallies: list[Tally]) -> Row:
    agreeing = sum(not tally.failures for tally in tallies)
    cycles = sum(tally.cycles for tally in tallies)
    return Row(
        "Flat form against the delivered Verilog",
        "equal in each cycle, on each flat preset",
        f"{agreeing} of {len(FLAT_PRESETS)} presets, in {cycles:,} cycles",
        agreeing == len(FLAT_PRESETS),
    )


def run(pool: Executor, seed: int, configs: int, instructions: int) -> list[Row]:
    """Share the instructions among the configs. Each ``seed`` draws other configs and cases."""
    numbers = config_numbers(seed, configs)
    standing = min(configs, len(STANDING))
    shares = [
        PRESET_SHARE / len(FLAT_PRESETS) if n < len(FIXED) else DRAWN_SHARE / (configs - len(FIXED))
        for n in numbers[standing:]
    ]
    shares = [(1 - sum(shares)) / standing] * standing + shares
    offset = random.Random(seed).randrange(SEEDS_PER_CONFIG // 2) if seed else 0
    seeds = [number * SEEDS_PER_CONFIG + offset for number in numbers]
    tallies = list(pool.map(_run_config, seeds, [share * instructions for share in shares]))
    total = sum(t.instructions for t in tallies)
    cycles = sum(t.cycles for t in tallies)
    failures = [f"case {k}: {why}" for tally in tallies for k, why in tally.failures.items()]
    points = cover.points()
    missed = sorted(points.difference(*(tally.covered for tally in tallies)))
    return [
        Row(
            "Random instructions, and configs",
            f"{INSTRUCTIONS:,} over {CONFIGS}, no mismatch or hang",
            f"{total:,} over {configs}, in {cycles:,} cycles; {len(failures)} failures",
            total >= INSTRUCTIONS and configs >= CONFIGS and not failures,
            failures,
        ),
        Row(
            "Functional cover points",
            "100%",
            f"{len(points) - len(missed)} of {len(points)}",
            not missed,
            [f"not covered: {name}" for name in missed],
        ),
        _lockstep_row(tallies[len(STANDING) : len(FIXED)]),
    ]


def replay(case: Case, path: Path) -> bool:
    """Whether ``case`` passes. If not, print the fewest instructions that fail, and save them."""
    if not (failure := case.failure()):
        print(f"Case {case.seed} passes.")
        return True
    print(f"Case {case.seed} fails, with {len(case.code)} instructions: {failure}")
    program = shrink(case.program, case.failure)
    print(f"So do these, at a stall of {case.options.stall}: {case.failure(program)}")
    for instruction in program.instructions(only_step(program)):
        print(f"  {format_instruction(instruction, program.config)}")
    program_file.save(program, path)
    print(f"They are in {path}, for `systolica run --check` or `--vcd`.")
    return False
