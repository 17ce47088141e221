"""The cluster key, which the services share, and the keys that are derived from it."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from nanoserve.common.cluster.addresses import is_local, is_unix
from nanoserve.common.config.files import read_text_file
from nanoserve.common.config.settings import SPECS, Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

# The host name in every service's certificate. A router expects it, whatever address it calls.
TLS_NAME = "nanoserve.internal"


class TlsIdentity(NamedTuple):
    """A service's credentials for mutual TLS, in PEM, in the order that gRPC takes them."""

    authority_certificate: bytes
    private_key: bytes
    certificate: bytes


def link_key(settings: Settings, address: str) -> str | None:
    """Returns the cluster key that protects the link at this address, or None if there is none.

    Every user of a host can reach its loopback ports. So if no key is set, services on loopback
    share one through a file that only their own user can read. A Unix socket needs no key, because
    it has file permissions.
    """
    if settings.cluster_key and settings.cluster_key_file:
        message = "set cluster_key or cluster_key_file, not both"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    if settings.cluster_key:
        return settings.cluster_key
    if settings.cluster_key_file:
        return _read_or_create_key(settings.cluster_key_file)
    if settings.trust_network or is_unix(address) or not is_local(address):
        return None
    state_folder = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return _read_or_create_key(f"{state_folder}/nanoserve/cluster-key")


def listening_key(settings: Settings, address: str) -> str | None:
    """Like `link_key`, for the side that listens. Raises if other hosts could connect unchecked."""
    key = link_key(settings, address)
    if not (key or settings.trust_network or is_unix(address)):
        advice = "set cluster_key, or else trust_network"
        message = f"other hosts could reach {quote(address)}: {advice}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return key


def _read_or_create_key(filename: str) -> str:
    try:
        path = Path(filename).expanduser()
        if not path.exists():
            _create_key_file(path)
        key = read_text_file(path).strip()
    except (OSError, RuntimeError, UnicodeError) as error:
        message = f"cannot keep the cluster key in {quote(filename)}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, f"{message}; set cluster_key") from error
    return str(SPECS["cluster_key"].check(f"the key in {quote(filename)}", key))


def _create_key_file(path: Path) -> None:
    """Services may race to do this. With a hard link one of them wins, and its key is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary:
        print(secrets.token_hex(32), file=temporary, flush=True)
        with suppress(FileExistsError):
            os.link(temporary.name, path)


def derive_secret(cluster_key: str, role: str) -> bytes:
    """Derives 32 bytes that are the same in every service, and different for each role."""
    salt = f"nanoserve {role}".encode()
    return hashlib.scrypt(cluster_key.encode(), salt=salt, n=2**12, r=8, p=1, dklen=32)


def tls_identity(cluster_key: str) -> TlsIdentity:
    """Derives a certificate authority, and a certificate that it has signed.

    Every service derives the same authority, so each accepts the others' certificates.
    """
    from cryptography import x509  # slow to import, and rarely needed
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def derive_key(role: str) -> ec.EllipticCurvePrivateKey:
        # A number of 31 bytes is always below the curve's order.
        number = int.from_bytes(derive_secret(cluster_key, role)[:31])
        return ec.derive_private_key(number, ec.SECP256R1())

    authority_key = derive_key("authority")
    service_key = derive_key("service")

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
        certificate = builder.sign(authority_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    authority_extension = x509.BasicConstraints(ca=True, path_length=0)
    service_extension = x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)])
    private_key = service_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return TlsIdentity(
        authority_certificate=certify("authority", authority_key, authority_extension),
        private_key=private_key,
        certificate=certify("service", service_key, service_extension),
    )
