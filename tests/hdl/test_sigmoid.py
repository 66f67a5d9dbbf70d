import numpy as np
import pytest

from systolica import Device
from systolica.compiler.ir.graph import Elementwise, Graph, Port
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.pipeline import generate
from systolica.hdl.activation.sigmoid import Sigmoid
from systolica.isa import gemmlowp
from systolica.isa.instructions import MAX_INTEGER_BITS, Function, Type
from systolica.isa.program import Layer
from tests.configs import TINY
from tests.hdl.simulation import simulate
from tests.hdl.test_activation import BASE, check, make, random_machine

CURVES = {Function.SIGMOID: gemmlowp.logistic, Function.TANH: gemmlowp.tanh}
LATENCY = 20


@pytest.mark.parametrize("function", CURVES)
def test_a_value_goes_in_and_one_comes_out_every_cycle(function):
    xs = np.r_[-(2**15), 2**15 - 1, -3:4, np.random.default_rng(0).integers(-(2**15), 2**15, 200)]
    dut, got = Sigmoid(), {}

    async def bench(ctx):
        ctx.set(dut.tanh, function == Function.TANH)
        ctx.set(dut.integer_bits, 3)
        for cycle in range(len(xs) + 2 * LATENCY):
            ctx.set(dut.i.valid, cycle < len(xs))
            ctx.set(dut.i.payload, int(xs[cycle % len(xs)]))
            if ctx.get(dut.o.valid):
                got[cycle - LATENCY] = ctx.get(dut.o.payload)
            await ctx.tick()

    simulate(dut, bench)
    assert got == dict(enumerate(CURVES[function](xs, 3, gemmlowp.Q15).tolist()))


@pytest.mark.parametrize("stall", [0.0, 0.4])
def test_an_instruction_takes_a_cycle_a_value(stall):
    machine = random_machine(BASE, np.random.default_rng(0))
    settings = {"from_buffer": 1, "source_type": Type.INT16, "type": Type.INT16}
    tanh = make(function=Function.TANH, integer_bits=2, channels=50, width=3, **settings)
    run = check("full-word", [tanh], machine, stall=stall)
    assert stall or run.done == [150 + 42]


@pytest.mark.parametrize("function", CURVES)
def test_the_rtl_is_exact_for_every_input(function):
    xs = np.arange(-(2**15), 2**15)
    source = Tensor.new("x", np.int16, xs.shape)
    graph = Graph(inputs=[Port("x", source)], layers=[Layer("curve", function.name)])
    for bits in range(MAX_INTEGER_BITS + 1):
        result = source.like(f"y{bits}", np.int16)
        graph.outputs.append(Port(f"y{bits}", result))
        graph.operations.append(
            Elementwise(layer=0, input=source, output=result, function=function, integer_bits=bits)
        )
    outputs = Device(TINY).run(generate(graph, TINY), xs.astype(np.int16)).outputs
    for bits, output in enumerate(outputs):
        np.testing.assert_array_equal(output, CURVES[function](xs, bits, gemmlowp.Q15))
