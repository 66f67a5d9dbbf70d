"""Arithmetic at its ties and its widest."""

import random
from functools import cache
from itertools import product

import numpy as np
import pytest

from systolica.isa import instructions as isa
from systolica.isa.arithmetic import wrap
from systolica.isa.instructions import Function, Rounding, Type
from tests.configs import ODD
from verify.tests.running import check, in_order, make

INT32 = {"minimum": -(2**31), "maximum": 2**31 - 1}
VALUES = 999


def words(values, dtype="int32"):
    return np.array(values, dtype).tobytes()


def random_ties(seed, count=VALUES):
    r = random.Random(seed)
    for _ in range(count):
        shift = r.choice([r.randrange(62), r.randrange(20, 51)])
        whole = r.getrandbits(min(r.choice([r.randrange(12), r.randrange(36)]), 61 - shift))
        float_place = max(0, shift + whole.bit_length() - 25 + r.randint(-1, 1))
        place = r.choice([r.randrange(shift + 1), float_place, min(30, shift)])
        nudge = r.choice([0, 1, -1, 1, -1]) * 2**place + r.choice([0, 0, 1, -1, 2 ** (place // 2)])
        value = (whole << shift) + r.choice([0, 1, 1, 1]) * (1 << shift) // 2 + nudge
        yield max(1 - 2**61, min(value, 2**61 - 1)) * r.choice([1, -1]), shift


def lone_bits():
    """Products in which one bit alone overflows, breaks a tie, or is too much for a float."""
    for bit, sign, odd in product(range(61), (1, -1), (0, 1)):
        cases = [(2**bit + 5, shift) for shift in (0, max(bit - 32 + odd, 0))]
        for shift in {bit + 2, min(bit + 27, 60), 60} if bit < 59 else ():
            tie = (2 * odd + 1) << shift - 1
            cases += [(tie + nudge, shift) for nudge in (2**bit, -(2**bit), -(2**bit) - 1)]
        if bit < 41:
            cases += [((2 * (2**bit | 512 | odd) + 1 << 19) + nudge, 20) for nudge in (1, -1)]
        yield from ((sign * value, shift) for value, shift in cases for _ in range(ODD.lanes))


@cache
def quotients(cases, config=ODD):
    """An add makes any product of 62 bits, and each channel has a shift of its own."""
    count, (products, shifts) = len(cases), zip(*cases, strict=True)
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
    return in_order(data + bytes(len(Rounding) * size), *code, config=config)


@pytest.mark.parametrize("seed", range(6))
def test_every_rounding_near_its_ties(odd, seed):
    check(odd, *quotients(tuple(random_ties(seed))))


LONE_BITS = tuple(lone_bits())


@pytest.mark.parametrize("at", range(0, len(LONE_BITS), VALUES))
def test_every_bit_of_a_product_can_decide_in_every_lane(odd, at):
    check(odd, *quotients(LONE_BITS[at : at + VALUES]))


def near(r, value, bits=32):
    """A signed number whose highest bit unlike ``value``'s is at any place."""
    return int(wrap(np.int64(value ^ r.getrandbits(r.randrange(bits + 1))), bits))


@cache
def close_calls(seed, config=ODD):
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
    return in_order(data, *code, config=config)


@pytest.mark.parametrize("seed", range(8))
def test_comparisons_of_close_values(odd, seed):
    check(odd, *close_calls(seed))


def in_runs(r, bits=32):
    """A signed number whose bits come in a few long runs, through which carries go far."""
    value = sum(r.choice([1, -1]) << r.randrange(bits) for _ in range(r.randint(1, 5)))
    return int(wrap(np.int64(value), bits))


@cache
def long_carries(seed, config=ODD):
    """Each adder of a lane, with carries that pass through whole groups of its bits, or nearly."""
    r, count, data, code = random.Random(seed), 120, b"", []
    size = 4 * count
    kinds = Function.SUM, Function.ADD, Function.MULTIPLY
    for function, narrow, pool, use_bias in product(kinds, (0, 1), (1, 2), (0, 1)):
        values = [in_runs(r, r.choice([16, isa.NARROW_BITS, 22, 32])) for _ in range(count)]
        others = [r.choice([in_runs(r), ~v ^ in_runs(r) & in_runs(r), -v - 1]) for v in values]
        biases = [r.choice([in_runs(r), in_runs(r, 16), ~v]) for v in values]
        multipliers = [r.choice([in_runs(r), in_runs(r), 1, -1]) for _ in values]
        shifts = [
            max(0, (v * m).bit_length() - r.choice([30, 30, 20]))
            for v, m in zip(values, multipliers, strict=True)
        ]
        host = len(data)
        data += words(values + others + biases + multipliers) + words(shifts, "uint8")
        scalars = {"constant": in_runs(r), "second_multiplier": in_runs(r)}
        scalars |= {name: in_runs(r, 16) for name in ("offset", "second_offset", "zero_point")}
        activate = make(
            isa.Activate,
            **{"function": function, "narrow": narrow, "channels": count, "use_bias": use_bias},
            **{"from_buffer": 1, "source_type": Type.INT32, "second_type": Type.INT32},
            **{"pool_width": pool, "pool_x_step": size, "second": size, "bias": 2 * size},
            **{"per_channel": 1, "multipliers": 3 * size, "shifts": 4 * size},
            **{"destination": 5 * size, "type": Type.INT32},
            **{name: r.choice([value, 0]) for name, value in scalars.items()},
        )
        code += [
            make(isa.ReadHostMemory, host=host, size=len(data) - host),
            activate,
            make(isa.WriteHostMemory, host=host, buffer=5 * size, size=size),
        ]
    return in_order(data, *code, config=config)


@pytest.mark.parametrize("seed", range(6))
def test_carries_of_every_length(odd, seed):
    check(odd, *long_carries(seed))


@cache
def narrow_limits(config=ODD):
    """Values that one bit alone, at any place, puts past the narrow limits or keeps within them."""
    limit = 1 << isa.NARROW_BITS - 1
    ends = 0, -1, limit - 1, -limit
    values = [end ^ flip for end in ends for flip in (0, *(1 << bit for bit in range(31)))]
    data = words([value for value in values for _ in range(config.lanes)])
    int32 = {"source_type": Type.INT32, "type": Type.INT32, "destination": len(data)}
    return in_order(
        data,
        make(isa.ReadHostMemory, size=len(data)),
        make(isa.Activate, from_buffer=1, narrow=1, channels=len(data) // 4, **int32),
        make(isa.WriteHostMemory, buffer=len(data), size=len(data)),
        config=config,
    )


def test_every_bit_of_a_value_can_saturate_a_narrow_lane(odd):
    check(odd, *narrow_limits())


@cache
def reciprocals(length, channels, large=0, values=48):
    """With the widest clamp, a result is the low byte of a quotient that shows every bit."""
    r, pixels = random.Random(length), max(1, values // channels)
    terms = [r.getrandbits(length) | large for _ in range(isa.TABLE_ENTRIES)]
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
    check(odd, *reciprocals(32, 11_000, large=0xF000_0000))
    check(odd, *reciprocals(30, 4, values=10_000), cycles=400_000)


@cache
def curves(function, integer_bits, step):
    """Every ``step``-th int16, and those near zero, the ends and powers of two; part by part."""
    middles = [sign << bit for bit in range(4, 16) for sign in (1, -1)]
    edges = [(middle + n) % 2**16 for middle in middles for n in (-1, 0, 1)]
    edges += [(middle + n) % 2**16 for middle in (0, 2**15) for n in range(-16, 16)]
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
def large_sums(config=ODD):
    """The greatest products, added until the sums have wrapped, and shown at each doubling."""
    r, rows = random.Random(0), config.rows
    data = bytes(r.choices([0, 1, 254, 255, 255, 255], k=200)) + bytes([255, 0] * 3)
    code, size = [make(isa.ReadHostMemory, size=len(data))], 4 * rows * config.cols
    for n in range(12):
        weights = {"from_buffer": 1, "source": 200, "width": config.cols, "step": 0, "unsigned": 1}
        code += [
            make(isa.ReadWeights, config, **weights, zero_point=128 * (n % 2), depth=rows << n),
            make(
                isa.MatrixMultiply,
                config,
                unsigned=1,
                x_step=9,
                width=rows,
                kernel_width=1 << n,
                accumulate=n > 0,
            ),
            make(isa.Activate, config, width=rows, destination=1000, type=Type.INT32),
            make(isa.WriteHostMemory, host=len(data) + n * size, buffer=1000, size=size),
        ]
    return in_order(data + bytes(12 * size), *code, config=config)


def test_sums_of_every_size(odd):
    check(odd, *large_sums())
