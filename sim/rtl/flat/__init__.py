"""Amaranth to one flat module, in the form that Verilator runs fastest.

In Amaranth's own Verilog, all logic is computed in every cycle, whether or not a register takes
the result. Most units of the core are idle most of the time, so most of that work is wasted::

    assign product = a * b;                      // In every cycle
    assign next = busy ? total + product : total;
    always @(posedge clk) total <= next;

The flat form has the same registers and the same logic. But the logic stands inside the ``if`` of
the registers that it feeds, so an idle unit costs only a few tests::

    always @(posedge clk) if (busy) total <= total + a * b;

The translation takes six steps, one module each, on the data structures of :mod:`.logic`:

1. :mod:`.circuit` reads Amaranth's netlist, and finds under which conditions each register changes.
2. :mod:`.loops` rolls the logic that repeats, as that of the lanes does, into loops.
3. :mod:`.branches` lets updates share their tests.
4. :mod:`.usage` finds under which conditions each piece of logic is needed.
5. :mod:`.writer` writes each piece inside the ``if`` statements for those conditions.
6. :mod:`.schedule` orders the statements.

The result has neither the design's names nor its registers' initial values, so it serves only for
fast simulation.
"""

from amaranth.hdl import Elaboratable

from systolica.gen.amaranth_internals import Ports, build_flat_netlist
from systolica.sim.rtl.flat.circuit import Circuit, NoFlatForm
from systolica.sim.rtl.flat.writer import Writer

__all__ = ["NoFlatForm", "flatten"]


def flatten(
    design: Elaboratable, name: str, ports: Ports, clock: str = "clk", platform: object = None
) -> str:
    """The SystemVerilog of ``design``, as the module ``name``. ``clock`` is one of the ``ports``.

    A valid design that holds what :class:`Circuit` cannot translate raises :class:`NoFlatForm`.
    An invalid one raises the error that Amaranth gives.
    """
    netlist = build_flat_netlist(design, name, ports, platform)
    try:
        return Writer(Circuit(netlist, clock)).module(name, clock)
    except RecursionError:
        raise NoFlatForm("very deep logic, or a word that feeds its own other bits") from None
