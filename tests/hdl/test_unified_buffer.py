from collections import deque

import numpy as np
import pytest

from systolica.hdl.buffer.unified_buffer import UnifiedBuffer
from systolica.isa import latencies
from systolica.isa.config import Config
from tests.hdl.simulation import simulate


@pytest.mark.parametrize(
    ("word", "banks", "size"), [(4, 2, 4096), (4, 2, 16384), (8, 8, 4224), (16, 16, 6144)]
)
def test_random_traffic_matches_a_byte_array(word, banks, size):
    sizes = {"host_bus_bytes": max(word // 2, 4), "buffer_banks": banks, "buffer_bytes": size}
    dut = UnifiedBuffer(Config(rows=2, cols=word, lanes=1, **sizes), prompt=2, patient=2)
    readers = [*dut.read, *dut.patient_read]
    rng = np.random.default_rng(word)
    # Few enough places that reads meet writes, at both ends and on both sides of a carry.
    starts = [0, size // 2 - 2 * word, size - 4 * word]

    def access(width=word):
        count = int(rng.integers(1, width + 1))
        address = int(rng.choice(starts) + rng.integers(4 * word - count + 1))
        return {"address": address, "size": count, "lane": int(rng.integers(width - count + 1))}

    def places(access, start="address"):
        return np.arange(access[start], access[start] + access["size"])

    async def bench(ctx):
        # A byte is known from the cycle in `settled` on. Writes that overlap leave it unknown.
        model, settled = np.zeros(size, np.uint8), np.zeros(size)
        pending, waiting = [deque() for _ in readers], None
        compared, waits = np.zeros(len(readers)), 0
        for cycle in range(400):
            reads, writes = [access() for _ in readers], []
            for port, read in zip(readers, reads, strict=True):
                ctx.set(port.request.payload, read)
                ctx.set(port.request.valid, rng.random() < 0.5)
            for port in dut.write, dut.patient_write:
                new = rng.integers(0, 256, len(port.payload.data))
                writes.append((access(len(new)), new))
                ctx.set(port.payload, {**writes[-1][0], "data": new.tolist()})
                ctx.set(port.valid, rng.random() < 0.25)
            assert ctx.get(dut.read[0].request.ready) and ctx.get(dut.write.ready)

            if waiting is not None and ctx.get(dut.patient_write.ready):
                at, clean = waiting
                settled[at[clean]] = cycle + latencies.BUFFER_WRITE - 1
                waiting = None
            waits += waiting is not None
            for port, (write, new) in zip(
                (dut.patient_write, dut.write), writes[::-1], strict=True
            ):
                if ctx.get(port.valid) and ctx.get(port.ready):
                    at = places(write)
                    model[at] = new[places(write, "lane")]
                    settled[at] = cycle + latencies.BUFFER_WRITE
                    if port is dut.patient_write:
                        waiting = at, np.ones(len(at), bool)
                    elif waiting is not None:
                        waiting[1][np.isin(waiting[0], at)] = False
                    if waiting is not None:
                        settled[waiting[0]] = np.inf
            for index, (port, read) in enumerate(zip(readers, reads, strict=True)):
                if ctx.get(port.arrives):
                    asked, old = pending[index].popleft()
                    late = cycle - asked - latencies.BUFFER_READ
                    assert late == 0 or (late > 0 and index >= len(dut.read))
                    sure = settled[places(old)] <= asked
                    found = np.array(ctx.get(port.data))[places(old, "lane")]
                    np.testing.assert_array_equal(found[sure], model[places(old)][sure])
                    compared[index] += np.count_nonzero(found[sure])
                if ctx.get(port.request.valid) and ctx.get(port.request.ready):
                    pending[index].append((cycle, read))
            await ctx.tick()
        assert min(compared) > 15 and waits and max(map(len, pending)) <= 4

    simulate(dut, bench)


@pytest.mark.parametrize("stride", [1, 2, 8, 64, 256])
def test_a_stride_of_words_leaves_other_readers_room(stride):
    config = Config(rows=4, cols=4, host_bus_bytes=4, buffer_bytes=16384)
    dut = UnifiedBuffer(config, prompt=2, patient=1)

    async def bench(ctx):
        first, second = (port.request for port in dut.read)
        ctx.set(first.valid, 1)
        ctx.set(second.valid, 1)
        ctx.set(second.payload, {"address": 0, "size": 4})
        waits = 0
        for step in range(16):
            ctx.set(first.payload, {"address": 4 * stride * step, "size": 4})
            waits += not ctx.get(second.ready)
        assert waits == (2 if stride == 1 else 4)

    simulate(dut, bench)
