"""The timing model, held to the RTL. Both take their latencies from ``isa/latencies.py``."""

import dataclasses
import itertools

import numpy as np
import pytest

import systolica
from systolica import demo
from systolica.api.einsum import einsum
from systolica.compiler.frontends import topology
from systolica.compiler.pipeline import generate
from systolica.isa import instructions as isa
from systolica.isa import tiles
from systolica.isa.assembly import assemble
from systolica.isa.instructions import Unit
from systolica.isa.registers import Counter, Fault
from systolica.sim import energy
from systolica.sim.backend import FaultError
from systolica.sim.backends import open_backend
from systolica.sim.energy import Event
from systolica.sim.random_programs import random_program
from systolica.sim.timing import banks, estimate
from tests.configs import DEFAULT, ODD, TINY
from tests.hdl.test_core import program_of

EXACT = (
    Counter.ARRAY_ACTIVE,
    Counter.INSTRUCTIONS,
    Counter.HOST_READ_BYTES,
    Counter.HOST_WRITE_BYTES,
    Counter.WEIGHT_READ_BYTES,
)
PRODUCT = "read_weights tiles=3\nmatrix_multiply depth=48 width=40\n"
ALONE = {
    "halt": "",
    "read": "read_host_memory size=3000",
    "runs": "read_host_memory size=21 count=40 host_step=50",
    "write": "write_host_memory size=3000",
    "product": PRODUCT,
    "few vectors": "read_weights tiles=20\nmatrix_multiply depth=320",
    "transposed": "read_weights from_buffer=1 depth=16 transpose=1\nmatrix_multiply",
    "drain": PRODUCT + "activate width=40 destination=4096 type=int32 use_bias=1 per_channel=1",
    "pool": "activate from_buffer=1 channels=20 width=9 pool_width=3 destination=4096 use_table=1",
    "softmax": "activate function=softmax from_buffer=1 channels=10 width=3 destination=4096",
    "tanh": "activate function=tanh from_buffer=1 source_type=int16 channels=50 destination=4096",
}
"""Programs in which no two units meet at a bank."""
SHORT = ["conv,20,20,1,1,31,32,2", "conv,9,9,3,3,16,16,1", "DP,14,14,3,3,35,1,1", "gemm,40,50,16"]
"""Layers too short for their luck at the banks to average out."""


@pytest.fixture
def plain_tiles(monkeypatch):
    """The model knows only the mean size of packed tiles, so it is exact only for plain ones."""
    monkeypatch.setattr(tiles, "FORMATS", [tiles.PLAIN])


def both(program, **memory):
    """What the RTL measures, and the estimate."""
    config, (step,) = dataclasses.replace(program.config, **memory), program.steps
    with open_backend("verilator", config) as rtl:
        measured = rtl.run(program, step, program.memory())
    return measured, open_backend("timing", config).run(program, step, program.memory())


@pytest.mark.parametrize("name", ALONE)
def test_each_unit_alone_is_right_to_the_cycle(name):
    rtl, model = both(assemble(f".memory size=4096 weights=8192\n{ALONE[name]}\nhalt\n", DEFAULT))
    assert model.counters[Counter.CYCLES] == rtl.counters[Counter.CYCLES]


@pytest.mark.parametrize("before", [0, 2])
def test_a_tile_in_the_shadow_weights_frees_its_place_before_a_barrier(before):
    count = ODD.weight_fifo_tiles + 1
    code = [isa.ReadWeights(tiles=before + count)]
    code += [isa.MatrixMultiply(width=30)] * before
    code += [isa.Sync(), isa.MatrixMultiply(kernel_width=count), isa.Halt()]
    rtl, model = both(program_of(ODD, *code))
    assert model.counters[Counter.CYCLES] == rtl.counters[Counter.CYCLES]


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_a_softmax_of_few_channels_is_within_a_few_cycles(channels):
    line = f"activate function=softmax from_buffer=1 channels={channels} width=40 destination=4096"
    rtl, model = both(assemble(f"{line}\nhalt\n", ODD))
    assert model.counters[Counter.CYCLES] == pytest.approx(rtl.counters[Counter.CYCLES], abs=4)


