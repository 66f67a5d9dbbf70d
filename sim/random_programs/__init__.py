"""Constrained-random configs and programs, to hold the hardware against the golden model.

Operands drawn from their whole range would nearly always fault, or give saturated results. So a
program grows in a :class:`Draft`, which hands out places in a few small parts of the memories.
There instructions often touch each other's bytes, which tests the waits. An instruction whose
operands do not fit is dropped, and another is drawn.
"""

import dataclasses
import random
from typing import Any

import numpy as np

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import KIB, Config, round_up
from systolica.isa.instructions import Instruction, Type, Unit
from systolica.isa.program import DeviceStep, Program, Slot
from systolica.isa.waits import MAX_WAIT, add_waits
from systolica.sim.random_programs.activate import add_activate
from systolica.sim.random_programs.draft import SCRATCH_BYTES, Draft, NoRoom
from systolica.sim.random_programs.matrix import add_matrix_multiply, add_prefetch, add_weights
from systolica.sim.random_programs.stretch import stretch, watch

WATCHED = 0.7
"""The share of results that are copied out at once. The rest leave room for queues to fill."""
CODE_BYTES = 64
"""More than a random instruction's code takes on average."""


def _python_random(rng: np.random.Generator | int) -> random.Random:
    """Python's generator, which draws single numbers much faster than numpy's."""
    return random.Random(int(np.random.default_rng(rng).integers(2**63)))


def random_config(rng: np.random.Generator | int) -> Config:
    """Any small legal config. ``rng`` is a generator or a seed."""
    r = _python_random(rng)
    rows, cols = (r.choice([2, 3, 4, 8, 9, r.randint(2, 18), r.randint(2, 18)]) for _ in range(2))
    features: dict[str, Any] = {name: r.random() < 0.75 for name in Config.features()}
    if features["winograd"]:
        # Half of all configs have each kind of cell.
        features["winograd"] = r.random() < 2 / 3
    if features["winograd"]:
        rows = round_up(rows, 4)
    config = Config(
        rows=rows,
        cols=cols,
        lanes=r.choice([n for n in range(1, cols + 1) if cols % n == 0]),
        buffer_banks=r.choice([2, 2, 4, 8, 16, 32]),
        accumulator_rows=2 * r.choice([2, r.randint(2, 16), r.randint(16, 80), 32]),
        weight_fifo_tiles=r.choice([2, 3, r.randint(2, 12)]),
        line_pixels=r.choice([4, 16, r.randint(4, 24)]),
        queue_depth=r.choice([2, 3, r.randint(2, 9)]),
        trace_depth=r.choice([2, 64, r.randint(2, 40)]),
        host_bus_bytes=r.choice([4, 4, 8, 8, 16, 16, 32, 64, 128]),
        weight_bus_bytes=r.choice([4, 4, 8, 8, 16, 16, 32, 64, 128]),
        memory_latency=r.choice([2, r.randint(2, 40)]),
        **features,
    )
    stripe = 2 * config.word_bytes * config.buffer_banks
    size = r.choice([4 * KIB, 8 * KIB, r.randint(4 * KIB, 20 * KIB)])
    address_bits = r.choice([config.address_bits, r.randint(18, 31)])
    logic_cells = r.choice([0, 0, r.randint(1, config.cells)])
    return dataclasses.replace(
        config,
        buffer_bytes=round_up(size, stripe),
        address_bits=address_bits,
        logic_cells=logic_cells,
        bus_address_bits=r.choice([config.bus_address_bits, r.randint(33, 63), 64]),
    )


def _add_transfer(draft: Draft) -> None:
    r = draft.random
    bus = draft.config.host_bus_bytes
    kind = r.choice([isa.ReadHostMemory, isa.WriteHostMemory])
    size = r.choice([r.randint(1, 4), r.randint(1, 3 * bus), bus, r.randint(1, 300)])
    size, count = (r.randint(1, 1500), 1) if draft.chance(0.05) else (size, draft.count(6))

    def step(write: bool) -> int:
        return r.choice([size, size + r.randint(1, 40), size if write else r.randint(0, size)])

    inward = kind is isa.ReadHostMemory
    host_step = step(not inward)
    buffer_step = step(inward)
    if draft.chance(0.1):
        host_step += r.randint(0, 2 * KIB)
    draft.add(
        kind,
        host=draft.place_in_host((count - 1) * host_step + size),
        buffer=draft.place(size, (count, buffer_step)),
        size=size,
        count=count,
        host_step=host_step,
        buffer_step=buffer_step,
    )


def _add_housekeeping(draft: Draft) -> None:
    kind = draft.random.choice([isa.Nop, isa.Nop, isa.DebugTag, isa.DebugTag, *isa.BARRIERS[:2]])
    draft.add(kind, **({"tag": draft.any(kind, "tag")} if kind is isa.DebugTag else {}))


