"""Writing Verilog stays quick at TPU v1's size. Counts of the netlist show that at smaller ones."""

# amaranth: UnusedElaboratable=no

import pytest
from amaranth.hdl._nir import Netlist
from amaranth.hdl._xfrm import DomainLowerer

from systolica.gen import amaranth_internals
from systolica.gen.verilog.package import verilog
from systolica.isa.config import Config


def nets(side, monkeypatch):
    """The output bits of all cells of the core's netlist, which Amaranth visits one by one."""
    counts = []

    class Counted(Exception):
        pass

    def count(netlist):
        cells = enumerate(netlist.cells)
        counts.append(sum(len(cell.output_nets(index)) for index, cell in cells))
        if netlist.modules[0].name == ("systolica",):
            raise Counted

    # With Amaranth's own class, the netlist shows each use of an expression.
    monkeypatch.setattr(amaranth_internals, "_SharingLowerer", DomainLowerer)
    monkeypatch.setattr(Netlist, "check_comb_cycles", count)
    with pytest.raises(Counted):
        verilog(Config(rows=side, cols=side))
    return sum(counts)


def test_the_netlist_grows_with_the_side_of_the_array_and_not_its_square(monkeypatch):
    """The usual cause of a square is a wide expression whose bits are used one at a time.

    Amaranth builds it anew for each use, so it must go into a signal first.
    """
    assert nets(64, monkeypatch) < 4 * nets(16, monkeypatch)
