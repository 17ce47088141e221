"""Starts each peer, with the fastest settings that we found for it."""

import os
import socket
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.contenders import PATIENCE_SECONDS, Contender
from benchmarks.limits import THREADS
from benchmarks.peers import install
from nanoserve import NanoserveError
from nanoserve.bench.streams import OpenAiStream

_HERE = Path(__file__).parent
PORT = object()  # in a command, stands for a free one


def openvino(model: str, bits: int, **_: object) -> AbstractContextManager[Contender]:
    folder = install.openvino_model(model, "fp16" if bits == 16 else "int8")
    python = install.environment("openvino") / "bin/python"
    settings = "max_num_batched_tokens=512", "KV_CACHE_PRECISION=f16"
    return serving(python, _HERE / "serve_openvino.py", PORT, folder, *settings)


def llama_cpp(
    model: str, bits: int, avx2: bool, in_flight: int
) -> AbstractContextManager[Contender]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next(line for line in lines if line.startswith(("flags", "Features")))
    has_bf16 = not avx2 and "avx512_bf16" in features
    weights = "q8_0" if bits == 8 else "bf16" if has_bf16 else "f16"
    file = install.llama_cpp_model(model, weights) / "model.gguf"
    target = "avx2" if avx2 else f"{zlib.crc32(features.encode()):x}"  # a build for each processor
    program = install.llama_cpp(target) / "bin/llama-server"
    # No more slots than are used: an idle one keeps its keys, and slows the others' attention.
    sizes = "--threads", THREADS, "--parallel", in_flight, "--ctx-size", 16384
    settings = "--kv-unified", "--flash-attn", "on", "--cache-ram", 0, "--load-mode", "none"
    return serving(program, "--model", file, "--port", PORT, "--offline", *sizes, *settings)


def transformers(model: str, bits: int, **_: object) -> AbstractContextManager[Contender] | None:
    if bits == 8:
        return None
    python = install.environment("transformers") / "bin/python"
    return serving(python, _HERE / "serve_transformers.py", PORT, install.model_folder(model))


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
        return OpenAiStream(f"http://127.0.0.1:{port}", silence_seconds=PATIENCE_SECONDS)
    return None
