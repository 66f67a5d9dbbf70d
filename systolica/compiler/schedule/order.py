"""Put instructions in the order in which they can start, and give them their waits.

The code generator writes each task's instructions together: read, multiply, activate, write. The
controller deals instructions in order, and stops when a unit's queue is full. In the generator's
order, a read that could start at once would sit behind instructions that cannot.

So this is list scheduling. Dependencies come from the bytes that instructions touch, and durations
from ``cost.py``. A simulation starts each instruction as soon as its dependencies and its unit
allow, and the program is sorted by those start times. For two tasks::

    before: read 1, multiply 1, activate 1, write 1, read 2, multiply 2, activate 2, write 2
    after:  read 1, read 2, multiply 1, multiply 2, activate 1, activate 2, write 1, write 2

Each unit's work falls into *streams*, such as that for convolutions and the rest. A stream keeps
its order, but one may overtake another. So a pool or a layer norm fills the gaps between the
activates of the convolutions around it.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa import waits
from systolica.isa.config import Config
from systolica.isa.instructions import Instruction, Unit

BESIDE_THE_ARRAY = 1.5
"""How much longer vector work takes while the array has the first call on the buffer's banks."""
MARGIN = 3
"""A read that is put off still starts this many times its duration before its data is needed."""
HASTE = 1.1
"""Constants come this much quicker than the mean, since the last are needed before the end."""

Dependencies = list[set[int]]
"""For each instruction, the indices of the earlier ones that it must wait for."""


class Stream(IntEnum):
    """What an instruction serves. A unit keeps the order of a stream's instructions."""

    ARRAY = auto()
    LANES = auto()
    POOLS = auto()
    """Apart from other vector work, so that a copy that the array waits for can overtake them."""
    CONSTANTS = auto()
    """Reads of weights and parameters, which may come long before they are needed."""


class Draft(NamedTuple):
    """An instruction, and what the scheduler knows of it beyond its operands."""

    instruction: Instruction
    layer: int
    stream: Stream = Stream.ARRAY
    table: bytes | None = None
    """The contents of the look-up table that it loads."""


def schedule(drafts: Sequence[Draft], config: Config) -> list[Draft]:
    """The drafts, sorted and with waits. Run in parallel, they do what they did one by one.

    Each ``read_weights`` must stand just before the ``matrix_multiply`` that takes its tiles. It
    stays there, so the Weight FIFO never blocks.
    """
    code = [draft.instruction for draft in drafts]
    streams = [(draft.instruction.unit, draft.stream) for draft in drafts]
    earlier = waits.dependencies(code, streams, config)
    costs = list(cost.cycles_of_each(code, config))
    deadlines = _deadlines(drafts, streams, earlier)
    starts = _starts(drafts, _Heads(code, streams, earlier), deadlines, costs, config)
    earliest = dict(starts)
    _defer_reads(drafts, earlier, starts, costs)
    _spread_constants(drafts, earliest, starts, config)
    order = sorted(starts, key=starts.__getitem__)

    # An activate need not load a table that the lanes still hold.
    held = None
    for index in order:
        instruction = code[index]
        table = drafts[index].table
        if table and isinstance(instruction, isa.Activate):
            code[index] = instruction.but(keep_table=int(table == held))
            held = table

    finished = zip(order, waits.with_waits(code, earlier, order), strict=True)
    return [Draft(instruction, drafts[index].layer) for index, instruction in finished]


class _Heads:
    """The first instruction of each stream that has not started.

    A ``read_weights`` is in no stream here: it starts with the ``matrix_multiply`` after it.
    """

    def __init__(
        self, code: Sequence[Instruction], streams: Sequence[Hashable], earlier: Dependencies
    ) -> None:
        self._code = code
        self._streams = streams
        self._earlier = earlier
        self._finishes: dict[int, float] = {}
        self.ready: dict[int, float] = {}
        """The heads that can start, with the finish of all that they wait for."""
        self._held_up: dict[int, list[int]] = {}
        """The other heads, by an instruction that each waits for and that has not started."""
        queues: dict[Hashable, list[int]] = {}
        for index, instruction in enumerate(code):
            if not isinstance(instruction, isa.ReadWeights):
                queues.setdefault(streams[index], []).append(index)
        self._queues = {stream: iter(queue) for stream, queue in queues.items()}
        for queue in self._queues.values():
            self._offer(next(queue))

    def start(self, head: int, finish: float) -> tuple[int, ...]:
        """Take a ready head out of its stream. Returns the instructions that start with it."""
        del self.ready[head]
        started = self._with_its_weights(head)
        for index in started:
            self._finishes[index] = finish
        for index in started:
            for other in self._held_up.pop(index, ()):
                self._offer(other)
        if (following := next(self._queues[self._streams[head]], None)) is not None:
            self._offer(following)
        return started

    def _with_its_weights(self, head: int) -> tuple[int, ...]:
        return (head - 1, head) if isinstance(self._code[head], isa.MatrixMultiply) else (head,)

    def _offer(self, head: int) -> None:
        last = 0.0
        for index in self._with_its_weights(head):
            for other in self._earlier[index]:
                if (finish := self._finishes.get(other)) is None:
                    self._held_up.setdefault(other, []).append(head)
                    return
                if finish > last:
                    last = finish
        self.ready[head] = last


