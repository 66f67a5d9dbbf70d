"""A language model on a device: generating text, logits and perplexity."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from numbers import Integral, Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from systolica.api import files, programs
from systolica.api.device import Device, require_config
from systolica.api.language.session import Logits, Session
from systolica.compiler.real.decoder import Decoder
from systolica.errors import Error
from systolica.extras import needs
from systolica.isa.calls import Linker
from systolica.isa.program import Program
from systolica.isa.registers import Counter
from systolica.progress import stage
from systolica.sim.backends import is_port

with needs("language", "a language model"):
    from systolica.api.language.checkpoint import Checkpoint
    from systolica.api.language.compiling import LONGEST_CONTEXT, compile_checkpoint, log_shares
    from systolica.api.language.text import Messages, Stream, Text

BYTE_COUNTERS = (Counter.HOST_READ_BYTES, Counter.HOST_WRITE_BYTES, Counter.WEIGHT_READ_BYTES)
PERPLEXITY_TOKENS = 512
"""A longer text is scored in pieces of at most so many tokens, each from an empty cache."""
BATCH = 8
"""Of those pieces, so many are scored together."""

Predictions = Iterator[tuple[Logits, list[int]]]
"""Rows of logits, and the tokens that really follow."""


@dataclass(frozen=True)
class Generation:
    """What a model wrote, and what that cost. The golden model gives no cycles."""

    text: str
    """What follows the prompt."""
    tokens: list[int]
    """The new ones. The last is a stop token, if the model ended the text."""
    prompt_tokens: list[int]
    prefill_cycles: int | None
    """For all of the prompt but its last token, whose decoding gives the first new one."""
    token_cycles: list[int] | None
    """For each new token."""
    bandwidth_share: float | None
    """In decoding: the bytes moved, over those that the busiest memory could have moved. None
    on a board."""
    bytes_per_token: int | None

    @property
    def cycles(self) -> int | None:
        """Of the prompt and all new tokens."""
        return sum(self.token_cycles, self.prefill_cycles or 0) if self.token_cycles else None

    @property
    def cycles_per_token(self) -> int | None:
        """The mean of ``token_cycles``."""
        return round(float(np.mean(self.token_cycles))) if self.token_cycles else None


@dataclass(frozen=True)
class Perplexity:
    """How well a model predicts a text: the exponential of its mean loss a token."""

    tokens: int
    """Those that were predicted."""
    perplexity: float
    reference_perplexity: float | None
    """Of the checkpoint in float. None for a compiled program, which does not hold its source."""


class LanguageModel:
    """A language model, compiled for a device.

    A checkpoint calibrates itself on built-in text. Its program is kept in the cache.

    Args:
        model: A Hugging Face folder, a name on the hub, a program's file or a ``Program``.
        device: Where to run. The default is the RTL of ``default``, or of a program's config.
        weight_bits: 8 or 4.
        context: The most tokens in a text. The default is 2,048 and the most 8,192, or the
            model's own limit if less.
        tolerance: By how much quantising may raise the expected perplexity. The default is 0.25,
            and 0.35 with 4-bit weights.

    Raises:
        Error: The model cannot be read, is of another architecture, or does not fit the device.

    Example:
        ``systolica.LanguageModel("distilbert/distilgpt2", device).generate("Once", tokens=8).text``
    """

    def __init__(
        self,
        model: str | Path | Program,
        device: Device | None = None,
        *,
        weight_bits: int | None = None,
        context: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        if not isinstance(device, Device | None):
            raise Error(f"the second argument is a Device, got {type(device).__name__}")
        if device and device.backend == "timing":
            raise Error("timing gives no values, and so no text: `profile` estimates the cycles")
        self._source = None
        if isinstance(model, Program) or programs.is_loadable(files.as_path(model)):
            program = model if isinstance(model, Program) else programs.load(model)
            if tolerance is not None:
                raise Error("a tolerance is for a checkpoint: this is a program")
        else:
            device = device or Device()
            self._source = Checkpoint(model)
            program = compile_checkpoint(
                self._source,
                device.config,
                weight_bits=8 if weight_bits is None else weight_bits,
                context=context,
                tolerance=tolerance,
            )
        if program.language is None:
            raise Error("this program is not that of a language model")
        self.program = program
        self.device = device or Device(program.config)
        require_config(program, self.device.config)
        self._language = language = program.language
        for name, asked in ("weight_bits", weight_bits), ("context", context):
            if asked not in (None, getattr(language, name)):
                raise Error(f"the program was compiled with {name} {getattr(language, name)}")
        self._text = Text(language.tokenizer, language.chat, language.vocabulary)
        self._linker = Linker(program, language)

    @property
    def context(self) -> int:
        """The most tokens in a text, with its prompt."""
        return self._language.context

    @property
    def can_chat(self) -> bool:
        """Whether it has a chat template."""
        return self._text.has_template

    def encode(self, prompt: str | Messages, *, chat: bool = False) -> list[int]:
        """The tokens of a prompt, as :meth:`generate` takes it."""
        if isinstance(prompt, str) and not chat:
            return self._text.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
            raise Error("a prompt is a text, or a list of messages with a role and a content")
        return self._text.encode_chat(messages)

    def generate(
        self,
        prompt: str | Messages,
        tokens: int = 20,
        *,
        chat: bool = False,
        temperature: float = 0,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Continue a prompt.

        Args:
            prompt: A text; or a chat, such as ``[{"role": "user", "content": "Hi"}]``.
            tokens: The most to write. It stops sooner at a stop token, or when the context is full.
            chat: Take a text as a user's message, and put it into the model's chat template.
            temperature: Divides the logits before sampling. With 0, it takes the likeliest token.
            seed: For the sampling. Without one, each call differs.
            on_text: Is given each piece of the text as it comes.

        Raises:
            Error: The prompt is empty or longer than the context, or a setting is out of range.
        """
        if not isinstance(tokens, Integral) or tokens < 1:
            raise Error(f"tokens must be a whole number from 1 on, got {tokens!r}")
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise Error(f"the temperature must be a number from 0 on, got {temperature!r}")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise Error(f"the seed must be a whole number from 0 on, got {seed!r}")
        given = self._checked(self.encode(prompt, chat=chat), "the prompt")
        session = self._session()
        with stage("Reading the prompt") as report:
            for _ in session.prefill(given[:-1]):
                report(session.position / len(given))
        prefill_cycles = session.counters[Counter.CYCLES]

        session.counters.clear()
        rng = np.random.default_rng(seed)
        stream = Stream(self._text, given, on_text or len)
        written: list[int] = []
        ends = [0]
        for _ in range(min(tokens, self.context + 1 - len(given))):
            with stage(f"Writing token {len(written) + 1}", inline=True):
                logits = session.decode((written or given)[-1])
            written.append(_sample(logits, temperature, rng))
            ends.append(session.counters[Counter.CYCLES])
            if written[-1] in self._language.stops:
                break
            stream.add(written[-1])
        stream.finish()
        if not ends[-1]:
            return Generation(stream.text, written, given, None, None, None, None)
        moved = [session.counters[counter] for counter in BYTE_COUNTERS]
        return Generation(
            stream.text,
            written,
            given,
            prefill_cycles,
            np.diff(ends).tolist(),
            None if is_port(self.device.backend) else self._least_cycles(*moved) / ends[-1],
            sum(moved) // len(written),
        )

    def _least_cycles(self, read: int, written: int, weights: int) -> float:
        """How long the busiest memory needs for so many bytes."""
        memory = self.device.memory
        config = self.device.config
        if memory.shared:
            return (read + written + weights) / memory.bandwidth
        weight_rate = config.weight_bus_bytes / memory.weight_pace(config)
        return max(weights / weight_rate, max(read, written) / config.host_bus_bytes)

    def logits(self, token_ids: ArrayLike) -> Logits:
        """The logits after each token of a text, as the device computes them.

        Returns:
            float32 ``[tokens, vocabulary]``. They are those of :meth:`generate`, bit for bit.

        Raises:
            Error: The tokens are none, more than the context, or outside the vocabulary.
        """
        ids = np.asarray(token_ids, object)
        vocabulary = self._language.vocabulary
        if ids.ndim != 1 or not all(
            isinstance(n, Integral) and 0 <= int(n) < vocabulary for n in ids
        ):
            raise Error(f"logits takes a list of token ids from 0 to {vocabulary - 1}")
        tokens = self._checked(ids.tolist(), "the text")
        return np.concatenate(list(self._session().score(tokens)))

    def perplexity(self, text: str) -> Perplexity:
        """The perplexity of ``text`` on the device, and in float if the checkpoint is at hand.

        Raises:
            Error: The text has fewer than two tokens.
        """
        tokens = self._text.encode(text)
        if len(tokens) < 2:
            raise Error("the text needs two tokens at least, for one to be predicted")
        # Each piece ends with the token that the next begins with, so all but the first are scored.
        length = min(self.context, PERPLEXITY_TOKENS)
        pieces = [tokens[at : at + length + 1] for at in range(0, len(tokens) - 1, length)]
        # A board holds one cache, so pieces that took turns there would swap it over the link.
        together = 1 if is_port(self.device.backend) else BATCH
        batches = [pieces[at : at + together] for at in range(0, len(pieces), together)]
        count = len(tokens) - 1
        found = _perplexity("Scoring the text", map(self._on_device, batches), count)
        if self._source is None:
            return Perplexity(count, found, None)
        in_float = map(partial(_in_float, self._source.decoder), batches)
        return Perplexity(count, found, _perplexity("Scoring in float", in_float, count))

    def _on_device(self, pieces: list[list[int]]) -> Predictions:
        """The pieces take turns, a chunk each, so that they share the code of each position."""
        each_piece = [_paired(self._session().score(piece[:-1]), piece[1:]) for piece in pieces]
        return (pair for turn in zip_longest(*each_piece) for pair in turn if pair)

    def _checked(self, tokens: list[int], what: str) -> list[int]:
        if not tokens:
            raise Error(f"{what} is empty")
        if len(tokens) > self.context:
            raise Error(
                f"{what} has {len(tokens):,} tokens, and the context holds {self.context:,}. "
                f"--context (in Python, context=) compiles for more, up to {LONGEST_CONTEXT:,} or "
                "the model's own limit"
            )
        return tokens

    def _session(self) -> Session:
        return Session(self.device, self.program, self._language, self._linker)


def _is_message(given: object) -> bool:
    """A template would quietly leave out what a message lacks."""
    return isinstance(given, dict) and given.keys() >= {"role", "content"}


def _sample(logits: Logits, temperature: float, rng: np.random.Generator) -> int:
    """A token from the softmax of ``logits / temperature``: the greatest, after Gumbel noise."""
    noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0
    return int(np.argmax(logits + noise))


def _in_float(decoder: Decoder, pieces: list[list[int]]) -> Predictions:
    following = [token for piece in pieces for token in piece[1:]]
    return _paired(decoder.logits([piece[:-1] for piece in pieces]), following)


def _paired(chunks: Iterable[Logits], following: list[int]) -> Predictions:
    tokens = iter(following)
    return ((logits, list(islice(tokens, len(logits)))) for logits in chunks)


def _perplexity(title: str, batches: Iterable[Predictions], count: int) -> float:
    loss = 0.0
    done = 0
    with stage(title) as report:
        for logits, tokens in chain.from_iterable(batches):
            loss -= sum(log_shares(row)[token] for row, token in zip(logits, tokens, strict=True))
            done += len(tokens)
            report(done / count)
    return float(np.exp(loss / count))
