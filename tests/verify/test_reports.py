"""How `make verify` counts coverage and mutants, without the builds that it takes to get them."""

from verify import code_coverage, mutation
from verify.mutation import Verdict


def record(page, comment, count, module="system.core.fetch"):
    fields = {"l": "2", "page": f"{page}/{module}", "o": comment, "h": f"TOP.{module}"}
    return (
        "C '" + "".join(f"\x01{key}\x02{value}" for key, value in fields.items()) + f"' {count}\n"
    )


def test_a_point_that_is_neither_hit_nor_waived_misses_the_target(tmp_path):
    records = [
        record("v_branch", "if", 3),
        record("v_branch", "else", 0),
        record("v_branch", "else", 0, "system.host_read"),
        record("v_toggle", "a___05Fb[1]:0->1", 1),
        record("v_toggle", "tied:0->1", 0),
    ]
    counts = code_coverage.read_counts("".join(records), "module m;\n  if (strange) begin")
    assert ("toggle", "core.fetch", "a__b[1]:0->1", 2) in counts
    line, toggle = code_coverage.rows(counts, tmp_path, lambda point: "tied" in point.what)
    assert (line.measured, line.met) == ("1 of 2 (50.0%), and 0 waived", False)
    assert (toggle.measured, toggle.met) == ("1 of 1 (100.0%), and 1 waived", True)
    assert "core.fetch else: if (strange)" in (tmp_path / "missed-line.txt").read_text()


def test_equivalent_mutants_lower_the_score_and_a_survivor_misses_the_target():
    verdicts = [Verdict.CAUGHT] * 196 + [Verdict.PROVEN] * 3 + [Verdict.ARGUED]
    row = mutation.row(verdicts, [])
    assert row.met
    assert row.measured == "196 of 200 (98.0%); equivalent: 3 proven, 1 argued; unexplained: 0"
    assert not mutation.row([*verdicts, Verdict.PROVEN], []).met
    assert not mutation.row([Verdict.CAUGHT] * 199, []).met
    assert not mutation.row([Verdict.CAUGHT] * 999 + [Verdict.SURVIVES], []).met


def test_a_mutant_is_caught_only_by_failing_alone():
    runs = []

    def fails(group):
        runs.append(group)
        return 17 in group or 40 in group or {1, 5} <= set(group)

    assert sorted(mutation.culprits(range(256), fails)) == [17, 40]
    assert len(runs) < 40
