"""What each unit does when, by the timing model. The hardware records only where layers end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from systolica.compiler import cost
from systolica.isa import instructions as isa
from systolica.isa.config import Config
from systolica.isa.instructions import Instruction, Unit
from systolica.isa.memory import MemorySystem
from systolica.isa.program import DeviceStep, Program
from systolica.isa.registers import Counter
from systolica.sim.timing import estimate

UNIT_NAMES = {
    Unit.READ_HOST: "host reads",
    Unit.READ_WEIGHTS: "weights",
    Unit.MATRIX: "array",
    Unit.ACTIVATE: "activation",
    Unit.WRITE_HOST: "host writes",
}


class Task(NamedTuple):
    """An instruction on its unit."""

    instruction: Instruction
    unit: Unit
    layer: int
    start: int
    end: int
    """When it is finished, which may be after the unit's next has started."""


class Window(NamedTuple):
    """From the end of the layer before to the end of this one."""

    layer: int
    start: int
    end: int


class Track:
    """The tasks of one unit. Each holds it until it is finished or the next one starts."""

    def __init__(self, tasks: list[Task], config: Config, memory: MemorySystem) -> None:
        self.tasks = tasks
        self.starts = np.maximum.accumulate([task.start for task in tasks] or [0])[: len(tasks)]
        ends = np.array([task.end for task in tasks], int)
        ends[:-1] = np.minimum(ends[:-1], self.starts[1:])
        self.lengths = np.maximum(ends - self.starts, 0)
        self._work = np.minimum(
            [_work(task.instruction, config, memory) for task in tasks], self.lengths
        )

    def held(self, cycles: ArrayLike) -> NDArray[np.float64]:
        """For how long it has had a task, up to each of ``cycles``."""
        return self._so_far(self.lengths, cycles)

    def worked(self, cycles: ArrayLike) -> NDArray[np.float64]:
        """For how long it has worked, if each task's work is spread evenly over its time."""
        return self._so_far(self._work, cycles)

    def _so_far(self, amounts: NDArray[np.int64], cycles: ArrayLike) -> NDArray[np.float64]:
        edges = np.column_stack([self.starts, self.starts + self.lengths]).ravel()
        totals = np.column_stack([np.cumsum(amounts) - amounts, np.cumsum(amounts)]).ravel()
        return np.asarray(np.interp(np.asarray(cycles, float), np.r_[0, edges], np.r_[0, totals]))


@dataclass(frozen=True)
class Timeline:
    """One inference, with its runs of the machine end to end."""

    cycles: int
    code: list[Instruction]
    tasks: list[Task]
    """In program order."""
    windows: list[Window]
    tracks: dict[Unit, Track]
    row_hits: int

    @classmethod
    def of(cls, program: Program, config: Config, memory: MemorySystem) -> "Timeline":
        """The estimate for ``program``. One without layers counts as layer 0."""
        before = row_hits = 0
        code = list[Instruction]()
        tasks = list[Task]()
        windows = list[Window]()
        for step in (step for step in program.steps if isinstance(step, DeviceStep)):
            own = program.instructions(step)
            measured = estimate(own, config, step.start, memory)
            cycles = measured.counters[Counter.CYCLES]
            own = own[: measured.counters[Counter.INSTRUCTIONS]]
            ends = [(tag, cycle) for tag, cycle in measured.trace if tag < len(program.layers)]
            last = ends[-1][0] if ends else max(len(program.layers) - 1, 0)
            ends[-1:] = [(last, cycles)]
            layers = _layers(own, len(program.layers), last)
            start = 0
            for layer, end in ends:
                windows.append(Window(layer, before + start, before + end))
                start = end
            for index, unit, start, end in measured.timeline:
                tasks.append(Task(own[index], unit, layers[index], before + start, before + end))
            before += cycles
            row_hits += measured.row_hits
            code += own
        tracks = {
            unit: Track([t for t in tasks if t.unit is unit], config, memory) for unit in Unit
        }
        return cls(before, code, tasks, windows, tracks, row_hits)


def _work(i: Instruction, config: Config, memory: MemorySystem) -> float:
    """The cycles that an instruction's unit needs, if it never waits."""
    match i:
        case isa.ReadWeights():
            return cost.fetch_cycles(i, config, memory)
        case isa.MatrixMultiply():
            return i.tiles_popped(config) * cost.vectors(i)
    return cost.cycles(i, config, memory).busy


def _layers(code: Sequence[Instruction], layers: int, last: int) -> list[int]:
    """The layer that each instruction serves.

    The scheduler moves instructions across the borders of layers, so their order does not tell.
    But each layer ends in a debug tag, which waits for that layer's work. So an instruction belongs
    to the first tag that depends on it, directly or through others. If the tag of layer 2 waits
    for an ``activate``, which waits for a ``matrix_multiply``, which needs a ``read_weights``, then
    all three serve layer 2, even if the weights were fetched during layer 1.
    """
    dealt: dict[Unit, list[int]] = {unit: [] for unit in Unit}
    awaited: list[list[int]] = []
    for index, i in enumerate(code):
        awaited.append([dealt[unit][-n] for unit, n in zip(Unit, i.waits, strict=True) if n])
        if i.unit is not None:
            awaited[-1] += dealt[i.unit][-1:]
            dealt[i.unit].append(index)
        if i.unit is Unit.MATRIX:
            awaited[-1] += dealt[Unit.READ_WEIGHTS][-1:]

    tags = {n: i.tag for n, i in enumerate(code) if isinstance(i, isa.DebugTag) and i.tag < layers}
    first_tag = [index if index in tags else len(code) for index in range(len(code))]
    for index in reversed(range(len(code))):
        for other in awaited[index]:
            first_tag[other] = min(first_tag[other], first_tag[index])
    return [tags.get(index, last) for index in first_tag]
