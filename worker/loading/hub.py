"""One commit of a model on the Hugging Face hub, read through the local cache."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote


class HubSnapshot:
    """Resolves the revision once, so that all files come from one commit.

    The cache comes first: a model that is on disk starts without the network.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        try:
            config = self._download("config.json", revision)
        except Exception as error:  # the hub's own, its HTTP client's, or the disk's
            message = f"model {quote(name)} is not a folder, nor to be had from the hub"
            raise NanoserveError(Reason.UNKNOWN_MODEL, f"{message}: {_cause(error)}") from error
        if config is None:
            message = f"model {quote(name)}: the hub has no such model, or no config.json in it"
            raise NanoserveError(Reason.UNKNOWN_MODEL, message)
        self.commit = config.parent.name
        # The hub's cache notes a missing file itself, but not when a mirror answered.
        self._absent: set[str] = set()
        # The commit's file names, if `hf download` has left them in the cache.
        self._listing: set[str] | None = None
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(name, revision=self.commit)
            self._listing = {entry.path for entry in tree}

    def find(self, filename: str) -> Path | None:
        """Returns None only if the commit has no such file, and raises if that cannot be told."""
        is_unlisted = self._listing is not None and filename not in self._listing
        if is_unlisted or filename in self._absent:
            return None
        try:
            path = self._download(filename, self.commit)
        except Exception as error:
            if self._listing is None and constants.is_offline_mode():
                return None  # by that setting, the user says that the cache is all there is
            message = f"model {quote(self._name)}: cannot fetch {filename}: {_cause(error)}"
            if self._listing is None:
                message += "; if the cache has all the model's files, set HF_HUB_OFFLINE=1"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message) from error
        if path is None:
            self._absent.add(filename)
        return path

    def _download(self, filename: str, revision: str | None) -> Path | None:
        try:
            cached = hub.try_to_load_from_cache(self._name, filename, revision=revision)
            if cached is None:
                cached = hub.hf_hub_download(self._name, filename, revision=revision)
        except errors.EntryNotFoundError as error:
            # A mirror may answer 404 without the header by which the library knows a missing file.
            if _http_status(error) == 404:
                return None
            raise
        # Anything else is the cache's note that the hub has no such file.
        return Path(cached) if isinstance(cached, str) else None


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return None if response is None else int(response.status_code)


def _cause(error: BaseException) -> str:
    status = _http_status(error)
    if status in (401, 403):
        return (
            f"access is refused ({status}), so the name is wrong or the model is gated or private; "
            "accept its terms on the hub, and set HF_TOKEN or run `hf auth login`"
        )
    return first_line(error.__cause__ or error)
