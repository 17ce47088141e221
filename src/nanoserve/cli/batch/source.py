"""The input of a batch, as a series of requests that each have an identity."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from nanoserve.cli.batch.formats.interface import MARK_INVALID_BYTES, InputRow
from nanoserve.cli.batch.formats.registry import open_format
from nanoserve.cli.batch.template import Fields, RequestTemplate, without_custom_id
from nanoserve.cli.output_files import reporting_errors_of
from nanoserve.common.api import checks
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.config.files import decode_stream
from nanoserve.common.errors import NanoserveError, Reason, quote

ID_PREFIX = "batch_req_"
HASH_LENGTH = 24


class BatchLine(NamedTuple):
    """One request, with the template and the defaults applied. Any format's row is a "line"."""

    position: int  # among the requests, from 1
    number: int  # of its line, item or row in the file
    id: str  # a hash of its text and its position
    digest: str  # a hash of its text alone, by which its result is found after it has moved
    size: int  # the length of that text
    custom_id: str | int | None
    request: Fields
    error: NanoserveError | None  # set if it cannot be sent
    cells: Sequence[str]


class BatchInput:
    """The file of requests, in any format. It can be read several times, even if it is a pipe."""

    def __init__(
        self, path: Path, encoding: str | None, template: RequestTemplate, cleanup: ExitStack
    ) -> None:
        """`cleanup` closes the file."""
        self._path = path
        self._template = template
        file: io.BufferedReader | io.BufferedRandom
        with self._reporting_errors():
            file = cleanup.enter_context(path.open("rb"))
            if not file.seekable():
                copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                file = copy
            text = decode_stream(file, MARK_INVALID_BYTES, encoding)
            self.format = open_format(text, path.suffix.lower(), template.names)

    def lines(self) -> Iterator[BatchLine]:
        with self._reporting_errors():
            for position, row in enumerate(self.format.rows(), 1):
                yield self._make_line(position, row)

    def _make_line(self, position: int, row: InputRow) -> BatchLine:
        custom_id = None
        request: Fields = {}
        error = row.error
        text = row.text
        try:
            custom_id = _check_custom_id(row.fields.get("custom_id"))
            request = self._template.apply(row.fields)
            # The hashes must cover the request, so a template or defaults replace the row's text.
            if not text or request != without_custom_id(row.fields):
                text = json.dumps([custom_id, request], ensure_ascii=False)
            if len(text) > MAX_REQUEST_BYTES:
                checks.text("the request", text, MAX_REQUEST_BYTES)
        except NanoserveError as refusal:
            error = error or refusal
        except RecursionError:
            error = NanoserveError(Reason.INVALID_FIELD, "the request is nested too deeply")
        digest = _hash(text)
        line_id = ID_PREFIX + _hash(f"{position} {text}")
        return BatchLine(
            position, row.number, line_id, digest, len(text), custom_id, request, error, row.cells
        )

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        with reporting_errors_of(self._path):
            try:
                yield
            except (NanoserveError, UnicodeError) as error:
                message = f"cannot use {quote(str(self._path))}: {error}"
                raise NanoserveError(Reason.BAD_FILE, message) from None


def _check_custom_id(value: object) -> str | int | None:
    if not isinstance(value, str | int | None):
        checks.refuse("custom_id", "a string or an integer", value)
    return value


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:HASH_LENGTH]
