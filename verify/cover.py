"""Functional cover points: the situations that the random tests must have come to.

A point's name starts with its group, and plan.toml gives each group to a feature.
"""

from collections.abc import Callable, Container, Iterator
from itertools import pairwise, product
from typing import Any

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import ADDRESS_BITS, WINDOW_TAPS, Config
from systolica.isa.instructions import Function, Rounding, Type, Unit
from systolica.isa.memory import Dram
from systolica.isa.packed import WIDTHS, Kind, chunk_bytes
from systolica.isa.packed.unpack import kinds_in
from systolica.isa.registers import Counter
from systolica.isa.tiles import bytes_read, reads_matrix, reads_whole_loads
from systolica.isa.waits import MAX_WAIT
from systolica.sim.backend import Measurements
from systolica.sim.random_programs.draft import PAGE_BYTES
from verify.cases import Case

Point = Callable[[Any, Config], object]
FEATURES = [name for name, value in vars(Config()).items() if isinstance(value, bool)]


def _crosses(start: int, size: int, boundary: int) -> bool:
    return start % boundary + size > boundary


def _dram(case: Case) -> Dram | None:
    return case.memory.dram if case.memory else None


_TRANSFER: dict[str, Point] = {
    "one byte": lambda i, c: i.size == 1,
    "whole beats": lambda i, c: not (i.host | i.size) % c.host_bus_bytes,
    "both ends off a beat": lambda i, c: i.host % 4 and (i.host + i.size) % 4,
    "several bursts": lambda i, c: i.size > 16 * c.host_bus_bytes,
    "across a page": lambda i, c: _crosses(i.host, i.size, PAGE_BYTES),
    "runs with gaps": lambda i, c: i.count > 1 and min(i.host_step, i.buffer_step) > i.size,
    "runs read twice": lambda i, c: i.count > 1 and min(i.host_step, i.buffer_step) < i.size,
    "the buffer's first byte": lambda i, c: i.buffer == 0,
    "the buffer's last byte": lambda i, c: i.buffer + i.size == c.buffer_bytes,
}
_CORNERS: dict[type[isa.Instruction], dict[str, Point]] = {
    isa.ReadHostMemory: _TRANSFER,
    isa.WriteHostMemory: _TRANSFER,
    isa.ReadWeights: {
        "more than the FIFO holds": lambda i, c: i.tiles_pushed(c) > c.weight_fifo_tiles,
        "across a page": lambda i, c: (
            not i.from_buffer and _crosses(i.address, bytes_read(i, c), PAGE_BYTES)
        ),
        "ragged": lambda i, c: reads_matrix(i) and i.depth % c.rows and i.width % c.cols,
        "transposed tiles": lambda i, c: reads_matrix(i) and i.transpose and i.tiles_pushed(c) > 1,
        "a zero point that wraps": lambda i, c: not i.packed and i.unsigned and i.zero_point < -128,
        "whole loads of a matrix": lambda i, c: reads_matrix(i) and reads_whole_loads(c, i),
        "packed, in one chunk": lambda i, c: i.packed and i.size <= chunk_bytes(c),
        "packed, in whole chunks": lambda i, c: i.packed and not i.size % chunk_bytes(c),
        "packed, in the buffer": lambda i, c: i.packed and i.from_buffer,
        "packed, for two rows a cycle": lambda i, c: i.packed and c.load_rows > 1,
        "packed, in beats of several chunks": lambda i, c: (
            i.packed and not i.from_buffer and chunk_bytes(c) < min(i.size, c.weight_bus_bytes)
        ),
    },
    isa.MatrixMultiply: {
        "one vector a tile": lambda i, c: i.width * i.height == 1 and i.tiles_popped(c) > 2,
        "more vectors than rows": lambda i, c: i.width * i.height > c.rows,
        "Winograd's cells, dense": lambda i, c: c.winograd and not i.depthwise,
        "Winograd's cells, depthwise": lambda i, c: c.winograd and i.depthwise,
        "Winograd's cells, in planes": lambda i, c: c.winograd and i.planes > 1,
        "Winograd's cells, in pairs": lambda i, c: c.winograd and i.is_paired,
        "a ragged last tile": lambda i, c: i.depth > c.rows and i.depth % c.rows,
        "a padded kernel": lambda i, c: i.pad_left and i.pad_top and i.kernel_width > 1,
        "a line that ends within a vector": lambda i, c: i.x_limit < i.depth,
        "groups with their own inputs": lambda i, c: i.groups > 1 and i.group_step,
        "the last row": lambda i, c: i.accumulator == c.accumulator_rows - 1,
        "a whole window": lambda i, c: i.depthwise and i.window_width * i.window_height == 9,
        "several windows": lambda i, c: i.depthwise and i.kernel_width * i.kernel_height > 1,
        "a full line buffer": lambda i, c: (
            i.depthwise and i.window_height > 1 and i.width + i.window_width - 1 == c.line_pixels
        ),
        "pairs that overwrite a row": lambda i, c: i.is_paired and not i.accumulate,
        "pairs that add to the upper half": lambda i, c: i.is_paired and i.upper and i.accumulate,
        "pairs under several lines": lambda i, c: i.is_paired and i.window_height > 1,
        "padding within a pair": lambda i, c: i.is_paired and (i.depth | i.pad_left) % 2,
        "both operands wide": lambda i, c: i.planes == 2 and i.skip == 2,
    },
    isa.Activate: {
        "ragged channels": lambda i, c: i.channels > c.cols and i.channels % c.lanes,
        "steps backwards": lambda i, c: i.width > 1 and i.destination_x_step < 0,
        "a pool window": lambda i, c: i.pool_width > 1 and i.pool_height > 1,
        "no shift": lambda i, c: i.shift == 0 and not i.per_channel,
        "the longest shift": lambda i, c: i.shift == 63 and not i.per_channel,
        "the least multiplier": lambda i, c: i.multiplier == -(2**31) and not i.per_channel,
        "an empty clamp": lambda i, c: i.minimum > i.maximum,
        "a kept table": lambda i, c: i.use_table and i.keep_table,
        "a maximum with a bias": lambda i, c: i.function == Function.MAX and i.use_bias,
        "products in a row, narrow": lambda i, c: (
            i.function == Function.MULTIPLY and i.width > 2 and i.narrow
        ),
        "products in a row, in halves": lambda i, c: (
            i.function == Function.MULTIPLY and i.width > 2 and not i.narrow
        ),
        "narrow sums": lambda i, c: i.narrow and not i.from_buffer and not i.is_exact,
        "narrow, on a small FPGA": lambda i, c: i.narrow and c.for_small_fpga,
        "in halves, on a small FPGA": lambda i, c: not i.narrow and c.for_small_fpga,
        "a second term in halves": lambda i, c: (
            i.function == Function.ADD and i.second_type == Type.INT32
        ),
        "a 64-bit bias": lambda i, c: i.is_exact and i.high_bias and i.use_bias,
    },
}
_CONFIGS: dict[str, Callable[[Config], object]] = {
    "the least array": lambda c: min(c.rows, c.cols) == 2,
    "square": lambda c: c.rows == c.cols,
    "taller than wide": lambda c: c.rows > c.cols,
    "wider than tall": lambda c: c.rows < c.cols,
    "odd sizes": lambda c: c.rows % 2 and c.cols % 2,
    "plain cells in logic": lambda c: c.logic_cells and not c.winograd,
    "Winograd's cells in logic": lambda c: c.logic_cells and c.winograd,
    "Winograd's cells under a whole window": lambda c: (
        c.winograd and c.depthwise and c.window_height == WINDOW_TAPS
    ),
    "one lane": lambda c: c.lanes == 1,
    "some lanes": lambda c: 1 < c.lanes < c.cols,
    "two banks": lambda c: c.buffer_banks == 2,
    "the most banks": lambda c: c.buffer_banks == 32,
    "the shortest queues": lambda c: c.queue_depth == 2,
    "the shortest FIFO": lambda c: c.weight_fifo_tiles == 2,
    "the narrowest host bus": lambda c: c.host_bus_bytes == 4,
    "the widest host bus": lambda c: c.host_bus_bytes == 128,
    "a weight row of several beats": lambda c: c.cols > c.weight_bus_bytes,
    "a beat of several chunks": lambda c: c.packed_weights and chunk_bytes(c) < c.weight_bus_bytes,
    "Winograd's cells with plain weights only": lambda c: c.winograd and not c.packed_weights,
    "packed weights of eight bits": lambda c: c.packed_weights and not c.weight_zero_point,
    "a small FPGA's lanes": lambda c: c.for_small_fpga and c.multiply and c.wide_operands,
    "a chip's lanes": lambda c: c.asic and c.multiply and c.wide_operands,
    "small windows": lambda c: c.address_bits < ADDRESS_BITS,
    "the widest bus addresses": lambda c: c.bus_address_bits == 64,
}
_RUNS: dict[str, Callable[[Case, Config, Measurements], object]] = {
    "timing: the fastest memory": lambda k, c, m: (
        c.memory_latency == 2 and not k.options.stall and not k.memory
    ),
    "timing: more latency than is hidden": lambda k, c, m: c.memory_latency > 64,
    "timing: mostly stalled": lambda k, c, m: k.options.stall > 0.7,
    "timing: throttled weights": lambda k, c, m: c.weight_bandwidth and not k.memory,
    "memory: one for each port": lambda k, c, m: not k.memory,
    "memory: shared": lambda k, c, m: k.memory and not k.memory.dram,
    "memory: shared, with stalls": lambda k, c, m: k.memory and k.options.stall,
    "memory: slower than a port": lambda k, c, m: k.memory and k.memory.host_pace(c) > 2,
    "memory: one burst at a time": lambda k, c, m: k.memory and k.memory.bursts == 1,
    "memory: a DRAM of one bank": lambda k, c, m: (dram := _dram(k)) and dram.banks == 1,
    "memory: a DRAM that refreshes": lambda k, c, m: (
        (dram := _dram(k)) and m.counters[Counter.CYCLES] > 10 * dram.refresh_interval
    ),
    "memory: a DRAM under Winograd's cells": lambda k, c, m: _dram(k) and c.winograd,
    "timing: the array waits for weights": lambda k, c, m: m.counters[Counter.WEIGHT_STALL],
    "timing: the array waits for a unit": lambda k, c, m: m.counters[Counter.WAIT_STALL],
    "code: ends within a beat": lambda k, c, m: sum(encoding.sizes(k.code, c)) % c.host_bus_bytes,
    "code: ends with a beat": lambda k, c, m: not sum(encoding.sizes(k.code, c)) % c.host_bus_bytes,
    "code: a unit's instruction is only a header": lambda k, c, m: any(
        i.unit is not None and size == encoding.WORD_BYTES
        for i, size in zip(k.code, encoding.sizes(k.code, c), strict=True)
    ),
    "code: an instruction of over 32 words": lambda k, c, m: (
        max(encoding.sizes(k.code, c)) > 32 * encoding.WORD_BYTES
    ),
    "debug_tag: the trace overflows": lambda k, c, m: (
        sum(isinstance(i, isa.DebugTag) for i in k.code) > c.trace_depth
    ),
}
_CHOICES = {
    kind: {
        field.name: field.legal
        for field in encoding.fields(kind, Config())
        if len(field.legal) <= len(Function)
    }
    for kind in isa.INSTRUCTIONS
}
"""The operands with few values, each of which is a point."""
_CROSSED = {"rounding": list(Rounding), "type": list(Type), "source_type": list(Type)}
"""The operands of ``activate`` whose values are crossed with its functions."""
_ORDERED = [
    (Unit.READ_HOST, Unit.READ_WEIGHTS),
    (Unit.READ_HOST, Unit.MATRIX),
    (Unit.READ_HOST, Unit.ACTIVATE),
    (Unit.READ_HOST, Unit.WRITE_HOST),
    (Unit.ACTIVATE, Unit.READ_WEIGHTS),
    (Unit.ACTIVATE, Unit.MATRIX),
    (Unit.ACTIVATE, Unit.ACTIVATE),
    (Unit.ACTIVATE, Unit.WRITE_HOST),
]
"""The pairs of units that share a memory which one of them writes."""


