"""The host's end of the serial link. :mod:`systolica.isa.link` gives the protocol.

A USB serial chip holds a short answer back until its *latency timer* ends: after 16 ms, unless the
driver shortens that. A KiB takes 3.4 ms on the line, so a host that waited for each answer would
use a sixth of the line's rate. Instead it keeps a *window* of requests under way. Answers come in
order, so one that is skipped is known to be lost, and only that request is sent again.
"""

import re
import struct
import time
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import serial

from systolica.errors import MachineError
from systolica.isa.link import (
    COMMAND_FIELDS,
    ESCAPE,
    ESCAPE_MASK,
    FLAG,
    INBOX_WORDS,
    MAX_WORDS,
    OFFSET_BITS,
    WORD_BYTES,
    Operation,
    Space,
)
from systolica.progress import Progress

TIMEOUT_SECONDS = 0.25
"""For the next answer. The longest request and a USB chip's delay take a tenth of this."""
ATTEMPTS = 16
BLOCK_BYTES = MAX_WORDS * WORD_BYTES
WINDOW_BYTES = 32 * BLOCK_BYTES
"""Under way at once: a tenth of a second on the line."""
WINDOW_REQUESTS = INBOX_WORDS // 4
"""Likewise. Reads wait in the board's inbox with two words each, so they fill half of it."""
_GREETED = 1 << sum(COMMAND_FIELDS.values()) - 1
_FLAG = bytes([FLAG])
_ESCAPE = bytes([ESCAPE])
_SPECIAL = re.compile(b"[%s]" % re.escape(_FLAG + _ESCAPE))
_ESCAPED = re.compile(re.escape(_ESCAPE) + b"(.)", re.DOTALL)


def frame(body: bytes) -> bytes:
    """``body`` and its checksum, as they travel. The body ``01 7E`` starts ``7E 01 7D 5E``."""
    body += struct.pack("<I", zlib.crc32(body))
    escaped = _SPECIAL.sub(lambda found: bytes([ESCAPE, ord(found[0]) ^ ESCAPE_MASK]), body)
    return _FLAG + escaped + _FLAG


def unframe(between_flags: bytes) -> bytes:
    """The body of a frame, or nothing if it is damaged."""
    plain = _ESCAPED.sub(lambda found: bytes([ord(found[1]) ^ ESCAPE_MASK]), between_flags)
    body = plain[:-WORD_BYTES]
    checksum = plain[-WORD_BYTES:]
    return body if checksum == struct.pack("<I", zlib.crc32(body)) else b""


class SilenceError(MachineError):
    """The board does not answer."""


class ResetError(MachineError):
    """The board has been reset since it was greeted, so its memories are lost."""


