"""Waits, indices, counters and windows, with every bit of each at both values."""

import dataclasses
import random
from functools import cache
from itertools import product

import pytest

from systolica.isa import instructions as isa
from systolica.isa.instructions import Unit
from systolica.isa.program import DeviceStep
from systolica.isa.registers import Control, Counter, Fault, Register, Status
from systolica.isa.waits import MAX_WAIT
from systolica.sim.settings import Setting
from systolica.sim.timing import estimate
from tests.configs import ODD
from tests.hdl.test_core import CODE, FAULTS, PROLOGUE, TILE, after, finish, program_of, start
from verify.bench import FIRST_COUNT, FIRST_INDEX, INDEX_STEP
from verify.tests.running import FAST, FIRST_INDICES, fault, make, measure

KINDS = {kind.unit: kind for kind in isa.INSTRUCTIONS if kind.unit is not None}
SLOW = {
    Unit.READ_HOST: isa.ReadHostMemory(size=1600),
    Unit.ACTIVATE: isa.Activate(from_buffer=1, source=ODD.word_bytes, pool_width=200),
    Unit.WRITE_HOST: isa.WriteHostMemory(size=1600),
}
SLOW_CYCLES = 200
WINDOWS = [x for x in Register if Register.HOST_BASE <= x <= Register.PROGRAM_SIZE]
"""The registers that say where the memories and the program are."""


def with_tiles(*code):
    """A program of ``code``, after the tiles that it pops."""
    popped = sum(isinstance(i, isa.MatrixMultiply) for i in code)
    return program_of(ODD, *[isa.ReadWeights(tiles=popped)][:popped], *code, isa.Halt())


@cache
def waiting_program(waiter, awaited, distance):
    """Two instructions of a unit, of which the second is held up; the waiter; a tag at its end."""
    blocker = next(unit for unit in SLOW if unit not in (waiter.unit, awaited))
    return with_tiles(
        KINDS[awaited](),
        SLOW[blocker],
        KINDS[awaited](waits=after(blocker)),
        waiter(waits=after(awaited, distance)),
        isa.DebugTag(waits=after(waiter.unit)),
    )


@pytest.mark.parametrize("waiter", [*KINDS.values(), isa.Nop, isa.DebugTag])
def test_each_kind_waits_for_each_unit_and_no_longer(odd, waiter):
    def end(awaited, distance, first):
        program = waiting_program(waiter, awaited, distance)
        return measure(odd, program, {**FAST, FIRST_INDEX: first}).trace[-1][1]

    for awaited in Unit:
        ends = [[end(awaited, distance, first) for distance in range(3)] for first in FIRST_INDICES]
        assert ends == ends[:1] * len(ends)
        free, for_the_last, for_the_first = ends[0]
        assert max(free, for_the_first, SLOW_CYCLES) < for_the_last
        assert awaited is waiter.unit or for_the_first < SLOW_CYCLES


