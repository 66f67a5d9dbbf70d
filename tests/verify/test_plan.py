"""The test plan names only what exists, and leaves out no cover point and no proof."""

import tomllib
from pathlib import Path

from verify import cover, formal
from verify.simulators import ROOT

PLAN = tomllib.loads((ROOT / "verify" / "plan.toml").read_text("utf-8"))
ENTRIES = [entry for kind in PLAN.values() for entry in kind.values()]


def test_every_entry_has_tests_that_exist():
    for entry in ENTRIES:
        assert entry["tests"]
        for key, folder in ("tests", ROOT / "tests"), ("long", ROOT / "verify" / "tests"):
            for name in entry.get(key, ()):
                file, function = map(Path, name.split("::"))
                source = (folder / file.with_name(f"test_{file.name}.py")).read_text("utf-8")
                assert f"\ndef test_{function}(" in source, name


def test_every_cover_point_and_proof_belongs_to_an_entry():
    def named(key):
        return {name for entry in ENTRIES for name in entry.get(key, ())}

    assert named("cover") == {point.split(":")[0] for point in cover.points()}
    assert named("proofs") == set(formal.STATEMENTS)
