"""The clients in examples/, built with their own toolchains, against live servers."""

import functools
import json
import os
import re
import signal
import subprocess
import time

import grpc
import pytest

from nanoserve import Chat, Client, SamplingParams
from tests.support.certificates import save_certificate
from tests.support.local import ROOT
from tests.support.servers import free_port, request, serve, status_of, wait_for
from tests.support.tools import TOOL_TEMPLATE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "key-for-examples"
HELLO = [{"role": "user", "content": "Héllo"}]
# "connect" is the TypeScript client on the HTTP port.
each_example = pytest.mark.parametrize(
    "example", ["python", "go", "java", "typescript", "connect"], indirect=True
)
each_full_example = pytest.mark.parametrize(
    "example", ["go", "typescript", "connect"], indirect=True
)


class Example:
    def __init__(self, program, uses_http):
        self._program = program
        self._uses_http = uses_http

    def start(self, server, message, seconds=100, *more, env=None):
        address = server.http if self._uses_http else server.address
        return subprocess.Popen(
            [self._program, address, message, str(seconds), *more],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"LC_ALL": "C.UTF-8"} | (env or {}),
        )

    def __call__(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output = process.communicate(timeout=120)
        return subprocess.CompletedProcess(process.args, process.returncode, *output)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(language):
        out = tmp_path_factory.mktemp(language)
        subprocess.run(["make", language, f"OUT={out}"], cwd=ROOT / "examples", check=True)
        return out / f"{language}-client"

    return build


@pytest.fixture
def example(request, build):
    uses_http = request.param == "connect"
    return Example(build("typescript" if uses_http else request.param), uses_http)


@pytest.fixture(scope="module")
def server(endless_model):
    flags = "--max-num-seqs", 1, "--max-seq-len", 100_000
    greedy = "--override-generation-config", '{"temperature": 0}'
    with serve(endless_model, *flags, *greedy) as server:
        yield server


@pytest.fixture(scope="module")
def tool_server(endless_model):
    # A forced tool call needs a token to end with.
    greedy = "--override-generation-config", '{"temperature": 0, "eos_token_id": 0}'
    with serve(endless_model, "--chat-template", TOOL_TEMPLATE, *greedy) as server:
        yield server


@pytest.fixture(scope="module")
def limited_server(endless_model):
    with serve(endless_model, "--requests-per-minute", 30) as server:
        yield server


@pytest.fixture(scope="module")
def secure_server(endless_model, tmp_path_factory):
    """It needs TLS and a key, samples at random, and is slow while the file `brake` exists."""
    folder = tmp_path_factory.mktemp("secure")
    certificate, key = save_certificate(folder / "server")
    flags = "--tls-cert", certificate, "--tls-key", key, "--api-keys", KEY
    ports = "--grpc-port", free_port(), "--http-port", free_port()
    env = {"PYTHONPATH": str(ROOT / "tests/support/faulty"), "SLOW_WHILE": str(folder / "brake")}
    with serve(endless_model, *flags, *ports, env=env) as server:
        server.http = server.http.replace("http:", "https:")
        server.brake = folder / "brake"
        server.client_env = {"NANOSERVE_API_KEY": KEY, "TLS_CA": str(certificate)}
        with Client(server.address, api_key=KEY, tls_ca=certificate) as server.client:
            yield server


def assert_is_the_start_of(text, client, prompt, **sampling):
    """An example cancels after 200 tokens, or a few more if they came in one piece."""
    enough = client.generate(prompt, SamplingParams(max_tokens=190, **sampling))
    more = client.generate(prompt, SamplingParams(max_tokens=300, **sampling))
    assert len(enough.text) > 10
    assert text.startswith(enough.text[:-1])
    assert more.text.startswith(text[: len(more.text) - 1])


@each_example
def test_it_streams_and_then_cancels(example, server):
    """The model never stops by itself."""
    result = example(server, "Héllo")
    assert (result.returncode, result.stderr) == (0, b"")
    assert wait_for(lambda: status_of(server).schedulers[0].load.running == 0)
    with Client(server.address) as client:
        assert_is_the_start_of(result.stdout.decode(), client, HELLO)


@each_example
def test_it_names_a_reason_and_keeps_its_deadline(example, server):
    refused = example(server, "x" * 100_001)
    assert (refused.returncode, b"PROMPT_TOO_LONG: the prompt has" in refused.stderr) == (1, True)
    blocking_stream = server.stub.GenerateStream(request("a", ignore_eos=True))
    next(blocking_stream)
    late = example(server, "Hello", seconds=1)
    blocking_stream.cancel()
    assert late.returncode == 1
    assert b"deadlineexceeded" in late.stderr.lower().replace(b"_", b"")


@pytest.mark.parametrize("example", ["python", "go", "java", "typescript"], indirect=True)
def test_it_retries_when_the_server_says(example, limited_server):
    with pytest.raises(grpc.RpcError) as caught:
        [limited_server.stub.Generate(request("a", max_tokens=1)) for _ in range(100)]
    wait = int(dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]) / 1000
    start = time.monotonic()
    result = example(limited_server, "Hello")
    assert result.returncode == 0
    assert time.monotonic() - start > wait - 0.5
    assert result.stderr.count(b"retrying") <= 1, "it waits for as long as it is told to"


