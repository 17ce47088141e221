"""The commands that serve, generate and chat, run as real processes."""

import signal
import socket
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nanoserve import LLM
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub
from tests.support.local import greedy
from tests.support.servers import (
    NANOSERVE,
    Service,
    free_port,
    is_gone,
    request,
    run_cli,
    serve,
    wait_for,
)

GREEDY = "--temperature", 0, "--max-tokens", 12, "--ignore-eos"


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def printed(*answers):
    """What the command prints, as `run_cli` reads it: with universal newlines."""
    text = "".join(f"{answer.text}\n" for answer in answers)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def test_generate_from_a_server(tiny_server, llm):
    expected = printed(*llm.generate("Hello", greedy(12)))
    result = run_cli("generate", "Hello", "--server", tiny_server.address, *GREEDY)
    assert (result.returncode, result.stdout) == (0, expected)
    assert "12 tokens, first token in" in result.stderr
    piped = run_cli("generate", "--server", tiny_server.address, *GREEDY, input="\ufeffHello")
    assert piped.stdout == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_standard_input_may_be_in_any_unicode_encoding(tiny_server, llm, encoding):
    command = [*NANOSERVE, "generate", "--server", tiny_server.address, *map(str, GREEDY)]
    result = subprocess.run(command, input="Héllo".encode(encoding), capture_output=True)
    [expected] = llm.generate("Héllo", greedy(12))
    assert (result.returncode, result.stdout.decode()) == (0, f"{expected.text}\n")


def test_chat_runs_a_model_and_keeps_the_history(tiny_model, llm, tmp_path):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "one"}]
    [first] = llm.chat(messages, greedy(12))
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "two"}]
    [second] = llm.chat(messages, greedy(12))
    flags = "--model", tiny_model, "--system", "S", *GREEDY
    result = run_cli("chat", *flags, input="one\r\n\r\ntwo", env={"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stdout) == (0, printed(first, second))
    assert not list(tmp_path.glob("nanoserve*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            "serve {model} --max-num-seq 4",
            "does not take '--max-num-seq'; did you mean --max-num-seqs?",
        ),
        ("serve {model} --dtype int3", "dtype must be one of"),
        (
            "serve {model} --grpc-port {port}",
            "cannot listen on '127.0.0.1:{port}': Address already in use; choose another with "
            "--grpc-port",
        ),
        ("serve {model} --grpc-port 0 --num-kvcache-blocks 2000000000", "too little memory"),
        ("serve ./no/such/folder", "'./no/such/folder' is not a folder"),
        ("serve nobody/nothing", "'nobody/nothing' is not a folder, nor to be had from the hub"),
        ("serve", "no model is given"),
        ("serve ~nobody-here/x", "is not a folder"),
        ("serve {model} --grpc-port 0 --port {port}", "in use; choose another with --http-port"),
        ("serve {model} --grpc-port 0 --tls-cert {model}/x", "needs both tls_cert and tls_key"),
        ("router {model} --grpc-port 0 --tls-cert x --tls-key y", "cannot read 'x' for tls_cert"),
        ("scheduler --plan-address 0.0.0.0:{port}", "set cluster_key, or else trust_network"),
        ("worker {model} --tensor-parallel-size 7", "this model splits 6 ways at most"),
        ("worker {model} --rank 1", "rank is 1, and must be below 1: tensor_parallel_size times"),
        ("router {model} --dtype float32", "does not take '--dtype'"),
        ("scheduler --plan-address 127.0.0.1:{port}", "in use; choose another with --plan-address"),
        ("scheduler --probe-port {port}", "in use; choose another with --probe-port"),
        ("scheduler --plan-address nonsense", "must be HOST:PORT or unix:PATH"),
        ("generate x --server unix:{model}/nothing", "the call to unix:{model}/nothing failed"),
        ("generate x --server {server} --model {model}", "cannot go with --server"),
        ("generate x --server {server} --max-tokens 5000", "context length is 1,024"),
        ("generate x --temperature nan", "temperature must be a number from 0 to 100, not nan"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words, tiny_model, tiny_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"model": tiny_model, "port": taken.getsockname()[1], "server": tiny_server.address}
        result = run_cli(*arguments.format(**names).split(), env={"HF_HUB_OFFLINE": "1"})
    [line] = result.stderr.splitlines()
    assert line.startswith("nanoserve: error: ")
    assert words.format(**names) in line
    assert result.returncode in (1, 2)


def test_a_second_server_cannot_share_the_port(tiny_model, tiny_server):
    result = run_cli("serve", tiny_model, "--grpc-port", tiny_server.address.rpartition(":")[2])
    assert "Address already in use" in result.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_socket_outlives_the_server(tiny_model, how, tmp_path):
    with serve(tiny_model, env={"TMPDIR": str(tmp_path)}) as server:
        children = server.process.children()
        assert len(children) == 3
        worker = server.child("worker")
        worker.suspend()
        # The kernel wakes an orphan only if all its threads had stopped when its parent died.
        threads = [psutil.Process(each.id) for each in worker.threads()]
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads))
        server.process.send_signal(how)
        wait_for(lambda: all(map(is_gone, children)))
        wait_for(lambda: not list(tmp_path.glob("nanoserve*")))
        assert "Traceback" not in server.log


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_only_workers_load_torch(tiny_server):
    tiny_server.stub.Generate(request("a", max_tokens=1))
    processes = tiny_server.process, *map(tiny_server.child, ["router", "scheduler", "worker"])
    loaded = [any("libtorch" in each.path for each in p.memory_maps()) for p in processes]
    assert loaded == [False, False, False, True]


def test_two_ranks_listen_on_loopback_alone(tiny_model):
    with serve(tiny_model, "--tensor-parallel-size", 2) as server:
        sockets = [s for child in server.process.children() for s in child.net_connections()]
    listening = [s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"]
    assert len(listening) > 1
    assert set(listening) == {"127.0.0.1"}


def test_the_three_commands_find_each_other_over_tcp(tiny_model, llm):
    port = free_port()
    env = {
        "NANOSERVE_MODEL": tiny_model,
        "NANOSERVE_SCHEDULER_ADDRESS": f"localhost:{free_port()}",
        "NANOSERVE_PLAN_ADDRESS": f"localhost:{free_port()}",
    }
    with (
        Service("router", "--grpc-port", port, env=env) as router,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        stub, health = InferenceServiceStub(channel), health_pb2_grpc.HealthStub(channel)
        reply = health.Check(health_pb2.HealthCheckRequest(), wait_for_ready=True)
        assert reply.status == reply.NOT_SERVING
        with pytest.raises(grpc.RpcError, match="not ready"):
            stub.Generate(request("a"))
        with Service("worker", env=env), Service("scheduler", env=env):
            router.wait_for_log("is ready")
            answer = stub.Generate(request("a", temperature=0, max_tokens=12, ignore_eos=True))
    assert answer.choices[0].token_ids == llm.generate("a", greedy(12))[0].token_ids


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_an_idle_server_sleeps(tiny_server):
    """A thread that spins is always runnable, whatever the machine's load."""

    def runnable_threads():
        folders = [Path(f"/proc/{child.pid}/task") for child in tiny_server.process.children()]
        return [f for folder in folders for f in folder.glob("*/stat") if ") R " in f.read_text()]

    tiny_server.stub.Generate(request("a", max_tokens=20))
    assert wait_for(lambda: not runnable_threads(), seconds=10)
