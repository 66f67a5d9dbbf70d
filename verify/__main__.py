"""Random tests, proofs, bus checks, code coverage and mutation testing, against their targets."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from systolica.errors import Error
from verify import buses, campaign, code_coverage, formal, mutation
from verify.table import Row, report

PARTS = "formal", "buses", "coverage", "mutation", "random"
"""The quickest first."""


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m verify", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    add("--seed", type=int, default=0, help="draws other configs, programs and mutants")
    add("--instructions", type=_positive, default=campaign.INSTRUCTIONS, metavar="N")
    add("--configs", type=_positive, default=campaign.CONFIGS, metavar="N")
    add("--mutants", type=_positive, default=mutation.DRAWN, metavar="N")
    add("--jobs", type=_positive, default=os.cpu_count(), metavar="N", help="processes at once")
    add("--replay", type=int, metavar="CASE", help="run one random case, and shrink it if it fails")
    add("--folder", type=Path, default=Path("build/verify"), help="for reports and counterexamples")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if a target is missed, and 2 if a tool fails."""
    parser = _parser()
    args = parser.parse_args(arguments)
    if min(args.seed, args.replay or 0) < 0:
        parser.error("a seed cannot be negative")
    folder = args.folder.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if args.replay is not None:
            path = folder / f"case-{args.replay}.program"
            return int(not campaign.replay(campaign.case_of(args.replay), path))
        with ProcessPoolExecutor(args.jobs) as pool:
            parts: dict[str, Callable[[], list[Row]]] = {
                "random": lambda: campaign.run(pool, args.seed, args.configs, args.instructions),
                "formal": lambda: formal.run(pool, folder),
                "buses": lambda: buses.run(folder),
                "coverage": lambda: code_coverage.run(folder),
                "mutation": lambda: mutation.run(pool, args.seed + 1, args.mutants, folder),
            }
            rows = []
            for part in args.only:
                began = time.monotonic()
                found = parts[part]()
                rows += found
                news = "".join(f"\n  {row.measure}: {row.measured}" for row in found)
                print(f"{part} took {time.monotonic() - began:.0f} s{news}", file=sys.stderr)
    except (Error, OSError) as error:
        print(f"verify: {error}", file=sys.stderr)
        return 2
    print(report(rows))
    return int(not all(row.met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
