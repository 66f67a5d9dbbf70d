"""Every use of Amaranth's private API. This module is why Amaranth's version is pinned.

The Verilog is written from Amaranth's tree of statements and expressions. The simulator's flat
form and the parts whose area is measured come from its netlist. Neither of the two is public.

The netlist is a list of *cells*: operators, flip-flops, memories and so on. A *net* is one output
bit of a cell, or the constant 0 or 1. :mod:`systolica.sim.rtl.flat.circuit` reads the fields of
the cells that are named below, so check it too when Amaranth's version changes.
"""

import copy
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from amaranth.back import rtlil as _rtlil_module  # type: ignore[attr-defined]
from amaranth.hdl import ClockDomain, Elaboratable, Signal, Value, _ast, _ir, _mem, _nir, _xfrm

from systolica.errors import Error

# Amaranth's type stubs do not cover these.
_rtlil: Any = _rtlil_module
_netlists: Any = _nir
_trees: Any = _ast
_memories: Any = _mem
_designs: Any = _ir
_transforms: Any = _xfrm
Netlist: TypeAlias = Any
Cell: TypeAlias = Any

Direction = _ir.PortDirection
Port = tuple[Value, Direction]
Ports = Mapping[str, Port]

# The tree.
Assign = _trees.Assign
Concat = _trees.Concat
Expression = _trees.Operator
MemoryInstance = _memories.MemoryInstance
Print = _trees.Print
Slice = _trees.Slice
Switch = _trees.Switch
SwitchValue = _trees.SwitchValue
VariablePart = _trees.Part

# The netlist.
AssignmentList = _netlists.AssignmentList
AsyncReadPort = _netlists.AsyncReadPort
FlipFlop = _netlists.FlipFlop
Instance = _netlists.Instance
Matches = _netlists.Matches
Operator = _netlists.Operator
Part = _netlists.Part
SyncReadPort = _netlists.SyncReadPort
SyncWritePort = _netlists.SyncWritePort

_NETS_PER_CELL = 1 << 16


def net_of(cell_index: int, bit: int) -> int:
    """The net of one output bit of a cell."""
    return cell_index * _NETS_PER_CELL + bit


def source_of(net: int) -> tuple[int, int]:
    """The index of the cell that drives ``net``, and which of its output bits that is."""
    return divmod(net, _NETS_PER_CELL)


def build_netlist(design: Elaboratable, name: str, ports: Ports, platform: object) -> Netlist:
    """Elaborate ``design``. A combinational loop raises Amaranth's error, which gives its path."""
    return _ir.build_netlist(_ir.Fragment.get(design, platform), ports=ports, name=name)


def build_flat_netlist(
    design: Elaboratable, name: str, ports: Ports, platform: object = None
) -> Netlist:
    """As :func:`build_netlist`, but sooner: it does not work out the ports of the submodules."""
    _, netlist = _checked(_ir.Fragment.get(design, platform), name, ports)
    netlist.resolve_all_nets()
    return netlist


def prepare(fragment: Any, name: str, ports: Ports) -> tuple[Any, Ports]:
    """A fragment with its clock domains resolved. A loop, or a second driver, is an error.

    With it come ``ports``, and a clock and a reset for each domain that the design does not define.
    """
    prepared, _ = _checked(fragment, name, ports)
    return prepared.fragment, {port: (value, flow) for port, value, flow in prepared.ports}


class _SharingLowerer(_transforms.DomainLowerer):  # type: ignore[misc]
    """Resolves clock domains, and copies an expression once for each module that uses it.

    Amaranth's own class copies it for each use, and the netlist then has its cells as many times.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, Value] = {}
        """By the original's ``id``, which stays its own while its fragment holds it."""

    def map_statements(self, fragment: Any, new_fragment: Any) -> None:
        self._copies.clear()
        super().map_statements(fragment, new_fragment)
        self._copies.clear()

    def on_value(self, value: Value) -> Value:
        if id(value) not in self._copies:
            self._copies[id(value)] = super().on_value(value)
        return self._copies[id(value)]


def _checked(fragment: Any, name: str, ports: Ports) -> tuple[Any, Netlist]:
    """What ``fragment.prepare`` gives, and the netlist that shows it to have no loop."""
    listed = fragment._prepare_ports(ports)
    for domain in fragment._propagate_domains(ClockDomain):
        inputs = [signal for signal in (domain.clk, domain.rst) if signal is not None]
        listed += [(None, signal, Direction.Input) for signal in inputs]
    prepared = _designs.Design(_SharingLowerer()(fragment), listed, hierarchy=(name,))
    netlist = _netlists.Netlist()
    _designs._emit_netlist(netlist, prepared)
    netlist.check_comb_cycles()
    return prepared, netlist