@pytest.mark.parametrize("config", [TINY, ODD, DEFAULT], ids=["tiny", "odd", "default"])
@pytest.mark.parametrize(
    "memory", [{}, {"memory_latency": 100}, {"weight_bandwidth": 1.5}], ids=str
)
def test_a_model_is_within_a_few_cycles(plain_tiles, config, memory):
    rtl, model = both(systolica.compile(demo.MODEL, config), **memory)
    assert model.counters[Counter.CYCLES] == pytest.approx(rtl.counters[Counter.CYCLES], abs=4)
    assert model.counters == pytest.approx(rtl.counters, abs=rtl.counters[Counter.CYCLES] / 200)
    assert [model.counters[each] for each in EXACT] == [rtl.counters[each] for each in EXACT]
    assert dict(model.trace) == pytest.approx(dict(rtl.trace), abs=4)


@pytest.mark.parametrize("config", [ODD, DEFAULT], ids=["odd", "default"])
@pytest.mark.parametrize("latency", [32, 100])
def test_conflicts_at_the_banks_are_those_of_the_rtl(plain_tiles, config, latency):
    values = np.zeros((4, 16, 32), np.int8)
    for graph in einsum("hqd,hkd->hqk", values, values)[0], *map(topology.read, SHORT):
        rtl, model = both(generate(graph, config), memory_latency=latency)
        expected = pytest.approx(rtl.counters[Counter.CYCLES], abs=2, rel=0.01)
        assert model.counters[Counter.CYCLES] == expected


@pytest.mark.parametrize("config", [ODD, DEFAULT], ids=["odd", "default"])
@pytest.mark.parametrize("memory", [{}, {"weight_bandwidth": 1.5}], ids=str)
def test_packed_weights_are_within_three_percent(config, memory):
    program = systolica.compile(demo.MODEL, config)
    assert any(getattr(i, "packed", 0) for i in program.instructions(program.steps[0]))
    rtl, model = both(program, **memory)
    assert model.counters[Counter.CYCLES] == pytest.approx(rtl.counters[Counter.CYCLES], rel=0.03)
    assert [model.counters[each] for each in EXACT] == [rtl.counters[each] for each in EXACT]


def test_writes_that_the_banks_held_up_still_keep_to_a_shared_memorys_pace():
    queries, keys = np.zeros((2, 2, 24, 20), np.int8)
    program = generate(einsum("hqd,hkd->hqk", queries, keys)[0], DEFAULT)
    rtl, model = (
        systolica.Device(DEFAULT, name, memory="shared").run(program, queries, keys).cycles
        for name in ("verilator", "timing")
    )
    assert model == pytest.approx(rtl, rel=0.02)


@pytest.mark.parametrize("bandwidth", [0, 0.02])
def test_the_length_of_a_page_changes_nothing(monkeypatch, bandwidth):
    program = generate(topology.read("\n".join(SHORT)), ODD)
    code = program.instructions(program.steps[0])
    config = dataclasses.replace(ODD, weight_bandwidth=bandwidth)
    whole = estimate(code, config)
    monkeypatch.setattr(banks, "PAGE", 100)
    monkeypatch.setattr(banks, "KEPT_BREAKS", 100)
    assert estimate(code, config) == whole


def test_more_banks_have_fewer_conflicts():
    program = generate(topology.read(SHORT[0]), DEFAULT)
    code = program.instructions(program.steps[0])
    configs = [dataclasses.replace(DEFAULT, buffer_banks=count) for count in (2, 32)]
    few, many = (estimate(code, config).counters[Counter.CYCLES] for config in configs)
    assert many < few


