"""Operands at, and just past, what is legal, and units at their busiest."""

import dataclasses
import random
from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np
import pytest

from systolica.errors import MachineError
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.footprint import Space, footprint
from systolica.isa.instructions import Function, Type
from systolica.isa.operands import COUNT_BITS
from systolica.isa.ordering import tiles_moved
from systolica.isa.registers import Fault
from systolica.sim.backend import FaultError
from systolica.sim.golden.model import GoldenBackend
from systolica.sim.random_programs import random_program
from systolica.sim.random_programs.stretch import geometry, turns
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import HOST_SIZE, TILE, WEIGHT_TILES, program_of, run, unchecked
from verify.bench import FIRST_INDEX
from verify.cases import run_in_order
from verify.tests.running import FAST, FIRST_INDICES, check, fault, in_order, make, overlapping

SIZES = {
    Space.HOST: (HOST_SIZE, Fault.HOST_RANGE),
    Space.BUFFER: (ODD.buffer_bytes, Fault.BUFFER_RANGE),
    Space.ACCUMULATORS: (ODD.accumulator_rows, Fault.ACCUMULATOR_RANGE),
}
MOST_TURNS = 600


def family(i):
    """Instructions of one family go through the same loops."""
    modes = "function", "from_buffer", "depthwise", "transpose", "is_exact"
    return i.mnemonic, *(int(getattr(i, name)) for name in modes if hasattr(i, name))


@cache
def samples():
    """A few short instructions of each family, in which most loops turn more than once."""

    def merit(i):
        used = [name for name in geometry(type(i)) if getattr(i, name) > 1]
        counts = [name for name in used if name.endswith(("width", "height", "count", "groups"))]
        return len(counts) + sum(getattr(i, x, 0) for x in ("use_bias", "per_channel", "use_table"))

    program, families = random_program(0, ODD, 2500), defaultdict(list)
    for i in program.instructions(program.steps[0]):
        if isinstance(i, isa.ReadWeights) and i.needs_decoder:
            continue  # Its bytes would not come with it.
        if i.unit is not None and turns(i, ODD) < 100 and not overruns(i):
            families[family(i)].append(dataclasses.replace(i, waits=isa.NO_WAITS))
    return [i for found in families.values() for i in sorted(found, key=merit)[-2:]]


def overruns(i):
    """The faults of the memories that ``i`` leaves."""
    if isinstance(i, isa.ReadWeights) and not i.from_buffer:
        wrong = i.address % ODD.weight_bus_bytes or i.address > (WEIGHT_TILES - i.tiles) * TILE
        return {Fault.WEIGHT_RANGE} if wrong else set()
    accesses = footprint(i, ODD)
    return {SIZES[a.space][1] for a in accesses if a.start < 0 or a.stop > SIZES[a.space][0]}


def alone(i, code=None):
    """A program of ``i``, or of ``code`` in its place, at index 1 and with the tiles it needs."""
    count = tiles_moved(i, ODD)
    pushes = make(isa.ReadWeights, from_buffer=1, depth=count * ODD.rows, step=0)
    pops = isa.MatrixMultiply(kernel_width=count)
    before = pushes if isinstance(i, isa.MatrixMultiply) else isa.Nop()
    behind = pops if isinstance(i, isa.ReadWeights) else isa.Nop()
    return program_of(ODD, before, code or i, behind, isa.Halt())


def golden_fault(program):
    try:
        run(GoldenBackend(), program)
    except FaultError as error:
        return error.fault, error.index
    except MachineError:
        pass  # A race is no fault.
    return None


def near_limits(i, r):
    """``i`` with one operand on either side of its limits, and far beyond them."""
    for name in geometry(type(i)):
        legal, own = encoding.operands(type(i))[name].legal(ODD), getattr(i, name)

        def having(value, name=name):
            return dataclasses.replace(i, **{name: value})

        def too_far(value):
            return turns(having(value), ODD) > MOST_TURNS or overruns(having(value))

        values = set()
        for end in filter(too_far, (legal[0], legal[-1])):
            good, bad = own, end
            while abs(good - bad) > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if too_far(middle) else (middle, bad)
            if overruns(having(bad)):
                values |= {good, bad, end, r.randint(min(bad, end), max(bad, end))}
        flips = (own ^ 1 << bit for bit in range(legal[-1].bit_length()))
        values |= {value for value in flips if value in legal and too_far(value)}
        yield from (j for j in map(having, sorted(values)) if turns(j, ODD) <= MOST_TURNS)


@cache
def limit_cases(kind):
    r = random.Random(0)
    found = [j for i in samples() if isinstance(i, kind) for j in near_limits(i, r)]
    return [(i, program, golden_fault(program)) for i in found for program in [alone(i)]]


