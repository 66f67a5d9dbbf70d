"""One random test: a config, a program, memory timing and initial state, all from two seeds."""

import dataclasses
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from systolica.errors import Error, MachineError
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import KIB, Config, round_up
from systolica.isa.memory import Dram, MemorySystem
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.isa.registers import Counter
from systolica.isa.tiles import bytes_read
from systolica.isa.waits import add_waits, check_progress
from systolica.sim.backend import Measurements
from systolica.sim.debug.first_wrong import only_step
from systolica.sim.golden.model import Machine
from systolica.sim.random_programs import random_program
from systolica.sim.rtl import verilator
from systolica.sim.rtl.backend import RtlBackend, Simulation
from systolica.sim.settings import Options

CYCLES_PER_INSTRUCTION = 3_000
"""Far more than a program's instructions take on average, at the worst stalls."""
SETTING_UP = 50
"""Filling the memories and copying them out counts as so many instructions more."""
LARGE_BYTES = 200 * KIB
"""A program that moves more than this has a quick memory, or it would take most of the time."""
ARRAY_STATES = Counter.ARRAY_ACTIVE, Counter.WEIGHT_STALL, Counter.WAIT_STALL, Counter.ARRAY_IDLE


@dataclass(frozen=True)
class Case:
    """What ``seed`` draws for some ``hardware``."""

    hardware: Config
    seed: int
    simulator: type[Simulation] | None = None
    """Verilator's ordinary build, if none."""
    cycles_per_instruction: int = CYCLES_PER_INSTRUCTION

    def _draw(self, what: str) -> random.Random:
        return random.Random(f"{what} {self.seed}")

    @cached_property
    def program(self) -> Program:
        """The program, whose config holds the memory's latency and bandwidth."""
        r = self._draw("program")
        config = dataclasses.replace(
            self.hardware,
            memory_latency=r.choice([2, 2, r.randint(2, 12), r.randint(2, 40), r.randint(65, 90)]),
            weight_bandwidth=r.choice(
                [0, 0, 0, r.uniform(0.3, 1) * self.hardware.weight_bus_bytes]
            ),
        )
        length = r.choice([10, 100, 300, 600])
        stretched = r.choice([0, 0.1, 0.5]) if length > 100 else 0
        return random_program(self.seed, config, length, stretched=stretched)

    @cached_property
    def code(self) -> list[isa.Instruction]:
        """The program's instructions."""
        return self.program.instructions(only_step(self.program))

    @cached_property
    def expected(self) -> Memory:
        """Host memory after the program."""
        return run_in_order(self.program, self.code)

    @property
    def _is_large(self) -> bool:
        return self.program.memory_size > LARGE_BYTES

    @cached_property
    def memory(self) -> MemorySystem | None:
        """One memory behind both ports, which may be a DRAM; or none, for one behind each."""
        r = self._draw("memory")
        kind = r.choice(["separate", "separate", "separate", "shared", "dram"])
        if kind == "separate" or self._is_large:
            return None
        widest = max(self.hardware.host_bus_bytes, self.hardware.weight_bus_bytes)
        dram = Dram(
            clock_mhz=r.choice([65, r.uniform(30, 200)]),
            banks=r.choice([1, 4, 16]),
            row_bytes=r.choice([256, 1024]),
            t_refi=r.choice([2000, Dram.t_refi]),
            beat_gap=r.choice([0, 0, 1]),
            turnaround=r.randint(0, 8),
        )
        return MemorySystem(
            latency=self.program.config.memory_latency,
            bandwidth=widest * r.choice([1, 2, r.uniform(0.3, 2)]),
            bursts=r.choice([0, 1, r.randint(2, 8)]),
            dram=dram if kind == "dram" else None,
        )

    @cached_property
    def options(self) -> Options:
        """The memory, its stalls and the initial state."""
        stall = self._draw("stall").choice([0, 0, 0.1, 0.3, 0.5, 0.8])
        return Options(
            memory=self.memory,
            stall=min(stall, 0.1) if self._is_large else stall,
            seed=self.seed,
            random_state=True,
            cycle_limit=self.cycles_per_instruction * (len(self.code) + SETTING_UP),
        )

    def run(self, program: Program | None = None) -> Measurements:
        """Run the program, or another in its place. Any difference raises ``MachineError``."""
        code = program.instructions(only_step(program)) if program else self.code
        expected = run_in_order(program, code) if program else self.expected
        program = program or self.program
        memory = program.memory()
        simulator = self.simulator or verilator.VerilatorSimulation
        with RtlBackend(simulator, program.config, self.options) as backend:
            measured = backend.run(program, only_step(program), memory)
        if len(wrong := np.flatnonzero(memory != expected)):
            at = wrong[0]
            raise MachineError(f"byte {at} of host memory is {memory[at]}, not {expected[at]}")
        check_counters(measured, code, program.config)
        return measured

    def failure(self, program: Program | None = None) -> str | None:
        """What goes wrong, if anything."""
        try:
            self.run(program)
        except Error as error:
            return str(error)
        return None


