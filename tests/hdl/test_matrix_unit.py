import dataclasses
from collections import deque

import numpy as np
import pytest
from amaranth.hdl import Fragment, Module, ResetInserter, Signal

from systolica.hdl import array
from systolica.hdl.lib import skew
from systolica.hdl.matrix.unit import MatrixUnit
from systolica.hdl.winograd.array import WinogradArray
from systolica.isa import encoding, latencies
from systolica.isa.config import Config
from systolica.isa.footprint import footprint
from systolica.isa.instructions import MatrixMultiply
from systolica.isa.registers import Fault
from systolica.sim.backend import FaultError
from systolica.sim.golden.model import Machine
from tests.hdl.simulation import simulate

BYTES = 4096


def machine(rows, cols, **settings):
    sizes = {"buffer_bytes": BYTES, "buffer_banks": 2, "accumulator_rows": 40, "line_pixels": 6}
    return Config(rows=rows, cols=cols, host_bus_bytes=4, **sizes | settings)


def multiply(**operands):
    return MatrixMultiply(**{"x_limit": BYTES, "y_limit": BYTES} | operands)


def random_instruction(rng, config):
    def pick(*choices):
        return int(rng.choice(choices))

    def distance(below):
        return pick(*[rng.integers(below)] * 15, rng.integers(config.buffer_bytes))

    depthwise = config.depthwise and pick(0, 1)
    lanes = config.cols if depthwise else config.rows
    width, height, groups = pick(1, 1, 2, 3, 4), pick(1, 1, 2, 3), pick(1, 1, 2)
    wide, skip = (pick(0, 1), pick(0, 0, 1, 2, 3)) if config.wide_operands else (0, 0)
    pitch = 1 + (wide and not depthwise) + skip
    if width * height * groups * pitch >= config.accumulator_rows:
        return random_instruction(rng, config)
    spare_rows = config.accumulator_rows - width * height * groups * pitch + skip
    return MatrixMultiply(
        source=pick(0, rng.integers(200)),
        accumulator=pick(0, 1, spare_rows, rng.integers(spare_rows)),
        accumulate=pick(0, 1, 1, 1),
        unsigned=pick(0, 1),
        zero_point=pick(0, rng.integers(-256, 256)),
        depth=pick(lanes, rng.integers(1, 2 * lanes + 2)),
        width=width,
        x_step=distance(2 * lanes),
        height=height,
        y_step=distance(60),
        groups=groups,
        group_step=distance(2 * lanes),
        kernel_width=pick(1, 1, 2),
        kernel_x_step=distance(20),
        kernel_height=pick(1, 1, 2),
        kernel_y_step=distance(60),
        pad_left=pick(0, distance(2 * lanes)),
        pad_top=pick(0, 0, distance(60)),
        x_limit=pick(1000, rng.integers(1, 6 * lanes)),
        y_limit=pick(1000, rng.integers(1, 200)),
        wide=wide,
        skip=skip,
        paired=config.pairs_columns * pick(0, 1),
        upper=config.pairs_columns * pick(0, 1),
        depthwise=int(depthwise),
        window_width=pick(*range(1, config.window_width + 1)) if config.depthwise else 1,
        window_height=pick(*range(1, config.window_height + 1)) if config.depthwise else 1,
    )


def pack(values, bits):
    return sum(int(value) % 2**bits << bits * lane for lane, value in enumerate(values))


@dataclasses.dataclass
class Trace:
    """The cycles in which things happened."""

    taken: list = dataclasses.field(default_factory=list)
    issued: list = dataclasses.field(default_factory=list)
    done: list = dataclasses.field(default_factory=list)
    stalled: list = dataclasses.field(default_factory=list)
    active: list = dataclasses.field(default_factory=list)
    fault: tuple | None = None


