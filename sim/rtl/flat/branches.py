"""Gives updates the tests that they have in common, so that one ``if`` decides for all of them.

A test is shared in two ways. Enables may begin with the same term, and values may be chosen by
the same select::

    if (a & b) x <= p;               if (a) begin
    if (a & c) y <= q;                   if (b) x <= p;
                                         if (c) y <= q;
                                     end

    u <= s ? p + q : 0;              if (s) begin u <= p + q; v <= p - q; end
    v <= s ? p - q : 0;              if (!s) begin u <= 0; v <= 0; end

Each test is a branch for the processor, and a large block is harder to order. So neither is done
for just a few updates.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from systolica.sim.rtl.flat.circuit import Update
from systolica.sim.rtl.flat.logic import Condition, Logic

FEWEST_ENABLES = 3
FEWEST_CHOICES = 6


def branched(logic: Logic, updates: list[Update], depth: int = 0) -> list[Update]:
    """Updates that do the same as these, whose first ``depth`` conditions are alike."""
    result: list[Update] = []
    deeper: list[Update] = []
    for update in _share_selects(logic, updates, depth):
        (deeper if len(update.conditions) > depth else result).append(update)
    groups: dict[Condition, list[Update]] = defaultdict(list)
    for update in _share_terms(logic, deeper, depth):
        groups[update.conditions[depth]].append(update)
    for group in groups.values():
        result += branched(logic, group, depth + 1)
    return result


def _share_selects(logic: Logic, updates: list[Update], depth: int) -> Iterator[Update]:
    """Turn a choice into two updates, if many others choose by its select or test it next."""
    choices = [None if u.conditions[depth:] else logic.as_choice(u.value) for u in updates]
    tests = Counter(choice.select for choice in choices if choice)
    tests.update(update.conditions[depth].bit for update in updates if update.conditions[depth:])
    for update, choice in zip(updates, choices, strict=True):
        if choice and not update.address and tests[choice.select] >= FEWEST_CHOICES:
            yield from update.split(choice)
        else:
            yield update


def _share_terms(logic: Logic, updates: list[Update], depth: int) -> Iterator[Update]:
    """Test the first term of a condition by itself, if several conditions begin with that term."""
    conditions = dict.fromkeys(update.conditions[depth] for update in updates)
    terms = {condition: logic.terms(condition.bit) for condition in conditions if condition.wanted}
    terms = {condition: bits for condition, bits in terms.items() if len(bits) > 1}
    firsts = Counter(bits[0] for bits in terms.values())
    for update in updates:
        bits = terms.get(update.conditions[depth])
        if not bits or firsts[bits[0]] < FEWEST_ENABLES:
            yield update
            continue
        rest = bits[1:2]
        for bit in bits[2:]:
            rest = logic.bitwise("&", rest, (bit,))
        both = Condition(bits[0], True), Condition(rest[0], True)
        outer = update.conditions[:depth]
        inner = update.conditions[depth + 1 :]
        yield update._replace(conditions=(*outer, *both, *inner))