class Request(NamedTuple):
    """An operation on ``size`` bytes, which are whole words."""

    operation: Operation
    space: Space
    offset: int
    size: int
    data: bytes = b""

    @classmethod
    def writing(cls, space: Space, offset: int, data: bytes) -> "Request":
        """The request that puts ``data`` at ``offset``."""
        return cls(Operation.WRITE, space, offset, len(data), data)

    @property
    def answer_bytes(self) -> int:
        """What follows the echo in its answer."""
        return {Operation.READ: self.size, Operation.CHECKSUM: WORD_BYTES}.get(self.operation, 0)

    @property
    def line_bytes(self) -> int:
        """The data that travel for it, either way."""
        return len(self.data) + self.answer_bytes

    def command(self, sequence: int) -> int:
        """Its first word."""
        fields = {"sequence": sequence, "count": self.size // WORD_BYTES}
        fields |= {"operation": self.operation, "greeted": 0}
        command = 0
        for name, bits in reversed(COMMAND_FIELDS.items()):
            command = command << bits | fields[name] % 2**bits
        return command

    def frame(self, command: int) -> bytes:
        """All of it, as it travels."""
        address = self.space << OFFSET_BITS | self.offset
        return frame(struct.pack("<II", command, address) + self.data)


Task = Sequence[Request]
"""Requests that must happen in order. If any is lost, all are sent again."""


class _Flight(NamedTuple):
    """A request that is under way."""

    command: int
    request: Request
    task: int
    last: bool
    """Whether it ends its task."""


def pieces(spans: Sequence[range], size: int) -> list[range]:
    """``spans``, cut into pieces of at most ``size`` bytes."""
    return [span[start : start + size] for span in spans for start in range(0, len(span), size)]


class Link:
    """Reads and writes whole words through a pyserial port."""

    requests: int
    """How many it has made. The last one has this as its sequence number."""
    retries: int
    """How often it had to try again."""

    def __init__(self, port: serial.Serial) -> None:
        self._port = port
        self.requests = 0
        self._greeted = False
        self._unfinished = b""
        """The start of a frame whose end has not come yet."""
        self.retries = 0

    def greet(self) -> None:
        """Come first. Once it is answered, nothing that an earlier host asked for is under way."""
        self.exchange([[Request(Operation.GREET, Space.FACTS, 0, 0)]])
        self._greeted = True

    def read(self, space: Space, offset: int, size: int) -> bytes:
        """``size`` bytes from ``offset``."""
        return self.read_spans(space, [range(offset, offset + size)])

    def read_spans(
        self, space: Space, spans: Sequence[range], progress: Progress | None = None
    ) -> bytes:
        """The bytes of ``spans``, one after another."""
        blocks = pieces(spans, BLOCK_BYTES)
        tasks = [[Request(Operation.READ, space, block.start, len(block))] for block in blocks]
        return b"".join(self.exchange(tasks, progress))

    def write_spans(
        self, space: Space, spans: Sequence[range], source: bytes, progress: Progress | None = None
    ) -> None:
        """Make ``spans`` as they are in ``source``, whose first byte is that of the space."""
        tasks = [
            [Request.writing(space, block.start, source[block.start : block.stop])]
            for block in pieces(spans, BLOCK_BYTES)
        ]
        self.exchange(tasks, progress)

    def checksums(
        self, space: Space, spans: Sequence[range], progress: Progress | None = None
    ) -> list[int]:
        """The board's CRC-32 of each of ``spans``, which have ``MAX_CHECKSUM_WORDS`` at most."""
        tasks = [[Request(Operation.CHECKSUM, space, span.start, len(span))] for span in spans]
        return [int.from_bytes(word, "little") for word in self.exchange(tasks, progress)]

    def write_once(self, request: Request) -> None:
        """Have a write happen exactly once: it is repeated alone, and under one number."""
        flight = _Flight(self._command(request), request, task=0, last=True)
        for _ in range(ATTEMPTS):
            self._port.write(request.frame(flight.command))
            if self._receive([flight]):
                return
            self.retries += 1
        raise self._silence(ATTEMPTS)

    def exchange(
        self, tasks: Sequence[Task], progress: Progress | None = None, attempts: int = 0
    ) -> list[bytes]:
        """Carry out ``tasks`` in any order, maybe twice. Each gives its answers, joined."""
        attempts = attempts or ATTEMPTS
        waiting = deque(range(len(tasks)))
        under_way: deque[_Flight] = deque()
        results: dict[int, bytes] = {}
        failures: Counter[int] = Counter()
        parts: list[bytes] = []  # The answers so far of the oldest task that is under way.
        while waiting or under_way:
            self._fill_window(tasks, waiting, under_way)
            answers = self._receive(under_way)
            # Requests before the last answer are settled. After a silence, all of them are.
            silent = not answers
            while under_way and (answers or silent):
                flight = under_way.popleft()
                if flight.command in answers:
                    parts.append(answers.pop(flight.command))
                if not flight.last:
                    continue
                if len(parts) == len(tasks[flight.task]):
                    results[flight.task] = b"".join(parts)
                else:
                    self.retries += 1
                    failures[flight.task] += 1
                    if failures[flight.task] == attempts:
                        raise self._silence(attempts)
                    waiting.appendleft(flight.task)
                parts = []
            if progress:
                progress(len(results) / len(tasks))
        return [results[task] for task in range(len(tasks))]

    def _fill_window(
        self, tasks: Sequence[Task], waiting: deque[int], under_way: deque[_Flight]
    ) -> None:
        """Send as many of the waiting tasks as the window has room for."""
        frames = []
        load = sum(flight.request.line_bytes for flight in under_way)
        while waiting and load < WINDOW_BYTES and len(under_way) < WINDOW_REQUESTS:
            task = waiting.popleft()
            for number, request in enumerate(tasks[task], 1):
                command = self._command(request)
                under_way.append(_Flight(command, request, task, last=number == len(tasks[task])))
                frames.append(request.frame(command))
                load += request.line_bytes
        if frames:
            self._port.write(b"".join(frames))

    def _command(self, request: Request) -> int:
        self.requests += 1
        return request.command(self.requests)

    def _receive(self, under_way: Sequence[_Flight]) -> dict[int, bytes]:
        """The next answers by their commands, or none in time. Late answers are passed over."""
        sizes = {flight.command: flight.request.answer_bytes for flight in under_way}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        answers: dict[int, bytes] = {}
        while not answers and (received := self._port.read(max(self._port.in_waiting, 1))):
            *frames, self._unfinished = (self._unfinished + received).split(_FLAG)
            for body in filter(None, map(unframe, frames)):
                echo = int.from_bytes(body[:WORD_BYTES], "little")
                command = echo & ~_GREETED
                if len(body) - WORD_BYTES != sizes.get(command):
                    continue
                if self._greeted and not echo & _GREETED:
                    raise ResetError(f"the board on {self._port.name} was reset or loaded again")
                answers[command] = body[WORD_BYTES:]
            if time.monotonic() > deadline:
                break
        return answers

    def _silence(self, attempts: int) -> SilenceError:
        return SilenceError(f"the board on {self._port.name} does not answer, in {attempts} tries")
