"""What instructions cost in cycles, when nothing gets in their way.

The scheduler plans with these costs, and the timing model adds the queues and conflicts to them.
Both take the hardware's latencies from :mod:`systolica.isa.latencies`.

A cost that takes a ``memory`` assumes that its port has that to itself. Without one, it is for the
``ideal`` memory of the config.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.config import Config, ceil_div
from systolica.isa.instructions import Function, Type
from systolica.isa.keys import shape_key
from systolica.isa.memory import MemorySystem
from systolica.isa.tiles import (
    PLAIN,
    Weights,
    available_formats,
    bytes_read,
    cut_tiles,
    format_of,
    reads_matrix,
    reads_whole_loads,
    store_smallest,
)

SOFTMAX_START = 8
"""The least that fetching the first pixel for two of its passes costs. It is fitted to the RTL."""
TABLE_LOAD = isa.TABLE_ENTRIES // Type.INT32.size
"""The steps that load a table, four entries each."""
CODE_BYTES = 12
"""What an instruction takes of a compiled network's code, on average."""
SAMPLED_TILES = 4
"""So many of a layer's tiles stand for all, before it is packed."""
_SIZES = [kind.size for kind in Type]


def _or_own(memory: MemorySystem | None, config: Config) -> MemorySystem:
    return memory or _own_memory(config.memory_latency, config.weight_bandwidth)


@lru_cache
def _own_memory(latency: int, weight_bandwidth: float) -> MemorySystem:
    return MemorySystem(latency=latency, weight_bandwidth=weight_bandwidth)


def read_trip(config: Config, memory: MemorySystem | None = None) -> float:
    """Cycles that a reader takes for all its beats in flight, if only latency holds it back.

    It asks for a burst, waits for memory, and may ask again once it has used that burst's beats.
    """
    first_beat = _or_own(memory, config).latency + latencies.MEMORY_READ
    return first_beat + (latencies.BURST_BEATS - 1) + latencies.CREDIT


def port_cycles(beats: Any, bursts: Any, pace: float, memory: MemorySystem) -> Any:
    """Cycles in which memory moves ``beats`` in ``bursts``, for a port that has it to itself.

    A memory with 8 bursts in flight and a latency of 60 starts a burst every 7.5 cycles at best.
    So short bursts cost far more than their beats. A DRAM also loses its share to refreshes.
    """
    cycles = beats * pace
    if memory.dram:
        cycles = cycles / (1 - memory.dram.refresh_cycles / memory.dram.refresh_interval)
    if memory.bursts:
        cycles = np.maximum(cycles, (cycles + bursts * memory.latency) / memory.bursts)
    return cycles


def weight_port_cycles(size: float, config: Config, memory: MemorySystem | None = None) -> float:
    """The cycles in which ``size`` bytes of a long read come through the weight port."""
    memory = _or_own(memory, config)
    beats = size / config.weight_bus_bytes
    port = port_cycles(beats, beats / latencies.BURST_BEATS, memory.weight_pace(config), memory)
    trips = beats / latencies.BEATS_IN_FLIGHT * read_trip(config, memory)
    return float(max(round(port, 6), trips))


def tile_cycles(config: Config, memory: MemorySystem | None = None) -> int:
    """The least cycles from one plain tile to the next, through the weight port into the array.

    Where the weights are not known, the compiler plans with this. A packed tile is never slower.
    """
    port = weight_port_cycles(PLAIN.tile_bytes(config), config, memory)
    return math.ceil(max(config.cell_rows, port))


def tile_cycles_of(weights: Weights, zero_point: int, config: Config) -> int:
    """The same for constant ``weights``, judged by their first few tiles in the smallest format."""
    plain = tile_cycles(config)
    if plain == config.cell_rows or available_formats(config) == [PLAIN]:
        return plain
    first_group = weights[: config.cols].reshape(min(len(weights), config.cols), -1)
    tiles = cut_tiles(first_group[:, : SAMPLED_TILES * config.rows].T, config, zero_point)
    read = store_smallest(tiles, zero_point, config).read
    return min(plain, ceil_div(fetch_cycles(read, config), len(tiles)))


