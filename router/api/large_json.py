"""Writes a large reply as JSON in parts, so that it is never whole in memory.

Python's encoder also holds the GIL until it returns, so each of its calls gets little to do.
"""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from nanoserve.router.text_threads import TextThreads

_PART_LENGTH = 1 << 16
_BATCH_SIZE = 1024  # numbers or short strings


@dataclass(frozen=True)
class LazyList:
    """A list whose items are made while they are written. It can be written once.

    `batch_size` items are encoded in one call. If it is None, an item may hold lazy lists too.
    """

    items: Iterable[Any]
    batch_size: int | None = _BATCH_SIZE


def _items_of(lazy: LazyList) -> list[Any]:
    return list(lazy.items)


# Non-ASCII characters are escaped, because some clients split lines at U+2028 and its like.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_items_of).encode


def json_fragments(value: object) -> Iterator[str]:
    """Yields short strings that join to `to_json(value)`."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from json_fragments(item)
        yield "}"
    elif isinstance(value, LazyList):
        yield from _list_fragments(value)
    elif isinstance(value, list | tuple):
        is_flat = len(value) > 0 and isinstance(value[0], int | float)
        yield from _list_fragments(LazyList(value, _BATCH_SIZE if is_flat else None))
    elif isinstance(value, str) and len(value) > _PART_LENGTH:
        yield '"'
        for start in range(0, len(value), _PART_LENGTH):
            yield to_json(value[start : start + _PART_LENGTH])[1:-1]
        yield '"'
    else:
        yield to_json(value)


async def write_parts(
    fragments: Iterator[str], text_threads: TextThreads, tenant: str
) -> AsyncIterator[tuple[bytes, bool]]:
    """Yields what `next_part` returns, and makes each part on the key's thread."""
    is_last = False
    while not is_last:
        part, is_last = await text_threads.write_reply(partial(next_part, fragments), tenant)
        yield part, is_last


def next_part(fragments: Iterator[str]) -> tuple[bytes, bool]:
    """Returns some milliseconds' worth of fragments, and whether they are the last."""
    taken = []
    length = 0
    for fragment in fragments:
        taken.append(fragment)
        length += len(fragment)
        if length >= _PART_LENGTH:
            break
    return "".join(taken).encode(), length < _PART_LENGTH


def _list_fragments(lazy: LazyList) -> Iterator[str]:
    yield "["
    items = iter(lazy.items)
    separator = ""
    while batch := list(islice(items, lazy.batch_size or 1)):
        yield separator
        separator = ","
        if lazy.batch_size:
            yield to_json(batch)[1:-1]
        else:
            yield from json_fragments(batch[0])
    yield "]"
