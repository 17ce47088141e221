"""Tests API keys, TLS, and the key that protects the links between services."""

import ssl
import urllib.error

import grpc
import pyqwest
import pytest
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.common.cluster.link_security import TLS_NAME, tls_identity
from nanoserve.common.cluster.plan_socket import curve_keys
from nanoserve.common.config.settings import Settings
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.admin_pb2 import GetStatusRequest
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub
from nanoserve.protos.scheduler_pb2 import RecordRequest, RecordResponse
from nanoserve.protos.scheduler_pb2_grpc import SchedulerServiceStub
from nanoserve.protos.worker_pb2 import WorkerMessage
from tests.support.certificates import save_certificate
from tests.support.connect import PROTOCOLS, ConnectStub, connect_refusal
from tests.support.servers import (
    ADMIN_KEY,
    Service,
    bearer,
    free_port,
    http_status,
    reason_of,
    refusal,
    request,
    run_cli,
    serve,
)

KEYS = "key-of-alice", "key-of-bob"
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def locked(tiny_model):
    with serve(tiny_model, env={"NANOSERVE_API_KEYS": ",".join(KEYS)}) as server:
        yield server


@pytest.mark.parametrize(
    "metadata", [[], bearer("wrong"), bearer(ADMIN_KEY), [("authorization", KEYS[0])]]
)
def test_every_call_needs_a_key(locked, metadata):
    calls = [
        (locked.stub.Generate, request("a")),
        (lambda *a, **k: next(locked.stub.GenerateStream(*a, **k)), request("a")),
        (locked.stub.Embed, pb.EmbedRequest()),
        (locked.stub.Rerank, pb.RerankRequest()),
        (locked.stub.Tokenize, pb.TokenizeRequest(prompt="a")),
        (locked.stub.Detokenize, pb.DetokenizeRequest()),
        (locked.stub.GetModelInfo, pb.GetModelInfoRequest()),
    ]
    assert len(calls) == len(pb.DESCRIPTOR.services_by_name["InferenceService"].methods)
    for call, message in calls:
        assert refusal(call, message, metadata=metadata).code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_needs_no_key_and_admin_calls_need_their_own(locked):
    reply = health_pb2_grpc.HealthStub(locked.channel).Check(health_pb2.HealthCheckRequest())
    assert (reply.status, http_status(f"{locked.http}/health")) == (reply.SERVING, 200)
    for metadata in [], bearer(KEYS[0]):
        error = refusal(
            AdminServiceStub(locked.channel).GetStatus, GetStatusRequest(), metadata=metadata
        )
        assert reason_of(error) == "PERMISSION_DENIED"


def test_one_key_gets_no_cache_hit_from_anothers_prompt(locked):
    def cached(key):
        return locked.stub.Generate(
            request("x" * 40, max_tokens=1), metadata=bearer(key)
        ).usage.cached_tokens

    assert [cached(key) for key in (*KEYS, *KEYS)] == [0, 0, 32, 32]


def test_prompts_and_keys_stay_out_of_logs_and_errors(locked):
    flags = "--server", locked.address, "--max-tokens"
    assert (
        run_cli(
            "generate", "a private prompt", *flags, 1, env={"NANOSERVE_API_KEY": KEYS[0]}
        ).returncode
        == 0
    )
    assert (
        run_cli("generate", "a private prompt", *flags, 9999, "--api-key", KEYS[1]).returncode == 1
    )
    assert not [secret for secret in ("private", *KEYS, ADMIN_KEY) if secret in locked.log]
    assert "hunter" not in run_cli("serve", "x", "--api-keys", "hunter2").stderr
    assert "hunter" not in run_cli("serve", "x", "--api-kyes=hunter2").stderr
    assert "hunter" not in repr(Settings(api_keys="hunter2"))


