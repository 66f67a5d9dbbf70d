import numpy as np
import pytest

from systolica.hdl.weights.transposer import Transposer
from tests.hdl.simulation import simulate


@pytest.mark.parametrize(
    ("rows", "cols"), [(2, 2), (2, 8), (3, 16), (2, 9), (8, 2), (9, 2), (10, 6), (12, 4), (5, 7)]
)
def test_columns_come_out_as_rows(rows, cols):
    dut, got = Transposer(rows, cols, 8), []
    tiles = np.random.default_rng(0).integers(256, size=(3, rows, cols), dtype=np.uint8)
    columns = [int.from_bytes(column.tobytes(), "little") for tile in tiles for column in tile.T]

    async def bench(ctx):
        ctx.set(dut.o.ready, 1)
        for _ in range(len(tiles) * max(rows, cols) + min(rows, cols) + 2):
            ctx.set(dut.i.valid, bool(columns))
            if columns and ctx.get(dut.i.ready):
                ctx.set(dut.i.payload.values, columns.pop(0))
            if ctx.get(dut.o.valid):
                got.append(list(ctx.get(dut.o.payload.values).to_bytes(cols, "little")))
            await ctx.tick()

    simulate(dut, bench)
    assert got == tiles.reshape(-1, cols).tolist()
