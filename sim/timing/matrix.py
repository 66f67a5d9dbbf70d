"""The array, tile by tile, and the banks that its vectors use."""

import itertools
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.config import Config, ceil_div
from systolica.isa.instructions import Unit
from systolica.isa.keys import shape_key
from systolica.isa.registers import Counter, Fault
from systolica.sim.backend import FaultError
from systolica.sim.timing.banks import NOWHERE, ROW_BANKS, Integers, Kind
from systolica.sim.timing.events import LONG_AGO, Log, Process
from systolica.sim.timing.machine import Machine
from systolica.sim.timing.shapes import Shapes

BLOCK = 4096
"""Vectors whose banks are worked out at once."""


class _Block(NamedTuple):
    """Consecutive tiles of an instruction, about ``BLOCK`` vectors in all."""

    instruction: isa.MatrixMultiply
    within: range
    """Of the instruction's tiles."""
    end: int
    """Of all the program's tiles, the first after the block."""
    vectors: int


class Array:
    """``matrix_multiply``. Nothing at a bank holds it up."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._config = machine.config
        self._banks = machine.banks
        self._shapes = Shapes(_vectors, lambda pattern: pattern[0].size)
        self._placed = Shapes(self._place, lambda masks: masks[0].size)
        self._switches = Log()
        """The cycle of each tile's first vector."""
        self._switched = Log([0])
        """How many tiles have been switched to, at the start and after each instruction."""
        self._blocks: deque[_Block] = deque()
        self._noted = 0
        """Tiles whose banks are noted."""
        self._lags = latencies.VECTOR_READ, cost.sum_latency(self._config) - latencies.ACCUMULATE

    def preload(self) -> Process:
        """Load each instruction's first tile into the shadow weights, even before it is dealt.

        That frees a place in the Weight FIFO, which a ``read_weights`` before a barrier may need.
        """
        pushed = self._machine.pushed
        loaded = self._machine.loaded
        for number in itertools.count():
            tile = yield from self._switched.at(number)
            whole = yield from pushed.at(tile)
            if len(loaded) == tile:
                load = whole + latencies.TILE - 1
                if tile:
                    load = max(load, loaded[-1] + self._config.cell_rows, self._switches[-1])
                loaded.append(load)

    def multiply(self) -> Process:
        """The unit's process."""
        machine = self._machine
        config = self._config
        switches = self._switches
        queue = machine.queues[Unit.MATRIX]
        counts = machine.counts
        pushed = machine.pushed
        loaded = machine.loaded
        load_cycles = config.cell_rows
        lead = latencies.TILE - 1
        latency = cost.sum_latency(config)
        drain = latencies.line_buffer_drain(config)
        load = switch = free = start = lines_free = LONG_AGO
        line = 0
        for number, i in enumerate(queue.instructions):
            offered = yield from queue.offered(number)
            held_from = max(queue.dealt[number] + latencies.DEAL, free + 1)
            counts[Counter.WAIT_STALL] += max(offered - held_from, 0)
            taken = max(offered, start + 1)
            queue.taken.append(taken)
            free = max(free, taken + latencies.MATRIX)
            uses_lines = i.depthwise and i.window_height > 1
            if uses_lines and i.width + i.window_width != line:
                line = i.width + i.window_width
                free = max(free, lines_free)
            start = free - 1

            if i.height * i.width * i.planes > config.accumulator_rows:
                raise FaultError(Fault.ACCUMULATOR_RANGE, queue.indices[number])
            vectors = cost.vectors(i)
            tiles = i.tiles_popped(config)
            first = len(switches)
            end = first + tiles
            most = ceil_div(BLOCK, vectors)
            for tile in range(0, tiles, most):
                within = range(tile, min(tile + most, tiles))
                self._blocks.append(_Block(i, within, first + within.stop, vectors))
            # The loop below finds the same cycle for a tile that `preload` has loaded.
            yield from pushed.at(first)
            del loaded[first:]
            while len(loaded) < end:
                while len(pushed) <= len(loaded):
                    yield pushed
                # A tile loads once it is whole, the last load is over and the shadow is free. It
                # is switched to a cycle later, or when the last pass ends. These are maxima,
                # written as tests because a large model has millions of tiles.
                for whole in pushed[len(loaded) : end]:
                    load += load_cycles
                    if whole + lead > load:
                        load = whole + lead
                    if switch > load:
                        load = switch
                    loaded.append(load)
                    switch = free if free > load + 1 else load + 1
                    switches.append(switch)
                    free = switch + vectors
            self._switched.append(end)
            counts[Counter.ARRAY_ACTIVE] += tiles * vectors
            counts[Counter.WEIGHT_STALL] += free - (start + 1) - tiles * vectors
            queue.began.append(switches[first])
            queue.done.append(free - 1 + latency)
            if uses_lines:
                lines_free = free + drain - 1

    def catch_up(self, until: int) -> None:
        """Note the banks of every tile that starts before ``until``, and of more on the page."""
        switches = self._switches
        banks = self._banks
        while (tile := self._noted) < len(switches) and switches[tile] < until:
            block = self._blocks[0]
            self._noted = end = bisect_left(
                switches, banks.end, tile, min(block.end, len(switches))
            )
            if (tile := bisect_left(switches, banks.first, tile, end)) < end:
                self._note(block, tile, end)
            if end == block.end:
                self._blocks.popleft()

    def _note(self, block: _Block, tile: int, end: int) -> None:
        (i, within, _, vectors) = block
        switches = self._switches[tile:end]
        shape = shape_key(i), i.accumulator % ROW_BANKS, within.start
        both = self._placed.get((shape, i.source), shape, i, within)
        first = (tile - block.end + len(within)) * vectors
        length = len(switches) * vectors
        cycles: slice | Integers = slice(length)
        if switches[-1] + vectors - switches[0] > length:
            cycles = np.add.outer(switches, np.arange(vectors) - switches[0]).ravel()
        for lag, masks in zip(self._lags, both, strict=True):
            asked = self._banks.asked[switches[0] + lag - self._banks.first :]
            asked[cycles] |= masks[first : first + length]

    def _place(
        self, shape: Hashable, i: isa.MatrixMultiply, tiles: range
    ) -> tuple[Integers, Integers]:
        """The banks of the buffer that each vector reads, and those of the accumulators."""
        offsets, rows = self._shapes.get(shape, i, tiles, self._config)
        words = self._banks.of(offsets + (self._banks.origins[Kind.READ] + i.source))
        return words, rows.astype(words.dtype)


