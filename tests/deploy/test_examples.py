"""The clients in examples/, built with their own toolchains, against a live server."""

import os
import subprocess
import time

import grpc
import pytest

from nanoserve import Client, SamplingParams
from tests.support.local import ROOT
from tests.support.servers import request, serve, status_of, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=["python", "go", "java", "typescript"])
def example(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    subprocess.run(["make", request.param, f"OUT={out}"], cwd=ROOT / "examples", check=True)

    def run(server, message, seconds=100):
        command = out / f"{request.param}-client", server.address, message, str(seconds)
        env = os.environ | {"LC_ALL": "C.UTF-8"}
        return subprocess.run(command, capture_output=True, env=env, timeout=120)

    return run


@pytest.fixture(scope="module")
def server(endless_model):
    with serve(endless_model, "--max-num-seqs", 1, "--max-seq-len", 100_000) as server:
        yield server


def test_it_streams_and_then_cancels(example, server):
    with Client(server.address) as client:
        chat = [{"role": "user", "content": "Héllo"}]
        enough, more = (
            client.generate(chat, SamplingParams(temperature=0, max_tokens=n)) for n in (190, 3000)
        )
    assert more.finish_reason == "length", "so it is the example that ends the stream"
    result = example(server, "Héllo")
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.decode().startswith(enough.text[:-1])
    assert more.text.startswith(result.stdout.decode()[: len(more.text) - 1])
    assert wait_for(lambda: status_of(server).schedulers[0].load.running == 0)


def test_it_names_a_reason_and_keeps_its_deadline(example, server):
    refused = example(server, "x" * 100_001)
    assert (refused.returncode, b"PROMPT_TOO_LONG: the prompt has" in refused.stderr) == (1, True)
    blocking_stream = server.stub.GenerateStream(request("a", ignore_eos=True))
    next(blocking_stream)
    late = example(server, "Hello", seconds=1)
    blocking_stream.cancel()
    assert late.returncode == 1
    assert b"deadlineexceeded" in late.stderr.lower().replace(b"_", b"")


def test_it_retries_when_the_server_says(example, endless_model):
    with serve(endless_model, "--requests-per-minute", 10) as server:
        with pytest.raises(grpc.RpcError) as caught:
            [server.stub.Generate(request("a", max_tokens=1)) for _ in range(100)]
        wait = int(dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]) / 1000
        start = time.monotonic()
        assert example(server, "Hello").returncode == 0
        assert time.monotonic() - start > wait - 0.5
