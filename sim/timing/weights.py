"""The weight fetcher and the Weight FIFO, tile by tile.

A tile is *pushed* in the cycle in which its last row enters the FIFO. Two things can decide that
cycle. The way *opens* once the tile before is in and the FIFO has room, and the fetcher then needs
some cycles for the tile. And its last byte has to arrive. Say that the way opens in cycle 100, and
the tile has 16 rows. It is pushed in cycle 115, or in 131 if its last beat comes in 130.

A closed way also holds up the source, since the fetcher has room for only a little. That is how a
full FIFO comes to delay later bursts.
"""

import math
from array import array
from bisect import bisect_right
from collections import deque
from functools import lru_cache

import numpy as np

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.config import Config, ceil_div
from systolica.isa.instructions import Unit
from systolica.isa.packed import chunk_bytes
from systolica.isa.registers import Counter
from systolica.isa.tiles import (
    PLAIN,
    buffer_reads,
    bytes_read,
    format_of,
    reads_matrix,
    reads_whole_loads,
)
from systolica.sim.settings import WEIGHT_BASE
from systolica.sim.timing.banks import Integers, Kind, Port
from systolica.sim.timing.events import LONG_AGO, Log, Process, Waiting
from systolica.sim.timing.machine import Machine
from systolica.sim.timing.shapes import check_length
from systolica.sim.timing.transfers import CREDIT, SKID

WAITING_LATENCY = 2
"""What the queue of parcels from weight memory adds, on a config that has one."""
FIRST_CHUNKS = 2
"""About how many chunks the decoder needs to start on a tile. All of its rows follow those."""
DECODER_CHUNKS = 3
"""About how many chunks the decoder takes before it has to give a row."""


class _Reader:
    """The weight port. Its beats are numbered through the whole program.

    One process asks for bursts with :meth:`read`, and another uses their beats with :meth:`use`.
    Each needs the other: a burst is asked for only once the beat ``CREDIT`` before it is used.

    Beats are mostly used one a cycle, so only the breaks in that flow are kept. With ``_breaks``
    ``[0, 32]`` and ``_delays`` ``[40, 55]``, beat 31 is used in cycle 71 and beat 32 in cycle 87.
    """

    def __init__(self, machine: Machine) -> None:
        config = machine.config
        self._pace = machine.memory.weight_pace(config)
        self._breaks = [LONG_AGO]
        self._delays = [LONG_AGO]
        self._known = Log([0])
        """Its last entry is the first beat whose use is not yet known."""
        self.holds: deque[tuple[int, int]] = deque()
        """Beats that are still to be used, each with the earliest cycle for that."""
        self._ends = Log()
        self._arrivals = array("d")
        """Of each burst, the number of the beat after it, and when that beat would arrive."""
        self._burst = -1
        self._next = 0
        """The latest burst, and the first beat, whose arrival is not yet in ``_delays``."""
        self._latency = machine.memory.latency + latencies.MEMORY_READ
        self._channel = machine.shared and machine.shared.channel(
            WEIGHT_BASE, config.weight_bus_bytes, self._pace
        )
        trip = cost.read_trip(config, machine.memory)
        self._keeps_up = self._pace == 1 and trip <= latencies.BEATS_IN_FLIGHT and not self._channel
        """Whether only an instruction's first burst can be late, so that the rest count as one."""
        self._beats = 0
        self._asked = LONG_AGO
        self._free: float = LONG_AGO
        """The beats asked for so far, when the last burst was, and when its beats end."""

    def read(self, taken: int, address: int, beats: int) -> Waiting:
        """Ask for the beats at ``address``. Returns when the last burst is asked for."""
        asked = max(self._asked, taken + latencies.ASK - 1)
        beat = self._beats
        end = self._beats = beat + beats
        offset = address - beat
        last_burst = end - 1 - (end - 1 + offset) % latencies.BURST_BEATS
        while beat < end:
            awaited = beat - CREDIT
            while self._known[-1] <= awaited:
                yield self._known
            used = awaited + self._delays[bisect_right(self._breaks, awaited) - 1]
            asked = max(asked + 1, used + latencies.CREDIT)
            size = min(latencies.BURST_BEATS - (beat + offset) % latencies.BURST_BEATS, end - beat)
            start: float = asked
            if self._channel:
                asked, start = yield from self._channel.offer(asked, beat + offset, size)
            elif self._keeps_up and beat < last_burst:
                asked += (last_burst - beat - size) // latencies.BURST_BEATS
                size = last_burst - beat
            # A throttled port that waits keeps the part of a cycle that it has earned.
            arrives = self._free + max(math.ceil(start) + self._latency - math.ceil(self._free), 0)
            self._free = arrives + size * self._pace
            beat += size
            self._ends.append(beat)
            self._arrivals.append(self._free)
        self._asked = asked
        return asked

    def use(self, last: int) -> Waiting:
        """Use the beats up to ``last``, each once it has arrived. Returns the cycle of ``last``."""
        holds = self.holds
        while holds and holds[0][0] <= last:
            beat, cycle = holds.popleft()
            if self._next <= beat:
                yield from self._receive(beat)
            self._delay(beat, cycle)
        if self._next <= last:
            yield from self._receive(last)
        return last + self._delays[-1]

    def settle(self, beat: int) -> None:
        """Tell the asking process that the beats before ``beat`` have their cycles."""
        self._known.append(max(beat, self._known[-1]))
        del self._breaks[: -2 * CREDIT], self._delays[: -2 * CREDIT]

    def _receive(self, last: int) -> Process:
        """Delay the beats up to ``last`` until they have arrived."""
        ends = self._ends
        pace = self._pace
        while (beat := self._next) <= last:
            if self._burst < 0 or beat == ends[self._burst]:
                self._burst += 1
                self.settle(beat)
                while len(ends) <= self._burst:
                    yield ends
            end = ends[self._burst]
            # If beats come one a cycle, the first of a burst sets the delay of all. If they come
            # more slowly, each adds to it, and the last that is wanted now sets it.
            self._next = end if pace == 1 else min(end, last + 1)
            decisive = beat if pace == 1 else self._next - 1
            self._delay(decisive, math.ceil(self._arrivals[self._burst] - (end - decisive) * pace))

    def _delay(self, beat: int, cycle: int) -> None:
        """Use ``beat`` no sooner than in ``cycle``."""
        if cycle - beat > self._delays[-1]:
            self._breaks.append(max(beat, self._breaks[-1]))
            self._delays.append(cycle - beat)