class Bench:
    """Plays the controller, the weight fetcher, the buffer and the activation unit."""

    def __init__(self, config, seed=0):
        self.config, self.rng = config, np.random.default_rng(seed)
        self.unit, self.reset = MatrixUnit(config), Signal()
        self.golden = Machine(config, np.zeros(0, np.uint8), b"")
        self.golden.buffer[:] = self.rng.integers(256, size=config.buffer_bytes)
        self.weight_bits = 9 if config.weight_zero_point else 8

    def tiles(self, program):
        count, high = sum(i.tiles_popped(self.config) for i in program), 2**self.weight_bits // 2
        return self.rng.integers(-high, high, (count, self.config.rows, self.config.cols), np.int16)

    def simulate(self, bench):
        m = Module()
        m.submodules.unit = ResetInserter(self.reset)(self.unit)
        simulate(m, bench)

    async def run(self, ctx, program, tiles, *, gaps=0.0, head_start=0, cycles=20_000):
        """Run until all is done, a fault shows or ``cycles`` are over."""
        unit, control, trace = self.unit, self.unit.control, Trace()
        width = self.config.load_rows * self.config.cols
        rows = deque(
            pack(row, self.weight_bits) for tile in tiles for row in tile.reshape(-1, width)
        )
        words = deque([0] * latencies.BUFFER_READ)
        offered = None
        for cycle in range(cycles):
            index = len(trace.taken)
            offer = index < len(program) and cycle >= head_start
            if offer and offered != index and self.rng.random() >= gaps:
                names = encoding.operands(MatrixMultiply)
                operands = {name: getattr(program[index], name) for name in names}
                ctx.set(control.command.payload, operands | {"index": index})
                offered = index
            ctx.set(control.command.valid, offered == index)
            push = bool(rows) and ctx.get(unit.weights.ready) and self.rng.random() >= gaps
            ctx.set(unit.weights.valid, push)
            if push:
                assert ctx.get(unit.weights.ready)
                ctx.set(unit.weights.payload.as_value(), rows.popleft())
            ctx.set(unit.buffer.data.as_value(), words.popleft())
            words.append(self.read_buffer(ctx))

            if offered == index and ctx.get(control.command.ready):
                trace.taken.append(cycle)
            for signal, log in [
                (unit.issuing, trace.issued),
                (control.done, trace.done),
                (unit.weight_stall, trace.stalled),
                (control.active, trace.active),
            ]:
                log += [cycle] * ctx.get(signal)
            if cause := ctx.get(control.fault.cause):
                trace.fault = (cause, ctx.get(control.fault.index))
            if trace.fault or len(trace.done) == len(program):
                break
            await ctx.tick()
        ctx.set(control.command.valid, 0)
        ctx.set(unit.weights.valid, 0)
        return trace

    def read_buffer(self, ctx):
        word = bytearray(self.rng.bytes(self.config.word_bytes))
        if ctx.get(self.unit.buffer.request.valid):
            request = ctx.get(self.unit.buffer.request.payload)
            assert request.address + request.size <= self.config.buffer_bytes
            found = bytes(self.golden.buffer[request.address :][: request.size])
            word[request.lane : request.lane + request.size] = found
        return int.from_bytes(word, "little")

    async def check(self, ctx, program, **conditions):
        """Run on both machines, and read every accumulator from the cycle of the last ``done``."""
        tiles = self.tiles(program)
        trace = await self.run(ctx, program, tiles, **conditions)
        assert (trace.fault, len(trace.done)) == (None, len(program))
        self.golden.fifo.append(tiles)
        for instruction in program:
            self.golden.execute(instruction)

        last = footprint(program[-1], self.config)[0].stop
        order = np.roll(np.arange(self.config.accumulator_rows), 1 - last).tolist()
        port, got = self.unit.accumulators, []
        ctx.set(port.request.valid, 1)
        for row in order + [0] * latencies.ACCUMULATOR_READ:
            ctx.set(port.request.payload, row)
            assert ctx.get(port.request.ready)
            got.append(list(ctx.get(port.data)))
            await ctx.tick()
        ctx.set(port.request.valid, 0)
        want = self.golden.accumulators[order]
        np.testing.assert_array_equal(got[latencies.ACCUMULATOR_READ :], want)
        return trace


def checked(config, program, **conditions):
    bench, traces = Bench(config), []

    async def steps(ctx):
        traces.append(await bench.check(ctx, program, **conditions))

    bench.simulate(steps)
    return traces[0]


def check_random_programs(config, gaps, seed=0):
    bench = Bench(config, seed)

    async def steps(ctx):
        for gap in gaps:
            program = [random_instruction(bench.rng, config) for _ in range(6)]
            await bench.check(ctx, program, gaps=gap)

    bench.simulate(steps)


