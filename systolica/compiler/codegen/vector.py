"""Emit the operations that need only the activation unit: element-wise, pool and softmax.

The operation's axes are first merged into few (``mappings/lanes.py``). Then it is cut into tasks of
one ``activate`` each, by halving axes from the outermost until a task is short and fits the ring.
On 16 lanes, an add of 8,192 values is 512 vectors, and becomes four tasks of 128. While the lanes
do one, the operands of the next arrive and the result of the last leaves.

A plain copy onto the chip or off it needs no ``activate``: the transfer itself does it.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from systolica.compiler.codegen.activate import (
    Operands,
    activate,
    elementwise_operands,
    source_operands,
)
from systolica.compiler.codegen.emitter import LEAST_RUNS, Emitter
from systolica.compiler.ir.graph import Elementwise, Pool, Requantize, Softmax, operands
from systolica.compiler.ir.kernel import is_copy
from systolica.compiler.ir.spans import spans
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.mappings.lanes import LOOPS, coalesce
from systolica.compiler.schedule.staging import Room, parameter_bytes
from systolica.isa.config import ceil_div, round_up
from systolica.isa.instructions import Function
from systolica.isa.operands import MAX_COUNT

LEAST_TASKS = 4
"""Work is cut into tasks, so that transfers and the layers around it can overlap it."""
TASK_VECTORS = range(64, 256)
"""Shorter tasks spend too much on instructions. Longer ones keep the array's sums waiting."""
LONG_RUN_BEATS = 4
"""A memory gives shorter bursts at well below its full rate."""

VectorOperation = Elementwise | Pool | Softmax
Extents = list[int]
"""The size of a task along each axis of the result."""


def emit_vector(out: Emitter, op: VectorOperation) -> None:
    """Emit the instructions of ``op``."""
    is_softmax = isinstance(op, Softmax)
    if isinstance(op, Softmax):
        requantize = Requantize(shift=op.shift, zero_point=op.zero_point)
        tables = op.terms.astype("<u4").tobytes() + op.numerators.astype("<i4").tobytes()
    else:
        requantize = op.requantize
        tables = b""
    views = coalesce([op.output, *operands(op)], keep_channels=is_softmax or requantize.per_channel)
    result, *sources = views

    def staged_bytes(extents: Extents) -> int:
        box = [range(n) for n in extents]
        tensors = sum(out.room.staged_bytes(view.box(box)) for view in views)
        return tensors + parameter_bytes(requantize, extents[-1]) + len(tables)

    extents = _task_extents(out.room, sources[0], result, staged_bytes, whole_rows=is_softmax)
    boxes = _boxes(result, extents, out.config.lanes)
    if is_copy(op) and _suits_dma(out.room, sources[0], result):
        for box in boxes:
            out.copy(sources[0].box(box), result.box(box))
        return
    size = staged_bytes(extents)
    for box in boxes:
        out.begin(size)
        fetched = [_inner(out.fetch(view.box(box)), len(box)) for view in sources]
        source = _source_operands(out, op, fetched, tables)
        home = result.box(box)
        placed = out.reserve(home)
        activate(out, requantize, box[-1], _inner(placed, len(box)), **source)
        out.store(home, placed)
        out.last_result = home


def _task_extents(
    room: Room,
    source: Tensor,
    result: Tensor,
    staged_bytes: Callable[[Extents], int],
    *,
    whole_rows: bool,
) -> Extents:
    """The size of a task. Outer axes are halved first, so that it is one part of the result."""
    lanes = room.config.lanes
    window = source.size // result.size
    most_vectors = source.size // lanes // LEAST_TASKS
    most_vectors = min(max(most_vectors, TASK_VECTORS.start), TASK_VECTORS.stop)
    outer_axes = len(result.shape) - LOOPS
    extents = [1] * outer_axes + [min(n, MAX_COUNT) for n in result.shape[-LOOPS:]]
    last = len(extents) - 1
    for axis in range(last if whole_rows else last + 1):
        # Channels stay in whole vectors, unless not even one vector fits.
        unit = lanes if axis == last else 1
        while extents[axis] > 1:
            vectors = math.prod(extents[:-1]) * ceil_div(extents[-1], lanes) * window
            is_short = vectors <= most_vectors or extents[axis] <= unit
            if is_short and staged_bytes(extents) <= room.budget:
                break
            half = ceil_div(extents[axis], 2)
            extents[axis] = round_up(half, unit) if extents[axis] > unit else half
    return extents


def _boxes(result: Tensor, extents: Extents, lanes: int) -> Iterator[tuple[range, ...]]:
    """Each task's range along each axis of ``result``."""
    parts = list(map(spans, result.shape[:-1], extents))
    unit = lanes if extents[-1] % lanes == 0 else 1
    parts.append(spans(result.shape[-1], extents[-1] // unit, unit))
    return itertools.product(*parts)


def _source_operands(
    out: Emitter, op: VectorOperation, views: list[Tensor], tables: bytes
) -> Operands:
    """The operands that say what ``activate`` reads, and which function it applies."""
    if isinstance(op, Elementwise):
        return elementwise_operands(op, views)
    source = source_operands(views[0])
    if isinstance(op, Pool):
        return source | {"function": op.function, "offset": op.offset}
    terms = out.fetch_bytes(tables)
    numerators = terms + op.terms.nbytes
    return source | {"function": Function.SOFTMAX, "second": terms, "table": numerators}


def _suits_dma(room: Room, source: Tensor, result: Tensor) -> bool:
    """Whether a copy enters or leaves the chip in runs, with few transfers for its bytes."""
    crosses = room.is_resident(source) != room.is_resident(result)
    long_axes = [axis for axis, n in enumerate(result.shape) if n > 1]
    rises = all(view.strides[axis] > 0 for view in (source, result) for axis in long_axes)
    *loops, run = result.shape
    transfers = math.prod(loops) // max(loops)
    vectors_in_each = max(loops) * ceil_div(run, room.config.lanes)
    is_efficient = transfers == 1 or (run > 1 and vectors_in_each >= LEAST_RUNS)
    # If the runs lie side by side in host memory, the ring can take them in one long burst.
    home = result if room.is_resident(source) else source
    run_bytes = run * home.dtype.itemsize
    shortens_bursts = run_bytes < min(home.loops[0][0], LONG_RUN_BEATS * room.config.host_bus_bytes)
    return crosses and rises and is_efficient and not shortens_bursts


def _inner(view: Tensor, rank: int) -> Tensor:
    """A task's view without the outer axes, of which it has one index each."""
    return view.without_outer(rank - LOOPS)
