"""Queues, the Weight FIFO and the Unified Buffer lose nothing, and invent nothing."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from amaranth.hdl import Cat, Mux, Signal, Value

from systolica.hdl.buffer.unified_buffer import UnifiedBuffer
from systolica.hdl.lib.pipeline import Queue, ShiftQueue
from systolica.hdl.lib.stage import SkidBuffer, StreamRegister, transfers
from systolica.hdl.weights.fifo import WeightFifo
from systolica.isa import latencies
from systolica.isa.config import Config
from verify.formal.proof import Proof, Statement


def stream(p: Proof, component: Any, depth: int) -> None:
    """Payloads keep their order, and what is inside is offered within two cycles."""
    p.drive(component.i.valid, component.i.payload)
    p.sink(component.o)
    level = p.in_order(component.i, component.o, depth)
    starved = (level != 0) & ~component.o.valid
    p.require(~(starved & p.past(starved) & p.past(starved, 2)))
    p.require(component.i.ready, level == 0)
    if hasattr(component, "level"):
        p.require((component.level == level) & (component.occupied == (level != 0)))


def queue(p: Proof, depth: int, buffered: bool) -> None:
    stream(p, p.add(Queue(2, depth, buffered=buffered)), depth)


def weight_fifo(p: Proof, rows: int) -> None:
    """Rows load in order and in whole tiles, and never over shadow weights that are still due."""
    config = Config(rows=rows, cols=2, weight_fifo_tiles=2)
    lead = 3
    fifo = p.add(WeightFifo(config, lead=lead))
    p.drive(fifo.i.valid, fifo.tile.ready)
    p.m.d.comb += fifo.i.payload.eq(p.any())
    p.require(p.holds(fifo.tile))
    # `load` has no reset, and means nothing until its registers have filled.
    load = fifo.load & p.past(1, lead)
    earlier = Cat(p.past(load, row) for row in range(1, config.rows)).any()
    p.require(~earlier, load)
    most = config.weight_fifo_tiles * config.rows + 2
    picked, next_out, level = p.follow(transfers(fifo.i), load | earlier, most)
    p.require(Value.cast(fifo.rows) == p.keep(picked, fifo.i.payload), next_out & (load | earlier))
    p.require(level >= config.rows, load)
    switched = p.past(transfers(fifo.tile), lead)
    shadows = p.count(2, load, switched)
    p.require(shadows == switched, load)
    p.require(shadows == 1, switched)
    p.cover(next_out & earlier & ~fifo.i.ready)
    p.cover(load & switched)


def buffer(p: Proof) -> None:
    """Whoever meets at a bank, a read gives the last byte written, and port 0 never waits.

    The buffer is smaller than a config allows: four banks of two words of two bytes.
    """
    sizes = {"buffer_bytes": 16, "word_bytes": 2, "host_bus_bytes": 2, "buffer_banks": 4}
    config: Any = SimpleNamespace(**sizes, asic=False, for_small_fpga=False)
    dut = p.add(UnifiedBuffer(config, prompt=2, patient=1))
    watched = p.constant(range(config.buffer_bytes))
    (patient,) = dut.patient_read
    requests = [r.request for r in dut.read]
    writers = dut.write, dut.patient_write

    def lane(port: Any) -> Any:
        return (watched - port.payload.address + port.payload.lane)[:1]

    def touches(port: Any) -> Any:
        start = port.payload.address
        size = port.payload.size
        return transfers(port) & (start <= watched) & (watched < start + size)

    def held(port: Any, value: Any) -> Any:
        """Of the request that waits behind a patient port."""
        return p.keep(port.ready, value)

    for port in *requests, patient.request, *writers:
        asked = port.payload
        p.drive(port.valid, asked.address, asked.size, asked.lane)
        fits = (asked.lane + asked.size <= config.word_bytes) & (asked.address + asked.size <= 16)
        p.assume(fits, port.valid)
    for port in writers:
        p.m.d.comb += [byte.eq(p.any()) for byte in port.payload.data]
    p.require(requests[0].ready & dut.write.ready)
    p.require(requests[1].ready, ~requests[0].valid)
    p.require(patient.request.ready, ~p.past(requests[0].valid | requests[1].valid))
    p.require(dut.patient_write.ready, ~p.past(dut.write.valid))
    for port in requests[1], patient.request, dut.patient_write:
        p.cover(port.valid & ~port.ready)
    p.cover(Cat(transfers(port) for port in (*requests, patient.request, *writers)).all())

    # What follows is as of the cycle in which an access goes to the banks. A program that lets two
    # units write one byte at once has a race.
    first = p.past(touches(dut.write))
    second = held(dut.patient_write, touches(dut.patient_write))
    p.assume(~(first & second))
    first_byte = p.past(dut.write.payload.data[lane(dut.write)])
    second_byte = held(dut.patient_write, dut.patient_write.payload.data[lane(dut.patient_write)])
    written = first | second
    value = p.keep(written, Mux(first, first_byte, second_byte))
    settled = Signal()
    recent = Cat(p.past(written, cycles) for cycles in range(latencies.BUFFER_WRITE))
    p.m.d.comb += settled.eq(p.keep(written, 1) & ~recent.any())
    for port in *dut.read, patient:
        request = port.request
        facts = transfers(request), touches(request), lane(request)
        if port is patient:
            goes, touched, place = (held(request, fact) & request.ready for fact in facts)
        else:
            goes, touched, place = (p.past(fact) for fact in facts)
        arrives, due, at, byte = (
            p.past(x, latencies.BUFFER_READ - 1) for x in (goes, touched & settled, place, value)
        )
        p.require(port.arrives == arrives)
        p.require(port.data[at] == byte, due)
        p.cover(due & at & (byte == 1))


STATEMENTS = [
    Statement("stage", lambda p: stream(p, p.add(StreamRegister(2)), 1)),
    Statement("skid_stage", lambda p: stream(p, p.add(SkidBuffer(2)), 2)),
    Statement("shift_queue", lambda p: stream(p, p.add(ShiftQueue(2, 2)), 2)),
    Statement("queue_of_2", partial(queue, depth=2, buffered=False)),
    Statement("queue_of_3", partial(queue, depth=3, buffered=False)),
    Statement("buffered_queue_of_4", partial(queue, depth=4, buffered=True)),
    Statement("buffered_queue_of_5", partial(queue, depth=5, buffered=True)),
    Statement("weight_fifo_of_2_rows", partial(weight_fifo, rows=2)),
    Statement("weight_fifo_of_3_rows", partial(weight_fifo, rows=3), cycles=16),
    Statement("unified_buffer", buffer),
]