def gains_by_both_ports(config: Config, vectors: int = 1) -> bool:
    """Whether tiles that each meet so many ``vectors`` are quicker if half of them are held.

    They are not if the limit is the memory itself, which the host port may share.
    """
    beats = PLAIN.tile_bytes(config) / config.weight_bus_bytes
    waits_for_port = max(vectors, config.cell_rows) < beats == tile_cycles(config)
    return waits_for_port and config.buffer_weights and reads_whole_loads(config)


def fetch_cycles(i: isa.ReadWeights, config: Config, memory: MemorySystem | None = None) -> int:
    """Cycles in which ``i`` pushes its tiles, if the Weight FIFO has room for them."""
    if reads_matrix(i):
        rows = config.cell_rows if reads_whole_loads(config, i) else config.rows
        return i.tiles_pushed(config) * rows
    decoding = i.tiles * format_of(i).tile_cycles(i, config)
    return math.ceil(max(decoding, weight_port_cycles(bytes_read(i, config), config, memory)))


def multiply_cycles(
    i: isa.MatrixMultiply, read: isa.ReadWeights, config: Config, port_idle: float
) -> float:
    """How long ``i`` takes with the tiles of ``read``.

    Where the fetcher has a queue, it has filled that in the ``port_idle`` cycles since the weight
    port was last needed.
    """
    fetching: float = fetch_cycles(read, config)
    if not read.from_buffer and not read.needs_decoder:
        queued = latencies.waiting_parcels(config) * config.load_rows * PLAIN.row_bytes(config)
        fetching -= min(port_idle, queued / config.weight_bus_bytes)
    return max(i.tiles_popped(config) * max(vectors(i), config.cell_rows), fetching)


def sum_latency(config: Config) -> int:
    """Cycles from a ``matrix_multiply``'s last vector to its ``done``."""
    return latencies.array_crossing(config) + latencies.SUM


def array_latency(config: Config) -> int:
    """Cycles from a ``matrix_multiply``'s last vector to the start of what waits for it."""
    return sum_latency(config) + latencies.WAIT + latencies.MATRIX


def vectors(i: isa.MatrixMultiply) -> int:
    """Vectors that pass each tile."""
    if i.depthwise:
        return (i.height + i.window_height - 1) * (i.width + i.window_width - 1)
    return i.height * i.width * i.planes


def words_touched(size: Any, alignment: int, word: int) -> Any:
    """Words that ``size`` bytes touch on average, if they start on ``alignment``."""
    step = math.gcd(alignment, word)
    return (ceil_div(size, step) * step + word - step) / word


def run_beats(size: Any, alignment: int, config: Config) -> Any:
    """Beats of the host bus that a run touches on average, if it starts on ``alignment``."""
    return words_touched(size, alignment, config.host_bus_bytes)


def transfer_beats(i: isa.Transfer, config: Config) -> int:
    """Beats of the host bus that a transfer takes."""
    bus = config.host_bus_bytes
    return _beats(i.host % bus, i.host_step % bus, i.size, i.count, bus)


@lru_cache(maxsize=4096)
def _beats(first: int, step: int, size: int, count: int, bus: int) -> int:
    # Runs that are `bus` apart start on the same byte lane.
    return sum(
        ceil_div((first + run * step) % bus + size, bus) * ceil_div(count - run, bus)
        for run in range(min(count, bus))
    )


def accesses(channels: int, size: int, config: Config) -> int:
    """Buffer accesses for a pixel's values of ``size`` bytes, a slice of lanes at a time."""
    slices, rest = divmod(channels, config.lanes)
    word = config.word_bytes
    return slices * ceil_div(config.lanes * size, word) + ceil_div(rest * size, word)


class Activation(NamedTuple):
    """The work of an ``activate``."""

    steps: int
    """Cycles from its command to its last step."""
    tail: int
    """Cycles from then to the end of its writes: as a rule, the words of the last result."""
    reads: int
    writes: int
    """Accesses to the buffer."""
    rows: int
    """Reads of the accumulators."""


