"""Word-level logic, as a graph in which each distinct operation exists once.

A *node* is one operation, such as an 8-bit addition. A value is a tuple of bits, each of which
names one bit of one node's result, or is the constant 0 or 1. So slicing, joining and extending
values is done on tuples and adds no node: if ``x`` is ``(x0, x1, x2, x3)``, then ``x << 1`` in
four bits is ``(0, x0, x1, x2)``.

Asking twice for the same operation on the same bits gives the same node. That removes common
subexpressions, and two values are equal in every cycle if their tuples are equal.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Bit = int
"""0, 1, or a node's index times ``_BITS_PER_NODE`` plus the bit's position in the node's result."""
Bits = tuple[Bit, ...]
"""A value, lowest bit first."""
_BITS_PER_NODE = 1 << 16
CONSTANTS = 0
"""The index of the node that stands for the constants."""
MACHINE_WORD_BITS = 64
"""The widest value that a simulator keeps in one variable. Most wider logic is cut up."""
MUX = "m"
"""The operator of a multiplexer, whose operands are the fields of :class:`Choice`."""


class Node(NamedTuple):
    """An operation and the width of its result."""

    operator: str
    """As Amaranth's netlist spells it; or the name of an input, a register or a memory to read."""
    width: int
    operands: tuple[Bits, ...] = ()


class Condition(NamedTuple):
    """The test of an ``if``: it passes when ``bit`` has the value ``wanted``."""

    bit: Bit
    wanted: bool


Conditions = tuple[Condition, ...]
"""The tests of nested ``if`` statements, outermost first."""


class Choice(NamedTuple):
    """The inputs of a multiplexer."""

    select: Bit
    if_set: Bits
    if_clear: Bits


def is_constant(bit: Bit) -> bool:
    """Whether a bit is 0 or 1 in every cycle."""
    return bit < 2


def constant(value: int, width: int) -> Bits:
    """The low ``width`` bits of a number."""
    return tuple(value >> position & 1 for position in range(width))


def extend(bits: Bits, width: int, signed: bool = False) -> Bits:
    """The same number in at least ``width`` bits."""
    filler = bits[-1] if signed else 0
    return bits + (filler,) * (width - len(bits))


def _machine_words(*values: Bits) -> Iterator[tuple[Bits, ...]]:
    """Values of one width, side by side, a machine word at a time."""
    for start in range(0, len(values[0]), MACHINE_WORD_BITS):
        yield tuple(value[start : start + MACHINE_WORD_BITS] for value in values)


class Segment(NamedTuple):
    """A part of a value: ``width`` consecutive bits of a node, then ``copies`` of the last."""

    node: int
    low: int
    """The position of the first bit in the node. For ``CONSTANTS``, the number itself."""
    width: int
    copies: int = 0


def segments(bits: Bits) -> Iterator[Segment]:
    """Cut a value into the parts of a Verilog concatenation, lowest first.

    ``(1, 0, x2, x3, x3, x3)`` is the constant 1 in two bits, and then bits 2 and 3 of ``x`` with
    two copies of the last. Such copies come from sign extension.
    """
    start = 0
    while start < len(bits):
        first = bits[start]
        stop = start + 1
        if is_constant(first):
            number = first
            while stop < len(bits) and is_constant(bits[stop]):
                number |= bits[stop] << (stop - start)
                stop += 1
            yield Segment(CONSTANTS, number, stop - start)
        else:
            while stop < len(bits) and bits[stop] == first + stop - start:
                stop += 1
            width = stop - start
            while stop < len(bits) and bits[stop] == bits[stop - 1]:
                stop += 1
            node, low = divmod(first, _BITS_PER_NODE)
            yield Segment(node, low, width, copies=stop - start - width)
        start = stop


