"""Fetching and dealing instructions, and recording debug tags."""

from systolica.isa import encoding, latencies
from systolica.isa import instructions as isa
from systolica.isa.config import ceil_div
from systolica.isa.registers import Counter
from systolica.sim.timing.events import LONG_AGO, Log, Process
from systolica.sim.timing.machine import Machine
from systolica.sim.timing.transfers import CREDIT, SKID, DmaIn


def processes(machine: Machine, start: int, dma: DmaIn) -> list[Process]:
    """Those of a program whose code lies at ``start``. It shares the host port with ``dma``."""
    bus = machine.config.host_bus_bytes
    sizes = encoding.sizes(machine.code, machine.config)
    beats = ceil_div(sum(sizes), bus)
    machine.counts[Counter.HOST_READ_BYTES] += beats * bus
    arrived = Log()
    used = Log()
    return [
        _fetch(start // bus, beats, arrived, used, dma),
        _deal(machine, sizes, arrived, used),
        _record(machine),
    ]


def _fetch(first: int, total: int, arrived: Log, used: Log, dma: DmaIn) -> Process:
    asked = 0
    while (done := len(arrived)) < total:
        beats = min(latencies.BURST_BEATS - (first + done) % latencies.BURST_BEATS, total - done)
        room = yield from used.at(done - CREDIT)
        asked = max(asked + 1, room + latencies.CREDIT)
        asked, arrivals = yield from dma.fetch(asked, first + done, beats)
        arrived.extend(cycle + latencies.FETCH for cycle in arrivals)


def _deal(machine: Machine, sizes: list[int], arrived: Log, used: Log) -> Process:
    """Decode a word a cycle, and deal. ``used`` logs when each beat leaves the reader's queue."""
    depth = machine.config.queue_depth
    beat_words = machine.config.host_bus_bytes // encoding.WORD_BYTES
    decoded = [LONG_AGO] * SKID  # The cycle of each word, after some that never were.
    cycle = LONG_AGO  # That in which the latest instruction was dealt.
    checked = LONG_AGO  # That in which it was checked.
    for i, size, (queue, needs) in zip(machine.code, sizes, machine.places, strict=True):
        before = cycle
        for _ in range(size // encoding.WORD_BYTES):
            beat, place = divmod(len(decoded) - SKID, beat_words)
            while len(arrived) <= beat:
                yield arrived
            word = max(decoded[-1] + 1, arrived[beat] + place, checked)
            # From its check until it is dealt, the instruction before holds up the decoder.
            decoded.append(word if word == checked else max(word, before + machine.lag))
            if place == beat_words - 1:
                in_turn = arrived[beat] + place - latencies.FETCH
                used.append(max(in_turn, decoded[-1 - SKID] + 1))
        checked = max(decoded[-1] + latencies.DECODE - 1, before + machine.lag)
        cycle = checked + 1
        if queue:
            if (leaving := len(queue.dealt) - depth) >= 0:
                while len(queue.taken) <= leaving:
                    yield queue.taken
                cycle = max(cycle, queue.taken[leaving] + 1 + queue.lag)
            queue.dealt.append(cycle)
            continue
        cycle = cycle + 1 if isinstance(i, isa.Nop) else max(cycle, before + latencies.BARRIER)
        for log, index in needs:
            cycle = max(cycle, (yield from log.at(index)) + latencies.BARRIER)
    machine.counts[Counter.INSTRUCTIONS] = len(machine.code)
    machine.counts[Counter.CYCLES] = cycle + latencies.HALT


def _record(machine: Machine) -> Process:
    for number in range(len(machine.tags.indices)):
        machine.tags.taken.append((yield from machine.tags.offered(number)))
