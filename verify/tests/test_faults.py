"""Bus errors, deadlocks and the ends of windows: each is reported, and nothing gets past it."""

import dataclasses
import random

import pytest

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import round_up
from systolica.isa.instructions import Unit
from systolica.isa.program import DeviceStep, Program
from systolica.isa.registers import Counter, Fault, Register, Status
from systolica.sim.random_programs import random_program
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import CODE, FAULTS, PROLOGUE, TILE, after, finish, program_of, start
from verify.bench import FIRST_INDEX, INDEX_STEP
from verify.tests.running import FAST, FIRST_INDICES, fault, measure
from verify.tests.test_control import SLOW, relay


def test_every_fault_has_its_index_however_late(odd):
    r, beyond = random.Random(0), 3 * 4096
    low_bits = 0b010101, 0b101010, 0, 0b111111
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
        for first, low in zip(FIRST_INDICES[1:], low_bits, strict=True):
            code = [*relay(r.randrange(3))]
            code += [*[isa.Nop()] * ((low - len(code) - len(PROLOGUE)) % INDEX_STEP), *PROLOGUE]
            program = program_of(ODD, *code, *ending)
            found = fault(odd, program, {**FAST, **settings, FIRST_INDEX: first})
            assert found == (cause, len(code)), ending


@pytest.mark.parametrize("kind", isa.INSTRUCTIONS[:5])
def test_a_faults_index_does_not_depend_on_the_operands(odd, kind):
    """With every operand drawn from its whole range, nearly any instruction faults at once."""
    r, faults, tries = random.Random(0), 0, 60
    for _ in range(tries):
        wild = kind(**{field.name: r.choice(field.legal) for field in encoding.fields(kind, ODD)})
        first = r.choice(FIRST_INDICES)
        program = program_of(ODD, isa.ReadWeights(tiles=3), wild, isa.Halt())
        bus = start(odd, program, {**FAST, FIRST_INDEX: first})
        bus.wait_for_irq(400)
        if bus.read32(Register.STATUS) == Status.FAULT:
            faults += 1
            assert bus.read32(Register.FAULT_INDEX) == first + 1, wild
        odd.start()[1].reset()
    assert faults > tries / 2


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


def test_good_code_after_a_bus_error_does_not_hide_it(odd):
    """Memory ends in the code, and grows back while fetch reads on and a barrier holds it up."""
    before = [SLOW[Unit.ACTIVATE], isa.Sync(), *[isa.Nop()] * 5]
    while len(encoding.encode(before, ODD)) % ODD.host_bus_bytes:
        before.append(isa.Nop())
    program = program_of(ODD, *before, *[isa.Nop()] * 800, isa.Halt())
    end = CODE + len(encoding.encode(before, ODD))
    bus = start(odd, program, {**FAST, Setting.HOST_SIZE: end})
    assert not bus.wait_for_irq(35)
    bus.write32(Setting.HOST_SIZE, program.memory_size)
    assert finish(bus) == Status.FAULT
    assert bus.read32(Register.FAULT) == Fault.BUS_ERROR
    assert bus.read32(Register.FAULT_INDEX) == len(before)


@pytest.mark.parametrize("laps", [15, 31, 42, 63, 70])
def test_a_deadlock_is_found_at_any_place_of_the_log(odd, laps):
    for culprit in isa.MatrixMultiply(), isa.ReadWeights(tiles=20):
        program = program_of(ODD, *relay(laps), culprit, culprit, isa.Halt())
        assert fault(odd, program, FAST) == (Fault.DEADLOCK, len(relay(laps)))


def test_a_deadlock_is_reported_after_the_controllers_patience(odd):
    patience = 2 * (ODD.rows + ODD.cols) + 32
    halted = measure(odd, program_of(ODD, isa.Halt()), FAST).cycles
    bus = start(odd, program_of(ODD, isa.MatrixMultiply(), isa.Halt()), FAST)
    assert finish(bus) == Status.FAULT
    assert 0 < bus.read32(Counter.CYCLES) - halted - patience < 12