def _starts(
    drafts: Sequence[Draft],
    heads: _Heads,
    deadlines: list[int],
    costs: list[cost.Cycles],
    config: Config,
) -> dict[int, float]:
    """When each instruction starts, if the first that can start is always taken next.

    Of two that could both start, the one that the array needs sooner goes first.
    """
    units = [draft.instruction.unit for draft in drafts]
    unit_free: dict[Unit | None, float] = dict.fromkeys((*Unit, None), 0.0)
    starts: dict[int, float] = {}
    now = 0.0
    weight_port_free = 0.0

    def choice(index: int) -> tuple[float, int, int]:
        if units[index] is None:
            return 0.0, 0, index
        return max(heads.ready[index], unit_free[units[index]]), deadlines[index], index

    while heads.ready:
        start, _, index = min(map(choice, heads.ready))
        instruction = drafts[index].instruction
        busy, latency = costs[index]
        read = drafts[index - 1].instruction
        if isinstance(instruction, isa.MatrixMultiply) and isinstance(read, isa.ReadWeights):
            busy = cost.multiply_cycles(instruction, read, config, start - weight_port_free)
            if not read.from_buffer:
                weight_port_free = start + busy
        is_vector_work = units[index] is Unit.ACTIVATE and drafts[index].stream is not Stream.ARRAY
        if is_vector_work and unit_free[Unit.MATRIX] > start:
            busy *= BESIDE_THE_ARRAY
        unit_free[units[index]] = start + busy
        now = max(now, start)
        for each in heads.start(index, finish=start + busy + latency):
            starts[each] = now
    assert len(starts) == len(drafts), "some instructions wait for each other"
    return starts


def _deadlines(
    drafts: Sequence[Draft], streams: Sequence[Hashable], earlier: Dependencies
) -> list[int]:
    """For each instruction, the first of the array's that cannot start before it has."""
    deadlines = [len(drafts)] * len(drafts)
    of_stream: dict[Hashable, int] = {}
    for index in reversed(range(len(drafts))):
        unit = drafts[index].instruction.unit
        if unit is Unit.MATRIX:
            deadlines[index] = index
        elif unit is Unit.READ_WEIGHTS:  # It starts with the multiply that follows it.
            deadlines[index] = index + 1
        deadline = min(deadlines[index], of_stream.get(streams[index], len(drafts)))
        deadlines[index] = of_stream[streams[index]] = deadline
        for other in earlier[index]:
            deadlines[other] = min(deadlines[other], deadline)
    return deadlines


def _defer_reads(
    drafts: Sequence[Draft],
    earlier: Dependencies,
    starts: dict[int, float],
    costs: list[cost.Cycles],
) -> None:
    """Move each read of host memory later, to shortly before its data is needed.

    Many reads could start at cycle 0, such as those of every layer's biases. But instructions
    arrive over the same port, and a long run of reads would keep them from it. Going backwards,
    each read gets the latest start that leaves a margin before its first user and the next read.
    """
    needed_at = [math.inf] * len(drafts)
    next_read = dict.fromkeys(Stream, math.inf)
    for index in reversed(starts):
        draft = drafts[index]
        if draft.instruction.unit is Unit.READ_HOST:
            busy, latency = costs[index]
            latest = min(needed_at[index] - MARGIN * latency, next_read[draft.stream])
            starts[index] = max(starts[index], latest - MARGIN * busy)
            next_read[draft.stream] = starts[index]
        for other in earlier[index]:
            needed_at[other] = min(needed_at[other], starts[index])


def _spread_constants(
    drafts: Sequence[Draft], earliest: dict[int, float], starts: dict[int, float], config: Config
) -> None:
    """Move reads of constants forward again, until the program's traffic flows evenly.

    A network's first layers mostly have much work and few weights, and its last ones the reverse.
    Say that it takes 50,000 cycles and moves 100,000 bytes, 60,000 of them in the last 15,000
    cycles. A memory of 2 bytes a cycle would first idle, and then hold the array up. If the reads
    keep the mean pace from the start, that memory is just enough, and any quicker one has time to
    spare. So no memory has to be named: the even pace is the best for all.

    A read still waits for its place in the ring, and never starts later than it would have.
    """
    beats = {
        index: cost.transfer_beats(draft.instruction, config)
        for index, draft in enumerate(drafts)
        if isinstance(draft.instruction, isa.Transfer)
    }
    cycles_per_beat = max(starts.values()) / (HASTE * max(sum(beats.values()), 1))
    constants = [index for index in beats if drafts[index].stream is Stream.CONSTANTS]
    others = deque(sorted(beats.keys() - constants, key=starts.__getitem__))
    free = 0.0  # When a memory of that pace has done all transfers so far.
    for index in constants:
        # A unit reads in order, so this read goes into a gap, where it holds up no other.
        length = beats[index] * cycles_per_beat
        while others and starts[others[0]] <= max(free, earliest[index]) + length:
            other = others.popleft()
            free = max(free, starts[other]) + beats[other] * cycles_per_beat
        starts[index] = min(starts[index], max(free, earliest[index]))
        free = max(free, starts[index]) + length