@pytest.mark.parametrize(
    "instruction",
    [
        isa.Activate(from_buffer=1, width=60_000, height=60_000),
        isa.ReadHostMemory(size=60_000, count=60_000),
        isa.ReadWeights(from_buffer=1, depth=60_000, width=60_000),
    ],
    ids=lambda instruction: instruction.mnemonic,
)
def test_an_endless_instruction_is_refused(instruction):
    with pytest.raises(systolica.Error, match=f"one {instruction.mnemonic} for 16,777,216 cycles"):
        estimate([instruction, isa.Halt()], DEFAULT)


@pytest.mark.parametrize("config", [TINY, ODD, DEFAULT], ids=["tiny", "odd", "default"])
def test_random_programs_are_close(config):
    for seed in range(4):
        rtl, model = both(random_program(seed, config, 150))
        assert model.counters[Counter.CYCLES] == pytest.approx(rtl.counters[Counter.CYCLES], 0.03)
        assert [model.counters[each] for each in EXACT] == [rtl.counters[each] for each in EXACT]
        assert [tag for tag, _ in model.trace] == [tag for tag, _ in rtl.trace]


def test_the_timeline_keeps_the_order_of_each_unit_and_the_waits():
    program = random_program(0, ODD, 150)
    code = program.instructions(program.steps[0])
    model = estimate(code, ODD)
    assert [s.instruction for s in model.timeline] == [
        index for index, i in enumerate(code) if i.unit is not None
    ]
    earlier = {unit: [] for unit in Unit}
    for span in model.timeline:
        assert 0 < span.start <= span.end < model.counters[Counter.CYCLES]
        for unit, wait in zip(Unit, code[span.instruction].waits, strict=True):
            assert not wait or earlier[unit][-wait].end < span.start
        earlier[span.unit].append(span)
    for spans in earlier.values():
        assert all(a.start <= b.start and a.end <= b.end for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("code", "fault", "index"),
    [
        ([isa.Nop()], Fault.NO_HALT, 1),
        ([isa.Nop(), isa.MatrixMultiply(), isa.Halt()], Fault.DEADLOCK, 1),
        ([isa.ReadWeights(tiles=100), isa.Halt()], Fault.DEADLOCK, 0),
        ([isa.MatrixMultiply(width=60_000, height=9), isa.Halt()], Fault.ACCUMULATOR_RANGE, 0),
        ([isa.Nop(waits=(0, 1, 0, 0, 0)), isa.Halt()], Fault.IMPOSSIBLE_WAIT, 0),
    ],
)
def test_a_program_that_cannot_end_faults(code, fault, index):
    with pytest.raises(FaultError) as caught:
        estimate(code, DEFAULT)
    assert (caught.value.fault, caught.value.index) == (fault, index)


def test_energy_counts_the_traffic_that_the_counters_do():
    program = random_program(1, ODD, 150)
    code = program.instructions(program.steps[0])
    events, counters = energy.count(code, ODD), estimate(code, ODD).counters
    host = counters[Counter.HOST_READ_BYTES] + counters[Counter.HOST_WRITE_BYTES]
    assert events[Event.HOST_MEMORY] == host
    assert events[Event.WEIGHT_MEMORY] == counters[Counter.WEIGHT_READ_BYTES]
    assert events[Event.ARRAY] == counters[Counter.ARRAY_ACTIVE] * ODD.cells
    assert energy.microjoules(events)[Event.HOST_MEMORY] == pytest.approx(host / 8 * 1200e-6)


def test_energy_counts_the_multipliers_of_winograds_array():
    config = dataclasses.replace(DEFAULT, rows=32, winograd=True)
    events = energy.count([isa.ReadWeights(), isa.MatrixMultiply(depth=32, width=10)], config)
    assert events[Event.ARRAY] == 10 * (256 + 16) + 256
    assert events[Event.FACTORS] == 10 * 512
