"""One commit of a model on the Hugging Face hub, read through the local cache."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.common.telemetry.logs import log_level
from nanoserve.worker.loading.advice import advice_after_the_hub


class HubSnapshot:
    """Resolves the revision once, so that all files come from one commit.

    The cache comes first: a model that is on disk starts without the network.
    """

    def __init__(self, name: str, revision: str | None, setting: str) -> None:
        """`setting` is what errors call these files."""
        self._name = name
        self._subject = f"{setting} {quote(name)}"
        try:
            self._folder = self._resolve(revision)
        except Exception as error:  # the hub's own, its HTTP client's, or the disk's
            kind = "file" if name.lower().endswith(".gguf") else "folder"
            problem = f"{self._subject} is not a {kind}, nor to be had from the hub"
            message = f"{problem}: {_cause(error)}{advice_after_the_hub(name)}"
            raise NanoserveError(Reason.UNKNOWN_MODEL, message) from error
        self.commit = self._folder.name
        # The hub's cache notes a missing file itself, but not when a mirror answered.
        self._absent: set[str] = set()
        # The commit's file names, if `hf download` or `list_files` has left them in the cache.
        self._listing = self._cached_listing()

    def may_have_any(self, filenames: Sequence[str]) -> bool:
        """False only if the commit is known to lack all these files. It downloads none of them."""
        if self._listing is not None:
            return not self._listing.isdisjoint(filenames)
        if any((self._folder / filename).is_file() for filename in filenames):
            return True
        try:
            return not constants.is_offline_mode() and any(map(self._exists, filenames))
        except Exception:  # `find` reports the cause, once the file is needed.
            return True

    def has_cached(self, pattern: str) -> bool:
        return any(self._folder.glob(pattern))

    def list_files(self) -> list[str]:
        """The paths of the commit's files. In offline mode, the cache may be all that is known."""
        if self._listing is None and constants.is_offline_mode():
            cached = (path for path in self._folder.rglob("*") if path.is_file())
            return sorted(path.relative_to(self._folder).as_posix() for path in cached)
        if self._listing is None:
            try:
                self._listing = self._fetch_listing()
            except Exception as error:
                raise self._fetch_error("the list of its files", error) from error
        return sorted(self._listing)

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
            shown_name = filename if filename.isprintable() else quote(filename)
            raise self._fetch_error(shown_name, error) from error
        if path is None:
            self._absent.add(filename)
        return path

    def _fetch_error(self, subject: str, error: Exception) -> NanoserveError:
        message = f"{self._subject}: cannot fetch {subject}: {_cause(error)}"
        if self._listing is None:
            message += "; if the cache has all the model's files, set HF_HUB_OFFLINE=1"
        return NanoserveError(Reason.BAD_CHECKPOINT, message)

    def _resolve(self, revision: str | None) -> Path:
        """Returns the commit's folder in the cache. GGUF and tokenizers need no config.json."""
        with suppress(errors.LocalEntryNotFoundError):
            cached = self._find_snapshot(revision, local_files_only=True)
            if any(cached.rglob("*.gguf")) or any(cached.glob("tokenizer*")):
                return cached
        if config := self._download("config.json", revision):
            return config.parent
        return self._find_snapshot(revision)

    def _find_snapshot(self, revision: str | None, local_files_only: bool = False) -> Path:
        """Downloads no file, but leaves the revision's commit and its listing in the cache."""
        # The library would warn that the download has no files.
        with log_level("huggingface_hub", logging.ERROR), disable_progress_bars():
            folder = hub.snapshot_download(
                self._name, revision=revision, allow_patterns=[], local_files_only=local_files_only
            )
        return Path(folder)

    def _fetch_listing(self) -> set[str]:
        """Leaves the listing in the cache too, so that the next start needs no network."""
        self._find_snapshot(self.commit)
        # That call hides a failure if it has the commit's folder. Asking again gives the cause.
        return self._cached_listing() or set(hub.list_repo_files(self._name, revision=self.commit))

    def _cached_listing(self) -> set[str] | None:
        try:
            tree = hub.get_cached_repo_tree(self._name, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {entry.path for entry in tree}

    def _exists(self, filename: str) -> bool:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self._name, filename, revision=self.commit))
        except errors.HfHubHTTPError as error:
            if _http_status(error) == 404:
                return False
            raise
        return True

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
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if status == 404:
        return "it is not found there (404); check the spelling, and HF_TOKEN for a private model"
    return first_line(error.__cause__ or error)
