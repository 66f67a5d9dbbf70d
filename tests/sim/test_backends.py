import dataclasses
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from systolica.errors import Error, MachineError
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.program import DeviceStep, Program
from systolica.isa.registers import Counter, Fault
from systolica.isa.tiles import PLAIN
from systolica.isa.waits import add_waits
from systolica.sim.backend import FaultError
from systolica.sim.backends import SIMULATORS, open_backend
from systolica.sim.random_programs import random_program
from systolica.sim.rtl.view import UNITS, write_view
from systolica.sim.settings import Setting
from systolica.sim.watchdog import PATIENCE
from tests.configs import MINIMAL, TINY


def program_of(config, *lines):
    """A program of (kind, operands) pairs and a halt, with 64 tiles of weights."""
    made = [encoding.make(kind, config, **operands) for kind, operands in lines]
    code = encoding.encode(add_waits([*made, isa.Halt()], config), config)
    weights = bytes(64 * PLAIN.tile_bytes(config))
    return Program(config, code, 8192, weights, (DeviceStep(0, len(code)),))


def run(backend, program):
    memory = program.memory()
    return backend.run(program, program.steps[0], memory), memory


def golden(program):
    return run(open_backend("golden", program.config), program)[1]


def copy(config):
    """Copies its own first bytes, zeros among them, to an odd address."""
    return program_of(
        config,
        (isa.ReadHostMemory, {"size": 37}),
        (isa.WriteHostMemory, {"host": 4090, "size": 37}),
    )


def long_program():
    return program_of(TINY, *100 * [(isa.ReadHostMemory, {"size": 4096})])


def test_the_simulators_agree_to_the_cycle():
    config = dataclasses.replace(MINIMAL, memory_latency=5, weight_bandwidth=1.5)
    program, measured = random_program(1, config, 3), []
    for name in SIMULATORS:
        with open_backend(name, config, stall=0.1, seed=7) as backend:
            measurements, memory = run(backend, program)
        np.testing.assert_array_equal(memory, golden(program), name)
        measured.append(measurements)
    assert measured[0].counters[Counter.ARRAY_ACTIVE] > 0
    assert measured[0] == measured[1] == measured[2]


@pytest.mark.parametrize("seed", range(3))
def test_random_state_and_stalls_change_no_result(seed):
    program = random_program(seed, TINY, 30)
    with open_backend("verilator", TINY, random_state=True, stall=0.3, seed=seed) as backend:
        np.testing.assert_array_equal(run(backend, program)[1], golden(program))


def test_random_state_reaches_the_buffer():
    program = program_of(TINY, (isa.WriteHostMemory, {"host": 4096, "size": 64}))
    dumps = []
    for options in {}, {"random_state": True, "seed": 1}, {"random_state": True, "seed": 2}:
        with open_backend("verilator", TINY, **options) as backend:
            dumps.append(run(backend, program)[1][4096:].tobytes())
    assert not any(dumps[0])
    assert len(set(dumps)) == 3


def test_latency_and_bandwidth_come_from_the_config():
    def cycles(program, **memory):
        with open_backend("verilator", dataclasses.replace(TINY, **memory)) as backend:
            return run(backend, program)[0].counters[Counter.CYCLES]

    halt, fetch = program_of(TINY), program_of(TINY, (isa.ReadWeights, {"tiles": 12}))
    assert cycles(halt, memory_latency=132) == cycles(halt) + 100
    assert cycles(fetch) < 12 * PLAIN.tile_bytes(TINY) * 4 < cycles(fetch, weight_bandwidth=0.25)


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_machine_runs_on_after_a_fault(name):
    faulty = program_of(MINIMAL, (isa.Nop, {}), (isa.ReadHostMemory, {"host": 8192, "size": 1}))
    with open_backend(name, dataclasses.replace(MINIMAL, memory_latency=2)) as backend:
        with pytest.raises(FaultError) as caught:
            run(backend, faulty)
        assert (caught.value.fault, caught.value.index) == (Fault.HOST_RANGE, 1)
        np.testing.assert_array_equal(run(backend, copy(MINIMAL))[1], golden(copy(MINIMAL)))


def test_a_window_larger_than_memory_ends_in_a_bus_error():
    program = program_of(TINY, (isa.ReadHostMemory, {"host": 9000, "size": 1}))
    with open_backend("verilator", TINY) as backend:
        run(backend, program_of(TINY))
        simulation, driver = backend.start()
        simulation.load(program.memory(), program.weights)
        with pytest.raises(FaultError) as caught:
            driver.run(program, program.steps[0], np.zeros(10_000, np.uint8))
    assert caught.value.fault is Fault.BUS_ERROR


