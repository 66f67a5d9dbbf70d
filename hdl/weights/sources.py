"""The weight fetcher's two sources of bytes: weight memory and the Unified Buffer.

Each takes a ``read_weights``, reads ahead, and gives the bytes in *parcels*. A parcel is a row of a
tile, a whole load of rows, a column if the tile is transposed, or a chunk of bytes for a decoder.
The sources treat all formats that have a decoder alike.

Weight memory holds ready-made tiles, so an instruction is one span of consecutive bytes. So are
encoded tiles in the buffer. But the buffer can also hold an ordinary matrix that the program has
computed, such as attention's keys, which is cut into tiles as it is read. On a 16×16 array, a
matrix of ``depth = 20`` and ``width = 10`` gives two tiles of 16 parcels. Each has 10 real bytes,
except the last 12, which have none. Whatever is not real becomes a weight of zero.
"""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from systolica.hdl import ports
from systolica.hdl.buffer.reader import BufferReader
from systolica.hdl.dma.bursts import Bursts, MemoryPort, MemoryPortSignature
from systolica.hdl.dma.memory_reader import SpanReader
from systolica.hdl.lib import axi
from systolica.hdl.lib.latency import check_latency
from systolica.hdl.lib.loops import Loop, Loops
from systolica.hdl.lib.pipeline import Queue, tally
from systolica.hdl.lib.stage import StreamRegister, handshake, transfers
from systolica.isa import latencies
from systolica.isa.config import Config
from systolica.isa.instructions import ReadWeights
from systolica.isa.instructions.matrix import FORMAT_FLAGS
from systolica.isa.packed import chunk_bytes
from systolica.isa.registers import Fault
from systolica.isa.tiles import PLAIN, reads_whole_loads


def parcel_layout(config: Config) -> data.StructLayout:
    """Only the first ``size`` bytes are real. ``last`` marks an instruction's last parcel."""
    column = config.rows * config.buffer_weights
    chunk = chunk_bytes(config) * config.has_weight_decoder
    width = max(config.load_rows * config.cols, column, chunk)
    return data.StructLayout(
        {"data": data.ArrayLayout(8, width), "size": range(width + 1), "whole_load": 1, "last": 1}
    )


def needs_decoder(command: data.View) -> Value:
    """Whether a command reads ``size`` bytes for a decoder."""
    has_flag: Value = Cat(command[flag] for flag in FORMAT_FLAGS).any()
    return has_flag


class Source(wiring.Component):
    """The ports that the two sources have in common."""

    command: stream.Interface
    """The instructions that read this source."""
    parcels: stream.Interface
    """Their bytes."""
    fault: data.View
    """Set if a read is out of range, or if memory answers with an error."""

    def __init__(self, config: Config, members: dict[str, Any]) -> None:
        self._config = config
        super().__init__(
            {
                "command": In(stream.Signature(ports.command_layout(ReadWeights, config))),
                "parcels": Out(stream.Signature(parcel_layout(config))),
                "fault": Out(ports.FAULT_LAYOUT),
                **members,
            }
        )