@pytest.mark.parametrize("kind", isa.INSTRUCTIONS[:5])
def test_a_fault_begins_exactly_at_each_operands_limit(odd, kind):
    r, cases = random.Random(0), limit_cases(kind)
    assert 0.05 < np.mean([expected is None for *_, expected in cases]) < 0.5
    for i, program, expected in cases:
        # Of two faults in one instruction, the machine reports that which it comes to first.
        allowed = {expected, *((cause, 1) for cause in overruns(i) if expected)}
        assert fault(odd, program, {**FAST, FIRST_INDEX: r.choice(FIRST_INDICES)}) in allowed, i


def test_each_vector_of_an_activate_may_end_with_the_buffer(odd):
    add = {"function": Function.ADD, "from_buffer": 1, "use_bias": 1, "per_channel": 1}
    for channels, kind, broadcast in product(range(1, ODD.lanes + 2), Type, range(2)):
        size = kind.size * (1 if broadcast else channels)
        operands = {"source_type": kind, "second_type": kind, "type": kind, "channels": channels}
        operands |= {"broadcast": broadcast, "second_broadcast": broadcast}
        sizes = {"source": size, "second": size, "destination": kind.size * channels}
        sizes |= {"bias": 4 * channels, "multipliers": 4 * channels, "shifts": channels}
        for (name, size), beyond in product(sizes.items(), range(2)):
            if size > beyond:
                i = isa.Activate(**add, **operands, **{name: ODD.buffer_bytes - size + beyond})
                expected = (Fault.BUFFER_RANGE, 1) if beyond else None
                assert fault(odd, alone(i), FAST) == expected, i


def test_a_vector_of_any_depth_may_end_with_the_buffer(odd):
    for depth in range(1, ODD.rows + 1):
        for beyond in range(depth):
            source = ODD.buffer_bytes - depth + beyond
            i = isa.MatrixMultiply(source=source, depth=depth, x_limit=depth)
            assert fault(odd, alone(i), FAST) == ((Fault.BUFFER_RANGE, 1) if beyond else None), i


@pytest.mark.parametrize("name", ["table", "second"])
def test_each_bit_counts_in_the_limit_of_a_softmaxs_tables(odd, name):
    last = ODD.buffer_bytes - 4 * 256  # Each table has a word for every byte.
    for beyond in 0, *(1 << bit for bit in range(10)):
        i = isa.Activate(function=Function.SOFTMAX, from_buffer=1, **{name: last + beyond})
        i = dataclasses.replace(i, destination=5000)
        assert fault(odd, alone(i), FAST) == ((Fault.BUFFER_RANGE, 1) if beyond else None), i


@cache
def encoding_cases():
    """Each operand at the ends of its legal values and of its bits, and each mode with each."""
    cases = []
    for kind in isa.INSTRUCTIONS[:5]:
        for field in encoding.fields(kind, ODD):
            mask, low, high = (1 << field.bits) - 1, field.legal[0], field.legal[-1]
            values = {low, low - 1, high, high + 1, -1, mask >> 1, ~(mask >> 1)}
            values |= {end + (1 << bit) for end in (high + 1, 0) for bit in range(field.bits)}
            for value in sorted({v & mask for v in values}) if len(field.legal) <= mask else ():
                code = unchecked(kind, ODD, **{field.name: value})
                legal = value in field.legal or value - mask - 1 in field.legal
                i = next(encoding.decode(code, ODD)) if legal else kind()
                if turns(i, ODD) <= 20:
                    cases.append(alone(i, code))
    cases += [program_of(ODD, bytes([opcode]).ljust(8, b"\0")) for opcode in range(16)]
    # Each bit of each mask, on its own. The word for it is zero, if there is one.
    for kind, earlier, bit in product(isa.INSTRUCTIONS, range(5), range(encoding.WORD_BITS)):
        if earlier or bit >= encoding.OPCODE_BITS:
            masks = [1 << encoding.MORE_BIT] * earlier + [1 << bit]
            masks[0] |= kind.opcode
            cases.append(program_of(ODD, np.array([*masks, 0], "<u2").tobytes(), isa.Halt()))
    for function in Function.SOFTMAX, *isa.CURVES:
        for from_buffer, source_type, kind in np.ndindex(2, len(Type), len(Type)):
            modes = {"from_buffer": from_buffer, "source_type": source_type, "type": kind}
            cases.append(alone(isa.Activate(function=function, destination=5000, **modes)))
    for width in 18, 19, 20, 21, 22, 32, 64:
        for across, down in np.ndindex(3, 3):
            window = {"window_width": across + 1, "window_height": down + 1}
            cases.append(alone(isa.MatrixMultiply(depthwise=1, width=width, **window)))
    return [(program, golden_fault(program)) for program in cases]