CONFIGS = {
    "2x2": machine(2, 2, weight_fifo_tiles=2),
    "3x5": machine(3, 5, weight_fifo_tiles=3, buffer_bytes=BYTES + 32),
    "7x2": machine(7, 2, accumulator_rows=32),
    "10x4": machine(10, 4),
    "4x3 plain": machine(4, 3, depthwise=False, weight_zero_point=False, wide_operands=False),
    "3x2 wide but not depthwise": machine(3, 2, depthwise=False),
    "4x3 winograd": machine(4, 3, winograd=True, weight_fifo_tiles=2, logic_cells=3),
    "20x2 winograd": machine(20, 2, winograd=True, weight_fifo_tiles=2),
    "4x6 winograd, plain": machine(
        4, 6, winograd=True, weight_zero_point=False, wide_operands=False
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_random_programs_match_golden(name):
    check_random_programs(CONFIGS[name], [0.0, 0.0, 0.0, 0.6])


def test_blocks_and_long_skews_of_a_large_array_match_golden(monkeypatch):
    monkeypatch.setattr(array, "BLOCK", 3)
    monkeypatch.setattr(skew, "LONGEST_SHIFT", 2)
    check_random_programs(machine(5, 7), [0.0, 0.0])


def test_a_large_winograd_array_repeats_its_columns():
    class Platform:
        def shared(self, name, column):
            names.append(name)
            column._MustUse__silence = True
            return Module()

    names = []
    Fragment.get(WinogradArray(Config(rows=32, cols=17, logic_cells=20, winograd=True)), Platform())
    assert names == [f"winograd_column_{cells}_in_logic" for cells in [16, 4, *[0] * 15]]


def test_large_array_repeats_few_blocks():
    class Platform:
        def shared(self, name, block):
            names.append(name)
            block._MustUse__silence = True
            return Module()

    names = []
    Fragment.get(array.SystolicArray(Config(rows=48, cols=20)), Platform())
    kinds = ["top_block_16x16", "top_block_16x4", *["block_16x16", "block_16x4"] * 2]
    assert names == [f"array_{kind}" for kind in kinds]


@pytest.mark.parametrize("winograd", [False, True])
def test_extreme_products_do_not_overflow_a_column(winograd):
    """Every mix of the least and the greatest values, in the two halves of a tile and a vector."""
    extremes = np.repeat([[-256, -256], [-256, 255], [255, -256], [255, 255]], 2, axis=1)
    bench = Bench(machine(4, 4, winograd=winograd, logic_cells=3))
    # With a zero point of -129, the byte 127 wraps to -256 and 126 is 255.
    bench.golden.buffer[:16] = np.where(extremes < 0, 127, 126).ravel()
    bench.tiles = lambda program: np.array([extremes.T], np.int16)

    async def steps(ctx):
        await bench.check(ctx, [multiply(depth=4, width=4, x_step=4, zero_point=-129)])

    bench.simulate(steps)
    np.testing.assert_array_equal(bench.golden.accumulators[:4], extremes @ extremes.T)


@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 5, 9])
@pytest.mark.parametrize(
    ("config", "load", "latency"),
    [(machine(2, 3), 2, 13), (machine(4, 2), 4, 14), (machine(8, 2, winograd=True), 4, 15)],
)
def test_tile_takes_its_vectors_or_its_rows(config, load, latency, vectors):
    rows = config.rows
    three_tiles = multiply(depth=3 * rows, width=vectors, x_step=1, accumulate=1)
    one_tile = dataclasses.replace(three_tiles, depth=rows)
    program = [one_tile, three_tiles, one_tile, one_tile]
    trace = checked(config, program, head_start=6 * rows)
    assert trace.issued[0] == trace.taken[0] + 2
    assert trace.done[-1] == trace.issued[-1] + latency
    # The first tile was loaded ahead of time, and a command takes 2 cycles to start.
    starts = [cycle - trace.issued[0] for cycle in trace.issued[::vectors]]
    assert starts[:2] == [0, max(vectors, 2)]
    assert starts[2:] == [max(n * vectors, (n - 1) * load + 1) for n in range(2, 6)]
    assert set(trace.active) >= set(range(trace.taken[0] + 1, trace.done[-1] + 1))


