"""Instructions as bits, and as the compact code that lies in memory.

**Settings.** An instruction's *settings* are a row of 16-bit words. The first two hold a wait for
each unit. The operands follow, each as wide as its values need on this config: first the
addresses, which change most often, then the flags and others of at most a byte, and then the rest.

**Code.** An instruction differs little from the last one of its kind, so the code holds only the
words that differ. *Masks* say which those are::

    header   bits 0-3: the opcode   bits 4-14: a mask of words 0 to 10    bit 15: more
             the words whose bit is set, lowest first
    if more  bits 0-14: a mask of the next 15 words                       bit 15: more
             the words whose bit is set, and so on

The machine keeps the operands of the last instruction of each kind. At the start of a run they are
the defaults. Waits are not kept: a word of waits that is left out is zero. A mask that names a word
which the instruction does not have makes it illegal.

For example, `debug_tag tag=7` has three words of settings, and only word 2 is not the default. Its
code is the header 0x0048 (opcode 8, and bit 4 + 2), and then 0x0007. The same instruction again is
just 0x0008. Words are little-endian, and instructions follow each other with no gap.
"""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import Any, TypeVar, cast

from systolica.errors import Error
from systolica.isa.config import Config, ceil_div, round_up
from systolica.isa.instructions import INSTRUCTIONS, NO_WAITS, WAIT_BITS, Instruction, Unit, Waits
from systolica.isa.operands import ADDRESS, Operand

WORD_BITS = 16
WORD_BYTES = WORD_BITS // 8
_WORD_MASK = 2**WORD_BITS - 1
OPCODE_BITS = 4
MORE_BIT = WORD_BITS - 1
"""The bit of a header or a mask which says that another mask follows."""
WAIT_STARTS = range(0, len(Unit) * WAIT_BITS, WAIT_BITS)
"""The first bit of the wait for each unit, in the settings."""
OPERANDS_START = round_up(WAIT_STARTS.stop, WORD_BITS)
"""The first bit of the operands, in the settings."""
_WAIT_WORDS: int = 2**OPERANDS_START - 1
_REMEMBERED = 4096

Kind = TypeVar("Kind", bound=Instruction)
Cached = TypeVar("Cached", bound=Callable[..., Any])


def _cached(function: Cached) -> Cached:
    """``functools.cache``, with the signature left for the type checker to see."""
    return cast(Cached, cache(function))


@dataclass(frozen=True)
class Field:
    """An operand's place in the encoding for one config."""

    name: str
    operand: Operand
    legal: Sequence[int]
    start: int
    bits: int
    signed: bool

    @cached_property
    def mask(self) -> int:
        """Ones in the field's bits of the settings."""
        return ((1 << self.bits) - 1) << self.start

    def insert(self, settings: int, value: int) -> int:
        """``settings`` with ``value`` in the field's place."""
        return (settings & ~self.mask) | ((value << self.start) & self.mask)

    def extract(self, settings: int) -> int:
        """The field's value in an instruction's settings."""
        value = (settings >> self.start) % (1 << self.bits)
        if self.signed and value >> (self.bits - 1):
            return value - (1 << self.bits)
        return value

    def check(self, value: int, config: Config) -> None:
        """Raise an error that names the cause unless the field can hold ``value``."""
        if value in self.legal:
            return
        feature = self.operand.needs.get(value, self.operand.feature)
        if feature and not getattr(config, feature):
            names = {int(member): member.name.lower() for member in self.operand.enum or ()}
            raise Error(
                f"{self.name}={names.get(value, value)} needs a config with the feature `{feature}`"
            )
        raise Error(f"{self.name} must be from {self.legal[0]} to {self.legal[-1]}, got {value}")


@_cached
def operands(kind: type[Instruction]) -> dict[str, Operand]:
    """The operands of an instruction, in order."""
    return {f.name: f.metadata["operand"] for f in dataclasses.fields(kind) if f.metadata}


@_cached
def fields(kind: type[Instruction], config: Config) -> tuple[Field, ...]:
    """Where each operand of an instruction lies in its settings, in the order of declaration."""
    unplaced = []
    for name, operand in operands(kind).items():
        legal = operand.legal(config)
        signed = legal[0] < 0
        bits = int(legal[-1]).bit_length() + signed
        unplaced.append(Field(name, operand, legal, 0, bits, signed))
    starts = {}
    start = OPERANDS_START
    for field in sorted(unplaced, key=_rank):
        starts[field.name] = start
        start += field.bits
    return tuple(dataclasses.replace(field, start=starts[field.name]) for field in unplaced)


def _rank(field: Field) -> int:
    """Operands that tend to change together lie side by side, and so share words."""
    if field.operand.role is ADDRESS:
        return 0
    return 1 if field.bits <= 8 else 2


@_cached
def words(kind: type[Instruction], config: Config) -> int:
    """Words in the settings of an instruction."""
    return ceil_div(OPERANDS_START + sum(field.bits for field in fields(kind, config)), WORD_BITS)


