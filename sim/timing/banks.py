"""Conflicts at the banks of the Unified Buffer and of the accumulators, cycle by cycle.

A set of banks is a mask of bits. The array asks first, and always gets its banks. Each other unit
has a :class:`Port`, where an access waits while a unit ahead of it asks for any of its banks.
Ports lag behind the processes, and catch up only when one of those needs to know.
"""

from array import array
from bisect import bisect_right
from collections import deque
from enum import IntEnum
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from systolica.isa import latencies
from systolica.isa.config import Config
from systolica.sim.timing.events import LONG_AGO, Waiting

Integers: TypeAlias = NDArray[Any]
NOWHERE = -(2**50)
"""An address at which there is no bank, whatever is added to it."""
PAGE = 2**16
"""Cycles that are kept at once."""
MARGIN = 16
"""Cycles that are kept from the page before."""
KEPT_BREAKS = 2**13
"""A port remembers so many breaks in its flow. A process asks about an access at most a memory's
latency, or the bursts in flight, after its grant."""
ROW_BANKS = 2
HALVES = 2
_number = int.from_bytes
"""Two runs of masks, each as one long number, show at once whether any pair of them meets."""


class Kind(IntEnum):
    """Accesses of different kinds never meet."""

    ROW = 0
    READ = 1
    WRITE = 2


