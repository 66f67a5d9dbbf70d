"""The back end for a board at the other end of a serial port."""

import contextlib
import os
import weakref

from systolica.errors import Error, MachineError
from systolica.isa.config import Config
from systolica.isa.link import Fact
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.sim.backend import Measurements
from systolica.sim.board.connection import Connection, closing_on_error
from systolica.sim.board.memories import HostMemory, WeightMemory
from systolica.sim.board.registers import LinkDriver
from systolica.sim.board.serial_link import ResetError
from systolica.sim.settings import Options


class OpenBoard:
    """A board whose memory works, and whose core has stopped whatever it ran."""

    def __init__(self, connection: Connection) -> None:
        connection.require_working_memory()
        self.connection = connection
        self.driver = LinkDriver(connection.link, connection.config)
        self.driver.reset()
        self.weights = WeightMemory(connection.link)
        self.host = HostMemory(connection.link)

    def run(
        self, program: Program, step: DeviceStep, memory: Memory, options: Options
    ) -> Measurements:
        """Load what the board lacks, run ``step``, and fetch what the host uses of its results."""
        self.weights.load(program.weights)
        self.host.before_run(program, step, memory)
        self.driver.tracing = program.language is None  # Generating text needs only the counters.
        measured = self.driver.run(
            program, step, memory, progress=options.progress, cycle_limit=options.cycle_limit
        )
        self.host.after_run(program, memory)
        return measured


class BoardBackend:
    """A board that ``systolica build`` made. The port opens with the first run, and stays open."""

    def __init__(self, url: str, config: Config, options: Options) -> None:
        self._url = url
        self._config = config
        self._options = options
        self._owner = os.getpid()
        self._connection: Connection | None = None
        self._board: OpenBoard | None = None
        self._spoiled = weakref.WeakValueDictionary[int, Memory]()
        """By their ids, the memories that lack bytes which only the board had when it was lost."""

    def start(self) -> OpenBoard:
        """Open the port, check the board's config and memory, and stop whatever it runs."""
        if self._owner != os.getpid():
            # This is a copy in a forked process, and the connection is still the parent's.
            self._owner = os.getpid()
            self._forget_board()
        if self._board is None:
            with closing_on_error(self._url, self.close):
                self._connection = Connection(self._url)
                self._connection.require_config(self._config)
                self._board = OpenBoard(self._connection)
        return self._board

    def run(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        """Run ``step``. A fault raises :class:`FaultError`.

        Of what it writes, ``memory`` gets only the tensors that the host uses. The rest stays on
        the board, where later runs with the same ``memory`` find it.
        """
        with contextlib.suppress(ResetError):
            return self._run(program, step, memory)
        # The board has been switched off or loaded again since it was opened. Begin afresh.
        return self._run(program, step, memory)

    def _run(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        board = self.start()
        if id(memory) in self._spoiled:
            raise MachineError(
                f"the board on {self._url} was reset or closed, and has lost the results so far"
            )
        _require_room(board.connection.facts, len(memory), len(program.weights))
        with closing_on_error(self._url, self.close):
            return board.run(program, step, memory, self._options)

    def _forget_board(self) -> None:
        if self._board and (owner := self._board.host.incomplete_owner) is not None:
            self._spoiled[id(owner)] = owner
        self._board = None

    def close(self) -> None:
        """Close the port."""
        self._forget_board()
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()


def _require_room(facts: dict[Fact, int], host: int, weights: int) -> None:
    needs = {"host": (host, facts[Fact.HOST_BYTES]), "weight": (weights, facts[Fact.WEIGHT_BYTES])}
    if lacking := [
        f"{needed:,} bytes of {name} memory, and the board has {there:,}"
        for name, (needed, there) in needs.items()
        if needed > there
    ]:
        raise Error(f"the program does not fit the board: it needs {'; '.join(lacking)}")