def _legal(function: Function, operand: str, value: int) -> bool:
    if function is Function.SOFTMAX:
        return operand != "rounding" and Type(value).size == 1
    return function not in isa.CURVES or operand != "source_type" or value == Type.INT16


def _run_point(kind: int, winograd: bool) -> str:
    cells = "Winograd's" if winograd else "plain"
    return f"read_weights: a packed run of kind {kind:d}, for {cells} cells"


def of_config(config: Config) -> set[str]:
    """The points that any case on ``config`` comes to."""
    names = {f"config: {name}" for name, holds in _CONFIGS.items() if holds(config)}
    return names | {f"config: {name}={getattr(config, name)}" for name in FEATURES}


def points() -> set[str]:
    """The names of all points."""
    names = {*_RUNS, *(f"config: {name}" for name in _CONFIGS), "waits: the longest"}
    names |= {f"config: {name}={on}" for name, on in product(FEATURES, (False, True))}
    names |= {_run_point(*pair) for pair in product((*WIDTHS, *Kind), (False, True))}
    for kind in isa.INSTRUCTIONS:
        names |= {f"{kind.mnemonic}: {corner}" for corner in _CORNERS.get(kind, ())}
        for name, values in _CHOICES[kind].items():
            names |= {f"{kind.mnemonic}: {name}={value:d}" for value in values}
        if kind is not isa.Halt:
            names |= {f"order: {kind.mnemonic}, {j.mnemonic}" for j in isa.INSTRUCTIONS[:-1]}
    for function, (name, values) in product(Function, _CROSSED.items()):
        legal = [value for value in values if _legal(function, name, value)]
        names |= {f"activate: function={function:d}, {name}={value:d}" for value in legal}
    for pair in _ORDERED:
        names |= {f"waits: {a.name} for {b.name}" for a, b in (pair, pair[::-1])}
    return names


