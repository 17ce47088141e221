"""Keys for the inner links, all derived from the one secret that services share."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import zmq
from zmq.utils import z85

from nanoserve.common.cluster.network import is_local, is_unix
from nanoserve.common.config.files import read_text_file
from nanoserve.common.config.settings import SPECS, Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

TLS_NAME = "nanoserve.internal"


def link_key(settings: Settings, address: str) -> str | None:
    """The secret for the link at that address, if it has one.

    Every user of a host can reach its loopback ports. So if no key is set, services there share
    one through a file that only their own user can read. A Unix socket has file permissions.
    """
    if settings.cluster_key and settings.cluster_key_file:
        raise NanoserveError(
            Reason.INVALID_SETTING, "set cluster_key or cluster_key_file, not both"
        )
    if settings.cluster_key:
        return settings.cluster_key
    if settings.cluster_key_file:
        return _key_in(settings.cluster_key_file)
    if settings.trust_network or is_unix(address) or not is_local(address):
        return None
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return _key_in(f"{state}/nanoserve/cluster-key")


def listening_key(settings: Settings, address: str) -> str | None:
    """As `link_key`, for the scheduler. Raises if other hosts could connect without a key."""
    key = link_key(settings, address)
    if not (key or settings.trust_network or is_unix(address)):
        message = (
            f"other hosts could reach {quote(address)}: set cluster_key, or else trust_network"
        )
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return key


def _key_in(filename: str) -> str:
    try:
        path = Path(filename).expanduser()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Services may race to make the file. A hard link lets one win, with a whole key.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        key = read_text_file(path).strip()
    except (OSError, RuntimeError, UnicodeError) as error:
        message = f"cannot keep the cluster key in {quote(filename)}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, f"{message}; set cluster_key") from error
    return str(SPECS["cluster_key"].check(f"the key in {quote(filename)}", key))


def plan_socket(
    context: zmq.Context[zmq.Socket[bytes]], kind: int, settings: Settings, key: str | None
) -> zmq.Socket[bytes]:
    """The scheduler's ROUTER or a worker's DEALER. ZeroMQ's own thread drops a silent peer."""
    socket = context.socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    if kind == zmq.DEALER:  # with a full queue, a busy worker would stop answering pings
        socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.HEARTBEAT_IVL, int(settings.heartbeat_timeout * 200))
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, int(settings.heartbeat_timeout * 1000))
    if key:
        public, secret = curve_keys(key, "scheduler" if kind == zmq.ROUTER else "worker")
        socket.setsockopt(zmq.CURVE_PUBLICKEY, public)
        socket.setsockopt(zmq.CURVE_SECRETKEY, secret)
        if kind == zmq.ROUTER:
            socket.setsockopt(zmq.CURVE_SERVER, 1)
        else:
            socket.setsockopt(zmq.CURVE_SERVERKEY, curve_keys(key, "scheduler")[0])
    return socket


def curve_keys(cluster_key: str, role: str) -> tuple[bytes, bytes]:
    """Public and secret."""
    secret = z85.encode(_derive(cluster_key, role))
    return zmq.curve_public(secret), secret


def tls_identity(cluster_key: str) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, and a key and certificate signed by it, in PEM.

    Every service derives the same authority, so each accepts the others' certificates.
    """
    from cryptography import x509  # slow to import, and rarely needed
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    authority, own = (
        ec.derive_private_key(int.from_bytes(_derive(cluster_key, role)[:31]), ec.SECP256R1())
        for role in ("authority", "service")
    )

    def certify(
        subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime(2000, 1, 1),
            not_valid_after=datetime(9999, 1, 1),
        ).add_extension(extension, critical=False)
        return builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    pem = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    return (
        certify("authority", authority, x509.BasicConstraints(ca=True, path_length=0)),
        own.private_bytes(*pem),
        certify("service", own, x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)])),
    )


def _derive(cluster_key: str, role: str) -> bytes:
    return hashlib.scrypt(
        cluster_key.encode(), salt=f"nanoserve {role}".encode(), n=2**12, r=8, p=1, dklen=32
    )
