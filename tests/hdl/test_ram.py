"""The rules of ``hdl/lib/ram.py``. That nothing depends on a collision is tested wherever the
config ``ODD`` runs in Verilator."""

# amaranth: UnusedElaboratable=no

import dataclasses
import random
import re
from pathlib import Path

import pytest
from amaranth.hdl import Fragment

import systolica.hdl
from systolica.hdl.core import Core
from systolica.hdl.lib.ram import SMALL_DEPTH, GuardedRam, Ram, Read
from systolica.isa.config import PRESETS
from systolica.sim.rtl.macros import UnkindRams
from tests.configs import ODD
from tests.hdl.simulation import simulate


def test_every_memory_of_the_core_is_a_ram():
    folder = Path(systolica.hdl.__file__).parent
    users = [
        file.relative_to(folder).as_posix()
        for file in folder.rglob("*.py")
        if re.search(r"\bMemory\(|amaranth\.lib\.fifo|import .*\bfifo\b", file.read_text("utf-8"))
    ]
    assert [user for user in users if not user.startswith("board/")] == ["lib/ram.py"]


def test_a_config_for_chips_has_only_rams_that_macros_can_replace():
    rams = []

    class Listing:
        def ram(self, ram):
            rams.append(ram)
            return ram.memory

    everything = dict.fromkeys(ODD.features(), True)
    Fragment.get(Core(dataclasses.replace(PRESETS["asic"], **everything)), Listing())
    assert {ram.kind for ram in rams} == {Read.CLOCKED, Read.ASYNCHRONOUS}
    deep = [ram for ram in rams if ram.kind is Read.ASYNCHRONOUS and ram.depth > SMALL_DEPTH]
    large = [(ram.memory.shape, ram.depth) for ram in deep if ram.memory.shape != 1]
    assert large == [], "read these on the clock if config.asic"
    assert ODD.asic


def wrong_reads(ram):
    """How many reads differ from the newest bytes, in random traffic to three words."""
    r = random.Random(0)
    wrong = []

    async def bench(ctx):
        words = [[0, 0] for _ in range(3)]
        for _ in range(1500):
            enables, address, data = r.randrange(4), r.randrange(3), r.randbytes(2)
            reading, asked = r.random() < 0.8, r.randrange(3)
            ctx.set(ram.write.en, enables)
            ctx.set(ram.write.addr, address)
            ctx.set(ram.write.data, int.from_bytes(data, "little"))
            ctx.set(ram.read.en, reading)
            ctx.set(ram.read.addr, asked)
            for byte in range(2):
                if enables >> byte & 1:
                    words[address][byte] = data[byte]
            await ctx.tick()
            newest = int.from_bytes(bytes(words[asked]), "little")
            wrong.append(reading and ctx.get(ram.read.data) != newest)

    simulate(Fragment.get(ram, UnkindRams()), bench)
    return sum(wrong)


@pytest.mark.parametrize("guarded", [True, False])
def test_only_a_guarded_ram_survives_collisions(guarded):
    ram = GuardedRam(16, 3) if guarded else Ram(16, 3, byte_enables=True)
    assert (wrong_reads(ram) == 0) == guarded