@pytest.mark.parametrize(
    ("config", "drain"),
    [(machine(9, 3), 3 + 5), (machine(6, 2), 2 + 2), (machine(12, 2, winograd=True), 3)],
)
def test_depthwise_passes_pause_only_for_a_new_line_length(config, drain):
    rows, cols = config.rows, config.cols
    window = {"depthwise": 1, "window_width": 3, "window_height": config.window_height}
    wide = multiply(depth=cols, width=4, x_step=cols, height=3, y_step=40, accumulate=1, **window)
    narrow = dataclasses.replace(wide, width=1)
    dense = multiply(depth=rows, width=rows, x_step=1, accumulate=1)
    trace = checked(config, [wide, wide, narrow, wide, dense, narrow], head_start=6 * rows)
    lines = 3 + config.window_height - 1
    assert len(trace.issued) == lines * (3 * 6 + 2 * 3) + rows
    pauses = {n + 1: step for n, step in enumerate(np.diff(trace.issued).tolist()) if step > 1}
    assert pauses == {lines * 12: drain, lines * 15: drain}


def test_unit_is_inactive_while_it_lacks_a_whole_tile():
    bench = Bench(machine(3, 2))
    program = [multiply(depth=6)]

    async def steps(ctx):
        whole, part = bench.tiles(program)
        trace = await bench.run(ctx, program, [whole, part[:2]], cycles=60)
        assert (len(trace.issued), trace.done) == (1, [])
        assert trace.stalled[-30:] == list(range(30, 60))
        assert trace.active[-1] < 30

    bench.simulate(steps)


def test_faults_match_golden_and_reset_recovers():
    bench = Bench(machine(6, 2))
    far = {"source": BYTES - 1, "depth": 6}
    window = {"depthwise": 1, "window_width": 3}
    cases = [
        (Fault.NONE, multiply(source=BYTES - 6, depth=6)),
        (Fault.BUFFER_RANGE, multiply(source=BYTES - 5, depth=6)),
        (Fault.NONE, multiply(**far, x_limit=1)),
        (Fault.NONE, multiply(**far, pad_left=5)),
        (Fault.BUFFER_RANGE, multiply(**far, pad_left=4)),
        (Fault.NONE, multiply(source=BYTES - 1, height=5, y_step=BYTES - 1, y_limit=1)),
        (Fault.BUFFER_RANGE, multiply(source=BYTES - 1, height=2, y_step=BYTES - 1)),
        (Fault.NONE, multiply(width=9, x_step=BYTES // 2)),
        (Fault.NONE, multiply(accumulator=36, width=2, groups=2)),
        (Fault.ACCUMULATOR_RANGE, multiply(accumulator=37, width=2, groups=2)),
        (Fault.NONE, multiply(accumulator=33, width=2, wide=1, skip=3)),
        (Fault.ACCUMULATOR_RANGE, multiply(accumulator=34, width=2, wide=1, skip=3)),
        (Fault.NONE, multiply(source=BYTES - 10, depth=5, wide=1)),
        (Fault.BUFFER_RANGE, multiply(source=BYTES - 9, depth=5, wide=1)),
        (Fault.NONE, multiply(**window, window_height=1, width=5)),
        (Fault.ILLEGAL_INSTRUCTION, multiply(**window, window_height=2, width=5)),
        (Fault.NONE, multiply(**window, window_height=2, width=4, accumulator=36)),
    ]
    harmless = multiply(width=bench.config.accumulator_rows, x_step=1)

    async def steps(ctx):
        for cause, instruction in cases:
            program = [harmless, instruction]
            if cause == Fault.NONE:
                await bench.check(ctx, program)
                continue
            bench.golden.fifo.append(bench.tiles([instruction]))
            with pytest.raises(FaultError, match=cause.doc):
                bench.golden.execute(instruction)
            bench.golden.fifo.clear()
            trace = await bench.run(ctx, program, bench.tiles(program))
            assert trace.fault == (cause, 1)
            ctx.set(bench.reset, 1)
            await ctx.tick()
            ctx.set(bench.reset, 0)

    bench.simulate(steps)