@lru_cache(maxsize=4)
def _masks(words: int, banks: int, rows: int) -> Integers:
    """The bank of each row, then of each word for reads, and for writes. Both ends have none."""
    bits = (banks // HALVES).bit_length() - 1
    word = np.arange(words)
    hashed = np.zeros(words, int)
    for start in range(1, words.bit_length(), bits) if bits else ():
        hashed ^= (word >> start) % (1 << bits)
    bank = hashed * HALVES + word % HALVES
    # Writes clash at the paths to the banks. Their bits follow the one of the patient readers.
    written = banks + 1 + bank % (HALVES * latencies.WRITE_PATHS)
    places = np.concatenate([np.arange(rows) % ROW_BANKS, ROW_BANKS + bank, ROW_BANKS + written])
    masks: Integers = np.left_shift(np.uint64(1), places.astype(np.uint64))
    return np.pad(masks.astype(np.min_scalar_type(masks.max())), 1)


class Banks:
    """The banks that are asked for in each cycle of a page, and up to ``reach`` cycles past it."""

    def __init__(self, config: Config, reach: int) -> None:
        word = config.word_bytes
        words = config.buffer_bytes // config.word_bytes
        self._shift = word.bit_length() - 1
        self._masks = _masks(words, config.buffer_banks, config.accumulator_rows)
        first_word = 1 + config.accumulator_rows
        self.origins = word, first_word * word, (first_word + words) * word
        """For each :class:`Kind`, what to add to an address. A row counts as a word."""
        self.patient = 1 << ROW_BANKS + config.buffer_banks
        """The bit for the way from the banks that the weight fetcher and DMA out share."""
        self.reads = 2 * self.patient - 1
        """All bits but those of writes."""
        self.asked = np.zeros(MARGIN + PAGE + reach, self._masks.dtype)
        self.first = -MARGIN
        """The cycle of ``asked[0]``."""
        self.end = PAGE
        self.ports: list[Port] = []

    def of(self, addresses: Integers) -> Integers:
        """The mask of all the addresses in each column."""
        masks = self._masks.take(addresses >> self._shift, mode="clip")
        joined: Integers = masks[0] | masks[1] if len(masks) == 2 else np.bitwise_or.reduce(masks)
        return joined

    def release(self) -> None:
        """Free the ports' long lists now, which spares the garbage collector a walk over them."""
        while self.ports:
            vars(self.ports.pop()).clear()

    def turn_page(self, until: int) -> None:
        """Settle this page, and go on to the next that matters for the cycles before ``until``."""
        for port in self.ports:
            port.catch_up(self.end)
            port.forget()
        matters = min([until, *(port.cycle(port.granted) for port in self.ports if port.needs)])
        shift = max((matters - len(self.asked) - self.first) // PAGE + 1, 1) * PAGE
        self.asked[:-shift] = self.asked[shift:]
        self.asked[-shift:] = 0
        self.first = self.first + shift
        self.end = self.end + shift


class Rival(Protocol):
    """A unit that others give way to."""

    def catch_up(self, until: int) -> None:
        """Note the banks that it asks for in the cycles before ``until``."""


class Port:
    """A unit's accesses, numbered from 0. They are granted in order, and one a cycle at most.

    ``ahead`` is the unit before it in priority, which notes its accesses ``lag`` cycles early. Each
    access needs the bits ``also``, besides its banks.
    """

    def __init__(self, banks: Banks, ahead: Rival, lag: int = 0, also: int = 0) -> None:
        self._banks = banks
        self._ahead = ahead
        self._lag = lag
        self._also = also
        banks.ports.append(self)
        self.behind: list[Port] = []
        """The ports that give way to this one."""
        self.requested = self.granted = 0
        self._cycles = banks.asked.data
        self.needs = array(banks.asked.dtype.char)
        """Of accesses that are not granted, from the place ``_next`` on."""
        self._next = 0
        self._gates: deque[tuple[int, int]] = deque()
        """Accesses that may not follow the one before at once, and their least delays."""
        self._breaks = [LONG_AGO, 0]
        self._delays = [LONG_AGO, 0]
        """From each break on, an access's cycle is its number plus the delay."""

    def request(self, cycle: int, needs: Integers) -> None:
        """Add accesses, as the banks that each needs. None comes before ``cycle``."""
        self.hold(self.requested, cycle)
        self.needs.frombytes((needs | self._also if self._also else needs).tobytes())
        self.requested += len(needs)

    def hold(self, access: int, cycle: int) -> None:
        """Grant ``access`` no sooner than in ``cycle``. No later one may be held or granted yet."""
        delay = cycle - access
        if delay > (self._gates[-1][1] if self._gates else self._delays[-1]):
            self._gates.append((access, delay))

    def cycle(self, access: int) -> int:
        """When an access is granted; or if that is not yet known, the soonest that it can be."""
        if access < self.granted:
            return access + self._delays[bisect_right(self._breaks, access) - 1]
        delay = self._delays[-1]
        for gate, later in self._gates:
            if gate <= access and later > delay:
                delay = later
        return access + delay

    def forget(self) -> None:
        """Drop the breaks that lie so far back that no process will ask about them."""
        del self._breaks[1:-KEPT_BREAKS], self._delays[1:-KEPT_BREAKS]

    def grant(self, access: int, slack: int = 0) -> Waiting:
        """When an access is granted. The caller may hear of it ``slack`` cycles late."""
        while self.granted <= access:
            now = self.cycle(access) + slack
            yield now
            self.catch_up(now + 1)
        return self.cycle(access)

    def catch_up(self, until: int) -> None:
        """Settle the cycles before ``until``."""
        while until > self._banks.end:
            self._banks.turn_page(until)
        self._ahead.catch_up(until)
        if self.granted < self.requested:
            self._settle(until)

    def _settle(self, until: int) -> None:
        """This is where an estimate's time goes, so it calls as little as it can."""
        gates = self._gates
        breaks = self._breaks
        delays = self._delays
        needs = self.needs
        asked = self._cycles
        first = self._banks.first + self._lag
        k = self._next
        number = self.granted - self._next
        delay = delays[-1]
        watched = False
        for port in self.behind:
            if port.needs:
                watched = True
        while True:
            gate = gates[0][0] if gates else self.requested
            start = number + k + delay - first
            end = (gate + delay if gate + delay < until else until) - first
            if start >= end:
                if not gates or gate > number + k:
                    break
                if (later := gates.popleft()[1]) > delay:
                    breaks.append(gate)
                    delays.append(delay := later)
            elif start < 0:  # Requested so late that its rivals are forgotten.
                k += min(end, 0) - start
            elif watched:
                for now in range(start, end):
                    rivals = asked[now]
                    need = needs[k]
                    if rivals & need:
                        asked[now] = rivals | need & self._banks.reads
                        breaks.append(number + k)
                        delays.append(delay := delay + 1)
                    else:
                        asked[now] = rivals | need
                        k += 1
            elif not _number(asked[start:end]) & _number(needs[k : k + end - start]):
                k += end - start
            else:
                for rivals in asked[start:end]:
                    if rivals & needs[k]:
                        breaks.append(number + k)
                        delays.append(delay := delay + 1)
                    else:
                        k += 1
        self.granted = number + k
        if 2 * k >= len(needs):
            del needs[:k]
            k = 0
        self._next = k