def softmax_pixel_steps(channels: int) -> int:
    """Cycles from one pixel of a softmax to the next.

    Each value is looked up twice, each chunk is fetched three times, and the reciprocal takes its
    time. A single value waits for the reciprocal in a register, and so frees the queue of chunks:
    the fetches for later pixels then fall into that wait, and cost nothing.
    """
    fetches = 3 * ceil_div(channels, latencies.SOFTMAX_CHUNK) if channels > 1 else 0
    # An output takes two cycles. Fetches fill some of the gaps, and the next pixel's look-ups two.
    gaps = max(channels - 2 - ceil_div(channels - 1, latencies.SOFTMAX_CHUNK), 0)
    return 2 * channels + fetches + gaps + latencies.SOFTMAX_PIXEL


def activation(i: isa.Activate, config: Config) -> Activation:
    """The work of ``i``, if no read has to wait."""
    pixels = i.height * i.width
    values = pixels * i.channels
    if i.function == Function.SOFTMAX:
        chunks = ceil_div(i.channels, latencies.SOFTMAX_CHUNK)
        reads = 2 * values + 3 * pixels * chunks
        start = max(SOFTMAX_START - 2 * chunks, 0)
        # At the end, no fetches are left to fill the gaps between the outputs.
        gaps = i.channels - 1 - max(chunks - latencies.SOFTMAX_CHUNKS_AHEAD, 0)
        first_pixel = start + reads // pixels + gaps + latencies.SOFTMAX_PIXEL
        steps = first_pixel + (pixels - 1) * softmax_pixel_steps(i.channels)
        return Activation(steps, tail=1, reads=reads, writes=values, rows=0)
    if i.function in isa.CURVES:
        return Activation(latencies.SIGMOID + values, 1, values, values, 0)

    # The whole slices of `lanes` channels are all alike, and a narrower one may follow them.
    steps = reads = TABLE_LOAD if i.use_table and not i.keep_table else 0
    tail = writes = 0
    slices, rest = divmod(i.channels, config.lanes)
    for count, channels in (slices, config.lanes), (rest > 0, rest):
        if count:
            work = slice_work(i, channels, config)
            steps += (work.lead(tail) if writes else work.parameters + work.steps) + (
                count - 1
            ) * work.lead(work.tail)
            steps += count * ((pixels - 1) * work.pace + work.pause)
            reads += count * (work.parameters + pixels * work.reads)
            writes += count * pixels * work.writes
            tail = work.tail
    rows = 0 if i.from_buffer else (slices + (rest > 0)) * pixels * i.planes
    return Activation(steps, tail, reads, writes, rows)


class SliceWork(NamedTuple):
    """The work for one slice of ``lanes`` channels."""

    parameters: int
    """Steps that fetch the slice's parameters."""
    steps: int
    """Cycles from a pixel's first step to its last."""
    spacing: int
    """The least cycles from one pixel to the next, as far as the lanes' multiplier goes."""
    pace: int
    """Cycles from one pixel to the next."""
    pause: int
    """Cycles after the last pixel's last step."""
    tail: int
    """Cycles after that pause until the last pixel has been written."""
    reads: int
    writes: int
    """A pixel's accesses to the buffer."""

    def lead(self, tail: int) -> int:
        """Cycles from the end of a slice with ``tail`` to the end of this one's first pixel."""
        return max(self.parameters + self.steps, self.spacing, tail)


