"""Runs the commands of docs/migrating.md, with tiny models in place of those that they name."""

import json
import re
import shlex
import socket
import ssl
import sys
import urllib.error
import urllib.request

import pytest

from nanoserve import Client, NanoserveError
from nanoserve.cli import main, services
from nanoserve.cli.parser import build_parser
from nanoserve.common.config.vllm.kinds import Alias
from nanoserve.common.config.vllm.options import OPTIONS
from nanoserve.router.auth import access_of
from tests.support.adapters import save_adapter
from tests.support.certificates import save_certificate
from tests.support.checkpoints import save_checkpoint
from tests.support.command_lines import settings_of
from tests.support.gguf_files import TinyGguf
from tests.support.hub import NAME, running_hub
from tests.support.local import ROOT, greedy
from tests.support.pooling_models import save_encoder
from tests.support.quantizers import write_awq
from tests.support.servers import Service, run_cli
from tests.support.tools import QUESTION, TOOLS

PAGE = (ROOT / "docs/migrating.md").read_text()
SETTINGS_PAGE = (ROOT / "docs/settings.md").read_text()
CONFIG = re.search(r"```yaml\n(.*?)```", SETTINGS_PAGE, re.DOTALL)[1]


def commands_in(text):
    """The words after `nanoserve`, for each command in the text's shell blocks."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    return [shlex.split(line)[1:] for line in blocks.replace("\\\n", " ").splitlines()]


FROM_VLLM = commands_in(PAGE.partition("## From nano-vLLM")[0])
SERVERS = [words for words in commands_in(PAGE) if words[0] == "serve"]
CHATS = [words for words in commands_in(PAGE) if words[0] == "chat"]
# What each of vLLM's command lines must mean.
MEANINGS = [
    {"host": "0.0.0.0", "http_port": 8000, "api_key": "token-abc123"},
    {"reasoning_format": "think", "max_seq_len": 4096},
    {"tool_format": "hermes", "sampling_defaults": "neutral"},
    {"tensor_parallel_size": 2, "max_seq_len": None, "enforce_eager": True},
    {
        "model_names": ["llama", "chat"],
        "adapter_paths": {"sql": "./sql-lora", "legal": "./legal-lora"},
    },
    {"quantization": "stored", "dtype": "float16", "max_num_seqs": 64, "kvcache_block_size": 32},
    {"max_num_batched_tokens": 2000, "seed": 42, "speculative_model": "ngram"},
    {"tokenizer": "Qwen/Qwen3-0.6B", "enable_prefix_caching": False},
    {"tls_cert": "server.crt", "tls_key": "server.key"},
    {"http_port": 8080, "max_seq_len": 4000, "model_names": ["chat", "smol"]},
]


def test_ten_command_lines_of_vllm_mean_what_they_do_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(CONFIG)
    assert len(FROM_VLLM) == 10
    for words, meaning in zip(FROM_VLLM, MEANINGS, strict=True):
        settings = settings_of(words)
        assert {name: getattr(settings, name) for name in meaning} == meaning
    for words in SERVERS:
        access_of(settings_of(words))
    for words in CHATS:
        assert build_parser().parse_args(words).model_word == words[1]


def test_no_server_without_a_key_listens_beyond_loopback():
    with pytest.raises(NanoserveError, match="--allow-anonymous"):
        access_of(settings_of("serve m --host 0.0.0.0 --port 8000"))


def test_the_page_names_every_alias_and_only_flags_that_exist():
    section = PAGE.partition("### Flags")[2].partition("### What differs")[0]
    named = {flag.replace("-", "_") for flag in re.findall(r"`--([a-z-]+[a-z])[` ]", section)}
    aliases = {name: each.setting for name, each in OPTIONS.items() if isinstance(each, Alias)}
    renamed = {name for name, setting in aliases.items() if name != setting}
    assert renamed <= named <= {*OPTIONS, *aliases.values()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, thinking_model):
    """Holds the files that the commands name."""
    folder = tmp_path_factory.mktemp("migrating")
    for seed, name in enumerate(["sql-lora", "legal-lora"]):
        save_adapter(folder / name, thinking_model, seed)
    save_certificate(folder / "server")
    (folder / "config.yaml").write_text(re.sub("model: .*", f"model: {thinking_model}", CONFIG))
    return folder


@pytest.fixture
def with_tiny_models(thinking_model, tmp_path):
    def tiny_model_for(name):
        if "gguf" in name.lower():
            return TinyGguf(tmp_path / "base").save(tmp_path / "model.gguf")
        if name == "Qwen/Qwen3-0.6B":  # the tokenizer for the GGUF file before it
            return tmp_path / "base"
        if "AWQ" in name:
            sizes = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 128}
            save_checkpoint(tmp_path, **sizes)
            write_awq(tmp_path, group_size=32)
            return tmp_path
        return save_encoder(tmp_path) if "e5" in name else thinking_model

    def with_tiny_models(words):
        is_model = re.compile(r"\w[\w-]*/[\w.:-]+|\w+\.gguf").fullmatch
        return [str(tiny_model_for(word)) if is_model(word) else word for word in words]

    return with_tiny_models


def marked(words):
    """The lines with keys and with adapters run in CI."""
    is_slow = "--api-key" in words or "--lora-modules" in words
    return pytest.param(words, marks=pytest.mark.slow if is_slow else pytest.mark.sweep)


@pytest.mark.parametrize("words", [marked(each) for each in SERVERS], ids=lambda words: words[1])
def test_each_server_starts_and_answers_under_all_its_names(
    words, with_tiny_models, folder, monkeypatch
):
    monkeypatch.chdir(folder)
    # Of two equal flags, the last counts.
    words = [*with_tiny_models(words), "--port", "0", "--grpc-port", "0"]
    settings = settings_of(words)
    with Service(*words) as server:
        port = server.wait_for_log(r"ready: .* HTTP \S+:(\d+)", 120)[1]
        scheme = "https" if settings.tls_cert else "http"
        tls = ssl.create_default_context(cafile="server.crt")

        def call(path, key=settings.api_key, **body):
            data = json.dumps(body).encode() if body else None
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            request = urllib.request.Request(f"{scheme}://127.0.0.1:{port}/v1{path}", data, headers)
            return json.load(urllib.request.urlopen(request, context=tls, timeout=60))

        names = [*settings.model_names, *sorted(settings.adapter_paths)]
        assert [each["id"] for each in call("/models")["data"]] == names
        if "--runner" in words:
            assert call("/embeddings", model=names[0], input="a")["data"][0]["embedding"]
            client = Client(f"127.0.0.1:{port}", tls_ca="server.crt", retry_seconds=0)
            with client, pytest.raises(NanoserveError, match="is an HTTP address"):
                client.model_info()
            return

        request = {"messages": QUESTION, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
        replies = [call("/chat/completions", model=name, **request) for name in names]
        assert {reply["usage"]["completion_tokens"] for reply in replies} == {12}
        # The model's names give one answer, and each adapter another.
        messages = {str(reply["choices"][0]["message"]) for reply in replies}
        assert len(messages) == 1 + len(settings.adapter_paths)
        usage = call("/chat/completions", model=names[0], **request)["usage"]
        was_cached = usage["prompt_tokens_details"]["cached_tokens"] > 0
        assert was_cached == settings.enable_prefix_caching
        if "--tool-call-parser" in words:
            request = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "required", "seed": 0}
            reply = call("/chat/completions", parallel_tool_calls=False, **request)
            assert reply["choices"][0]["finish_reason"] == "tool_calls"
        if settings.api_key:
            with pytest.raises(urllib.error.HTTPError, match="401"):
                call("/models", key="wrong")
            assert_only_the_router_has(settings.api_key, server)


def assert_only_the_router_has(key, server):
    assert key not in server.log
    for child in server.process.children():
        assert key not in " ".join(child.cmdline())
        assert (key in child.environ().values()) == ("router" in child.cmdline())


@pytest.mark.sweep
@pytest.mark.parametrize("words", CHATS, ids=len)
def test_each_chat_starts_its_model(words, with_tiny_models):
    # With a setting of the engine, the command does not look for a running server.
    flags = "--max-tokens", 5, "--ignore-eos", "--max-seq-len", 256
    result = run_cli(*with_tiny_models(words), *flags, input="Hello\n/bye\nnever sent\n")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("[5 tokens") == 1


@pytest.mark.parametrize(
    ("flags", "may_move"),
    [("", False), ("--port 8000", True), ("--port 8001 --grpc-port 50051", False)],
)
def test_grpc_may_move_only_for_a_server_that_names_just_its_http_port(
    monkeypatch, flags, may_move
):
    monkeypatch.delenv("NANOSERVE_HTTP_PORT")
    calls = []
    monkeypatch.setattr(services, "serve", lambda _, may_move_grpc: calls.append(may_move_grpc))
    monkeypatch.setattr(main, "set_up_logs", lambda *_: None)
    main._run_service(build_parser().parse_args(["serve", "m", *flags.split()]))
    assert calls == [may_move]


@pytest.mark.slow
def test_a_second_server_moves_its_grpc_port_and_downloads_an_adapter(
    thinking_model, folder, tmp_path
):
    # The test's own port stands in for the default one, which others on this machine may use.
    script = """if True:
        import sys
        from nanoserve.cli.services import serve
        from nanoserve.common.telemetry.logs import set_up_logs
        from tests.support.command_lines import settings_of

        set_up_logs()
        serve(settings_of(sys.argv[1:]), may_move_grpc=True)
    """
    with socket.create_server(("127.0.0.1", 0)) as taken, running_hub(tmp_path) as hub:
        hub.push(folder / "sql-lora")
        ports = "--port", 0, "--grpc-port", taken.getsockname()[1]
        adapters = f"remote={NAME}", f"local={folder}/sql-lora"
        words = "serve", thinking_model, *ports, "--lora-modules", *adapters
        env = hub.env | {"HF_HUB_CACHE": str(tmp_path / "hub")}
        with Service(*words, command=[sys.executable, "-c", script], env=env, cwd=ROOT) as server:
            address = server.wait_for_log(r"ready: .* gRPC (\S+)", 120)[1]
            assert "is taken, so gRPC gets a free port" in server.log
            with Client(address) as client:
                answers = [
                    client.generate("a", greedy(12), model=name).token_ids
                    for name in ("remote", "local", "")
                ]
    assert answers[0] == answers[1] != answers[2]
