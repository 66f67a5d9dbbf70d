"""Examines a board: its link, its memory and its core, in that order, until one fails."""

import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from serial.tools import list_ports

import systolica
from systolica import demo
from systolica.api import models
from systolica.api.device import Device
from systolica.errors import Error, MachineError
from systolica.isa.config import KIB, Config
from systolica.isa.link import BAUD, WORD_BYTES, Fact, Operation, Space
from systolica.isa.registers import Register
from systolica.progress import stage
from systolica.sim.backends import canonical, is_board, is_port
from systolica.sim.board.connection import Connection
from systolica.sim.board.serial_link import Request

MOST_LOST = 0.02
"""The share of its requests that a sound link may lose. It should lose none."""
TIMED_ROUND_TRIPS = 20
TIMED_BYTES = 256 * KIB
PATCH_BYTES = 64
"""The memory is tried in patches of this size."""
_PATH = re.compile(r"[^\s'\"]*[/\\][^\s'\"]*[^\s'\":,]")


@dataclass
class Examination:
    """What was found, as rows of a name and a text. A part that was not reached has none."""

    port: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    failed: str | None = None
    """The part that failed, if any."""
    config: Config | None = None

    def report(self) -> str:
        """The text for the project's maintainers. It names no path, port, machine or user."""
        text = "".join(f"{name}: {text}\n" for name, text in self.rows)
        # The system's messages quote a port as Python does.
        for port in self.port, repr(self.port)[1:-1]:
            text = text.replace(port, "PORT")
        return _PATH.sub("PATH", text) + (f"\n{self.config.to_toml()}" if self.config else "")


def examine(backend: str) -> Examination:
    """Test the board on the port ``backend``. This overwrites what its memories hold."""
    url = canonical(backend)
    if not is_port(url):
        raise Error(
            f"only a board can be examined, on a serial port such as /dev/ttyUSB0: got {backend!r}"
        )
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    found = Examination(url, [("Systolica", f"{systolica.__version__} on {system}")])
    found.rows.append(("Port", _describe_port(url)))

    def passes(part: str, test: Callable[[], str]) -> bool:
        try:
            with stage(f"Testing the {part.lower()}"):
                found.rows.append((part, f"passed: {test()}"))
        except (Error, OSError) as error:
            found.rows.append((part, f"FAILED: {error}"))
            found.failed = part.lower()
        return not found.failed

    def link() -> str:
        with Connection(url) as board:
            found.config = board.config
            found.rows += _describe_board(board)
            return _test_link(board)

    def memory() -> str:
        with Connection(url) as board:
            return _test_memory(board)

    if passes("Link", link) and passes("Memory", memory):
        passes("Core", lambda: _test_core(Device(found.config, url)))
    return found


def _describe_port(url: str) -> str:
    """Its kind. A USB chip's name and serial number are the owner's, so only its type is given."""
    if not is_board(url):
        return "a simulated board"
    for port in list_ports.comports():
        if port.vid is not None and port.device == os.path.realpath(url):
            return f"USB {port.vid:04x}:{port.pid:04x}"
    return "not a USB serial chip"


def _describe_board(board: Connection) -> list[tuple[str, str]]:
    facts = board.facts
    memory_clock = facts[Fact.MEMORY_CLOCK_HZ]
    kind = f"SDRAM at {memory_clock / 1e6:g} MHz" if memory_clock else "block RAM"
    sizes = f"{facts[Fact.HOST_BYTES]:,} bytes of host, {facts[Fact.WEIGHT_BYTES]:,} of weights"
    return [
        ("Machine", f"{board.config.array_name} at {facts[Fact.CLOCK_HZ] / 1e6:g} MHz"),
        ("Memories", f"{kind}: {sizes}"),
    ]