def mask_bit(word: int) -> tuple[int, int]:
    """Which mask stands for a word of the settings, and with which bit. The header is mask 0."""
    return divmod(OPCODE_BITS + word, MORE_BIT)


@_cached
def masks(kind: type[Instruction], config: Config) -> tuple[dict[int, int], ...]:
    """For the header and each further mask: the word of the settings that each bit stands for."""
    found: dict[int, dict[int, int]] = {}
    for word in range(words(kind, config)):
        number, bit = mask_bit(word)
        found.setdefault(number, {})[bit] = word
    return tuple(found.values())


@_cached
def legal_bits(kind: type[Instruction], config: Config) -> tuple[int, ...]:
    """For the header and each further mask: the bits that may be set, apart from the opcode."""
    *earlier, last = (sum(1 << bit for bit in mask) for mask in masks(kind, config))
    return (*(bits | 1 << MORE_BIT for bits in earlier), last)


@_cached
def default_settings(kind: type[Instruction], config: Config) -> int:
    """The settings from which the first instruction of a kind differs."""
    settings = 0
    for field in fields(kind, config):
        settings = field.insert(settings, field.operand.default)
    return settings


def make(kind: type[Kind], config: Config, **values: Any) -> Kind:
    """An instruction whose other operands have the defaults that assembly gives them."""
    instruction = kind(**values)
    for name, operand in operands(kind).items():
        if operand.derived and name not in values:
            object.__setattr__(instruction, name, operand.derived(instruction, config))
    return instruction


def pack(kind: type[Instruction], settings: int, changed: int) -> bytes:
    """The code of one instruction: the words of ``settings`` in which ``changed`` has a one."""
    code = [kind.opcode]
    mask_position = 0
    bit = OPCODE_BITS
    while changed:
        if bit == MORE_BIT:
            code[mask_position] |= 1 << MORE_BIT
            mask_position = len(code)
            code.append(0)
            bit = 0
        if changed & _WORD_MASK:
            code[mask_position] |= 1 << bit
            code.append(settings & _WORD_MASK)
        settings >>= WORD_BITS
        changed >>= WORD_BITS
        bit += 1
    return struct.pack(f"<{len(code)}H", *code)


class _Translator:
    """Turns the instructions of one kind into settings, and back.

    An ``activate`` has some fifty operands, but it mostly differs from a recent one only in its
    addresses and waits. So what the other operands come to is remembered.
    """

    def __init__(self, kind: type[Instruction], config: Config) -> None:
        self._kind = kind
        self._config = config
        self._fields = {field.name: field for field in fields(kind, config)}
        self._addresses = [f for f in self._fields.values() if f.operand.role is ADDRESS]
        self._others = [f for f in self._fields.values() if f.operand.role is not ADDRESS]
        self._bits_of_others = sum(field.mask for field in self._others)
        self._remembered_settings = lru_cache(_REMEMBERED)(self._settings_of_others)
        self._remembered_instruction = lru_cache(_REMEMBERED)(self._instruction_of_others)
        self._remembered_words = lru_cache(_REMEMBERED)(self._words_named)

    def settings(self, instruction: Instruction) -> int:
        """Those of ``instruction``. An operand out of range raises an error."""
        others = vars(instruction).copy()
        settings = _wait_bits(tuple(others.pop("waits", NO_WAITS)))
        for field in self._addresses:
            if address := int(others.pop(field.name, 0)):
                field.check(address, self._config)
                settings |= address << field.start
        return settings | self._remembered_settings(tuple(others), *map(int, others.values()))

    def _settings_of_others(self, names: tuple[str, ...], *values: int) -> int:
        settings = default_settings(self._kind, self._config)
        for name, value in zip(names, values, strict=True):
            field = self._fields[name]
            if value != field.operand.default:
                field.check(value, self._config)
                settings = field.insert(settings, value)
        return settings

    def instruction(self, settings: int) -> Instruction:
        """The one that has ``settings``. An operand out of range raises an error."""
        at_zero = self._remembered_instruction(settings & self._bits_of_others)
        addresses = {}
        for field in self._addresses:
            if address := (settings & field.mask) >> field.start:
                field.check(address, self._config)
                addresses[field.name] = address
        return at_zero.but(waits=_waits(settings & _WAIT_WORDS), **addresses)

    def _instruction_of_others(self, settings: int) -> Instruction:
        others: dict[str, Any] = {}
        changed = settings ^ default_settings(self._kind, self._config)
        for field in self._others:
            if changed & field.mask:
                others[field.name] = field.extract(settings)
                field.check(others[field.name], self._config)
        return self._kind(**others)

    def read(self, header: int, code: Iterator[int], last: int) -> int:
        """The settings that ``header`` and the next words of ``code`` make of the ``last`` ones."""
        settings = last & ~_WAIT_WORDS
        mask = header - self._kind.opcode
        for number in count():
            starts, kept = self._remembered_words(number, mask)
            settings &= kept
            for start in starts:
                settings |= next(code) << start
            if not mask >> MORE_BIT:
                break
            mask = next(code)
        return settings

    def _words_named(self, number: int, mask: int) -> tuple[list[int], int]:
        """The first bit of each word that a mask names, and ones in the bits of all others."""
        if mask & ~legal_bits(self._kind, self._config)[number]:
            raise Error(f"a mask names a word that a {self._kind.mnemonic} does not have")
        places = masks(self._kind, self._config)[number]
        starts = [word * WORD_BITS for bit, word in places.items() if mask >> bit & 1]
        return starts, ~sum(_WORD_MASK << start for start in starts)


