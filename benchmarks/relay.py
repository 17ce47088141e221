"""How many tokens one router relays to 256 streams, on each front, from a simulated worker.

The clients speak just enough HTTP/2 and HTTP/1.1, on one thread: stock ones would take more of the
machine than the router does.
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
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise

import psutil

from benchmarks.simulated import SimulatedCluster
from nanoserve.common.cluster.network import split_address
from nanoserve.protos.inference_pb2 import GenerateRequest, GenerateStreamResponse

_STREAMS = 256
_MAX_TOKENS = 8000
_WARM_UP_SECONDS = 3
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8

Arrivals = Iterator[tuple[int, int]]  # a stream, and the tokens in one of its messages


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def grpc_arrivals(address: str) -> Arrivals:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/nanoserve.v1.InferenceService/GenerateStream",
        ":authority": address,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    request = GenerateRequest(prompt="a", sampling={"max_tokens": _MAX_TOKENS}).SerializeToString()
    window = struct.pack(">I", 1 << 30)  # never runs out
    opening = [_frame(_SETTINGS, 0, 0, b"\0\4" + window), _frame(_WINDOW_UPDATE, 0, 0, window)]
    for stream in range(1, 2 * _STREAMS, 2):
        body = struct.pack(">BI", 0, len(request)) + request
        opening += [_frame(_HEADERS, 4, stream, block), _frame(_DATA, 1, stream, body)]
    with socket.create_connection(split_address(address)) as link, link.makefile("rb") as reader:
        link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(opening))
        while True:
            high, low, kind, flags, stream = struct.unpack(">BHBBI", reader.read(9))
            payload = reader.read(high << 16 | low)
            if kind in (_SETTINGS, _PING) and not flags & 1:
                link.sendall(_frame(kind, 1, 0, payload if kind == _PING else b""))
            elif kind == _DATA:  # a message this small has a frame to itself
                yield stream, len(GenerateStreamResponse.FromString(payload[5:]).delta.token_ids)


def http_arrivals(address: str) -> Arrivals:
    chat = [{"role": "user", "content": "a"}]
    body = json.dumps(
        {"messages": chat, "max_tokens": _MAX_TOKENS, "stream": True, "return_token_ids": True}
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as links, selectors.DefaultSelector() as selector:
        for _ in range(_STREAMS):
            link = links.enter_context(socket.create_connection(split_address(address)))
            link.sendall((head + body).encode())
            selector.register(link, selectors.EVENT_READ, link)
        while True:
            time.sleep(0.001)  # so that each wake-up finds several
            for key, _ in selector.select():
                for token_ids in re.findall(rb'"token_ids":\[([\d,]+)\]', key.data.recv(1 << 16)):
                    yield key.fd, token_ids.count(b",") + 1


def measure(arrivals: Arrivals, seconds: float, router: psutil.Process) -> str:
    start, times, tokens = time.perf_counter() + _WARM_UP_SECONDS, defaultdict(list), 0
    for stream, count in arrivals:
        if (now := time.perf_counter()) > start + seconds:
            break
        if now > start:
            if not tokens:
                router.cpu_percent()
            times[stream].append(now)
            tokens += count
    assert len(times) == _STREAMS
    gaps = [1e3 * (b - a) for each in times.values() for a, b in pairwise(each)]
    return (
        f"{tokens / seconds:,.0f} tokens/s in {sum(map(len, times.values())) / seconds:,.0f}"
        f" messages/s; gap median {statistics.median(gaps):.1f} ms,"
        f" p99 {statistics.quantiles(gaps, n=100)[-1]:.1f} ms;"
        f" router at {router.cpu_percent():.0f}% of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens-per-second", type=float, default=21_000, help="on offer")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with SimulatedCluster() as cluster:
        sizes = {"block_size": 256, "num_blocks": 32 * _STREAMS, "max_seq_len": 8192}
        batch = {"max_num_seqs": _STREAMS, "max_num_batched_tokens": 8192}
        cluster.add_replica(_STREAMS / arguments.tokens_per_second, **sizes, **batch)
        router, grpc_address, http_address = cluster.add_router()
        fronts = [("gRPC", grpc_arrivals, grpc_address), ("HTTP", http_arrivals, http_address)]
        for name, connect, address in fronts * arguments.rounds:
            with closing(connect(address)) as arrivals:
                print(
                    f"{name}: {measure(arrivals, arguments.seconds, router)}",
                    flush=True,
                )
            time.sleep(1)


if __name__ == "__main__":
    main()
