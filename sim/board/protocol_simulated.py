"""The serial port ``simulated://BOARD``: that board's whole design in Verilator, pin by pin.

pyserial finds this module by its name. Only the PLLs are left out, and the line is faster. An
SDRAM is a model that holds the design to the chip's data sheet. Two options may follow the name:

- ``?pins`` sends even large loads through the serial pins.
- ``?stuck=dq3`` holds a line of the SDRAM low, and ``?stuck=dq3:1`` high.
"""

import importlib.metadata
import re
import shutil
import struct
import subprocess
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import serial

from systolica import extras, forks, processes
from systolica.errors import Error
from systolica.gen.fpga.boards import CHIP_CLOCK_DEGREES, Board, find_board
from systolica.isa.link import OFFSET_BITS, Fact, Space
from systolica.sim.rtl import builds, toolchain, verilator
from systolica.sim.settings import SERIAL_BIT_CYCLES

HARNESS = Path(__file__).with_name("board_harness.cpp")
CHIP = HARNESS.with_name("sdram_chip.h")
SDRAM_LINES = {"dq": 16, "a": 13, "ba": 2, "dm": 2}
"""The lines that can be stuck: how many of each name there are."""
_SYSTEM_MODULE = "systolica.sim.board.system"
_HEADER = struct.Struct("=III")
_SIZE = struct.Struct("=I")


def design_key(board: Board) -> list[str | Path]:
    """Everything on which the simulator of a board depends, but its harness."""
    key = [repr(board.facts), CHIP, *builds.design_key(board.config, _SYSTEM_MODULE)]
    if board.sdram_mhz:
        with extras.needs("fpga", "A board with SDRAM"):
            key += map(importlib.metadata.version, ["litedram", "litex", "migen"])
    return key


def defines(board: Board) -> list[str]:
    """What the harness must know of a board."""
    values = {"DIVISOR": SERIAL_BIT_CYCLES}
    if board.sdram_mhz:
        values["CORE_HZ"] = board.facts[Fact.CLOCK_HZ]
        values["SDRAM_HZ"] = board.facts[Fact.MEMORY_CLOCK_HZ]
        values["CHIP_CLOCK_DEGREES"] = CHIP_CLOCK_DEGREES
    return [f"-D{name}={value}" for name, value in values.items()]


class Serial(serial.SerialBase):
    """Simulated time passes only in ``write``, until the board has said all that it will."""

    has_shortcut: bool
    """Whether large transfers may use ``preload`` and ``peek``."""

    def simulator(self) -> Path:
        """The executable, from the cache if it is there."""

        def write(folder: Path) -> None:
            processes.run_module(_SYSTEM_MODULE, [self._name], folder=folder, name="Amaranth")
            shutil.copy(CHIP, folder)

        board = find_board(self._name)
        title = "Building the board's simulator"
        return verilator.compile_design(
            write, design_key(board), HARNESS, defines(board), verilator.FLAT_FLAGS, title
        )

    def open(self) -> None:
        """Power the board on, with random state."""
        self._name, _, option = str(self.port).partition("://")[2].partition("?")
        has_sdram = bool(find_board(self._name).sdram_mhz)
        self.has_shortcut = has_sdram and not option
        self._arguments = ["+verilator+rand+reset+2", "+verilator+seed+1"]
        if option not in ("", "pins"):
            self._arguments.append(_stuck_line(option, has_sdram))
        self._received = bytearray()
        toolchain.with_repair("verilator", self._launch)
        self.is_open = True

    def _launch(self) -> None:
        command = [str(self.simulator()), *self._arguments]
        # A busy harness would not notice for minutes that this process is gone.
        with ExitStack() as running:
            group = running.enter_context(processes.guarded_group())
            self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, process_group=group)
            running.callback(_stop, self._process)
            self._stop = forks.finalize(self, running.pop_all().close)
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._answers = self._process.stdout
        forks.keep_private(self._requests, self._answers)
        try:
            self._exchange("s", b"")
        except OSError as error:
            self._stop()
            raise Error(f"the board's simulator does not start: {error}") from None

    def close(self) -> None:
        """Power the board off."""
        if self.is_open:
            self.is_open = False
            self._stop()

    def write(self, data: Any) -> int:
        """Send bytes to the board."""
        self._received += self._exchange("s", data)
        return len(data)

    def preload(self, space: Space, offset: int, data: bytes) -> None:
        """Put bytes straight into the SDRAM, in no simulated time."""
        self._exchange("w", data, _address(space, offset))

    def peek(self, space: Space, offset: int, size: int) -> bytes:
        """Take bytes straight from the SDRAM."""
        return self._exchange("r", _SIZE.pack(size), _address(space, offset))

    def _exchange(self, letter: str, data: bytes, address: int = 0) -> bytes:
        """Send the harness a message, and return the bytes of its answer."""
        self._requests.write(_HEADER.pack(ord(letter), address, len(data)) + data)
        self._requests.flush()
        header = self._answers.read(_HEADER.size)
        if not header:
            raise serial.SerialException("its simulator has ended")
        kind, _, size = _HEADER.unpack(header)
        answer = self._answers.read(size)
        if kind == ord("!"):
            raise serial.SerialException(f"the SDRAM's data sheet is broken: {answer.decode()}")
        return answer

    @property
    def in_waiting(self) -> int:
        """Bytes that have come and not been read."""
        return len(self._received)

    def read(self, size: int = 1) -> bytes:
        """Up to ``size`` of those bytes. To wait would bring no more."""
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def _reconfigure_port(self) -> None:
        pass


def _address(space: Space, offset: int) -> int:
    return (space is Space.WEIGHTS) << OFFSET_BITS | offset


def _stuck_line(option: str, has_sdram: bool) -> str:
    """The harness's argument for an option such as ``stuck=dq3:1``."""
    found = re.fullmatch(r"stuck=([a-z]+)([0-9]{1,2})(?::([01]))?", option)
    if not (has_sdram and found and int(found[2]) < SDRAM_LINES.get(found[1], 0)):
        lines = ", ".join(f"{name}0 to {name}{count - 1}" for name, count in SDRAM_LINES.items())
        raise Error(
            f"unknown option {option!r} of a simulated board: there is 'pins', and with an SDRAM "
            f"'stuck=LINE' or 'stuck=LINE:1', for {lines}"
        )
    return f"+stuck={found[1]}:{found[2]}:{found[3] or 0}"


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.communicate()
