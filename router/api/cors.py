"""Lets the web pages of the origins in `allowed_origins` call the HTTP port, and no others."""

import json
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.dialects import error_response
from nanoserve.router.keys.keyring import asks_for_keys
from nanoserve.router.request_ids import REQUEST_ID_HEADER

# A browser hides a reply's other headers from the page.
_EXPOSED_HEADERS = (
    REQUEST_ID_HEADER,
    "retry-after",
    "x-should-retry",
    "www-authenticate",
    # gRPC-Web has its status in the headers if a call fails before the body starts.
    "grpc-status",
    "grpc-message",
    "grpc-status-details-bin",
    "trailer-grpc-retry-pushback-ms",  # Connect sends a unary call's trailers as headers
)
# The metrics need no key, so they would be open to every page that is allowed.
_PRIVATE_PATH = "/metrics"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class AllowedOrigins:
    """The setting `allowed_origins`, checked, with each origin spelt as a browser sends it."""

    def __init__(self, settings: Settings) -> None:
        self.names = [_normalize(entry) for entry in _split(settings.allowed_origins)]
        # Client certificates do not count, because a browser presents them for any page.
        if "*" in self.names and not (asks_for_keys(settings) or settings.allow_anonymous):
            message = (
                "allowed_origins has *, and no key is set, so any web page could use this server: "
                "name the origins, set NANOSERVE_API_KEYS, or set --allow-anonymous"
            )
            raise NanoserveError(Reason.INVALID_SETTING, message)

    def __contains__(self, origin: str) -> bool:
        return origin in self.names or "*" in self.names


class CorsPolicy:
    """ASGI middleware that answers preflights, and lets an allowed page read its replies."""

    def __init__(self, app: ASGIApp, origins: AllowedOrigins) -> None:
        self._app = app
        self._origins = origins
        self._app_with_cors = CORSMiddleware(
            app,
            allow_origins=origins.names,
            allow_methods=("GET", "POST"),
            # Each SDK adds headers of its own. Cookies stay off, since a key comes in a header.
            allow_headers=("*",),
            allow_private_network=True,  # Chrome asks before a public page calls a local server
            expose_headers=_EXPOSED_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        page = _preflight_origin(scope)
        if page is not None and page not in self._origins:
            message = f"pages on {quote(page)} may not call this server; add it to allowed_origins"
            app = error_response(scope, NanoserveError(Reason.PERMISSION_DENIED, message), 403)
        elif self._origins.names and scope["path"] != _PRIVATE_PATH:
            app = self._app_with_cors
        await app(scope, receive, send)


def _preflight_origin(scope: Scope) -> str | None:
    """Returns the origin for which a browser asks permission, or None for any other request."""
    headers = Headers(scope=scope)
    if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
        return headers.get("origin")
    return None


def _split(setting: str | None) -> list[str]:
    if setting is None:
        return []
    if not setting.lstrip().startswith("["):
        return setting.split(",")
    try:
        return [str(entry) for entry in json.loads(setting)]
    except ValueError:
        message = f"allowed_origins is not a valid JSON list: {quote(setting)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from None


def _normalize(entry: str) -> str:
    origin = entry.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        expected = "* or like https://app.example or http://localhost:5173, with no path or pattern"
        message = f"each of allowed_origins must be {expected}, not {quote(entry)}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))
