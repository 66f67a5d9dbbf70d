"""What travels between host and board. The golden model is the core, so these tests are quick."""

import zlib

import numpy as np
import pytest

import systolica
from systolica import demo
from systolica.api import runner
from systolica.isa.assembly import assemble
from systolica.isa.link import Space
from systolica.sim.board.memories import CHECKSUM_BYTES, HostMemory, WeightMemory
from systolica.sim.golden.model import GoldenBackend

MEMORY_BYTES = 1 << 21


class GoldenBoard:
    """A back end, and the link to its memories, which start as noise."""

    def __init__(self):
        rng = np.random.default_rng(0)
        spaces = Space.HOST, Space.WEIGHTS
        self.memory = {space: rng.integers(256, size=MEMORY_BYTES, dtype="u1") for space in spaces}
        self.host, self.core = HostMemory(self), GoldenBackend()
        self.sent = self.fetched = 0

    def read_spans(self, space, spans, progress=None):
        self.fetched += sum(map(len, spans))
        return b"".join(self.memory[space][span.start : span.stop].tobytes() for span in spans)

    def write_spans(self, space, spans, source, progress=None):
        for span in spans:
            assert span.start % 4 == span.stop % 4 == 0
            self.memory[space][span.start : span.stop] = list(source[span.start : span.stop])
            self.sent += len(span)

    def checksums(self, space, spans, progress=None):
        return [zlib.crc32(self.memory[space][span.start : span.stop]) for span in spans]

    def run(self, program, step, memory):
        self.host.before_run(program, step, memory)
        measured = self.core.run(program, step, self.memory[Space.HOST][: len(memory)])
        self.host.after_run(program, memory)
        return measured


def device_on(board, config="default"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "open_backend", lambda *_, **__: board)
        return systolica.Device(config, "simulated://golden")


def test_weights_are_sent_only_where_the_memory_differs():
    board, rng = GoldenBoard(), np.random.default_rng(1)
    weights = rng.bytes(5 * CHECKSUM_BYTES + 7)
    other = weights[:-1] + bytes([weights[-1] ^ 1])

    def sent_by_a_new_process(weights):
        board.sent = 0
        WeightMemory(board).load(weights)
        assert board.memory[Space.WEIGHTS][: len(weights)].tobytes() == weights
        return board.sent

    assert sent_by_a_new_process(weights) == len(weights) + 1
    assert sent_by_a_new_process(weights) == 0
    assert sent_by_a_new_process(other) == 8
    board.memory[Space.WEIGHTS][CHECKSUM_BYTES + 5] ^= 0x10
    assert sent_by_a_new_process(other) == CHECKSUM_BYTES


def test_a_load_that_broke_off_goes_on_where_it_was(monkeypatch):
    board, rng = GoldenBoard(), np.random.default_rng(1)
    first, second = rng.bytes(4 * CHECKSUM_BYTES), rng.bytes(4 * CHECKSUM_BYTES)
    memory, write = WeightMemory(board), board.write_spans

    def interrupted(space, spans, source, progress):
        write(space, [spans[0], spans[1][:100]], source)
        raise KeyboardInterrupt

    memory.load(first)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(board, "write_spans", interrupted)
        memory.load(second)
    board.sent = 0
    memory.load(first)
    assert board.sent == 2 * CHECKSUM_BYTES
    assert board.memory[Space.WEIGHTS][: len(first)].tobytes() == first


def test_a_memory_that_forgets_is_named(monkeypatch):
    board = GoldenBoard()
    monkeypatch.setattr(board, "write_spans", lambda *_: None)
    with pytest.raises(systolica.MachineError, match=r"weights memory does not keep .* 0 to 7"):
        WeightMemory(board).load(b"weights!")


def test_spilled_tensors_do_not_travel():
    config = systolica.Config(rows=4, cols=4, buffer_bytes=4096)
    program, board = systolica.compile(demo.MODEL, config), GoldenBoard()
    device, golden = device_on(board, config), systolica.Device(config, "golden")
    for digit in np.load(demo.DIGITS)[:3]:
        board.sent = board.fetched = 0
        outputs = device.run(program, digit).outputs
        assert np.array_equal(outputs, golden.run(program, digit).outputs)
    assert 0 < board.sent <= digit.size
    assert board.fetched == 12


def test_scratch_that_is_read_before_it_is_written_starts_as_zeros_in_every_run():
    source = """
    .input  x shape=[8]
    .output y shape=[8]
    .memory size=4096
    read_host_memory  host=1001, buffer=0, size=2, count=4, host_step=3
    read_host_memory  host=x, buffer=8, size=8
    write_host_memory buffer=0, host=y, size=8
    write_host_memory buffer=8, host=1001, size=8
    """
    device = device_on(GoldenBoard())
    program = assemble(source, device.config)
    for _ in range(2):
        assert not device.run(program, np.arange(1, 9, dtype=np.int8)).outputs[0].any()
