"""How `make verify` counts coverage and mutants, without the builds that it takes to get them."""

from verify import code_coverage, mutation
from verify.bench import PLAIN_CORE
from verify.mutation import Verdict


def record(page, comment, count, module="system.core.fetch"):
    fields = {
        "l": "2",
        "n": "4" if comment == "else" else "3",
        "page": f"{page}/{module}",
        "o": comment,
        "h": f"TOP.{module}",
    }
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
    verilog = "module m;\n  if (strange_12 &\n    _t7) begin"
    counts = code_coverage.read_counts(PLAIN_CORE, "".join(records), verilog)
    assert ("toggle", PLAIN_CORE, "core.fetch", "a__b[1]:0->1", 2) in counts
    line, toggle = code_coverage.rows(counts, tmp_path, lambda point: "tied" in point.what)
    assert (line.measured, line.met) == ("1 of 2 (50.0%), and 0 waived", False)
    assert (toggle.measured, toggle.met) == ("1 of 1 (100.0%), and 1 waived", True)
    assert (
        "odd core.fetch else: ►if (strange_N & _tN) begin"
        in (tmp_path / "missed-line.txt").read_text()
    )


def test_every_mutant_that_is_not_caught_lowers_the_score():
    verdicts = [Verdict.CAUGHT] * 194 + [Verdict.PROVEN] * 4 + [Verdict.SURVIVES] * 2
    row = mutation.row(verdicts, [])
    assert row.met
    assert row.measured == "194 of 200 (97.0%); 4 proven equivalent, 2 survive"
    assert not mutation.row([*verdicts, Verdict.PROVEN], []).met
    assert not mutation.row([Verdict.CAUGHT] * 199, []).met


def test_a_mutant_is_caught_only_by_failing_alone():
    runs = []

    def fails(group):
        runs.append(group)
        return 17 in group or 40 in group or {1, 5} <= set(group)

    assert sorted(mutation.culprits(range(256), fails)) == [17, 40]
    assert len(runs) < 40
