"""What a program's waits guarantee: an order in which it can run, and a vector clock for each part.

An instruction's *vector clock* counts, for each unit, the instructions that are sure to have
finished when it starts. It takes in the clocks of all that the instruction waits for, and so holds
what is known at second hand, too. Leaving out the units that play no part::

    instruction                           clock: read_host, activate
    read_host_memory                      0, 0
    read_host_memory                      0, 0    (a unit overlaps its own instructions)
    activate wait_read_host=2             1, 0
    write_host_memory wait_activate=1     1, 1    (the first read is over, since activate waited)
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from operator import le
from typing import NamedTuple

from systolica.isa import instructions as isa
from systolica.isa.config import Config
from systolica.isa.instructions import Instruction, Unit

Clock = tuple[int, ...]
"""For each unit, a number of its instructions that have finished."""
UNITS = tuple(Unit)
START: Clock = (0,) * len(Unit)


class Event(NamedTuple):
    """An instruction of one of the five units, with what is sure to be over when it starts."""

    position: int
    """Its index in the program."""
    unit: Unit
    clock: Clock


class _Dealt(NamedTuple):
    """An instruction in its unit's queue."""

    position: int
    needs: Clock
    """What its own waits, and the barriers before it, ask for."""
    tiles: int
    """The tiles that it pushes or pops."""


def _join(one: Clock, other: Clock) -> Clock:
    """What is known if both clocks are."""
    return other if one is START else tuple(map(max, one, other))


class _Units:
    """The units, each of which finishes an instruction as soon as it may."""

    def __init__(self) -> None:
        self.queues: list[deque[_Dealt]] = [deque() for _ in Unit]
        """The instructions that were dealt and have not run."""
        self.started: list[list[Clock]] = [[START] for _ in Unit]
        """``started[unit][n]`` is what is known once the unit has started ``n`` instructions."""
        self.finished: list[list[Clock]] = [[START] for _ in Unit]
        """``finished[unit][n]`` is what is known once the unit has finished ``n`` instructions."""
        self.counts = [0] * len(Unit)
        """The instructions that each unit has finished."""
        self.pushed = [0]
        """The tiles pushed in all, after each ``read_weights``."""
        self.popped = 0

    def _ready(self, unit: Unit) -> bool:
        first = self.queues[unit][0]
        if unit is Unit.MATRIX and self.popped + first.tiles > self.pushed[-1]:
            return False
        return all(map(le, first.needs, self.counts))

    def _run(self, unit: Unit) -> Event:
        position, needs, tiles = self.queues[unit].popleft()
        start = self.started[unit][-1]
        # A clock that counts an instruction already holds all that was known as that finished.
        for other, need in enumerate(needs):
            if need > start[other]:
                start = _join(start, self.finished[other][need])
        self.counts[unit] += 1
        end = (*start[:unit], self.counts[unit], *start[unit + 1 :])
        if unit is Unit.READ_WEIGHTS:
            self.pushed.append(self.pushed[-1] + tiles)
        elif unit is Unit.MATRIX:
            # The Weight FIFO orders instructions too. A read_weights that pushed one of these
            # tiles has started, and it has finished if none of its tiles is left.
            self.popped += tiles
            weights = Unit.READ_WEIGHTS
            end = _join(end, self.started[weights][bisect_left(self.pushed, self.popped)])
            end = _join(end, self.finished[weights][bisect_right(self.pushed, self.popped) - 1])
        self.started[unit].append(start)
        self.finished[unit].append(end)
        return Event(position, unit, start)

    def run(self) -> Iterator[Event]:
        """Run all that can run."""
        while ready := [unit for unit in UNITS if self.queues[unit] and self._ready(unit)]:
            yield from map(self._run, ready)


def awaited_counts(instruction: Instruction, dealt: Sequence[int]) -> Clock:
    """An instruction's waits, counted from the program's start and not backwards.

    If a unit was ``dealt`` 7 instructions, a wait of 2 asks that 6 of them have finished.
    """
    waits = zip(dealt, instruction.waits, strict=True)
    return tuple([count - wait + 1 if wait else 0 for count, wait in waits])


def tiles_moved(instruction: Instruction, config: Config) -> int:
    """The tiles that an instruction pushes into the Weight FIFO, or pops from it."""
    if isinstance(instruction, isa.ReadWeights):
        return instruction.tiles_pushed(config)
    if isinstance(instruction, isa.MatrixMultiply):
        return instruction.tiles_popped(config)
    return 0


def schedule(instructions: Sequence[Instruction], config: Config) -> list[Event]:
    """An order that the waits allow, without the instructions that can never run.

    It is the program's own order, unless a ``matrix_multiply`` stands before its ``read_weights``.
    """
    units = _Units()
    dealt = [0] * len(Unit)
    held = START  # What the last barrier or nop made everything after it wait for.
    events: list[Event] = []
    for index, instruction in enumerate(instructions):
        needs = _join(held, awaited_counts(instruction, dealt))
        if isinstance(instruction, isa.BARRIERS):
            held = tuple(dealt)
        elif isinstance(instruction, isa.Nop):
            held = needs
        elif instruction.unit is not None:
            tiles = tiles_moved(instruction, config)
            units.queues[instruction.unit].append(_Dealt(index, needs, tiles))
            dealt[instruction.unit] += 1
            events += units.run()
    return events
