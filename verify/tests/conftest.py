"""The machines that these tests share."""

import contextlib

import pytest

from systolica.sim.rtl import verilator
from tests.hdl.test_core import machine
from verify import bench, simulators


def _machine(design):
    """The bench that is being measured; or, under plain pytest, an ordinary one."""
    with contextlib.ExitStack() as stack:
        if isinstance(verilator.VerilatorSimulation, type):
            ordinary = simulators.Bench(design, simulators.build_bench(design))
            stack.enter_context(ordinary.in_verilators_place())
        backend = stack.enter_context(machine(design.config))
        bus, driver = backend.start()
        yield backend
        driver.reset()
        bus.write32(bench.FIRST_INDEX, 0)
        bus.write32(bench.FIRST_COUNT, 0)


@pytest.fixture
def odd():
    yield from _machine(bench.PLAIN_CORE)


@pytest.fixture
def winograd():
    yield from _machine(bench.WINOGRAD_PARTS)


def pytest_configure(config):
    config.addinivalue_line("markers", "first_round: catches many mutants for its time")
