"""The certificates of the HTTP and gRPC ports, which follow their files.

A connection keeps the certificate that it was opened with, so a reload drops no stream.
"""

import logging
import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

import grpc

from nanoserve.common.cluster.pem_files import read_authorities, read_certified_key
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import first_line, invalid_setting, quote
from nanoserve.router.file_watch import WatchedFiles

log = logging.getLogger(__name__)


class _Credentials(NamedTuple):
    """One version of the files, in the form that each port needs."""

    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration
    expires_at: datetime


class Certificates:
    """The router's certificate and key, and the authorities of its clients."""

    def __init__(self, settings: Settings) -> None:
        if not (settings.tls_cert and settings.tls_key):
            raise invalid_setting("TLS needs both tls_cert and tls_key")
        paths = {"tls_cert": settings.tls_cert, "tls_key": settings.tls_key}
        if settings.tls_client_ca:
            paths["tls_client_ca"] = settings.tls_client_ca
        self._names = [f"{setting} {quote(path)}" for setting, path in paths.items()]
        self._needs_client_certificate = bool(settings.tls_client_ca)
        self.files = WatchedFiles("tls_cert", list(paths.values()), self._parse)
        self._given_to_grpc = self.files.value
        self._reported_as_expired: _Credentials | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Certificates | None":
        """Returns None if the settings do not ask for TLS."""
        wants_tls = settings.tls_cert or settings.tls_key or settings.tls_client_ca
        return cls(settings) if wants_tls else None

    @property
    def ssl_context(self) -> ssl.SSLContext:
        return self.files.value.for_http

    def grpc_credentials(self) -> grpc.ServerCredentials:
        fetch: Any = self._changed_for_grpc  # gRPC's annotations omit that it may return None
        return grpc.dynamic_ssl_server_credentials(
            self._given_to_grpc.for_grpc, fetch, self._needs_client_certificate
        )

    def report_expiry(self) -> None:
        """Logs once that the certificate has expired while it was in force."""
        current = self.files.value
        if current is not self._reported_as_expired and datetime.now(UTC) > current.expires_at:
            self._reported_as_expired = current
            log.error("%s has expired, so clients will refuse it; replace it", self._names[0])

    def _changed_for_grpc(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this from a thread of its own, for each new connection."""
        current = self.files.value
        if current is self._given_to_grpc:
            return None
        self._given_to_grpc = current
        return current.for_grpc

    def _parse(self, contents: list[bytes]) -> _Credentials:
        own = read_certified_key(contents[0], self._names[0], contents[1], self._names[1])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            with _as_file(own.chain + own.key) as path:
                context.load_cert_chain(path)
        except OSError as error:  # such as a key that is too short
            raise invalid_setting(f"cannot use {self._names[0]}: {first_line(error)}") from None
        authorities = None
        if self._needs_client_certificate:
            authorities = read_authorities(contents[2], self._names[2])
            context.load_verify_locations(cadata=authorities.decode())
            context.verify_mode = ssl.CERT_REQUIRED
        for_grpc = grpc.ssl_server_certificate_configuration([(own.key, own.chain)], authorities)
        return _Credentials(context, for_grpc, own.expires_at)


@contextmanager
def _as_file(secret: bytes) -> Iterator[str]:
    """The ssl module takes a key only from a path. Where it can be, this one is not on a disk."""
    if hasattr(os, "memfd_create"):  # macOS lacks it, and so does conda's Python on Linux
        with os.fdopen(os.memfd_create("tls"), "wb", buffering=0) as in_memory:
            in_memory.write(secret)
            yield f"/proc/self/fd/{in_memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as on_disk:
            on_disk.write(secret)
            yield on_disk.name
