"""Measures how many tokens one router can relay to 256 streams, over gRPC and over HTTP.

A simulated worker makes the tokens. The clients here speak just enough HTTP/2 and HTTP/1.1, on one
thread, because standard clients would use more of the machine than the router does.
"""

import argparse
import json
import re
import selectors
import socket
import statistics
import struct
import time
from collections import defaultdict
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import pairwise

import psutil

from benchmarks.support.simulated_cluster import SimulatedCluster
from nanoserve.common.cluster.addresses import split_address
from nanoserve.protos.inference_pb2 import GenerateRequest, GenerateStreamResponse, SamplingParams
from nanoserve.protos.worker_pb2 import Capabilities

_NUM_STREAMS = 256
_MAX_TOKENS = 8000
_WORKER_LIMITS = Capabilities(
    block_size=256,
    num_blocks=32 * _NUM_STREAMS,
    max_seq_len=8192,
    max_num_seqs=_NUM_STREAMS,
    max_num_batched_tokens=8192,
)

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


def grpc_messages(address: str) -> Messages:
    """Opens all the streams on one HTTP/2 connection."""
    with (
        socket.create_connection(split_address(address)) as connection,
        connection.makefile("rb") as reader,
    ):
        connection.sendall(_PREFACE + b"".join(_opening_frames(address)))
        while True:
            header = reader.read(_FRAME_HEADER_BYTES)
            payload = reader.read(int.from_bytes(header[:3]))
            frame_type, flags, stream_id = struct.unpack(">BBI", header[3:])
            if frame_type == _DATA:
                # A message this small always has one frame to itself.
                response = GenerateStreamResponse.FromString(payload[_GRPC_PREFIX.size :])
                yield stream_id, len(response.delta.token_ids)
            elif frame_type in (_SETTINGS, _PING) and not flags & _FLAG_ACK:
                echo = payload if frame_type == _PING else b""
                connection.sendall(_frame(frame_type, _FLAG_ACK, 0, echo))


def _opening_frames(address: str) -> list[bytes]:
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
    request = GenerateRequest(prompt="a", sampling=SamplingParams(max_tokens=_MAX_TOKENS))
    body = _GRPC_PREFIX.pack(0, request.ByteSize()) + request.SerializeToString()

    window = struct.pack(">I", 1 << 30)  # The flow-control window is too large to run out.
    frames = [
        _frame(_SETTINGS, 0, 0, _INITIAL_WINDOW_SIZE + window),
        _frame(_WINDOW_UPDATE, 0, 0, window),
    ]
    for stream_id in range(1, 2 * _NUM_STREAMS, 2):  # A client's streams have odd ids.
        frames.append(_frame(_HEADERS, _FLAG_END_HEADERS, stream_id, header_block))
        frames.append(_frame(_DATA, _FLAG_END_STREAM, stream_id, body))
    return frames


def _frame(frame_type: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, stream_id) + payload


def http_messages(address: str) -> Messages:
    """Opens one HTTP/1.1 connection for each stream."""
    chat = [{"role": "user", "content": "a"}]
    body = json.dumps(
        {"messages": chat, "max_tokens": _MAX_TOKENS, "stream": True, "return_token_ids": True}
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(_NUM_STREAMS):
            connection = stack.enter_context(socket.create_connection(split_address(address)))
            connection.sendall((head + body).encode())
            selector.register(connection, selectors.EVENT_READ, connection)
        while True:
            time.sleep(0.001)  # Reading several connections at each wake-up takes less CPU time.
            for key, _ in selector.select():
                received = key.data.recv(1 << 16)
                for token_ids in re.findall(rb'"token_ids":\[([\d,]+)\]', received):
                    yield key.fd, token_ids.count(b",") + 1


def measure(
    messages: Messages, router: psutil.Process, warm_up_seconds: float, seconds: float
) -> str:
    start = time.perf_counter() + warm_up_seconds
    arrival_times: dict[int, list[float]] = defaultdict(list)  # by stream
    total_tokens = 0
    for stream_id, num_tokens in messages:
        now = time.perf_counter()
        if now > start + seconds:
            break
        if now > start:
            if not arrival_times:
                router.cpu_percent()  # The next call reports the use since this one.
            arrival_times[stream_id].append(now)
            total_tokens += num_tokens
    router_cpu_percent = router.cpu_percent()
    assert len(arrival_times) == _NUM_STREAMS, "some streams received nothing"

    num_messages = 0
    gaps_ms = []
    for times in arrival_times.values():
        num_messages += len(times)
        gaps_ms += [1000 * (later - earlier) for earlier, later in pairwise(times)]
    return (
        f"{total_tokens / seconds:,.0f} tokens/s in {num_messages / seconds:,.0f} messages/s;"
        f" gap median {statistics.median(gaps_ms):.1f} ms,"
        f" p99 {statistics.quantiles(gaps_ms, n=100)[-1]:.1f} ms;"
        f" router at {router_cpu_percent:.0f}% of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens-per-second", type=float, default=21_000, help="that the worker offers"
    )
    parser.add_argument("--seconds", type=float, default=10, help="that each round is measured")
    parser.add_argument("--warm-up-seconds", type=float, default=3, help="before each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with SimulatedCluster() as cluster:
        step_seconds = _NUM_STREAMS / arguments.tokens_per_second
        cluster.add_replica(step_seconds, _WORKER_LIMITS)
        router = cluster.add_router()
        for _ in range(arguments.rounds):
            clients = {
                "gRPC": grpc_messages(router.grpc_address),
                "HTTP": http_messages(router.http_address),
            }
            for name, messages in clients.items():
                with closing(messages):
                    figures = measure(
                        messages, router.process, arguments.warm_up_seconds, arguments.seconds
                    )
                print(f"{name}: {figures}", flush=True)
                time.sleep(1)  # The router needs a moment to cancel the streams.


if __name__ == "__main__":
    main()
