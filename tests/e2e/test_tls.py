"""Tests certificate files, their reloading, and how each side names a failed handshake."""

import asyncio
import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization as forms

from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.common.cluster.pem_files import read_authorities, read_certified_key
from nanoserve.common.config.settings import Settings
from nanoserve.router.api.ports.certificates import Certificates
from tests.support.certificates import save_certificate
from tests.support.raw_clients import POLITE, Ports, exchange, lone_router
from tests.support.servers import parse_metrics, run_cli

EXPIRED, FUTURE = (-2, -1), (1, 2)


@pytest.fixture
def pair(tmp_path):
    return [path.read_bytes() for path in save_certificate(tmp_path / "pair")]


def read(certificate, key):
    return read_certified_key(certificate, "the certificate", key, "the key")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.strip().encode(),
        lambda text: text.replace("\n", "\n    ").encode(),
        lambda text: text.replace("\n", " ").encode(),
        lambda text: json.dumps(text).encode(),
        lambda text: f"Bag Attributes\n  friendlyName: Zoë\n{text}\n\n".encode("latin-1"),
    ],
    ids=["notepad", "powershell", "no-newline", "yaml", "one-line", "json", "pkcs12"],
)
def test_pem_is_read_however_it_was_saved(pair, save):
    certificate, key = (save(each.decode()) for each in pair)
    assert read(certificate, key) == read(*pair)
    assert read_authorities(certificate, "") == pair[0]


def test_a_key_is_loaded_by_a_python_without_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    certificate, key = map(str, save_certificate(tmp_path / "server"))
    certificates = Certificates(Settings(tls_cert=certificate, tls_key=key))
    assert isinstance(certificates.ssl_context, ssl.SSLContext)


def test_other_layouts_are_read(pair, tmp_path):
    certificate, key = pair
    expected = read(*pair)
    assert read(key + certificate, certificate + key) == expected

    loaded = forms.load_pem_private_key(key, None)
    der = x509.load_pem_x509_certificate(certificate).public_bytes(forms.Encoding.DER)
    for encoding in forms.Encoding.DER, forms.Encoding.PEM:
        for form in forms.PrivateFormat.PKCS8, forms.PrivateFormat.TraditionalOpenSSL:
            assert read(der, loaded.private_bytes(encoding, form, forms.NoEncryption())) == expected

    authority = save_certificate(tmp_path / "authority")[0].read_bytes()
    assert read(authority.strip() + certificate, key).chain == certificate + authority


def test_each_fault_of_a_file_is_named(pair, tmp_path):
    certificate, key = pair
    loaded = forms.load_pem_private_key(key, None)
    password = forms.BestAvailableEncryption(b"secret")

    def saved(days):
        return [path.read_bytes() for path in save_certificate(tmp_path / "other", days)]

    faults = [
        (b"", key, "the certificate has no certificate"),
        (key, certificate, "the certificate has no certificate"),
        (certificate, certificate, "the key has no private key"),
        (certificate + certificate[:200], key, "the certificate is incomplete"),
        (certificate[:100] + certificate[164:], key, "the certificate .*damaged"),
        (certificate, saved((-1, 1))[1], "the key is not the key of any certificate"),
        (*saved(EXPIRED), "the certificate expired on 20"),
        (*saved(FUTURE), "the certificate is not valid until 20"),
    ]
    for form in forms.PrivateFormat.PKCS8, forms.PrivateFormat.TraditionalOpenSSL:
        encrypted = loaded.private_bytes(forms.Encoding.PEM, form, password)
        faults.append((certificate, encrypted, "the key needs a passphrase"))
    for *files, message in faults:
        with pytest.raises(NanoserveError, match=message):
            read(*files)


