"""Operands at, and just past, what is legal; and arithmetic at its ties and its widest."""

import dataclasses
import random
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from systolica.errors import MachineError
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.arithmetic import wrap
from systolica.isa.footprint import Space, footprint
from systolica.isa.instructions import Function, Rounding, Type
from systolica.isa.registers import Fault
from systolica.sim.backend import FaultError
from systolica.sim.golden import GoldenBackend
from systolica.sim.random_programs import random_program
from systolica.sim.random_stretch import geometry, tiles, turns
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import HOST_SIZE, TILE, WEIGHT_TILES, program_of, run
from verify.bench import FIRST_INDEX
from verify.cases import run_in_order
from verify.tests.running import FAST, FIRST_INDICES, check, fault, in_order, make

SIZES = {
    Space.HOST: (HOST_SIZE, Fault.HOST_RANGE),
    Space.BUFFER: (ODD.buffer_bytes, Fault.BUFFER_RANGE),
    Space.ACCUMULATORS: (ODD.accumulator_rows, Fault.ACCUMULATOR_RANGE),
}
MOST_TURNS = 600
INT32 = {"minimum": -(2**31), "maximum": 2**31 - 1}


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
    count = tiles(i, ODD)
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


@cache
def encoding_cases():
    """Each operand at the ends of its legal values and of its bits, and each mode with each."""
    cases = []
    for kind in isa.INSTRUCTIONS[:5]:
        size = encoding.size(kind, ODD)
        word = int.from_bytes(encoding.encode([kind()], ODD), "little")
        for field in encoding.fields(kind, ODD):
            mask, low, high = (1 << field.bits) - 1, field.legal[0], field.legal[-1]
            values = {low, low - 1, high, high + 1, -1, mask >> 1, ~(mask >> 1)}
            values |= {end + (1 << bit) for end in (high + 1, 0) for bit in range(field.bits)}
            for value in sorted({v & mask for v in values}) if len(field.legal) <= mask else ():
                code = (word & ~(mask << field.start) | value << field.start).to_bytes(
                    size, "little"
                )
                legal = value in field.legal or value - mask - 1 in field.legal
                i = next(encoding.decode(code, ODD)) if legal else kind()
                if turns(i, ODD) <= 20:
                    cases.append(alone(i, code))
    cases += [program_of(ODD, bytes([opcode]).ljust(8, b"\0")) for opcode in range(16)]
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
def crowded(seed):
    program = random_program(seed, ODD, 120, stretched=seed % 2)
    return program, run_in_order(program, program.instructions(program.steps[0]))


@pytest.mark.parametrize(("latency", "stall"), [(300, 0), (2, 235), (150, 200)])
def test_random_programs_with_full_queues(odd, latency, stall):
    check(odd, *crowded(2 * stall), {Setting.LATENCY: latency, Setting.STALL: stall})


@pytest.mark.parametrize("seed", range(1, 40, 2))
def test_random_programs_with_every_instruction_stretched(odd, seed):
    check(odd, *crowded(seed))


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


def words(values, dtype="int32"):
    return np.array(values, dtype).tobytes()


