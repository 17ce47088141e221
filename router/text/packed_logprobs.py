"""Keeps logprobs as the scheduler sent them, until a reply is written."""

from collections.abc import Iterator, Sequence
from typing import overload

from nanoserve.common.api.completion import Logprob
from nanoserve.protos.worker_pb2 import Logprobs
from nanoserve.router.text.tokenizer import Tokenizer


class PackedLogprobs(Sequence[Logprob]):
    """Makes each entry when it is read.

    As objects, a call's logprobs would take ten times the memory, and seconds of the event loop.
    """

    def __init__(self, token_ids: Sequence[int], rows: Logprobs, tokenizer: Tokenizer) -> None:
        """`rows` belong to the last ids. A prompt's first token has none: nothing is before it."""
        self._token_ids = token_ids
        self._rows = rows
        self._name_of = tokenizer.token_name
        self._first_with_row = len(token_ids) - len(rows.logprobs)
        self._width = len(rows.top_token_ids) // max(len(rows.logprobs), 1)

    def __len__(self) -> int:
        return len(self._token_ids)

    def __iter__(self) -> Iterator[Logprob]:
        return map(self._entry, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Logprob: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Logprob]: ...

    def __getitem__(self, index: int | slice) -> Logprob | Sequence[Logprob]:
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return self._entry(positions)
        return tuple(map(self._entry, positions))

    def _entry(self, position: int) -> Logprob:
        name_of = self._name_of
        token_id = self._token_ids[position]
        row = position - self._first_with_row
        if row < 0:
            return Logprob(token_id, name_of(token_id), None)
        columns = slice(row * self._width, (row + 1) * self._width)
        top_ids = self._rows.top_token_ids[columns]
        top = map(Logprob, top_ids, map(name_of, top_ids), self._rows.top_logprobs[columns])
        return Logprob(token_id, name_of(token_id), self._rows.logprobs[row], tuple(top))