def test_a_bad_pair_leaves_the_old_one_and_an_early_one_waits(tmp_path, caplog):
    certificate, key = save_certificate(tmp_path / "server")
    certificates = Certificates(Settings(tls_cert=str(certificate), tls_key=str(key)))
    first = certificates.ssl_context

    async def has_changed():
        await certificates.files.poll()
        await certificates.files.poll()
        return certificates.ssl_context is not first

    async def check():
        certificate.write_bytes(certificate.read_bytes()[:300])
        assert not await has_changed()
        certificate.write_bytes(save_certificate(tmp_path / "other")[0].read_bytes())
        assert not await has_changed()
        save_certificate(tmp_path / "server", EXPIRED)
        assert not await has_changed()
        save_certificate(tmp_path / "server", days=(2 / 86_400, 1))
        async with asyncio.timeout(30):
            while not await has_changed():
                await asyncio.sleep(0.1)

    asyncio.run(check())
    for cause in "is incomplete", "is not the key of", "expired on", "is not valid until":
        assert caplog.text.count(cause) == 1


@pytest.mark.slow
def test_an_expired_certificate_does_not_start(tiny_model, tmp_path):
    certificate, key = save_certificate(tmp_path / "server", EXPIRED)
    result = run_cli(
        "serve", tiny_model, "--grpc-port=0", "--tls-cert", certificate, "--tls-key", key
    )
    assert result.returncode != 0
    assert f"tls_cert '{certificate}' expired on" in result.stderr
    assert "Traceback" not in result.stderr


def failure_of(address, **options):
    client = Client(address, api_key=POLITE, **options)
    with client, pytest.raises(NanoserveError) as caught:
        client.model_info()
    assert "start a server" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize(
    ("served", "cause"),
    [
        (None, "the server does not use TLS"),
        ({"days": EXPIRED}, "certificate has expired"),
        ({"days": FUTURE}, "certificate is not valid yet"),
        ({"host": "127.0.0.2"}, "certificate is for another host name"),
    ],
)
def test_the_client_names_what_is_wrong_with_a_server(tmp_path, served, cause):
    certificate, key = save_certificate(tmp_path / "server", **served or {})
    server = grpc.server(ThreadPoolExecutor(1))
    if served:
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert cause in failure_of(f"127.0.0.1:{port}", tls_ca=certificate)
    finally:
        server.stop(None)


def https_client(ports, trusted, identity=None, host="127.0.0.1"):
    context = ssl.create_default_context(cafile=trusted)
    if identity:
        context.load_cert_chain(*identity)
    client = Ports().http_client(ports.http)
    client.sock = context.wrap_socket(client.sock, server_hostname=host)
    return closing(client)


