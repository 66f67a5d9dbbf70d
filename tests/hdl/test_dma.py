import numpy as np
import pytest

from systolica.hdl.dma.transfers import DmaIn, DmaOut
from systolica.hdl.lib.axi import Response
from systolica.isa.instructions import ReadHostMemory, WriteHostMemory
from systolica.isa.registers import Fault
from systolica.sim.golden.model import Machine
from tests.configs import MINIMAL, ODD
from tests.hdl.bus_bench import Bench, gapless
from tests.hdl.simulation import simulate

HOST_SIZE = 4501
KINDS = [ReadHostMemory, WriteHostMemory]


def copy(instructions, config, stall=0.0, **memory):
    """Run transfers of one kind, hold them against the golden model, and return the times."""
    rng = np.random.default_rng(1)
    host = rng.integers(256, size=HOST_SIZE, dtype=np.uint8)
    buffer = rng.integers(256, size=config.buffer_bytes, dtype=np.uint8)
    golden = Machine(config, host.copy(), b"")
    golden.buffer[:] = buffer
    for instruction in instructions:
        golden.execute(instruction)

    if isinstance(instructions[0], ReadHostMemory):
        bench = Bench(DmaIn(config), stall)
        bench.readable(bench.dut.bus, host)
        bench.buffer_to_write(bench.dut.buffer, buffer)
    else:
        bench = Bench(DmaOut(config), stall)
        bench.writable(bench.dut.bus, host, **memory)
        bench.buffer_to_read(bench.dut.buffer, buffer)
    times = bench.execute(instructions, config, HOST_SIZE)
    np.testing.assert_array_equal(host, golden.host)
    np.testing.assert_array_equal(buffer, golden.buffer)
    return times


def mixed(kind, config):
    rng = np.random.default_rng(2)
    transfers = [
        kind(host=4096 - 131, buffer=5, size=300),
        kind(host=HOST_SIZE - 6, buffer=config.buffer_bytes - 6, size=6),
    ]
    for _ in range(15):
        host, buffer, size, count, gap = rng.integers(1, [4000, 3500, 30, 5, 40]).tolist()
        steps = {"host_step": size + gap, "buffer_step": size + gap // 8}
        transfers.append(kind(host=host, buffer=buffer, size=size, count=count, **steps))
    return transfers


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("config", "stall"), [(MINIMAL, 0.5), (ODD, 0.2)])
def test_transfers_under_stalls(kind, config, stall):
    copy(mixed(kind, config), config, stall)


def test_write_data_does_not_wait_for_its_address():
    copy(mixed(WriteHostMemory, ODD), ODD, data_first=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_beat_a_cycle_and_only_the_beats_touched(kind):
    single = [kind(host=8 * n + 1, buffer=3 * n, size=3) for n in range(70)]
    runs = kind(host=1003, buffer=500, size=4, count=70, host_step=8, buffer_step=4)
    straddling = kind(host=2007, buffer=1000, size=2, count=10, host_step=16, buffer_step=2)
    times = copy([*single, runs, straddling, kind(host=3001, buffer=2000, size=1200)], ODD)
    beats = times["r" if kind is ReadHostMemory else "w"]
    assert gapless(beats) and len(beats) == 70 + 70 + 20 + 151


@pytest.mark.parametrize("culprit", range(3))
def test_a_refusal_has_its_index_even_from_a_memory_that_answers_at_once(culprit):
    dma = DmaIn(MINIMAL)
    command, fault, ar, r = dma.control.command, dma.control.fault, dma.bus.ar, dma.bus.r

    async def bench(ctx):
        ctx.set(dma.port.window.size, HOST_SIZE)
        ctx.set(ar.ready, 1)
        ctx.set(dma.buffer.ready, 1)
        asked = 0
        for cycle in range(20):
            ctx.set(command.valid, cycle < 4)
            ctx.set(command.payload, {"size": 1, "count": 1, "index": 100 + cycle})
            *_, asking = await ctx.tick().sample(ar.valid)
            ctx.set(r.valid, asking)
            ctx.set(r.payload, {"last": 1, "resp": Response.SLVERR * (asked == culprit)})
            asked += asking
            if ctx.get(fault.cause):
                break
        assert (ctx.get(fault.cause), ctx.get(fault.index)) == (Fault.BUS_ERROR, 100 + culprit)

    simulate(dma, bench)


def test_latencies():
    times = copy([ReadHostMemory()], ODD)
    assert (times["ar"], times["done"]) == ([3], [times["r"][0] + 4])
    times = copy([WriteHostMemory()], ODD)
    assert (times["aw"], times["w"], times["done"]) == ([3], [10], [times["b"][0] + 1])
