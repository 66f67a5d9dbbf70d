"""A circuit as SystemVerilog that computes each value once, and only when it is needed.

A node with one use stands where it is used. One with several gets a variable, which is set inside
the innermost ``if`` that encloses them all, or is a wire if there is none.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from systolica.gen.flat.circuit import Circuit, Update
from systolica.gen.flat.logic import PLACE_BITS, Bits, Test

Scope = tuple[Test, ...]
_NARROWABLE = {"~", "&", "|", "^", "+", "-", "*", "m"}
"""The operators whose low bits depend on their operands' low bits alone."""


class _Run(NamedTuple):
    """Consecutive bits of a node, and then ``copies`` of the last. Node 0's are ``low`` itself."""

    node: int
    low: int
    width: int
    copies: int = 0


def _runs(bits: Bits) -> Iterator[_Run]:
    start = 0
    while start < len(bits):
        first, stop = bits[start], start + 1
        if first < 2:
            while stop < len(bits) and bits[stop] < 2:
                first |= bits[stop] << (stop - start)
                stop += 1
            yield _Run(0, first, stop - start)
        else:
            while stop < len(bits) and bits[stop] == first + stop - start:
                stop += 1
            width = stop - start
            while stop < len(bits) and bits[stop] == bits[stop - 1]:
                stop += 1
            yield _Run(*divmod(first, 1 << PLACE_BITS), width, stop - start - width)
        start = stop


@dataclass
class _Branch:
    """The statements of a branch so far, and the nodes that they have put into variables."""

    lines: list[str] = field(default_factory=list)
    variables: dict[int, str] = field(default_factory=dict)