def slice_work(i: isa.Activate, channels: int, config: Config) -> SliceWork:
    """The work for a slice that has ``channels``.

    A step that scales a value in two halves cannot come straight after another that scales. So the
    terms of a pixel each take their reads or their passes, whichever are more.
    """

    def words(kind: int, broadcast: int = 0) -> int:
        return 1 if broadcast else ceil_div(channels * _SIZES[kind], config.word_bytes)

    parameters = (i.use_bias + i.per_channel) * words(Type.INT32) + i.per_channel
    writes = ceil_div(channels * i.result_bytes, config.word_bytes)
    source = words(i.source_type, i.broadcast) if i.from_buffer else 1
    second = words(i.second_type, i.second_broadcast)
    reads = source * i.from_buffer
    passes = 1 if i.narrow else 2

    if i.function == Function.MULTIPLY:
        steps = source + second
        clashes = latencies.NARROW_PRODUCT_CLASHES if i.narrow else latencies.PRODUCT_CLASHES
        pace = max(steps, writes)
        while pace in clashes:
            pace += 1
        pause = latencies.PRODUCT_LAG
        spacing = max(clashes) + 1 - pause
        return SliceWork(parameters, steps, spacing, pace, pause, writes, reads + second, writes)

    if i.function == Function.ADD:
        reads += second
        # The source is scaled with its own last word, or with the first of several of the second.
        long_second = second > 1
        later = max(second, long_second + (2 if i.second_type == Type.INT32 else 1))
        steps = source + later
        spacing = steps if long_second else max(source, passes) + later
    elif i.is_exact:
        reads = second if i.high_bias else 0
        steps = reads + 2 * i.planes - (not i.high_bias)
        spacing = max(reads, 2 * i.high_bias) + 2 * i.planes
        if i.whole:
            pause = latencies.whole_pause(config)
            return SliceWork(
                parameters, steps, 0, steps + pause, pause, writes - pause, reads, writes
            )
    else:
        reads *= i.pool_height * i.pool_width
        steps = (reads or i.planes) + (i.function == Function.MAX and i.use_bias)
        spacing = max(steps, passes)
    return SliceWork(parameters, steps, spacing, max(spacing, writes), 0, writes, reads, writes)


def transfer_cycles(i: isa.Transfer, config: Config, memory: MemorySystem | None = None) -> float:
    """Cycles in which memory serves a transfer. Each run is at least one burst."""
    memory = _or_own(memory, config)
    beats = transfer_beats(i, config)
    bursts = i.count + (beats - i.count) / latencies.BURST_BEATS
    return float(port_cycles(beats, bursts, memory.host_pace(config), memory))


class Cycles(NamedTuple):
    """What an instruction takes."""

    busy: float
    """How long it occupies its unit."""
    latency: int
    """How much later what waits for it starts."""


def cycles_of_each(
    code: Iterable[isa.Instruction], config: Config, memory: MemorySystem | None = None
) -> Iterator[Cycles]:
    """As :func:`cycles`. A long program has few shapes, and each is worked out once."""
    known: dict[Hashable, Cycles] = {}
    for i in code:
        # A transfer's beats also depend on the byte lane in which it starts.
        lane = i.host % config.host_bus_bytes if isinstance(i, isa.Transfer) else 0
        key = shape_key(i), lane
        if (found := known.get(key)) is None:
            found = known[key] = cycles(i, config, memory)
        yield found


def cycles(i: isa.Instruction, config: Config, memory: MemorySystem | None = None) -> Cycles:
    """What one instruction takes."""
    memory = _or_own(memory, config)
    match i:
        case isa.ReadHostMemory():
            latency = latencies.ASK + latencies.MEMORY_READ + latencies.DMA_IN + memory.latency
            trips = transfer_beats(i, config) / latencies.BEATS_IN_FLIGHT
            busy = max(transfer_cycles(i, config, memory), trips * read_trip(config, memory))
            return Cycles(busy, latency + latencies.WAIT - 1)
        case isa.WriteHostMemory():
            latency = latencies.DMA_OUT + memory.latency
            return Cycles(transfer_cycles(i, config, memory), latency + latencies.WAIT)
        case isa.MatrixMultiply():
            each = max(vectors(i), tile_cycles(config, memory=memory))
            return Cycles(i.tiles_popped(config) * each, array_latency(config))
        case isa.Activate():
            work = activation(i, config)
            latency = latencies.ACTIVATE + work.tail + latencies.WAIT - latencies.ACTIVATE_GAP
            return Cycles(work.steps + latencies.ACTIVATE_GAP, latency)
    return Cycles(0, 1)