def test_exactly_the_illegal_operands_are_refused(odd):
    for number, (program, expected) in enumerate(encoding_cases()):
        assert fault(odd, program, FAST) == expected, number


@cache
def far_strides(count, step, seed):
    """Offsets that leave the input, and would come back into it if they wrapped."""
    r, size = random.Random(seed), ODD.buffer_bytes
    loops = {name: 2 for name in ("groups", "kernel_height", "kernel_width", "height", "width")}
    steps = {name: r.randrange(20) for name in geometry(isa.MatrixMultiply) if "step" in name}
    operands = {**loops, **steps, count: 9, step: r.randrange(size // 3, size), "depth": 15}
    limits = {"x_limit": size // 2, "y_limit": size // 2, "pad_top": seed, "pad_left": seed}
    multiply = isa.MatrixMultiply(**operands, **limits)
    rows = multiply.groups * multiply.height * multiply.width
    return in_order(
        r.randbytes(size),
        make(isa.ReadHostMemory, size=size),
        isa.ReadWeights(tiles=tiles_moved(multiply, ODD)),
        multiply,
        make(isa.Activate, width=rows, type=Type.INT32),
        make(isa.WriteHostMemory, size=4 * rows * ODD.cols),
        weights=r.randbytes(tiles_moved(multiply, ODD) * TILE),
    )


@pytest.mark.parametrize(
    ("count", "step"),
    [
        ("groups", "group_step"),
        ("kernel_height", "kernel_y_step"),
        ("kernel_width", "kernel_x_step"),
        ("height", "y_step"),
        ("width", "x_step"),
    ],
)
def test_what_lies_far_beyond_the_limits_is_padding(odd, count, step):
    for seed in range(3):
        check(odd, *far_strides(count, step, seed))


@cache
def ragged_edges(scale):
    """Steps, padding and limits of about ``scale``, so that an error of that size moves an edge."""
    r, size, code, shown = random.Random(scale), ODD.buffer_bytes, [], 0
    loops = "groups", "kernel_height", "kernel_width", "height", "width"
    for _ in range(25):
        operands = {name: r.choice([1, 2, 3]) for name in loops}
        operands |= {n: r.randrange(scale) for n in geometry(isa.MatrixMultiply) if "step" in n}
        operands |= {name: r.randrange(2 * scale) for name in ("pad_top", "pad_left")}
        operands |= {name: r.randint(1, 2 * scale) for name in ("x_limit", "y_limit")}
        multiply = isa.MatrixMultiply(**operands, depth=r.choice([1, 2, ODD.rows + 1]))
        rows = multiply.groups * multiply.height * multiply.width
        code += [
            isa.ReadWeights(tiles=tiles_moved(multiply, ODD)),
            multiply,
            make(isa.Activate, width=rows, destination=size - 1000, type=Type.INT32),
            make(isa.WriteHostMemory, host=shown, buffer=size - 1000, size=4 * rows * ODD.cols),
        ]
        shown += 4 * rows * ODD.cols
    load = make(isa.ReadHostMemory, size=size)
    return overlapping(r.randbytes(size), load, *code, weights=r.randbytes(54 * TILE))


@pytest.mark.parametrize("bits", range(1, 13))
def test_padding_begins_at_its_limits_at_every_scale(odd, bits):
    check(odd, *ragged_edges(1 << bits))


@cache
def deep_windows():
    """A depthwise product whose ``depth`` has one bit set, and is more than its groups use."""
    r, code, size = random.Random(0), [make(isa.ReadHostMemory, size=100)], 2 * 4 * ODD.cols
    for bit in range(COUNT_BITS):
        window = {"depthwise": 1, "groups": 2, "group_step": ODD.cols, "x_limit": 100}
        code += [
            isa.ReadWeights(tiles=2),
            isa.MatrixMultiply(**window, depth=1 << bit),
            make(isa.Activate, width=2, destination=100, type=Type.INT32),
            make(isa.WriteHostMemory, host=bit * size, buffer=100, size=size),
        ]
    return in_order(r.randbytes(COUNT_BITS * size), *code, weights=r.randbytes(2 * TILE))


def test_every_bit_of_a_depthwise_depth_counts(odd):
    check(odd, *deep_windows())


@cache
def crowded(seed):
    program = random_program(seed, ODD, 120, stretched=seed % 2)
    return program, run_in_order(program, program.instructions(program.steps[0]))


@pytest.mark.parametrize(("latency", "stall"), [(300, 0), (2, 235), (150, 200)])
def test_random_programs_with_full_queues(odd, latency, stall):
    check(odd, *crowded(2 * stall), {Setting.LATENCY: latency, Setting.STALL: stall})


@pytest.mark.parametrize("seed", range(1, 40, 2))
def test_random_programs_with_every_instruction_stretched(odd, seed):
    check(odd, *crowded(seed), {**FAST, FIRST_INDEX: FIRST_INDICES[seed % len(FIRST_INDICES)]})


@cache
def contention():
    """Every other unit works while the array takes a bank of the buffer in every cycle."""
    size, hog = 6000, make(isa.MatrixMultiply, width=90, x_step=0, kernel_width=12)
    where = {"from_buffer": 1, "channels": 150, "source": 0, "width": 2, "x_step": 7}
    victims = [
        make(isa.Activate, **where, function=f, destination=3000, source_type=t, shift=s, table=99)
        for f, t, s in [(Function.SOFTMAX, 0, 22), (Function.TANH, 2, 8), (Function.ADD, 0, 1)]
    ]
    code = [make(isa.ReadHostMemory, size=size), isa.Sync()]
    for n, victim in enumerate(victims):
        code += [make(isa.ReadWeights, tiles=12), hog, victim]
        code += [make(isa.WriteHostMemory, host=n * 700, size=400), isa.Sync()]
        code += [make(isa.WriteHostMemory, host=n * 700 + 400, buffer=3000, size=300), isa.Sync()]
    program = program_of(ODD, *code, isa.Halt())
    return program, run_in_order(program, code)


def test_units_that_lose_the_buffer_lose_no_data(odd):
    check(odd, *contention())


@cache
def words_in_use():
    """The array reads one byte of a word in every cycle, so a write to the others has to wait.

    A chip's bank keeps that write in a register. A transfer then reads the word as soon as the
    array is done, and must get the bytes from there. Meanwhile, short writes to other words
    overtake the one that waits. Each bank has its turns.
    """
    word, size = ODD.word_bytes, 16 * ODD.buffer_banks * ODD.word_bytes
    r, code = random.Random(0), [make(isa.ReadHostMemory, size=2 * size)]
    for at in range(0, size, word):
        runs = {"count": 30, "size": r.randint(1, 8), "host_step": 8, "buffer_step": word + 1}
        read, written = (at, at + 1) if at // (size // 2) else (at + word - 1, at)
        code += [
            isa.ReadWeights(),
            isa.Sync(),
            isa.MatrixMultiply(source=read, x_limit=1, width=ODD.accumulator_rows),
            isa.ReadHostMemory(host=size + at, buffer=written, size=word - 1),
            isa.ReadHostMemory(host=at - at % 8, buffer=size + r.randrange(word), **runs),
            isa.WriteHostMemory(host=2 * size + at, buffer=at, size=word),
            isa.WriteHostMemory(host=4 * size + at // word * 512, buffer=size, size=512),
        ]
    code += [isa.Sync(), isa.WriteHostMemory(host=3 * size, size=size)]
    data = r.randbytes(4 * size + size // word * 512)
    return overlapping(data, *code, weights=bytes(TILE))


def test_a_write_waits_behind_the_reads_of_its_word_and_is_seen_meanwhile(odd):
    check(odd, *words_in_use())


def test_writes_that_join_a_waiting_one_leave_the_words_other_bytes_alone(odd):
    word, size = ODD.word_bytes, 4 * ODD.buffer_banks * ODD.word_bytes
    code = [make(isa.ReadHostMemory, size=size)]
    for at in range(0, size, word):
        written = at + (1 if at < size // 2 else word - 3)
        code += [
            isa.ReadWeights(),
            isa.Sync(),
            isa.MatrixMultiply(source=at, x_limit=1, width=ODD.accumulator_rows),
            isa.ReadHostMemory(host=size + at, buffer=written, count=3, host_step=1, buffer_step=1),
        ]
    code += [isa.Sync(), isa.WriteHostMemory(size=size)]
    check(odd, *overlapping(random.Random(0).randbytes(2 * size), *code, weights=bytes(TILE)))


def test_whole_products_are_written_at_every_alignment(odd):
    r, pixels, pitch, size = random.Random(0), 4, 8 * ODD.cols, 5000
    inputs = {"depth": ODD.rows, "x_step": ODD.rows, "x_limit": pixels * ODD.rows}
    code = [make(isa.ReadHostMemory, size=size), isa.ReadWeights()]
    code += [make(isa.MatrixMultiply, width=pixels, **inputs)]
    for turn in range(ODD.word_bytes):
        place = {"destination": 256 + 257 * turn, "destination_x_step": pitch}
        scale = {"exact": 1, "whole": 1, "multiplier": r.getrandbits(31)}
        code += [make(isa.Activate, channels=ODD.cols, width=pixels, **place, **scale)]
    code += [make(isa.WriteHostMemory, size=size)]
    check(odd, *in_order(r.randbytes(size), *code, weights=r.randbytes(TILE)))
