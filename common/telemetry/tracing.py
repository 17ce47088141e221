"""OpenTelemetry traces. Their libraries are an optional extra, which only otlp.py imports."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

if TYPE_CHECKING:
    from nanoserve.common.telemetry.otlp import Tracer

TRACE_HEADERS = "traceparent", "tracestate"


@contextmanager
def tracing(settings: Settings, service: str) -> Iterator["Tracer | None"]:
    if (endpoint := settings.otlp_endpoint) is None:
        yield None
        return
    if not _is_url(endpoint):
        message = (
            f"otlp_endpoint must be like http://HOST:4317 or https://..., not {quote(endpoint)}"
        )
        raise NanoserveError(Reason.INVALID_SETTING, message)
    try:
        from nanoserve.common.telemetry.otlp import Tracer

        tracer = Tracer(endpoint, service)
    except ValueError as error:
        message = f"an OTEL_ variable is wrong: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    except ImportError as error:
        message = f"otlp_endpoint needs {error.name}: install nanoserve with its extra, otel"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    with closing(tracer):
        yield tracer


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