class Logic:
    """The graph. In ``nodes``, each node comes after its operands."""

    def __init__(self) -> None:
        self.nodes = [Node("constants", 2)]
        self._results: dict[Node, Bits] = {}
        self._sources: dict[int, frozenset[str]] = {CONSTANTS: frozenset()}

    def node(self, operator: str, width: int, *operands: Bits) -> Bits:
        """The result of an operation, which is added unless it is there already."""
        node = Node(operator, width, operands)
        if node not in self._results:
            first = len(self.nodes) * _BITS_PER_NODE
            self._results[node] = tuple(range(first, first + width))
            self.nodes.append(node)
        return self._results[node]

    def sources(self, bits: Bits) -> frozenset[str]:
        """The names of the inputs and the registers from which ``bits`` are computed."""
        indices = {bit // _BITS_PER_NODE for bit in bits}
        return frozenset().union(*map(self._sources_of, indices))

    def _sources_of(self, index: int) -> frozenset[str]:
        if index not in self._sources:
            operator, _, operands = self.nodes[index]
            found = self.sources(sum(operands, ())) if operands else frozenset([operator])
            self._sources[index] = found
        return self._sources[index]

    def renamed(self, bits: Bits, names: Mapping[str, str]) -> Bits:
        """The same logic as that of ``bits``, but with other ``names`` for some of its sources."""
        moves: dict[int, int] = {}

        def moved(value: Bits) -> Bits:
            for index in dict.fromkeys(bit // _BITS_PER_NODE for bit in value):
                if index not in moves:
                    moves[index] = move(index)
            return tuple(bit + moves[bit // _BITS_PER_NODE] for bit in value)

        def move(index: int) -> int:
            """From the bits of a node to those of its counterpart."""
            if self._sources_of(index).isdisjoint(names):
                return 0
            operator, width, operands = self.nodes[index]
            result = self.node(names.get(operator, operator), width, *map(moved, operands))
            return result[0] - index * _BITS_PER_NODE

        return moved(bits)

    def bitwise(self, operator: str, *operands: Bits) -> Bits:
        """``~``, ``&``, ``|`` or ``^``, with a node for each machine word."""
        result: Bits = ()
        for words in _machine_words(*operands):
            result += self.node(operator, len(words[0]), *words)
        return result

    def shift_right(self, value: Bits, amount: Bits, signed: bool) -> Bits:
        """``value >> amount``.

        Verilator shifts a value of several machine words with a slow loop. If the amount is always
        less than one word, each word of the result depends on only two words of the value::

            (low >> amount) | (high << (64 - amount))

        ``64 - amount`` could be 64, so the second term is written as ``(high << 1) << ~amount``:
        in six bits, ``~amount`` is ``63 - amount``.
        """
        word = MACHINE_WORD_BITS
        if len(value) <= word or 2 ** len(amount) > word:
            return self.node("s>>" if signed else "u>>", len(value), value, amount)
        low = value[:word]
        high = value[word:]
        complement = self.bitwise("~", extend(amount, (word - 1).bit_length()))
        high_doubled = (0, *extend(high, word, signed)[: word - 1])
        from_low = self.node("u>>", word, low, amount)
        from_high = self.node("<<", word, high_doubled, complement)
        return self.bitwise("|", from_low, from_high) + self.shift_right(high, amount, signed)

    def mux(self, select: Bit, if_set: Bits, if_clear: Bits) -> Bits:
        """``if_set`` when ``select`` is 1, else ``if_clear``, with a node for each machine word."""
        if is_constant(select) or if_set == if_clear:
            return if_set if select else if_clear
        if len(if_set) <= MACHINE_WORD_BITS:
            return self.node(MUX, len(if_set), (select,), if_set, if_clear)
        result: Bits = ()
        for words in _machine_words(if_set, if_clear):
            result += self.mux(select, *words)
        return result

    def as_choice(self, bits: Bits) -> Choice | None:
        """The inputs of the multiplexer whose whole result is ``bits``, if there is one."""
        node = self.nodes[bits[0] // _BITS_PER_NODE]
        if node.operator != MUX or self._results[node] != bits:
            return None
        (select,), if_set, if_clear = node.operands
        return Choice(select, if_set, if_clear)

    def terms(self, bit: Bit) -> Bits:
        """The bits whose ``&`` is ``bit``, leftmost first. That may be itself alone."""
        index, position = divmod(bit, _BITS_PER_NODE)
        operator, _, operands = self.nodes[index]
        if operator != "&":
            return (bit,)
        return sum((self.terms(bits[position]) for bits in operands), ())

    def assign(self, old: Bits, conditions: Sequence[Condition], new: Bits) -> Bits:
        """``new`` if all ``conditions`` pass, else ``old``.

        If ``old`` already chooses by the first condition's bit, the assignment goes inside that
        choice, so no bit is tested twice. After ``if a: x = 1``, the value is ``a ? 1 : x``. A
        later ``if a: if b: x = 2`` makes it ``a ? (b ? 2 : 1) : x``.
        """
        if not conditions:
            return new
        (select, wanted), *inner = conditions
        choice = self.as_choice(old)
        if choice is None or choice.select != select:
            choice = Choice(select, old, old)
        if wanted:
            return self.mux(select, self.assign(choice.if_set, inner, new), choice.if_clear)
        return self.mux(select, choice.if_set, self.assign(choice.if_clear, inner, new))

    def split_enable(self, current: Bits, following: Bits) -> tuple[Conditions, Bits]:
        """When a register changes, and to what, given its value now and after the clock edge.

        A multiplexer with the register's own value on one side is an enable. For the register
        ``x``, ``a ? (b ? x : y) : x`` gives the conditions "a, and not b" and the value ``y``.
        """
        choice = self.as_choice(following)
        if choice is None or current not in (choice.if_set, choice.if_clear):
            return (), following
        changes_if_set = choice.if_clear == current
        changed = choice.if_set if changes_if_set else choice.if_clear
        inner, value = self.split_enable(current, changed)
        return (Condition(choice.select, changes_if_set), *inner), value
