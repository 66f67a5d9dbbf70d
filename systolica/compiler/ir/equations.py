"""The equations of einsum, in numpy's notation, which is also ONNX's."""

from collections import Counter
from collections.abc import Sequence

Indices = list[str]
"""A name for each axis of a tensor."""
ELLIPSIS = "..."


def unnamed_axes(term: str, rank: int) -> int:
    """How many of an operand's axes its term leaves to an ellipsis."""
    return rank - len(term.replace(ELLIPSIS, ""))


def implied_result(terms: Sequence[str]) -> str:
    """That of an equation without ``->``: the unnamed axes, then the letters that come once."""
    counts = Counter("".join(terms).replace(ELLIPSIS, ""))
    return ELLIPSIS + "".join(sorted(letter for letter in counts if counts[letter] == 1))


def spelled(term: str, unnamed: int) -> Indices:
    """A term's indices, with one of its own for each of the ``unnamed`` axes of an ellipsis.

    Those axes line up from the right, so they are numbered from there: ``spelled("...k", 2)`` is
    ``["...[-2]", "...[-1]", "k"]``.
    """
    before, dots, after = term.partition(ELLIPSIS)
    middle = [f"{ELLIPSIS}[{axis}]" for axis in range(-unnamed, 0) if dots]
    return [*before, *middle, *after]
