"""Starts each peer, with the fastest settings that we found for it."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

from benchmarks import ROOT
from benchmarks.peers import install
from benchmarks.peers.precisions import FOUR_BIT_TYPE
from benchmarks.support.limits import NUM_CORES
from benchmarks.support.targets import TIMEOUT_SECONDS, LoadTarget
from nanoserve import NanoserveError
from nanoserve.bench.streams import OpenAiStream

PORT = object()  # `serve_peer` replaces this word of a command with a free port.


def openvino(model: str, bits: int) -> AbstractContextManager[LoadTarget]:
    folder = install.openvino_model(model, "fp16" if bits == 16 else f"int{bits}")
    python = install.environment("openvino") / "bin/python"
    settings = "max_num_batched_tokens=512", "KV_CACHE_PRECISION=f16"
    return serve_peer(python, "-m", "benchmarks.peers.serve_openvino", PORT, folder, *settings)


def llama_cpp(
    model: str, bits: int, avx2: bool, concurrency: int
) -> AbstractContextManager[LoadTarget]:
    if bits == 4:
        weights = FOUR_BIT_TYPE
    elif bits == 8:
        weights = "q8_0"
    elif "avx512_bf16" in install.cpu_features() and not avx2:
        weights = "bf16"
    else:
        weights = "f16"
    model_file = install.gguf_file(model, weights)
    program = install.llama_cpp_program("llama-server", avx2)
    # It gets no more slots than are used. An idle slot keeps its keys, which slows attention.
    sizes = "--threads", NUM_CORES, "--parallel", concurrency, "--ctx-size", 16384
    settings = "--kv-unified", "--flash-attn", "on", "--cache-ram", 0, "--load-mode", "none"
    return serve_peer(
        program, "--model", model_file, "--port", PORT, "--offline", *sizes, *settings
    )


def transformers(model: str) -> AbstractContextManager[LoadTarget]:
    python = install.environment("transformers") / "bin/python"
    folder = install.model_folder(model)
    return serve_peer(python, "-m", "benchmarks.peers.serve_transformers", PORT, folder)


@contextmanager
def serve_peer(*command: object) -> Iterator[LoadTarget]:
    """Runs a server's command, waits until it answers, and warms it up."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    words = [str(port if word is PORT else word) for word in command]
    environment = os.environ | install.NO_TELEMETRY
    # A peer's own Python finds the `benchmarks` package through PYTHONPATH.
    search_path = str(ROOT), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(path for path in search_path if path)

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT, env=environment)
        try:
            stream = _connect_when_ready(process, port)
            if stream is None:
                log.seek(0)
                raise SystemExit(f"{' '.join(words)} ended:\n{log.read()[-2000:]}")
            target = LoadTarget(stream, process)
            target.warm_up()
            yield target
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in process.children(recursive=True):
                    child.kill()
                process.kill()
            process.wait()


def _connect_when_ready(process: psutil.Popen, port: int) -> OpenAiStream | None:
    """Returns None if the process ends before it answers."""
    while process.poll() is None:
        try:
            return OpenAiStream(f"http://127.0.0.1:{port}", silence_seconds=TIMEOUT_SECONDS)
        except NanoserveError:
            time.sleep(0.2)
    return None
