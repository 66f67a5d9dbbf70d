"""Rolls repeated logic, such as that of the lanes and the cells, into loops over arrays.

Written out for each lane, a cycle's code is far larger than a processor's cache of instructions,
and fetching it takes longer than running it. A loop is fetched once, and the C++ compiler can often
run several of its turns with one vector instruction.

Registers that come from one line of the source form a *family*, in which each has a place. To find
the loops, each update names what it reads by the distance from its own place::

    p1 <= x1 * w1 + c        p[i] <= x[i] * w[i] + c
    p2 <= x2 * w2 + c        p[i] <= x[i] * w[i] + c
    p3 <= x2 * w3 + c        p[i] <= x[i - 1] * w[i] + c

Many of them read ``c``, so it keeps its name. Neighbours that now have the very same logic are the
turns of a loop: here the first two. The families only guide that search. Logic that differs in any
way is never merged, so a poor family costs speed and nothing else.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from typing import NamedTuple

from systolica.sim.rtl.flat.circuit import Circuit, Update
from systolica.sim.rtl.flat.logic import Bits, Condition, Conditions

FEWEST_TURNS = 8


class Place(NamedTuple):
    """Where a register stands in its family."""

    array: str
    number: int


class Loop(NamedTuple):
    """A ``for`` statement, whose ``counter`` goes from 0 up to ``turns``."""

    counter: str
    turns: int


class Loops:
    """Replaces runs of a circuit's updates with one update each, in a loop.

    Among an update's conditions, a loop stands as the bit of its counter.
    """

    def __init__(self, circuit: Circuit) -> None:
        self.arrays: dict[str, list[str]] = {}
        """The families that a loop reads or writes."""
        self.of_condition: dict[Condition, Loop] = {}

        self._logic = circuit.logic
        self._families = _families(circuit)
        self._places = {
            register: Place(array, number)
            for array, family in self._families.items()
            for number, register in enumerate(family)
        }
        self._loops: dict[tuple[Conditions, int], Condition] = {}

        singles = {u.target: u for u in circuit.updates if u.target in self._places}
        rolled = []
        for family in self._families.values():
            for run, own in self._runs([singles[register] for register in family]):
                rolled += self._roll(run, own)
                for update in run:
                    del singles[update.target]
        others = [u for u in circuit.updates if u.target in singles or u.target not in self._places]
        circuit.updates = others + rolled

    def place(self, register: str) -> Place | None:
        """Where a register is kept, if that is in an array."""
        place = self._places.get(register)
        return place if place and place.array in self.arrays else None

    def _runs(self, updates: list[Update]) -> Iterator[tuple[list[Update], set[str]]]:
        """Long runs of like updates in a family, each with the registers that few of it read."""
        if len(updates) < FEWEST_TURNS:
            return
        readers = Counter(name for update in updates for name in self._sources(update))
        own = {name for name, n in readers.items() if n < FEWEST_TURNS and name in self._places}

        def relative(update: Update) -> Hashable:
            origin = self._places[update.target].number
            moved = self._renamed(update, own, lambda at: f"{at.array}[{at.number - origin:+}]")
            return moved.conditions, moved.value

        for _, alike in groupby(updates, relative):
            if len(run := list(alike)) >= FEWEST_TURNS:
                yield run, own

    def _roll(self, run: list[Update], own: set[str]) -> list[Update]:
        """The updates that stand for ``run``. Tests that all its turns share stay outside."""
        first = run[0]
        target = self._places[first.target]
        branches = [first]
        choice = self._logic.as_choice(first.value)
        if choice and own.isdisjoint(self._logic.sources((choice.select,))):
            branches = first.split(choice)
        rolled = []
        for branch in branches:
            outside: Conditions = ()
            for condition in branch.conditions:
                if not own.isdisjoint(self._logic.sources((condition.bit,))):
                    break
                outside += (condition,)
            loop = self._loop(outside, len(run))

            def element(place: Place, counter: str = self.of_condition[loop].counter) -> str:
                self.arrays[place.array] = self._families[place.array]
                return f"{place.array}[{counter} + {place.number}]"

            turn = self._renamed(branch, own, element)
            conditions = (*outside, loop, *turn.conditions[len(outside) :])
            rolled.append(Update(conditions, element(target), turn.value))
        return rolled

    def _loop(self, outside: Conditions, turns: int) -> Condition:
        """Runs of one length under the same conditions share a loop, and so their common logic."""
        if (outside, turns) not in self._loops:
            counter = f"_i{len(self._loops)}"
            (bit,) = self._logic.node(counter, 1)
            self._loops[outside, turns] = Condition(bit, True)
            self.of_condition[Condition(bit, True)] = Loop(counter, turns)
        return self._loops[outside, turns]

    def _sources(self, update: Update) -> frozenset[str]:
        return self._logic.sources(_inputs(update))

    def _renamed(self, update: Update, own: set[str], name: Callable[[Place], str]) -> Update:
        """``update``, reading ``name(place)`` instead of each register in ``own``."""
        names = {old: name(self._places[old]) for old in sorted(own & self._sources(update))}
        bits = self._logic.renamed(_inputs(update), names)
        tests = zip(bits, update.conditions, strict=False)
        conditions = tuple(Condition(bit, condition.wanted) for bit, condition in tests)
        return Update(conditions, update.target, bits[len(conditions) :])


def _inputs(update: Update) -> Bits:
    """The bits that an update tests, and then those that it stores."""
    return tuple(condition.bit for condition in update.conditions) + update.value


def _families(circuit: Circuit) -> dict[str, list[str]]:
    """The registers of one width, line and kind of module, by the name that their array would have.

    A line may make several registers in a module. Then the first of every module come first.
    Arrays change with ``=`` and not ``<=``, so another module could see them change too soon. Hence
    what leads to an output is in no family.
    """
    shown = circuit.logic.sources(sum(circuit.outputs.values(), ()))
    kinds: dict[Hashable, list[tuple[int, list[int], str]]] = defaultdict(list)
    earlier: Counter[Hashable] = Counter()
    for register, origin in sorted(circuit.origins.items(), key=lambda item: item[1]):
        if register in shown:
            continue
        kind = re.sub(r"\d+", "", "/".join(origin.module)), origin.line, circuit.registers[register]
        # The innermost numbers count first, which puts a grid's cells row by row.
        numbers = [int(n) for name in reversed(origin.module) for n in re.findall(r"\d+", name)]
        kinds[kind].append((earlier[kind, origin.module], numbers, register))
        earlier[kind, origin.module] += 1
    return {
        f"_a{index}": [register for *_, register in sorted(members)]
        for index, members in enumerate(kinds.values())
    }
