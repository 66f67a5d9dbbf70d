"""The activation unit: everything between the accumulators and the Unified Buffer."""

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from systolica.hdl.activation.datapath import Datapath
from systolica.hdl.activation.interlock import Interlock
from systolica.hdl.activation.sequencer import VectorSequencer
from systolica.hdl.activation.sigmoid import SigmoidSequencer
from systolica.hdl.activation.softmax import SoftmaxSequencer
from systolica.hdl.activation.step import Sequencer, Stage, step_layout
from systolica.hdl.lib.latency import check_latency
from systolica.hdl.lib.loops import Loops
from systolica.hdl.lib.pipeline import below, delay
from systolica.hdl.lib.stage import SkidBuffer
from systolica.hdl.ports import (
    AccumulatorReadPort,
    AccumulatorReadSignature,
    BufferReadPort,
    BufferReadSignature,
    UnitPort,
    UnitSignature,
    buffer_write_signature,
)
from systolica.isa import latencies
from systolica.isa.config import Config
from systolica.isa.instructions import CURVES, Activate, Function
from systolica.isa.registers import Fault


class ActivationUnit(wiring.Component):
    """Runs ``activate``.

    A sequencer turns the instruction into steps. Each step is checked, waits for its reads to be
    accepted, and then flows through the datapath, which never stalls: ``write`` must always be
    ready.

    Latency: ``latencies.ACTIVATE_GAP`` from a command to its first step, and ``latencies.ACTIVATE``
    from its last step to ``done``, plus a cycle for each further word of the last vector.
    Throughput: 1 step per cycle, unless the :class:`Interlock` holds a step back.
    """

    control: UnitPort
    """The ``activate`` commands."""
    read: BufferReadPort
    """Reads operands, parameters and tables."""
    write: stream.Interface
    """Writes the results to the buffer."""
    accumulators: AccumulatorReadPort
    """Reads the array's sums."""

    def __init__(self, config: Config) -> None:
        self._config = config
        super().__init__(
            {
                "control": In(UnitSignature(Activate, config)),
                "read": Out(BufferReadSignature(config)),
                "write": Out(buffer_write_signature(config, config.word_bytes)),
                "accumulators": Out(AccumulatorReadSignature(config)),
            }
        )

    def _special_sequencers(self) -> dict[tuple[Function, ...], Sequencer]:
        """The functions that have a sequencer of their own, alone or together."""
        config = self._config
        special: dict[tuple[Function, ...], Sequencer] = {}
        if config.softmax:
            special[Function.SOFTMAX,] = SoftmaxSequencer(config)
        if config.sigmoid:
            special[CURVES] = SigmoidSequencer(config)
        return special

    def elaborate(self, platform: object) -> Module:
        m = Module()
        command = self.control.command
        fault = self.control.fault
        m.submodules.datapath = datapath = Datapath(self._config)
        wiring.connect(m, datapath.write, wiring.flipped(self.write))
        m.d.comb += datapath.word.eq(self.read.data)
        m.d.comb += datapath.row.eq(self.accumulators.data)

        # The unit is busy from a command until its last step has been issued. The next command
        # then starts while that step is still in the datapath.
        busy = Signal()
        cause = Signal(len(fault.cause))
        starts = command.valid & command.ready
        m.d.comb += command.ready.eq(~busy)
        m.d.comb += fault.cause.eq(cause)
        m.d.comb += fault.index.eq(delay(m, command.payload.index, enable=starts))

        m.submodules.steps = steps = SkidBuffer(step_layout(self._config))
        self._sequence(m, starts, datapath, steps.i, cause)
        step = steps.o.payload
        leaves = steps.o.ready
        check_latency(latencies.ACTIVATE_GAP, loops=Loops.latency, steps=steps.latency)

        m.submodules.interlock = interlock = Interlock(self._config)
        m.d.comb += interlock.step.eq(step)
        m.d.comb += interlock.issued.eq(leaves)
        waiting = steps.o.valid & (cause == Fault.NONE)
        refusal = self._issue(m, step, waiting, waiting & interlock.clear, leaves)
        with m.If(refusal != Fault.NONE):
            m.d.sync += cause.eq(refusal)
        m.d.comb += datapath.step.payload.eq(step)
        m.d.comb += datapath.step.valid.eq(leaves & (refusal == Fault.NONE))
        m.d.sync += busy.eq(
            starts | (busy & ~(interlock.ended & (refusal == Fault.NONE) & (cause == Fault.NONE)))
        )

        # Instructions are at least three cycles apart, so fewer are in flight than stages.
        unfinished = Signal(range(len(Stage)))
        m.d.sync += unfinished.eq(unfinished + starts - datapath.done)
        m.d.comb += self.control.done.eq(datapath.done)
        m.d.comb += self.control.active.eq(unfinished != 0)
        return m

    def _sequence(
        self,
        m: Module,
        starts: Value,
        datapath: Datapath,
        steps: stream.Interface,
        cause: Signal,
    ) -> None:
        """Turn the command that ``starts`` into ``steps``, and keep the first fault's ``cause``."""
        command = self.control.command.payload
        reply = datapath.reply
        settings = Signal.like(datapath.settings, reset_less=True)
        m.d.comb += datapath.settings.eq(settings)
        m.d.comb += datapath.changing.eq(starts)
        with m.If(starts):
            m.d.sync += [settings[name].eq(command[name]) for name in settings.shape().members]

        # The command goes to the sequencer of its function, and by default to the vector one.
        sequencers: dict[str, Sequencer] = {"vector": VectorSequencer(self._config)}
        chosen = []
        for functions, special in self._special_sequencers().items():
            sequencers[functions[0].name.lower()] = special
            chosen.append(command.function.matches(*functions))
        chosen.insert(0, ~Cat(chosen).any())

        # Only one sequencer works at a time, so their steps merge with no arbiter.
        for (name, sequencer), wanted in zip(sequencers.items(), chosen, strict=True):
            m.submodules[name] = sequencer
            working = delay(m, wanted, enable=starts)
            m.d.comb += [
                sequencer.command.valid.eq(starts & wanted),
                sequencer.command.payload.eq(command),
                sequencer.reply.valid.eq(reply.valid & working),
                sequencer.reply.payload.eq(reply.payload),
                sequencer.step.ready.eq(steps.ready),
            ]
            with m.If(sequencer.step.valid):
                m.d.comb += steps.valid.eq(1)
                m.d.comb += steps.payload.eq(sequencer.step.payload)
            with m.If(sequencer.scale.valid):
                m.d.comb += datapath.changing.eq(1)
                m.d.sync += settings.multiplier.eq(sequencer.scale.payload.multiplier)
                m.d.sync += settings.shift.eq(sequencer.scale.payload.shift)
            with m.If((sequencer.fault != Fault.NONE) & (cause == Fault.NONE)):
                m.d.sync += cause.eq(sequencer.fault)

    def _reads_outside(self, step: data.View) -> Value:
        """Whether the bytes that a step would read pass the end of the buffer."""
        config = self._config
        # A read is at most a word long, so of those that start inside, only the last word's can end
        # outside. That needs no long adder.
        offset_bits = exact_log2(config.word_bytes)
        in_last_word = step.address[offset_bits:] == config.buffer_bytes // config.word_bytes - 1
        straddles = step.address[:offset_bits] + step.size > config.word_bytes
        outside: Value = ~below(step.address, config.buffer_bytes) | (in_last_word & straddles)
        return outside

    def _issue(
        self, m: Module, step: data.View, waiting: Value, due: Value, leaves: Value
    ) -> Signal:
        """Request the read of a step that is ``due``, until it ``leaves``. Returns its fault."""
        config = self._config
        read = self.read.request
        rows = self.accumulators.request
        bad_row = step.from_accumulators & ~below(step.row, config.accumulator_rows)
        bad_read = step.from_buffer & self._reads_outside(step)
        bad_write = step.finish & (step.destination + step.result_size > config.buffer_bytes)
        refusal = Signal(range(len(Fault)))
        with m.If(waiting & bad_row):
            m.d.comb += refusal.eq(Fault.ACCUMULATOR_RANGE)
        with m.Elif(waiting & (bad_read | bad_write)):
            m.d.comb += refusal.eq(Fault.BUFFER_RANGE)

        m.d.comb += [
            read.valid.eq(due & step.from_buffer & ~bad_read),
            read.payload.address.eq(step.address),
            read.payload.size.eq(step.size),
            rows.valid.eq(due & step.from_accumulators & ~bad_row),
            rows.payload.eq(step.row),
            leaves.eq(
                due & (read.ready | ~step.from_buffer) & (rows.ready | ~step.from_accumulators)
            ),
        ]
        return refusal
