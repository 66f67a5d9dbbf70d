"""Waits, counters and registers, with every bit of each at both values."""

import random
from functools import cache
from itertools import product

import pytest

from systolica.hdl.control.controller import COUNT_BITS
from systolica.isa import instructions as isa
from systolica.isa.instructions import Unit
from systolica.isa.registers import (
    RESET_VALUES,
    Control,
    Counter,
    Fault,
    Register,
    Status,
    kept_bits,
)
from systolica.isa.waits import MAX_WAIT
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import after, finish, program_of, start
from verify.bench import FIRST_COUNT, FIRST_INDEX, INDEX_STEP
from verify.tests.running import FAST, FIRST_INDICES, fault, measure

KINDS = {kind.unit: kind for kind in isa.INSTRUCTIONS if kind.unit is not None}
SLOW = {
    Unit.READ_HOST: isa.ReadHostMemory(size=1600),
    Unit.ACTIVATE: isa.Activate(from_buffer=1, source=ODD.word_bytes, pool_width=200),
    Unit.WRITE_HOST: isa.WriteHostMemory(size=1600),
}
SLOW_CYCLES = 200
WINDOWS = [x for x in Register if Register.HOST_BASE <= x <= Register.PROGRAM_SIZE]
"""The registers that say where the memories and the program are."""


def spare_tiles(code):
    """The tiles that ``code`` pushes, less those that it pops. Each instruction moves one."""
    pushes = sum(isinstance(i, isa.ReadWeights) for i in code)
    pops = sum(isinstance(i, isa.MatrixMultiply) for i in code)
    return pushes - pops


def partners(code):
    """The instruction, if one is needed, that leaves the Weight FIFO empty after ``code``."""
    spare = spare_tiles(code)
    if spare > 0:
        return [isa.MatrixMultiply(kernel_width=spare)]
    if spare < 0:
        return [isa.ReadWeights(tiles=-spare)]
    return []


def with_partners(*code):
    """A program of ``code``, after what pushes the tiles that it pops, or pops those it pushes."""
    return program_of(ODD, *partners(code), *code, isa.Halt())


@cache
def waiting_program(waiter, awaited, distance, earlier=()):
    """Two instructions of a unit, of which the second is held up; the waiter; a tag at its end."""
    blocker = next(unit for unit in SLOW if unit not in (waiter.unit, awaited))
    code = [
        KINDS[awaited](),
        SLOW[blocker],
        KINDS[awaited](waits=after(blocker)),
        waiter(waits=after(awaited, distance)),
        isa.DebugTag(waits=after(waiter.unit)),
    ]
    # A multiply must not depend on the waiter's tile, since the waiter may be waiting for it.
    multiplies = [i for i in code if isinstance(i, isa.MatrixMultiply)]
    return program_of(ODD, *earlier, *partners(multiplies), *code, isa.Halt())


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


@pytest.mark.parametrize("waiter", [*KINDS.values(), isa.Nop, isa.DebugTag])
def test_a_wait_compares_the_low_bits_of_the_counts(odd, waiter):
    """A head start leaves those at zero, so here instructions are really run."""
    lap = [KINDS[unit]() for unit in Unit]
    for awaited, needed in product(Unit, [0b010101, 0b101010]):
        earlier = *lap * (needed - 2), isa.Sync(), isa.DebugTag()
        runs = (measure(odd, waiting_program(waiter, awaited, n, earlier), FAST) for n in (1, 2))
        for_the_last, for_the_first = (run.trace[-1][1] - run.trace[0][1] for run in runs)
        assert for_the_last > SLOW_CYCLES
        assert awaited is waiter.unit or for_the_first < SLOW_CYCLES


@cache
def crowded_program(waiter, awaited):
    """A full queue that waits for all units, and behind it an instruction that waits for none."""
    blocker = next(unit for unit in SLOW if unit not in (waiter.unit, awaited))
    held_up = KINDS[awaited](waits=after(blocker))
    waits = tuple(2 if unit is blocker else 1 for unit in Unit)
    crowd = *[waiter(waits=waits)] * ODD.queue_depth, waiter()
    first_done = isa.DebugTag(waits=after(waiter.unit, len(crowd)))
    lap = [KINDS[unit]() for unit in Unit]
    pops = [isa.MatrixMultiply()] * len(crowd) * (waiter is isa.ReadWeights)
    return with_partners(*lap, SLOW[blocker], held_up, *crowd, first_done, *pops)


