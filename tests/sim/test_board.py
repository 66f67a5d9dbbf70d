"""The host's code against a whole board design, through its serial pins."""

import dataclasses
import os
import random
import re
import select
import threading

import numpy as np
import pytest

import systolica
from systolica import demo
from systolica.cli import main
from systolica.gen.fpga.boards import BOARDS
from systolica.isa.assembly import assemble
from systolica.isa.link import ESCAPE, FIRST_RELEASE_BAUD, FLAG, Fact, Operation, Space
from systolica.sim.backend import FaultError
from systolica.sim.board import connection, protocol_simulated
from systolica.sim.board import serial_link as link
from systolica.sim.board.backend import BoardBackend
from systolica.sim.settings import Options
from tests.sim.test_fingerprint import another_version
from tests.sim.test_forks import in_fork

URL, BOARD = "simulated://ulx3s-25f", BOARDS["ulx3s-25f"]
FRAME = re.compile(b"~[^~]+~")
SWAP = """
.input  x shape=[8]
.output y shape=[8]
read_host_memory  host=x, buffer=0, size=8
read_host_memory  host=y, buffer=8, size=8
write_host_memory buffer=0, host=y, size=8
write_host_memory buffer=8, host=x, size=8
"""
"""A second run undoes the first."""
X = np.array([FLAG, ESCAPE, FLAG, FLAG, ESCAPE, ESCAPE, 0x5E, -1], np.int8)


@pytest.fixture
def line(monkeypatch):
    """Passes each request through ``line.down`` and each answer through ``line.up``."""

    class Line(protocol_simulated.Serial):
        down = up = bytes
        sent = 0

        def write(self, data):
            Line.board, Line.sent, unread = self, Line.sent + len(data), self.read(self.in_waiting)
            super().write(Line.down(data))
            self._received[:] = unread + Line.up(bytes(self._received))

    monkeypatch.setattr(protocol_simulated, "Serial", Line)
    return Line


@pytest.fixture
def device():
    with systolica.Device(BOARD.config, URL) as device:
        yield device


def swaps(device):
    return np.array_equal(device.run(assemble(SWAP, BOARD.config), X).outputs[0], X)


def golden(program, *inputs):
    return systolica.Device(BOARD.config, "golden").run(program, *inputs).outputs


def test_the_demo_is_exact(capsys):
    assert main(["demo", "--backend", URL]) == 0
    assert "equal to the golden model and to LiteRT" in capsys.readouterr().out


def test_only_what_changes_travels_and_programs_take_turns(device, line):
    program, digits = systolica.compile(demo.MODEL, BOARD.config), np.load(demo.DIGITS)
    device.run(program, digits[0])
    first = line.sent
    assert np.array_equal(device.run(program, digits[1]).outputs, golden(program, digits[1]))
    assert line.sent - first < first / 3
    assert swaps(device)
    assert np.array_equal(device.run(program, digits[2]).outputs, golden(program, digits[2]))


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_line_changes_no_result(device, line, seed):
    r, damaged = random.Random(seed), []

    def noise(data):
        if not data or r.random() > 0.2:
            return data
        at = r.choice([0, len(data) - 1, *(r.randrange(len(data)) for _ in range(6))])
        flipped, stray = data[at] ^ 1 << r.randrange(8), r.randbytes(r.randrange(1, 9))
        middle = r.choice([[], [flipped], [FLAG], [ESCAPE], [data[at], *stray]])
        damaged.append(data)
        return data[:at] + bytes(middle) + data[at + r.choice([1, 1, 1, 4, 2000]) :]

    line.down = line.up = lambda data: b"".join(map(noise, FRAME.findall(data)))
    program, digit = systolica.compile(demo.MODEL, BOARD.config), np.load(demo.DIGITS)[seed]
    assert np.array_equal(device.run(program, digit).outputs, golden(program, digit))
    assert swaps(device)
    assert len(damaged) > 15