def run_in_order(program: Program, code: list[isa.Instruction], junk: int = 0) -> Memory:
    """Host memory after the golden model has run ``code``, with ``junk`` on chip at first."""
    machine = Machine(program.config, program.memory(), program.weights)
    machine.buffer[:] = junk
    machine.accumulators[:] = junk
    machine.table[:] = junk
    for index, instruction in enumerate(code):
        machine.execute(instruction, index)
    return machine.host


def check_counters(measured: Measurements, code: list[isa.Instruction], config: Config) -> None:
    """Raise ``MachineError`` unless the counters and the trace are those that ``code`` implies."""
    bus = config.host_bus_bytes

    def moved(kind: type[isa.Transfer]) -> int:
        runs = [(i, n) for i in code if isinstance(i, kind) for n in range(i.count)]
        return bus * sum(
            ((i.host + n * i.host_step) % bus + i.size - 1) // bus + 1 for i, n in runs
        )

    def vectors(i: isa.MatrixMultiply) -> int:
        down, across = (i.window_height - 1, i.window_width - 1) if i.depthwise else (0, 0)
        return i.tiles_popped(config) * (i.height + down) * (i.width + across) * i.planes

    weights = sum(bytes_read(i, config) for i in code if isinstance(i, isa.ReadWeights))
    fetched = round_up(len(encoding.encode(code, config)), bus)
    expected = {
        Counter.CYCLES: sum(measured.counters[state] for state in ARRAY_STATES),
        Counter.ARRAY_ACTIVE: sum(vectors(i) for i in code if isinstance(i, isa.MatrixMultiply)),
        Counter.INSTRUCTIONS: len(code),
        Counter.HOST_READ_BYTES: fetched + moved(isa.ReadHostMemory),
        Counter.HOST_WRITE_BYTES: moved(isa.WriteHostMemory),
        Counter.WEIGHT_READ_BYTES: weights,
    }
    for counter, value in expected.items():
        if measured.counters[counter] != value:
            raise MachineError(f"{counter.name} is {measured.counters[counter]}, not {value}")
    tags = [i.tag for i in code if isinstance(i, isa.DebugTag)][: config.trace_depth]
    cycles = [0, *(cycle for _, cycle in measured.trace), measured.counters[Counter.CYCLES]]
    if [tag for tag, _ in measured.trace] != tags or cycles != sorted(set(cycles)):
        raise MachineError(f"the trace is {measured.trace}, for the tags {tags}")


def with_code(program: Program, code: list[isa.Instruction]) -> Program | None:
    """``program`` with other code, unless that faults or shows what was on chip at power-up."""
    config = program.config
    start = only_step(program).start
    try:
        code = add_waits([*code, isa.Halt()], config)
        check_progress(code, config)
        results = [run_in_order(program, code, junk) for junk in (0x00, 0x5A, 0xA7)]
    except Error:
        return None
    if any((result != results[0]).any() for result in results):
        return None
    image = program.image[:start] + encoding.encode(code, config)
    size = max(program.memory_size, len(image))
    steps = (DeviceStep(start, len(image) - start),)
    return dataclasses.replace(program, image=image, memory_size=size, steps=steps)


def shrink(program: Program, fails: Callable[[Program], object]) -> Program:
    """Drop ever smaller runs of instructions, for as long as the rest still ``fails``."""
    code = program.instructions(only_step(program))[:-1]
    size = len(code)
    while size:
        length = len(code)
        for start in reversed(range(0, length, size)):
            fewer = code[:start] + code[start + size :]
            if (candidate := with_code(program, fewer)) and fails(candidate):
                code = fewer
                program = candidate
        size = size // 2 or int(len(code) < length)
    return program
