"""Tells a long run from one that will never end, by the core's counters.

A core that works deals instructions, feeds the array or moves bytes, and a counter shows each of
those. If none has moved for ``PATIENCE`` cycles, the core has stalled. The exception is work that
stays on chip, such as a large pool, so the longest of that in the program is added to the patience.
"""

import contextlib
from functools import cached_property

from systolica.errors import Error, MachineError
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import Config
from systolica.isa.registers import Counter

PATIENCE = 20_000
"""Cycles without progress that any program is allowed: many times the slowest memory's latency."""
CYCLES_PER_VALUE = 64
"""More than any unit spends on one value."""
_PROGRESS = (
    Counter.INSTRUCTIONS,
    Counter.ARRAY_ACTIVE,
    Counter.HOST_READ_BYTES,
    Counter.HOST_WRITE_BYTES,
    Counter.WEIGHT_READ_BYTES,
)
_ARRAY_STATES = {
    Counter.WEIGHT_STALL: "waits for weights",
    Counter.WAIT_STALL: "waits for another unit",
    Counter.ARRAY_IDLE: "is idle",
}


class Watchdog:
    """Watches one run of some ``machine_code``."""

    def __init__(self, machine_code: bytes, config: Config, cycle_limit: int) -> None:
        self._machine_code = machine_code
        self._config = config
        self._cycle_limit = cycle_limit
        self._last_progress = dict.fromkeys(Counter, 0)
        self.cycles_left = cycle_limit

    def check(self, counters: dict[Counter, int]) -> None:
        """Raise :class:`MachineError` if the run is past its limit, or has stalled."""
        cycles = counters[Counter.CYCLES]
        before = self._last_progress
        if self.cycles_left == self._cycle_limit - cycles:
            raise MachineError(f"the machine does not run: its count of cycles stays at {cycles}")
        self.cycles_left = self._cycle_limit - cycles
        quiet = cycles - before[Counter.CYCLES]
        # A count that has fallen has wrapped round.
        if self.cycles_left <= 0 or quiet < 0:
            problem = f"no halt within the limit of {self._cycle_limit:,} cycles"
        elif any(counters[counter] != before[counter] for counter in _PROGRESS):
            self._last_progress = counters
            return
        # The first test spares most runs the decoding of their code.
        elif quiet > PATIENCE and quiet > PATIENCE + self._unseen_cycles:
            problem = f"the machine has stalled for {quiet:,} cycles"
        else:
            return
        state = max(_ARRAY_STATES, key=lambda counter: counters[counter] - before[counter])
        index = counters[Counter.INSTRUCTIONS]
        upcoming = f" ({self._code[index].mnemonic})" if index < len(self._code) else ""
        raise MachineError(
            f"{problem}: the controller is at instruction {index}{upcoming}, "
            f"and the matrix unit {_ARRAY_STATES[state]}"
        )

    @cached_property
    def _code(self) -> list[isa.Instruction]:
        """The instructions up to the first illegal one, which the core never passes."""
        code: list[isa.Instruction] = []
        with contextlib.suppress(Error):
            code.extend(encoding.decode(self._machine_code, self._config))
        return code

    @cached_property
    def _unseen_cycles(self) -> int:
        """A bound on the work at hand that moves no counter, because it stays on chip."""
        config = self._config
        values = [0]
        for i in self._code:
            if isinstance(i, isa.Activate):
                values.append(i.channels * i.width * i.height * i.pool_width * i.pool_height)
            elif isinstance(i, isa.ReadWeights) and i.from_buffer:
                values.append(i.tiles_pushed(config) * config.rows * config.cols)
        return CYCLES_PER_VALUE * max(values) * config.queue_depth
