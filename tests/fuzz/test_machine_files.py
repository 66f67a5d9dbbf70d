"""Configs, memories, programs, code, packed weights and liberty files."""

import dataclasses
import gzip
import json
import random
import zipfile

import numpy as np
import pytest

import systolica
from systolica import demo
from systolica.errors import Error
from systolica.gen.area.targets import StandardCells
from systolica.isa import encoding
from systolica.isa import instructions as isa
from systolica.isa.assembly import disassemble
from systolica.isa.config import Config
from systolica.isa.memory import Dram, MemorySystem
from systolica.isa.packed.unpack import unpack
from systolica.sim import settings
from systolica.sim.golden.model import GoldenBackend
from systolica.sim.random_programs import random_config, random_program
from systolica.sim.random_programs.draft import Draft
from systolica.sim.random_programs.packed import random_stream
from systolica.sim.timing import estimate
from tests.cli.test_area import LIBRARY
from tests.configs import ODD, TINY
from tests.fuzz.damage import accepted, damaged_bytes, damaged_json, damaged_text, refusals


def named(path, read):
    """What ``read`` gives. If it refuses, its message must name the file."""
    try:
        return read()
    except Error as error:
        assert str(path) in str(error)
        raise


def test_damaged_configs_are_read_or_refused(tmp_path):
    path = tmp_path / "config.toml"
    lines = [line for line in Config().to_toml().encode().splitlines() if line[:1] != b"#"]

    def read(r):
        path.write_bytes(damaged_text(r, b"\n".join(r.sample(lines, 3))))
        config = named(path, lambda: Config.parse(path))
        path.write_text(config.to_toml())
        with accepted():
            assert Config.parse(path) == config

    assert 0.5 < refusals(300, read) < 1


def test_a_damaged_memory_is_refused_or_can_be_simulated(tmp_path):
    path = tmp_path / "memory.toml"
    dram = [f"{name} = {value}" for name, value in dataclasses.asdict(Dram()).items()]
    code = [isa.ReadHostMemory(size=99), isa.ReadWeights(), isa.WriteHostMemory(), isa.Halt()]

    def read(r):
        shared = ["bandwidth = 4", "bursts = 2"]
        lines = r.choice(
            [["weight_bandwidth = 2"], shared, [*shared, "[dram]", *r.sample(dram, 2)]]
        )
        path.write_bytes(damaged_text(r, "\n".join(["latency = 9", *lines]).encode()))
        memory = named(path, lambda: MemorySystem.parse(path, TINY))
        with accepted():
            values = settings.settings(TINY, settings.Options(memory=memory), 0, 0)
            assert all(0 <= value < 2**32 for value in values.values())
            estimate(code, TINY, memory=memory)

    assert 0.5 < refusals(400, read) < 1


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_damaged(r, path, members, within=None):
    """A whole zip, whose description has one wrong entry or whose binaries have wrong bytes."""
    members = dict(members)
    if r.random() < 0.9:
        description = json.loads(members["program.json"])
        if within:
            description[within] = damaged_json(r, description[within])
        members["program.json"] = json.dumps(
            description if within else damaged_json(r, description)
        )
    else:
        name = r.choice([name for name, data in members.items() if data])
        members[name] = damaged_bytes(r, members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_a_damaged_program_is_refused_or_runs(tmp_path):
    path = tmp_path / "digits.program"
    systolica.save(systolica.compile(demo.MODEL), path)
    members = members_of(path)

    def read(r):
        write_damaged(r, path, members)
        program = named(path, lambda: systolica.load(path))
        disassemble(program)
        inputs = [np.zeros(slot.shape, slot.dtype) for slot in program.inputs]
        systolica.Device(program.config, r.choice(["golden", "timing"])).run(program, *inputs)

    assert 0.5 < refusals(150, read) < 1


def test_damaged_code_is_refused_or_means_what_it_decodes_to():
    configs = [random_config(seed) for seed in range(4)]
    programs = [random_program(0, config, 8) for config in configs]

    def read(r):
        program = r.choice(programs)
        code = damaged_bytes(r, program.image[program.steps[0].start :])
        decoded = list(encoding.decode(code, program.config))
        with accepted():
            again = encoding.encode(decoded, program.config)
            assert len(again) <= len(code)
            assert list(encoding.decode(again, program.config)) == decoded

    assert 0.2 < refusals(300, read) < 0.9


def test_the_golden_model_runs_damaged_code_or_reports_a_fault():
    program = random_program(0, ODD, 10)
    (step,) = program.steps

    def read(r):
        code = damaged_bytes(r, program.image[step.start :]).ljust(step.size, b"\0")[: step.size]
        damaged = dataclasses.replace(program, image=program.image[: step.start] + code)
        GoldenBackend().run(damaged, step, damaged.memory())

    assert 0.3 < refusals(100, read) < 1


@pytest.mark.parametrize("seed", range(6))
def test_damaged_packed_weights_are_refused_or_are_nine_bit_tiles(seed):
    draft = Draft(random.Random(seed), random_config(seed))
    config = draft.config

    def read(r):
        tiles = r.randint(1, 3)
        weights = unpack(damaged_bytes(r, random_stream(draft, tiles)), tiles, config)
        assert weights.shape == (tiles, config.rows, config.cols)
        assert -256 <= weights.min() <= weights.max() < 256

    assert 0.2 < refusals(100, read) < 1


def test_a_damaged_liberty_file_is_refused_or_handed_on_whole(tmp_path):
    """Yosys parses the cells. tests/fpga/test_area.py damages those."""
    path = tmp_path / "cells.lib"

    def read(r):
        zipped = r.random() < 0.5
        content = damaged_bytes(r, gzip.compress(LIBRARY, mtime=0) if zipped else LIBRARY)
        path.write_bytes(content)
        cells = named(path, lambda: StandardCells(path))
        assert (LIBRARY if zipped else content) in cells.files.values()

    assert 0.3 < refusals(300, read) < 1
