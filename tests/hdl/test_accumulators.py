import numpy as np

from systolica.hdl.matrix.accumulators import Accumulators
from systolica.isa import latencies
from systolica.isa.config import Config
from tests.hdl.simulation import simulate

CONFIG = Config(rows=256, cols=2, accumulator_rows=8)
HIGH = 2**24


def run(updates, reads, sums):
    """Give an update ``(valid, add, row)`` a cycle, check each read, and count the stalls."""
    dut, rows = Accumulators(CONFIG), np.zeros((8, 2), np.int32)
    stalls, due = [], {}

    async def bench(ctx):
        for cycle in range(len(updates) + 20):
            valid, add, row = updates[cycle] if cycle < len(updates) else (0, 0, 0)
            ctx.set(dut.update, {"valid": valid, "add": add, "row": row})
            if 0 <= (earlier := cycle - latencies.ACCUMULATE) < len(updates):
                valid, add, row = updates[earlier]
                for port, value in zip(dut.sums, sums[earlier].tolist(), strict=True):
                    ctx.set(port, value)
                if valid:
                    rows[row] = rows[row] * add + sums[earlier]
            ctx.set(dut.read.request.valid, bool(reads))
            if reads:
                ctx.set(dut.read.request.payload, reads[0])
                if ctx.get(dut.read.request.ready):
                    due[cycle + latencies.ACCUMULATOR_READ] = rows[reads.pop(0)].tolist()
                else:
                    stalls.append(cycle)
            if cycle in due:
                assert list(ctx.get(dut.read.data)) == due.pop(cycle)
            await ctx.tick()

    simulate(dut, bench)
    assert not reads
    assert not due
    return len(stalls)


def test_updates_follow_each_other_at_any_distance():
    rng = np.random.default_rng(0)
    updates = np.c_[rng.random((600, 2)) < 0.8, rng.integers(4, size=600)].tolist()
    sums = rng.integers(-HIGH, HIGH, (600, 2), np.int32)
    assert run(updates, rng.integers(4, size=350).tolist(), sums) > 0


def test_sums_wrap_at_32_bits():
    assert run([(1, 1, 0)] * 200, [0], np.full((200, 2), [HIGH, -HIGH], np.int32)) == 200


def test_reads_in_order_stall_once_and_never_for_an_overwrite():
    sums = np.ones((40, 2), np.int32)
    for add in (0, 1):
        updates = [(1, add, n % 4) for n in range(40)]
        assert run(updates, [4 + n % 4 for n in range(40)], sums) == add
