import dataclasses

import pytest

from systolica.compiler import cost
from systolica.errors import Error
from systolica.isa import instructions as isa
from systolica.isa.config import PRESETS, Config
from systolica.isa.memory import MEMORIES, ULX3S_CLOCKS_MHZ, ULX3S_SDRAM_MHZ, Dram, MemorySystem

CONFIG = Config()


def parse(tmp_path, text):
    file = tmp_path / "memory.toml"
    file.write_text(text)
    return MemorySystem.parse(file, CONFIG)


def test_a_file_can_spell_each_preset(tmp_path):
    assert parse(tmp_path, "") == MEMORIES["ideal"]
    assert parse(tmp_path, "Bandwidth = 16\nlatency = 60\nbursts = 8") == MEMORIES["ddr"]
    memory = parse(tmp_path, "bandwidth = 2\nlatency = 18\n[dram]\nclock_mhz = 65")
    assert memory == MemorySystem.parse(" SDRAM", CONFIG)
    assert memory.name.endswith("memory.toml")


def test_only_the_ideal_memory_takes_the_settings_of_the_config():
    config = dataclasses.replace(PRESETS["tpu-v1"], memory_latency=99)
    for spec in "ideal", None:
        ideal = MemorySystem.parse(spec, config)
        assert (ideal.latency, ideal.weight_pace(config)) == (99, 64 / (34e9 / 700e6))
    assert MemorySystem.parse("ddr", config) == MEMORIES["ddr"]


def test_times_become_whole_cycles_of_the_clock():
    slow, fast = Dram(), Dram(clock_mhz=143)
    assert [dram.cycles(dram.t_rcd) for dram in (slow, fast)] == [2, 3]
    assert [dram.refresh_interval for dram in (slow, fast)] == [507, 1117]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("latncy = 3", "unknown setting 'latncy'; the settings are latency, "),
        ("name = 'x'", "unknown setting 'name'"),
        ("latency = 1", "latency must be from 2"),
        ("latency = 3.5", "whole number"),
        ("latency = 3\nLATENCY = 4", "twice"),
        ("bandwidth = nan", "bandwidth must be from"),
        ("bandwidth = true", "must be a number"),
        ("bandwidth = 0.1", "at least 0.5 for a port of 16 bytes"),
        ("weight_bandwidth = 1e-320", "must be 0, or at least 0.00097"),
        ("bursts = 4", "give its bandwidth"),
        ("[dram]", "give its bandwidth"),
        ("bandwidth = 2\nweight_bandwidth = 1", "not both"),
        ("bandwidth = 2\ndram = true", "dram must be a table"),
        ("bandwidth = 2\n[dram]\nbanks = 3", "power of two"),
        ("bandwidth = 2\n[dram]\ntrcd = 3", "unknown setting 'trcd'"),
        ("bandwidth = 2\n[dram]\nt_refi = 100", "a quarter of the time"),
        ("bandwidth =", "line 1|end of document"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(Error, match=rf"memory\.toml: .*({cause})"):
        parse(tmp_path, text)


@pytest.mark.parametrize("spec", ["dram", 3])
def test_an_unknown_memory_lists_the_presets(spec):
    with pytest.raises(Error, match=r"no preset \(ideal, shared, ddr, sdram, ulx3s-.*\) or file"):
        MemorySystem.parse(spec, CONFIG)


def test_costs_follow_the_memory():
    tile = {name: cost.tile_cycles(CONFIG, memory=memory) for name, memory in MEMORIES.items()}
    for board, mhz in ULX3S_CLOCKS_MHZ.items():
        at_the_peak = 256 / min(2 * ULX3S_SDRAM_MHZ / mhz, 4)
        assert at_the_peak < tile.pop(board) < 1.1 * at_the_peak
    assert tile == {"ideal": 16, "shared": 32, "ddr": 20, "sdram": 147}
    assert cost.tile_cycles(CONFIG) == tile["ideal"]
    long = isa.WriteHostMemory(size=16 * 800)
    short = isa.WriteHostMemory(size=16, count=800, host_step=64)
    assert cost.cycles(long, CONFIG)[0] == cost.cycles(short, CONFIG)[0] == 800
    assert cost.cycles(long, CONFIG, MEMORIES["ddr"])[0] == 800
    assert cost.cycles(short, CONFIG, MEMORIES["ddr"])[0] == 800 * 61 / 8
