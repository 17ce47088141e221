"""A JSON array of objects, laid out in any way. The whole file is held in memory."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from nanoserve.cli.batch.formats.interface import (
    BYTE_ORDER_MARK,
    ENCODING_ADVICE,
    INVALID_BYTES_MARK,
    TABLE_SUFFIXES,
    InputFormat,
    InputRow,
    row_of_json,
)
from nanoserve.common.errors import NanoserveError, Reason

_START = re.compile(r'\{$|\[\s*($|[{"\]])')
_NEXT_VALUE = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")


class JsonArray(InputFormat):
    """Also reads indented objects that follow each other, as `jq '.[]'` prints them."""

    row_name = "item"

    @staticmethod
    def recognizes(suffix: str, first_lines: Sequence[str]) -> bool:
        if not first_lines or suffix in TABLE_SUFFIXES:
            return False
        if suffix == ".json" and "[" in first_lines:  # perhaps after a comment, which is refused
            return True
        # Another start with a bracket, such as [1], is a bad line of JSON Lines or a title.
        return bool(_START.match(first_lines[0]))

    def rows(self) -> Iterator[InputRow]:
        for number, item in enumerate(self._items, 1):
            yield row_of_json(number, item, "the item")

    @cached_property
    def _items(self) -> list[object]:
        self._file.seek(0)
        text = self._file.read()
        if INVALID_BYTES_MARK in text:
            number = text.count("\n", 0, text.index(INVALID_BYTES_MARK)) + 1
            problem = f"line {number} is not valid {self._file.encoding}"
            raise NanoserveError(Reason.BAD_FILE, f"{problem}; {ENCODING_ADVICE}")
        items: list[object] = []
        end = 0
        while start := _NEXT_VALUE.search(text, end):
            try:
                value, end = json.JSONDecoder().raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                raise NanoserveError(Reason.BAD_FILE, f"it is not valid JSON: {error}") from None
            items += value if isinstance(value, list) else [value]
        return items
