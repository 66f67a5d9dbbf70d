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


def test_equivalent_mutants_count_neither_way_and_a_survivor_misses_the_target():
    verdicts = [Verdict.CAUGHT] * 200 + [Verdict.PROVEN] * 3 + [Verdict.ARGUED] * 2
    row = mutation.row(verdicts, [])
    assert row.met
    assert row.measured.startswith("200 of 205 drawn (97.6%); 3 proven equivalent, 2 argued")
    assert not mutation.row(verdicts[1:], []).met
    assert not mutation.row([*verdicts, Verdict.SURVIVES], []).met
