import random
from types import SimpleNamespace

import pytest
from amaranth.hdl import Const, Module, Signal, signed

from systolica.hdl.activation.reciprocal import Reciprocal
from systolica.hdl.activation.rounding import Quotient
from systolica.isa.arithmetic import reciprocal, round_shift
from systolica.isa.config import Config
from systolica.isa.instructions import Rounding
from tests.hdl.simulation import simulate


def boundaries(rng):
    """Products on, just below and just above each place where some rounding changes its mind."""
    for shift in range(64):
        half = 1 << shift >> 1
        for _ in range(6):
            length = rng.choice([*range(13), 31, 32, 33, 34, 63])
            floor = (rng.getrandbits(length) | 1 << length >> 1) ^ rng.choice([0, -1])
            reach = half << min(length, 11) >> 24
            for distance in {0, half, reach, -reach, 2**30, -(2**30)}:
                for off in (-1, 0, 1):
                    product = (floor << shift) + half + distance + off
                    yield (product + 2**63) % 2**64 - 2**63, shift


@pytest.mark.parametrize(("float_rounding", "lanes"), [(True, 16), (True, 8), (False, 16)])
def test_every_rounding_at_its_boundaries(float_rounding, lanes):
    m, product, shift = Module(), Signal(signed(64)), Signal(6)
    config = Config(float_rounding=float_rounding, lanes=lanes)
    roundings = [r for r in Rounding if float_rounding or r is not Rounding.FLOAT32]
    step = SimpleNamespace(finish=Const(1), rounding=Signal(3))
    quotient = Quotient(m, config, product, shift, step)
    products, shifts = zip(*boundaries(random.Random(0)), strict=True)
    expected = {r: round_shift(products, shifts, r).tolist() for r in roundings}

    async def bench(ctx):
        for case, (p, s) in enumerate(zip(products, shifts, strict=True)):
            ctx.set(product, p)
            ctx.set(shift, s)
            fits = -(2**32) <= p >> s < 2**32
            for rounding in roundings if fits else roundings[:1]:
                ctx.set(step.rounding, rounding)
                await ctx.tick()
                rounded = ctx.get(quotient.floor) + ctx.get(quotient.up)
                assert not fits or rounded == expected[rounding][case], (p, s, rounding)
            assert (ctx.get(quotient.overflow), ctx.get(quotient.negative)) == (not fits, p < 0)

    simulate(m, bench)


def test_reciprocal_of_totals_of_every_length():
    dut, rng = Reciprocal(Config()), random.Random(1)
    totals = [0, 2**48 - 1, 2**47, 2**31 + 1, 2**31 + 2]
    totals += [rng.getrandbits(bits) | 1 << bits for bits in range(48)]

    async def bench(ctx):
        for total in totals:
            ctx.set(dut.total.payload, total)
            for cycle in range(dut.latency):
                ctx.set(dut.total.valid, cycle == 0)
                await ctx.tick()
                assert ctx.get(dut.done) == (cycle == dut.latency - 1)
            fraction = (total << 32 >> total.bit_length()) % 2**31
            assert ctx.get(dut.length) == total.bit_length()
            assert ctx.get(dut.mantissa) == reciprocal(fraction)

    simulate(dut, bench)
