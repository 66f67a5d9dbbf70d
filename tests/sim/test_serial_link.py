"""The host's end of the link, against a model of a USB serial chip. Its time is not real."""

import struct
from collections import deque

import pytest

from systolica.isa.link import BAUD, FLAG, INBOX_WORDS, Operation, Space
from systolica.sim.board.serial_link import Link, frame, unframe

BYTE_SECONDS = 10 / BAUD
LATENCY_TIMER = 0.016


class Adapter:
    """Each direction carries a byte at a time, and every answer is held for the whole timer."""

    def __init__(self):
        self.now = self.down_free = self.up_free = 0
        self.answers = deque()
        self.most_waiting = 0

    def write(self, data):
        for sent in filter(None, data.split(bytes([FLAG]))):
            (command,) = struct.unpack_from("<I", unframe(sent))
            words = command >> 16 & 0x1FFF if command >> 29 == Operation.READ else 0
            answer = frame(struct.pack("<I", command) + bytes(4 * words))
            self.down_free = max(self.down_free, self.now) + (len(sent) + 2) * BYTE_SECONDS
            self.up_free = max(self.up_free, self.down_free) + len(answer) * BYTE_SECONDS
            self.answers.append((self.up_free + LATENCY_TIMER, answer))
        self.most_waiting = max(self.most_waiting, len(self.answers))

    in_waiting = 0

    def read(self, size):
        self.now, answer = self.answers.popleft()
        return answer


@pytest.mark.parametrize("writing", [True, False])
def test_a_long_transfer_comes_near_the_lines_rate(writing):
    port, data = Adapter(), bytes(range(256)) * 4096
    if writing:
        Link(port).write_spans(Space.WEIGHTS, [range(len(data))], data)
    else:
        Link(port).read(Space.HOST, 0, len(data))
    assert len(data) * BYTE_SECONDS / port.now > 0.97


def test_short_reads_never_overfill_the_boards_inbox():
    port = Adapter()
    Link(port).read_spans(Space.HOST, [range(4)] * 1000)
    assert 100 < port.most_waiting < INBOX_WORDS / 2
