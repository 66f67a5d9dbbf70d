"""``systolica build`` with the real tools. A stand-in for the core keeps most of it short."""

import dataclasses
import json
from pathlib import Path

import pytest

from systolica.cli import main
from systolica.gen.fpga.boards import BOARDS
from systolica.hdl.board import design
from tests.gen.scrambler import Scrambler

pytestmark = pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")


@pytest.fixture
def build(tmp_path, capsys):
    def run(options, status=0):
        actual = main(["build", "-o", str(tmp_path / "a folder"), "--json", *options.split()])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else json.loads(out)

    return run


@pytest.fixture
def no_core(monkeypatch):
    monkeypatch.setattr(design, "Core", Scrambler)


def test_the_25f_meets_timing(build):
    report = build("--board ulx3s-25f")
    assert report["fmax_mhz"] >= report["clock_mhz"] >= 60
    assert b"LFE5U-25F" in Path(report["bitstream"]).read_bytes()[:100]


def test_without_the_core_an_ecpix5_reaches_100_mhz_and_is_loaded(
    build, no_core, tmp_path, monkeypatch
):
    loader = tmp_path / "loader"
    loader.write_text('#!/bin/sh\ntest -f "$3" && echo "$@" > loaded\n')
    loader.chmod(0o755)
    monkeypatch.setenv("OPENFPGALOADER", str(loader))
    report = build("--board ecpix5 --clock 100 --program")
    assert report["fmax_mhz"] >= report["clock_mhz"] == 100
    assert report["resources"]["RAM blocks"]["available"] == 208
    loaded = Path(report["bitstream"]).with_name("loaded")
    assert loaded.read_text() == "--board ecpix5 systolica.bit\n"


def test_missed_timing_leaves_no_bitstream(build, no_core, tmp_path):
    stale = tmp_path / "a folder" / "systolica.bit"
    stale.parent.mkdir()
    stale.touch()
    assert "timing is not met" in build("--board ulx3s-25f --clock 400", status=1)
    assert not stale.exists()


def test_what_only_synthesis_finds_too_large_is_not_placed(build, no_core, monkeypatch):
    board = dataclasses.replace(
        BOARDS["ulx3s-25f"], sdram_mhz=0, host_bytes=4096, weight_bytes=128 * 1024
    )
    monkeypatch.setitem(BOARDS, "ulx3s-25f", board)
    monkeypatch.setattr(type(board), "least_use", lambda *_: {})
    message = build("--board ulx3s-25f", status=2)
    assert "RAM blocks of 56. --config ulx3s-25f" in message
    assert "Placing" not in message


def test_the_arty_gets_a_vivado_project(build):
    report = build("--board arty-a7 --config ulx3s-25f")
    project = Path(report["project"])
    assert report["bitstream"] is None
    assert "-part xc7a100ticsg324-1L" in project.read_text()
    assert "PLLE2_BASE" in project.with_suffix(".v").read_text()
    assert "create_clock" in project.with_suffix(".xdc").read_text()
