"""The facts that several commands print on stdout."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from systolica.api.host_share import tally
from systolica.api.language import HOST_WORK
from systolica.api.samples import describe
from systolica.isa.program import Accuracy, Preprocessing, Program


def print_facts(rows: Sequence[tuple[str, str]]) -> None:
    """Names, and beside them their values."""
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:{width}}  {value}")


def print_program(path: Path, program: Program) -> None:
    """What a command has just written to ``path``."""
    config = program.config
    sizes = (
        f"{len(program.image):,} bytes of code and constants, {len(program.weights):,} of weights"
    )
    first = ("Program", f"{path}, for a {config.array_name}: {sizes}")
    if program.language:
        print_facts([first, *language_facts(program)])
        return
    print_facts(
        [
            first,
            *input_facts(program),
            *image_facts(program.images),
            *(("Output", f"{slot.name}: {describe(slot)}") for slot in program.outputs),
            *accuracy_facts(program),
            *host_and_notes(program.host_ops, program.notes),
        ]
    )


def language_facts(program: Program) -> list[tuple[str, str]]:
    """The facts that end every report of a language model."""
    language = program.language
    assert language
    return [
        ("Model", f"{language.weight_bits}-bit weights, a context of {language.context:,} tokens"),
        *(("Accuracy", distance_in_words(each, "token")) for each in program.accuracy),
        ("On the host", f"{HOST_WORK} (not in the cycles)"),
    ]


def input_facts(program: Program) -> list[tuple[str, str]]:
    """A fact for each input, numbered in the order in which a run takes them."""
    facts = []
    for number, slot in enumerate(program.inputs, 1):
        title = f"Input {number}" if len(program.inputs) > 1 else "Input"
        text = f"{slot.name}: {describe(slot)}"
        if slot.low is not None and slot.high is not None:
            text += f", from {slot.low:.4g} to {slot.high:.4g}"
        facts.append((title, text))
    return facts


def image_facts(images: Preprocessing) -> list[tuple[str, str]]:
    """The options that say how images are prepared, unless all have their defaults."""
    words = [f"--size {images.size}"] if images.size else []
    for option, numbers in ("--mean", images.mean), ("--deviation", images.deviation):
        if numbers:
            words.append(f"{option} {','.join(f'{number:g}' for number in numbers)}")
    return [("Images", " ".join(words))] if words else []


def accuracy_facts(program: Program) -> list[tuple[str, str]]:
    """What the compiler found when it compared ``program`` with the model."""
    return [
        ("Accuracy", distance_in_words(each, "calibration sample")) for each in program.accuracy
    ]


def accuracy_records(found: Sequence[Accuracy] | None) -> dict[str, dict[str, Any]] | None:
    """Each output's accuracy by its name, for JSON."""
    if not found:
        return None
    records = [dataclasses.asdict(each) for each in found]
    return {record.pop("name"): record for record in records}


def distance_in_words(found: Accuracy, noun: str) -> str:
    """How far an output is from the original's, on samples that are called ``noun``."""
    text = f"{found.name}: cosine {found.cosine:.4f}, {found.error:.1%} rms"
    if f"{found.worst:.1%}" != f"{found.error:.1%}":
        text += f" (judged as {found.worst:.1%}, {found.where})"
    if found.same_top is not None:
        text += f", the same top class in {found.same_top:.0%}"
    return f"{text}, on {counted(found.samples, noun)}"


def counted(number: int, noun: str) -> str:
    """Such as ``1 sample`` or ``2 samples``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def host_share(host_macs: int, macs: int) -> str:
    """The words that follow a number of cycles, if the host does some multiply-accumulates."""
    if not host_macs:
        return ""
    return f"; the host does {host_macs / macs:.1%} of the MACs ({host_macs:,})"


def host_and_notes(host_ops: Sequence[str], notes: Sequence[str]) -> list[tuple[str, str]]:
    """The facts that end every report."""
    host = tally(host_ops)
    return [
        ("On the host", f"{host} (not in the cycles)" if host else "nothing"),
        *(("Note", note) for note in notes),
    ]