def _vectors(i: isa.MatrixMultiply, tiles: range, config: Config) -> tuple[Integers, Integers]:
    """The first and the last byte of each vector of some tiles, and the bank that it adds to."""
    rows = config.rows
    planes = i.planes
    pieces = ceil_div(i.depth, config.rows)
    loops = i.groups, i.kernel_height, i.kernel_width, 1 if i.depthwise else pieces
    tile = np.arange(tiles.start, tiles.stop).reshape(-1, 1, 1)
    group, ky, kx, piece = np.unravel_index(tile, loops)
    above, beside = (i.window_height - 1, i.window_width - 1) if i.depthwise else (0, 0)
    y = np.arange(i.height + above).reshape(-1, 1)
    x, plane = np.divmod(np.arange((i.width + beside) * planes), planes)

    line = y * i.y_step + (ky * i.kernel_y_step - i.pad_top)
    line[(line < 0) | (line >= i.y_limit)] = NOWHERE
    byte = x * i.x_step + plane * rows
    byte = byte + (
        kx * i.kernel_x_step + group * i.group_step + piece * (rows * planes) - i.pad_left
    )
    if i.depthwise:
        lanes = np.minimum(i.depth - group * config.cols, config.cols)
    else:
        lanes = np.minimum(np.minimum(i.depth - piece * rows, rows) * planes - plane * rows, rows)
    start = np.maximum(byte, 0)
    end = np.minimum(byte + lanes, i.x_limit)
    offsets = line + np.where(start < end, [start, end - 1], NOWHERE)

    pixel = (group * i.height + y - above) * i.width + x
    row = i.accumulator + pixel * (planes + i.skip) + plane
    adds = (y >= above) & (x < i.width) & (ky + kx + piece + i.accumulate > 0)
    return offsets.reshape(2, -1), (adds << row % ROW_BANKS).astype(np.uint8).ravel()
