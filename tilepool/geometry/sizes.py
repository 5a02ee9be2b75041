"""Amounts of memory, as people write them."""

import math
import numbers
import re
from typing import Any

import numpy as np

type Bytes = int | float | str
_PREFIXES = "kmgtp"
_PATTERN = re.compile(
    rf"(?P<number>.*?)\s*(?:(?P<prefix>[{_PREFIXES}])(?P<binary>i)?)?(?:b|bytes?)?"
)


def parse_bytes(name: str, value: object) -> int:
    """A positive number of bytes. "4GiB" is 4 * 2**30, and "4GB" is 4 * 10**9."""
    repair = f'Give bytes as a number, or with a unit, as in {name}="4GiB" or {name}="500 MB".'
    number = (
        value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
    )
    if isinstance(number, bool) or not isinstance(number, str | numbers.Real):
        raise TypeError(f"{name}={value!r} is not an amount of memory.\n{repair}")
    amount: Any = _from_text(number) if isinstance(number, str) else number  # Real lacks int().
    if not 1 <= amount < math.inf:
        raise ValueError(f"{name}={value!r} is not a positive amount of memory.\n{repair}")
    return int(amount)


def _from_text(text: str) -> float:
    parts = _PATTERN.fullmatch(text.strip().lower())
    try:
        number = float(parts["number"] if parts else "")
    except ValueError:
        return math.nan
    power = _PREFIXES.index(parts["prefix"]) + 1 if parts and parts["prefix"] else 0
    return number * (1024 if parts and parts["binary"] else 1000) ** power


def spell_bytes(count: float) -> str:
    """Rounded up to three digits, so that the text is enough wherever `count` is."""
    power = min(len(_PREFIXES), int(math.log(max(count, 1), 1024)))
    number = count / 1024**power
    scale = 10 ** max(0, 3 - len(str(int(number)))) if power else 1
    unit = f"{_PREFIXES[power - 1].upper()}iB" if power else "B"
    return f"{math.ceil(number * scale) / scale:g}{unit}"
