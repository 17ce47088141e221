"""A small HTTP client. Each call has a connection of its own, to a port of this machine."""

import asyncio
import json
import random
import re
import string
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

ANSWERED = "answered"
CLOSED = "closed"

_READ_BYTES = 1 << 16
_ERROR_CODE = re.compile(rb'"code":"(\w+)"')
_USAGE = re.compile(rb'"total_tokens":(\d+)')


class Reply(NamedTuple):
    """How a call ended."""

    outcome: str  # ANSWERED, CLOSED, or a status with its reason, such as "400 INVALID_FIELD"
    seconds: float  # from the request's last byte to the reply's first
    num_tokens: int = 0  # of the prompts and the answers

    @property
    def is_refusal(self) -> bool:
        return self.outcome[0].isdigit()


def encode_post(key: str, path: str, body: Mapping[str, object]) -> bytes:
    content = json.dumps(body).encode()
    return encode_head(key, path, len(content)) + content


def encode_head(key: str, path: str, content_length: int) -> bytes:
    lines = (
        f"POST {path} HTTP/1.1",
        "host: 127.0.0.1",
        f"authorization: Bearer {key}",
        "content-type: application/json",
        f"content-length: {content_length}",
        "connection: close",
    )
    return "\r\n".join([*lines, "", ""]).encode()


def random_text(num_tokens: int) -> str:
    """Each letter is one token, and no two texts share a block of the prefix cache."""
    return "".join(random.choices(string.ascii_lowercase, k=num_tokens))


@asynccontextmanager
async def sent(port: int, request: bytes) -> AsyncIterator[tuple[asyncio.StreamReader, float]]:
    """Sends a request, or a part of one. Gives the reader, and the time of the last byte sent."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        # The pieces are small, so that the transport copies little, and an early refusal is seen.
        view = memoryview(request)
        for start in range(0, len(view), _READ_BYTES):
            writer.write(view[start : start + _READ_BYTES])
            await writer.drain()
        yield reader, time.monotonic()
    finally:
        writer.transport.abort()


async def call(port: int, request: bytes, reads_answer: bool = True) -> Reply:
    """Without `reads_answer`, a call that is accepted stays open until it is cancelled."""
    try:
        async with sent(port, request) as (reader, sent_at):
            status = await read_status(reader)
            seconds = time.monotonic() - sent_at
            if status == "200" and not reads_answer:
                await asyncio.Event().wait()
            tail = await _read_tail(reader)
    except ConnectionError:
        return Reply(CLOSED, 0)
    if status == "200":
        usage = _USAGE.search(tail)
        return Reply(ANSWERED, seconds, int(usage[1]) if usage else 0)
    code = _ERROR_CODE.search(tail)
    return Reply(f"{status} {code[1].decode()}" if code else status, seconds)


async def read_status(reader: asyncio.StreamReader) -> str:
    words = (await reader.readline()).split()
    if len(words) < 2:
        raise ConnectionResetError
    return words[1].decode()


async def _read_tail(reader: asyncio.StreamReader) -> bytes:
    """Reads to the end, and keeps only the last bytes, which hold the usage or the error."""
    tail = b""
    while data := await reader.read(_READ_BYTES):
        tail = (tail + data)[-2048:]
    return tail
