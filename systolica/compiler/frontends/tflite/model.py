"""A ``.tflite`` file as checked values and nodes.

A file holds one or more *subgraphs*, each a list of tensors and of the operators between them. A
*signature* makes a subgraph an entry point, and gives its inputs and outputs the names that the
model's author chose. Other subgraphs are the branches and loop bodies that operators call.

    model = Model(data)
    for node in model.nodes:
        print(node.operator, [value.shape for value in node.inputs])
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from systolica.compiler.frontends.tflite.fields import Options, Table, listed, unknown_fields
from systolica.errors import Error

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
DEFAULT_SIGNATURE = "serving_default"
ABSENT = -1
"""The index of an optional operand that is left out."""
OPEN = -1
"""A size that the file leaves to the input."""
MAX_VALUES = 2**28
"""The most values in a tensor."""
MAX_RANK = 8
MAX_NESTING = 32
"""How deep subgraphs may call one another."""
LOOPS = ("WHILE", "STABLEHLO_WHILE")


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if isinstance(code, int)}


OPERATOR_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = {code: name.lower() for code, name in _names(schema.TensorType).items()}
ARRAY_TYPES = {
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
}
"""The types that numpy itself has. Other packages teach it more names, such as ``int4``, but give
each such value a whole byte, where a file packs them."""

TENSOR_FIELDS = {
    *("shape", "shapeSignature", "hasRank", "type", "buffer", "name"),
    *("quantization", "isVariable"),
}
QUANTIZATION_FIELDS = {"scale", "zeroPoint", "quantizedDimension", "min", "max", "detailsType"}
"""``min`` and ``max`` record where the scale came from, and no kernel reads them."""
BLOCK_FIELDS = {"scales", "zeroPoints", "blockSize"}
OPERATOR_FIELDS = {
    *("opcodeIndex", "inputs", "outputs", "builtinOptionsType", "builtinOptions"),
    *("builtinOptions2Type", "debugMetadataIndex", "intermediates", "mutatingVariableInputs"),
}
"""These sets are the fields that this module takes care of, or that no kernel reads."""


@dataclass(eq=False)
class Value:
    """A tensor of the model."""

    index: int
    name: str
    """Unique in its subgraph."""
    type: str
    shape: tuple[int, ...]
    scales: NDArray[np.float32]
    """Empty if it is not quantised; else one, or one for each index of ``quantized_axis``."""
    zero_points: NDArray[np.int64]
    variable: bool = False
    """Whether it keeps its contents from one call to the next."""
    constant: bool = False
    data: NDArray[Any] | None = None
    """The contents of a constant, unless they are sparse or of a type that numpy lacks."""
    codes: NDArray[np.int8] | None = None
    """The contents of an int4 constant, a byte for each."""
    block_scales: NDArray[np.float32] | None = None
    """Of an int4 matrix that is quantised in blocks along its rows: ``[row, block]``."""
    quantized_axis: int = 0
    open_axes: tuple[int, ...] = ()
    """The axes whose size follows the model's input. ``shape`` has a placeholder there."""
    unknown: tuple[str, ...] = ()
    """The fields that the file sets and this class leaves out, such as ``sparsity``."""
    values_read: bool = False
    scales_read: bool = False
    """Whether the lowering that is under way has used these. See ``audit.py``."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type, for numpy."""
        if self.type not in ARRAY_TYPES:
            raise Error(f"tensor '{self.name}' holds {self.type} values, which no array can carry")
        return np.dtype(self.type)

    @property
    def size(self) -> int:
        """How many values it has."""
        return math.prod(self.shape)

    @property
    def declared_shape(self) -> tuple[int | None, ...]:
        """The shape, with None for each open size."""
        return tuple(None if axis in self.open_axes else n for axis, n in enumerate(self.shape))

    def resize(self, shape: Sequence[int]) -> None:
        """Set the shape, within the limits."""
        self.shape = tuple(map(int, shape))
        if len(shape) > MAX_RANK or min(shape, default=0) < 0 or self.size > MAX_VALUES:
            raise Error(
                f"tensor '{self.name}' claims the shape {list(self.shape[: MAX_RANK + 1])}; "
                f"a tensor may have up to {MAX_RANK} axes and {MAX_VALUES:,} values"
            )


