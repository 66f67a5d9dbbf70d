"""Choose a convolution's mapping, and the size of its tasks.

A *task* is a box of the output: some lines, some pixels of each, and some groups of ``cols``
channels. It has four stages: fetch its input, multiply, activate and store its result. The stages
of neighbouring tasks overlap, so a layer costs about its slowest stage, plus the time to fill and
drain that pipeline. Small tasks fill it sooner. Large ones waste less on instructions, on
parameters and on the borders of windows.

The search tries each mapping with a range of heights, widths and group counts, drops those that do
not fit the accumulators or the ring, and takes the one with the fewest cycles by ``task_cost.py``.
"""

from collections.abc import Hashable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from systolica.compiler import cost
from systolica.compiler.ir.graph import Convolution, operands
from systolica.compiler.ir.kernel import Kernel
from systolica.compiler.ir.spans import part_sizes
from systolica.compiler.mappings import mappings_for
from systolica.compiler.mappings.mapping import Mapping
from systolica.compiler.mappings.planes import planes_lie_apart
from systolica.compiler.schedule.staging import (
    Room,
    parameter_bytes,
    tasks_in_flight,
)
from systolica.compiler.schedule.task_cost import Tasks
from systolica.errors import Error
from systolica.isa import latencies
from systolica.isa.config import Config, ceil_div
from systolica.isa.operands import MAX_COUNT

TASK_PRICE = 2
"""Cycles charged for a task, so that no program grows long for next to nothing."""
LONG_RUN = 2**24
LONG_TASK_PRICE = 32
"""The price in a program of more than ``LONG_RUN`` cycles. It about halves the instructions, and so
the minutes that such a program takes to compile and to check, for about 1% more cycles."""
BYTE_PRICE = 1 / 64
"""Cycles charged for a byte that is moved, even if the ports have time for it.

A slow memory may not have, and most of the energy goes there."""
BYTE_PRICE_ALONE = BYTE_PRICE / 16
"""The same for a run of one small layer, which has no neighbours to hide its ends. It gains
much from small tasks, though they read their weights again."""
MORE_PIXELS = 6
"""If each task reads its weights anew, it is ample only with so many times the pixels. The weights
then need a third of their port at most, which a shared memory can spare."""
FEW_TASKS = 3
"""With fewer, the next layer has nothing to start on."""


class Ends(NamedTuple):
    """The ends of a layer at which the array has nothing else to do."""

    start: bool
    finish: bool
    alone: bool = False
    """Whether the run has no other work."""


class TaskPlan(NamedTuple):
    """How a convolution is cut into tasks: its mapping, and the size of its largest task."""

    cycles: float
    """An estimate for the whole convolution."""
    height: int
    width: int
    groups: int
    mapping: Mapping
    staged: int
    """The most bytes that a task has in the ring at once."""
    may_hold: bool
    """Whether the weights of a pass fit the ring of constants."""
    must_hold: bool
    """Whether several tasks use the same weights, and count on finding them there."""
    by_channel: bool
    """Whether that takes doing all tasks of some channels before the next."""


class TaskPlanner:
    """Chooses plans. Kernels that are alike, as in repeated blocks, share a search."""

    def __init__(self, array_cycles: int) -> None:
        """``array_cycles`` is the least that the whole program takes."""
        self._task_price = LONG_TASK_PRICE if array_cycles > LONG_RUN else TASK_PRICE
        self._chosen: dict[Hashable, TaskPlan] = {}

    def choose(self, kernel: Kernel, room: Room, ends: Ends) -> TaskPlan:
        """The plan with the fewest estimated cycles."""
        key = _likeness(kernel, room, ends)
        if key not in self._chosen:
            self._chosen[key] = _search(room, kernel, ends, self._task_price)
        plan = self._chosen[key]
        return plan._replace(mapping=replace(plan.mapping, op=kernel.convolution))


def _likeness(kernel: Kernel, room: Room, ends: Ends) -> Hashable:
    """All that the choice of a plan depends on."""
    op = kernel.convolution
    chain = kernel.chain
    views = [view for link in chain for view in (*operands(link), link.output)]
    quickest = next(mappings_for(op, room.config))
    return (
        (type(quickest), quickest.tile_cycles, op.shared_pixels),
        (op.weights.shape, op.weights.dtype, op.weight_planes, op.stride, op.dilation, op.padding),
        (room.capacity, room.top, room.for_long_tasks),
        (ends, kernel.adds_to_sums, planes_lie_apart(op, room.config)),
        tuple((len(operands(link)), parameter_bytes(link.requantize, 1)) for link in chain),
        tuple((view.shape, view.strides, view.dtype, room.is_resident(view)) for view in views),
    )