@pytest.mark.parametrize("waiter", [*KINDS.values(), isa.DebugTag])
def test_a_full_queue_keeps_its_waits(odd, waiter):
    for awaited in (unit for unit in Unit if unit is not waiter.unit):
        program = crowded_program(waiter, awaited)
        runs = [measure(odd, program, {**FAST, FIRST_INDEX: first}) for first in FIRST_INDICES]
        assert runs == runs[:1] * len(runs)
        assert runs[0].trace[0][1] > SLOW_CYCLES, awaited


@pytest.mark.parametrize("unit", Unit)
def test_a_wait_reaches_back_to_the_first_instruction_and_no_further(odd, unit):
    pair = isa.ReadWeights(), isa.MatrixMultiply()
    work = pair if unit in (Unit.READ_WEIGHTS, Unit.MATRIX) else [KINDS[unit]()]
    for count in 0, 1, 2, 4, 8, 16, 21, 31, 32, 42, 62:
        for distance in {count, count + 1, min(1 << count.bit_length(), MAX_WAIT), count // 2}:
            code = [*work * count, isa.Nop(waits=after(unit, distance)), isa.Halt()]
            refused = (Fault.IMPOSSIBLE_WAIT, len(work) * count) if distance > count else None
            assert fault(odd, program_of(ODD, *code), FAST) == refused
    # The unit's count passes a multiple of 128, where its low bits are zero again.
    program = program_of(ODD, *work * INDEX_STEP, isa.Nop(waits=after(unit, MAX_WAIT)), isa.Halt())
    for first in range(0, 1 << COUNT_BITS, INDEX_STEP):
        assert not fault(odd, program, {**FAST, FIRST_INDEX: first})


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
    assert min(measure(odd, busy_program()).counters.values()) > INDEX_STEP
    for program in *(program_of(ODD, *relay(n), isa.Halt()) for n in range(1, 5)), busy_program():
        plain = measure(odd, program)
        for first in 0x7FFF_FFC0, 0xFFFF_0000, 0x5555_5540, 0xAAAA_AA80:
            run = measure(odd, program, {FIRST_COUNT: first})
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


def test_a_write_changes_only_the_bytes_with_a_strobe_and_none_while_busy(odd):
    r, bus = random.Random(0), odd.start()[0]
    for register, kept in kept_bits(ODD).items():
        for skipped, _ in product(range(15, -1, -1), range(4)):
            before, value = r.getrandbits(32), r.getrandbits(32)
            bus.write32(Setting.SKIPPED_BYTES, 0)
            bus.write32(register, before)
            bus.write32(Setting.SKIPPED_BYTES, skipped)
            bus.write32(register, value)
            mask = sum(0xFF << 8 * byte for byte in range(4) if skipped >> byte & 1)
            assert bus.read32(register) == (before & mask | value & ~mask) & kept
    bus.write32(Setting.SKIPPED_BYTES, 0)
    for register, value in RESET_VALUES.items():
        bus.write32(register, value)
    odd.close()

    slow = SLOW[Unit.ACTIVATE]
    bus = start(odd, program_of(ODD, isa.InterruptHost(), *[slow] * 5, isa.Halt()))
    assert bus.wait_for_irq(SLOW_CYCLES)
    for register in kept_bits(ODD):
        before = bus.read32(register)
        bus.write32(register, before ^ 0xFFFF_FFFF)
        assert (bus.read32(register) == before) == (register is not Register.TRACE_INDEX)
    bus.write32(Setting.SKIPPED_BYTES, 1)
    bus.write32(Register.INTERRUPT, 1)
    bus.write32(Register.CONTROL, Control.RESET)
    bus.write32(Setting.SKIPPED_BYTES, 0)
    assert bus.read32(Register.INTERRUPT) == 1
    assert finish(bus) == Status.DONE


def test_a_start_is_ignored_while_a_halted_machine_waits_for_its_bus(odd):
    """Fetch has asked for code beyond the halt."""
    latency, program = 500, program_of(ODD, isa.Halt(), *[isa.Nop()] * 100)
    cycles = measure(odd, program, {Setting.LATENCY: latency}).cycles
    bus = start(odd, program, {Setting.LATENCY: latency})
    assert not bus.wait_for_irq((latency + cycles) // 2)
    assert bus.read32(Counter.INSTRUCTIONS) == 1
    bus.write32(Register.CONTROL, Control.START)
    assert (finish(bus, cycles), bus.read32(Counter.CYCLES)) == (Status.DONE, cycles)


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
