"""The parts of a board design. tests/sim/test_board.py tests the whole."""

import random

import pytest
from amaranth.hdl import Module

from systolica.hdl.board.block_ram import BlockRam
from systolica.hdl.board.bridge import ACCESS
from systolica.hdl.board.facts import answer_facts
from systolica.hdl.board.uart import Receiver, Transmitter
from systolica.isa.config import PRESETS, Config
from systolica.isa.link import BAUD, CONFIG_WORDS, Fact, config_from_words
from tests.hdl.simulation import simulate

BURSTS = [(0, 16), (16, 1), (17, 1), (18, 2), (20, 12), (32, 1)]
"""Each one's first beat and its length. Together they cover the beats from 0."""
BEATS = 33


@pytest.mark.parametrize("stall", [0, 0.8])
def test_block_ram_moves_a_beat_a_cycle_and_loses_none_to_stalls(stall):
    ram, r = BlockRam(512, 8, writable=True), random.Random(0)
    addresses = [{"addr": 8 * first, "len": length - 1} for first, length in BURSTS]
    ends = {first + length - 1 for first, length in BURSTS}
    beats = [{"data": r.getrandbits(64), "last": n in ends} for n in range(BEATS)]

    async def exchange(ctx, offers, answers, cycles):
        offers, taken = [(port, list(items)) for port, items in offers], []
        for _ in range(cycles * (20 if stall else 1)):
            ctx.set(answers.ready, r.random() >= stall)
            ctx.set(ram.access.start, r.random() < stall / 8)
            for port, items in offers:
                ctx.set(port.valid, bool(items))
                ctx.set(port.payload, items[0] if items else {})
            for port, items in offers:
                if ctx.get(port.valid & port.ready):
                    items.pop(0)
            if ctx.get(answers.valid & answers.ready):
                taken.append(ctx.get(answers.payload))
            await ctx.tick()
        return taken

    async def bench(ctx):
        bus, writes = ram.bus, [{**beat, "strb": 0xFF} for beat in beats]
        answers = await exchange(ctx, [(bus.aw, addresses), (bus.w, writes)], bus.b, BEATS + 2)
        assert [answer.resp for answer in answers] == [0] * len(BURSTS)
        one_byte = [(bus.aw, addresses[1:2]), (bus.w, [{"data": 0, "strb": 0x80, "last": 1}])]
        await exchange(ctx, one_byte, bus.b, 3)
        beats[16]["data"] %= 2**56
        read = await exchange(ctx, [(bus.ar, addresses)], bus.r, BEATS + 6)
        assert [{"data": beat.data, "last": beat.last} for beat in read] == beats

    simulate(ram, bench)


@pytest.mark.parametrize("error", [-0.03, 0, 0.03])
@pytest.mark.parametrize("mhz", [25, 28.6, 80, 400])
def test_the_receiver_bears_a_clock_error_a_glitch_and_a_break(mhz, error):
    divisor = mhz * 1e6 / BAUD
    cycles_per_bit = divisor * (1 + error)
    receiver, sent, received = Receiver(divisor), [0x00, 0xFF, 0x55, 0xAA, 0x80, 0x01], []
    bits = [bit for byte in sent for bit in (0, *(byte >> n & 1 for n in range(8)), 1)]
    bit_by_bit = (1, 0.2), (0, 0.2), (1, 1.2), (0, 9.8), (1, 1.2)
    levels = [level for level, length in bit_by_bit for _ in range(round(length * divisor))]
    levels += [bits[int(n / cycles_per_bit)] for n in range(int(len(bits) * cycles_per_bit))]

    async def bench(ctx):
        for level in levels + [1] * 25:
            ctx.set(receiver.line, level)
            await ctx.tick()
            if ctx.get(receiver.o.valid):
                received.append(ctx.get(receiver.o.payload))

    simulate(receiver, bench)
    assert received == sent


@pytest.mark.parametrize("mhz", [12, 25, 28.6, 65, 80, 400])
def test_each_edge_of_the_transmitter_is_within_a_cycle_of_its_time(mhz):
    divisor = mhz * 1e6 / BAUD
    transmitter, levels = Transmitter(divisor), []

    async def bench(ctx):
        ctx.set(transmitter.i.payload, 0x55)
        ctx.set(transmitter.i.valid, 1)
        for _ in range(round(10.5 * divisor) + 2):
            levels.append(ctx.get(transmitter.line))
            await ctx.tick()

    simulate(transmitter, bench)
    *edges, next_start = [n for n in range(1, len(levels)) if levels[n] != levels[n - 1]]
    ideal = [edges[0] + bit * divisor for bit in range(10)]
    assert edges == pytest.approx(ideal, abs=0.5 + 0.01 * divisor)
    assert 0 <= next_start - edges[0] - 10 * divisor <= 2 + 0.01 * divisor


@pytest.mark.parametrize(
    "config", [PRESETS["tpu-v1"], Config(rows=12, cols=6, lanes=3, winograd=True, table=False)]
)
def test_a_board_tells_any_config(config):
    m, access, words = Module(), ACCESS.create(), []
    answer_facts(m, access, config, {fact: 100 + fact for fact in Fact})

    async def bench(ctx):
        for index in range(len(Fact) + CONFIG_WORDS):
            ctx.set(access.offset, 4 * index)
            await ctx.tick()
            words.append(ctx.get(access.answer))

    simulate(m, bench)
    assert words[: len(Fact)] == [100 + fact for fact in Fact]
    assert config_from_words(words[len(Fact) :]) == config.hardware
