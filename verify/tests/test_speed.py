"""Faults that cost cycles and change no result. The timing model says what the cycles must be."""

import random
from functools import cache
from itertools import combinations
from unittest import mock

import pytest

from systolica.isa import instructions as isa
from systolica.isa.instructions import Unit
from systolica.isa.registers import Counter
from systolica.sim.random_programs import random_program
from systolica.sim.settings import Setting
from tests.configs import ODD
from tests.hdl.test_core import after, program_of
from verify.tests.running import FAST, check_speed, estimated, make, measure
from verify.tests.test_control import KINDS, SLOW, partners, with_partners


def lines_of(width, height=3):
    window = {"depthwise": 1, "window_width": 3, "window_height": height}
    return isa.MatrixMultiply(**window, width=width, height=3, y_limit=1, pad_top=9)


PRODUCT = make(isa.ReadWeights, tiles=3), make(isa.MatrixMultiply, depth=30, width=40)
FROM_BUFFER = {"from_buffer": 1, "destination": 4096}
STREAMS = {
    "long reads": [make(isa.ReadHostMemory, size=3000)] * 2,
    "short reads": [make(isa.ReadHostMemory, size=3, count=300)],
    "many reads": [isa.ReadHostMemory()] * 100,
    "long writes": [make(isa.WriteHostMemory, size=3000)] * 2,
    "short writes": [make(isa.WriteHostMemory, size=3, count=300)],
    "many writes": [isa.WriteHostMemory()] * 100,
    **{
        f"{kind.mnemonic} after a wait": [
            SLOW[Unit.ACTIVATE],
            *[kind(count=2, waits=after(Unit.ACTIVATE))] * ODD.queue_depth,
        ]
        for kind in (isa.ReadHostMemory, isa.WriteHostMemory)
    },
    "lines of one length": [isa.ReadWeights(tiles=20), *[lines_of(6)] * 20],
    "code": [isa.DebugTag()] * 300 + [isa.Nop()] * 50 + [isa.Sync()] * 20,
    "long passes": [*PRODUCT] * 5,
    "short passes": [make(isa.ReadWeights, tiles=40), make(isa.MatrixMultiply, depth=400)],
    "many tiles": [isa.ReadWeights(), isa.MatrixMultiply()] * 30,
    "transposed tiles": [
        make(isa.ReadWeights, from_buffer=1, transpose=1, depth=200, width=6),
        make(isa.MatrixMultiply, depth=200, y_limit=1, pad_top=1),
    ],
    "lines of other lengths": [
        isa.ReadWeights(tiles=40),
        *(lines_of(5 + n % 3, 1 + n % 4 % 3) for n in range(40)),
    ],
    "tags that wait in turn": [
        i for unit in [*SLOW] * 3 for i in (SLOW[unit], isa.DebugTag(waits=after(unit)), isa.Sync())
    ],
    "tiles from both sources": [
        isa.MatrixMultiply(kernel_width=300, y_limit=1, pad_top=1),
        *(
            i
            for n in random.Random(0).choices(range(24), k=300)
            for i in (
                isa.ReadWeights(from_buffer=n % 3 > 0, transpose=n % 2),
                *[isa.Nop()] * (n // 3),
            )
        ),
    ],
    "tags before a halt": [
        SLOW[Unit.ACTIVATE],
        *[isa.DebugTag(waits=after(Unit.ACTIVATE))] * ODD.queue_depth,
    ],
    "tags before a barrier": [
        SLOW[Unit.ACTIVATE],
        *[isa.DebugTag(waits=after(Unit.ACTIVATE))] * ODD.queue_depth,
        isa.Sync(),
    ]
    * 4,
    "drains": [make(isa.Activate, width=40, type=isa.Type.INT32, use_bias=1, per_channel=1)] * 4,
    "tables": [make(isa.Activate, **FROM_BUFFER, channels=20, pool_width=9, use_table=1)] * 4,
    "softmax": [make(isa.Activate, **FROM_BUFFER, function=4, channels=100, width=2)] * 2,
    "tanh": [make(isa.Activate, **FROM_BUFFER, function=6, source_type=2, channels=200)] * 2,
}
"""Work in which no two units meet at a bank, which the timing model follows cycle by cycle."""
SLACK = {"tiles from both sources": 40}
"""The exception: of 4,500 cycles in which the fetcher keeps changing its source, it misses 38."""


@cache
def stream(name):
    return program_of(ODD, *STREAMS[name], isa.Halt())


@pytest.mark.parametrize("name", STREAMS)
def test_each_unit_is_as_fast_as_the_timing_model_says(odd, name):
    for latency in 2, 40:
        check_speed(odd, stream(name), latency, SLACK.get(name, 0))


@cache
def blocked(kind, count):
    """Instructions that wait, and behind them slow work that can start only if they all fit."""
    first, second = [unit for unit in SLOW if unit is not kind.unit][:2]

    def held_up(count):
        waiting = [kind(waits=after(first))] * count
        return SLOW[first], *(partners(waiting) or [isa.Nop()]), *waiting

    crowd = *held_up(3 * ODD.queue_depth), isa.Sync()
    return program_of(ODD, *crowd, *held_up(count), SLOW[second], isa.Halt())


@pytest.mark.parametrize("kind", [*KINDS.values(), isa.DebugTag])
def test_a_queue_holds_as_many_as_the_config_says(odd, kind):
    for count in ODD.queue_depth, ODD.queue_depth + 1:
        check_speed(odd, blocked(kind, count), slack=6)


@cache
def distant(unit, distance):
    """Of many instructions only the last is held up, so a tag is late only if it names that one."""
    blocker = next(other for other in SLOW if other is not unit)
    done, held_up = [KINDS[unit]()] * 63, KINDS[unit](waits=after(blocker))
    return with_partners(*done, SLOW[blocker], held_up, isa.DebugTag(waits=after(unit, distance)))


@pytest.mark.parametrize("unit", Unit)
def test_every_bit_of_a_waits_distance_counts(odd, unit):
    for distance in 1, *(1 + (1 << bit) for bit in range(isa.WAIT_BITS)), 32:
        check_speed(odd, distant(unit, distance), slack=6)


@cache
def one_by_one():
    """Each instruction waits for all units, in any order. There is always a tile to spare."""
    kinds, everything = [*KINDS.values(), isa.DebugTag], (1,) * len(Unit)
    r, code = random.Random(0), [kind() for kind in kinds]
    for _ in range(140):
        code += [kind(waits=everything) for kind in r.sample(kinds, len(kinds))]
    return program_of(ODD, isa.ReadWeights(), *code, isa.Halt())


def test_instructions_that_wait_for_everything_run_one_by_one(odd):
    run, model = measure(odd, one_by_one(), FAST), estimated(one_by_one(), FAST[Setting.LATENCY])
    assert (run.cycles, run.trace) == (model.counters[Counter.CYCLES], model.trace)


TURNS = 100
ONE_BYTE = {"from_buffer": 1, "broadcast": 1}
READERS = {
    "matrix": lambda at, size: [
        isa.ReadWeights(tiles=2),
        isa.MatrixMultiply(source=at, depth=size, x_limit=size, width=TURNS // 2, kernel_width=2),
    ],
    "activate": lambda at, size: [
        isa.Activate(from_buffer=1, source=at, channels=min(size, ODD.lanes), pool_width=TURNS)
    ],
    "weights": lambda at, size: [
        isa.ReadWeights(from_buffer=1, source=at, width=min(size, ODD.cols), depth=TURNS),
        isa.MatrixMultiply(depth=TURNS, y_limit=1, pad_top=1),
    ],
    "out": lambda at, size: [isa.WriteHostMemory(buffer=at, size=size, count=TURNS)],
}
WRITERS = {
    "results": lambda at, size: [
        isa.Activate(**ONE_BYTE, destination=at, channels=min(size, ODD.lanes), width=TURNS)
    ],
    "in": lambda at, size: [isa.ReadHostMemory(buffer=at, size=size, count=TURNS)],
}
"""For each port of the buffer, in order of priority, work that keeps to the same few bytes."""


@cache
def meetings(first, second):
    r, ports, programs = random.Random(first + second), READERS | WRITERS, []
    for _ in range(40):
        code = []
        for port in first, second:
            end = r.randrange(1, ODD.buffer_bytes // ODD.word_bytes) * ODD.word_bytes
            size = r.choice([2, 3, r.randint(1, ODD.host_bus_bytes)])
            code += ports[port](end - r.choice([0, 1, size, r.randrange(ODD.word_bytes)]), size)
        programs.append(program_of(ODD, *code, isa.Halt()))
    return programs


@pytest.mark.parametrize(("first", "second"), [*combinations(READERS, 2), tuple(WRITERS)])
def test_a_port_waits_only_for_the_banks_that_it_needs(odd, first, second):
    for program in meetings(first, second):
        check_speed(odd, program, slack=6)


@cache
def mixture(seed):
    """With plain tiles, since the timing model knows only the mean size of packed ones."""
    with mock.patch("systolica.sim.random_programs.matrix.PACKED_SHARE", 0):
        return random_program(seed, ODD, 100, stretched=seed % 3 / 4)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_take_as_long_as_the_timing_model_says(odd, seed):
    check_speed(odd, mixture(seed), (2, 40, 150)[seed // 4], slack=16)
