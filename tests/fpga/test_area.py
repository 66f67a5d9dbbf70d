"""`systolica area`, with whichever Yosys it finds."""

import gzip
import json
import math

import pytest

import systolica
from systolica.cli import main
from systolica.isa.config import Config
from systolica.sim.rtl import toolchain
from tests.configs import MINIMAL
from tests.fuzz.damage import damaged_text, refusals

GATE_NS = 0.1
TABLE = f'(load) {{ values ("{GATE_NS}, {GATE_NS}", "{GATE_NS}, {GATE_NS}"); }}'
TABLES = " ".join(
    f"{name} {TABLE}" for name in ("cell_rise", "cell_fall", "rise_transition", "fall_transition")
)


def gate(name, area, function, *inputs):
    pins = "".join(f"pin ({pin}) {{ direction : input; capacitance : 0.001; }}\n" for pin in inputs)
    arcs = "".join(
        f'timing () {{ related_pin : "{pin}"; timing_sense : non_unate; {TABLES} }}\n'
        for pin in inputs
    )
    output = f'pin (Y) {{ direction : output; function : "{function}"; {arcs} }}'
    return f"cell ({name}) {{ area : {area};\n{pins}{output} }}\n"


LIBERTY = f"""library (simple) {{
time_unit : "1ns"; capacitive_load_unit (1, pf);
lu_table_template (load) {{
  variable_1 : input_net_transition; variable_2 : total_output_net_capacitance;
  index_1 ("0.01, 1"); index_2 ("0.001, 1"); }}
{gate("buffer", 2, "A", "A")}{gate("inverter", 1, "!A", "A")}
{gate("nand2", 2, "!(A&B)", "A", "B")}{gate("nor2", 2, "!(A|B)", "A", "B")}
{gate("and2", 3, "A&B", "A", "B")}{gate("xor2", 4, "A^B", "A", "B")}
cell (register) {{ area : 10; ff (IQ, IQN) {{ clocked_on : "C"; next_state : "D"; }}
  pin (C) {{ direction : input; clock : true; }} pin (D) {{ direction : input; }}
  pin (Q) {{ direction : output; function : "IQ"; }} }}
}}
"""
"""Every gate takes the same time, whatever its load."""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(toolchain.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "area"


@pytest.fixture
def liberty(tmp_path):
    path = tmp_path / "my cells.lib.gz"
    path.write_bytes(gzip.compress(LIBERTY.encode()))
    return path


@pytest.mark.parametrize("target", ["xilinx", "ecp5"])
def test_each_cell_is_a_dsp_and_the_buffer_is_block_ram(target, capsys):
    units = "--unit matrix.array --unit buffer"
    assert main(f"area --config tiny --target {target} {units} --json".split()) == 0
    report = json.loads(capsys.readouterr().out)
    array = report["units"]["matrix.array"]
    buffer = report["units"]["buffer"]
    assert array["dsps"] == report["dsps"] == 16
    kilobits = 36 if target == "xilinx" else 18
    assert buffer["block_rams"] == 16 * 9 / kilobits
    assert report["luts"] == array["luts"] + buffer["luts"]


def test_only_the_unit_that_changed_is_synthesised_again(cache, liberty):
    def measure(depth):
        config = Config(4, 4, trace_depth=depth)
        found = systolica.area(config, liberty=liberty, units=["trace", "counters"])
        return found.units, set(cache.glob("*/result.json"))

    before, stored = measure(64)
    after, more = measure(128)
    assert after["counters"] == before["counters"]
    assert after["trace"].resources["ram_bits"] == 2 * before["trace"].resources["ram_bits"] > 0
    assert len(more - stored) == 2  # The trace's gates, and their timing.


def test_the_longest_path_crosses_units(liberty):
    toolchain.require("yosys")  # Only a native one names a path's ends.
    alone = systolica.area("tiny", liberty=liberty, units="counters").total
    both = systolica.area("tiny", liberty=liberty, units=["counters", "buffer", "dma_in"], jobs=2)
    gates = alone.longest_path.ns / GATE_NS
    assert gates == pytest.approx(round(gates), abs=0.02) and gates > 4
    assert alone.longest_path.end.startswith("counters.")
    assert alone.resources["register_mm2"] == both.units["counters"].resources["register_mm2"] > 0
    crossing = [use.longest_path for use in both.units.values()]
    assert any(path.start.split(".")[0] != path.end.split(".")[0] for path in crossing)


def test_a_damaged_library_is_refused_or_measured(tmp_path):
    def read(r):
        path = tmp_path / "damaged.lib"
        path.write_bytes(damaged_text(r, LIBERTY.encode()))
        found = systolica.area(MINIMAL, liberty=path, units="supervisor")
        assert all(0 <= used < math.inf for used in found.total.resources.values())

    assert 0 < refusals(12, read) < 1


def test_an_unknown_unit_and_a_useless_library_are_refused(liberty):
    with pytest.raises(systolica.Error, match=r"Did you mean matrix.array"):
        systolica.area("tiny", units="matrix.aray")
    liberty.write_text(LIBERTY.partition("cell (register)")[0] + "}")
    with pytest.raises(systolica.Error, match=r"(?i)flip-flop|DFF"):
        systolica.area("tiny", liberty=liberty, units="supervisor")
