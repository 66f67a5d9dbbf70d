"""Finds where each node of a circuit is used: how often, under which conditions, and which bits.

That decides where the writer computes it. Take these updates::

    if (a) begin
        if (b) x <= p + 1;
        if (c) y <= p + q;
    end
    if (d) z <= q;

``p + 1`` has one use, so it is written out in place. ``p`` has two, so it needs a variable. Both
lie within ``if (a)``, which is therefore its *scope*: it is computed there, only when ``a`` is
set. The uses of ``q`` have no condition in common, so it is computed in every cycle.

A multiplexer counts as an ``if``, since each of its two values is needed only when it is chosen.
"""

from itertools import chain

from systolica.sim.rtl.flat.circuit import Circuit
from systolica.sim.rtl.flat.logic import CONSTANTS, MUX, Bits, Condition, Conditions, segments

_NARROWABLE = {"~", "&", "|", "^", "+", "-", "*", MUX}
"""The operators whose low bits depend only on the low bits of their operands. If no one uses the
high bits of such a result, the whole operation can be narrower."""


class Usage:
    """The uses of all nodes, traced from the outputs and the updates back to the sources."""

    def __init__(self, circuit: Circuit) -> None:
        self._nodes = circuit.logic.nodes
        self.widths = [0 if node.operator in _NARROWABLE else node.width for node in self._nodes]
        """How many bits of each node must be computed."""
        self.scopes: dict[int, Conditions] = {}
        """For each node that is used, the conditions that all its uses have in common."""
        self._use_counts = [0] * len(self._nodes)

        for bits in circuit.outputs.values():
            self._use(bits, ())
        updates = [*circuit.updates, *chain.from_iterable(circuit.resets)]
        # Updates share their `if` statements, so each distinct one uses its bit once.
        if_statements = {
            update.conditions[: depth + 1]
            for update in updates
            for depth in range(len(update.conditions))
        }
        for conditions in if_statements:
            self._use((conditions[-1].bit,), conditions[:-1])
        for update in updates:
            self._use(update.value, update.conditions)
            self._use(update.address or (), update.conditions)
        # Users come after their operands, so in this order all uses of a node are known in time.
        for index in reversed(range(len(self._nodes))):
            if self._use_counts[index]:
                self._use_operands(index)

    def operands(self, index: int) -> list[Bits]:
        """A node's operands, without the high bits that it does not need."""
        node = self._nodes[index]
        if node.operator not in _NARROWABLE:
            return list(node.operands)
        return [bits[: self.widths[index]] for bits in node.operands]

    def needs_variable(self, index: int) -> bool:
        """Whether a node is an operation with several uses. Inputs and registers have names."""
        return self._use_counts[index] > 1 and bool(self._nodes[index].operands)

    def foregone(self, index: int) -> Bits | None:
        """The value of a multiplexer whose scope has tested its select already."""
        if self._nodes[index].operator == MUX:
            (select,), if_set, if_clear = self.operands(index)
            for bit, wanted in self.scopes[index]:
                if bit == select:
                    return if_set if wanted else if_clear
        return None

    def _use_operands(self, index: int) -> None:
        scope = self.scopes[index]
        if chosen := self.foregone(index):
            self._use(chosen, scope)
        elif self._nodes[index].operator == MUX:
            select, if_set, if_clear = self.operands(index)
            self._use(select, scope)
            self._use(if_set, (*scope, Condition(select[0], True)))
            self._use(if_clear, (*scope, Condition(select[0], False)))
        else:
            for bits in self.operands(index):
                self._use(bits, scope)

    def _use(self, bits: Bits, scope: Conditions) -> None:
        for node, low, width, _ in segments(bits):
            if node != CONSTANTS:
                self._use_counts[node] += 1
                self.widths[node] = max(self.widths[node], low + width)
                self.scopes[node] = _common_prefix(scope, self.scopes.get(node, scope))


def _common_prefix(first: Conditions, second: Conditions) -> Conditions:
    for depth, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return first[:depth]
    return min(first, second, key=len)