def _initialise(draft: Draft) -> None:
    """Fill the parts of the buffer and the accumulators that the program uses."""
    for arena in draft.arenas:
        host = draft.place_in_host(len(arena))
        draft.add(isa.ReadHostMemory, host=host, buffer=arena.start, size=len(arena))
    add_weights(draft, 1)
    rows = draft.rows
    source = draft.arenas[0].start
    draft.add(isa.MatrixMultiply, source=source, accumulator=rows.start, width=len(rows), x_step=3)


def _dump(draft: Draft) -> tuple[Slot, ...]:
    """Copy those parts to host memory."""
    shape = (len(draft.arenas), len(draft.arenas[0]))
    cols = draft.config.cols
    buffer = Slot("buffer", "uint8", shape, draft.constant(bytes(shape[0] * shape[1])))
    for index, arena in enumerate(draft.arenas):
        host = buffer.address + index * len(arena)
        draft.add(isa.WriteHostMemory, host=host, buffer=arena.start, size=len(arena))
    row_bytes = cols * Type.INT32.size
    address = draft.constant(bytes(len(draft.rows) * row_bytes))
    arena = draft.arenas[0]
    at_once = len(arena) // row_bytes
    for first in range(0, len(draft.rows), at_once):
        rows = draft.rows[first : first + at_once]
        host = address + first * row_bytes
        draft.add(
            isa.Activate,
            accumulator=rows.start,
            width=len(rows),
            destination=arena.start,
            type=Type.INT32,
        )
        draft.add(isa.WriteHostMemory, host=host, buffer=arena.start, size=len(rows) * row_bytes)
    accumulators = Slot("accumulators", "int32", (len(draft.rows), cols), address)
    return Slot("scratch", "uint8", (SCRATCH_BYTES,), 0), buffer, accumulators


def _has_room(draft: Draft) -> bool:
    """Whether the host's window can hold more, besides the code and the copies at its end."""
    config = draft.config
    rows = len(draft.rows) * config.cols * Type.INT32.size
    copies = config.buffer_bytes + sum(map(len, draft.arenas)) + rows
    used = len(draft.image) + copies + CODE_BYTES * len(draft.instructions)
    return bool(used + SCRATCH_BYTES < 2**config.address_bits)


def _with_waiting_nops(instructions: list[Instruction], r: random.Random) -> list[Instruction]:
    dealt = [0] * len(Unit)
    result = []
    for instruction in instructions:
        if isinstance(instruction, isa.Nop):
            instruction = isa.Nop(
                waits=tuple(min(r.choice([0, 0, 1, 2, r.randint(0, MAX_WAIT)]), n) for n in dealt)
            )
        elif instruction.unit is not None:
            dealt[instruction.unit] += 1
        result.append(instruction)
    return result


def random_program(
    rng: np.random.Generator | int, config: Config, length: int, *, stretched: float = 0.0
) -> Program:
    """A program with no race and no fault, and about ``length`` random instructions.

    It has fewer if the host's window would not hold their data.

    It first fills the parts of the buffer and the accumulators that it uses, and at last copies
    them to host memory, so its outputs hold all its results. ``rng`` is a generator or a seed.

    If any share of the instructions is ``stretched``, to addresses and steps of any size, the
    program uses the whole of both, and copies out most results as soon as they are made.
    """
    r = _python_random(rng)
    draft = Draft(r, config)
    size = config.buffer_bytes
    if stretched:
        draft.rows = range(config.accumulator_rows)
        draft.add(isa.ReadHostMemory, host=draft.constant(draft.data(size)), size=size)
    _initialise(draft)
    # Each program has a mix of its own, so that some fill one queue and starve the others.
    mix = {
        _add_transfer: 4,
        add_matrix_multiply: 4,
        add_prefetch: 1,
        add_activate: 5,
        _add_housekeeping: 1,
    }
    weights = [share * r.choice([0.3, 1, 1, 2]) for share in mix.values()]
    end = len(draft.instructions) + length
    while len(draft.instructions) < end and _has_room(draft):
        draft.begin()
        try:
            r.choices(list(mix), weights)[0](draft)
        except NoRoom:
            draft.abandon()
            continue
        if stretched and draft.chance(stretched):
            stretch(draft)
        if stretched and draft.chance(WATCHED):
            watch(draft)
    if stretched:
        draft.add(isa.WriteHostMemory, host=draft.constant(bytes(size)), size=size)
    outputs = _dump(draft)
    instructions = add_waits([*draft.instructions, isa.Halt()], config)
    code = encoding.encode(_with_waiting_nops(instructions, r), config)
    step = DeviceStep(draft.constant(code, config.host_bus_bytes), len(code))
    image = bytes(draft.image)
    return Program(config, image, len(image), draft.weights, (step,), outputs=outputs)
