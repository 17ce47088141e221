"""A client's side of TLS: its files, and what a failed handshake means."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from nanoserve.common.cluster.pem_files import read_authorities, read_certified_key
from nanoserve.common.errors import first_line, invalid_setting, quote

OptionalPath = str | os.PathLike[str] | None

# The first of these that gRPC's message contains gives the cause.
_HANDSHAKE_FAILURES = {
    "WRONG_VERSION_NUMBER": "the server does not use TLS; leave out the TLS options",
    "certificate has expired": "the server's TLS certificate has expired",
    "certificate is not yet valid": "the server's TLS certificate is not valid yet",
    "CERTIFICATE_VERIFY_FAILED": "the server's TLS certificate is signed by an unknown authority; "
    "give that authority's certificate as tls_ca (--tls-ca)",
    "Hostname Verification": "the server's TLS certificate is for another host name; "
    "call the server by a name that its certificate lists",
    "ALERT_CERTIFICATE_REQUIRED": "the server needs a TLS client certificate; "
    "set tls_cert and tls_key (--tls-cert, --tls-key)",
}
# gRPC's server sends no TLS alert, and only closes the connection.
_CLOSED_BY_SERVER = "Socket closed", "Connection reset", "Broken pipe", "End of TCP stream"


@dataclass(frozen=True)
class ClientTls:
    """How a client secures its channels. Without `credentials`, it does not."""

    credentials: grpc.ChannelCredentials | None = None
    has_certificate: bool = False

    @classmethod
    def load(
        cls, tls_ca: OptionalPath, tls_cert: OptionalPath, tls_key: OptionalPath
    ) -> "ClientTls":
        if (tls_key is None) != (tls_cert is None):
            raise invalid_setting("tls_cert and tls_key go together")
        authorities = read_authorities(*_read("tls_ca", tls_ca)) if tls_ca else None
        if not (tls_cert and tls_key):
            return cls(grpc.ssl_channel_credentials(authorities))
        own = read_certified_key(*_read("tls_cert", tls_cert), *_read("tls_key", tls_key))
        credentials = grpc.ssl_channel_credentials(authorities, own.key, own.chain)
        return cls(credentials, has_certificate=True)

    def explain(self, details: str, has_connected: bool) -> str | None:
        """Says what TLS has to do with a failure to connect, if anything. `details` are gRPC's."""
        for sign, cause in _HANDSHAKE_FAILURES.items():
            if sign in details:
                return cause
        # A server that this client has called before closes connections for other reasons.
        if has_connected or not any(sign in details for sign in _CLOSED_BY_SERVER):
            return None
        if self.credentials is None:
            return (
                "the server closed the connection, as it does if it uses TLS and the client does "
                "not; set tls or tls_ca (--tls, --tls-ca)"
            )
        if "andshake" in details:
            return "the server closed the connection during the TLS handshake"
        if self.has_certificate:
            return (
                "the server closed the connection, as it does if it refuses the TLS client "
                "certificate; tls_cert must be signed by an authority in its tls_client_ca"
            )
        return (
            "the server closed the connection, as it does if it needs a TLS client certificate; "
            "set tls_cert and tls_key (--tls-cert, --tls-key)"
        )


def _read(option: str, path: str | os.PathLike[str]) -> tuple[bytes, str]:
    """Returns a file's content, and the name that an error gives it."""
    name = f"{option} {quote(os.fspath(path))}"
    try:
        return Path(path).read_bytes(), name
    except OSError as error:
        raise invalid_setting(
            f"cannot read {name}: {error.strerror or first_line(error)}"
        ) from None
