"""The golden model: each instruction as numpy operations on whole tensors.

It defines what a program computes, and the hardware is tested against it. It knows nothing of time.
"""

import numpy as np

from systolica import blas
from systolica.errors import MachineError
from systolica.isa import instructions as isa
from systolica.isa.keys import value_key
from systolica.isa.packed.unpack import DamagedError
from systolica.isa.program import DeviceStep, Memory, Program
from systolica.isa.registers import Fault
from systolica.isa.tiles import PLAIN, format_of, reads_matrix
from systolica.sim.backend import FaultError, Measurements
from systolica.sim.golden.activation import activate
from systolica.sim.golden.matrix import matrix_multiply
from systolica.sim.golden.plan import plan
from systolica.sim.golden.state import NineBits, State, Stop, less_zero_point, view

MOST_DECODED_BYTES = 512 * 2**20
"""Decoded tiles are kept for the next run, up to so many bytes."""


class Machine(State):
    """The state of a machine, and what each instruction does to it."""

    def execute(self, instruction: isa.Instruction, index: int = 0) -> None:
        """Carry out one instruction. The controller's own, such as ``sync``, change no value."""
        try:
            match instruction:
                case isa.Transfer():
                    self._transfer(instruction)
                case isa.ReadWeights() if reads_matrix(instruction):
                    self.fifo.append(self._matrix_tiles(instruction))
                case isa.ReadWeights():
                    self.fifo.append(self._stored_tiles(instruction))
                case isa.MatrixMultiply():
                    matrix_multiply(self, instruction)
                case isa.Activate():
                    activate(self, instruction)
        except Stop as stop:
            raise FaultError(stop.fault, index) from None

    def _transfer(self, i: isa.Transfer) -> None:
        run = (i.size, 1)
        host = view(self.host, i.host, [(i.count, i.host_step), run], fault=Fault.HOST_RANGE)
        buffer = view(self.buffer, i.buffer, [(i.count, i.buffer_step), run])
        if isinstance(i, isa.ReadHostMemory):
            buffer[...] = host
        else:
            host[...] = buffer

    def _stored_tiles(self, i: isa.ReadWeights) -> NineBits:
        """The tiles that ``i`` reads in a weight format."""
        config = self.config
        stored = format_of(i)
        run = [(stored.size(i, config), 1)]
        if i.from_buffer:
            data = view(self.buffer, i.source, run)
        elif i.address % config.weight_bus_bytes:
            raise Stop(Fault.WEIGHT_RANGE)
        else:
            data = view(self.weights, i.address, run, fault=Fault.WEIGHT_RANGE)
        if stored is PLAIN:
            return stored.decode(data, i, config)
        # Other formats take long to decode, and a program reads the same bytes in every run.
        key = value_key(i), data.tobytes()
        if (tiles := self.decoded.get(key)) is None:
            try:
                tiles = stored.decode(data, i, config)
            except DamagedError:
                raise Stop(Fault.DAMAGED_WEIGHTS) from None
            if self.decoded_bytes < MOST_DECODED_BYTES:
                self.decoded[key] = tiles
                self.decoded_bytes += tiles.nbytes + len(data)
        return tiles

    def _matrix_tiles(self, i: isa.ReadWeights) -> NineBits:
        """The matrix that ``i`` reads from the buffer, as tiles down each group of columns."""
        rows = self.config.rows
        cols = self.config.cols
        down = 1 if i.transpose else i.step
        across = i.step if i.transpose else 1
        raw = view(self.buffer, i.source, [(i.depth, down), (i.width, across)])
        padded = (i.depth + -i.depth % rows, i.width + -i.width % cols)
        matrix = np.zeros(padded, np.int16)
        matrix[: i.depth, : i.width] = less_zero_point(raw, i.unsigned, i.zero_point)
        groups = matrix.reshape(len(matrix), -1, cols).swapaxes(0, 1)
        return groups.reshape(-1, rows, cols)


class GoldenBackend:
    """Runs a program's instructions one by one. It gives values, and no cycles."""

    def __init__(self) -> None:
        self._machine: Machine | None = None

    def start(self) -> None:
        """There is nothing to build."""

    def close(self) -> None:
        """Forget what earlier runs left on the chip, which lasts until then, as in the hardware."""
        self._machine = None

    def run(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        """Run ``step``, changing ``memory`` in place. A race raises :class:`MachineError`."""
        if self._machine is None or self._machine.config != program.config:
            self._machine = Machine(program.config, memory, program.weights)
        machine = self._machine
        machine.begin(memory, program.weights)
        code = memory[step.start : step.start + step.size].tobytes()
        planned = plan(code, step.start, len(memory), program.config)
        with blas.one_thread():
            for index, instruction in planned.work:
                machine.execute(instruction, index)
        if planned.fault:
            raise FaultError(*planned.fault)
        if planned.race:
            raise MachineError(f"race: {planned.race}")
        return Measurements()