class Writer:
    """Finds where each node is needed, and how many of its bits. Then :meth:`module` writes."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._nodes = circuit, circuit.logic.nodes
        self._uses, self._widths = [0] * len(self._nodes), [0] * len(self._nodes)
        self._scopes: dict[int, Scope] = {}
        self._variables: dict[str, int] = {}
        for bits in circuit.outputs.values():
            self._use(bits, ())
        guards = {each.tests[: n + 1] for each in circuit.updates for n in range(len(each.tests))}
        for guard in guards:
            self._use((guard[-1][0],), guard[:-1])
        for update in circuit.updates:
            self._use(update.value, update.tests)
            self._use(update.address or (), update.tests)
        for index in reversed(range(1, len(self._nodes))):
            if self._uses[index] and self._nodes[index].operands:
                operands, scope = self._operands(index), self._scopes[index]
                for place, bits in enumerate(operands):
                    is_arm = place and self._nodes[index].operator == "m"
                    self._use(bits, (*scope, (operands[0][0], place == 1)) if is_arm else scope)
            else:
                self._widths[index] = self._nodes[index].width

    def _use(self, bits: Bits, scope: Scope) -> None:
        for node, low, width, _ in _runs(bits):
            if node:
                self._uses[node] += 1
                narrow = self._nodes[node].operator in _NARROWABLE
                needed = low + width if narrow else self._nodes[node].width
                self._widths[node] = max(self._widths[node], needed)
                pairs = zip(scope, self._scopes.get(node, scope), strict=False)
                self._scopes[node] = tuple(a for a, _ in takewhile(lambda p: p[0] == p[1], pairs))

    def _operands(self, index: int) -> list[Bits]:
        node = self._nodes[index]
        width = self._widths[index] if node.operator in _NARROWABLE else None
        return [bits[:width] for bits in node.operands]

    def module(self, name: str, clock: str) -> str:
        """The text of the whole design."""
        circuit, body = self._circuit, []
        for index, scope in sorted(self._scopes.items()):
            if self._is_shared(index) and not scope:
                branch, self._variables[f"_w{index}"] = _Branch(), self._widths[index]
                value = self._expression(index, [branch])
                body += _process("always_comb", [*branch.lines, f"_w{index} = {value};"])
        for port, bits in circuit.outputs.items():
            value = self._value(bits, [branch := _Branch()])
            body += _process("always_comb", [*branch.lines, f"{port} = {value};"])
        # The registers of one enable share a process, so one test passes over them all.
        processes = defaultdict(list)
        for update in circuit.updates:
            processes[update.tests[:1] or update.target].append(update)
        for updates in processes.values():
            self._store(updates, [branch := _Branch()])
            body += _process(f"always @(posedge {clock})", branch.lines)

        ports = [f"input [{width - 1}:0] {port}" for port, width in circuit.inputs.items()]
        ports += [f"output reg [{len(bits) - 1}:0] {p}" for p, bits in circuit.outputs.items()]
        head = [f"module {name}({', '.join(ports)});"]
        for variable, width in (circuit.registers | self._variables).items():
            head.append(f"reg [{width - 1}:0] {variable};")
        for variable, memory in circuit.memories.items():
            head.append(f"reg [{memory.width - 1}:0] {variable} [0:{memory.depth - 1}];")
            if any(memory.init):
                cells = enumerate(memory.init)
                lines = [f"{variable}[{n}] = {memory.width}'h{word:x};" for n, word in cells]
                head += _process("initial", lines)
        return "\n".join([*head, *body, "endmodule\n"])

    def _store(self, updates: Sequence[Update], branches: list[_Branch]) -> None:
        depth, lines, inner = len(branches) - 1, branches[-1].lines, defaultdict(list)
        for tests, target, value, address in updates:
            if len(tests) > depth:
                inner[tests[depth]].append(Update(tests, target, value, address))
            else:
                place = f"[{self._value(address, branches)}]" if address else ""
                lines.append(f"{target}{place} <= {self._value(value, branches)};")
        for (select, wanted), guarded in inner.items():
            self._store(guarded, [*branches, branch := _Branch()])
            test = self._value((select,), branches)
            lines += _process(f"if ({'' if wanted else '!'}{test})", branch.lines)

    def _value(self, bits: Bits, branches: list[_Branch]) -> str:
        """An unsigned expression that has its own width, whatever stands around it."""
        parts = []
        for node, low, width, copies in _runs(bits):
            if not node:
                parts.append(f"{width}'h{low:x}")
                continue
            text, total = self._node(node, branches), width + copies
            if width < self._widths[node]:
                text += f"[{low + width - 1}:{low}]"
            if copies and width == 1:
                text = f"{{{total}{{{text}}}}}"
            elif copies:
                sign = f"{total}'h{1 << width - 1:x}"
                text = f"{{({{{copies}'h0, {text}}} ^ {sign}) - {sign}}}"
            parts.append(text)
        return parts[0] if len(parts) == 1 else f"{{{', '.join(reversed(parts))}}}"

    def _is_shared(self, index: int) -> bool:
        return self._uses[index] > 1 and bool(self._nodes[index].operands)

    def _node(self, index: int, branches: list[_Branch]) -> str:
        if not self._is_shared(index):
            return self._expression(index, branches)
        if not (depth := len(self._scopes[index])):
            return f"_w{index}"
        home = branches[depth]
        if index not in home.variables:
            value = self._expression(index, branches[: depth + 1])
            home.variables[index] = self._variable(index)
            home.lines.append(f"{home.variables[index]} = {value};")
        return home.variables[index]

    def _variable(self, index: int) -> str:
        name = f"_v{len(self._variables)}"
        self._variables[name] = self._widths[index]
        return name

    def _expression(self, index: int, branches: list[_Branch]) -> str:
        operator, operands = self._nodes[index].operator, self._operands(index)
        if not operands:
            return operator
        first = self._value(operands[0], branches)
        if operator in self._circuit.memories:
            return f"{operator}[{first}]"
        if len(operands) == 1:
            return f"{{{operator.removeprefix('r')}{first}}}"
        if operator == "m":
            arms = _Branch(), _Branch()
            high, low = (self._value(operands[n + 1], [*branches, arms[n]]) for n in range(2))
            if not arms[0].lines and not arms[1].lines:
                return f"{{{first} ? {high} : {low}}}"
            result = self._variable(index)
            branches[-1].lines += _process(f"if ({first})", [*arms[0].lines, f"{result} = {high};"])
            branches[-1].lines += _process("else", [*arms[1].lines, f"{result} = {low};"])
            return result
        second = self._value(operands[1], branches)
        if operator == "s>>":
            return f"{{$signed({first}) >>> {second}}}"
        if operator.startswith("s"):
            return f"{{$signed({first}) {operator[1:]} $signed({second})}}"
        return f"{{{first} {operator.removeprefix('u')} {second}}}"


def _process(head: str, lines: list[str]) -> list[str]:
    return [f"{head} begin", *lines, "end"]
