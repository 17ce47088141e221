"""Who may call a router. One that other hosts can reach needs keys, unless that is waived."""

from nanoserve.common.cluster.network import is_local, is_unix, join_address
from nanoserve.common.cluster.protocol import Access
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote


def access_of(settings: Settings) -> Access:
    """Raises if the settings would open the router to other hosts by an oversight."""
    if client_keys(settings) or settings.tls_client_ca:
        return Access.AUTHENTICATED
    if settings.allow_anonymous:
        return Access.ANONYMOUS
    if is_unix(settings.host) or is_local(join_address(settings.host, 0)):
        return Access.UNSET
    message = (
        f"other hosts could reach {quote(settings.host)}, and no key is set: "
        "set NANOSERVE_API_KEYS, or --allow-anonymous to let anyone call"
    )
    raise NanoserveError(Reason.INVALID_SETTING, message)


def client_keys(settings: Settings) -> list[str]:
    if not settings.api_keys:
        return [settings.api_key] if settings.api_key else []
    keys = settings.api_keys.split(",")
    if settings.api_key and settings.api_key not in keys:  # it may be for another server
        message = "api_key is not among api_keys: add it there, or unset one of the two"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return keys
