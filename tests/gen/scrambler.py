"""A stand-in for the core, which keeps a test of the FPGA flow short."""

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import wiring

from systolica.hdl.core import Core


class Scrambler(wiring.Component):
    """Has the core's ports, and keeps synthesis from removing what they connect to."""

    def __init__(self, config):
        super().__init__(Core(config).signature)

    def elaborate(self, platform):
        m, ports = Module(), list(self.signature.flatten(self))
        inputs, outputs = (
            Cat(value for _, member, value in ports if member.flow == flow)
            for flow in (wiring.In, wiring.Out)
        )
        state = Signal(len(outputs))
        m.d.sync += state.eq(state.rotate_left(1) ^ inputs)
        m.d.comb += outputs.eq(state)
        return m