@lru_cache(maxsize=16)
def _translators(config: Config) -> dict[type[Instruction], _Translator]:
    return {kind: _Translator(kind, config) for kind in INSTRUCTIONS}


def _defaults(config: Config) -> dict[type[Instruction], int]:
    """The settings of each kind at the start of a run."""
    return {kind: default_settings(kind, config) for kind in INSTRUCTIONS}


@lru_cache(_REMEMBERED)
def _waits(bits: int) -> Waits:
    return tuple((bits >> start) % 2**WAIT_BITS for start in WAIT_STARTS)


@lru_cache(_REMEMBERED)
def _wait_bits(waits: Waits) -> int:
    bits = 0
    for start, wait in zip(WAIT_STARTS, waits, strict=True):
        if not 0 <= wait < 2**WAIT_BITS:
            raise Error(f"a wait must be from 0 to {2**WAIT_BITS - 1}, got {wait}")
        bits |= int(wait) << start
    return bits


class Encoder:
    """Encodes the instructions of one run, one after the other.

    If they may stand ``anywhere`` in a run, the first of each kind gives all of its operands.
    """

    def __init__(self, config: Config, *, anywhere: bool = False) -> None:
        self._config = config
        self._unknown = set(INSTRUCTIONS if anywhere else ())
        self._translators = _translators(config)
        self._last = _defaults(config)

    def encode(self, instruction: Instruction) -> bytes:
        """The code of the next instruction. An operand out of range raises an error."""
        kind = type(instruction)
        settings = self._translators[kind].settings(instruction)
        changed = settings ^ self._last[kind]
        self._last[kind] = settings & ~_WAIT_WORDS
        if kind in self._unknown:
            self._unknown.remove(kind)
            changed |= sum(field.mask for field in fields(kind, self._config))
        return pack(kind, settings, changed)


def encode(instructions: Iterable[Instruction], config: Config) -> bytes:
    """The machine code of ``instructions``, which are a run from its start.

    Two such codes cannot be joined, because the second takes the operands to be the defaults.
    """
    return b"".join(map(Encoder(config).encode, instructions))


def encode_anywhere(instructions: Iterable[Instruction], config: Config) -> bytes:
    """Machine code for ``instructions`` that means the same after any other code."""
    return b"".join(map(Encoder(config, anywhere=True).encode, instructions))


def most_bytes(kind: type[Instruction], config: Config) -> int:
    """The length of the code of an instruction in which every word has changed."""
    return WORD_BYTES * (words(kind, config) + len(masks(kind, config)))


def sizes(instructions: Iterable[Instruction], config: Config) -> list[int]:
    """The bytes that each of ``instructions`` has in their code."""
    return [len(code) for code in map(Encoder(config).encode, instructions)]


def _words(code: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(code) // WORD_BYTES}H", code)


def lengths(code: bytes) -> Iterator[int]:
    """The bytes of each instruction in legal ``code``. That takes only a look at the masks."""
    stream = _words(code)
    start = 0
    while start < len(stream):
        mask = stream[start] >> OPCODE_BITS << OPCODE_BITS
        # Each one in a mask stands for a word. That of `MORE_BIT` is the next mask.
        stop = start + 1 + mask.bit_count()
        while mask >> MORE_BIT and stop <= len(stream):
            mask = stream[stop - 1]
            stop += mask.bit_count()
        yield (stop - start) * WORD_BYTES
        start = stop


def decode(code: bytes, config: Config) -> Iterator[Instruction]:
    """The instructions in ``code``. An illegal one raises an error when its turn comes."""
    kinds = {kind.opcode: kind for kind in INSTRUCTIONS}
    translators = _translators(config)
    last = _defaults(config)
    stream = iter(_words(code))
    for header in stream:
        opcode = header % 2**OPCODE_BITS
        if opcode not in kinds:
            raise Error(f"illegal opcode {opcode}")
        kind = kinds[opcode]
        try:
            last[kind] = translators[kind].read(header, stream, last[kind])
        except StopIteration:
            raise Error(f"the code ends within a {kind.mnemonic}") from None
        yield translators[kind].instruction(last[kind])
    if len(code) % WORD_BYTES:
        raise Error("the code ends within a word")
