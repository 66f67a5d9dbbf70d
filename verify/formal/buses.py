"""The ports keep to AXI, and a transfer keeps to its own bytes and to its window."""

from typing import Any

from amaranth.hdl import Cat, Mux, Signal

from systolica.hdl.control.registers import Registers
from systolica.hdl.dma.addressing import to_bus
from systolica.hdl.dma.bursts import Bursts
from systolica.hdl.dma.memory_reader import ReadArbiter
from systolica.hdl.dma.transfers import DmaIn, DmaOut
from systolica.hdl.lib import axi
from systolica.hdl.lib.stage import transfers
from systolica.isa import latencies
from systolica.isa.registers import Fault
from systolica.sim.rtl.shared_memory import SharedMemory
from systolica.sim.settings import FRACTION_BITS
from tests.configs import MINIMAL
from verify.formal.proof import Proof, Statement

BUS = MINIMAL.host_bus_bytes
RUNS = 2


def registers(p: Proof) -> None:
    """Each request gets one answer, which comes after it and holds while it is stalled."""
    dut = p.add(Registers(MINIMAL))
    bus = dut.bus
    p.drive(dut.shown, dut.interrupt)
    for request in bus.ar, bus.aw, bus.w:
        p.source(request)
    for answer in bus.r, bus.b:
        p.sink(answer)
        p.cover(transfers(answer) & p.past(answer.valid))
    for request, answer in (bus.ar, bus.r), (bus.aw, bus.b), (bus.w, bus.b):
        p.require(p.count(2, transfers(request), transfers(answer)) == answer.valid)
    unheard = bus.aw.valid & bus.w.valid & ~bus.aw.ready & ~bus.b.valid
    p.require(~(unheard & p.past(unheard)))
    p.require(bus.ar.ready, ~bus.r.valid)


def read_arbiter(p: Proof) -> None:
    """An address holds while it is stalled, readers take turns, and each gets its own data."""
    most = 4
    dut = p.add(ReadArbiter(BUS, most))
    ar = dut.bus.ar
    r = dut.bus.r
    p.sink(ar)
    p.drive(r.valid, r.payload.last)
    ended = r.valid & r.payload.last
    picked, next_out, level = p.follow(transfers(ar), ended, most)
    p.assume(level != 0, r.valid)
    p.assume(level != most, ar.ready)
    for number, reader in enumerate(dut.readers):
        p.drive(reader.ar.valid)
        p.m.d.comb += reader.ar.payload.addr.eq(Cat(number, p.any()) if number else p.any() << 1)
        p.assume(p.holds(reader.ar))
        p.require(transfers(reader.ar) == (transfers(ar) & (ar.payload.addr[0] == number)))
        owned = p.keep(picked, transfers(reader.ar))
        p.require(reader.r.valid == (r.valid & owned), next_out)
        passed_over = p.keep(transfers(ar), reader.ar.valid & ~reader.ar.ready)
        p.require(reader.ar.ready, transfers(ar) & passed_over)
        p.cover(next_out & reader.r.valid & (level == most))


def bursts(p: Proof) -> None:
    """Every access to memory passes here: a burst lies in its span and window, and in a page."""
    dut = p.add(Bursts(MINIMAL, BUS, 0, Fault.HOST_RANGE))
    size = p.constant(MINIMAL.address_bits)
    span = dut.i.payload
    burst = dut.o.payload
    page = p.constant(MINIMAL.address_bits - 12)
    p.m.d.comb += [dut.window.base.eq(page << 12), dut.window.size.eq(size)]
    p.drive(dut.i.valid, span.start, span.size)
    p.assume(span.size != 0)
    p.sink(dut.o)
    start, stop = (p.keep(transfers(dut.i), x) for x in (span.start, span.start + span.size))
    last = Cat(burst.end, burst.start[len(burst.end) :])
    request = dut.request
    addr = request.beat * BUS
    for condition in (
        start <= burst.start,
        burst.start <= last,
        last < stop,
        stop <= size,
        addr == ((page << 12) + (burst.start & -BUS))[: MINIMAL.address_bits],
        request.len == last[2:] - burst.start[2:],
        addr[:12] + BUS * request.len < axi.PAGE_BYTES,
    ):
        p.require(condition, dut.o.valid)
    p.cover(dut.o.valid & (burst.start > start) & start[31])
    p.cover(dut.fault.cause == Fault.HOST_RANGE)


def wide_addresses(p: Proof) -> None:
    """On a bus of 64 address bits, any burst goes to its window's base plus its offset."""
    unit, bus = (axi.read_signature(BUS, bits).create().ar for bits in (32, 64))
    base = p.any(64 - 12) << 12
    offset = p.any(32)
    cache, prot = p.any(4), p.any(3)
    p.m.d.comb += unit.payload.addr.eq(base + offset)
    to_bus(p.m, unit, bus, base[:64], cache, prot)
    p.require(bus.payload.addr == (base + offset)[:64])
    p.require((bus.payload.cache == cache) & (bus.payload.prot == prot))
    p.cover(bus.payload.addr[32:] != base[32:64])


