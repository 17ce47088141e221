"""gRPC-Web's text format, in which both bodies are base64. The library has only the binary one.

Google's gRPC-Web client streams only in this format.
"""

import base64
import binascii
import re

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanoserve.common.errors import NanoserveError, Reason

TEXT_TYPE = "application/grpc-web-text"
_BINARY_TYPE = "application/grpc-web"
# A sender encodes each of its writes by itself, so there can be padding in the middle of a body.
_AFTER_PADDING = re.compile(rb"(?<==)(?!=)")


class TextFormatCall:
    """Makes one call in the text format look like one in the binary format."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive_text = receive
        self._send_text = send
        self._undecoded = b""  # the start of a group of four characters

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        _replace_content_type(scope, TEXT_TYPE, _BINARY_TYPE)
        await app(scope, self._receive, self._send)

    async def _receive(self) -> Message:
        event = await self._receive_text()
        if event["type"] != "http.request":
            return event
        text = self._undecoded + event.get("body", b"")
        end = len(text) - len(text) % 4 if event.get("more_body") else len(text)
        self._undecoded = text[end:]
        try:
            writes = _AFTER_PADDING.split(text[:end])
            body = b"".join(base64.b64decode(each, validate=True) for each in writes)
        except binascii.Error:
            message = "the body is not valid base64"
            raise NanoserveError(Reason.INVALID_FIELD, message, field=None) from None
        return {**event, "body": body}

    async def _send(self, event: Message) -> None:
        if event["type"] == "http.response.start":
            _replace_content_type(event, _BINARY_TYPE, TEXT_TYPE)
        else:
            event["body"] = base64.b64encode(event["body"])
        await self._send_text(event)


def _replace_content_type(scope_or_event: Message, old: str, new: str) -> None:
    """Keeps a suffix such as +proto."""
    headers = MutableHeaders(scope=scope_or_event)
    if "content-type" in headers:
        headers["content-type"] = headers["content-type"].replace(old, new)