class Field(NamedTuple):
    """The bits of a signal from ``start`` up to ``stop``, and the names that lead to them."""

    path: tuple[str, ...]
    start: int
    stop: int
    signed: bool


def fields_of(signal: Any) -> list[Field]:
    """The fields of a struct that have bits, in order. Any other signal is a single field."""
    fields = [field for field in _fields(signal._format, ()) if field.start < field.stop]
    # The fields of a union overlap.
    edges = [0, *(field.stop for field in fields)]
    if edges == [*(field.start for field in fields), len(signal)]:
        return fields
    return [Field((), 0, len(signal), signal.shape().signed)] if len(signal) else []


def _fields(form: Any, path: tuple[str, ...]) -> Iterator[Field]:
    """A signal remembers its layout only in the format with which it would be printed."""
    if isinstance(form, _trees.Format.Struct):
        for name, inner in form._fields.items():
            yield from _fields(inner, (*path, name))
        return
    if isinstance(form, _trees.Format):
        values = [chunk[0] for chunk in form._chunks if not isinstance(chunk, str)]
    else:
        values = [form._value]
    for value in values:
        start = 0
        inner = value
        while isinstance(inner, Slice) or getattr(inner, "operator", "") in ("s", "u"):
            start += getattr(inner, "start", 0)
            inner = inner.value if isinstance(inner, Slice) else inner.operands[0]
        yield Field(path, start, start + len(value), value.shape().signed)


def chunks_of(message: Any) -> list[Any]:
    """The text of a print or an assertion: strings, and pairs of a value and its format."""
    return list(message._chunks) if message else []


class MemoryPort(NamedTuple):
    """A port of a memory. One that reads shows the writes of the ports ``transparent_for``."""

    domain: str
    addr: Any
    data: Any
    en: Any
    transparent_for: tuple[int, ...] = ()


class MemoryParts(NamedTuple):
    """A memory. ``init`` is empty if all its words start as zero."""

    width: int
    depth: int
    init: list[int]
    reads: list[MemoryPort]
    writes: list[MemoryPort]


def memory_of(fragment: Any) -> MemoryParts:
    """What a :data:`MemoryInstance` holds."""
    data = fragment._data
    words = data._init._raw
    return MemoryParts(
        _trees.Shape.cast(data._shape).width,
        data._depth,
        list(words) if any(words) else [],
        [
            MemoryPort(port._domain, port._addr, port._data, port._en, port._transparent_for)
            for port in fragment._read_ports
        ],
        [
            MemoryPort(port._domain, port._addr, port._data, port._en)
            for port in fragment._write_ports
        ],
    )


class _ModuleEmitter(_rtlil.ModuleEmitter):  # type: ignore[misc]
    def emit_memory(self, index: int, memory: Cell) -> None:
        """Amaranth's method writes only the initial value, so skip it if that is all zeros."""
        if any(memory.init):
            super().emit_memory(index, memory)


def to_rtlil(netlist: Netlist) -> str:
    """The netlist in Yosys's intermediate language. A blank memory gets no initial value."""
    design = _rtlil.Design(emit_src=False)
    checker = _rtlil.EmptyModuleChecker(netlist)
    for index, module in enumerate(netlist.modules):
        if not checker.is_empty(index):
            builder = design.module(".".join(module.name))
            names = _ast.SignalDict()
            _ModuleEmitter(builder, netlist, module, names, empty_checker=checker).emit()
    return str(design)


@dataclass(frozen=True)
class Excerpt:
    """Some cells of a netlist, as a module of their own with an input ``i`` and an output ``o``."""

    rtlil: str
    inputs: list[int]
    """The whole netlist's net for each bit of ``i``."""
    outputs: list[int]
    """The same for ``o``."""
    storage: dict[int, str]
    """The name in the text of each cell that is a register, a memory or a read port."""


