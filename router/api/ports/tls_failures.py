"""Names the failures of TLS handshakes in the router's log."""

import logging
import os
import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress

from nanoserve.common.cluster.connection_table import HANDSHAKE_TIMEOUT_SECONDS
from nanoserve.common.cluster.throttled_log import ThrottledLog
from nanoserve.common.telemetry.logs import logs_written_to

PLAINTEXT = "the client did not use TLS"
UNEXPECTED_TLS = "the client used TLS, and this port has none"
# These are by the reason that OpenSSL, or gRPC's BoringSSL, gives.
_CAUSES = {
    "WRONG_VERSION_NUMBER": PLAINTEXT,
    "HTTP_REQUEST": PLAINTEXT,
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "the client sent no certificate; tls_client_ca needs one",
    "CERTIFICATE_VERIFY_FAILED": "the client's certificate is not accepted under tls_client_ca",
    "TLSV1_ALERT_UNKNOWN_CA": "the client does not trust the authority that signed tls_cert",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "the client says that tls_cert has expired",
    "SSLV3_ALERT_BAD_CERTIFICATE": "the client refused tls_cert, perhaps for its host name",
    "SSLV3_ALERT_CERTIFICATE_UNKNOWN": "the client refused tls_cert",
    # BoringSSL cannot read the unencrypted alert with which OpenSSL's clients refuse it.
    "BAD_PACKET_LENGTH": "the client broke off the handshake, as if it refused tls_cert",
    "UNSUPPORTED_PROTOCOL": "the client has no TLS version from 1.2 on",
}
_STANDARD_ERROR = 2
_GRPC_LOG_LINE = re.compile(rb"[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] |WARNING: All log messages before")
_GRPC_FAILURE = re.compile(rb"Handshake failed with error .*OPENSSL_internal:(\w+)(?:: (.*))?")

log = logging.getLogger(__name__)


class TlsFailureLog:
    """Logs the failed handshakes of one port, each cause at most once a minute."""

    def __init__(self, port_name: str) -> None:
        self._port_name = port_name
        self._log = ThrottledLog(log)

    def report(self, cause: str, peer: str | None = None) -> None:
        self._log.warn(f"TLS failed on the {self._port_name} port: {cause}", peer=peer)

    def report_reason(self, reason: str, detail: str | None, peer: str | None = None) -> None:
        cause = _CAUSES.get(reason, reason.lower().replace("_", " "))
        self.report(f"{cause} ({detail})" if detail else cause, peer)

    def report_error(self, error: OSError, peer: str) -> None:
        if isinstance(error, ssl.SSLError):
            detail = getattr(error, "verify_message", None)
            self.report_reason(error.reason or "PROTOCOL_ERROR", detail, peer)
        elif isinstance(error, ConnectionAbortedError):
            self.report(f"the handshake took over {HANDSHAKE_TIMEOUT_SECONDS} s", peer)
        else:
            self.report("the client left during the handshake, as if it refused tls_cert", peer)


@contextmanager
def logging_grpc_tls_failures() -> Iterator[None]:
    """Logs the gRPC port's failed handshakes. It must be entered before gRPC is first used.

    gRPC tells of them only in its own log, which its C++ writes to standard error without any
    limit. So that descriptor becomes a pipe, from which a thread picks out gRPC's lines and passes
    on the rest. Python keeps writing to the real one.
    """
    if os.environ.get("GRPC_VERBOSITY", "NONE") != "NONE":
        yield  # the operator has asked for gRPC's own log
        return
    os.environ["GRPC_VERBOSITY"] = "INFO"
    real_descriptor = os.dup(_STANDARD_ERROR)
    read_end, write_end = os.pipe()
    os.dup2(write_end, _STANDARD_ERROR)
    os.close(write_end)
    real_stream = os.fdopen(real_descriptor, "w", buffering=1, errors="backslashreplace")
    reader = threading.Thread(target=_filter_lines, args=(read_end, real_descriptor), daemon=True)
    reader.start()
    with redirect_stderr(real_stream), logs_written_to(real_stream):
        try:
            yield
        finally:
            os.dup2(real_descriptor, _STANDARD_ERROR)  # closes the pipe, which ends the thread
            reader.join(timeout=1)


def _filter_lines(pipe: int, destination: int) -> None:
    failures = TlsFailureLog("gRPC")
    with os.fdopen(pipe, "rb") as lines:
        for line in lines:
            if failure := _GRPC_FAILURE.search(line):
                reason, detail = (each.decode(errors="replace") for each in failure.groups(b""))
                failures.report_reason(reason, detail)
            elif not _GRPC_LOG_LINE.match(line):
                with suppress(OSError):  # the terminal has closed
                    os.write(destination, line)
