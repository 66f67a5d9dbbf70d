"""A small discrete-event simulator, whose processes are generators.

A process works out cycles as far ahead as it can, and writes them into logs. It yields a log to
wait for its next entry. It yields a cycle only where it shares something with other processes, to
let them catch up with it.
"""

from array import array
from collections.abc import Generator, Iterable
from heapq import heappop, heappush
from typing import Self, TypeAlias, cast

Process: TypeAlias = Generator["int | Log", None, None]
Waiting: TypeAlias = Generator["int | Log", None, int]
"""A part of a process that comes to a cycle."""
LONG_AGO = -(10**9)


class Log(array):  # type: ignore[type-arg]
    """A number for each of a series of events, as a rule its cycle. Each takes eight bytes."""

    def __new__(cls, cycles: Iterable[int] = ()) -> Self:
        """One that starts with ``cycles``."""
        return cast(Self, super().__new__(cls, "q", cycles))

    def at(self, index: int) -> Waiting:
        """The cycle of an event, once it is known. Those before the first were long ago."""
        while len(self) <= index:
            yield self
        cycle: int = self[index] if index >= 0 else LONG_AGO
        return cycle


def simulate(processes: Iterable[Process]) -> None:
    """Run ``processes`` until none can go on. Of those that wake together, the first goes first."""
    ready = list(enumerate(processes))
    sleeping: list[tuple[int, tuple[int, Process]]] = []
    waiting: list[tuple[Log, int, tuple[int, Process]]] = []
    while ready or sleeping:
        numbered = ready.pop() if ready else heappop(sleeping)[1]
        awaited = next(numbered[1], None)
        if type(awaited) is int:
            heappush(sleeping, (awaited, numbered))
        elif isinstance(awaited, Log):
            waiting.append((awaited, len(awaited), numbered))
        if not ready:
            # Those that began to wait last are the likeliest to go on.
            place = len(waiting)
            for log, length, other in reversed(waiting):
                place -= 1
                if len(log) > length:
                    ready.append(other)
                    del waiting[place]
                    break
