"""Tests that a security setting which is missing, empty or misspelt never leaves a server open."""

import json
import stat
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest

from nanoserve import NanoserveError
from nanoserve.common.cluster.link_security import link_key
from nanoserve.common.cluster.protocol import Access
from nanoserve.common.config.setting_checks import misspelt_variables
from nanoserve.common.config.settings import VARIABLES, Settings
from nanoserve.protos.scheduler_pb2 import RecordRequest
from nanoserve.protos.scheduler_pb2_grpc import SchedulerServiceStub
from nanoserve.router.auth import access_of
from tests.support.replicas import router_for
from tests.support.servers import (
    NANOSERVE,
    Service,
    free_port,
    post,
    refusal,
    run_cli,
    serve,
)

BODY = {"prompt": "a", "max_tokens": 1}
KEYED = {"NANOSERVE_API_KEYS": "key-of-alice"}
# A kubelet sets these for the Services nanoserve and nanoserve-http.
FROM_KUBERNETES = {
    "NANOSERVE_SERVICE_HOST": "10.0.0.1",
    "NANOSERVE_PORT": "tcp://10.0.0.1:80",
    "NANOSERVE_HTTP_PORT": "tcp://10.0.0.2:8000",
    "NANOSERVE_HTTP_SERVICE_PORT": "8000",
    "NANOSERVE_HTTP_SERVICE_PORT_HTTP": "8000",
    "NANOSERVE_HTTP_PORT_8000_TCP": "tcp://10.0.0.2:8000",
    "NANOSERVE_HTTP_PORT_8000_TCP_ADDR": "10.0.0.2",
}


def test_the_clients_variable_also_locks_a_server(tiny_model):
    env = {"NANOSERVE_API_KEY": "secret"}
    with serve(tiny_model, env=env) as server:
        assert post(server, "/v1/completions", BODY).status == 401
        # With a key, it does not matter where a request comes from.
        headers = {"Authorization": "Bearer secret", "Host": "llm.example.com"}
        assert post(server, "/v1/completions", BODY, headers).status == 200
        ask = "generate", "a", "--max-tokens", 1, "--server", server.address
        assert run_cli(*ask, env=env).returncode == 0
        for service in "scheduler", "worker":
            assert "secret" not in server.child(service).environ().values()


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["serve"], {"NANOSERVE_API_KEYS": ""}, "NANOSERVE_API_KEYS is empty"),
        (["router"], {"NANOSERVE_API_KEY": ""}, "NANOSERVE_API_KEY is empty"),
        (["serve"], {"NANOSERVE_TLS_CLIENT_CA": ""}, "NANOSERVE_TLS_CLIENT_CA is empty"),
        (["worker"], {"NANOSERVE_CLUSTER_KEY": ""}, "NANOSERVE_CLUSTER_KEY is empty"),
        (["serve"], {"NANOSERVE_APIKEYS": "hunter2"}, "did you mean NANOSERVE_API_KEYS?"),
        (["serve"], KEYED | {"NANOSERVE_API_KEY": "hunter2"}, "api_key is not among api_keys"),
        (["serve", "--host", "0.0.0.0"], {}, "no key is set: set NANOSERVE_API_KEYS, or --allow"),
        (["router", "--host", "::"], {}, "no key is set"),
    ],
)
def test_a_server_does_not_start_by_mistake(tiny_model, words, env, message):
    result = run_cli(*words, tiny_model, env=env, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "access"),
    [
        ({}, Access.UNSET),
        ({"host": "localhost"}, Access.UNSET),
        ({"host": "0.0.0.0", "allow_anonymous": True}, Access.ANONYMOUS),
        ({"host": "0.0.0.0", "tls_client_ca": "ca.pem"}, Access.AUTHENTICATED),
        ({"allow_anonymous": True, "api_keys": "a,b", "api_key": "b"}, Access.AUTHENTICATED),
    ],
)
def test_the_access_that_each_setting_gives(settings, access):
    assert access_of(Settings(**settings)) is access