def test_tags_are_traced_and_an_interrupt_does_not_end_the_run():
    lines = (isa.DebugTag, {"tag": 5}), (isa.InterruptHost, {}), (isa.ReadHostMemory, {"size": 900})
    program = program_of(TINY, *lines, (isa.Sync, {}), (isa.DebugTag, {"tag": 9}))
    with open_backend("verilator", TINY) as backend:
        measurements, again = run(backend, program)[0], run(backend, program)[0]
    (first, early), (second, late) = measurements.trace
    assert (first, second) == (5, 9)
    assert early + 900 // 4 < late <= measurements.counters[Counter.CYCLES]
    assert again == measurements


def test_progress_is_reported_and_the_cycle_limit_holds():
    seen = []
    with open_backend("verilator", TINY, progress=seen.append, cycle_limit=5000) as backend:
        with pytest.raises(MachineError, match="limit of 5,000 cycles"):
            run(backend, long_program())
        assert seen and seen == sorted(seen) and seen[-1] < 5000
        np.testing.assert_array_equal(run(backend, copy(TINY))[1], golden(copy(TINY)))


def test_a_stall_says_who_waits_for_what():
    program = program_of(TINY, (isa.ReadWeights, {}), (isa.MatrixMultiply, {}))

    def cut_off_weights(cycles):
        simulation.write32(Setting.WEIGHT_RATE, 0)

    with open_backend("verilator", dataclasses.replace(TINY, memory_latency=1000)) as backend:
        backend.options = dataclasses.replace(backend.options, progress=cut_off_weights)
        simulation, _ = backend.start()
        with pytest.raises(MachineError, match=r"stalled.*\(halt\).*waits for weights"):
            run(backend, program)


def test_long_work_on_chip_is_no_stall_in_code_that_is_not_in_the_image():
    """A language model's code is linked into host memory for each run."""
    pool = isa.Activate(from_buffer=1, destination=64, pool_width=400, pool_height=400)
    code = encoding.encode([pool, isa.Halt()], TINY)
    linked = dataclasses.replace(program_of(TINY), image=code)
    without_code = dataclasses.replace(linked, image=b"")
    with open_backend("verilator", TINY) as backend:
        measured = backend.run(without_code, DeviceStep(0, len(code)), linked.memory())
    assert measured.counters[Counter.CYCLES] > 5 * PATIENCE


def test_an_interrupted_run_leaves_no_process():
    def interrupt(cycles):
        raise KeyboardInterrupt

    backend = open_backend("verilator", TINY, progress=interrupt)
    pid = backend.start()[0].pid
    with pytest.raises(KeyboardInterrupt):
        run(backend, long_program())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_killed_simulator_is_an_error_and_the_next_run_works():
    with open_backend("verilator", TINY) as backend:
        os.kill(backend.start()[0].pid, signal.SIGKILL)
        with pytest.raises(Error, match="simulator stopped"):
            run(backend, copy(TINY))
        np.testing.assert_array_equal(run(backend, copy(TINY))[1], golden(copy(TINY)))


def test_several_machines_run_side_by_side():
    def matches(seed):
        program = random_program(seed, TINY, 10)
        with open_backend("verilator", TINY) as backend:
            return np.array_equal(run(backend, program)[1], golden(program))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(matches, range(3)))


def test_a_cached_build_imports_no_amaranth():
    with open_backend("verilator", TINY) as backend:
        backend.start()
    script = (
        "import sys\n"
        "from systolica.isa.config import PRESETS\n"
        "from systolica.sim.backends import open_backend\n"
        "open_backend('verilator', PRESETS['tiny']).start()\n"
        "sys.exit('amaranth' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


@pytest.mark.parametrize("name", SIMULATORS)
def test_a_waveform_shows_the_core(name, tmp_path):
    path = tmp_path / "my run.vcd"
    with open_backend(name, MINIMAL, vcd=path) as backend:
        cycles = run(backend, program_of(MINIMAL))[0].counters[Counter.CYCLES]
    header, changes = path.read_text().split("$enddefinitions")
    assert "module core" in header
    assert changes.count("\n#") >= 2 * cycles
    view = path.with_suffix(".gtkw")
    for unit in UNITS:
        for port in "active", "done", r"command_+payload.index\[\d+:0\]":
            assert re.search(rf"\.core\.{unit}\.\\?control_+{port}$", view.read_text(), re.M)
    view.write_text("[*] GTKWave Analyzer")
    write_view(path)
    assert view.read_text() == "[*] GTKWave Analyzer"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("verilater", {}, "verilator, amaranth"),
        ("golden", {"vcd": "x.vcd"}, "no waveform"),
        ("icarus", {"random_state": True}, "only verilator"),
        ("verilator", {"stall": 1}, "stall must be"),
        ("verilator", {"vcd": "no/such/folder.vcd"}, "cannot write"),
    ],
)
def test_bad_requests_are_refused(name, options, message):
    with pytest.raises(Error, match=message):
        open_backend(name, TINY, **options).start()


def test_a_program_for_other_hardware_is_refused():
    with open_backend("verilator", TINY) as backend, pytest.raises(Error, match="another config"):
        run(backend, program_of(MINIMAL))
