import pytest

from systolica.errors import MachineError
from systolica.isa import instructions as isa
from systolica.isa.registers import Counter
from systolica.sim.settings import MAX_CYCLES
from systolica.sim.watchdog import PATIENCE, Watchdog
from tests.configs import TINY
from tests.sim.test_backends import program_of


def watch(*cycles):
    program = program_of(TINY, (isa.ReadWeights, {"depth": 65535, "width": 65535}))
    watchdog = Watchdog(program.image, TINY, MAX_CYCLES)
    for count in cycles:
        watchdog.check(dict.fromkeys(Counter, 0) | {Counter.CYCLES: count})


@pytest.mark.parametrize("cycles", [[0], [5, 6, 6]])
def test_a_machine_that_does_not_start_or_count_is_an_error(cycles):
    watch(*cycles[:-1])
    with pytest.raises(MachineError, match="does not run"):
        watch(*cycles)


def test_operands_with_no_effect_buy_no_patience():
    with pytest.raises(MachineError, match="has stalled"):
        watch(PATIENCE + 1)