class MemorySource(Source):
    """Read weight memory, and give loads of plain tiles or chunks for a decoder.

    An array that loads several rows at a time takes tiles faster than one port brings them, so the
    compiler sends some through the buffer (``codegen/both_ports.py``). For such an array this
    source has a queue of parcels, which the weight port fills while the buffer has its turn.

    Latency: ``latencies.ASK`` from a command to asking for its first burst, and 2 cycles from the
    bus's data to its parcel, or 4 with the queue. Throughput: 1 beat per cycle.
    """

    port: MemoryPort
    """The window of weight memory, and the means to stop."""
    bus: axi.ReadBus
    """Reads weight memory."""

    def __init__(self, config: Config) -> None:
        bus = axi.read_signature(config.weight_bus_bytes)
        super().__init__(config, {"port": In(MemoryPortSignature()), "bus": Out(bus)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        beats = self._read(m)
        parcels = self.parcels
        if depth := latencies.waiting_parcels(self._config):
            m.submodules.waiting = waiting = Queue(parcels.payload.shape(), depth, buffered=True)
            wiring.connect(m, waiting.o, wiring.flipped(self.parcels))
            parcels = waiting.i
            if not self._config.has_weight_decoder:
                # Synthesis cannot see that a RAM holds constants, and block RAM answers late.
                m.d.comb += self._whole_load(self.parcels.payload)

        to_decode = beats.payload.place.label.tag.any()
        loads = self._loads(m, beats, ~to_decode)
        chunks = self._chunks(m, beats, to_decode)
        for found, chosen in (loads, ~to_decode), (chunks, to_decode):
            with m.If(chosen):
                m.d.comb += handshake(found, parcels)
                m.d.comb += parcels.payload.eq(found.payload)
        return m

    def _read(self, m: Module) -> stream.Interface:
        """The beats of each command. Their tag says whether they are for a decoder."""
        config = self._config
        bus_bytes = config.weight_bus_bytes
        tile_bytes = PLAIN.tile_bytes(config)
        tag_bits = int(config.has_weight_decoder)
        shortest = 1 if config.has_weight_decoder else tile_bytes
        cutter = Bursts(config, bus_bytes, tag_bits, Fault.WEIGHT_RANGE, shortest)
        whole_tiles = latencies.BEATS_IN_FLIGHT * bus_bytes // tile_bytes
        most_spans = whole_tiles + 2
        if config.has_weight_decoder:
            most_spans = latencies.weight_commands_in_flight(config)
        m.submodules.reader = reader = SpanReader(cutter, most_spans)
        m.submodules.spans = spans = StreamRegister(reader.spans.payload.shape())
        check_latency(latencies.ASK, spans=spans.latency, cutter=cutter.latency)
        wiring.connect(m, wiring.flipped(self.port), reader.port)
        wiring.connect(m, reader.bus, wiring.flipped(self.bus))
        wiring.connect(m, spans.o, reader.spans)
        reader.report(m, self.fault)

        command = self.command.payload
        span = spans.i.payload
        misaligned = command.address[: exact_log2(bus_bytes)].any()
        m.d.comb += [
            *handshake(self.command, spans.i),
            span.start.eq(command.address),
            span.size.eq(Mux(needs_decoder(command), command.size, command.tiles * tile_bytes)),
            span.fault.eq(Mux(misaligned, Fault.WEIGHT_RANGE, Fault.NONE)),
            span.label.index.eq(command.index),
            span.label.last.eq(1),
            span.label.tag.eq(needs_decoder(command)),
        ]
        return reader.beats

    def _loads(self, m: Module, beats: stream.Interface, chosen: Value) -> stream.Interface:
        """The beats of plain tiles as loads, without the padding of their rows.

        A load that is wider than the bus gathers its earlier beats in a shift register, and is
        complete as its last beat arrives.
        """
        config = self._config
        loads: stream.Interface = stream.Signature(parcel_layout(config)).create()
        beat_bits = len(beats.payload.data)
        row_bits = 8 * PLAIN.row_bytes(config)
        count = config.load_rows * row_bits // beat_bits
        earlier = Signal(beat_bits * (count - 1), reset_less=True)
        padded = Cat(earlier, beats.payload.data)
        taken = transfers(beats) & chosen
        completes = tally(m, count, taken) == count - 1
        with m.If(taken):
            m.d.sync += earlier.eq(padded[beat_bits:])
        with m.If(chosen):
            m.d.comb += beats.ready.eq(loads.ready | ~completes)
        rows = (padded.word_select(row, row_bits) for row in range(config.load_rows))
        m.d.comb += [
            loads.valid.eq(beats.valid & completes),
            loads.payload.data.eq(Cat(row[: 8 * config.cols] for row in rows)),
            *self._whole_load(loads.payload),
            loads.payload.last.eq(beats.payload.place.label.last),
        ]
        return loads

    def _whole_load(self, parcel: data.View) -> list[Any]:
        """Assignments that mark a parcel as a whole load."""
        config = self._config
        return [parcel.size.eq(config.load_rows * config.cols), parcel.whole_load.eq(1)]

    def _chunks(self, m: Module, beats: stream.Interface, chosen: Value) -> stream.Interface:
        """The beats for a decoder as chunks. Only a very wide bus has several in a beat."""
        config = self._config
        chunks: stream.Interface = stream.Signature(parcel_layout(config)).create()
        beat = beats.payload
        size = chunk_bytes(config)
        number = Signal(range(config.weight_bus_bytes // size))
        left = beat.place.size - number * size
        ends_beat = left <= size if len(number) else 1
        with m.If(transfers(chunks)):
            m.d.sync += number.eq(Mux(ends_beat, 0, number + 1))
        with m.If(chosen):
            m.d.comb += beats.ready.eq(chunks.ready & ends_beat)
        m.d.comb += [
            chunks.valid.eq(beats.valid),
            chunks.payload.data.eq(beat.data.word_select(number, 8 * size)),
            chunks.payload.size.eq(Mux(ends_beat, left, size)),
            chunks.payload.last.eq(beat.place.label.last & ends_beat),
        ]
        return chunks


class BufferSource(Source):
    """Read the Unified Buffer: a matrix, tile by tile in the order of ``matrix_multiply``.

    ::

        for group in range(0, width, cols):
            for top in range(0, depth, rows):
                for each row of the tile, or each load, or each column:
                    read it

    For a decoder, each of these loops runs once, and a fourth inside them walks over the chunks.

    Latency: ``latencies.WEIGHT_BUFFER_READ`` from a command to its first read, and
    ``latencies.STREAMED_READ`` from a read to its parcel. Throughput: 1 parcel per cycle.
    """

    buffer: ports.BufferReadPort
    """Reads the Unified Buffer."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, {"buffer": Out(ports.BufferReadSignature(config))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config = self._config
        parcel = self.parcels.payload
        tag = data.StructLayout({"whole_load": 1, "last": 1})
        m.submodules.loops = loops = Loops()
        width = min(len(parcel.data), config.word_bytes)
        m.submodules.reader = reader = BufferReader(config, width, tag)
        wiring.connect(m, reader.buffer, wiring.flipped(self.buffer))
        check_latency(latencies.WEIGHT_BUFFER_READ, loops=loops.latency, reader=reader.ask_latency)

        read = reader.i.payload
        whole_load = self._by_loads()
        address, size, outside = self._nest(loops, whole_load)
        fault: Any = Signal(ports.FAULT_LAYOUT)
        index = loops.hold(self.command.payload.index)
        m.d.comb += self.fault.eq(fault)
        with m.If((fault.cause == Fault.NONE) & loops.step.valid & outside):
            m.d.sync += fault.cause.eq(Fault.BUFFER_RANGE)
            m.d.sync += fault.index.eq(index)

        # A parcel that is not real is a read of no bytes, so that it keeps its place in the order.
        with m.If((size != 0) & ~outside):
            m.d.comb += read.address.eq(address)
            m.d.comb += read.size.eq(size)
        word = reader.o.payload
        m.d.comb += [
            *handshake(self.command, loops.start),
            *handshake(loops.step, reader.i),
            read.tag.whole_load.eq(loops.hold(whole_load)),
            read.tag.last.eq(loops.last),
            *handshake(reader.o, self.parcels),
            parcel.data.eq(word.data),
            parcel.size.eq(word.size),
            parcel.whole_load.eq(word.tag.whole_load),
            parcel.last.eq(word.tag.last),
        ]
        return m

    def _by_loads(self) -> Value:
        """Whether the command's rows adjoin, so that one read brings a whole load of them."""
        command = self.command.payload
        cols = self._config.cols
        if not reads_whole_loads(self._config):
            return Value.cast(0)
        adjoin: Value = (command.width == cols) & (command.step == cols) & (command.transpose == 0)
        return adjoin

    def _nest(self, loops: Loops, by_loads: Value) -> tuple[Value, Value, Value]:
        """Declare the loops. Returns a step's address and size, and whether it is out of range."""
        config = self._config
        command = self.command.payload
        rows = config.rows
        cols = config.cols
        step = command.step
        transpose = command.transpose
        to_decode = needs_decoder(command)
        group = loops.loop(Mux(to_decode, 1, command.width), stride=cols)
        top = loops.loop(Mux(to_decode, 1, command.depth), stride=rows)
        reads = Mux(transpose, cols, Mux(by_loads, config.cell_rows, rows))
        within = loops.loop(Mux(to_decode, 1, reads))

        def past(count: int) -> Any:
            """The step over a whole tile of ``count`` rows or columns.

            It is taken only after all ``count`` of them were found within the buffer. So
            ``(count - 1) * step < buffer_bytes``, and the product needs no more bits than these.
            """
            longest = count * (config.buffer_bytes - 1) // (count - 1)
            return (count * step)[: longest.bit_length()]

        steps: dict[Loop, Any] = {
            group: Mux(transpose, past(cols), cols),
            top: Mux(transpose, rows, past(rows)),
            within: Mux(by_loads, config.load_rows * cols, step),
        }
        passed = {within: Mux(by_loads, config.load_rows, 1)}
        number = loops.offset(range(max(rows, cols)), 0, passed).value

        # The part of this tile that lies within the matrix.
        real_cols = group.taken
        real_rows = top.taken
        by_columns = loops.hold(transpose)
        is_real = number < Mux(by_columns, real_cols, real_rows)
        size = Mux(by_columns, real_rows, real_cols)
        if reads_whole_loads(config):
            is_whole = loops.hold(by_loads) & (number + config.load_rows <= real_rows)
            size = Mux(is_whole, config.load_rows * cols, size)

        too_long: Any = 0
        if config.has_weight_decoder:
            # The end is checked first, so that a read past the buffer gives the decoder no bytes.
            size_bits = config.buffer_bytes.bit_length()
            encoded_bytes = command.size[:size_bits]
            passes_end = command.source + encoded_bytes > config.buffer_bytes
            too_long = loops.hold(to_decode & (passes_end | command.size[size_bits:].any()))
            chunk = loops.loop(Mux(to_decode, encoded_bytes, 1), stride=chunk_bytes(config))
            steps[chunk] = chunk.stride
            size = Mux(loops.hold(to_decode), chunk.taken, size)

        address = loops.offset(command.source.shape(), command.source, steps)
        outside = is_real & (address.overflow | (address.value + size > config.buffer_bytes))
        return address.value, Mux(is_real, size, 0), outside | too_long