@pytest.mark.parametrize("unit", Unit)
def test_a_wait_reaches_back_to_the_first_instruction_and_no_further(odd, unit):
    pair = isa.ReadWeights(), isa.MatrixMultiply()
    work = pair if unit in (Unit.READ_WEIGHTS, Unit.MATRIX) else [KINDS[unit]()]
    for count in 0, 1, 2, 4, 8, 16, 21, 31, 32, 42, 62:
        for distance in {count, count + 1, min(1 << count.bit_length(), MAX_WAIT), count // 2}:
            code = [*work * count, isa.Nop(waits=after(unit, distance)), isa.Halt()]
            refused = (Fault.IMPOSSIBLE_WAIT, len(work) * count) if distance > count else None
            assert fault(odd, program_of(ODD, *code), FAST) == refused
    program = program_of(ODD, isa.Nop(waits=after(unit, MAX_WAIT)), isa.Halt())
    for bit in range(isa.WAIT_BITS, isa.INDEX_BITS):
        assert not fault(odd, program, {FIRST_INDEX: 1 << bit})


@pytest.mark.parametrize("kind", [isa.ReadHostMemory, isa.WriteHostMemory])
def test_a_wait_picks_one_of_many_transfers_in_flight(odd, kind):
    def end(distance):
        code = *[kind()] * 45, isa.DebugTag(waits=after(kind.unit, distance))
        return measure(odd, program_of(ODD, *code, isa.Halt()), {Setting.LATENCY: 500}).trace[0][1]

    ends = [end(distance) for distance in (1, 2, 3, 5, 9, 16, 17)]
    assert ends == sorted(set(ends), reverse=True)


def relay(laps):
    """Each unit in turn waits for the one before."""
    lap = [KINDS[unit](waits=after(Unit(unit - 1)) if unit else after(None)) for unit in Unit]
    return [
        i for n in range(laps) for i in (*lap, isa.DebugTag(tag=n * 641 % 2**16, waits=after(None)))
    ]


@cache
def busy_program():
    """It takes each count past ``INDEX_STEP``, and fills the trace."""
    stall = isa.Sync(), isa.MatrixMultiply(depth=10 * ODD.rows), isa.ReadWeights(tiles=10)
    return program_of(ODD, *relay(ODD.trace_depth + 2), *stall, isa.Halt())


def test_a_run_does_not_depend_on_how_many_instructions_came_before(odd):
    first, *others = (measure(odd, busy_program(), {FIRST_INDEX: n}) for n in FIRST_INDICES)
    assert [tag for tag, _ in first.trace] == [n * 641 for n in range(ODD.trace_depth)]
    assert all(run == first for run in others)


def test_counters_and_the_trace_keep_32_bits(odd):
    plain = measure(odd, busy_program())
    assert min(plain.counters.values()) > INDEX_STEP
    for first in 0x7FFF_FFC0, 0xFFFF_0000, 0x5555_5540, 0xAAAA_AA80:
        run = measure(odd, busy_program(), {FIRST_COUNT: first})
        assert run.counters == {name: first + count for name, count in plain.counters.items()}
        assert run.trace == [(tag, first + cycle) for tag, cycle in plain.trace]
    bus = odd.start()[0]
    for index in ODD.trace_depth, *(1 << bit for bit in range(ODD.trace_depth.bit_length(), 32)):
        bus.write32(Register.TRACE_INDEX, index)
        assert bus.read32(Register.TRACE_TAG) == bus.read32(Register.TRACE_CYCLE) == 0


def test_no_register_depends_on_another(odd):
    """One run leaves mostly ones in the counters, the trace and the fault's index; one, zeros."""
    r, code = random.Random(0), [isa.DebugTag(tag=0xFFFF), *relay(3), bytes(ODD.host_bus_bytes)]
    shown = {}
    for first in 0, 0xFFFF_FC00, 0x5555_5540, 0xAAAA_AA80:
        firsts = {FIRST_COUNT: first, FIRST_INDEX: first % 2**isa.INDEX_BITS}
        bus = start(odd, program_of(ODD, *code), {**firsts, Register.TRACE_INDEX: 0})
        assert finish(bus) == Status.FAULT
        now = {x: bus.read32(x) for x in (*Register, *Counter) if x not in WINDOWS}
        shown = shown or dict(now)
        ahead = {x: first for x in (*Counter, Register.TRACE_CYCLE)}
        ahead[Register.FAULT_INDEX] = firsts[FIRST_INDEX]
        assert now == {x: value + ahead.get(x, 0) for x, value in shown.items()}
        for bits in [0] * 6, [-1] * 6, *([r.getrandbits(32) for _ in WINDOWS] for _ in range(6)):
            for register, value in zip(WINDOWS, bits, strict=True):
                now[register] = value % 2**32 & (-4096 if register.name.endswith("BASE") else -1)
                bus.write32(register, now[register])
            assert {x: bus.read32(x) for x in now} == now
        odd.start()[1].reset()
        odd.close()


def test_every_fault_has_its_index_however_late(odd):
    r, beyond = random.Random(0), 3 * 4096
    tail = isa.MatrixMultiply(), isa.Halt()
    endings = [
        *((cause, [culprit, *tail], {}) for cause, culprit in FAULTS.values()),
        (Fault.NO_HALT, [], {}),
        (Fault.DEADLOCK, [isa.ReadWeights(tiles=20), *[isa.ReadWeights()] * 30, isa.Halt()], {}),
        (Fault.BUS_ERROR, [isa.ReadHostMemory(host=beyond), *tail], {Setting.HOST_SIZE: beyond}),
        (Fault.BUS_ERROR, [isa.WriteHostMemory(host=beyond), *tail], {Setting.HOST_SIZE: beyond}),
        (Fault.BUS_ERROR, [isa.ReadWeights(address=2 * TILE)], {Setting.WEIGHT_SIZE: 2 * TILE}),
    ]
    for cause, ending, settings in endings:
        for first in FIRST_INDICES[1:]:
            code = [*relay(r.randrange(3)), *[isa.Nop()] * r.randrange(INDEX_STEP), *PROLOGUE]
            program = program_of(ODD, *code, *ending)
            found = fault(odd, program, {**FAST, **settings, FIRST_INDEX: first})
            assert found == (cause, len(code)), ending


@pytest.mark.parametrize("stall", [0, 128, 220])
def test_good_answers_after_a_bus_error_do_not_hide_it(odd, stall):
    """The unit is held up, so that the good answers arrive before it comes to the bad one."""
    beyond, good = 3 * 4096, {isa.ReadWeights: 2, isa.ReadHostMemory: 9, isa.WriteHostMemory: 9}
    sizes = {Setting.HOST_SIZE: beyond, Setting.WEIGHT_SIZE: 9 * TILE, Setting.STALL: stall}
    hog = isa.Activate(from_buffer=1, width=300, destination=ODD.word_bytes - 1, channels=3)
    pops = isa.MatrixMultiply(kernel_width=8, waits=after(Unit.ACTIVATE))
    for before, culprit, behind in [
        (isa.ReadWeights(tiles=5), isa.ReadWeights(address=8 * TILE + 4), [pops]),
        (isa.ReadHostMemory(size=200), isa.ReadHostMemory(host=beyond - 20, size=21), []),
        (isa.WriteHostMemory(size=200), isa.WriteHostMemory(host=beyond - 20, size=21), []),
    ]:
        others = [type(culprit)()] * good[type(culprit)]
        program = program_of(ODD, hog, before, culprit, *others, *behind, isa.Halt())
        assert fault(odd, program, sizes) == (Fault.BUS_ERROR, 2)


@pytest.mark.parametrize("laps", [15, 31, 42, 63, 70])
def test_a_deadlock_is_found_at_any_place_of_the_log(odd, laps):
    for culprit in isa.MatrixMultiply(), isa.ReadWeights(tiles=20):
        program = program_of(ODD, *relay(laps), culprit, culprit, isa.Halt())
        assert fault(odd, program, FAST) == (Fault.DEADLOCK, len(relay(laps)))


def sizes_around(end):
    """For each bit, a window's size that first differs from ``end`` there; and ``end`` itself."""
    yield end
    for bit in range(32):
        low = (1 << bit) - 1
        yield (end ^ 1 << bit) | low if end >> bit & 1 else (end ^ 1 << bit) & ~low


@pytest.mark.parametrize("end", [0xD555_5558, 0xAAAA_AAA7, 0x8000_0001, 0xFFFF_FFFF])
def test_a_window_ends_at_its_last_byte(odd, end):
    """No memory is there, so a span that passes the check ends in a bus error."""
    weights_end = end & -ODD.weight_bus_bytes
    reads = isa.ReadWeights(address=weights_end - 0xFFFF * TILE, tiles=0xFFFF)
    spans = [
        (end, Register.HOST_SIZE, isa.ReadHostMemory(host=end - 21845, size=21845)),
        (end, Register.HOST_SIZE, isa.WriteHostMemory(host=end - 10922, size=10922)),
        (weights_end, Register.WEIGHT_SIZE, reads),
    ]
    for stop, register, culprit in spans:
        program = program_of(ODD, culprit, isa.Halt())
        outside = Fault.HOST_RANGE if register is Register.HOST_SIZE else Fault.WEIGHT_RANGE
        for size in sizes_around(stop):
            expected = Fault.BUS_ERROR if size >= stop else outside
            assert fault(odd, program, {**FAST, register: size}) == (expected, 0), hex(size)
    for first in end // 3 & -ODD.host_bus_bytes, end - 1 & -ODD.host_bus_bytes:
        program = dataclasses.replace(program, steps=(DeviceStep(first, end - first),))
        for size in sizes_around(end):
            expected = Fault.BUS_ERROR if size >= end else Fault.HOST_RANGE
            assert fault(odd, program, {**FAST, Register.HOST_SIZE: size}) == (expected, 0)


def test_every_bit_of_the_codes_place_and_size_counts(odd):
    program, window = (
        program_of(ODD, *[isa.Nop()] * 50, isa.Halt()),
        {Register.HOST_SIZE: 2**32 - 1},
    )
    bus = ODD.host_bus_bytes
    for bit in range(9, 32):
        for size in 1 << bit, (1 << bit) + bus:
            assert not fault(odd, program, {**window, Register.PROGRAM_SIZE: size})
    for size in range(0, 50 * bus, 3):
        cause = Fault.ILLEGAL_INSTRUCTION if size % bus else Fault.NO_HALT
        assert fault(odd, program, {Register.PROGRAM_SIZE: size}) == (cause, size // bus)
    for skew in 1, 2, 4:
        assert fault(odd, program, {Register.PROGRAM_START: CODE + skew}) == (Fault.HOST_RANGE, 0)


def test_a_write_changes_only_the_bytes_with_a_strobe_and_none_while_busy(odd):
    r, bus = random.Random(0), odd.start()[0]
    for register in *WINDOWS, Register.TRACE_INDEX:
        kept = -4096 if register.name.endswith("BASE") else -1
        for skipped, _ in product(range(15, -1, -1), range(4)):
            before, value = r.getrandbits(32), r.getrandbits(32)
            bus.write32(Setting.SKIPPED_BYTES, 0)
            bus.write32(register, before)
            bus.write32(Setting.SKIPPED_BYTES, skipped)
            bus.write32(register, value)
            mask = sum(0xFF << 8 * byte for byte in range(4) if skipped >> byte & 1)
            assert bus.read32(register) == (before & mask | value & ~mask) & kept
    odd.close()

    slow = SLOW[Unit.ACTIVATE]
    bus = start(odd, program_of(ODD, isa.InterruptHost(), *[slow] * 5, isa.Halt()))
    assert bus.wait_for_irq(SLOW_CYCLES)
    for register in *WINDOWS, Register.TRACE_INDEX:
        before = bus.read32(register)
        bus.write32(register, before ^ 0xFFFF_FFFF)
        assert (bus.read32(register) == before) == (register in WINDOWS)
    bus.write32(Setting.SKIPPED_BYTES, 1)
    bus.write32(Register.INTERRUPT, 1)
    bus.write32(Register.CONTROL, Control.RESET)
    bus.write32(Setting.SKIPPED_BYTES, 0)
    assert bus.read32(Register.INTERRUPT) == 1
    assert finish(bus) == Status.DONE


def test_a_reset_starts_no_more_bursts_and_raises_no_interrupt(odd):
    runs = {"count": 2000, "size": 100}
    for work in isa.ReadHostMemory(**runs), isa.WriteHostMemory(**runs), isa.ReadWeights(tiles=200):
        bus = start(odd, program_of(ODD, work, isa.MatrixMultiply(depth=2000), isa.Halt()))
        assert not bus.wait_for_irq(300)
        bus.write32(Register.CONTROL, Control.RESET)
        assert bus.read32(Register.STATUS) == Status.BUSY
        assert not bus.wait_for_irq(200)
        assert bus.read32(Register.STATUS) == 0
        assert bus.read32(Counter.CYCLES) < 500


PRODUCT = make(isa.ReadWeights, tiles=3), make(isa.MatrixMultiply, depth=30, width=40)
FROM_BUFFER = {"from_buffer": 1, "destination": 4096}
STREAMS = {
    "long reads": [make(isa.ReadHostMemory, size=3000)] * 2,
    "short reads": [make(isa.ReadHostMemory, size=3, count=300)],
    "many reads": [isa.ReadHostMemory()] * 100,
    "long writes": [make(isa.WriteHostMemory, size=3000)] * 2,
    "short writes": [make(isa.WriteHostMemory, size=3, count=300)],
    "many writes": [isa.WriteHostMemory()] * 100,
    "code": [isa.DebugTag()] * 300 + [isa.Nop()] * 50 + [isa.Sync()] * 20,
    "long passes": [*PRODUCT] * 5,
    "short passes": [make(isa.ReadWeights, tiles=40), make(isa.MatrixMultiply, depth=400)],
    "many tiles": [isa.ReadWeights(), isa.MatrixMultiply()] * 30,
    "transposed tiles": [
        make(isa.ReadWeights, from_buffer=1, transpose=1, depth=200, width=6),
        make(isa.MatrixMultiply, depth=200, y_limit=1, pad_top=1),
    ],
    "drains": [make(isa.Activate, width=40, type=isa.Type.INT32, use_bias=1, per_channel=1)] * 4,
    "tables": [make(isa.Activate, **FROM_BUFFER, channels=20, pool_width=9, use_table=1)] * 4,
    "softmax": [make(isa.Activate, **FROM_BUFFER, function=4, channels=100, width=2)] * 2,
    "tanh": [make(isa.Activate, **FROM_BUFFER, function=6, source_type=2, channels=200)] * 2,
}
"""Work in which no two units meet at a bank, which the timing model follows cycle by cycle."""


@cache
def estimated(name, latency):
    program = program_of(ODD, *STREAMS[name], isa.Halt())
    config = dataclasses.replace(ODD, memory_latency=latency)
    return program, estimate(program.instructions(program.steps[0]), config, CODE).counters


@pytest.mark.parametrize("name", STREAMS)
def test_each_unit_is_as_fast_as_the_timing_model_says(odd, name):
    for latency in 2, 40:
        program, expected = estimated(name, latency)
        counters = measure(odd, program, {Setting.LATENCY: latency}).counters
        assert counters == pytest.approx(expected, abs=2, rel=0.002), latency