@each_full_example
def test_it_reads_an_errors_data(example, server):
    assert example(server, "x" * 100_001).stderr.endswith(b" [limit 100000] [field chat]\n")


@pytest.mark.parametrize("example", ["go", "typescript"], indirect=True)
def test_it_runs_a_tool_and_sends_the_result_back(example, tool_server):
    integer = {"type": "integer", "minimum": -(10**6), "maximum": 10**6}
    schema = {"type": "object", "required": ["a", "b"], "properties": {"a": integer, "b": integer}}
    function = {"name": "multiply", "description": "Multiplies two integers."}
    tools = [{"type": "function", "function": function | {"parameters": schema, "strict": True}}]
    result = example(tool_server, "Héllo", 100, "tools")
    assert (result.returncode, result.stderr) == (0, b"")

    with Client(tool_server.address) as client:
        choice = {"function": {"name": "multiply"}}
        [call] = client.generate(Chat(HELLO, tools=tools, tool_choice=choice)).tool_calls
        arguments = json.loads(call.arguments)
        product = str(arguments["a"] * arguments["b"])
        sent_back = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        history = [
            *HELLO,
            {"role": "assistant", "tool_calls": [sent_back]},
            {"role": "tool", "tool_call_id": call.id, "content": product},
        ]
        line = f"multiply({call.arguments}) = {product}\n"
        assert result.stdout.decode().startswith(line)
        answer = result.stdout.decode().removeprefix(line)
        assert_is_the_start_of(answer, client, Chat(history, tools=tools))


@pytest.mark.parametrize("example", ["python", "go", "typescript", "connect"], indirect=True)
def test_it_reaches_a_server_over_tls_and_is_told_that_its_key_is_wrong(example, secure_server):
    env = secure_server.client_env | {"NANOSERVE_API_KEY": "wrong"}
    result = example(secure_server, "Hello", env=env)
    assert result.returncode == 1
    assert result.stderr.startswith(b"UNAUTHENTICATED: the API key is missing or wrong")


def start_slowly(example, server):
    """Returns the example in the middle of its stream, and what it has printed."""
    server.brake.touch()
    process = example.start(server, "Héllo", env=server.client_env)
    return process, b"".join(process.stdout.read(1) for _ in range(10))


@each_full_example
def test_it_resumes_after_its_router_is_killed(example, secure_server):
    process, start = start_slowly(example, secure_server)
    secure_server.child("router").kill()
    secure_server.brake.unlink()
    rest, log = process.communicate(timeout=120)
    assert process.returncode == 0, log
    num_tokens, seed = re.search(rb"retrying after (\d+) tokens, with seed (\d+)", log).groups()
    assert 0 < int(num_tokens) < 150
    assert_is_the_start_of((start + rest).decode(), secure_server.client, HELLO, seed=int(seed))


@pytest.mark.parametrize("example", ["typescript", "connect"], indirect=True)
def test_the_callers_own_cancel_is_not_resumed(example, secure_server):
    process, _ = start_slowly(example, secure_server)
    process.send_signal(signal.SIGINT)
    _, log = process.communicate(timeout=120)
    secure_server.brake.unlink()
    assert (process.returncode, log) == (1, b"Canceled: interrupted\n")