def _test_link(board: Connection) -> str:
    """Send every byte value to a register and back, and time a real line. No memory takes part."""
    link = board.link
    words = [bytes(range(first, first + WORD_BYTES)) for first in range(0, 256, WORD_BYTES)]
    place = Space.REGISTERS, Register.TRACE_INDEX
    back = Request(Operation.READ, *place, WORD_BYTES)
    if link.exchange([[Request.writing(*place, word), back] for word in words]) != words:
        raise MachineError("a register does not keep what is written to it")
    speed = ""
    if is_board(board.url):
        start = time.perf_counter()
        for _ in range(TIMED_ROUND_TRIPS):
            link.exchange([[back]])
        middle = time.perf_counter()
        link.read(Space.FACTS, 0, TIMED_BYTES)
        rate = TIMED_BYTES / (time.perf_counter() - middle)
        round_trip = (middle - start) / TIMED_ROUND_TRIPS
        speed = f"; {rate / 1e3:,.0f} KB a second; {round_trip * 1e3:.1f} ms for a round trip"
    lost = f"{link.retries:,} of {link.requests:,} requests lost at {BAUD / 1e6:g} Mbaud{speed}"
    if link.retries > MOST_LOST * link.requests:
        raise MachineError(f"{lost}. Try another cable or USB port")
    return lost


def _test_memory(board: Connection) -> str:
    """Write patches whose addresses differ in each single bit, and read them back after the last.

    A broken address line then makes one patch overwrite another. The second pass inverts the
    first one's bits, so that each is tried as 0 and as 1.
    """
    board.require_working_memory()
    sizes = {Space.HOST: Fact.HOST_BYTES, Space.WEIGHTS: Fact.WEIGHT_BYTES}
    places = [(space, at) for space, size in sizes.items() for at in _patches(board.facts[size])]
    random = np.random.default_rng(0).integers(256, size=(len(places), PATCH_BYTES), dtype=np.uint8)
    for written in random, ~random:
        pairs = list(zip(places, written, strict=True))
        board.link.exchange([[Request.writing(*place, patch.tobytes())] for place, patch in pairs])
        reads = [[Request(Operation.READ, *place, PATCH_BYTES)] for place in places]
        for ((space, start), patch), read in zip(pairs, board.link.exchange(reads), strict=True):
            if len(wrong := np.flatnonzero(patch != np.frombuffer(read, np.uint8))):
                at = wrong[0]
                raise MachineError(
                    f"byte {start + at:#x} of {space.name.lower()} reads {read[at]:#04x} "
                    f"after a write of {patch[at]:#04x}"
                )
    own = "the board's own test, and " if board.facts[Fact.MEMORY_CLOCK_HZ] else ""
    return f"{own}{len(places)} patches that try each address and data bit"


def _patches(size: int) -> list[int]:
    """The starts of patches in a memory of ``size`` bytes: 0, each power of two, and the last."""
    powers = [1 << bit for bit in range(size.bit_length())]
    last = size - PATCH_BYTES
    return [0, *(start for start in powers if PATCH_BYTES <= start <= last - PATCH_BYTES), last]


def _test_core(device: Device) -> str:
    with device:
        return f"{_test_array(device)}; {_test_network(device)}"


def _test_array(device: Device) -> str:
    """Multiply random matrices, which takes every cell."""
    config = device.config
    rng = np.random.default_rng(0)
    left = rng.integers(-128, 128, (16, 2 * config.rows), np.int8)
    right = rng.integers(-128, 128, (2 * config.rows, 2 * config.cols), np.int8)
    wrong = device.matmul(left, right).outputs[0] != left.astype(np.int32) @ right
    if wrong.any():
        columns = np.unique(np.flatnonzero(wrong.any(axis=0)) % config.cols)
        raise MachineError(f"a matrix product is wrong in the array's columns {columns}")
    return "a matrix product is exact"


def _test_network(device: Device) -> str:
    """Run the demo's network, for the other units."""
    try:
        program = models.compile(demo.MODEL, device.config)
    except Error:
        return "no CNN was tried, since the config lacks a feature that the demo's needs"
    digit = np.load(demo.DIGITS)[0]
    result = device.run(program, digit)
    expected = Device(device.config, "golden").run(program, digit)
    if not np.array_equal(result.outputs, expected.outputs):
        raise MachineError("a small CNN gives other outputs than the golden model")
    return f"so is a small CNN, in {result.cycles:,} cycles"
