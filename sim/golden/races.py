"""Find where a program's waits allow two results.

Two instructions *race* if they touch the same place, one of them writes it, and nothing makes the
first finish before the second starts. The vector clocks of :mod:`systolica.isa.ordering` say what
is sure to have finished. They come from the waits alone, so this checks how those were derived.

The search goes through the instructions in order, and keeps for each place the number of each
unit's last reader and last writer. Say that the third ``read_host_memory`` wrote byte 40, and that
an ``activate`` reads it. If the clock of the ``activate`` counts three or more instructions of that
unit, all is well. If it counts two, the byte may be the old one or the new: a race.
"""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from systolica.isa.config import Config
from systolica.isa.footprint import Access, Space, footprints, space_sizes
from systolica.isa.instructions import Instruction, Unit
from systolica.isa.ordering import Event


class _Users:
    """The last reader and the last writer of each place, for each unit."""

    def __init__(self, instructions: Sequence[Instruction], sizes: dict[Space, int]) -> None:
        self._instructions = instructions
        self._sizes = sizes
        self.positions: list[list[int]] = [[] for _ in Unit]
        """For each unit, the program's indices of its instructions so far."""
        self._last: dict[Space, dict[tuple[Unit, bool], NDArray[np.int32]]]
        self._last = {space: {} for space in Space}
        """By space, unit and whether it wrote: each place's last user, counted from 1 by unit."""

    def name(self, index: int) -> str:
        return f"instruction {index} ({self._instructions[index].mnemonic})"

    def record(self, access: Access, unit: Unit) -> None:
        """Make the unit's latest instruction the last user of the places of ``access``."""
        last = self._last[access.space]
        if (unit, access.write) not in last:
            last[unit, access.write] = np.zeros(self._sizes[access.space], np.int32)
        access.of(last[unit, access.write])[...] = len(self.positions[unit])

    def race(self, access: Access, event: Event) -> str | None:
        """The race of ``access`` with an earlier user of its places, in words."""
        for (other, wrote), numbers in self._last[access.space].items():
            if other is event.unit:
                # A unit keeps its own order, except that a read can overtake a write.
                conflict = wrote and not access.write
            else:
                conflict = wrote or access.write
            finished = event.clock[other]
            if not conflict or finished == len(self.positions[other]):
                continue
            (latest,) = access.greatest([numbers])
            if latest <= finished:
                continue
            earlier = self.positions[other][latest - 1]
            place = _place(access, access.of(numbers) == latest)
            if earlier == event.position:
                return f"{self.name(earlier)} writes over its own operand at {place}"
            return (
                f"{self.name(event.position)} {_verb(access.write)} {place} without "
                f"waiting for {self.name(earlier)}, which {_verb(wrote)} it"
            )
        return None


def _verb(write: bool) -> str:
    return "writes" if write else "reads"


def _place(access: Access, found: NDArray[np.bool_]) -> str:
    """The first of an access's places that ``found`` marks, in words."""
    indices = np.unravel_index(found.argmax(), found.shape)
    steps = zip(indices, access.axes, strict=True)
    address = access.start + sum(int(index) * step for index, (_, step) in steps)
    word = "row" if access.space is Space.ACCUMULATORS else "byte"
    return f"{word} {address} of {access.space.value}"


def _hits(access: Access, places: range) -> bool:
    """Whether ``access`` comes to any of ``places``."""
    if access.start >= places.stop or access.stop <= places.start:
        return False
    marks = np.zeros(access.stop, np.bool_)
    marks[places.start : places.stop] = True
    return bool(access.of(marks).any())


def find_race(
    instructions: Sequence[Instruction],
    events: Sequence[Event],
    config: Config,
    host_bytes: int,
    code: range = range(0),
) -> str | None:
    """The first race among ``events``, in words. ``code`` is their own place in host memory."""
    sizes = space_sizes(config, host_bytes)
    users = _Users(instructions, sizes)
    in_order = (instructions[event.position] for event in events)
    for event, accesses in zip(events, footprints(in_order, config), strict=True):
        users.positions[event.unit].append(event.position)
        # Writes go first, so that an instruction's reads meet its own writes.
        for access in sorted(accesses, key=attrgetter("write"), reverse=True):
            if not access.lies_within(sizes):
                continue  # That is a fault, which running the instruction reports.
            if access.write and access.repeats:
                name = users.name(event.position)
                return f"{name} writes over its own results in {access.space.value}"
            if access.write and access.space is Space.HOST and _hits(access, code):
                name = users.name(event.position)
                return f"{name} writes over the code, which starts at byte {code.start}"
            if race := users.race(access, event):
                return race
            users.record(access, event.unit)
    return None
