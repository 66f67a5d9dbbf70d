"""The loop nest from which every unit's sequencer is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from amaranth.hdl import Cat, Elaboratable, Module, Mux, Signal, Value
from amaranth.lib import stream

from systolica.hdl.stage import transfers

_Values = Sequence[Any]


@dataclass(frozen=True, eq=False)
class Loop:
    """One ``for index in range(0, count, stride)``. Its signals are registers."""

    count: Value
    stride: int
    left: Signal
    """``count - index``."""
    first: Signal
    last: Signal


@dataclass(frozen=True, eq=False)
class Offset:
    """``start`` plus a step for each turn that a loop has made. Its signals are registers."""

    start: Any
    steps: Mapping[Loop, Any]
    value: Signal
    overflow: Signal
    """The sum, taken outermost loop first, has left its shape: ``value`` is meaningless."""


class Loops(Elaboratable):
    """A nest of counted loops, with offsets that follow them by addition alone.

    Declare the nest, outermost loop first, from values that are captured when ``start`` transfers::

        m.submodules.loops = loops = Loops()
        run = loops.loop(command.count)
        word = loops.loop(command.size, stride=16)
        address = loops.offset(unsigned(20), command.buffer, {run: command.buffer_step, word: 16})
        index = loops.hold(command.index)

    ``step`` then offers each turn of the innermost loop; ``last`` marks the nest's last. Neither
    stream has a payload. Counts are at least 1.

    Latency: 1 cycle. Throughput: 1 step per cycle. A cycle passes between nests unless
    ``gapless``, for which ``start.ready`` depends combinationally on ``step.ready``.
    """

    def __init__(self, *, gapless: bool = True) -> None:
        self.start = stream.Signature(0).flip().create(path=("start",))
        self.step = stream.Signature(0).create(path=("step",))
        self.last = Signal(reset_less=True)
        self._restart = ~self.step.valid | (self.last & gapless)
        self._loops: list[Loop] = []
        self._offsets: list[Offset] = []
        self._held: list[tuple[Any, Any]] = []

    def loop(self, count: Any, *, stride: int = 1) -> Loop:
        """Add a loop inside those so far."""
        count = Value.cast(count)
        left = Signal(len(count), reset_less=True)
        first, last = Signal(reset_less=True), Signal(reset_less=True)
        self._loops.append(Loop(count, stride, left, first, last))
        return self._loops[-1]

    def offset(self, shape: Any, start: Any, steps: Mapping[Loop, Any]) -> Offset:
        """Add an offset. ``start`` must fit ``shape``; a step is a value or an int, of any sign."""
        value, overflow = Signal(shape, reset_less=True), Signal(reset_less=True)
        self._offsets.append(Offset(start, steps, value, overflow))
        return self._offsets[-1]

    def hold(self, value: Any) -> Any:
        """``value`` as it was when the nest started. A struct stays a struct."""
        if isinstance(value, int):
            return value
        held = Signal(value.shape(), reset_less=True)
        self._held.append((held, value))
        return held

    def elaborate(self, platform: object) -> Module:
        m = Module()
        start, step = self.start, self.step
        m.d.comb += start.ready.eq(~step.valid | (step.ready & self._restart))
        with m.If(~step.valid | step.ready):
            m.d.sync += step.valid.eq(transfers(start) | (step.valid & ~self.last))

        self._count(m)
        for offset in self._offsets:
            self._follow(m, offset)
        with m.If(transfers(start)):
            m.d.sync += [held.eq(value) for held, value in self._held]
        return m

    def _update(self, m: Module, registers: _Values, first: _Values, turns: list[_Values]) -> None:
        """Load ``first`` at the start, and ``turns[depth]`` when the loop at that depth turns.

        The registers belong to the innermost of those loops, and rest while one inside it turns.
        """

        def load(values: _Values) -> list[Any]:
            return [register.eq(value) for register, value in zip(registers, values, strict=True)]

        outers, inners = self._loops[: len(turns)], self._loops[len(turns) :]
        moves = self.step.valid & ~self.last & Cat(inner.last for inner in inners).all()
        # Neighbours that load the same share an input of the multiplexer.
        inside_out = reversed(list(zip(outers, turns, strict=True)))
        alike = [list(group) for _, group in groupby(inside_out, lambda pair: id(pair[1]))]
        # The handshakes come late, so they say only whether registers change, and not how.
        with m.If(transfers(self.start) | (self.step.ready & moves)):
            with m.If(self._restart):
                m.d.sync += load(first)
            for group in alike[:-1]:
                with m.Elif(~Cat(loop.last for loop, _ in group).all()):
                    m.d.sync += load(group[0][1])
            with m.Else():
                m.d.sync += load(turns[0])

    def _count(self, m: Module) -> None:
        all_single = inner_single = Value.cast(1)
        ends_nest: list[_Values] = []
        for depth, loop in reversed(list(enumerate(self._loops))):
            single, ending = loop.count <= loop.stride, loop.left <= 2 * loop.stride
            outer_last = Cat(outer.last for outer in self._loops[:depth]).all()
            ends_nest.insert(0, [outer_last & ending & inner_single])
            all_single &= single

            first, rewinds = (loop.count, 1, single), []
            if depth:
                count, single = self.hold(loop.count), self.hold(single)
                inner_single &= single
                rewinds = [(count, 1, single)] * depth
            turn = loop.left - loop.stride, 0, ending
            self._update(m, (loop.left, loop.first, loop.last), first, [*rewinds, turn])
        self._update(m, [self.last], [all_single], ends_nest)

    def _follow(self, m: Module, offset: Offset) -> None:
        # A loop with a step keeps a base: the offset at the start of its current turn. The
        # innermost loop's base is the offset itself. A turn gives its result to all bases inside.
        shape = offset.value.shape()
        results: list[_Values] = []
        outer: _Values = self.hold(offset.start), 0
        for loop in self._loops:
            if loop is self._loops[-1]:
                base, overflow = offset.value, offset.overflow
            elif loop in offset.steps:
                base = Signal(shape, reset_less=True, name="base")
                overflow = Signal(reset_less=True, name="out")
            else:
                results.append(outer)
                continue
            result = outer
            if loop in offset.steps:
                new = base + self.hold(offset.steps[loop])
                sign = Mux(new[shape.width - 1], -1, 0) if shape.signed else 0
                result = new, overflow | (new.shift_right(shape.width) != sign)
            results.append(result)
            outer = base, overflow
            self._update(m, outer, (offset.start, 0), results)
