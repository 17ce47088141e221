"""Keeps web pages from using a server that has no keys, through their visitor's browser.

A page can post to any address, and the browser then names the page in `Origin`. A page can also
point its own DNS name at this server (DNS rebinding), and that name then comes in `Host`.
"""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nanoserve.common.cluster.addresses import as_ip_address, is_internal_name
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.cors import AllowedOrigins
from nanoserve.router.api.dialects import error_response

_UNCHECKED_PATHS = "/health", "/health/live"  # load balancers probe these under any name


class OriginCheck:
    """ASGI middleware that answers 403 to a foreign `Origin` or `Host`."""

    def __init__(self, app: ASGIApp, settings: Settings, origins: AllowedOrigins) -> None:
        self._app = app
        self._origins = origins
        names = [settings.host, *(settings.allowed_hosts or "").split(",")]
        self._allowed_names = {_host_name(name.strip()) for name in names} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        foreign = None
        if scope["path"] not in _UNCHECKED_PATHS:
            foreign = self._find_foreign_header(Headers(scope=scope))
        if foreign is None:
            await self._app(scope, receive, send)
            return
        message = f"this server has no keys, so it refuses {foreign}"
        error = NanoserveError(Reason.PERMISSION_DENIED, message)
        response = error_response(scope, error, error.reason.http_status)
        await response(scope, receive, send)

    def _find_foreign_header(self, headers: Headers) -> str | None:
        """Describes the header that is not allowed and how to allow it, or else returns None."""
        host = headers.get("host", "localhost")
        name = _host_name(host)
        is_allowed = name in self._allowed_names or as_ip_address(name) or is_internal_name(name)
        if not is_allowed:
            return f"the Host {quote(host)}; set api_keys or allowed_hosts"
        origin = headers.get("origin")
        if origin is None or origin in self._origins:
            return None
        page_name = _host_name(origin) if "://" in origin else ""  # a sandboxed page sends "null"
        if page_name in self._allowed_names or page_name == name or _is_loopback_name(page_name):
            return None
        return f"the Origin {quote(origin)}; set api_keys or allowed_origins"


def _host_name(address: str) -> str:
    """Returns the host of a URL or of HOST:PORT in lower case, or "" if it has none."""
    url = address if "://" in address else f"//{address}"
    try:
        name = urlsplit(url).hostname or ""
    except ValueError:
        return ""
    return name.rstrip(".")


def _is_loopback_name(host: str) -> bool:
    """Whether the host is a loopback IP or localhost. It does not ask DNS, which could lie."""
    ip = as_ip_address(host)
    if ip is not None:
        return ip.is_loopback
    return host == "localhost" or host.endswith(".localhost")