def _search(room: Room, kernel: Kernel, ends: Ends, task_price: int) -> TaskPlan:
    op, config = kernel.convolution, room.config
    _, height, width, channels = op.output.shape
    byte_price = BYTE_PRICE_ALONE if ends.alone and not room.for_long_tasks else BYTE_PRICE
    found: list[TaskPlan] = []
    for mapping in mappings_for(op, config):
        most = min(_most_rows(op, config) // mapping.planes, MAX_COUNT)
        heights, widths = np.meshgrid(part_sizes(height, most), part_sizes(width, most))
        most_groups = 1 if mapping.one_group_at_a_time else min(most, MAX_COUNT // config.cols)
        group_counts = part_sizes(ceil_div(channels, config.cols), most_groups)
        if op.shared_pixels:
            # A task's tiles are stored together, so all that share them cut the channels alike.
            fitting = min(max(most // op.shared_pixels, 1), most_groups)
            group_counts = part_sizes(ceil_div(channels, config.cols), fitting)[:1]
        for groups, hold in product(group_counts, (True, False) if ends.alone else (True,)):
            tasks = Tasks(room, kernel, mapping, groups, heights.ravel(), widths.ravel(), hold=hold)
            found += _best(tasks, ends, task_price, byte_price)
        # Later mappings are slower in themselves. They pay only if they make room for full tiles.
        ample = mapping.ample_pixels() * (MORE_PIXELS if room.for_long_tasks else 1)
        if any(t.staged <= room.budget and t.height * t.width >= ample for t in found):
            break
    if not found:
        raise Error("not even one pixel of it fits the Unified Buffer")
    return min(found, key=lambda t: (t.cycles, t.height, t.width, t.groups))


def _most_rows(op: Convolution, config: Config) -> int:
    """Accumulator rows for a task: half, so that the array fills some while others drain."""
    return max(config.accumulator_rows // 2, op.planes)


def _best(tasks: Tasks, ends: Ends, task_price: int, byte_price: float) -> list[TaskPlan]:
    """The best of some sizes, if any is possible. Each array has an entry for each size."""
    possible = _fit_the_instructions(tasks) & (tasks.staged <= tasks.room.capacity)
    if not possible.any():
        return []
    cycles = _cycles(tasks, ends, task_price) + byte_price * tasks.traffic()
    at = np.where(possible, cycles, np.inf).argmin()
    must_hold = tasks.reads_weights_once and bool(np.asarray(tasks.boxes)[at] > 1)
    plan = TaskPlan(
        cycles=float(cycles[at]),
        height=int(tasks.height[at]),
        width=int(tasks.width[at]),
        groups=tasks.groups,
        mapping=tasks.mapping,
        staged=int(tasks.staged[at]),
        may_hold=tasks.may_hold,
        must_hold=must_hold,
        by_channel=must_hold and tasks.by_channel,
    )
    return [plan]


def _fit_the_instructions(tasks: Tasks) -> Any:
    """Whether a task fits the accumulators, its mapping and the counts of an instruction."""
    fits = tasks.accumulator_rows <= _most_rows(tasks.op, tasks.config)
    for each in tasks.passes:
        tiles = tasks.groups * tasks.mapping.tile_count(each)
        fits &= max(each.depth, tiles) <= MAX_COUNT
        fits &= tasks.mapping.fits(each, tasks.width)
    return fits


def _cycles(tasks: Tasks, ends: Ends, task_price: int) -> Any:
    """The time of all tasks."""
    config = tasks.config
    count = tasks.boxes * len(tasks.channel_ranges)
    stages = tasks.cycles()
    _, multiply, activate, _ = stages
    latency = cost.array_latency(config) + latencies.ACTIVATE

    # Accumulator rows are free again only when their task has passed both units.
    in_flight = tasks_in_flight(tasks.accumulator_rows, config)
    by_accumulators = (multiply + activate + count * latency) / in_flight
    slowest = np.maximum(stages.max(axis=0), by_accumulators)
    overlapped = slowest + _fill_and_drain(tasks, stages, count, ends) + task_price * count

    # Past the budget, a task has the ring to itself and nothing overlaps.
    one_by_one = stages.sum(axis=0) + count * (latency + 2 * config.memory_latency)
    return np.where(tasks.staged <= tasks.room.budget, overlapped, one_by_one)


def _fill_and_drain(tasks: Tasks, stages: Any, count: Any, ends: Ends) -> Any:
    """One task's time in the stages other than the slowest, as far as no other layer hides it.

    Ten tasks that each fetch for 20 cycles, multiply for 100 and activate for 30 take 1,050 cycles.
    The 50 show in full at ``ends``. Elsewhere, only the mapping's ``exposed`` share of them does.
    """
    shows_in_full = np.array([ends.start, False, ends.finish, ends.finish])[:, None]
    has_one_pixel = tasks.op.output.size == tasks.op.channels
    shows_in_full = shows_in_full | (count < FEW_TASKS) | has_one_pixel
    shares = np.where(shows_in_full, 1, tasks.mapping.exposed)
    is_not_slowest = np.arange(len(stages))[:, None] != stages.argmax(axis=0)
    return (stages * shares * is_not_slowest).sum(axis=0) / count
