"""The decoder of packed weights in the whole core: every weight, every fault, and its pace."""

import dataclasses
import random
from functools import cache
from itertools import product

import pytest

from systolica.isa import instructions as isa
from systolica.isa import latencies, packed
from systolica.isa.config import ceil_div
from systolica.isa.instructions import Type, Unit
from systolica.isa.operands import COUNT_BITS
from systolica.isa.packed import KIND_BITS, WIDTHS, Kind
from systolica.isa.registers import Fault
from systolica.sim.random_programs.draft import Draft
from systolica.sim.random_programs.packed import random_stream
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import after, program_of
from verify.bench import FIRST_INDEX
from verify.tests.running import FAST, FIRST_INDICES, check, fault, in_order, make, measure
from verify.tests.test_control import SLOW
from verify.tests.test_limits import golden_fault

CHUNK = packed.chunk_bytes(ODD)


def read(stream, tiles, **operands):
    return isa.ReadWeights(packed=1, size=len(stream), tiles=tiles, **operands)


def with_weights(weights, *code):
    return dataclasses.replace(program_of(ODD, *code, isa.Halt()), weights=weights + bytes(CHUNK))


@cache
def shown_tiles(seed):
    """Many streams in a row, whose tiles each multiply a unit matrix, which shows each weight."""
    draft, weights, code = Draft(random.Random(seed), ODD), b"", []
    rows = ODD.rows
    unit = bytes(row == col for row in range(rows) for col in range(rows))
    size = 4 * rows * ODD.cols
    shown = 0
    for _ in range(20):
        counts = [draft.random.randint(1, 3) for _ in range(3)]
        for tiles in counts:
            stream = random_stream(draft, tiles)
            code.append(read(stream, tiles, address=len(weights)))
            weights += stream + draft.data(-len(stream) % ODD.weight_bus_bytes)
        groups = sum(counts)
        code += [
            make(isa.MatrixMultiply, depth=rows, width=rows, groups=groups, group_step=0),
            make(isa.Activate, width=groups * rows, destination=1000, type=Type.INT32),
            make(isa.WriteHostMemory, host=len(unit) + shown, buffer=1000, size=groups * size),
        ]
        shown += groups * size
    load = make(isa.ReadHostMemory, size=len(unit))
    return in_order(unit + bytes(shown), load, *code, weights=weights)


@pytest.mark.parametrize(("seed", "stall"), [(0, 0), (1, 0), (2, 150)])
def test_every_weight_of_random_streams(odd, seed, stall):
    check(odd, *shown_tiles(seed), {**FAST, Setting.STALL: stall})


@cache
def damaged_streams():
    """Streams that are a little too long or too short, or have a byte changed."""
    r, cases = random.Random(0), []
    draft = Draft(r, ODD)
    for number in range(300):
        tiles = r.randint(1, 2)
        stream = bytearray(random_stream(draft, tiles))
        if number % 3 == 0:
            stream = stream[: -r.choice([1, 1, 2, r.randint(1, 20)])] or stream
        elif number % 3 == 1:
            stream += r.randbytes(r.choice([1, 1, 2, 4, 8, 16, 32, r.randint(1, 40)]))
        else:
            stream[r.choice([0, r.randrange(len(stream))])] ^= r.choice([1 << r.randrange(8), 15])
        pops = isa.MatrixMultiply(kernel_width=tiles + 1)
        program = with_weights(bytes(stream) + bytes(64), read(stream, tiles), read(b"1", 1), pops)
        # The second stream is damaged too, as a rule, so a fault that is missed has another index.
        cases.append((program, golden_fault(program)))
    return cases


def test_exactly_the_damaged_streams_are_refused(odd):
    r = random.Random(0)
    assert 200 < sum(found == (Fault.DAMAGED_WEIGHTS, 0) for _, found in damaged_streams()) < 300
    for number, (program, expected) in enumerate(damaged_streams()):
        settings = {**FAST, FIRST_INDEX: r.choice(FIRST_INDICES), Setting.STALL: number % 2 * 150}
        assert fault(odd, program, settings) == expected, number


