"""The two units that copy between host memory and the buffer, burst by burst."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.config import Config
from systolica.isa.instructions import Unit
from systolica.isa.keys import shape_key
from systolica.isa.registers import Counter
from systolica.sim.settings import HOST_BASE
from systolica.sim.timing.banks import Integers, Kind, Port
from systolica.sim.timing.events import LONG_AGO, Log, Process, Waiting
from systolica.sim.timing.machine import Machine
from systolica.sim.timing.shapes import Shapes, check_length
from systolica.sim.timing.shared_memory import Channel

CREDIT = latencies.BEATS_IN_FLIGHT - latencies.BURST_BEATS + 1
"""A reader asks for a burst once it has used the beat that is so many before it."""
SKID = 2
"""Accesses that wait in front of a port."""
BURSTS_AHEAD = 2
"""Bursts that DMA out has cut, besides the one that it is sending."""


class _Beats(NamedTuple):
    """How a transfer is cut."""

    offsets: Integers
    """The first and the last byte of each beat, from the transfer's first in the buffer."""
    bursts: list[int]
    """The first beat of each, and then the number of beats."""
    places: Integers
    """Where each burst starts in memory, in beats from the transfer's first."""
    before_last_run: int
    """Bursts. The next instruction is taken once they have been cut."""


def _cut(i: isa.Transfer, config: Config) -> _Beats:
    bus = config.host_bus_bytes
    runs = np.arange(i.count)
    check_length(cost.transfer_beats(i, config), i.mnemonic)
    starts = i.host + runs * i.host_step
    lengths = (starts + i.size - 1) // bus - starts // bus + 1
    run = runs.repeat(lengths)
    place = np.arange(len(run)) - (lengths.cumsum() - lengths)[run]
    beat = (starts // bus)[run] + place
    within = (beat * bus - starts[run] + [[0], [bus - 1]]).clip(0, i.size - 1)
    bursts = np.flatnonzero((place == 0) | (beat % latencies.BURST_BEATS == 0))
    before = int(bursts.searchsorted(len(run) - lengths[-1]))
    return _Beats(
        within + run * i.buffer_step, [*bursts.tolist(), len(run)], beat[bursts] - beat[0], before
    )


class _Transfers:
    """The beats of each instruction of a unit, and the banks that they need."""

    def __init__(self, machine: Machine, kind: Kind) -> None:
        self._config = machine.config
        self._banks = machine.banks
        self._origin = machine.banks.origins[kind]
        self._block = latencies.BURST_BEATS * machine.config.host_bus_bytes
        self._shapes = Shapes(_cut, lambda beats: beats.offsets.size)

    def cut(self, i: isa.Transfer) -> tuple[_Beats, Integers]:
        shape = shape_key(i), i.host % self._block
        beats = self._shapes.get(shape, i, self._config)
        return beats, self._banks.of(beats.offsets + (self._origin + i.buffer))


def _channel(machine: Machine, *, writes: bool) -> Channel | None:
    """The host port's way into a shared memory, if there is one."""
    if not machine.shared:
        return None
    pace = machine.memory.host_pace(machine.config)
    return machine.shared.channel(HOST_BASE, machine.config.host_bus_bytes, pace, writes=writes)


class DmaIn(Port):
    """``read_host_memory``, and the port's reads. Its writes give way to the activation unit's.

    It asks for bursts as it catches up, since each must wait for an earlier beat's write.
    """

    def __init__(self, machine: Machine, activation: Port) -> None:
        super().__init__(machine.banks, activation, latencies.ACTIVATE_WRITE)
        self._machine = machine
        self._queue = machine.queues[Unit.READ_HOST]
        self._latency = machine.memory.latency + latencies.MEMORY_READ
        self._channel = _channel(machine, writes=False)
        if machine.shared:
            machine.shared.catch_up = self.catch_up
        self._places = Log()
        """Where each burst starts in a shared memory."""
        self._offers = False
        """Whether a burst's address waits for the port to take it."""
        self._firsts = Log([0])
        """The first beat of each burst, and then the number of beats."""
        self._soonest = Log()
        self._asked = Log()
        """When each burst is asked for."""
        self._arrived = deque([(LONG_AGO, LONG_AGO)])
        """From each of these beats on, a beat arrives in its number plus a delay."""
        self._last_ask = self._port_free = LONG_AGO
        self._before_fetch = -1
        """Bursts that were asked for before the last of code."""
        self._known = 0
        self._ends = Log()

    def processes(self) -> list[Process]:
        """Taking instructions, and finishing them."""
        return [self._take(), self._finish()]

    def fetch(
        self, asked: int, first: int, beats: int
    ) -> Generator[int, None, tuple[int, Sequence[int]]]:
        """When a burst of code is really asked for, and when its beats arrive.

        Code and DMA in take turns at the port.
        """
        yield asked
        self.catch_up(asked)
        if len(self._asked) == self._before_fetch:
            self.catch_up(asked + 1)
        if self._channel:
            return (yield from self._fetch_shared(self._channel, asked, first, beats))
        self._before_fetch = len(self._asked)
        self._last_ask = max(asked, self._last_ask + 1)
        self._port_free = max(self._last_ask + self._latency, self._port_free) + beats
        return self._last_ask, range(self._port_free - beats, self._port_free)

    def _fetch_shared(
        self, channel: Channel, asked: int, first: int, beats: int
    ) -> Generator[int, None, tuple[int, Sequence[int]]]:
        # An address of DMA in that is already on offer goes first.
        offered = len(self._asked)
        while self._offers and len(self._asked) == offered:
            asked = channel.opens(asked, self._places[offered])
            yield asked
            self.catch_up(asked + 1)
        self._before_fetch = len(self._asked)
        asked = max(asked, self._last_ask + 1)
        while (asked := channel.opens(asked, first)) > self._last_ask:
            # This keeps DMA in from taking the turn while the code waits for it.
            self._last_ask = asked
            yield asked
        start = channel.book(asked, first, beats) + self._latency
        return asked, [math.ceil(start + beat * channel.pace) for beat in range(beats)]

    def _take(self) -> Process:
        queue = self._queue
        transfers = _Transfers(self._machine, Kind.WRITE)
        firsts = self._firsts
        taken = LONG_AGO
        awaited = -1
        for number, i in enumerate(queue.instructions):
            taken = max((yield from queue.offered(number)), taken + 1)
            while (missing := awaited - len(self._asked)) >= 0:
                credit = self.cycle(firsts[awaited] - CREDIT - SKID) + 1 + latencies.CREDIT
                now = max(self._next_ask() + missing, credit, taken)
                yield now
                self.catch_up(now + 1)
            if awaited >= 0:
                taken = max(taken, self._asked[awaited])
            queue.taken.append(taken)
            (_, bursts, places, before_last_run), needs = transfers.cut(i)
            if self._channel:
                self._places.fromlist((places + i.host // self._channel.bus_bytes).tolist())
            awaited = len(self._soonest) + before_last_run - 1
            total = firsts.pop()
            firsts.fromlist([total + beat for beat in bursts])
            self._soonest += Log([taken + latencies.ASK]) * (len(bursts) - 1)
            self.needs.frombytes(needs.tobytes())
            self._ends.append(firsts[-1])

    def _finish(self) -> Process:
        queue = self._queue
        last = LONG_AGO
        end = 0
        for number in range(len(queue.indices)):
            end = yield from self._ends.at(number)
            queue.began.append(max(queue.taken[number] + latencies.ASK, last))
            last = yield from self.grant(end - 1, latencies.DMA_IN + latencies.WAIT - 1)
            queue.done.append(last + latencies.DMA_IN - 1)
        self._machine.counts[Counter.HOST_READ_BYTES] += end * self._machine.config.host_bus_bytes

    def _next_ask(self) -> int:
        cycle = max(self._known, self._last_ask + 1, self._soonest[len(self._asked)])
        return max(cycle, math.floor(self._channel.free)) if self._channel else cycle

    def cycle(self, access: int) -> int:
        """As for any port, where a beat that is not yet asked for has memory's latency to come."""
        cycle = Port.cycle(self, access)
        if access < self.requested:
            return cycle
        arrives = max(self._next_ask() + self._latency, self._port_free)
        return max(cycle, arrives + 1 + access - self.requested)

    def catch_up(self, until: int) -> None:
        """Ask for bursts and write beats, in the cycles before ``until``."""
        if self.granted < self._firsts[-1]:
            Port.catch_up(self, until)
            while self._ask(until):
                self._settle(until)
            self._known = until

    def _ask(self, until: int) -> bool:
        """Ask for each burst whose room is known to come before ``until``."""
        firsts = self._firsts
        asks = self._asked
        arrived = self._arrived
        soonest = self._soonest
        breaks = self._breaks
        delays = self._delays
        latency = self._latency
        channel = self._channel
        asked = self._last_ask
        free = self._port_free
        before = self.requested
        beat = before
        most = self.granted + CREDIT + SKID
        steady = LONG_AGO
        delay = 0
        for burst in range(len(asks), len(soonest)):
            if beat >= steady:
                if beat >= most:
                    break
                # A beat is used when it has arrived, and the one SKID before it is written.
                while len(arrived) > 1 and arrived[1][0] <= beat - CREDIT:
                    arrived.popleft()
                place = bisect_right(breaks, beat - CREDIT - SKID)
                delay = max(arrived[0][1], delays[place - 1] + 1 - SKID)
                delay += latencies.CREDIT - CREDIT
                steady = min(
                    most,
                    arrived[1][0] + CREDIT if len(arrived) > 1 else most,
                    breaks[place] + CREDIT + SKID if place < len(breaks) else most,
                )
            cycle = beat + delay if beat + delay > asked else asked + 1
            if soonest[burst] > cycle:
                cycle = soonest[burst]
            if cycle >= until:
                self._offers = False
                break
            if channel:
                cycle = channel.opens(cycle, self._places[burst])
                self._offers = cycle >= until
                if self._offers:
                    break
                # The beats count as coming back to back, so that the last is on time.
                more = firsts[burst + 1] - beat - 1
                start = channel.book(cycle, self._places[burst], more + 1)
                free = max(free, math.ceil(start + more * channel.pace) - more + latency)
            asks.append(asked := cycle)
            if asked + latency > free:
                free = asked + latency
            if free - beat > arrived[-1][1]:
                arrived.append((beat, free - beat))
                self._gates.append((beat, free - beat + 1))
                steady = min(steady, beat + CREDIT)
            free += firsts[burst + 1] - beat
            beat = firsts[burst + 1]
        self._last_ask = asked
        self._port_free = free
        self.requested = beat
        return beat > before


class DmaOut:
    """``write_host_memory``. Its reads give way to all others."""

    def __init__(self, machine: Machine, port: Port) -> None:
        self._machine = machine
        self._port = port
        self._queue = machine.queues[Unit.WRITE_HOST]
        self._answer = latencies.DMA_OUT - latencies.DMA_OUT_READ + machine.memory.latency
        """From reading a burst's last beat to its response."""
        self._ends = Log()
        self._channel = _channel(machine, writes=True)
        self._cut = Log()
        self._sent = Log()
        self._answered = Log()
        """When each burst is cut, taken by a shared memory, and answered by it."""
        self._bursts: list[tuple[int, int]] = []
        """Where each starts in that memory, and its beats."""
        self._last_bursts: list[int] = []
        """Of each instruction."""
        self._drained: float = LONG_AGO
        """When the beats so far would all be read, at that memory's pace."""

    def processes(self) -> list[Process]:
        """Taking instructions and finishing them, and sending addresses to a shared memory."""
        sending = [self._send(self._channel)] if self._channel else []
        return [self._take(), self._finish(), *sending]

    def _take(self) -> Process:
        queue = self._queue
        port = self._port
        transfers = _Transfers(self._machine, Kind.READ)
        lead = latencies.DMA_OUT_READ - latencies.ASK
        free = cut = leaving = LONG_AGO
        firsts: list[int] = []
        for number, i in enumerate(queue.instructions):
            taken = max((yield from queue.offered(number)), free)
            taken = max(taken, (yield from port.grant(leaving, 2)) + 2)
            queue.taken.append(taken)
            (_, bursts, places, before_last_run), needs = transfers.cut(i)
            first = len(firsts)
            total = port.requested
            firsts += [total + beat for beat in bursts[:-1]]
            awaited = first + before_last_run - 1
            cut = max(cut + 1, taken + latencies.ASK)
            free = max(taken + 1, cut + before_last_run - 1)
            start = 0
            if self._channel:
                places = places + i.host // self._channel.bus_bytes
                self._bursts += zip(places.tolist(), np.diff(bursts).tolist(), strict=True)
                self._last_bursts.append(len(firsts) - 1)
            for burst in self._held_up(firsts, first):
                port.request(cut + lead, needs[start : firsts[burst] - total])
                cut = max(cut, (yield from self._room(firsts, burst)))
                self._cut.append(cut)
                start = firsts[burst] - total
                if burst <= awaited:
                    free = max(free, cut + awaited - burst)
            port.request(cut + lead, needs[start:])
            self._ends.append(port.requested)
            if awaited >= BURSTS_AHEAD:
                leaving = firsts[awaited - BURSTS_AHEAD] - 1 - SKID

    def _room(self, firsts: list[int], burst: int) -> Waiting:
        """When few enough bursts wait for memory that another can be cut."""
        oldest = burst - latencies.BEATS_IN_FLIGHT
        if self._channel:
            sent = yield from self._sent.at(burst - latencies.WRITE_ADDRESSES_AHEAD)
            return max(sent + 2, (yield from self._answered.at(oldest)) + 1)
        read = yield from self._port.grant(firsts[oldest + 1] - 1, self._answer)
        return read + self._answer + 1

    def _send(self, channel: Channel) -> Process:
        sent = LONG_AGO
        written: float = LONG_AGO
        for burst in count():
            cut = yield from self._cut.at(burst)
            place, beats = self._bursts[burst]
            sent, start = yield from channel.offer(max(cut, sent + 1), place, beats)
            self._sent.append(sent)
            first_beat = max(start + 1, cut + latencies.DMA_OUT - latencies.ASK, written)
            written = first_beat + beats * channel.pace
            self._answered.append(math.ceil(written - channel.pace) + self._machine.memory.latency)

    def _held_up(self, firsts: list[int], first: int) -> Sequence[int]:
        """The bursts from ``first`` on that may find too many others without a response."""
        if self._channel:
            return range(first, len(firsts))
        most = latencies.BEATS_IN_FLIGHT
        trip = self._answer + latencies.DMA_OUT_READ
        bursts = range(max(first, most), len(firsts)) if trip > most else ()
        return [burst for burst in bursts if firsts[burst] - firsts[burst - most + 1] < trip]

    def _finish(self) -> Process:
        queue = self._queue
        last = LONG_AGO
        end = 0
        for number in range(len(queue.indices)):
            end = yield from self._ends.at(number)
            queue.began.append(max(queue.taken[number], last + 1 - latencies.DMA_OUT_READ))
            last = yield from self._port.grant(end - 1, self._answer)
            answered = last + self._answer
            if self._channel:
                answered = max(answered, self._drain(self._channel, number, end) + self._answer)
                answered = max(answered, (yield from self._answered.at(self._last_bursts[number])))
            queue.done.append(answered + 1)
        self._machine.counts[Counter.HOST_WRITE_BYTES] = end * self._machine.config.host_bus_bytes

    def _drain(self, channel: Channel, number: int, end: int) -> int:
        """When an instruction's last beat would be read, if reads kept to the memory's pace.

        Beats that the banks have held up come late, and then faster than a shared memory takes
        them. Only the bursts that can be in flight together can pile up like that.
        """
        stop = self._last_bursts[number] + 1
        start = self._last_bursts[number - 1] + 1 if number else 0
        bursts = self._bursts[max(start, stop - latencies.BEATS_IN_FLIGHT) : stop]
        beat = end - sum(beats for _, beats in bursts)
        for _, beats in bursts:
            self._drained = max(self._drained, self._port.cycle(beat)) + beats * channel.pace
            beat += beats
        return math.ceil(self._drained - channel.pace)
