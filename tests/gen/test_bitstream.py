"""The steps of ``systolica build`` for an ECP5, with scripts in the tools' place."""

import dataclasses
import json

import pytest

from systolica.errors import Error, MachineError
from systolica.gen.fpga import bitstream, ecp5
from systolica.gen.fpga.boards import BOARDS
from systolica.hdl.board import design
from tests.configs import MINIMAL
from tests.gen.scrambler import Scrambler

pytestmark = pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")

CLOCK = BOARDS["ulx3s-25f"].clock_mhz


def yosys(*cells):
    module = {"cells": {f"cell{n}": {"type": cell} for n, cell in enumerate(cells)}}
    netlist = json.dumps({"modules": {"systolica": module}})
    return f"test -s systolica.ys && echo '{netlist}' > systolica.json"


def nextpnr(*core_by_seed, memory=150, crossing=3, clock=CLOCK, half="half"):
    """It notes its options. With the seeds from 1, the core has these shares of its clock."""
    script = 'echo "$@" >> options\n'
    # At the controller's frequency, a path from the core to the pins could not be told from its.
    unrelated = ["posedge half"] if clock == 71.25 else ["posedge half", "posedge sdram"]
    for seed, share in enumerate(core_by_seed, 1):
        report = {
            "utilization": {cell: {"used": 1, "available": 2} for cell in ecp5.RESOURCES},
            "critical_paths": [
                {"from": f"posedge {half}", "to": "posedge sdram", "path": [{"delay": crossing}]},
                *({"from": "posedge core", "to": to, "path": [{"delay": 20}]} for to in unrelated),
            ],
            "fmax": {
                "sdram": {"constraint": 142.5, "achieved": memory},
                "half": {"constraint": 71.25, "achieved": 80},
                "core": {"constraint": clock, "achieved": clock * share},
            },
        }
        script += (
            f"case $* in *'--seed {seed} '*) echo '{json.dumps(report)}' > report.json; esac\n"
        )
    return script


SCRIPTS = {"YOSYS": yosys("LUT4"), "NEXTPNR_ECP5": nextpnr(1.1), "ECPPACK": 'printf bits > "$3"'}


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(design, "Core", Scrambler)

    def run(board=BOARDS["ulx3s-25f"], **scripts):
        for variable, text in (SCRIPTS | scripts).items():
            (tmp_path / variable).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / variable).chmod(0o755)
            monkeypatch.setenv(variable, str(tmp_path / variable))
        return bitstream.build(board, MINIMAL, tmp_path / "a folder", print)

    return run


def test_a_bitstream_is_there_whole_or_not_at_all(build):
    file = build().bitstream
    assert file.read_text() == "bits"
    assert file.with_name("options").read_text().startswith("--25k --speed 6 --package CABGA381")
    with pytest.raises(MachineError, match="ECPPACK failed:\nno space"):
        build(ECPPACK='printf bi > "$3"; echo no space >&2; exit 1')
    assert not file.exists()


def runs(tmp_path):
    return len((tmp_path / "a folder" / "options").read_text().splitlines())


@pytest.mark.parametrize("shares", [[1.1], [0.98, 0.9, 1.02]])
def test_nextpnr_runs_once_for_each_seed_until_timing_is_met(build, tmp_path, shares):
    built = build(NEXTPNR_ECP5=nextpnr(*shares))
    assert built.seed == runs(tmp_path) == len(shares)
    assert built.fmax_mhz == pytest.approx(CLOCK * shares[-1])


@pytest.mark.parametrize("shares", [[0.8], [0.97, 0.99, 0.96, 0.95]])
def test_a_wide_miss_or_the_last_seed_ends_the_build(build, tmp_path, shares):
    best = CLOCK * max(shares)
    with pytest.raises(MachineError, match=f"{best:.1f} MHz .* or --seed {len(shares) + 1};"):
        build(NEXTPNR_ECP5=nextpnr(*shares, 1.1))
    assert runs(tmp_path) == len(shares)
    assert not (tmp_path / "a folder" / "systolica.bit").exists()


def test_every_clock_must_meet_timing(build):
    with pytest.raises(MachineError, match=r"the clock sdram reaches 120.0 MHz of 142.5"):
        build(NEXTPNR_ECP5=nextpnr(1.1, memory=120))
    with pytest.raises(MachineError, match=r"SDRAM's pins reaches 125.0 MHz .* --sdram-clock 125"):
        build(NEXTPNR_ECP5=nextpnr(1.1, crossing=7.5))


def test_the_sdrams_pins_are_timed_when_the_core_has_its_controllers_clock(build):
    board = dataclasses.replace(BOARDS["ulx3s-25f"], clock_mhz=71.25)
    with pytest.raises(MachineError, match=r"SDRAM's pins reaches 125.0 MHz"):
        build(board, NEXTPNR_ECP5=nextpnr(1.2, crossing=7.5, clock=71.25))


def test_a_quick_core_is_not_taken_for_the_sdrams_pins(build):
    board = dataclasses.replace(BOARDS["ulx3s-25f"], clock_mhz=125)
    assert build(board, NEXTPNR_ECP5=nextpnr(1.1, clock=125)).bitstream.exists()


def test_a_report_without_the_sdrams_paths_does_not_pass(build):
    with pytest.raises(MachineError, match="timed no path"):
        build(NEXTPNR_ECP5=nextpnr(1.1, half="another"))


def test_no_clock_is_advised_that_the_sdram_cannot_have(build):
    with pytest.raises(MachineError, match="Try --seed 2;"):
        build(NEXTPNR_ECP5=nextpnr(1.1, memory=90))


def test_a_netlist_that_is_too_large_is_not_placed(build, tmp_path):
    with pytest.raises(Error, match="57 RAM blocks of 56"):
        build(YOSYS=yosys(*["DP16KD"] * 50, *["PDPW16KD"] * 7))
    assert not (tmp_path / "a folder" / "options").exists()
