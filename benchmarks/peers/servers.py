"""Starts each peer, with the fastest settings that we found for it."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.contenders import Contender
from benchmarks.peers import install
from nanoserve import NanoserveError
from nanoserve.bench.streams import OpenAiStream

_HERE = Path(__file__).parent
PORT = object()  # in a command, stands for a free one


@contextmanager
def serving(*command: object) -> Iterator[Contender]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(port if word is PORT else word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | install.NO_TELEMETRY
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT, env=environment)
        try:
            while not (stream := _connect(port)):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(words)} ended:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Contender(stream, process).warmed_up()
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in *process.children(recursive=True), process:
                    each.kill()
            process.wait()


def _connect(port: int) -> OpenAiStream | None:
    with suppress(NanoserveError):
        return OpenAiStream(f"http://127.0.0.1:{port}")
    return None