def test_misspelt_prefixes_are_found_and_kubernetes_variables_are_ignored():
    mistakes = "NANOSERV_API_KEYS", "NANO_SERVE_API_KEY", "nanoserve_api_keys", "NANOSERVE_TOKEN"
    others = {"OPENAI_API_KEY": "", "API_KEYS": "", "NANOSERVE_DTYPE": "", **FROM_KUBERNETES}
    messages = misspelt_variables(dict.fromkeys(mistakes, "x") | others, VARIABLES)
    assert [message.split("'")[1] for message in messages] == list(mistakes)
    assert Settings.resolve("serve", {"model": "m"}, FROM_KUBERNETES) == Settings(model="m")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "http://192.0.2.1"}, 403),
        ({"Origin": "http://localhost.example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8000"}, 403),
        ({"Host": "example.com", "Origin": "http://example.com"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Origin": "http://localhost:5173"}, 200),
        ({"Host": "LOCALHOST.:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "router:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "nanoserve-http.team.svc.cluster.local"}, 200),
        ({"Host": "llm.example.org", "Origin": "https://chat.example.org"}, 200),
    ],
)
def test_a_web_page_cannot_use_a_server_without_keys(tiny_server, headers, status):
    assert post(tiny_server, "/v1/completions", BODY, headers).status == status
    assert post(tiny_server, "/metrics", None, headers).status == status
    assert post(tiny_server, "/health", None, headers).status == 200


def test_a_web_page_is_refused_in_the_dialect_that_it_called(tiny_server):
    page = {"Origin": "https://example.com"}
    for path, outer_type in ("/v1/responses", None), ("/v1/messages", "error"):
        reply = post(tiny_server, path, {}, page)
        body = json.loads(reply.text)
        assert (reply.status, body["error"]["type"]) == (403, "permission_error")
        assert body.get("type") == outer_type


def test_services_on_loopback_make_a_key_that_only_their_user_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    key = link_key(Settings(), "127.0.0.1:1")
    [path] = (tmp_path / "nanoserve").iterdir()
    assert (stat.S_IMODE(path.stat().st_mode), len(key)) == (0o600, 64)
    assert link_key(Settings(), "localhost:2") == key
    assert link_key(Settings(cluster_key_file=str(path)), "192.0.2.1:1") == key
    assert link_key(Settings(trust_network=True), "127.0.0.1:1") is None
    path.write_text("")
    with pytest.raises(NanoserveError, match="must be at least 32"):
        link_key(Settings(), "127.0.0.1:1")


@pytest.mark.slow
def test_a_second_router_cannot_get_past_the_first_ones_keys(tiny_model, start_replica, tmp_path):
    env = {f"NANOSERVE_{n}_ADDRESS": f"127.0.0.1:{free_port()}" for n in ("SCHEDULER", "PLAN")}
    start_replica("--max-seq-len", 99, model=tiny_model, env=env)
    with (
        router_for(tiny_model, env, flags=["--recovery-timeout", 1]) as earlier,
        router_for(tiny_model, env, env=KEYED),
    ):
        assert post(earlier, "/v1/completions", BODY).status == 503
        earlier.wait_for_log("its other routers ask for keys")
        later = run_cli("router", tiny_model, "--grpc-port", 0, env=env, timeout=60)
        assert (later.returncode, "set api_keys here too" in later.stderr) == (1, True)
        with router_for(tiny_model, env, flags=["--allow-anonymous"]) as on_purpose:
            assert post(on_purpose, "/v1/completions", BODY).status == 200

        another_user = env | {"XDG_STATE_HOME": str(tmp_path), "NANOSERVE_HEARTBEAT_TIMEOUT": "1"}
        flags = "--grpc-port", 0, "--allow-anonymous"
        with Service("router", tiny_model, *flags, env=another_user) as stranger:
            stranger.wait_for_log("cannot reach the scheduler")
        with grpc.insecure_channel(env["NANOSERVE_SCHEDULER_ADDRESS"]) as channel:
            error = refusal(SchedulerServiceStub(channel).Record, RecordRequest(seconds=0.01))
        assert error.code() == grpc.StatusCode.UNAVAILABLE


def test_a_commands_own_server_opens_no_port(tiny_model):
    command = [*NANOSERVE, "chat", "--model", tiny_model, "--max-tokens", "1"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, text=True, **pipes) as chat:
        assert any(line.startswith("nanoserve: serving") for line in chat.stderr)
        processes = [chat, *chat.children()]
        assert [each.net_connections("inet") for each in processes] == [[]] * 4
        router = next(each for each in processes if "router" in each.cmdline())
        folder = Path(router.environ()["NANOSERVE_HOST"].removeprefix("unix:")).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert "1 tokens" in chat.communicate("Hi\n")[1]
