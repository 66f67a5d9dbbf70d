"""``systolica doctor --backend``, on simulated boards with faults."""

import getpass
import random
import socket

import pytest

from systolica import Device
from systolica.api.doctor import _test_core
from systolica.cli import main
from systolica.isa.config import Config
from systolica.isa.link import Operation, Space
from systolica.isa.registers import Control, Register
from systolica.sim.board.serial_link import Request, frame, unframe
from tests.configs import MINIMAL
from tests.sim.test_board import BOARD, FRAME, URL, line  # noqa: F401


@pytest.fixture
def doctor(tmp_path, capsys):
    """The exit status, and the report's rows by name."""

    def run(port):
        path = tmp_path / "report.txt"
        status = main(["doctor", "--backend", port, "-o", str(path)])
        rows, _, config = path.read_text("utf-8").partition("\n\n")
        assert str(path) in capsys.readouterr().out
        return status, dict(row.split(": ", 1) for row in rows.splitlines()) | {"config": config}

    return run


def test_a_sound_board_passes(doctor, tmp_path):
    status, rows = doctor(URL)
    assert status == 0
    assert all(rows[part].startswith("passed") for part in ("Link", "Memory", "Core"))
    (tmp_path / "config.toml").write_text(rows["config"])
    assert Config.parse(tmp_path / "config.toml") == BOARD.config


def test_a_line_that_loses_frames_fails(doctor, line):  # noqa: F811
    r = random.Random(0)
    line.up = lambda data: b"".join(each for each in FRAME.findall(data) if r.random() > 0.1)
    status, rows = doctor(URL)
    assert (status, "Memory" in rows) == (1, False)
    assert rows["Link"].startswith("FAILED") and "requests lost" in rows["Link"]


@pytest.mark.parametrize(
    "stuck, problem", [("dq3", "wrong on DQ3"), ("a4:1", "reach the same word")]
)
def test_a_stuck_line_of_the_sdram_is_named(doctor, stuck, problem):
    status, rows = doctor(f"{URL}?stuck={stuck}")
    assert (status, "Core" in rows) == (1, False)
    assert rows["Memory"].startswith("FAILED") and problem in rows["Memory"]


def test_a_fault_that_the_boards_own_test_cannot_see_is_found(doctor, line):  # noqa: F811
    def lose_an_address_bit(request):
        body = bytearray(unframe(request[1:-1]))
        if body[7] == Space.WEIGHTS:
            body[5] &= ~0x10
        return frame(bytes(body))

    line.down = lambda data: b"".join(map(lose_an_address_bit, FRAME.findall(data)))
    status, rows = doctor(URL)
    assert status == 1
    assert rows["Memory"].startswith("FAILED: byte 0x0 of weights reads")


def test_a_core_that_computes_wrongly_fails(doctor, line):  # noqa: F811
    start = bytes([Register.CONTROL, 0, 0, Space.REGISTERS, Control.START, 0, 0, 0])
    spoil = Request(Operation.WRITE, Space.WEIGHTS, 0, 4, bytes(4))
    line.down = lambda data: spoil.frame(spoil.command(0)) + data if start in data else data
    status, rows = doctor(URL)
    assert status == 1
    assert rows["Core"].startswith("FAILED: a matrix product is wrong")


def test_a_core_that_was_built_without_a_feature_is_not_at_fault():
    assert "is exact; no CNN was tried" in _test_core(Device(MINIMAL, "golden"))


def test_the_report_names_no_path_machine_or_user(doctor, tmp_path):
    status, rows = doctor(str(tmp_path / "usb-alice's board 7"))
    assert status == 1
    assert rows["Link"].startswith("FAILED: cannot open PORT")
    for private in "alice", "board 7", tmp_path.name, socket.gethostname(), getpass.getuser():
        assert private not in str(rows)


@pytest.mark.parametrize("arguments", [["--backend", "verilator"], ["-o", "report.txt"]])
def test_it_takes_only_a_board(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", *arguments]) == 2
    assert not list(tmp_path.iterdir())
