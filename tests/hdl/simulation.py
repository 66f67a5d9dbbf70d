"""Amaranth's simulator, for a test with one clock and one bench."""

from amaranth.sim import Simulator


def simulate(design, bench):
    simulator = Simulator(design)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
