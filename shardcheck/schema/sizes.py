"""Sizes in bytes as people write them: 512, 1K, 64M, and ranges such as 1K:64M."""

import re
import reprlib

from shardcheck.schema.errors import InputError

_SIZE = re.compile(r"(\d{1,15})\s*(?:([KMG])i?)?B?", re.IGNORECASE | re.ASCII)
_UNITS = {"G": 2**30, "M": 2**20, "K": 2**10}
_LARGEST = 2**40


def parse_sizes(text: str, name: str = "--sizes") -> list[int]:
    """A list with commas. FIRST:LAST goes up by 4 times, or FIRST:LAST:FACTOR, and ends at LAST."""
    sizes: list[int] = []
    for item in text.split(","):
        first, *rest = (_size(word, name) for word in item.split(":"))
        last, factor = (*rest, 4)[:2] if rest else (first, 4)
        if last < first or factor < 2 or len(rest) > 2:
            raise InputError(f"{name}: {item} is no range from small to large, such as 1K:64M")
        while first < last:
            sizes.append(first)
            first *= factor
        sizes.append(last)
    return sorted(set(sizes))


def show_size(size: int) -> str:
    for unit, factor in _UNITS.items():
        if size >= factor:
            return f"{size / factor:.4g} {unit}iB"
    return f"{size} B"


def _size(word: str, name: str) -> int:
    if not (found := _SIZE.fullmatch(word.strip())):
        raise InputError(f"{name}: {reprlib.repr(word)} is no size, such as 512, 4K, 64M or 1G")
    size = int(found[1]) * _UNITS.get((found[2] or "").upper(), 1)
    if not 0 < size <= _LARGEST:
        raise InputError(f"{name}: {word} is not between 1 byte and {show_size(_LARGEST)}")
    return size
