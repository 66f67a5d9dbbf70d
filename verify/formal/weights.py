"""Packed weights: the decoder sees each byte in its place, and no stream can make it overrun."""

from amaranth.hdl import Cat, Mux

from systolica.hdl.lib.stage import transfers
from systolica.hdl.weights.aligner import Aligner
from systolica.hdl.weights.decoder import WeightDecoder
from systolica.isa import packed
from systolica.isa.config import Config
from systolica.isa.registers import Fault
from verify.formal.proof import Proof, Statement

CHUNK = 2
VIEW = 3


def aligner(p: Proof) -> None:
    """Within a stream, the view holds the bytes from the place on, and the level counts them."""
    dut = p.add(Aligner(CHUNK, VIEW, VIEW))
    chunk = dut.i.payload
    p.drive(dut.i.valid, dut.move, dut.distance, dut.further)
    p.m.d.comb += chunk.data.eq(Cat(Cat(p.any(), *[0] * 7) for _ in range(CHUNK)))
    distance = Mux(dut.move, dut.distance + dut.further, 0)
    p.assume((distance <= VIEW) & (distance <= dut.level))
    bits = len(dut.level)
    come = p.count(bits, CHUNK * transfers(dut.i))
    place = p.count(bits, distance)
    p.require(dut.level == (come - place)[:bits])
    p.require(dut.i.ready, dut.level < VIEW)

    watched = p.constant(bits)
    lane = (watched - come)[:bits]
    byte = p.keep(transfers(dut.i) & (lane < CHUNK), chunk.data.word_select(lane[0], 8))
    ahead = (watched - place)[:bits]
    in_view = (ahead < VIEW) & (ahead < dut.level)
    p.require(dut.view.word_select(ahead[:2], 8) == byte, in_view)
    p.cover(in_view & (ahead == VIEW - 1) & byte[0] & (place == 3))


def weight_decoder(p: Proof, winograd: bool) -> None:
    """Whatever its bytes, a stream of one tile gives that many rows, of which the last says so."""
    config = Config(rows=4, cols=2, weight_bus_bytes=4, winograd=winograd)
    dut = p.add(WeightDecoder(config))
    chunk = dut.i.payload
    given = dut.o.payload
    p.source(dut.i)
    p.drive(dut.o.ready)
    p.m.d.comb += [dut.streams.valid.eq(1), dut.streams.payload.tiles.eq(1)]
    whole = packed.chunk_bytes(config)
    p.assume((chunk.size == whole) | (chunk.last & (chunk.size != 0) & (chunk.size < whole)))
    sound = ~p.keep(dut.fault.cause != Fault.NONE, 1) & (dut.fault.cause == Fault.NONE)
    rows = Mux(given.whole_load, config.load_rows, 1)
    before = p.count(2, Mux(transfers(dut.o), rows, 0))
    p.require(before + rows <= config.rows, dut.o.valid & sound)
    p.require(given.last == (before + rows == config.rows), dut.o.valid & sound)
    p.require(dut.o.valid, p.past(dut.o.valid & ~dut.o.ready))
    p.cover(dut.o.valid & given.last & sound)
    p.cover(dut.fault.cause == Fault.DAMAGED_WEIGHTS)


STATEMENTS = [
    Statement("aligner", aligner),
    Statement("weight_decoder", lambda p: weight_decoder(p, winograd=False), cycles=10),
    Statement("weight_decoder_of_pairs", lambda p: weight_decoder(p, winograd=True), cycles=10),
]
