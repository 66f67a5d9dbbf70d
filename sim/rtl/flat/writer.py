"""Writes a circuit as SystemVerilog that computes each value only where it is needed.

Writing an expression returns its text, and may first add statements that the text relies on. For
``if (a) x <= (b ? p + p : 0)``, where ``p`` is ``m * n``, the product has two uses, both under
``a`` and ``b``. So it gets a variable there, and the multiplexer around it becomes an ``if``::

    if (a) begin
        if (b) begin _v0 = m * n; _v1 = _v0 + _v0; end
        else begin _v1 = 0; end
        x <= _v1;
    end

In the text, ``_r`` names a register, ``_m`` a memory, ``_v`` such a variable, and ``_w`` a *wire*:
a variable whose uses have no condition in common, and which is computed in every cycle.

``_a`` is an array of registers, which a loop with the counter ``_i`` goes through. Verilator is
slow at ``<=`` in a loop. So updates store into a second array with ``=``, and the clock edge ends
by copying that one into the first.

Verilog widens an operation to suit the expression around it, except inside a concatenation. So
every operation is written within braces, and has the width of its operands.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from systolica.sim.rtl.flat.branches import branched
from systolica.sim.rtl.flat.circuit import Circuit, Update
from systolica.sim.rtl.flat.logic import CONSTANTS, MUX, Bit, Bits, Condition, Segment, segments
from systolica.sim.rtl.flat.loops import Loops
from systolica.sim.rtl.flat.schedule import Block, schedule
from systolica.sim.rtl.flat.usage import Usage

_SELDOM = '$write("");'
"""Does nothing. But Verilator takes a branch that prints for an unlikely one, as most enables are.
The C++ compiler then moves it aside, so the code of a usual cycle lies close together."""


@dataclass
class _Body:
    """The statements between a ``begin`` and its ``end``, as far as they are written."""

    lines: list[str] = field(default_factory=list)
    variables: dict[int, str] = field(default_factory=dict)
    """The variable of each node that these statements have computed."""


_Nesting = list[_Body]
"""The bodies that are open: that of the block, and one for each ``if`` around this place."""


class Writer:
    """Writes one circuit."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit
        self._loops = Loops(circuit)
        circuit.updates = branched(circuit.logic, circuit.updates)
        self._usage = Usage(circuit)
        self._variable_widths: dict[str, int] = {}
        self._reads: list[str] = []
        """The names that the block being written has read so far."""
        self._locals: list[str] = []
        """Its variables and its loops' counters."""

    def module(self, name: str, clock: str) -> str:
        """The text of the whole design."""
        circuit = self._circuit
        wires = self._wires()
        outputs = [self._output(port, bits) for port, bits in circuit.outputs.items()]
        updates = [self._updates(group) for group in _grouped_by_enable(circuit.updates)]
        resets = [self._updates(group) for group in circuit.resets]
        combinational, clocked = schedule(wires, outputs, updates, resets)

        lines = self._declarations(name)
        for block in combinational:
            lines += _begin_end("always_comb", block.lines)
        at_edge = [line for block in clocked for line in block.lines]
        for array, registers in self._loops.arrays.items():
            copy = f"{array}[_i] = {_next(array)}[_i];"
            at_edge += _begin_end(_for("_i", len(registers)), [copy])
        lines += _begin_end(f"always @(posedge {clock})", at_edge)
        return "\n".join([*lines, "endmodule\n"])

    def _declarations(self, name: str) -> list[str]:
        circuit = self._circuit
        ports = [f"input [{width - 1}:0] {port}" for port, width in circuit.inputs.items()]
        ports += [
            f"output reg [{len(bits) - 1}:0] {port}" for port, bits in circuit.outputs.items()
        ]
        lines = [f"module {name}({', '.join(ports)});"]
        for variable, width in (circuit.registers | self._variable_widths).items():
            if not self._loops.place(variable):
                lines.append(f"reg [{width - 1}:0] {variable};")
        for array, registers in self._loops.arrays.items():
            width = circuit.registers[registers[0]]
            # Verilator checks no index into an array whose length is a power of two.
            length = 1 << (len(registers) - 1).bit_length()
            lines += [f"reg [{width - 1}:0] {each} [{length}];" for each in (array, _next(array))]
        counters = [loop.counter for loop in self._loops.of_condition.values()]
        lines += [f"int unsigned {counter};" for counter in ["_i", *counters]]
        for variable, memory in circuit.memories.items():
            lines.append(f"reg [{memory.width - 1}:0] {variable} [0:{memory.depth - 1}];")
            if any(memory.init):
                contents = [
                    f"{variable}[{address}] = {memory.width}'h{word:x};"
                    for address, word in enumerate(memory.init)
                ]
                lines += _begin_end("initial", contents)
        return lines

    def _wires(self) -> dict[str, Block]:
        """A block for each wire, by its name."""
        wires = {}
        for index, scope in sorted(self._usage.scopes.items()):
            if not scope and self._usage.needs_variable(index):
                wire = _wire_name(index)
                self._variable_widths[wire] = self._usage.widths[index]
                body = _Body()
                value = self._operation(index, [body])
                wires[wire] = self._finish_block([*body.lines, f"{wire} = {value};"])
        return wires

    def _output(self, port: str, bits: Bits) -> Block:
        body = _Body()
        value = self._value(bits, [body])
        return self._finish_block([*body.lines, f"{port} = {value};"])

    def _updates(self, updates: Sequence[Update]) -> Block:
        body = _Body()
        self._write_updates(updates, [body])
        return self._finish_block(body.lines, writes=[update.target for update in updates])

    def _finish_block(self, lines: list[str], writes: Sequence[str] = ()) -> Block:
        # Verilator makes a variable local, which spares storing it, if it is first set outside any
        # `if`. The C++ compiler then drops these zeros.
        zeros = [f"{name} = 0;" for name in self._locals]
        block = Block(zeros + lines, self._reads, writes)
        self._reads = []
        self._locals = []
        return block

    def _write_updates(self, updates: Sequence[Update], nesting: _Nesting) -> None:
        """Write updates whose first conditions are those of the ``if`` statements that are open.

        Those with no more conditions go here. The others go into an ``if`` for their next one.
        """
        depth = len(nesting) - 1
        lines = nesting[-1].lines
        deeper: dict[Condition, list[Update]] = defaultdict(list)
        for update in updates:
            if len(update.conditions) > depth:
                deeper[update.conditions[depth]].append(update)
                continue
            target = self._name(update.target)
            if update.address:
                target += f"[{self._value(update.address, nesting)}]"
            value = self._value(update.value, nesting)
            in_array = target.partition("[")[0] in self._loops.arrays
            lines.append(f"{_next(target)} = {value};" if in_array else f"{target} <= {value};")
        for condition, group in deeper.items():
            body = _Body()
            if condition.wanted and condition not in self._loops.of_condition:
                body.lines.append(_SELDOM)
            self._write_updates(group, [*nesting, body])
            lines += _begin_end(self._head(condition, nesting), body.lines)

    def _head(self, condition: Condition, nesting: _Nesting) -> str:
        """The start of an ``if`` statement, or of a loop."""
        if loop := self._loops.of_condition.get(condition):
            self._locals.append(loop.counter)
            return _for(*loop)
        test = self._value((condition.bit,), nesting)
        return f"if ({test})" if condition.wanted else f"if (!{test})"

    def _name(self, register: str) -> str:
        place = self._loops.place(register)
        return f"{place.array}[{place.number}]" if place else register

    def _value(self, bits: Bits, nesting: _Nesting) -> str:
        """An unsigned expression of exactly these bits."""
        parts = [self._segment(segment, nesting) for segment in segments(bits)]
        return parts[0] if len(parts) == 1 else _braces(", ".join(reversed(parts)))

    def _segment(self, segment: Segment, nesting: _Nesting) -> str:
        node, low, width, copies = segment
        if node == CONSTANTS:
            return f"{width}'h{low:x}"
        text = self._node(node, nesting)
        if width < self._usage.widths[node]:
            text += f"[{low + width - 1}:{low}]"
        if not copies:
            return text
        total = width + copies
        if width == 1:
            return _braces(f"{total}{_braces(text)}")
        # Sign extension that names the value only once: flip the sign bit, then subtract it.
        # From four bits to eight, 0b1110 becomes (0x0E ^ 0x08) - 0x08 = 0xFE.
        sign_bit = f"{total}'h{1 << (width - 1):x}"
        padded = _braces(f"{copies}'h0, {text}")
        return _braces(f"({padded} ^ {sign_bit}) - {sign_bit}")

    def _node(self, index: int, nesting: _Nesting) -> str:
        """A node's result: the operation itself, or the variable that holds it."""
        if not self._usage.needs_variable(index):
            return self._operation(index, nesting)
        depth = len(self._usage.scopes[index])
        if depth == 0:
            self._reads.append(_wire_name(index))
            return _wire_name(index)
        # The first use computes it, in the body that is around all of its uses.
        body = nesting[depth]
        if index not in body.variables:
            value = self._operation(index, nesting[: depth + 1])
            body.variables[index] = self._new_variable(index)
            body.lines.append(f"{body.variables[index]} = {value};")
        return body.variables[index]

    def _new_variable(self, index: int) -> str:
        name = f"_v{len(self._variable_widths)}"
        self._variable_widths[name] = self._usage.widths[index]
        self._locals.append(name)
        return name

    def _operation(self, index: int, nesting: _Nesting) -> str:
        operator = self._circuit.logic.nodes[index].operator
        operands = self._usage.operands(index)
        if not operands:  # An input or a register.
            self._reads.append(operator)
            return self._name(operator)
        if operator in self._circuit.memories:
            self._reads.append(operator)
            return f"{operator}[{self._value(operands[0], nesting)}]"
        if chosen := self._usage.foregone(index):
            return _braces(self._value(chosen, nesting))
        if operator == MUX:
            return self._mux(index, nesting)
        first = self._value(operands[0], nesting)
        if len(operands) == 1:
            return _braces(operator.removeprefix("r") + first)
        second = self._value(operands[1], nesting)
        if operator == "s>>":
            return _braces(f"$signed({first}) >>> {second}")
        return _braces(f"{first} {operator.removeprefix('u')} {second}")

    def _mux(self, index: int, nesting: _Nesting) -> str:
        """``? :`` if both values are plain expressions, else an ``if`` that sets a variable."""
        select, if_set, if_clear = self._usage.operands(index)
        test = self._value(select, nesting)
        then_body = _Body()
        then_value = self._value(if_set, [*nesting, then_body])
        else_body = _Body()
        else_value = self._value(if_clear, [*nesting, else_body])
        if not then_body.lines and not else_body.lines:
            return _braces(f"{test} ? {then_value} : {else_value}")
        result = self._new_variable(index)
        lines = nesting[-1].lines
        lines += _begin_end(f"if ({test})", [*then_body.lines, f"{result} = {then_value};"])
        lines += _begin_end("else", [*else_body.lines, f"{result} = {else_value};"])
        return result


def _grouped_by_enable(updates: Sequence[Update]) -> list[list[Update]]:
    """Updates that first test the same bit share a block, so one test skips them all."""
    groups: dict[Bit | str, list[Update]] = defaultdict(list)
    for update in updates:
        key = update.conditions[0].bit if update.conditions else update.target
        groups[key].append(update)
    return list(groups.values())


def _wire_name(index: int) -> str:
    return f"_w{index}"


def _next(array: str) -> str:
    """The array, or the element, that holds the values for after the clock edge."""
    return f"_next{array}"


def _for(counter: str, turns: int) -> str:
    return f"/*verilator unroll_disable*/ for ({counter} = 0; {counter} < {turns}; {counter}++)"


def _braces(text: str) -> str:
    return "{" + text + "}"


def _begin_end(head: str, lines: list[str]) -> list[str]:
    return [f"{head} begin", *lines, "end"]