def test_both_sides_name_a_failed_handshake(tmp_path):
    (certificate, key), ours, stranger = (
        save_certificate(tmp_path / name) for name in ("server", "ours", "stranger")
    )
    ports = Ports(certificate)
    address = f"127.0.0.1:{ports.grpc}"
    flags = "--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", ours[0]
    keys_file = tmp_path / "keys.yaml"
    keys_file.write_text("batch: {certificate: ours}")
    with lone_router(ports, *flags, "--keys-file", keys_file, "--log-format", "json") as router:
        # A certificate that is accepted stands in for a key, so these get as far as the model.
        with https_client(ports, certificate, ours) as accepted:
            for path in "/v1/completions", "/nanoserve.v1.InferenceService/Generate":
                assert exchange(accepted, path, b'{"prompt": "a"}', key="").status == 503
        accepted = ports.client(None, tls_cert=ours[0], tls_key=ours[1])
        with accepted, pytest.raises(NanoserveError) as caught:
            accepted.generate("a")
        assert caught.value.reason == "UNAVAILABLE"
        assert "the call to" not in caught.value.message

        for _ in range(2):
            assert "if it uses TLS and the client does not" in failure_of(address)
            assert "unknown authority" in failure_of(address, tls_ca=stranger[0])
            assert "needs a TLS client certificate" in failure_of(address, tls_ca=certificate)
            as_stranger = {"tls_ca": certificate, "tls_cert": stranger[0], "tls_key": stranger[1]}
            assert "refuses the TLS client certificate" in failure_of(address, **as_stranger)

            reply = Ports().call("/v1/models", None, port=ports.http)
            assert (reply.status, "https://" in reply.json["error"]["message"]) == (400, True)
            for options, error in [
                ({"trusted": stranger[0]}, "CERTIFICATE_VERIFY_FAILED"),
                ({"trusted": certificate, "host": "localhost"}, "Hostname mismatch"),
                ({"trusted": certificate}, "CERTIFICATE_REQUIRED"),
                ({"trusted": certificate, "identity": stranger}, "UNKNOWN_CA"),
            ]:
                with (
                    pytest.raises(ssl.SSLError, match=error),
                    https_client(ports, **options) as tls,
                ):
                    tls.sock.recv(1)
            with pytest.raises(ssl.SSLError):
                ssl.create_default_context().wrap_socket(
                    ports.connect(ports.probe), server_hostname="127.0.0.1"
                )

        router.wait_for_log("probe port: the client used TLS")
        messages = [json.loads(line)["message"] for line in router.log.splitlines()]
    for cause in [
        "gRPC port: the client did not use TLS",
        "gRPC port: the client sent no certificate",
        "gRPC port: the client's certificate is not accepted",
        "HTTP port: the client did not use TLS",
        "HTTP port: the client sent no certificate",
        "HTTP port: the client's certificate is not accepted",
        "HTTP port: the client does not trust the authority",
        "HTTP port: the client refused tls_cert, perhaps for its host name",
    ]:
        assert sum(cause in message for message in messages) == 1, cause


@pytest.mark.slow
def test_a_reload_reaches_both_ports_and_drops_no_stream(start_replica, tmp_path):
    replica = start_replica()
    old, new, old_client, new_client = (
        save_certificate(tmp_path / name) for name in ("old", "new", "old_client", "new_client")
    )
    live = [tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt")]

    def install(*files):
        for source, destination in zip(files, live, strict=True):
            destination.write_bytes(source.read_bytes())

    def grpc_client(server, identity):
        return ports.client(tls_ca=server[0], tls_cert=identity[0], tls_key=identity[1])

    install(*old, old_client[0])
    ports = Ports()
    flags = "--tls-cert", live[0], "--tls-key", live[1], "--tls-client-ca", live[2]
    with lone_router(ports, *flags, env=replica.env) as router:
        router.wait_for_log("ready")
        with (
            grpc_client(old, old_client) as client,
            https_client(ports, old[0], old_client) as http,
        ):
            pieces = client.stream("a", SamplingParams(max_tokens=8000))
            next(pieces)
            body = {"prompt": "a", "max_tokens": 8000, "stream": True, "logprobs": 0}
            http.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": POLITE})
            events = http.getresponse()

            install(*new, new_client[0])
            router.wait_for_log("reloaded tls_cert")
            with grpc_client(new, new_client) as renewed:
                assert renewed.tokenize("a")
            with https_client(ports, new[0], new_client) as renewed:
                assert exchange(renewed, "/v1/models", None).status == 200
            with grpc_client(new, old_client) as revoked, pytest.raises(NanoserveError):
                revoked.tokenize("a")
            with pytest.raises(ssl.SSLError), https_client(ports, new[0], old_client) as revoked:
                revoked.sock.recv(1)

            # Each stream goes on past all the tokens that there were after the reload.
            metrics = parse_metrics(ports.call("/metrics", None, port=ports.probe).content.decode())
            num_before = metrics["nanoserve_output_tokens_total"]
            num_tokens = accumulate(len(piece.token_ids) for piece in pieces)
            assert any(count > num_before for count in num_tokens)
            chunks = (json.loads(line[6:]) for line in events if line.startswith(b"data: {"))
            num_tokens = accumulate(
                len(each["choices"][0]["logprobs"]["tokens"]) for each in chunks
            )
            assert any(count > num_before for count in num_tokens)