@dataclass(eq=False)
class Node:
    """An operator of the model."""

    operator: str
    operands: list[Value | None]
    """By position. An optional one that is left out is None."""
    outputs: list[Value]
    intermediates: list[Value]
    """Tensors that only carry the scales of values inside the operator."""
    source: Table
    version: int = 1
    """Converters raise it when an operator uses a type or an option that was added later."""
    callees: list["Subgraph"] = field(default_factory=list)
    """The subgraphs that it calls: an ``IF``'s branches, or a ``WHILE``'s condition and body."""
    _options_read: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        """Operators have no names, so a node goes by its first output's."""
        return self.outputs[0].name if self.outputs else self.operator.lower()

    @property
    def title(self) -> str:
        """The operator as messages name it."""
        return f"layer '{self.name}' ({self.operator})"

    @property
    def inputs(self) -> list[Value]:
        """The operands that are there."""
        return [value for value in self.operands if value]

    def optional(self, position: int) -> Value | None:
        """The operand at ``position``, if there is one."""
        return self.operands[position] if position < len(self.operands) else None

    def options(self, kind: str) -> Options:
        """The operator's options, as in ``node.options("Conv2D").strideH``.

        ``kind`` names a table of the schema. An operator without that table has its defaults.
        """
        table = getattr(schema, f"{kind}OptionsT")
        if isinstance(self.source.builtinOptions, table):
            return Options(self.source.builtinOptions, self._options_read)
        return Options(table(), set())

    def unread(self) -> list[str]:
        """The fields that the file sets for this operator, and that nothing has read so far."""
        options = unknown_fields(self.source.builtinOptions, self._options_read)
        return options + unknown_fields(self.source, OPERATOR_FIELDS)


@dataclass(eq=False)
class Subgraph:
    """Tensors by their index, and operators in an order in which they can run."""

    values: dict[int, Value]
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]


