"""Finds the tenant that a key belongs to, among those of `api_keys` and of `keys_file`."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from nanoserve.common.config.files import decode_text
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, invalid_setting
from nanoserve.router.file_watch import WatchedFiles
from nanoserve.router.keys.keys_file import KeyEntry, digest_of, parse_keys_file
from nanoserve.router.keys.rate_limit import Clock
from nanoserve.router.keys.tenant import Tenant

log = logging.getLogger(__name__)


def client_keys(settings: Settings) -> list[str]:
    """Returns the API keys that the settings themselves give."""
    if not settings.api_keys:
        # Beside a keys file, api_key is only what clients send. The file must be able to revoke it.
        return [settings.api_key] if settings.api_key and not settings.keys_file else []
    keys = settings.api_keys.split(",")
    # Clients read api_key too, so this one may be meant for another server. We do not guess.
    if settings.api_key and settings.api_key not in keys and not settings.keys_file:
        raise invalid_setting(
            "api_key is not among api_keys: add it there, or unset one of the two"
        )
    return keys


def asks_for_keys(settings: Settings) -> bool:
    return bool(client_keys(settings) or settings.keys_file)


def name_of_key(key: str) -> str:
    """Names a key that has no name, in the same way on every router.

    Metrics show the name to anyone, so the hash is a slow one that makes guessing keys costly.
    """
    digest = hashlib.scrypt(key.encode(), salt=b"nanoserve key name", n=1 << 12, r=8, p=1, dklen=6)
    return f"key-{digest.hex()}"


def bearer_key(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class Keyring:
    """The tenants that may call now. It looks keys up by digest, which defeats timing attacks."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.on_change: Callable[[], None] = lambda: None  # runs after each reload
        self._settings = settings
        self._clock = clock
        self._defaults = KeyEntry(
            requests_per_minute=settings.requests_per_minute,
            tokens_per_minute=settings.tokens_per_minute,
        )
        # A tenant that is removed stays here, so that it cannot come back with full buckets.
        self._all_tenants: dict[str, Tenant] = {}
        self._ends_with_newline = False  # of the file in force

        self._fixed_entries = [
            replace(self._defaults, name=name_of_key(key), key_digests=(digest_of(key),))
            for key in dict.fromkeys(client_keys(settings))
        ]
        if not asks_for_keys(settings):
            self._fixed_entries = [self._defaults]
        self._taken = self._values_of_settings()
        self.file = None
        if settings.keys_file:
            self.file = WatchedFiles("keys_file", [settings.keys_file], self._parse, self._reload)
        self._use(self.file.value if self.file else [])

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._tenants)

    def __len__(self) -> int:
        return len(self._tenants)

    def log_names(self) -> None:
        """Tells the operator what the settings' keys are called, and if `api_key` is of no use."""
        names = [entry.name for entry in self._fixed_entries if entry.name]
        if len(names) > 1:
            log.info("in metrics and logs, the api_keys are named, in order: %s", ", ".join(names))
        api_key = self._settings.api_key
        if api_key and digest_of(api_key) not in self._by_digest:
            log.warning("api_key is not in keys_file, so calls that carry it are refused")

    def end_pauses(self) -> None:
        """Lets every open call run at full speed, even if its key has been removed."""
        for tenant in self._all_tenants.values():
            tenant.may_be_paused = False

    def authenticate(self, headers: Mapping[str, str], certificate_name: str = "") -> Tenant:
        """`certificate_name` is the common name of a client certificate that TLS has verified."""
        if self._anonymous_tenant:
            return self._anonymous_tenant
        # Anthropic's clients send x-api-key. They send both headers if they have two keys.
        for key in bearer_key(headers.get("authorization", "")), headers.get("x-api-key", ""):
            tenant = self._by_digest.get(digest_of(key))
            if tenant:
                return tenant
        # The certificate counts even beside a wrong key, as OpenAI's clients always send some key.
        # A browser would present it for any site's page, and such a request has an Origin.
        if certificate_name in self._by_certificate and "origin" not in headers:
            return self._by_certificate[certificate_name]
        message = "the API key is missing or wrong; send 'authorization: Bearer KEY'"
        raise NanoserveError(Reason.UNAUTHENTICATED, message)

    def _values_of_settings(self) -> dict[str, str]:
        """Returns the names and key digests that the file must not use, each with its setting."""
        taken: dict[str, str] = {}
        for entry in self._fixed_entries:
            taken |= dict.fromkeys([entry.name, *entry.key_digests], "api_keys")
        for setting in "admin_key", "metrics_key":
            key = getattr(self._settings, setting)
            if key and digest_of(key) in taken:
                raise invalid_setting(f"{setting} must not be among {taken[digest_of(key)]}")
            if key:
                taken[digest_of(key)] = setting
        return taken

    def _parse(self, contents: list[bytes]) -> list[KeyEntry]:
        (data,) = contents
        entries = parse_keys_file(data, self._defaults, self._taken)
        if not self._settings.tls_client_ca and any(each.certificate_names for each in entries):
            raise invalid_setting("keys_file names a certificate, which needs tls_client_ca")
        # YAML that is cut off is often valid still. JSON is not, and it ends in a brace.
        text = decode_text(data).rstrip(" \t")
        if self._ends_with_newline and not text.endswith(("\n", "}")):
            raise invalid_setting("keys_file seems cut off; if it is whole, end it with a newline")
        self._ends_with_newline = text.endswith("\n")
        return entries

    def _reload(self, entries: Sequence[KeyEntry]) -> None:
        self._use(entries)
        self.on_change()

    def _use(self, file_entries: Sequence[KeyEntry]) -> None:
        self._tenants = []
        self._by_digest: dict[str, Tenant] = {}
        self._by_certificate: dict[str, Tenant] = {}
        for entry in *self._fixed_entries, *file_entries:
            tenant = self._all_tenants.setdefault(entry.name, Tenant(entry, self._clock))
            tenant.update(entry)
            self._tenants.append(tenant)
            self._by_digest |= dict.fromkeys(entry.key_digests, tenant)
            self._by_certificate |= dict.fromkeys(entry.certificate_names, tenant)
        self._anonymous_tenant = self._all_tenants.get("")
