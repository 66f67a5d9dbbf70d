"""Winograd's array and a small FPGA's lane, which the config of the other long tests lacks."""

import random
from functools import cache

import pytest

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.instructions import Type
from tests.configs import WINOGRAD
from tests.hdl.test_core import program_of
from tests.hdl.test_corners import case
from verify.tests import test_arithmetic as arithmetic
from verify.tests.running import check, check_speed, in_order

ROWS = WINOGRAD.rows
VALUES = WINOGRAD.buffer_bytes // 20
"""As many as ``quotients`` has room for."""


def make(kind, **operands):
    return encoding.make(kind, WINOGRAD, **operands)


@pytest.mark.parametrize("seed", range(14))
def test_random_case(winograd, seed):
    case(WINOGRAD, seed, cycles_per_instruction=600).run()


@cache
def extreme_products(seed):
    """Inputs and weights at the ends of nine bits, where factors and corrections are greatest."""
    r, data, code, weights = random.Random(seed), b"", [], b""
    vectors, size = 16, 4 * 16 * WINOGRAD.cols
    for _ in range(24):
        x, w = (r.choice([[0], [255], [0, 255], [0, 127, 128, 255]]) for _ in range(2))
        host = len(data)
        data += bytes(r.choices(x, k=vectors * ROWS))
        zero_points = [{"unsigned": 1, "zero_point": r.choice([0, 255])} for _ in range(2)]
        code += [
            make(isa.ReadHostMemory, host=host, size=vectors * ROWS),
            make(isa.ReadWeights, address=len(weights), **zero_points[0]),
            make(isa.MatrixMultiply, depth=ROWS, width=vectors, **zero_points[1]),
            make(isa.Activate, width=vectors, destination=1000, type=Type.INT32),
            make(isa.WriteHostMemory, host=host, buffer=1000, size=size),
        ]
        weights += bytes(r.choices(w, k=ROWS * WINOGRAD.weight_bus_bytes))
    return in_order(data, *code, weights=weights, config=WINOGRAD)


def test_products_and_sums_of_every_size(winograd):
    for seed in range(3):
        check(winograd, *extreme_products(seed))
    check(winograd, *arithmetic.large_sums(WINOGRAD))


FROM_BUFFER = {"from_buffer": 1, "width": WINOGRAD.cols}
STREAMS = {
    "short passes": [make(isa.ReadWeights, tiles=30), make(isa.MatrixMultiply, depth=30 * ROWS)],
    "a full FIFO": [
        make(isa.ReadWeights, tiles=12),
        make(isa.MatrixMultiply, depth=12 * ROWS, width=60),
    ],
    "many tiles": [isa.ReadWeights(), isa.MatrixMultiply()] * 30,
    "tiles from the buffer": [
        make(isa.ReadWeights, **FROM_BUFFER, depth=10 * ROWS),
        make(isa.MatrixMultiply, depth=10 * ROWS, y_limit=1, pad_top=1),
    ],
}


@pytest.mark.parametrize("name", STREAMS)
def test_tiles_load_as_fast_as_the_timing_model_says(winograd, name):
    check_speed(winograd, program_of(WINOGRAD, *STREAMS[name], isa.Halt()))


@pytest.mark.parametrize("seed", range(4))
def test_the_lanes_ties_carries_and_comparisons(winograd, seed):
    check(winograd, *arithmetic.quotients(tuple(arithmetic.random_ties(seed, VALUES)), WINOGRAD))
    check(winograd, *arithmetic.long_carries(seed, WINOGRAD))
    check(winograd, *arithmetic.close_calls(seed, WINOGRAD))


def test_every_bit_of_a_product_or_a_narrow_value_can_decide(winograd):
    cases = arithmetic.LONE_BITS[:: arithmetic.ODD.lanes]
    for at in range(0, len(cases), VALUES):
        check(winograd, *arithmetic.quotients(cases[at : at + VALUES], WINOGRAD))
    check(winograd, *arithmetic.narrow_limits(WINOGRAD))
