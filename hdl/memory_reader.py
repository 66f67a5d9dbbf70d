"""Reading memory over AXI: what instruction fetch, DMA in and the weight fetcher share."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from systolica.hdl import axi, bursts
from systolica.hdl.bursts import Beats, Bursts, PortSignature
from systolica.hdl.pipeline import Queue
from systolica.hdl.ports import FAULT_LAYOUT
from systolica.hdl.stage import SkidStage, handshake, transfers
from systolica.isa.config import Config
from systolica.isa.registers import Fault

BEATS_IN_FLIGHT = 64
"""How far a unit runs ahead of memory's answers. It hides about 40 cycles of latency."""


class MemoryReader(wiring.Component):
    """Turn ``spans`` into ``beats``: the bus's data, with the ``place`` of the bytes asked for.

    A burst is asked for only when there is room for the longest, so ``bus.r`` is always ready and
    a stalled consumer blocks no other reader. The beats end before the first that memory refused:
    ``error`` is high in its turn. ``fault`` is that of a span out of range. ``active`` is high
    while any beat is still to come.

    Latency: 2 cycles from a span to its address, 2 from data to its beat. Throughput: 1 beat per
    cycle, however short the spans.
    """

    port: Any
    bus: Any
    spans: Any
    beats: Any
    error: Signal
    fault: Any
    active: Signal

    def __init__(self, config: Config, bus_bytes: int, tag_bits: int, out_of_range: Fault) -> None:
        self._bus_bytes, self._tag_bits = bus_bytes, tag_bits
        self._cutter = Bursts(config, bus_bytes, tag_bits, out_of_range)
        beat = {"data": 8 * bus_bytes, "place": bursts.beat_layout(bus_bytes, tag_bits)}
        super().__init__(
            {
                "port": In(PortSignature()),
                "bus": Out(axi.read_signature(bus_bytes)),
                "spans": In(stream.Signature(bursts.span_layout(tag_bits))),
                "beats": Out(stream.Signature(data.StructLayout(beat))),
                "error": Out(1),
                "fault": Out(FAULT_LAYOUT),
                "active": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus_bytes, tag_bits, ar, r = self._bus_bytes, self._tag_bits, self.bus.ar, self.bus.r
        burst = bursts.burst_layout(bus_bytes, tag_bits)
        m.submodules.cutter = cutter = self._cutter
        m.submodules.address = address = SkidStage(bursts.REQUEST_LAYOUT)
        m.submodules.asked = asked = Queue(burst, BEATS_IN_FLIGHT, buffered=True)
        m.submodules.places = places = Beats(bus_bytes, tag_bits)
        m.submodules.answers = answers = Queue(8 * bus_bytes, BEATS_IN_FLIGHT, buffered=True)
        wiring.connect(m, wiring.flipped(self.spans), cutter.i)
        wiring.connect(m, asked.o, places.i)

        # Each burst has a beat, so room for the answers is also room in `asked`.
        room = Signal(range(BEATS_IN_FLIGHT + 1), init=BEATS_IN_FLIGHT)
        unanswered = Signal(range(BEATS_IN_FLIGHT + 1))
        refused = Signal()
        ask, request = transfers(cutter.o), address.o.payload
        m.d.comb += [
            cutter.window.eq(self.port.window),
            *handshake(cutter.o, address.i, (room >= bursts.BLOCK_BEATS) & ~self.port.stop),
            address.i.payload.eq(cutter.request),
            asked.i.valid.eq(ask),
            asked.i.payload.eq(cutter.o.payload),
            *handshake(address.o, ar),
            *axi.describe_burst(ar, request.addr, request.len, bus_bytes),
            r.ready.eq(1),
            answers.i.valid.eq(r.valid & ~axi.is_error(r.payload.resp) & ~refused),
            answers.i.payload.eq(r.payload.data),
        ]
        m.d.sync += [
            room.eq(room - Mux(ask, cutter.request.len + 1, 0) + transfers(self.beats)),
            unanswered.eq(unanswered + ask - (r.valid & r.payload.last)),
            refused.eq(refused | (r.valid & axi.is_error(r.payload.resp))),
        ]

        m.d.comb += [
            self.beats.valid.eq(answers.o.valid & places.o.valid),
            self.beats.payload.data.eq(answers.o.payload),
            self.beats.payload.place.eq(places.o.payload),
            answers.o.ready.eq(transfers(self.beats)),
            places.o.ready.eq(transfers(self.beats)),
            self.error.eq(refused & (answers.level == 0) & places.o.valid),
            self.fault.eq(cutter.fault),
            self.active.eq(cutter.o.valid | (room != BEATS_IN_FLIGHT)),
            self.port.busy.eq(unanswered != 0),
        ]
        return m

    def report(self, m: Module, fault: Any) -> None:
        """Drive a unit's ``fault`` with the earlier of this reader's two."""
        with m.If(self.error):
            m.d.comb += fault.cause.eq(Fault.BUS_ERROR)
            m.d.comb += fault.index.eq(self.beats.payload.place.label.index)
        with m.Else():
            m.d.comb += fault.eq(self.fault)


class ReadArbiter(wiring.Component):
    """Share one AXI read port between two :class:`MemoryReader`, which take turns by the burst.

    Latency: none. Throughput: 1 burst and 1 beat per cycle.
    """

    readers: Any
    bus: Any

    def __init__(self, bus_bytes: int) -> None:
        port = axi.read_signature(bus_bytes)
        super().__init__({"readers": In(port).array(2), "bus": Out(port)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        ar, r, (first, second) = self.bus.ar, self.bus.r, self.readers
        # All bursts have one ID, so they come back in the order in which they were asked for.
        m.submodules.owners = owners = Queue(1, len(self.readers) * BEATS_IN_FLIGHT)

        turn = Signal()
        chosen = Mux(first.ar.valid & second.ar.valid, turn, second.ar.valid)
        with m.If(ar.valid):
            # An address that has been offered keeps the turn until it is taken.
            m.d.sync += turn.eq(chosen ^ ar.ready)
        m.d.comb += [
            ar.valid.eq(first.ar.valid | second.ar.valid),
            ar.payload.eq(Mux(chosen, second.ar.payload, first.ar.payload)),
            owners.i.valid.eq(transfers(ar)),
            owners.i.payload.eq(chosen),
            r.ready.eq(1),
            owners.o.ready.eq(r.valid & r.payload.last),
        ]
        for number, reader in enumerate(self.readers):
            m.d.comb += [
                reader.ar.ready.eq(ar.ready & (chosen == number)),
                reader.r.valid.eq(r.valid & (owners.o.payload == number)),
                reader.r.payload.eq(r.payload),
            ]
        return m
