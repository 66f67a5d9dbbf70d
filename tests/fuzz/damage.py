"""Seeded damage to bytes, text and JSON, and the one rule for a reader: take it, or raise `Error`.

`SYSTOLICA_FUZZ=20 pytest tests/fuzz` tries twenty times as many inputs.
"""

import contextlib
import copy
import os
import random
import re
import warnings

from systolica.errors import Error

SCALE = int(os.environ.get("SYSTOLICA_FUZZ", "1"))
NUMBERS = 0, -1, 1, 2, 3, 7, 255, 2**16, 2**31, 2**63, -(2**63) - 1, 10**400
REALS = 0.0, -0.5, 1.5, 1e-320, 1e39, 1e308, float("inf"), float("nan")
OTHERS = None, True, "", "x", "\0", "\ud800", "../x", [], [[]], [None], [1, 1], {}, {"": {}}
WORDS = (
    *b"-1 0 1 nan inf 1e400 1e-320 0x10 [] {} [[ '' \" 1979-05-27 true \xff \0 . , ; = \r".split(
        b" "
    ),
    *(b"", b"\n", b"9" * 400, b"9" * 5000),
)


def refusals(trials, read):
    """The share of ``trials`` in which ``read``, given a generator, raises ``Error``.

    Any other exception, and any warning of arithmetic, fails the test.
    """
    refused = 0
    for seed in range(trials * SCALE):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                warnings.filterwarnings("ignore", module="PIL")  # It reports what it skips.
                read(random.Random(seed))
        except Error:
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    return refused / (trials * SCALE)


@contextlib.contextmanager
def accepted():
    """For what follows once an input is taken. An ``Error`` there is a failure, not a refusal."""
    try:
        yield
    except Error as error:
        raise AssertionError(f"it was taken, and then: {error}") from error


def damaged_bytes(r, data):
    """``data`` with a bit flipped, or a part cut off, dropped, repeated or overwritten."""
    at = r.randrange(len(data))
    size = r.choice([1, 1, 2, 4, r.randint(1, 40)])
    before, part, after = data[:at], data[at : at + size], data[at + size :]
    flipped = bytes([part[0] ^ 1 << r.randrange(8)]) + part[1:]
    others = flipped, flipped, b"", part * 2, r.randbytes(len(part)), b"\xff" * len(part)
    return before + r.choice(others) + after if r.random() < 0.9 else before


def damaged_text(r, text):
    """``text`` with a few of its words or signs replaced, by odd ones or by others of its own."""
    parts = re.findall(rb"[\w.]+|\s+|.", text)
    places = [at for at, part in enumerate(parts) if part.strip()]
    numbers = [at for at in places if parts[at][:1].isdigit()] or places
    for _ in range(r.choice([1, 1, 2])):
        parts[r.choice(r.choice([places, numbers]))] = r.choice(r.choice([WORDS, parts]))
    return b"".join(parts)


def damaged_json(r, value):
    """A copy of ``value`` with one entry, at any depth, dropped or replaced."""
    value = holder = copy.deepcopy(value)
    while True:
        key = r.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        old = holder[key]
        if not (old and isinstance(old, dict | list) and r.random() < 0.85):
            break
        holder = old
    choices = r.choice([NUMBERS, REALS, OTHERS])
    if type(old) in (int, float) and r.random() < 0.7:
        choices = [*(NUMBERS if type(old) is int else REALS), old + 1, old - 1, 2 * old]
    holder[key] = r.choice(choices)
    if r.random() < 0.1:
        del holder[key]
    return value
