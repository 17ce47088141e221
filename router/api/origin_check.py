"""Keeps web pages from using a server that has no keys, through their visitor's browser.

A page can post to any address, and the browser then names the page in `Origin`. A page can also
point its own DNS name at this server, and that name then comes in `Host`.
"""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nanoserve.common.cluster.network import as_ip_address, is_internal_name, is_loopback_name
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.openai.replies import error_body

_OPEN_PATHS = "/health", "/health/live"  # load balancers probe these under any name


class OriginCheck:
    """ASGI middleware that answers 403 to a foreign `Origin` or `Host`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        names = settings.host, *(settings.allowed_hosts or "").split(",")
        self._allowed = {_host_name(name.strip()) for name in names} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        foreign = None if scope["path"] in _OPEN_PATHS else self._foreign(Headers(scope=scope))
        if foreign is None:
            await self._app(scope, receive, send)
            return
        message = f"this server has no keys, so it refuses {foreign}; set api_keys or allowed_hosts"
        error = NanoserveError(Reason.PERMISSION_DENIED, message)
        await JSONResponse(error_body(error), error.reason.http_status)(scope, receive, send)

    def _foreign(self, headers: Headers) -> str | None:
        host = headers.get("host", "localhost")
        name = _host_name(host)
        if not (name in self._allowed or as_ip_address(name) or is_internal_name(name)):
            return f"the Host {quote(host)}"
        origin = headers.get("origin")
        if origin is None:
            return None
        page = _host_name(origin) if "://" in origin else ""  # a sandboxed page sends "null"
        if page in self._allowed or page == name or is_loopback_name(page):
            return None
        return f"the Origin {quote(origin)}"


def _host_name(address: str) -> str:
    """Of a URL or of HOST:PORT, in lower case; empty if it has none."""
    try:
        return (urlsplit(address if "://" in address else f"//{address}").hostname or "").rstrip(
            "."
        )
    except ValueError:
        return ""