class Model:
    """One entry point of a file: the signature ``signature``, or else the default one."""

    data: bytes
    """The file."""
    signature: str | None
    """None if the file has no signatures. Then the entry point is its first subgraph."""
    named_inputs: dict[str, Value]
    named_outputs: dict[str, Value]
    """Under the names that users know, in their order. Two outputs may be one tensor."""

    def __init__(self, data: bytes, signature: str | None = None) -> None:
        if not schema.Model.ModelBufferHasIdentifier(data, 0):
            raise Error("this is not a TensorFlow Lite model: it lacks the identifier TFL3")
        self.data = data
        try:
            self._parse(data, signature)
        except (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise Error("the TensorFlow Lite model is truncated or damaged") from None

    @property
    def inputs(self) -> list[Value]:
        """In the order in which a run takes them."""
        return list(self.named_inputs.values())

    @property
    def outputs(self) -> list[Value]:
        """In the order in which a run gives them, each once."""
        return list(dict.fromkeys(self.named_outputs.values()))

    def results(self, all_tensors: bool = False) -> dict[str, Value]:
        """The outputs by name; then, if ``all_tensors``, every operator's."""
        outputs = set(self.outputs)
        inner = [value for node in self.nodes for value in node.outputs if all_tensors]
        return self.named_outputs | {value.name: value for value in inner if value not in outputs}

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of the entry point, and of all that it calls."""
        for subgraph in self._subgraphs.values():
            yield from subgraph.nodes

    def fix_sizes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Give the inputs that ``shapes`` names those shapes. Only open sizes may change."""
        for name, shape in shapes.items():
            if name not in self.named_inputs:
                raise Error(f"no input is called '{name}': it has {_quoted(self.named_inputs)}")
            value = self.named_inputs[name]
            declared = value.declared_shape
            pairs = zip(declared, shape, strict=False)
            if len(shape) != len(declared) or any(old not in (None, new) for old, new in pairs):
                raise Error(f"the input '{name}' has the shape {_spelled(value)}, not {[*shape]}")
            value.resize(shape)
            value.open_axes = ()

    def settle_sizes(self) -> None:
        """Make each batch that is still open 1. Any other open size is an error.

        The batch is the first axis. The only axis of a vector is more likely a length, as of a
        waveform, so it counts as a batch only beside an input that has an open batch.
        """
        batched = any(len(value.shape) > 1 and 0 in value.open_axes for value in self.inputs)
        for name, value in self.named_inputs.items():
            if value.open_axes == (0,) and batched:
                self.fix_sizes({name: (1, *value.shape[1:])})
            elif value.open_axes:
                raise Error(
                    f"the input '{name}' has open sizes, {_spelled(value)}, and a program needs "
                    "them fixed: give an input of that size with --input, or give --shape (in "
                    "Python, shape=)"
                )

    def _parse(self, data: bytes, wanted: str | None) -> None:
        self.file = schema.ModelT.InitFromPackedBuf(data, 0)
        if self.file.version != SCHEMA_VERSION:
            raise Error(f"the model's schema has version {self.file.version}, not {SCHEMA_VERSION}")
        _take_in_appended_data(self.file, data)
        self.signature, signature = _choose_signature(self.file, wanted)
        self.main_index: int = signature.subgraphIndex
        self.main = self.file.subgraphs[self.main_index]
        self._subgraphs: dict[int, Subgraph] = {}
        main = self._subgraph(self.main_index, depth=0)
        self.values = main.values
        self.nodes = main.nodes
        if len(set(main.inputs)) < len(main.inputs):
            raise Error("the model lists one of its inputs twice")
        inputs = _by_signature(signature.inputs, self.values)
        outputs = _by_signature(signature.outputs, self.values)
        if len(set(inputs.values()).intersection(main.inputs)) < len(inputs):
            raise Error(f"the signature '{self.signature}' does not match its subgraph's inputs")
        _make_names_unique(self.values, inputs | outputs)
        self.named_inputs = _with_the_rest(inputs, main.inputs)
        self.named_outputs = _with_the_rest(outputs, main.outputs)

    def _subgraph(self, index: int, depth: int) -> Subgraph:
        if depth > MAX_NESTING:
            raise Error(f"the model's subgraphs call one another more than {MAX_NESTING} deep")
        if index in self._subgraphs:
            return self._subgraphs[index]
        table = self.file.subgraphs[index]
        values = {n: self._value(n, tensor) for n, tensor in enumerate(listed(table.tensors))}

        for value in values.values():
            _take_block_scales(value, table.tensors[value.index], values)

        def pick(indices: Any) -> list[Value]:
            return [values[n] for n in listed(indices)]

        nodes = [
            Node(
                operator=self._operator(operator),
                operands=[None if n == ABSENT else values[n] for n in listed(operator.inputs)],
                outputs=pick(operator.outputs),
                intermediates=pick(operator.intermediates),
                source=operator,
                version=self.file.operatorCodes[operator.opcodeIndex].version,
                callees=[self._subgraph(n, depth + 1) for n in _callee_indices(operator)],
            )
            for operator in listed(table.operators)
        ]
        subgraph = Subgraph(values, pick(table.inputs), pick(table.outputs), nodes)
        _find_empty_constants(subgraph)
        self._subgraphs[index] = subgraph
        return subgraph

    def _operator(self, operator: Table) -> str:
        code = self.file.operatorCodes[operator.opcodeIndex]
        # The older field is a byte, and stops at 127.
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        if number == schema.BuiltinOperator.CUSTOM:
            return str(code.customCode.decode())
        return OPERATOR_NAMES.get(number, f"BUILTIN_{number}")

    def _value(self, index: int, tensor: Table) -> Value:
        name = _text(tensor.name) or f"tensor_{index}"
        if tensor.type not in TYPE_NAMES:
            raise Error(f"tensor '{name}' has the type {tensor.type}, which LiteRT does not know")
        if tensor.externalBuffer:
            raise Error(
                f"tensor '{name}' has its contents in an external buffer, which is not supported: "
                "export the model with its weights inside it"
            )
        quantization = tensor.quantization or schema.QuantizationParametersT()
        unknown = unknown_fields(tensor, TENSOR_FIELDS)
        unknown += [f"quantization.{n}" for n in unknown_fields(quantization, QUANTIZATION_FIELDS)]
        signature = listed(tensor.shapeSignature)
        value = Value(
            index=index,
            name=name,
            type=TYPE_NAMES[tensor.type],
            shape=(),
            scales=np.array(listed(quantization.scale), np.float32),
            zero_points=np.array(listed(quantization.zeroPoint), np.int64),
            variable=bool(tensor.isVariable),
            quantized_axis=quantization.quantizedDimension,
            open_axes=tuple(axis for axis, size in enumerate(signature) if size == OPEN),
            unknown=tuple(unknown),
        )
        value.resize(listed(tensor.shape))
        contents = self.file.buffers[tensor.buffer].data
        value.constant = contents is not None and len(contents) > 0
        if value.constant and value.type in ARRAY_TYPES and tensor.sparsity is None:
            value.data = np.frombuffer(contents, value.dtype, value.size).reshape(value.shape)
        if value.constant and value.type == "int4" and tensor.sparsity is None:
            value.codes = _nibbles(contents, value.size).reshape(value.shape)
        return value


def has_misplaced_axis(value: Value) -> bool:
    """Whether it is a bias that an old converter gave its weights' axis. LiteRT refuses those."""
    return len(value.shape) == 1 and len(value.scales) > 0 and value.quantized_axis != 0


def _nibbles(contents: Any, count: int) -> NDArray[np.int8]:
    """``count`` signed values, two to a byte, the low half first."""
    pairs = np.frombuffer(contents, np.int8, (count + 1) // 2)
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).ravel()[:count]


def _take_block_scales(value: Value, tensor: Table, values: dict[int, Value]) -> None:
    """Read blockwise quantisation, in the one form that LiteRT runs. Others stay unknown."""
    details = tensor.quantization and tensor.quantization.details
    if not isinstance(details, schema.BlockwiseQuantizationT) or value.codes is None:
        return
    scales = values[details.scales].data
    is_plain = details.zeroPoints == ABSENT and not unknown_fields(details, BLOCK_FIELDS)
    if not (is_plain and len(value.shape) == 2 and scales is not None and details.blockSize > 0):
        return
    if scales.size * details.blockSize == value.size and value.shape[1] % details.blockSize == 0:
        value.block_scales = scales.astype(np.float32).reshape(value.shape[0], -1)
        value.unknown = tuple(name for name in value.unknown if name != "quantization.details")


def _take_in_appended_data(file: Table, data: bytes) -> None:
    """Large models put constants and custom options after the flatbuffer: move them into it."""
    placeholder = 1  # A converter writes this offset until it knows the real one.
    for buffer in file.buffers:
        if buffer.offset > placeholder:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    for subgraph in file.subgraphs:
        for operator in listed(subgraph.operators):
            offset = operator.largeCustomOptionsOffset
            if offset > placeholder:
                size = operator.largeCustomOptionsSize
                operator.customOptions = np.frombuffer(data, np.uint8, size, offset)
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0


def _choose_signature(file: Table, wanted: str | None) -> tuple[str | None, Table]:
    """A signature's name and table. A file without any gets an empty one for its first subgraph."""
    signatures = {_text(each.signatureKey): each for each in listed(file.signatureDefs)}
    if wanted is None:
        if not signatures:
            return None, schema.SignatureDefT()
        if len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
            raise Error(
                f"the model has several signatures, {_quoted(signatures)}: "
                "choose one with --signature"
            )
        wanted = DEFAULT_SIGNATURE if len(signatures) > 1 else next(iter(signatures))
    if wanted not in signatures:
        raise Error(f"the model has no signature '{wanted}': it has {_quoted(signatures)}")
    return wanted, signatures[wanted]


def _by_signature(entries: list[Table] | None, values: dict[int, Value]) -> dict[str, Value]:
    """A signature's inputs or outputs, sorted by name, which is how LiteRT lists them."""
    named = {_text(entry.name): values[entry.tensorIndex] for entry in listed(entries)}
    return {name: named[name] for name in sorted(named)}


def _with_the_rest(named: dict[str, Value], values: list[Value]) -> dict[str, Value]:
    """``named``, and then under their own names those of ``values`` that it leaves out."""
    covered = set(named.values())
    return named | {value.name: value for value in values if value not in covered}


def _make_names_unique(values: dict[int, Value], reserved: dict[str, Value]) -> None:
    taken = dict(reserved)
    for value in values.values():
        while taken.setdefault(value.name, value) is not value:
            value.name += f"_{value.index}"


def _find_empty_constants(subgraph: Subgraph) -> None:
    """An empty constant, such as a scalar's shape, shows only in that nothing computes it."""
    computed = {value for node in subgraph.nodes for value in node.outputs}
    computed.update(subgraph.inputs)
    for value in subgraph.values.values():
        if not value.size and value not in computed and value.type in ARRAY_TYPES:
            value.constant = True
            value.data = np.empty(value.shape, value.dtype)


def callee_fields(operator: Table) -> list[tuple[Table, str]]:
    """The options that hold indices of subgraphs. The schema has that word in all their names."""
    tables = [table for table in (operator.builtinOptions, operator.builtinOptions2) if table]
    return [(table, name) for table in tables for name in vars(table) if "subgraph" in name.lower()]


def _callee_indices(operator: Table) -> list[int]:
    indices: list[int] = []
    for options, name in callee_fields(operator):
        held = getattr(options, name)
        indices += [held] if isinstance(held, int) else listed(held)
    return indices


def _text(name: bytes | None) -> str:
    """A name from the file. LiteRT would end it at a NUL, which could make two names one."""
    return (name or b"").replace(b"\0", b"_").decode(errors="replace")


def _quoted(names: Mapping[str, object]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


def _spelled(value: Value) -> str:
    """A declared shape, as in ``[?, ?, ?, 3]``."""
    return str(list(value.declared_shape)).replace("None", "?")
