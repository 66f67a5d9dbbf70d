"""Every loop, for as many turns as its count can hold."""

import pytest

from systolica.isa import instructions as isa
from systolica.isa.instructions import Function, Type
from systolica.isa.operands import COUNT_BITS
from systolica.isa.registers import Register, Status
from systolica.sim.random_stretch import tiles
from tests.configs import ODD
from tests.hdl.test_core import program_of, start
from verify.tests.running import FAST, make, measure

PERIOD = 60
"""A multiple of every loop's stride. The counts below are all 15 more than a multiple of it."""
MOST, WITHIN_THE_BUFFER, SOME, FEW = 0xFFFF, 0x5FEB, 0xFFF, 0xFF
BUFFER = {"from_buffer": 1}
SOFTMAX = {**BUFFER, "function": Function.SOFTMAX}
SIGMOID = {**BUFFER, "function": Function.SIGMOID, "source_type": Type.INT16}
LOOPS = {
    "runs in": (isa.ReadHostMemory, "count", MOST, {}),
    "runs out": (isa.WriteHostMemory, "count", MOST, {}),
    "tiles": (isa.ReadWeights, "tiles", 195, {}),
    "weights down": (isa.ReadWeights, "depth", MOST, {**BUFFER, "width": 7}),
    "weights across": (isa.ReadWeights, "width", WITHIN_THE_BUFFER, BUFFER),
    "depth": (isa.MatrixMultiply, "depth", MOST, {"groups": 2, "pad_top": 1}),
    "kernel width": (isa.MatrixMultiply, "kernel_width", SOME, {"groups": 2}),
    "kernel height": (isa.MatrixMultiply, "kernel_height", SOME, {"groups": 2}),
    "channels": (isa.Activate, "channels", WITHIN_THE_BUFFER, {**BUFFER, "broadcast": 1}),
    "lines": (isa.Activate, "height", MOST, {**BUFFER, "channels": 4}),
    "pixels": (isa.Activate, "width", MOST, {**BUFFER, "height": 2}),
    "pool height": (isa.Activate, "pool_height", MOST, {**BUFFER, "width": 2}),
    "pool width": (isa.Activate, "pool_width", MOST, {**BUFFER, "width": 2}),
    "softmax lines": (isa.Activate, "height", FEW, SOFTMAX),
    "softmax pixels": (isa.Activate, "width", FEW, {**SOFTMAX, "height": 2}),
    "softmax channels": (isa.Activate, "channels", WITHIN_THE_BUFFER, {**SOFTMAX, "width": 2}),
    "sigmoid lines": (isa.Activate, "height", MOST, SIGMOID),
    "sigmoid pixels": (isa.Activate, "width", MOST, {**SIGMOID, "height": 2}),
    "sigmoid channels": (isa.Activate, "channels", 0x2FDF, {**SIGMOID, "width": 2}),
}
"""The instruction, the operand, its count, and what makes an outer loop start it a second time."""
SHORT_LOOPS = {
    "groups": (isa.MatrixMultiply, "groups", None, {}),
    "vector lines": (isa.MatrixMultiply, "height", None, {}),
    "vectors": (isa.MatrixMultiply, "width", None, {}),
}
"""These end where the accumulators do."""


def program(name, count):
    """The loop with steps of zero, and with an instruction that pushes or pops its tiles."""
    kind, operand, _, others = (LOOPS | SHORT_LOOPS)[name]
    code = [kind(**others, **{operand: count})]
    if tile_count := tiles(code[0], ODD):
        times = -(-tile_count // 6553)
        if kind is isa.ReadWeights:
            code.append(isa.MatrixMultiply(kernel_width=tile_count, pad_top=1))
        else:
            depth = -(-tile_count // times) * ODD.rows
            code.insert(0, make(isa.ReadWeights, **BUFFER, depth=depth, width=times * 6, step=0))
    return program_of(ODD, *code, isa.Halt())


@pytest.mark.parametrize("name", LOOPS | SHORT_LOOPS)
def test_no_bit_of_a_count_is_dropped(odd, name):
    """Without its high bit, such a count would be over at once."""
    for bit in range(8, COUNT_BITS):
        bus = start(odd, program(name, (1 << bit) + 2), FAST)
        bus.wait_for_irq(min(1 << bit - 3, 400))
        assert bus.read32(Register.STATUS) in (Status.BUSY, Status.FAULT), bit
        odd.start()[1].reset()


@pytest.mark.parametrize("name", LOOPS)
def test_each_turn_of_a_long_loop_takes_the_same_time(odd, name):
    def cycles(count, limit=20_000):
        return measure(odd, program(name, count), FAST, limit).cycles

    count, short = LOOPS[name][2], 15 + PERIOD
    period = cycles(short + PERIOD) - cycles(short)
    expected = cycles(short) + (count - short) // PERIOD * period
    assert period >= PERIOD // ODD.rows
    assert cycles(count, expected + 100) == expected
