"""Opens a board's serial port, and learns from the board what it is."""

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Self

import serial

from systolica import forks
from systolica.errors import Error, MachineError
from systolica.isa import link
from systolica.isa.config import PRESETS, Config
from systolica.isa.link import WORD_BYTES, Fact, MemoryTest, Operation, Space
from systolica.isa.program import hardware_differences
from systolica.isa.registers import Register, fingerprint
from systolica.sim.board.serial_link import TIMEOUT_SECONDS, Link, Request, SilenceError
from systolica.sim.board.shortcut import ShortcutLink

serial.protocol_handler_packages.append("systolica.sim.board")  # For protocol_simulated.py.
_BUILD_ANEW = "build and load it anew, with `systolica build --program`"
_MEMORY_FAULTS: dict[int, str] = {
    MemoryTest.RUNNING: "the test never ends, so the memory's clock or controller does not run",
    MemoryTest.DATA_LINES: "words read back wrong",
    MemoryTest.ADDRESS_LINES: "different addresses reach the same word",
    MemoryTest.MASK_LINES: "a write of one byte changes another, or none",
}
_TEST_POLLS = 50
"""A round trip takes 0.1 ms at the very least, and the memory's test 0.3 ms."""


class Connection:
    """An open port with a board of this version at its other end. Close it, or use ``with``."""

    link: Link
    facts: dict[Fact, int]
    config: Config
    """That of the board's core."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.port = _open(url)
        self.link = ShortcutLink(self.port)
        with closing_on_error(url, self.close):
            self._greet()
            self._identify()

    def _greet(self) -> None:
        try:
            self.link.greet()
        except SilenceError as error:
            if self._answers_as_first_release():
                raise Error(
                    f"the board on {self.url} has a bitstream of an earlier release, "
                    f"with a link of 1 Mbaud: {_BUILD_ANEW}"
                ) from None
            raise Error(f"{error}: load it with `systolica build --program`") from None

    def _answers_as_first_release(self) -> bool:
        """Its link was slower, but a read of one word looked the same."""
        self.port.baudrate = link.FIRST_RELEASE_BAUD
        try:
            self.link.exchange([[Request(Operation.READ, Space.FACTS, 0, WORD_BYTES)]], attempts=2)
        except SilenceError:
            return False
        return True

    def _identify(self) -> None:
        """Read the facts and the config. The core's fingerprint proves them understood."""
        words = self._words(Space.FACTS, 0, len(Fact) + link.CONFIG_WORDS)
        (theirs,) = self._words(Space.REGISTERS, Register.FINGERPRINT, 1)
        self.facts = dict(zip(Fact, words, strict=False))
        with contextlib.suppress(Error):  # Another version's words may be no config at all.
            self.config = link.config_from_words(words[len(Fact) :])
            if self.facts[Fact.PROTOCOL] == link.PROTOCOL and theirs == fingerprint(self.config):
                return
        raise Error(
            f"the board on {self.url} was built by another version of Systolica: {_BUILD_ANEW}"
        )

    def _words(self, space: Space, offset: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self.link.read(space, offset, count * WORD_BYTES))

    def require_config(self, config: Config) -> None:
        """Refuse a config that is not the board's."""
        if differences := hardware_differences(self.config, config):
            presets = [name for name, preset in PRESETS.items() if preset.hardware == self.config]
            theirs = f"the config {presets[0]}" if presets else "another config"
            raise Error(
                f"the board on {self.url} was built with {theirs} ({differences}). Give no "
                "config, so that the board's own is used, and compile a program again for it"
            )

    def require_working_memory(self) -> None:
        """Wait for the test that the board gives its memory as it starts, and report a failure."""
        for _ in range(_TEST_POLLS):
            lines, verdict = divmod(self.facts[Fact.MEMORY_TEST], 2**link.VERDICT_BITS)
            if verdict != MemoryTest.RUNNING:
                break
            (result,) = self._words(Space.FACTS, Fact.MEMORY_TEST * WORD_BYTES, 1)
            self.facts[Fact.MEMORY_TEST] = result
        if verdict == MemoryTest.PASSED:
            return
        problem = _MEMORY_FAULTS.get(verdict, f"its verdict is {verdict}")
        if verdict == MemoryTest.DATA_LINES:
            names = [f"DQ{line}" for line in range(lines.bit_length()) if lines >> line & 1]
            problem += f" on {', '.join(names)}"
        raise MachineError(f"the memory of the board on {self.url} fails its own test: {problem}")

    def close(self) -> None:
        """Close the port."""
        self.port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextlib.contextmanager
def closing_on_error(url: str, close: Callable[[], None]) -> Iterator[None]:
    """After any error, Ctrl-C included, nothing is known of a board's state: ``close`` its port."""
    try:
        yield
    except BaseException as error:
        close()
        if isinstance(error, OSError):
            raise MachineError(f"lost the board on {url}: {error}") from None
        raise


def _open(url: str) -> serial.Serial:
    try:
        port = serial.serial_for_url(
            url, link.BAUD, timeout=TIMEOUT_SECONDS, exclusive=True, do_not_open=True
        )
        # RFC 2217 has no timeout for writing, and the other network ports need none.
        port.write_timeout = None if "://" in url else 10 * TIMEOUT_SECONDS
        port.open()
        forks.keep_private(port)
    except (OSError, ValueError) as error:
        raise Error(f"cannot open {url}: {error}") from None
    # An FTDI chip holds a short answer back for 16 ms. Only Linux can make that 1 ms.
    with contextlib.suppress(AttributeError, NotImplementedError, ValueError):
        port.set_low_latency_mode(True)
    return port