@cache
def ties(seed):
    """An add makes any product of 62 bits, and each channel has a shift of its own."""
    r, count, products, shifts = random.Random(seed), 999, [], []
    for _ in range(count):
        shift = r.choice([r.randrange(62), r.randrange(20, 51)])
        whole = r.getrandbits(min(r.choice([r.randrange(12), r.randrange(36)]), 61 - shift))
        float_place = max(0, shift + whole.bit_length() - 25 + r.randint(-1, 1))
        place = r.choice([r.randrange(shift + 1), float_place, min(30, shift)])
        nudge = r.choice([0, 1, -1, 1, -1]) * 2**place + r.choice([0, 0, 1, -1, 2 ** (place // 2)])
        product = (whole << shift) + r.choice([0, 1, 1, 1]) * (1 << shift) // 2 + nudge
        products.append(max(1 - 2**61, min(product, 2**61 - 1)) * r.choice([1, -1]))
        shifts.append(shift)
    data = words([p >> 30 for p in products]) + words([p % 2**30 for p in products])
    data += words([2**30] * count) + words(shifts, "uint8")
    code, size = [make(isa.ReadHostMemory, size=len(data))], 4 * count
    for rounding in Rounding:
        code += [
            make(
                isa.Activate,
                **{"function": Function.ADD, "channels": count, "rounding": rounding},
                **{"from_buffer": 1, "source_type": Type.INT32, "second_type": Type.INT32},
                **{"second": size, "per_channel": 1, "multipliers": 2 * size, "shifts": 3 * size},
                **{"destination": 4 * size, "type": Type.INT32},
            ),
            make(isa.WriteHostMemory, host=len(data) + rounding * size, buffer=4 * size, size=size),
        ]
    return in_order(data + bytes(len(Rounding) * size), *code)


@pytest.mark.parametrize("seed", range(6))
def test_every_rounding_near_its_ties(odd, seed):
    check(odd, *ties(seed))


def near(r, value, bits=32):
    """A signed number whose highest bit unlike ``value``'s is at any place."""
    return int(wrap(np.int64(value ^ r.getrandbits(r.randrange(bits + 1))), bits))


@cache
def close_calls(seed):
    """Values close to each end of a clamp, to each other in a pool, and to the ends of an int32."""
    r, count, data, code = random.Random(seed), 96, b"", []
    ends, size = (0, -1, 2**31 - 1, -(2**31)), 4 * count
    for n in range(48):
        centre = r.choice([r.getrandbits(32), r.getrandbits(32), near(r, r.choice(ends))])
        bound = int(wrap(np.int64(centre), 32))
        operands = [
            {**INT32, "minimum": bound},
            {**INT32, "maximum": bound},
            {"minimum": near(r, bound), "maximum": bound},
            {**INT32, "function": Function.MAX, "pool_width": 2, "pool_x_step": 4},
            {**INT32, "zero_point": near(r, 0, 17), "multiplier": r.choice([1, -1, 2, 3, 4])},
        ][n % 5]
        place = {"host": len(data), "size": size}
        data += words([near(r, bound) for _ in range(count)])
        int32 = {"source_type": Type.INT32, "type": Type.INT32, "destination": 1000}
        code += [
            make(isa.ReadHostMemory, **place),
            make(isa.Activate, from_buffer=1, channels=count - 1, **int32, **operands),
            make(isa.WriteHostMemory, **{**place, "size": size - 4}, buffer=1000),
        ]
    return in_order(data, *code)


@pytest.mark.parametrize("seed", range(8))
def test_comparisons_of_close_values(odd, seed):
    check(odd, *close_calls(seed))


@cache
def reciprocals(length, channels):
    """With the widest clamp, a result is the low byte of a quotient that shows every bit."""
    r, pixels = random.Random(length), max(1, 48 // channels)
    terms = [r.getrandbits(length) for _ in range(isa.TABLE_ENTRIES)]
    data = words(terms, "uint32") + r.randbytes(1024 + pixels * channels)
    size, source = pixels * channels, len(data) - pixels * channels
    softmax = make(
        isa.Activate,
        **{"function": Function.SOFTMAX, "channels": channels, "width": pixels, **INT32},
        **{"from_buffer": 1, "source": source, "table": 1024, "destination": len(data)},
        shift=max(0, 30 - length),
    )
    out = make(isa.WriteHostMemory, buffer=len(data), size=size)
    return in_order(data, make(isa.ReadHostMemory, size=len(data)), softmax, out)


def test_softmax_of_every_size_of_total(odd):
    for length in range(33):
        check(odd, *reciprocals(length, 2))
    for bits in range(2, 12):
        check(odd, *reciprocals(32, 3 << bits))


@cache
def curves(function, integer_bits, step):
    """Every ``step``-th value of an int16, and all near zero and the ends; a part at a time."""
    edges = [(middle + n) % 2**16 for middle in (0, 2**15) for n in range(-16, 16)]
    values = words([*edges, *range(integer_bits, 2**16, step)], "uint16")
    code, part = [], 8192
    for at in range(0, len(values), part):
        size = min(part, len(values) - at)
        kinds = {"source_type": Type.INT16, "type": Type.INT16, "integer_bits": integer_bits}
        where = {"from_buffer": 1, "destination": part, "channels": size // 2}
        code += [
            make(isa.ReadHostMemory, host=at, size=size),
            make(isa.Activate, function=function, **where, **kinds),
            make(isa.WriteHostMemory, host=at, buffer=part, size=size),
        ]
    return in_order(values, *code)


@pytest.mark.parametrize("function", isa.CURVES)
def test_curves_over_their_whole_range(odd, function):
    for integer_bits in range(isa.MAX_INTEGER_BITS + 1):
        check(odd, *curves(function, integer_bits, 31))


@cache
def large_sums():
    """The greatest products, added until the sums have wrapped, and shown at each doubling."""
    r, rows = random.Random(0), ODD.rows
    data = bytes(r.choices([0, 1, 254, 255, 255, 255], k=200)) + bytes([255, 0] * 3)
    code, size = [make(isa.ReadHostMemory, size=len(data))], 4 * rows * ODD.cols
    for n in range(12):
        weights = {"from_buffer": 1, "source": 200, "width": ODD.cols, "step": 0, "unsigned": 1}
        code += [
            make(isa.ReadWeights, **weights, zero_point=128 * (n % 2), depth=rows << n),
            make(isa.MatrixMultiply, unsigned=1, width=rows, kernel_width=1 << n, accumulate=n > 0),
            make(isa.Activate, width=rows, destination=1000, type=Type.INT32),
            make(isa.WriteHostMemory, host=len(data) + n * size, buffer=1000, size=size),
        ]
    return in_order(data + bytes(12 * size), *code)


def test_sums_of_every_size(odd):
    check(odd, *large_sums())
