"""Clients that open many long streams, and speak just enough HTTP/2 and HTTP/1.1, on one thread.

Standard clients would use more of the machine than the router does.
"""

import json
import re
import selectors
import socket
import struct
import time
from collections.abc import Generator
from contextlib import ExitStack

from nanoserve.common.cluster.addresses import split_address
from nanoserve.protos.inference_pb2 import GenerateRequest, GenerateStreamResponse, SamplingParams

MAX_TOKENS = 8000  # in each stream

# HTTP/2's connection preface, frame types, flags and one setting.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA = 0
_HEADERS = 1
_SETTINGS = 4
_PING = 6
_WINDOW_UPDATE = 8
_FLAG_ACK = 1
_FLAG_END_STREAM = 1
_FLAG_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = b"\0\4"
_FRAME_HEADER_BYTES = 9
# Each gRPC message begins with a flag for compression and the message's length.
_GRPC_PREFIX = struct.Struct(">BI")

# For each message that arrives, a client yields the id of its stream and its number of tokens.
Messages = Generator[tuple[int, int], None, None]


def grpc_messages(address: str, num_streams: int) -> Messages:
    """Opens all the streams on one HTTP/2 connection."""
    with (
        socket.create_connection(split_address(address)) as connection,
        connection.makefile("rb") as reader,
    ):
        connection.sendall(_PREFACE + b"".join(_opening_frames(address, num_streams)))
        while True:
            header = reader.read(_FRAME_HEADER_BYTES)
            payload = reader.read(int.from_bytes(header[:3]))
            frame_type, flags, stream_id = struct.unpack(">BBI", header[3:])
            if frame_type == _DATA:
                # A message this small always has one frame to itself.
                response = GenerateStreamResponse.FromString(payload[_GRPC_PREFIX.size :])
                yield stream_id, len(response.delta.token_ids)
            elif frame_type == _HEADERS and flags & _FLAG_END_STREAM:
                raise SystemExit("a stream has ended before the measurement")
            elif frame_type in (_SETTINGS, _PING) and not flags & _FLAG_ACK:
                echo = payload if frame_type == _PING else b""
                connection.sendall(_frame(frame_type, _FLAG_ACK, 0, echo))


def _opening_frames(address: str, num_streams: int) -> list[bytes]:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/nanoserve.v1.InferenceService/GenerateStream",
        ":authority": address,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    # In HPACK, an uncompressed header is a zero, then the name and the value after their lengths.
    header_block = b""
    for name, value in headers.items():
        header_block += f"\0{chr(len(name))}{name}{chr(len(value))}{value}".encode()
    request = GenerateRequest(prompt="a", sampling=SamplingParams(max_tokens=MAX_TOKENS))
    body = _GRPC_PREFIX.pack(0, request.ByteSize()) + request.SerializeToString()

    window = struct.pack(">I", 1 << 30)  # The flow-control window is too large to run out.
    frames = [
        _frame(_SETTINGS, 0, 0, _INITIAL_WINDOW_SIZE + window),
        _frame(_WINDOW_UPDATE, 0, 0, window),
    ]
    for stream_id in range(1, 2 * num_streams, 2):  # A client's streams have odd ids.
        frames.append(_frame(_HEADERS, _FLAG_END_HEADERS, stream_id, header_block))
        frames.append(_frame(_DATA, _FLAG_END_STREAM, stream_id, body))
    return frames


def _frame(frame_type: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, stream_id) + payload


def http_messages(address: str, num_streams: int) -> Messages:
    """Opens one HTTP/1.1 connection for each stream."""
    chat = [{"role": "user", "content": "a"}]
    body = json.dumps(
        {"messages": chat, "max_tokens": MAX_TOKENS, "stream": True, "return_token_ids": True}
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(num_streams):
            connection = stack.enter_context(socket.create_connection(split_address(address)))
            connection.sendall((head + body).encode())
            selector.register(connection, selectors.EVENT_READ, connection)
        while True:
            time.sleep(0.001)  # Reading several connections at each wake-up takes less CPU time.
            for key, _ in selector.select():
                received = key.data.recv(1 << 16)
                for token_ids in re.findall(rb'"token_ids":\[([\d,]+)\]', received):
                    yield key.fd, token_ids.count(b",") + 1
