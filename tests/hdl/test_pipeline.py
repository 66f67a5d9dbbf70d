import itertools

import numpy as np
import pytest
from amaranth.hdl import Module, Signal, signed, unsigned
from amaranth.lib import data

from systolica.hdl.lib.loops import Loops
from systolica.hdl.lib.pipeline import Queue, ShiftQueue, delay
from systolica.hdl.lib.stage import SkidBuffer, transfers
from tests.hdl.simulation import simulate


def test_delay_keeps_a_struct():
    m = Module()
    early = Signal(data.StructLayout({"number": signed(4)}))
    late = delay(m, early, 3)

    async def bench(ctx):
        for number in range(-8, 8):
            ctx.set(early.number, number)
            assert ctx.get(late.number) == (number - 3 if number >= -5 else 0)
            await ctx.tick()

    simulate(m, bench)


@pytest.mark.parametrize(("buffered", "latency"), [(False, 1), (True, 2)])
def test_queue_passes_one_a_cycle(buffered, latency):
    queue = Queue(signed(5), latency + 1, buffered=buffered)

    async def bench(ctx):
        ctx.set(queue.i.valid, 1)
        ctx.set(queue.o.ready, 1)
        for cycle in range(10):
            ctx.set(queue.i.payload, -cycle)
            assert ctx.get(queue.o.valid) == (cycle >= latency)
            assert cycle < latency or ctx.get(queue.o.payload) == latency - cycle
            await ctx.tick()

    simulate(queue, bench)


@pytest.mark.parametrize("stall", [0.0, 0.5])
@pytest.mark.parametrize(("shape", "fits"), [(signed(5), range(-16, 16)), (unsigned(4), range(16))])
def test_loops_count_like_python(stall, shape, fits):
    rng = np.random.default_rng(0)
    nests = rng.integers([1, 1, 1, 0, -8], [4, 4, 8, 16, 8], (40, 5)).tolist()
    want = []
    for *counts, start, step in nests:
        turns = list(itertools.product(range(counts[0]), range(counts[1]), range(0, counts[2], 3)))
        for a, b, c in turns:
            inside = start + b * step in fits and start + b * step + c in fits
            offset = start + b * step + c if inside else None
            want.append((counts[2] - c, b == 0, (a, b, c) == turns[-1], offset))

    inputs = [Signal(3), Signal(3), Signal(3), Signal(4), Signal(signed(4))]
    loops = Loops()
    _, middle, inner = loops.loop(inputs[0]), loops.loop(inputs[1]), loops.loop(inputs[2], stride=3)
    offset = loops.offset(shape, inputs[3], {middle: inputs[4], inner: 3}, lasting=True)
    got = []

    async def bench(ctx):
        for _ in range(4 * len(want) if stall else len(want) + 1):
            ctx.set(loops.start.valid, bool(nests))
            for signal, value in zip(inputs, nests[0] if nests else [0] * 5, strict=True):
                ctx.set(signal, value)
            ctx.set(loops.step.ready, rng.random() >= stall)
            if nests and ctx.get(loops.start.ready):
                nests.pop(0)
            if ctx.get(loops.step.valid & loops.step.ready):
                value = None if ctx.get(offset.overflow) else ctx.get(offset.value)
                got.append((ctx.get(inner.left), ctx.get(middle.first), ctx.get(loops.last), value))
            await ctx.tick()

    simulate(loops, bench)
    assert got == want


@pytest.mark.parametrize(
    ("make", "capacity"),
    [
        (lambda: Queue(8, 3), 3),
        (lambda: Queue(8, 4, buffered=True), 4),
        (lambda: ShiftQueue(8, 2), 2),
        (lambda: SkidBuffer(8), 2),
    ],
)
def test_queues_keep_the_order_under_stalls(make, capacity):
    queue, rng, taken, levels = make(), np.random.default_rng(0), [], set()

    async def bench(ctx):
        sent = 0
        for cycle in range(400):
            eager = 0.2 if cycle // 50 % 2 else 0.8
            ready = ctx.get(queue.i.ready)
            ctx.set(queue.i.valid, rng.random() < eager)
            ctx.set(queue.i.payload, sent)
            ctx.set(queue.o.ready, rng.random() > eager)
            assert ctx.get(queue.i.ready) == ready
            sent += ctx.get(transfers(queue.i))
            if ctx.get(transfers(queue.o)):
                taken.append(ctx.get(queue.o.payload))
            levels.add(sent - len(taken))
            await ctx.tick()

    simulate(queue, bench)
    assert len(taken) > 50 and taken == list(range(len(taken)))
    assert levels == set(range(capacity + 1))