def uniform(kind, tiles):
    """A stream whose runs are each a tile of one kind, with all codes and masks zero."""
    if kind in packed.MASKED_KINDS:
        size = packed.plane_bytes(1, ODD) * (ODD.rows if kind == Kind.SPARSE else 1)
    else:
        width = kind if kind in WIDTHS else packed.NIBBLE_BITS
        size = ODD.rows * packed.plane_bytes(width, ODD) + packed.factor_bytes(kind, ODD)
    return (bytes([kind | ODD.rows - 1 << KIND_BITS]) + bytes(size)) * tiles


def test_every_bit_of_a_streams_tiles_and_size_counts(odd):
    stream = uniform(0, 3)
    pops = isa.MatrixMultiply(kernel_width=3)
    assert not fault(odd, with_weights(stream, read(stream, 3), pops), FAST)
    for bit in range(COUNT_BITS):
        program = with_weights(stream, read(stream, 3 ^ 1 << bit), pops)
        assert fault(odd, program, FAST) == (Fault.DAMAGED_WEIGHTS, 0), bit
    for bit in range(ODD.buffer_bytes.bit_length() - 1):
        longer = bytes(len(stream) + (1 << bit))
        program = with_weights(stream + longer, read(longer, 3), pops)
        assert fault(odd, program, FAST) == (Fault.DAMAGED_WEIGHTS, 0), bit
    for bit in range(len(stream).bit_length() + 1, ODD.address_bits):
        for from_buffer, cause in enumerate([Fault.WEIGHT_RANGE, Fault.BUFFER_RANGE]):
            if not from_buffer or 1 << bit > ODD.buffer_bytes:
                size = len(stream) + (1 << bit)
                huge = isa.ReadWeights(packed=1, from_buffer=from_buffer, size=size, tiles=3)
                assert fault(odd, with_weights(stream, huge, pops), FAST) == (cause, 0), bit
    long = uniform(0, 0xFFF)
    program = with_weights(long, read(long, 0xFFF), isa.MatrixMultiply(kernel_width=0xFFF))
    assert not fault(odd, program, FAST, cycles=50_000)


@pytest.mark.parametrize("kind", [*WIDTHS, *Kind])
def test_the_decoder_takes_a_chunk_or_gives_a_row_in_every_cycle(odd, kind):
    """Only a run's start may cost a little more, since it waits for the longest record's bytes."""
    pause = {Kind.SCALES: 1, Kind.SCALES_AND_ZEROS: 1.5}.get(kind, 0.5)

    def cycles(streams, tiles):
        stream = uniform(kind, tiles)
        reads = [read(stream, tiles, waits=after(Unit.ACTIVATE))] * streams
        pops = isa.MatrixMultiply(kernel_width=streams * tiles)
        return measure(odd, with_weights(stream, SLOW[Unit.ACTIVATE], pops, *reads), FAST).cycles

    def least(tiles):
        return max(tiles * ODD.rows, ceil_div(len(uniform(kind, tiles)), CHUNK))

    assert 0 <= cycles(1, 24) - cycles(1, 8) - least(16) <= 16 * pause
    assert 0 <= cycles(12, 4) - cycles(4, 4) - 8 * least(4) <= 8 * (4 * pause + 1)


def test_the_decoder_gives_way_to_plain_tiles_and_back(odd):
    stream = uniform(2, 1)
    kinds = read(stream, 1), isa.ReadWeights(), isa.ReadWeights(from_buffer=1, transpose=1)
    for order in product(kinds, repeat=3):
        pops = isa.MatrixMultiply(kernel_width=len(order))
        assert not fault(odd, with_weights(stream + bytes(100), *order, pops), FAST), order
        too_many = isa.MatrixMultiply(kernel_width=len(order) + 1)
        program = with_weights(stream + bytes(100), *order, too_many)
        assert fault(odd, program, FAST) == (Fault.DEADLOCK, len(order)), order


def test_the_shortest_streams_fill_the_fetchers_queue_of_commands(odd):
    """Longer reads use up the beats in flight first."""
    stream = uniform(0, 1)
    count = 3 * latencies.weight_commands_in_flight(ODD)
    reads = *[read(stream, 1)] * count, isa.ReadWeights()
    program = with_weights(stream + bytes(100), isa.MatrixMultiply(kernel_width=count + 1), *reads)
    assert not fault(odd, program, {Setting.LATENCY: 200})
