"""Nothing begins before its waits are over, and nothing ends while memory is still busy."""

from dataclasses import replace

from amaranth.hdl import Cat, Mux

from systolica.hdl.control.controller import Controller, WaitingQueue
from systolica.hdl.control.decoder import Decoder
from systolica.hdl.control.supervisor import Supervisor
from systolica.hdl.lib.stage import transfers
from systolica.isa import instructions as isa
from systolica.isa import latencies
from systolica.isa.instructions import Unit
from systolica.isa.registers import Fault
from tests.configs import MINIMAL
from verify.formal.proof import Proof, Statement

COUNT_BITS = 2


def waiting_queue(p: Proof, depth: int) -> None:
    """Commands keep their order, and none is offered before the counts that it needs.

    The counts keep to half their range, as the controller's differences do.
    """
    dut = p.add(WaitingQueue(1, depth, COUNT_BITS + 1))
    p.drive(dut.i.valid, dut.i.payload)
    p.sink(dut.o)
    picked, next_out, level = p.follow(transfers(dut.i), transfers(dut.o), depth)
    offered = next_out & dut.o.valid
    p.require(dut.o.payload == p.keep(picked, dut.i.payload), offered)
    p.require(dut.empty == (level == 0))
    for unit in Unit.READ_HOST, Unit.WRITE_HOST:
        needs = p.any(COUNT_BITS)
        finished = p.any(COUNT_BITS)
        p.m.d.comb += [dut.needs[unit].eq(needs), dut.finished[unit].eq(finished)]
        p.assume(finished >= p.past(finished))
        p.require(finished >= p.keep(picked, needs), offered)
        p.cover(offered & (p.keep(picked, needs) > p.past(finished, 2)))


def decoder(p: Proof, queue_depth: int) -> None:
    """Whatever the code, an instruction on offer holds, and nothing else stops the words."""
    dut = p.add(Decoder(replace(MINIMAL, queue_depth=queue_depth)))
    out = dut.instructions
    p.source(dut.words)
    p.drive(dut.end)
    p.sink(out)
    rests = queue_depth <= latencies.SHORT_QUEUE_DEPTH
    p.require(dut.words.ready, ~out.valid if rests else ~out.valid | out.ready)
    p.require(out.valid, p.past((dut.end != Fault.NONE) & dut.words.ready))
    good = out.valid & (out.payload.fault == Fault.NONE)
    p.require(out.payload.opcode.matches(*(kind.opcode for kind in isa.INSTRUCTIONS)), good)
    is_read = good & (out.payload.opcode == isa.ReadHostMemory.opcode)
    count = out.payload.operands.read_host_memory.count
    p.require(count != 0, is_read)
    p.cover(is_read & (count == 5) & p.past(good & ~out.ready))


def controller(p: Proof) -> None:
    """A command starts only after those it waits for, and a halt only after all."""
    dut = p.add(Controller(MINIMAL))
    source = dut.instructions
    instruction = dut.instructions.payload
    kinds = isa.ReadHostMemory, isa.Activate
    p.drive(source.valid)
    p.m.d.comb += instruction.opcode.eq(
        Mux(p.any(), isa.Halt.opcode, Mux(p.any(), *(kind.opcode for kind in kinds)))
    )
    p.assume(p.holds(source))
    dealing = {}
    dealt = {}
    taken = {}
    finished = {}
    for kind in kinds:
        unit = kind.unit
        assert unit is not None
        port = dut.unit(unit)
        p.m.d.comb += instruction.waits[unit].eq(p.any(2))
        p.drive(port.done, port.command.ready)
        dealing[unit] = dut.dealt & (instruction.opcode == kind.opcode)
        events = dealing[unit], transfers(port.command), port.done
        dealt[unit], taken[unit], finished[unit] = (p.count(4, event) for event in events)
        p.assume(finished[unit] < taken[unit], port.done)
        p.require(taken[unit] < dealt[unit], port.command.valid)
        p.require(finished[unit] == dealt[unit], dut.halt)
        p.require(instruction.waits[unit] <= dealt[unit], dut.dealt)
    for unit in dealt:
        picked = dealing[unit] & p.any()
        mine = p.keep(picked, 1) & (taken[unit] == p.keep(picked, dealt[unit]))
        starts = mine & dut.unit(unit).command.valid
        for other in dealt:
            wait = instruction.waits[other]
            needed = p.keep(picked, Mux(wait == 0, 0, dealt[other] - wait + 1))
            p.require(finished[other] >= needed, starts)
            p.cover(starts & (needed == 1))
    p.cover(dut.halt & Cat(count != 0 for count in finished.values()).all())


def supervisor(p: Proof) -> None:
    """The machine stays busy as long as the bus does, and a fault stays until a reset."""
    dut = p.add(Supervisor())
    p.drive(dut.start, dut.reset, dut.halt, dut.fault.cause, dut.bus_busy)
    faulted = dut.stopped_by.cause != Fault.NONE
    p.require(dut.busy, dut.running | p.past(dut.busy & dut.bus_busy))
    p.require(dut.busy + dut.done + faulted <= 1)
    p.require(dut.stopped_by.cause == p.past(dut.stopped_by.cause), p.past(faulted & ~dut.reset))
    p.require(~dut.running, p.past(dut.reset | (dut.running & (dut.fault.cause != Fault.NONE))))
    p.require(dut.done | faulted, p.past(dut.ended))
    p.cover(faulted)
    p.cover(dut.running & p.past(dut.done))


STATEMENTS = [
    Statement("waiting_queue_of_2", lambda p: waiting_queue(p, 2)),
    Statement("waiting_queue_of_3", lambda p: waiting_queue(p, 3)),
    Statement("decoder", lambda p: decoder(p, 3)),
    Statement("resting_decoder", lambda p: decoder(p, 2)),
    Statement("controller", controller, cycles=12),
    Statement("supervisor", supervisor),
]