class _Renumbering:
    """Gives an excerpt's nets their new numbers. A cell's ``resolve_nets`` takes it as netlist."""

    def __init__(self, cells: Sequence[int]) -> None:
        self.cells = {old: new for new, old in enumerate(cells, 1)}
        self.inputs: dict[int, int] = {}

    def resolve_net(self, net: Any) -> Any:
        if net.is_const:
            return net
        cell, bit = source_of(net)
        if cell in self.cells:
            return _netlists.Net.from_cell(self.cells[cell], bit)
        # Inputs are outputs of cell 0, after the two constants.
        bit = self.inputs.setdefault(net, 2 + len(self.inputs))
        if bit >= _NETS_PER_CELL:
            raise Error(f"a unit is too large: it has over {_NETS_PER_CELL - 2:,} bits of input")
        return _netlists.Net.from_cell(0, bit)

    def resolve_value(self, value: Any) -> Any:
        return _netlists.Value(self.resolve_net(net) for net in value)


def excerpt(netlist: Netlist, cells: Sequence[int], wanted: Container[int], name: str) -> Excerpt:
    """The module ``name``, of these ``cells``. Its outputs are those of theirs that are wanted."""
    numbers = _Renumbering(cells)
    part = _netlists.Netlist()
    module = part.modules[part.add_module(None, (name,))]
    outputs = []
    storage = {}
    for index in cells:
        cell = copy.copy(netlist.cells[index])
        cell.module_idx = 0
        if isinstance(cell, AssignmentList):
            cell.assignments = tuple(map(copy.copy, cell.assignments))
        if isinstance(cell, Instance):
            cell.ports_i = dict(cell.ports_i)
        if hasattr(cell, "memory"):
            cell.memory = numbers.cells[cell.memory]
        if isinstance(cell, SyncReadPort):
            cell.transparent_for = tuple(numbers.cells[port] for port in cell.transparent_for)
        cell.resolve_nets(numbers)
        number = part.add_cell(cell)
        nets = sorted(cell.output_nets(index))
        outputs += [net for net in nets if net in wanted]
        if isinstance(cell, _netlists.Memory | Instance):
            storage[index] = cell.name = f"s{number}"
        if isinstance(cell, FlipFlop | SyncReadPort | AsyncReadPort):
            storage[index] = f"s{number}"
            signal = Signal(len(nets))
            value = numbers.resolve_value(nets)
            module.signal_names[signal] = storage[index]
            part.signals[signal] = value
            part.signal_fields[signal] = {(): _netlists.SignalField(value, signed=False)}

    inputs = list(numbers.inputs)
    module.ports = {
        "i": (numbers.resolve_value(inputs), _netlists.ModuleNetFlow.Input),
        "o": (numbers.resolve_value(outputs), _netlists.ModuleNetFlow.Output),
    }
    return Excerpt(to_rtlil(part), inputs, outputs, storage)


def storage_names(netlist: Netlist) -> dict[int, str]:
    """Its module's name for each register, memory and instance. A port has its memory's."""
    names = {}
    for index, cell in enumerate(netlist.cells):
        if isinstance(cell, _netlists.Memory | Instance):
            names[index] = cell.name
        elif hasattr(cell, "memory"):
            names[index] = names[cell.memory]
        elif isinstance(cell, FlipFlop):
            names[index] = "register"
    for module_index, module in enumerate(netlist.modules):
        for signal, name in module.signal_names.items():
            nets = netlist.signals[signal]
            index, _ = source_of(nets[0]) if nets else (0, 0)
            cell = netlist.cells[index]
            is_own = isinstance(cell, FlipFlop) and cell.module_idx == module_index
            if is_own and signal.src_loc == cell.src_loc:
                names[index] = name
    return names


def port_nets(
    index: int, instance: Cell, inner: Netlist
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The bits that enter and that leave an instance of ``inner``: each net outside, and inside."""
    entering = []
    for port, (start, _) in inner.top.ports_i.items():
        outside = instance.ports_i[port]
        entering += [(net, net_of(0, start + bit)) for bit, net in enumerate(outside)]
    leaving = []
    for port, (start, _) in instance.ports_o.items():
        inside = inner.top.ports_o[port]
        leaving += [(net_of(index, start + bit), net) for bit, net in enumerate(inside)]
    return entering, leaving


def mark_used(component: Any) -> None:
    """Stop Amaranth from warning that ``component`` was never elaborated."""
    component._MustUse__used = True


def nextpnr_chip_options(platform: Any) -> list[str]:
    """The options that tell nextpnr which chip an ECP5 board has."""
    device = platform._nextpnr_device_options[platform.device]
    package = platform._nextpnr_package_options[platform.package]
    return [device, "--speed", platform.speed, "--package", package.upper()]
