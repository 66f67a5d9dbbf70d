"""Translates Amaranth's netlist into logic, registers, and the updates of those registers.

The translation starts at the outputs and follows their inputs backwards, so what no output depends
on is left out. When it meets a register or a memory, it notes it, and later follows the logic
that feeds it in the same way.

One Amaranth signal often holds many things, such as the members of a struct, which change under
different conditions. So each is cut into *fields*, wherever an assignment to it begins or ends,
and each field is a register of its own. With ``s[0:4].eq(a)`` under one condition and
``s[4:12].eq(b)`` under another, the 12 bits of ``s`` become two registers, each with its enable.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from systolica.gen import amaranth_internals as internals
from systolica.gen.amaranth_internals import Cell, Netlist, net_of, source_of
from systolica.sim.rtl.flat.logic import (
    MACHINE_WORD_BITS,
    MUX,
    Bit,
    Bits,
    Choice,
    Condition,
    Conditions,
    Logic,
    constant,
    extend,
    is_constant,
)

_UNCHANGED_OPERATORS = {"+", "-", "*", "<<", "==", "!=", "u<", "u<=", "u>", "u>=", "r&", "r^"}
"""Those that become one node each. ``u`` is for unsigned, and ``r`` reduces all bits to one."""
RESET_REGISTERS = 16
"""A bit that sets at least this many registers to constants counts as a reset."""


class NoFlatForm(Exception):
    """The design is valid, but holds something that has no flat form. The message names that."""


class Update(NamedTuple):
    """What a clock edge stores in a register, or at an address of a memory."""

    conditions: Conditions
    """Unless all of them pass, nothing is stored."""
    target: str
    value: Bits
    address: Bits | None = None

    def split(self, choice: Choice) -> list["Update"]:
        """An update for each side of ``choice``, which must be what this one stores."""
        sides = {True: choice.if_set, False: choice.if_clear}
        return [
            self._replace(conditions=(*self.conditions, Condition(choice.select, side)), value=bits)
            for side, bits in sides.items()
        ]


class Origin(NamedTuple):
    """Where a register comes from."""

    cell: int
    start: int
    """Of its field in that cell."""
    module: tuple[str, ...]
    """The names of the modules around it, outermost first."""
    line: tuple[str, int] | None
    """Of the Python source."""


class Circuit:
    """A design of one clock, with no instances, divisions or prints, and one writer to a memory.

    Any other raises :class:`NoFlatForm`.
    """

    def __init__(self, netlist: Netlist, clock: str) -> None:
        self.logic = Logic()
        self.inputs: dict[str, int] = {}
        self.registers: dict[str, int] = {}
        """Like ``inputs``, the width for each name."""
        self.origins: dict[str, Origin] = {}
        self.memories: dict[str, Cell] = {}
        self.updates: list[Update] = []
        self.resets: list[list[Update]] = []
        """The updates of each reset. They override ``updates``, and the resets before them."""

        self._cells: Sequence[Cell] = netlist.cells
        self._modules = netlist.modules
        self._bit_of_net: dict[int, Bit] = {0: 0, 1: 1}
        self._conditions_of_net: dict[int, Conditions] = {1: ()}
        self._field_starts: dict[int, list[int]] = {}
        self._write_ports: dict[int, Cell] = {}
        self._current: dict[str, Bits] = {}
        self._following: dict[str, Bits] = {}
        """Each register's value after the clock edge, as ``_current`` is the one before."""
        self._postponed: list[Callable[[], None]] = []

        for name, (first_net, width) in netlist.top.ports_i.items():
            self.inputs[name] = width
            self._bit_of_net.update(enumerate(self.logic.node(name, width), first_net))
        clock_net, _ = netlist.top.ports_i[clock]
        self._check_cells(clock_net)
        self.outputs = {name: self._value(nets) for name, nets in netlist.top.ports_o.items()}
        while self._postponed:
            self._postponed.pop()()
        while self._extract_resets():
            pass
        for name, following in self._following.items():
            conditions, value = self.logic.split_enable(self._current[name], following)
            self.updates.append(Update(conditions, name, value))

    def _check_cells(self, clock_net: int) -> None:
        """Refuse the cells that have no flat form, and note each memory's write port."""
        for cell in self._cells:
            if hasattr(cell, "clk") and (cell.clk != clock_net or cell.clk_edge != "pos"):
                raise NoFlatForm("a second clock")
            if getattr(cell, "arst", 0):
                raise NoFlatForm("an asynchronous reset")
            if hasattr(cell, "format"):
                raise NoFlatForm("a print or an assertion")
            if isinstance(cell, internals.SyncWritePort):
                if cell.memory in self._write_ports:
                    raise NoFlatForm("a memory with a second write port")
                self._write_ports[cell.memory] = cell

    def _extract_resets(self) -> bool:
        """Move one layer of resets out of the registers' logic, and return whether there was one.

        A register with a reset follows ``reset ? 0 : (enable ? y : x)``. The outer multiplexer
        hides the enable, and would be tested once for each of thousands of registers. Without it,
        the enable shows, and a single ``if (reset)`` after all other updates sets them all.
        """
        candidates: dict[Bit, dict[str, Choice]] = defaultdict(dict)
        for name, following in self._following.items():
            choice = self.logic.as_choice(following)
            if choice and all(map(is_constant, choice.if_set)):
                candidates[choice.select][name] = choice
        found = False
        for select, registers in candidates.items():
            if len(registers) < RESET_REGISTERS:
                continue
            found = True
            reset = []
            for name, choice in registers.items():
                reset.append(Update((Condition(select, True),), name, choice.if_set))
                self._following[name] = choice.if_clear
            # A layer that is found later lay further in, so those found before override it.
            self.resets.insert(0, reset)
        return found

    def _value(self, nets: Sequence[int]) -> Bits:
        """Our bits for some of Amaranth's nets. Their cells are translated on first use."""
        for net in nets:
            if net not in self._bit_of_net:
                self._translate(*source_of(net))
        return tuple(self._bit_of_net[net] for net in nets)

    def _bit(self, net: int) -> Bit:
        return self._value([net])[0]

    def _translate(self, index: int, position: int) -> None:
        """Translate a cell; or, if it has fields, the one that holds the bit at ``position``."""
        cell = self._cells[index]
        start = 0
        match cell:
            case internals.Operator():
                operands = [self._value(nets) for nets in cell.inputs]
                bits = self._operator(cell.operator, cell.width, *operands)
            case internals.Part():
                bits = self._part(cell)
            case internals.Matches():
                bits = self._matches(self._value(cell.value), cell.patterns)
            case internals.AssignmentList():
                start, stop = self._field(index, position)
                bits = self._assignments(cell, start, stop)
            case internals.FlipFlop() | internals.SyncReadPort():
                start, stop = self._field(index, position)
                name = f"_r{index}_{start}"
                self.registers[name] = stop - start
                module = self._modules[cell.module_idx].name
                self.origins[name] = Origin(index, start, module, cell.src_loc)
                self._current[name] = bits = self.logic.node(name, stop - start)
                self._postponed.append(partial(self._follow_register, cell, name, start, stop))
            case internals.AsyncReadPort():
                bits = self._memory_word(cell)
            case _:
                raise NoFlatForm(f"a cell of the kind {type(cell).__name__}")
        self._bit_of_net.update(enumerate(bits, net_of(index, start)))

    def _operator(self, operator: str, width: int, *operands: Bits) -> Bits:
        # Verilog has no values of no bits. "All bits are set" is true of one, and the rest see 0.
        empty = (1,) if operator == "r&" else (0,)
        operands = tuple(bits or empty for bits in operands)
        logic = self.logic
        first = operands[0]
        if operator == MUX:
            return logic.mux(first[0], *operands[1:])
        if operator in ("~", "&", "|", "^"):
            return logic.bitwise(operator, *operands)
        if operator in ("u>>", "s>>"):
            return logic.shift_right(first, operands[1], signed=operator == "s>>")
        if operator in ("b", "r|"):
            return self._any(first)
        if operator in ("s<", "s<=", "s>", "s>="):
            # With their sign bits inverted, signed numbers compare as unsigned ones do.
            sign_bit = (0,) * (len(first) - 1) + (1,)
            inverted = [logic.bitwise("^", bits, sign_bit) for bits in operands]
            return logic.node("u" + operator.removeprefix("s"), 1, *inverted)
        if operator not in _UNCHANGED_OPERATORS:
            raise NoFlatForm(f"the operator {operator.lstrip('us')}")
        return logic.node(operator, width, *operands)

    def _any(self, bits: Bits) -> Bits:
        """One bit: whether any of ``bits`` is set."""
        if len(bits) <= 1:
            return bits or (0,)
        return self.logic.node("r|", 1, bits)

    def _part(self, cell: Cell) -> Bits:
        """``bit_select`` or ``word_select``: a shift to the right by the offset times a stride."""
        width = len(cell.offset) + (cell.stride - 1).bit_length()
        offset = extend(self._value(cell.offset), width)
        amount = self.logic.node("*", width, offset, constant(cell.stride, width))
        value = extend(self._value(cell.value), cell.width, cell.value_signed)
        return self.logic.shift_right(value, amount or (0,), cell.value_signed)[: cell.width]

    def _matches(self, value: Bits, patterns: Sequence[str]) -> Bits:
        """Whether ``value`` fits any of some patterns such as ``1-0``, highest bit first."""
        fits: Bits = ()
        for pattern in patterns:
            digits = zip(value, reversed(pattern), strict=True)
            compared = [(bit, int(digit)) for bit, digit in digits if digit != "-"]
            if not compared:
                return (1,)
            bits, wanted = zip(*compared, strict=True)
            fits += bits if wanted == (1,) else self.logic.node("==", 1, bits, wanted)
        return self._any(fits)

    def _assignments(self, cell: Cell, start: int, stop: int) -> Bits:
        """A field of a signal: its default, overridden by each assignment to it in turn."""
        bits = self._value(cell.default[start:stop])
        for assignment in cell.assignments:
            offset = start - assignment.start
            if 0 <= offset < len(assignment.value):
                new = self._value(assignment.value[offset : offset + stop - start])
                bits = self.logic.assign(bits, self._conditions(assignment.cond), new)
        return bits

    def _conditions(self, net: int) -> Conditions:
        """The conditions under which a branch of an ``If`` or a ``Switch`` is taken.

        Amaranth gives each such statement a cell with an output for each branch. A branch is taken
        if the statement is reached, the tests of all earlier branches fail, and its own passes.
        """
        if net not in self._conditions_of_net:
            index, branch = source_of(net)
            statement = self._cells[index]
            *earlier, own = self._value(statement.inputs[: branch + 1])
            reached = self._conditions(statement.en)
            failed = [Condition(bit, False) for bit in earlier]
            self._conditions_of_net[net] = (*reached, *failed, Condition(own, True))
        return self._conditions_of_net[net]

    def _field(self, index: int, position: int) -> tuple[int, int]:
        """The start and the stop of the field of a cell that holds the bit at ``position``."""
        if index not in self._field_starts:
            self._field_starts[index] = self._cut_into_fields(self._cells[index])
        starts = self._field_starts[index]
        following = bisect_right(starts, position)
        return starts[following - 1], starts[following]

    def _cut_into_fields(self, cell: Cell) -> list[int]:
        """Where each field starts, and then the cell's width. None is wider than a machine word."""
        if isinstance(cell, internals.FlipFlop):
            width = len(cell.data)
            # The assignments to a register are in the cell that feeds it.
            feeder, _ = source_of(cell.data[0])
            cell = self._cells[feeder]
        elif isinstance(cell, internals.SyncReadPort):
            width = cell.width
        else:
            width = len(cell.default)
        edges = {0, width}
        for assignment in getattr(cell, "assignments", ()):
            edges.add(min(assignment.start, width))
            edges.add(min(assignment.start + len(assignment.value), width))
        starts: list[int] = []
        for start, stop in pairwise(sorted(edges)):
            starts += range(start, stop, MACHINE_WORD_BITS)
        return [*starts, width]

    def _follow_register(self, cell: Cell, name: str, start: int, stop: int) -> None:
        """Translate the next value of a field of a flip-flop, or of a clocked read port."""
        if isinstance(cell, internals.FlipFlop):
            self._following[name] = self._value(cell.data[start:stop])
            return
        word = self._memory_word(cell)
        if cell.transparent_for:
            # Such a port sees what is written to its address in the same cycle.
            write_port = self._write_ports[cell.memory]
            addresses = self._value(cell.addr), self._value(write_port.addr)
            (same_address,) = self._operator("==", 1, *addresses)
            word = self.logic.mux(same_address, self._written_word(write_port), word)
        enable = self._bit(cell.en)
        self._following[name] = self.logic.mux(enable, word[start:stop], self._current[name])

    def _memory_word(self, port: Cell) -> Bits:
        """The word at a port's address, before the clock edge."""
        name = f"_m{port.memory}"
        memory = self._cells[port.memory]
        if name not in self.memories:
            self.memories[name] = memory
            if write_port := self._write_ports.get(port.memory):
                self._postponed.append(partial(self._follow_write_port, name, write_port))
        return self.logic.node(name, memory.width, self._address(port))

    def _address(self, port: Cell) -> Bits:
        """A port's address. That of a memory of one word has no bits, and becomes 0."""
        return self._value(port.addr) or (0,)

    def _written_word(self, port: Cell) -> Bits:
        """The word at a write port's address, after the clock edge. Each bit has an enable."""
        enables = self._value(port.en)
        new = self._value(port.data)
        old = self._memory_word(port)
        if len(set(enables)) == 1:
            return self.logic.mux(enables[0], new, old)
        differences = self.logic.bitwise("^", old, new)
        return self.logic.bitwise("^", old, self.logic.bitwise("&", differences, enables))

    def _follow_write_port(self, name: str, port: Cell) -> None:
        """Add the update of a memory: it stores a whole word if any of its bits is enabled."""
        enables = tuple(dict.fromkeys(self._value(port.en)))
        value = self._value(port.data) if len(enables) == 1 else self._written_word(port)
        (writing,) = self._any(enables)
        self.updates.append(Update((Condition(writing, True),), name, value, self._address(port)))