class Fetcher:
    """``read_weights``. It takes commands ahead of the one whose tiles it pushes."""

    def __init__(self, machine: Machine, port: Port) -> None:
        self._machine = machine
        self._config = machine.config
        self._port = port
        self._queue = machine.queues[Unit.READ_WEIGHTS]
        self._asked = Log(), Log()
        """From memory and from the buffer: when an instruction no longer holds up later ones."""
        self._reader = _Reader(machine)
        self._beats = 0
        """Those of weight memory that have been used."""
        in_flight = latencies.STREAMED_READS_IN_FLIGHT
        self._passed = deque([LONG_AGO] * in_flight, in_flight)
        """When the parcels of the latest reads of the buffer were taken. A read needs a place."""
        self._accepted = LONG_AGO
        """When the last parcel left the register that all parcels pass."""
        self._decoding = False
        """Whether the last tile went through the decoder."""

    def processes(self) -> list[Process]:
        """Taking instructions, asking memory for their tiles, and pushing those."""
        return [self._take(), self._ask(), self._push()]

    def _take(self) -> Process:
        queue = self._queue
        begun = latencies.weight_commands_in_flight(self._config)
        # A source takes an instruction once it has finished asking for an earlier one: the second
        # last for memory, which has a register more, and the last for the buffer.
        awaited = [-2, -1]
        for number, i in enumerate(queue.instructions):
            offered = yield from queue.offered(number)
            source_is_free = yield from self._asked[i.from_buffer].at(awaited[i.from_buffer])
            has_place = (yield from queue.done.at(number - begun)) - 1
            queue.taken.append(max(offered, source_is_free, has_place))
            awaited[i.from_buffer] += 1

    def _ask(self) -> Process:
        bus = self._config.weight_bus_bytes
        for number, i in enumerate(self._queue.instructions):
            if not i.from_buffer:
                taken = yield from self._queue.taken.at(number)
                beats = bytes_read(i, self._config) // bus
                self._asked[0].append(
                    (yield from self._reader.read(taken, i.address // bus, beats))
                )

    def _push(self) -> Process:
        queue = self._queue
        pushed = self._machine.pushed
        for number, i in enumerate(queue.instructions):
            taken = yield from queue.taken.at(number)
            queue.began.append(max(taken, pushed[-1]) if pushed else taken)
            if reads_matrix(i):
                yield from self._matrix(i, taken)
            elif i.from_buffer:
                yield from self._held(i, taken)
            else:
                yield from self._streamed(i)
            self._decoding = format_of(i) is not PLAIN
            queue.done.append(pushed[-1] + 1)

    def _after_last_tile(self, i: isa.ReadWeights) -> int:
        """The first cycle for a row of ``i``. An empty decoder first has to fill."""
        pushed = self._machine.pushed
        fills = format_of(i) is not PLAIN and not self._decoding
        return (pushed[-1] if pushed else LONG_AGO) + 1 + fills * (latencies.UNPACK + 1)

    def _streamed(self, i: isa.ReadWeights) -> Process:
        """Push tiles from weight memory."""
        config = self._config
        pushed = self._machine.pushed
        loaded = self._machine.loaded
        reader = self._reader
        self._machine.counts[Counter.WEIGHT_READ_BYTES] += bytes_read(i, config)
        latency, beats_ahead = _way_from_memory(i, config)
        start = beat = self._beats
        free = self._after_last_tile(i)
        decoded = i.needs_decoder
        for size, cycles in _shares(i, bytes_read(i, config) // config.weight_bus_bytes, config):
            opens = free
            if decoded:
                first_bytes = yield from reader.use(min(beat + FIRST_CHUNKS - 1, start + size - 1))
                opens = max(opens, first_bytes + latency - 1)
            held_beat = beat + beats_ahead
            beat = start + size
            # The tile takes the place in the FIFO that an earlier one leaves as it is loaded.
            if (earlier := len(pushed) - config.weight_fifo_tiles) >= 0:
                if len(loaded) <= earlier:
                    yield from reader.use(min(held_beat, beat - 1))
                    reader.settle(min(held_beat, beat))
                    yield from loaded.at(earlier)
                opens = max(opens, loaded[earlier] + latencies.FIFO_ROOM)
            reader.holds.append((held_beat, opens))
            arrived = yield from reader.use(beat - 1)
            free = max(opens + cycles, arrived + latency + 1)
            pushed.append(free - 1)
        self._beats = beat
        self._accepted = pushed[-1]
        reader.settle(beat)

    def _room(self) -> Waiting:
        """When the FIFO has room for the next tile."""
        machine = self._machine
        loaded = yield from machine.loaded.at(len(machine.pushed) - self._config.weight_fifo_tiles)
        return loaded + latencies.FIFO_ROOM

    def _read_buffer(self, banks: Integers, taken: int, earliest: list[int]) -> Process:
        """Read a parcel from each of ``banks``, and note in ``_passed`` when the last are taken.

        The first parcels are taken no sooner than their ``earliest``, and the others as quickly as
        they come. A read needs the place of an earlier parcel, so each such wait holds up a read.
        """
        port = self._port
        passed = self._passed
        first = port.requested
        count = len(banks)
        turns = [*passed]
        for cycle in earliest:
            turns.append(max(turns[-1] + 1, cycle))
        port.request(taken + latencies.WEIGHT_BUFFER_READ, banks)
        for access, left in enumerate(turns[:count], first):
            port.hold(access, left + 1)
        yield from port.grant(first + count - 1)
        del turns[: len(passed)]
        for number in range(count)[-len(passed) :]:
            in_turn = turns[number] if number < len(turns) else turns[-1] + 1 + number - len(turns)
            passed.append(max(port.cycle(first + number) + latencies.STREAMED_READ, in_turn))

    def _finish_reading(self) -> None:
        """Note when the loops over the buffer took their last step. They run ``SKID`` ahead."""
        self._asked[1].append(self._port.cycle(self._port.requested - 1 - SKID) + 1)

    def _held(self, i: isa.ReadWeights, taken: int) -> Process:
        """Push tiles that lie in the buffer in a weight format, and go through the decoder."""
        config = self._config
        banks = self._machine.banks
        chunks = banks.of(_chunks(i, config) + banks.origins[Kind.READ])
        first = 0
        free = self._after_last_tile(i)
        # The decoder may still be busy with the instruction before.
        earliest = LONG_AGO if self._decoding else self._accepted
        for stop, cycles in _shares(i, len(chunks), config):
            opens = max(free, (yield from self._room()))
            tile = chunks[first:stop]
            count = len(tile)
            start = tile[:FIRST_CHUNKS]
            rest = tile[FIRST_CHUNKS:]
            if len(start):
                yield from self._read_buffer(start, taken, [earliest])
                opens = max(opens, self._passed[-1] + _DECODED - 1)
            if len(rest):
                # The decoder makes room for further chunks as it works through the tile.
                turns = [earliest] * (DECODER_CHUNKS - FIRST_CHUNKS)
                turns += [opens + n * cycles // count for n in range(count - DECODER_CHUNKS)]
                yield from self._read_buffer(rest, taken, turns)
                earliest = turns[-1]
            first = stop
            free = max(opens + cycles, self._passed[-1] + _DECODED + 1)
            self._machine.pushed.append(free - 1)
        self._accepted = free - 1
        self._finish_reading()

    def _matrix(self, i: isa.ReadWeights, taken: int) -> Process:
        """Push the tiles of a matrix in the buffer."""
        config = self._config
        pushed = self._machine.pushed
        banks = self._machine.banks
        free = self._after_last_tile(i)
        for tile in banks.of(_parcels(i, config) + banks.origins[Kind.READ]):
            room = max(free, (yield from self._room()))
            opens = room
            if i.transpose:
                # The transposer has two halves, so this tile needs the second last one gone.
                opens = pushed[-2] - 1 if len(pushed) > 1 else LONG_AGO
            # The first parcel can wait in the fetcher's register until the way opens.
            yield from self._read_buffer(tile, taken, [self._accepted, opens])
            self._accepted = max(self._passed[-1] + 1, opens)
            if i.transpose:
                pushed.append(max(self._accepted + latencies.TRANSPOSE, room) + config.rows - 1)
            else:
                pushed.append(self._accepted)
            free = pushed[-1] + 1
        self._finish_reading()


_DECODED = latencies.UNPACK + 2
"""From a tile's last chunk to its last row in the FIFO, if that chunk ends two rows."""


def _way_from_memory(i: isa.ReadWeights, config: Config) -> tuple[int, int]:
    """The cycles from a tile's last beat to its push, and the beats that pass while it waits."""
    waiting = latencies.waiting_parcels(config)
    latency = WAITING_LATENCY if waiting else 0
    if format_of(i) is not PLAIN:
        chunks = waiting + DECODER_CHUNKS
        return latency + _DECODED, chunks * chunk_bytes(config) // config.weight_bus_bytes
    # One load waits in the fetcher's register, and the next at its last beat.
    load_beats = config.load_rows * PLAIN.row_bytes(config) // config.weight_bus_bytes
    return latency + 1, (waiting + 2) * load_beats - 1


def _shares(i: isa.ReadWeights, reads: int, config: Config) -> list[tuple[int, int]]:
    """For each tile: how many of the ``reads`` it takes to reach its end, and the fetcher's cycles.

    The model does not see the bytes, so tiles that vary in size each count as their mean.
    """
    return _even_shares(i.tiles, reads, format_of(i).tile_cycles(i, config))


@lru_cache(maxsize=64)
def _even_shares(tiles: int, reads: int, each: float) -> list[tuple[int, int]]:
    return [
        (ceil_div((tile + 1) * reads, tiles), int((tile + 1) * each) - int(tile * each))
        for tile in range(tiles)
    ]


def _chunks(i: isa.ReadWeights, config: Config) -> Integers:
    """The first and the last byte of each chunk in the buffer."""
    size = format_of(i).size(i, config)
    check_length(buffer_reads(i, config), i.mnemonic)
    starts = np.arange(0, size, chunk_bytes(config))
    lasts = np.minimum(starts + chunk_bytes(config), size) - 1
    return np.array([i.source + starts, i.source + lasts])


def _parcels(i: isa.ReadWeights, config: Config) -> Integers:
    """The first and the last byte of each tile's parcels. Those outside the matrix read byte 0.

    The matrix lies in the buffer as ``height`` runs of ``width`` bytes: its rows, or its columns.
    """
    check_length(buffer_reads(i, config), i.mnemonic)
    runs, size = (config.cols, config.rows) if i.transpose else (config.rows, config.cols)
    height, width = (i.width, i.depth) if i.transpose else (i.depth, i.width)
    tiles = np.arange(i.tiles_pushed(config)).reshape(-1, 1)
    group, in_group = np.divmod(tiles, ceil_div(i.depth, config.rows))
    down, across = (group, in_group) if i.transpose else (in_group, group)
    together = config.load_rows if reads_whole_loads(config, i) else 1
    first_run = down * runs + np.arange(0, runs, together)
    last_run = np.minimum(first_run + together, height) - 1
    first = first_run * i.step + across * size
    last = last_run * i.step + np.minimum((across + 1) * size, width) - 1
    return np.where(first_run < height, i.source + np.array([first, last]), 0)
