"""The cells and the lanes' adders give the numbers that they claim.

A solver cannot compare two wide multipliers. So these proofs multiply only narrow values, or values
with a few free bits.
"""

from functools import partial
from typing import Any

from amaranth.hdl import Cat, Const, Mux, Value, signed

from systolica.hdl.activation import scaler
from systolica.hdl.activation.step import VALUE
from systolica.hdl.cell import OPERAND, Cell
from systolica.hdl.lib.lookahead import lookahead_add, ripple_add
from systolica.hdl.lib.offset import RAISED
from systolica.hdl.winograd.cell import PRODUCT, WinogradCell
from systolica.isa.instructions import NARROW_BITS
from verify.formal.proof import Proof, Statement


def _active(p: Proof, cell: Any, offered: Any) -> tuple[Any, Any]:
    """The weights that were last loaded and then switched to, and whether there are any."""
    p.drive(cell.load, cell.switch, cell.above)
    shadow = p.keep(cell.load, Cat(1, offered))
    active = p.keep(cell.switch, shadow)
    return active[1:], active[0]


def plain_cell(p: Proof, in_logic: bool) -> None:
    """Whenever weights load and switch, the cell adds its operand times the active one."""
    shape = signed(4)
    cell = p.add(Cell(weight=shape, operand=shape, total=signed(10), in_logic=in_logic))
    p.drive(cell.left, cell.weight)
    weight, known = _active(p, cell, cell.weight)
    product = p.past(cell.left) * weight.as_signed()
    total = p.past(cell.above + p.past(product))
    p.require(cell.below == total[: len(cell.below)].as_signed(), p.past(known, Cell.SUM_LAG))
    p.require(cell.right == p.past(cell.left))
    p.cover(p.past(known & (product == 64), Cell.SUM_LAG))


def _extreme(p: Proof, bits: int) -> Value:
    """A value with a free top bit, and all the others alike."""
    return Cat(p.any().replicate(bits - 1), p.any())


def winograd_cell(p: Proof, in_logic: bool) -> None:
    """The same for Winograd's product, with every operand at an end or the middle of its range."""
    cell = p.add(WinogradCell(weight=OPERAND, total=PRODUCT, in_logic=in_logic))
    inputs = cell.operands.x1, cell.operands.x2, cell.weights.w1, cell.weights.w2
    p.m.d.comb += [each.eq(_extreme(p, RAISED.width)) for each in inputs]
    bits, known = _active(p, cell, cell.weights)
    p.assume(cell.above == 0)
    weights = cell.weights.shape()(bits)
    product = (cell.operands.x1 + weights.w2) * (cell.operands.x2 + weights.w1)
    p.require(cell.below == p.past(product, 3), p.past(known, 3))
    p.cover(p.past(known, 3) & (cell.below < 0))


def lane_adders(p: Proof) -> None:
    """Both kinds of wide adder equal ``+``, for any values of 64 bits."""
    bits = scaler.PRODUCT.width
    a, b = p.any(scaler.PRODUCT), p.any(scaler.PRODUCT)
    carry = p.any()
    total = (a + b + carry)[:bits].as_signed()
    p.require(lookahead_add(a, b, bits, carry=carry, group=scaler.PART_BITS) == total)
    p.require(ripple_add(a, b, bits, carry=carry) == total)
    p.cover((total == 0) & carry)


def lane_passes(p: Proof) -> None:
    """For any value, its two halves add up to it, and its one narrow pass is it, saturated."""
    value = p.any(VALUE)
    limit = 2 ** (NARROW_BITS - 1) - 1
    upper = scaler.upper_half(value).shift_left(scaler.HALF_BITS)
    p.require(upper + scaler.last_part(value, Const(1)) == value)
    saturated = Mux(value > limit, limit, Mux(value < -limit, -limit, value))
    p.require(scaler.last_part(value, Const(0)) == saturated)
    p.cover(value == -limit - 1)


STATEMENTS = [
    Statement("plain_cell", partial(plain_cell, in_logic=False), cycles=7),
    Statement("plain_cell_in_logic", partial(plain_cell, in_logic=True), cycles=7),
    Statement("winograd_cell", partial(winograd_cell, in_logic=False), cycles=7),
    Statement("winograd_cell_in_logic", partial(winograd_cell, in_logic=True), cycles=7),
    Statement("lane_adders", lane_adders),
    Statement("lane_passes", lane_passes),
]