def test_no_damaged_request_is_carried_out(line):
    backend = BoardBackend(URL, BOARD.config, Options())
    host = backend.start().connection.link
    host.write_spans(Space.HOST, [range(16)], bytes(16))
    body = bytes([0xEE, 0xEE, 1, 0x20, 4, 0, 0, Space.HOST]) + b"\1\2\3\4"
    request = link.frame(body)
    for at in range(1, len(request) - 1):
        for middle in b"", bytes([request[at] ^ 4]):
            line.board.write(request[:at] + middle + request[at + 1 :])
    overlong = body[:3] + b"\x22" + body[4:]  # It claims a whole inbox of words more than it has.
    for wrong_length in body[:8], body + bytes(4), body + bytes(4096), overlong, b"":
        line.board.write(link.frame(wrong_length))
    assert (line.board.in_waiting, host.read(Space.HOST, 0, 16)) == (0, bytes(16))
    line.board.write(request)
    assert host.read(Space.HOST, 0, 16) == bytes(4) + b"\1\2\3\4" + bytes(8)
    backend.close()


def test_requests_that_find_the_inbox_full_are_dropped_whole():
    blocks = [random.Random(n).randbytes(1024) for n in range(3)]
    slow_reads = [[link.Request(Operation.READ, Space.FACTS, 0, 1024)]] * 3
    writes = [[link.Request.writing(Space.HOST, 1024 * n, data)] for n, data in enumerate(blocks)]
    with connection.Connection(URL) as board:
        board.require_working_memory()
        board.link.exchange(slow_reads + writes)
        assert board.link.retries > 0
        assert board.link.read(Space.HOST, 0, 3072) == b"".join(blocks)


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_start_whose_answer_is_missed_happens_once(device, line, comes_late):
    seen = []

    def miss_each_first_answer(answer):
        if answer not in seen[-1:] and len(seen) % 2 == 0:
            seen.append(answer)
            return b""
        seen.append(answer)
        return (seen[-3] if comes_late and len(seen) > 2 else b"") + answer

    line.up = miss_each_first_answer
    assert swaps(device)
    assert len(seen) > 20


def test_a_dead_line_is_an_error_and_the_next_run_starts_afresh(device, line):
    assert swaps(device)
    line.up = lambda answer: b""
    with pytest.raises(systolica.MachineError, match="does not answer, in 16 tries"):
        swaps(device)
    with pytest.raises(systolica.Error, match="load it with `systolica build --program`"):
        swaps(device)
    line.up = bytes
    assert swaps(device)


@pytest.mark.parametrize("after", range(5))
def test_a_board_that_loses_its_state_gives_no_wrong_result(device, line, after):
    assert swaps(device)
    requests = []

    def power_cycle(request):
        if len(requests) == after:
            line.board.close()
            line.board.open()
        requests.append(request)
        return request

    line.down = power_cycle
    if after == 4:  # The results are being fetched. Before that, the run begins again.
        with pytest.raises(systolica.MachineError, match="was reset or closed"):
            swaps(device)
    assert swaps(device)
    assert len(requests) > after + 5


def test_each_memory_whose_results_were_left_on_a_closed_board_is_refused():
    program = assemble(".memory size=256\nwrite_host_memory host=200, size=8", BOARD.config)
    memories = program.memory(), program.memory()
    backend = BoardBackend(URL, BOARD.config, Options())
    for memory in memories:
        backend.run(program, program.steps[0], memory)
        backend.close()
    for memory in memories:
        with pytest.raises(systolica.MachineError, match="has lost the results so far"):
            backend.run(program, program.steps[0], memory)
    backend.close()


def test_a_fault_is_reported_and_cleared(device):
    program = assemble(SWAP, BOARD.config)
    program = dataclasses.replace(program, image=b"\xff" * len(program.image))
    with pytest.raises(FaultError, match="instruction 0: illegal"):
        device.run(program, X)
    assert swaps(device)


