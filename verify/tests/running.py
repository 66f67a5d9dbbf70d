"""Running a program through the bare registers, with any settings."""

import dataclasses
from functools import cache, partial
from typing import NamedTuple

import pytest

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.program import DeviceStep, Program
from systolica.isa.registers import Counter, Fault, Register
from systolica.isa.waits import add_waits
from systolica.sim.settings import Setting
from systolica.sim.timing import estimate
from tests.configs import ODD
from tests.hdl.test_core import finish, start
from verify.bench import FIRST_COUNT, FIRST_INDEX
from verify.cases import run_in_order

FIRST_INDICES = 0, 0x7FFFC0, 0xFFFC00, 0x555540, 0xAAAA80
"""Head starts that give each bit both values, and one whose carry goes through all bits."""
FAST = {Setting.LATENCY: 2}


class Run(NamedTuple):
    counters: dict
    trace: list

    @property
    def cycles(self):
        return self.counters[Counter.CYCLES]


def make(kind, config=ODD, **operands):
    return encoding.make(kind, config, **operands)


def fault(backend, program, settings=(), cycles=20_000):
    """The fault that ends ``program`` and its index, less the head start; or None."""
    settings = {FIRST_INDEX: 0, **dict(settings)}
    bus = start(backend, program, settings)
    finish(bus, cycles)
    cause, index = Fault(bus.read32(Register.FAULT)), bus.read32(Register.FAULT_INDEX)
    backend.start()[1].reset()
    return (cause, index - settings[FIRST_INDEX]) if cause else None


def measure(backend, program, settings=(), cycles=20_000):
    """The counters and the trace of a program that halts."""
    bus = start(backend, program, {FIRST_INDEX: 0, FIRST_COUNT: 0, **dict(settings)})
    finish(bus, cycles)
    assert bus.read32(Register.FAULT) == Fault.NONE
    driver = backend.start()[1]
    return Run(driver.counters(), driver.trace())


def in_order(data, *code, weights=b"", config=ODD):
    """A program whose instructions run one after another, and the memory that it leaves."""
    spaced = []
    for i in code:
        spaced += [i] if isinstance(i, isa.ReadWeights) else [i, isa.Sync()]
    return _program(data, [*spaced, isa.Halt()], weights, config)


def overlapping(data, *code, weights=b""):
    """The same for instructions that wait only where they must."""
    return _program(data, add_waits([*code, isa.Halt()], ODD), weights, ODD)


def _program(data, code, weights, config):
    data += bytes(-len(data) % config.host_bus_bytes)
    text = encoding.encode(code, config)
    step = DeviceStep(len(data), len(text))
    program = Program(config, data + text, len(data + text), weights, (step,))
    return program, run_in_order(program, code)


def check(backend, program, expected, settings=FAST, cycles=300_000):
    measure(backend, program, settings, cycles)
    memory = program.memory()
    backend.start()[0].save(memory)
    assert (memory == expected).all(), f"byte {(memory != expected).argmax()} is wrong"


@cache
def estimated(program, latency):
    (step,) = program.steps
    config = dataclasses.replace(program.config, memory_latency=latency)
    return estimate(program.instructions(step), config, step.start)


def check_speed(backend, program, latency=2, slack=0):
    run = measure(backend, program, {Setting.LATENCY: latency}, 100_000)
    model, near = estimated(program, latency), partial(pytest.approx, abs=slack, rel=slack / 4000)
    assert run.counters == near(model.counters)
    assert [cycle for _, cycle in run.trace] == near([cycle for _, cycle in model.trace])
