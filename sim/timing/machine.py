"""What the processes of the timing model share: the queues, the tiles, the banks and memory."""

from collections.abc import Sequence
from typing import Any

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.config import WINDOW_TAPS, Config
from systolica.isa.instructions import Unit
from systolica.isa.memory import MemorySystem
from systolica.isa.registers import Counter, Fault
from systolica.sim.backend import FaultError
from systolica.sim.timing.banks import Banks
from systolica.sim.timing.events import Log, Waiting
from systolica.sim.timing.shared_memory import SharedMemory

Needs = list[tuple[Log, int]]
"""The events that an instruction waits for."""


class Queue:
    """A unit's instructions, and the cycles at which each passes its stations."""

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self.instructions: list[Any] = []
        self.indices: list[int] = []
        self.needs: list[Needs] = []
        self.dealt = Log()
        self.taken = Log()
        """When it leaves the queue."""
        self.began = Log()
        """When its unit starts to work on it."""
        self.done = Log()

    def offered(self, number: int) -> Waiting:
        """When an instruction has been dealt, is first in the queue, and has its waits over."""
        while len(self.dealt) <= number:
            yield self.dealt
        cycle: int = self.dealt[number] + latencies.DEAL
        for log, index in self.needs[number]:
            while len(log) <= index:
                yield log
            if log[index] + latencies.WAIT > cycle:
                cycle = log[index] + latencies.WAIT
        first: int = self.taken[-1] + 1 + self.lag if number else cycle
        return first if first > cycle else cycle


class Machine:
    """The state of one estimate."""

    def __init__(
        self, code: Sequence[isa.Instruction], config: Config, memory: MemorySystem
    ) -> None:
        self.code = code
        self.config = config
        self.memory = memory
        self.shared = SharedMemory(memory) if memory.shared else None
        self.counts = dict.fromkeys(Counter, 0)
        self.lag = int(config.queue_depth <= latencies.SHORT_QUEUE_DEPTH)
        """Short queues, and the decoder before them, rest for a cycle after each instruction."""
        self.queues = {unit: Queue(self.lag) for unit in Unit}
        self._queues = list(self.queues.values())
        self.tags = Queue(self.lag)
        self.places: list[tuple[Queue | None, Needs]] = []
        """For each instruction, where it is dealt to and what it waits for."""
        for index, instruction in enumerate(code):
            self._place(index, instruction)

        self.pushed = Log()
        self.loaded = Log()
        """When each tile's last row enters the FIFO, and when its first leaves for the array."""
        longest_pass = (config.accumulator_rows + WINDOW_TAPS) * WINDOW_TAPS
        self.banks = Banks(config, longest_pass + cost.sum_latency(config))

    def _place(self, index: int, i: isa.Instruction) -> None:
        needs = []
        for other, wait in zip(self._queues, i.waits, strict=True):
            if wait:
                if wait > len(other.indices):
                    raise FaultError(Fault.IMPOSSIBLE_WAIT, index)
                needs.append((other.done, len(other.indices) - wait))
        queue = None
        if i.unit is not None:
            queue = self._queues[i.unit]
        elif isinstance(i, isa.DebugTag):
            queue = self.tags
        elif isinstance(i, isa.BARRIERS):
            needs = [(each.done, len(each.indices) - 1) for each in self._queues]
            needs.append((self.tags.taken, len(self.tags.indices) - 1))
        self.places.append((queue, needs))
        if queue:
            queue.instructions.append(i)
            queue.indices.append(index)
            queue.needs.append(needs)

    def oldest_unfinished(self) -> int:
        """The index of the first instruction that never finished."""
        return min(index for q in self.queues.values() for index in q.indices[len(q.done) :])