def test_what_does_not_suit_the_board_is_named(tmp_path):
    large = assemble(".memory size=64 weights=40000\nhalt", BOARD.config)
    backend = BoardBackend(URL, BOARD.config, Options())
    backend.start().connection.facts[Fact.WEIGHT_BYTES] = 32_768  # As with block RAM.
    with pytest.raises(systolica.Error, match=r"40,000 bytes of weight memory.* has 32,768"):
        backend.run(large, large.steps[0], large.memory())
    backend.close()
    with pytest.raises(systolica.Error, match=r"with the config ulx3s-25f \(lanes = 1, not 4"):
        systolica.Device("tiny", URL).matmul([[1]], [[1]])
    with pytest.raises(systolica.Error, match=r"cannot open .*ttyUSB9"):
        systolica.Device("tiny", str(tmp_path / "ttyUSB9")).matmul([[1]], [[1]])


def test_a_port_that_can_is_asked_to_pass_answers_on_at_once(device, line):
    asked = []
    line.set_low_latency_mode = asked.append
    assert swaps(device)
    assert asked == [True]


def test_a_terminal_device_serves_as_well(monkeypatch):
    monkeypatch.setattr(link, "ATTEMPTS", 200)  # A busy machine makes the simulator late.
    (ours, theirs), board = os.openpty(), protocol_simulated.Serial(URL)
    done = threading.Event()

    def relay():
        while not done.is_set():
            if select.select([ours], [], [], 0.05)[0]:
                board.write(os.read(ours, 4096))
                os.write(ours, board.read(board.in_waiting))

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        with systolica.Device(BOARD.config, os.ttyname(theirs)) as device:
            assert swaps(device)
    finally:
        done.set()
        thread.join(10)
        os.close(ours)
        os.close(theirs)
        board.close()


def test_a_board_of_another_version_is_refused(device, monkeypatch):
    program = assemble(SWAP, BOARD.config)
    with another_version(monkeypatch), pytest.raises(systolica.Error, match="another version"):
        device.run(program, X)
    assert swaps(device)


def test_a_forked_process_gets_a_simulated_board_of_its_own(device):
    assert swaps(device)
    assert in_fork(lambda: swaps(device))
    assert swaps(device)


def test_a_new_process_finds_the_weights_there_but_not_after_a_power_cycle(line, monkeypatch):
    port = line(URL)
    monkeypatch.setattr(connection, "_open", lambda url: port)
    monkeypatch.setattr(connection.Connection, "close", lambda self: None)
    weights = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    row = np.ones((1, 64), np.int8)

    def sent():
        line.sent = 0
        product = systolica.Device(backend=URL).matmul(row, weights).outputs[0]
        assert np.array_equal(product, row.astype(int) @ weights)
        return line.sent

    assert sent() > weights.size > 4 * sent()
    port.close()
    port.open()
    assert sent() > weights.size
    port.close()


def test_commands_learn_the_config_from_the_board(tmp_path, capsys):
    source, program = tmp_path / "swap.s", tmp_path / "swap.program"
    source.write_text(SWAP)
    assert main(["profile", str(source), "--backend", URL]) == 0
    assert "4×4" in capsys.readouterr().out
    assert main(["asm", str(source), "-o", str(program), "--config", "tiny"]) == 0
    for arguments in [str(program)], [str(demo.MODEL), "--config", "tiny"]:
        assert main(["run", *arguments, "--backend", URL]) == 2
        assert "was built with the config ulx3s-25f (lanes = 1, not 4" in capsys.readouterr().err


def test_a_bitstream_of_the_first_release_is_told_apart(line):
    def down(request):
        """That release answered a read of one word as this one does, but at its own rate."""
        return request if line.board.baudrate == FIRST_RELEASE_BAUD else b""

    line.down = down
    with pytest.raises(systolica.Error, match=r"earlier release.*build and load it anew"):
        systolica.Device(backend=URL)