def test_mutual_tls_with_health_open_to_probes(tiny_model, tmp_path):
    (cert, key), ours, stranger = (
        save_certificate(tmp_path / n) for n in ("server", "ours", "stranger")
    )
    flags = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ours[0], "--probe-port", 0
    with serve(tiny_model, *flags) as server:
        with Client(server.address, tls_ca=cert, tls_cert=ours[0], tls_key=ours[1]) as client:
            assert len(client.generate("a", ONE_TOKEN).token_ids) == 1
        for options in (
            {},
            {"tls_ca": cert},
            {"tls_ca": cert, "tls_cert": stranger[0], "tls_key": stranger[1]},
        ):
            with (
                Client(server.address, **options) as client,
                pytest.raises(NanoserveError, match="failed"),
            ):
                client.generate("a", ONE_TOKEN)

        assert (
            http_status("http://{}/health".format(server.wait_for_log(r"probes (\S+)")[1])) == 200
        )
        server.http = server.http.replace("http", "https")
        url = server.http + "/health"
        context = ssl.create_default_context(cafile=cert)
        with pytest.raises((urllib.error.URLError, OSError)):
            http_status(url, context=context)
        context.load_cert_chain(*ours)
        assert http_status(url, context=context) == 200

        def connect_stub(protocol, identity):
            transport = pyqwest.SyncHTTPTransport(
                tls_ca_cert=cert.read_bytes(),
                tls_cert=identity[0].read_bytes(),
                tls_key=identity[1].read_bytes(),
            )
            return ConnectStub(server, protocol, http_client=pyqwest.SyncClient(transport))

        call = request("a", max_tokens=3, ignore_eos=True)
        for protocol in PROTOCOLS:
            pieces = list(connect_stub(protocol, ours).GenerateStream(call))
            assert pieces[-1].usage.completion_tokens == 3
            error = connect_refusal(connect_stub(protocol, stranger).GenerateStream, call)
            assert not error.details  # it never got as far as the service


def test_inner_links_admit_only_those_with_the_cluster_key(tiny_model):
    key = "k" * 32
    scheduler_address = f"127.0.0.1:{free_port()}"
    plan_address = f"127.0.0.1:{free_port()}"
    env = {
        "NANOSERVE_MODEL": tiny_model,
        "NANOSERVE_CLUSTER_KEY": key,
        "NANOSERVE_SCHEDULER_ADDRESS": scheduler_address,
        "NANOSERVE_PLAN_ADDRESS": plan_address,
    }
    with (
        Service("scheduler", env=env),
        Service("worker", env=env),
        Service("router", "--grpc-port", 0, env=env) as router,
    ):
        with Client(router.wait_for_log(r"ready on gRPC (\S+)")[1]) as client:
            assert len(client.generate("a", ONE_TOKEN).token_ids) == 1

        def ask(credentials):
            name = [("grpc.ssl_target_name_override", TLS_NAME)]
            tls = credentials and grpc.ssl_channel_credentials(*credentials)
            with (
                grpc.secure_channel(scheduler_address, tls, name)
                if tls
                else grpc.insecure_channel(scheduler_address) as channel
            ):
                return SchedulerServiceStub(channel).Record(RecordRequest(seconds=0.01), timeout=30)

        authority, *_ = right = tls_identity(key)
        assert ask(right) == RecordResponse()
        for wrong in None, [authority], [authority, *tls_identity("x" * 32)[1:]]:
            assert refusal(ask, wrong).code() == grpc.StatusCode.UNAVAILABLE

        def handshake(client_keys):
            with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
                socket.linger = 0
                socket.curve_serverkey = curve_keys(key, "scheduler")[0]
                socket.curve_publickey, socket.curve_secretkey = client_keys
                socket.connect(f"tcp://{plan_address}")
                socket.send(WorkerMessage(hello={"rank": 5}).SerializeToString())
                return bool(socket.poll(2000))  # even a refusal shows that the handshake worked

        assert handshake(curve_keys(key, "worker"))
        assert not handshake(zmq.curve_keypair())
