"""Takes samples through a program's steps, on as many machines as there are cores."""

import os
import time
import weakref
from collections import Counter as Tally
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from systolica.api.host import run_on_host
from systolica.api.result import Measured
from systolica.api.samples import Arrays
from systolica.compiler import cost
from systolica.isa.config import Config
from systolica.isa.memory import MemorySystem
from systolica.isa.program import DeviceStep, HostStep, Memory, Program
from systolica.isa.registers import Counter
from systolica.progress import Progress
from systolica.sim.backend import Measurements, Session
from systolica.sim.backends import open_backend
from systolica.sim.settings import Options

Inference = tuple[Arrays, Measured]
IN_PROCESSES = ("verilator", "icarus")
"""The back ends that run outside Python, so that threads can keep several busy."""


@dataclass
class _Job:
    """The samples of one run, and how far they are."""

    program: Program
    memory: MemorySystem
    samples: Sequence[Arrays]
    progress: Progress | None
    state: Arrays
    """What the last sample left in the program's states. Empty after a reset."""
    inferences: dict[int, Inference] = field(default_factory=dict)
    under_way: dict[int, float] = field(default_factory=dict)
    """For each sample that is running, the share of it that is done."""
    cancelled: bool = False

    @cached_property
    def estimated_cycles(self) -> float:
        """The work of the busiest unit, which is close enough for a progress bar."""
        busy: Tally[object] = Tally()
        for step in self.program.steps:
            if not isinstance(step, DeviceStep):
                continue
            code = self.program.instructions(step)
            costs = cost.cycles_of_each(code, self.program.config, self.memory)
            for i, cycles in zip(code, costs, strict=True):
                busy[i.unit] += round(cycles.busy)
        return max([1, *busy.values()])

    def report(self, index: int, cycles: int | None) -> None:
        """Note that a sample has run for ``cycles``, or is done."""
        if self.cancelled:
            raise CancelledError
        if self.progress:
            if cycles is None:
                self.under_way.pop(index, None)
            else:
                self.under_way[index] = min(cycles / self.estimated_cycles, 0.99)
            done = len(self.inferences) + sum(self.under_way.copy().values())
            self.progress(min(done / len(self.samples), 1))


class _Worker:
    """One machine, for one thread."""

    def __init__(
        self, backend: str, config: Config, memory: MemorySystem, vcd: str | Path | None
    ) -> None:
        # The machine reports to whichever function is in this list. If it held a method of the
        # worker, the two would form a cycle, and the simulator would outlast a dropped device.
        self._listeners = listeners = list[Callable[[int], None]]()
        self.machine = open_backend(
            backend, config, memory=memory, vcd=vcd, progress=lambda n: listeners[0](n)
        )

    def work(self, job: _Job, indices: range) -> None:
        for index in indices:
            job.inferences[index] = self._infer(job, index)
            job.report(index, None)

    def run_step(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        self._listeners[:] = [lambda cycles: None]
        return self.machine.run(program, step, memory)

    def _infer(self, job: _Job, index: int) -> Inference:
        program = job.program
        memory = program.memory()
        for slot, values in zip(program.inputs, job.samples[index], strict=True):
            slot.view(memory)[...] = values
        for slot, values in zip(program.states, job.state, strict=False):
            slot.view(memory)[...] = values
        measured = []
        earlier = 0  # The cycles of the steps that are done.
        self._listeners[:] = [lambda cycles: job.report(index, earlier + cycles)]
        for step in program.steps:
            if isinstance(step, HostStep):
                run_on_host(step, memory)
            else:
                measured.append(self.machine.run(program, step, memory))
                earlier += measured[-1].counters.get(Counter.CYCLES, 0)
        job.state[:] = [slot.view(memory).copy() for slot in program.states]
        return [slot.view(memory).copy() for slot in program.outputs], measured


class Runner:
    """Machines of one config and back end. They share a build, and stay up between runs.

    A copy in another process, whether forked or pickled, starts machines of its own.
    """

    def __init__(
        self, backend: str, config: Config, memory: MemorySystem, vcd: str | Path | None
    ) -> None:
        self._backend = backend
        self._config = config
        self._memory = memory
        self._vcd = vcd
        self._workers = [_Worker(backend, config, memory, vcd)]
        self._states: dict[int, tuple[weakref.ref[Program], Arrays]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[str, Config, MemorySystem, None]]:
        Options(vcd=self._vcd).require_copyable()
        return type(self), (self._backend, self._config, self._memory, None)

    def run(
        self, program: Program, samples: Sequence[Arrays], progress: Progress | None
    ) -> tuple[list[Inference], float]:
        """Each sample's inference, and the seconds that all took once the machines were up."""
        workers = self._start_workers(self._machines_for(program, len(samples)))
        job = _Job(program, self._memory, samples, progress, self._state(program))
        indices = range(len(samples))
        start = time.perf_counter()
        if len(workers) == 1:
            workers[0].work(job, indices)
        else:
            _share(job, indices, workers)
        seconds = time.perf_counter() - start
        return [job.inferences[index] for index in indices], seconds

    def run_step(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        """Run ``step`` on the first machine, changing ``memory`` in place."""
        return self._workers[0].run_step(program, step, memory)

    def _machines_for(self, program: Program, samples: int) -> int:
        """How many machines to use. State and a waveform each need the samples in order."""
        if program.states or self._vcd is not None or self._backend not in IN_PROCESSES:
            return 1
        return min(cores(), samples)

    def _start_workers(self, count: int) -> list[_Worker]:
        while len(self._workers) < count:
            self._workers.append(_Worker(self._backend, self._config, self._memory, self._vcd))
        for worker in self._workers[:count]:
            if isinstance(worker.machine, Session):
                worker.machine.start()
        return self._workers[:count]

    def _state(self, program: Program) -> Arrays:
        """The state of this very program, not of an equal one. It lasts as long as the program."""
        # Once a program is gone, a new one may get its id.
        for key, (reference, _) in list(self._states.items()):
            if reference() is None:
                del self._states[key]
        _, state = self._states.setdefault(id(program), (weakref.ref(program), []))
        return state

    def reset(self) -> None:
        """Forget the state of every program."""
        self._states.clear()

    def close(self) -> None:
        """Stop the simulators. The next run starts new ones."""
        for worker in self._workers:
            if isinstance(worker.machine, Session):
                worker.machine.close()


def _share(job: _Job, indices: range, workers: list[_Worker]) -> None:
    """Deal the samples to the workers in turn, and run each worker in a thread."""
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            futures = [
                pool.submit(worker.work, job, indices[number :: len(workers)])
                for number, worker in enumerate(workers)
            ]
            for future in as_completed(futures):
                future.result()
        finally:
            job.cancelled = True  # After an error or Ctrl-C, this stops the other threads.


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
