"""Reads and writes messages in protobuf's binary format or its JSON, and unpacks gzip."""

import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from connectrpc.compression.gzip import GzipCompression
from google.protobuf import json_format
from google.protobuf.message import Message

from nanoserve.common.api import checks
from nanoserve.common.api.request import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.router.api.http_transfer import request_too_large
from nanoserve.router.api.large_json import json_fragments, to_json
from nanoserve.router.fair_budget import SMALL_BYTES

MAX_INLINE_REPLY_BYTES = 1024  # about a millisecond of writing JSON
# protobuf reads JSON in Python, at about 5 µs a value, and the size limit allows four million.
_MAX_JSON_VALUES = 1 << 18
_MAX_SCANNED_LENGTH = 1 << 16  # It also searches each string with a slow regex, holding the GIL.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_NOT_ONE_MEMBER = "the message must be one whole gzip member"


class Gzipped(bytes):
    """A message that is too large to unpack on the event loop, and is still packed."""

    @property
    def unpacked_size(self) -> int:
        """The size that the message declares in its last four bytes. `unpack` holds it to that."""
        size = int.from_bytes(self[-4:], "little")
        if size > MAX_REQUEST_BYTES:
            raise request_too_large()
        return size

    def unpack(self) -> bytes:
        message = _gunzip(self, self.unpacked_size)
        if message is None:
            raise NanoserveError(Reason.INVALID_FIELD, _NOT_ONE_MEMBER, field=None)
        return message


class Payload(NamedTuple):
    """A request's message, which has not been decoded yet."""

    data: bytes
    is_json: bool


@dataclass(frozen=True)
class _PassThroughCodec:
    """Leaves the decoding and encoding to the handler.

    The library would do both on the event loop, and a large message takes seconds in JSON.
    """

    format_name: str

    def name(self) -> str:
        return self.format_name

    def decode(self, data: bytes | bytearray, message_class: type[Any]) -> Payload:
        # `bytes` would make a plain copy of a Gzipped.
        message = data if isinstance(data, bytes) else bytes(data)
        return Payload(message, is_json=self.format_name == "json")

    def encode(self, message: bytes) -> bytes:
        return message


class _SingleMemberGzip(GzipCompression):
    """Unpacks one gzip member and refuses more, as gRPC does.

    The library's time grows with the square of their number, which the size limit does not bound.
    """

    def decompress(
        self, data: bytes | bytearray | memoryview, read_max_bytes: int | None = None
    ) -> bytes:
        message = _gunzip(data, SMALL_BYTES)
        return Gzipped(data) if message is None else message


def _gunzip(data: bytes | bytearray | memoryview, max_bytes: int) -> bytes | None:
    """Returns None if there is more than `max_bytes`."""
    decompressor = zlib.decompressobj(_GZIP_FORMAT)
    try:
        message = decompressor.decompress(data, max_bytes + 1)
    except zlib.error:
        problem = "the message is not valid gzip"
        raise NanoserveError(Reason.INVALID_FIELD, problem, field=None) from None
    if len(message) > max_bytes:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise NanoserveError(Reason.INVALID_FIELD, _NOT_ONE_MEMBER, field=None)
    return message


CODECS = _PassThroughCodec("proto"), _PassThroughCodec("json")
COMPRESSIONS = (_SingleMemberGzip(),)


def message_from_json(data: bytes, message_type: type[Message]) -> Message:
    """Refuses a field that the message does not have, because it might change the answer."""
    body = checks.parse_json("the message", data)
    if not isinstance(body, dict):
        checks.refuse("the message", "a JSON object", body)
    if checks.has_more_values(body, _MAX_JSON_VALUES):
        problem = f"the message has over {_MAX_JSON_VALUES:,} values; send it in binary, not JSON"
        raise NanoserveError(Reason.PROMPT_TOO_LONG, problem, field=None, limit=_MAX_JSON_VALUES)
    long_texts: dict[str, str] = {}
    try:
        if len(data) > _MAX_SCANNED_LENGTH:
            body = _set_long_texts_aside(body, long_texts)
        message = json_format.ParseDict(body, message_type())
        if long_texts:
            _put_long_texts_back(message, long_texts)
        return message
    except Exception as error:  # Some values of the wrong type get past its own ParseError.
        name = message_type.DESCRIPTOR.full_name
        problem = f"the message is not a valid {name}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_FIELD, problem, field=None) from None


def _set_long_texts_aside(value: Any, long_texts: dict[str, str]) -> Any:
    """Replaces each long string with a random label, under which `long_texts` keeps it."""
    if isinstance(value, dict):
        return {key: _set_long_texts_aside(item, long_texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_set_long_texts_aside(item, long_texts) for item in value]
    if not isinstance(value, str) or len(value) <= _MAX_SCANNED_LENGTH:
        return value
    label = f"a long text ({secrets.token_hex(8)})"
    long_texts[label] = value
    return label


def _put_long_texts_back(message: Message, long_texts: dict[str, str]) -> None:
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and field.is_repeated:
            value[:] = [long_texts.get(each, each) for each in value]
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, long_texts.get(value, value))
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for each in value if field.is_repeated else [value]:
                _put_long_texts_back(each, long_texts)


def reply_to_json(reply: Message) -> str:
    return to_json(json_format.MessageToDict(reply))


def reply_fragments(reply: Message) -> Iterator[str]:
    """Is `reply_to_json` for a large reply, whose lists are converted an item at a time."""
    if reply.ByteSize() <= SMALL_BYTES:
        yield reply_to_json(reply)
        return
    others = {}
    separator = "{"
    for field, value in reply.ListFields():
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            others[field.name] = value
            continue
        yield f"{separator}{to_json(field.json_name)}:{'[' if field.is_repeated else ''}"
        for index, item in enumerate(value if field.is_repeated else [value]):
            yield "," if index else ""
            yield from reply_fragments(item)
        yield "]" if field.is_repeated else ""
        separator = ","
    for name, value in json_format.MessageToDict(type(reply)(**others)).items():
        yield f"{separator}{to_json(name)}:"
        yield from json_fragments(value)
        separator = ","
    yield "}"