def _of_instruction(i: Any) -> Iterator[str]:
    yield from (f"{i.mnemonic}: {name}={getattr(i, name):d}" for name in _CHOICES[type(i)])
    if isinstance(i, isa.Activate):
        for name in _CROSSED:
            if i.from_buffer or name != "source_type":
                yield f"activate: function={i.function:d}, {name}={getattr(i, name):d}"
    if i.unit is not None:
        yield from (f"waits: {i.unit.name} for {unit.name}" for unit in Unit if i.waits[unit])
    if MAX_WAIT in i.waits:
        yield "waits: the longest"


def hits(case: Case, measured: Measurements, known: Container[str] = ()) -> set[str]:
    """The points that a case came to. It may leave out ``known`` ones, and add names of none."""
    config = case.program.config
    names = {n for n, holds in _RUNS.items() if n not in known and holds(case, config, measured)}
    names |= of_config(config)
    names |= {f"order: {i.mnemonic}, {j.mnemonic}" for i, j in pairwise(case.code)}
    for kind, corners in _CORNERS.items():
        of_kind = [i for i in case.code if type(i) is kind]
        for corner, holds in corners.items():
            name = f"{kind.mnemonic}: {corner}"
            if name not in known and any(holds(i, config) for i in of_kind):
                names.add(name)
    for i in case.code:
        if isinstance(i, isa.ReadWeights) and i.packed and not i.from_buffer:
            stream = case.program.weights[i.address : i.address + i.size]
            names |= {_run_point(k, config.winograd) for k in kinds_in(stream, i.tiles, config)}
    return names.union(*map(_of_instruction, case.code))