def test_a_deadlock_is_found_after_any_work(odd):
    """A unit that still claimed to be active would hide it."""
    for seed in range(8):
        program = random_program(seed, ODD, 20)
        *code, halt = program.instructions(program.steps[0])
        text = encoding.encode([*code, isa.MatrixMultiply(kernel_width=9), halt], ODD)
        step = DeviceStep(program.steps[0].start, len(text))
        image = program.image[: step.start] + text
        stuck = Program(ODD, image, len(image), program.weights, (step,))
        assert fault(odd, stuck, FAST) == (Fault.DEADLOCK, len(code))
    for width in range(1, 9):
        code = *[isa.Activate(width=width, waits=after(Unit.READ_HOST))] * 3, isa.MatrixMultiply()
        program = program_of(ODD, SLOW[Unit.READ_HOST], *code, isa.Halt())
        assert fault(odd, program, FAST) == (Fault.DEADLOCK, len(code))


def test_slow_code_is_no_deadlock(odd):
    code = isa.MatrixMultiply(), *[isa.Nop()] * 200, isa.ReadWeights(), isa.Halt()
    assert not fault(odd, program_of(ODD, *code), {Setting.LATENCY: 500})


def test_a_deadlock_comes_before_a_later_fault(odd):
    for ending in [], [bytes(ODD.host_bus_bytes)], [isa.Nop(waits=after(Unit.ACTIVATE))]:
        assert fault(odd, program_of(ODD, isa.MatrixMultiply(), *ending)) == (Fault.DEADLOCK, 0)


def test_nothing_that_waits_for_a_faulting_instruction_starts(odd):
    beyond = 3 * 4096
    refused = [kind(host=beyond - 1, size=2) for kind in (isa.ReadHostMemory, isa.WriteHostMemory)]
    for culprit in *(i for _, i in FAULTS.values() if not isinstance(i, bytes)), *refused:
        code = isa.ReadWeights(), culprit, isa.DebugTag(waits=after(culprit.unit)), isa.Halt()
        settings = {Setting.HOST_SIZE: beyond} if culprit in refused else {}
        bus = start(odd, program_of(ODD, *code), settings)
        assert finish(bus) == Status.FAULT
        assert bus.read32(Register.TRACE_COUNT) == 0, culprit
        odd.start()[1].reset()


def test_nothing_reaches_the_bus_from_a_transfer_that_leaves_its_window(odd):
    """There is memory beyond the windows, and a good transfer follows the bad one."""
    size, tiles = 3 * 4096, 4
    windows = {Register.HOST_SIZE: size, Register.WEIGHT_SIZE: tiles * TILE}
    for culprit in (
        *(kind(host=size - 1, size=2) for kind in (isa.ReadHostMemory, isa.WriteHostMemory)),
        *(
            kind(buffer=ODD.buffer_bytes - 1, size=2)
            for kind in (isa.ReadHostMemory, isa.WriteHostMemory)
        ),
        isa.ReadWeights(tiles=tiles + 1),
        isa.ReadWeights(address=1),
    ):
        held_up = dataclasses.replace(culprit, waits=after(Unit.ACTIVATE))
        program = program_of(ODD, SLOW[Unit.ACTIVATE], held_up, type(culprit)(), isa.Halt())
        bus = start(odd, program, {**FAST, **windows})
        assert finish(bus) == Status.FAULT
        moved = Counter.HOST_READ_BYTES, Counter.HOST_WRITE_BYTES, Counter.WEIGHT_READ_BYTES
        code_bytes = round_up(program.steps[0].size, ODD.host_bus_bytes)
        assert [*map(bus.read32, moved)] == [code_bytes, 0, 0], culprit
        odd.start()[1].reset()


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
    for size in range(50 * encoding.WORD_BYTES):
        nops, half_a_word = divmod(size, encoding.WORD_BYTES)
        cause = Fault.ILLEGAL_INSTRUCTION if half_a_word else Fault.NO_HALT
        assert fault(odd, program, {Register.PROGRAM_SIZE: size}) == (cause, nops)
    for skew in 1, 2, 4:
        assert fault(odd, program, {Register.PROGRAM_START: CODE + skew}) == (Fault.HOST_RANGE, 0)