def shared_memory(p: Proof, banks: int) -> None:
    """The simulated memory takes one burst at a time, and books none over another's beats."""
    dut = p.add(SharedMemory(["host_read", "host_write", "weight_read"]))
    beat = 2
    settings = dict.fromkeys(("host_beat", "weight_beat", "host_pace", "weight_pace"), beat)
    p.m.d.comb += [dut.settings[name].eq(n << FRACTION_BITS) for name, n in settings.items()]
    p.m.d.comb += dut.settings.banks.eq(banks)
    taken = []
    for turn in dut.turns:
        p.drive(turn.valid)
        p.m.d.comb += [turn.beats.eq(1 + p.any()), turn.address.eq(p.any(2))]
        p.require(turn.valid, turn.ready)
        taken.append(turn.ready)
    p.require(sum(taken) <= 1)
    now = p.count(6, 1)
    start = now + sum(Mux(turn.ready, turn.wait[:6], 0) for turn in dut.turns)
    end = start + beat * sum(Mux(turn.ready, turn.beats[:2], 0) for turn in dut.turns)
    p.require(start >= p.keep(Cat(taken).any(), end), Cat(taken).any())
    p.cover(taken[-1] & (start > now))


def _one_transfer(p: Proof, dut: Any) -> tuple[Any, Any]:
    """Give a DMA one or two short runs, near the end of a burst's block and of the window.

    The results say which bytes it may touch.
    """
    command = dut.control.command
    asked = dut.control.command.payload
    p.m.d.comb += [
        command.valid.eq(~p.keep(command.ready, 1)),
        asked.count.eq(p.constant(1) + 1),
        dut.port.window.size.eq(latencies.BURST_BEATS * BUS + p.constant(3)),
        asked.host.eq(latencies.BURST_BEATS * BUS - 8 + p.constant(3)),
        *(x.eq(p.constant(3)) for x in (asked.host_step, asked.size, asked.buffer_step)),
    ]
    p.assume(asked.size != 0)
    p.drive(dut.port.stop)

    def within(start: Any, step: Any, low: Any, high: Any) -> Any:
        runs = [(start + run * step, run < asked.count) for run in range(RUNS)]
        return Cat(real & (at <= low) & (high < at + asked.size) for at, real in runs).any()

    def in_host(low: Any, high: Any) -> Any:
        return within(asked.host, asked.host_step, low, high) & (high < dut.port.window.size)

    return in_host, lambda low, high: within(asked.buffer, asked.buffer_step, low, high)


def dma_in(p: Proof) -> None:
    """Only beats with a byte of the instruction are read, and only its bytes are written."""
    dut = p.add(DmaIn(MINIMAL))
    in_host, in_buffer = _one_transfer(p, dut)
    ar = dut.bus.ar
    r = dut.bus.r
    write = dut.buffer
    p.sink(ar)
    p.drive(r.valid, write.ready)
    p.assume(p.count(7, Mux(transfers(ar), ar.payload.len + 1, 0), r.valid) != 0, r.valid)
    first = ar.payload.addr
    last = ar.payload.addr + BUS * ar.payload.len
    p.require(in_host(first + BUS - 1, last), ar.valid)
    start = write.payload.address
    size = write.payload.size
    p.require(in_buffer(start, start + size - 1), write.valid)
    p.cover(write.valid & p.past(write.valid) & (size == 1))


def dma_out(p: Proof) -> None:
    """Only the instruction's bytes have a strobe, and each burst has as many beats as it says."""
    dut = p.add(DmaOut(MINIMAL))
    in_host, _ = _one_transfer(p, dut)
    aw = dut.bus.aw
    w = dut.bus.w
    p.sink(aw)
    p.sink(w)
    p.drive(dut.buffer.request.ready)
    p.m.d.comb += dut.buffer.arrives.eq(
        p.past(transfers(dut.buffer.request), latencies.BUFFER_READ)
    )
    # This memory takes an address only when it has none, and data only when it has one.
    left = Signal(5)
    address = Signal(9)
    p.assume(left == 0, aw.ready)
    p.assume(left != 0, w.ready)
    with p.m.If(transfers(aw)):
        p.m.d.sync += [left.eq(aw.payload.len + 1), address.eq(aw.payload.addr)]
    with p.m.If(transfers(w)):
        p.m.d.sync += [left.eq(left - 1), address.eq(address + BUS)]
    p.require(aw.payload.addr < dut.port.window.size, aw.valid)
    p.require(w.payload.last == (left == 1), transfers(w))
    for lane, strobe in enumerate(w.payload.strb):
        p.require(in_host(address + lane, address + lane), transfers(w) & strobe)
    p.cover(transfers(w) & p.past(transfers(w)) & (w.payload.strb == 1))


STATEMENTS = [
    Statement("registers", registers),
    Statement("read_arbiter", read_arbiter),
    Statement("bursts", bursts, cycles=5),
    Statement("wide_addresses", wide_addresses),
    Statement("shared_memory", lambda p: shared_memory(p, banks=0), cycles=6),
    Statement("dram", lambda p: shared_memory(p, banks=2), cycles=6),
    Statement("dma_in", dma_in, cycles=12),
    Statement("dma_out", dma_out, cycles=15),
]
