from collections import defaultdict

import numpy as np
import pytest

from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.config import KIB, PRESETS, Config
from systolica.sim.golden.model import GoldenBackend, Machine
from systolica.sim.random_programs import random_config, random_program


def test_a_seed_gives_one_program():
    def program(seed):
        rng = np.random.default_rng(seed)
        return random_program(rng, random_config(rng), 20)

    assert program(1) == program(1) != program(2)


@pytest.mark.parametrize("seed", range(30))
def test_programs_run_and_do_not_depend_on_power_up_contents(seed):
    config = [*PRESETS.values()][seed] if seed < len(PRESETS) else random_config(seed)
    program = random_program(seed, config, 60)
    (step,), memory = program.steps, program.memory()
    GoldenBackend().run(program, step, memory)
    dirty = Machine(config, program.memory(), program.weights)
    dirty.buffer[:], dirty.accumulators[:], dirty.table[:] = 0xA5, 0x5A5A5A5A, 0x33
    for instruction in program.instructions(step):
        dirty.execute(instruction)
    assert np.array_equal(dirty.host, memory)
    assert memory[step.start :].tobytes() == program.image[step.start :]


def test_programs_cover_every_instruction_operand_and_named_value():
    seen, config = defaultdict(set), PRESETS["default"]
    for seed in range(10):
        program = random_program(seed, config, 150)
        for i in program.instructions(program.steps[0]):
            for name in ("waits", *encoding.operands(type(i))):
                seen[type(i), name].add(getattr(i, name))
    for kind in isa.INSTRUCTIONS:
        assert seen[kind, "waits"], kind
        for field in encoding.fields(kind, config):
            values = seen[kind, field.name]
            least = min(len(field.legal), 2)
            assert len(values) >= (len(field.legal) if field.operand.enum else least), field.name
            assert min(values) < 0 or not field.signed, field.name


def test_most_results_do_not_saturate():
    config, saturated = PRESETS["tiny"], []
    program = random_program(0, config, 1000)
    machine = Machine(config, program.memory(), program.weights)
    for i in program.instructions(program.steps[0]):
        machine.execute(i)
        if isinstance(i, isa.Activate) and not i.use_table:
            dtype = isa.Type(i.type).name.lower()
            pixel = np.frombuffer(machine.buffer, dtype, i.channels, i.destination)
            saturated.append(np.isin(pixel, [i.minimum, i.maximum]).mean())
    assert 0.02 < np.mean(saturated) < 0.4


def test_a_program_ends_before_it_outgrows_a_small_window():
    config = Config(rows=4, cols=4, buffer_bytes=16 * KIB, accumulator_rows=64, address_bits=16)
    program = random_program(0, config, 600, stretched=0.5)
    assert 2**15 < program.memory_size < 2**16
    assert 20 < len(program.instructions(program.steps[0])) < 600
