"""Decides which model a router serves under its name, when its replicas hold more than one.

New requests go to one fingerprint at a time. The router switches when more replicas are ready with
another, so an upgrade can roll, and it never switches back while the new model has a replica.
"""

import asyncio
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nanoserve.common.cluster.awake_time import awake_time
from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.config.files import find_path
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.protos.worker_pb2 import Capabilities, ModelSource, TextAssets
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.text_options import TextOptions

if TYPE_CHECKING:
    from nanoserve.router.cluster.scheduler_link import SchedulerLink

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:.+)?")  # A tag chooses a GGUF file.
# After its first link is ready, a new router waits this long for the others before it picks.
_FIRST_CHOICE_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ServedModel:
    """A model that one or more replicas hold."""

    fingerprint: str
    pipeline: TextPipeline
    # Requests are checked against the capabilities of the model's replica that linked last.
    capabilities: Capabilities
    matches_settings: bool  # it comes from the folder or the revision that the router was given
    was_replaced: bool = False

    @property
    def name(self) -> str:
        return self.pipeline.model_name


class ModelVersions:
    """The models that the replicas of one name hold, and the one that gets new requests."""

    def __init__(
        self,
        settings: Settings,
        links: Collection["SchedulerLink"],
        others: Sequence[Settings] = (),
    ) -> None:
        """`links` is a live view, and `others` are the settings of the router's other models."""
        self.current: ServedModel | None = None
        self._settings = settings
        self._links = links
        self.text_options = TextOptions(settings)
        self.name = self.text_options.model_name
        self._configured_source = _source_of(settings)
        self._other_names = {_source_of(each).name.lower(): each.model_name for each in others}
        self._first_ready_at = math.inf
        self._switched_at = -math.inf
        self._last_logged_mix: list[str] = []
        # Both are by the digest of the text assets. Links come up together, and only the first
        # should build a pipeline. Parsing a tokenizer stalls every stream, so a failure is final.
        self._pipeline_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unusable_assets: dict[str, tuple[Reason, str]] = {}

    def require_current(self) -> ServedModel:
        """Returns the current model. There is none until a replica has been ready."""
        if self.current is None:
            raise self.not_ready_error()
        return self.current

    def not_ready_error(self) -> NanoserveError:
        message = f"the scheduler or its workers are not ready for the model {quote(self.name)}"
        return NanoserveError(Reason.UNAVAILABLE, message)

    def find(self, fingerprint: str) -> ServedModel:
        """Returns the model for a request that names a fingerprint, as a resumed one does."""
        for model in self._known_models():
            if model.fingerprint == without_adapter(fingerprint) and not self.is_gone(model):
                return model
        raise self.changed_error(fingerprint)

    def check_resume_without_fingerprint(self) -> None:
        """Raises if such a stream may have begun on another model than the current one."""
        switched_recently = awake_time() < self._switched_at + self._settings.recovery_timeout
        has_other_model = any(link.is_up and link.model is not self.current for link in self._links)
        if switched_recently or has_other_model:
            message = "the model is being replaced, so a stream needs its fingerprint to resume"
            raise NanoserveError(Reason.MODEL_CHANGED, message, field="fingerprint")

    def changed_error(self, fingerprint: str) -> NanoserveError:
        """Returns the error for a request whose model no replica holds."""
        message = f"the model has changed: no replica holds {quote(fingerprint)} any more"
        if self.current and not self.is_gone(self.current):
            message += f", and {quote(self.name)} is now {quote(self.current.fingerprint)}"
        return NanoserveError(Reason.MODEL_CHANGED, message, field="fingerprint")

    def is_gone(self, model: ServedModel) -> bool:
        """Whether the model has no replica to wait for, while some replica holds another one."""
        for link in self._links:
            if link.model is model and (link.is_up or link.is_recovering):
                return False
        return any(link.is_up or link.is_refused for link in self._links)

    async def identify(
        self, capabilities: Capabilities, fetch: Callable[[str], Awaitable[TextAssets]]
    ) -> ServedModel:
        """Returns the model that a replica holds. Raises if this router cannot serve it.

        `fetch` gets text assets by their digest, and is called only for ones that are new here.
        """
        self._check_name(capabilities.source)
        digest = capabilities.text_assets_digest
        async with self._pipeline_locks[digest]:
            pipeline = self._known_pipeline(digest) or await self._build_pipeline(digest, fetch)
        fingerprint = pipeline.fingerprint(capabilities)
        matches_settings = self._matches_settings(capabilities.source)
        for model in self._known_models():
            if model.fingerprint == fingerprint:
                model.capabilities = capabilities
                model.matches_settings = matches_settings
                return model
        return ServedModel(fingerprint, pipeline, capabilities, matches_settings)

    def review(self) -> None:
        """Switches to another model if it is time to, and warns once of each mix of models."""
        num_ready = Counter(
            link.model for link in self._links if link.model and link.state == "ready"
        )
        if not num_ready:
            return
        if self.current is None and self._is_waiting_for_more_links():
            return
        better = self._better_model(num_ready)
        if better:
            self._switch_to(better)

        mix = sorted(model.fingerprint for model in num_ready)
        if self.current and len(mix) > 1 and mix != self._last_logged_mix:
            self._last_logged_mix = mix
            log.warning(
                "the replicas hold %s; new requests go to %s",
                " and ".join(mix),
                self.current.fingerprint,
                extra={"fields": {"model": self.name}},
            )

    def _better_model(self, num_ready: Counter[ServedModel]) -> ServedModel | None:
        """Returns the model that should replace the current one, if there is one.

        The model with the most ready replicas wins. A tie goes to the one that the router's
        settings name, and otherwise to the current one.
        """
        current = self.current
        num_current = 0
        if current:
            num_current = num_ready[current]
            # A replica that is recovering from a crash still counts for the current model.
            for link in self._links:
                if link.model is current and link.is_recovering:
                    num_current += 1

        candidates = list(num_ready)
        if num_current:
            candidates = [model for model in candidates if not model.was_replaced]
        if not candidates:
            return None
        best = max(candidates, key=lambda model: (num_ready[model], model.matches_settings))
        wins_tie = best.matches_settings and not (current and current.matches_settings)
        if num_ready[best] > num_current or (num_ready[best] == num_current and wins_tie):
            return best
        return None

    def _is_waiting_for_more_links(self) -> bool:
        """Links come up within moments of each other, and the first may hold a minority's model."""
        now = awake_time()
        self._first_ready_at = min(self._first_ready_at, now)
        all_have_answered = all(link.is_up or link.is_refused for link in self._links)
        return not all_have_answered and now < self._first_ready_at + _FIRST_CHOICE_SECONDS

    def _switch_to(self, model: ServedModel) -> None:
        name = quote(self.name)
        old = self.current
        if old:
            old.was_replaced = True
            self._switched_at = awake_time()
            log.warning("switched %s from %s to %s", name, old.fingerprint, model.fingerprint)
        else:
            source = quote(model.capabilities.source.name)
            log.info("serving %s with the fingerprint %s, from %s", name, model.fingerprint, source)
        self.current = model

    def _known_models(self) -> list[ServedModel]:
        models = [self.current, *(link.model for link in self._links)]
        return [model for model in models if model]

    async def _build_pipeline(
        self, digest: str, fetch: Callable[[str], Awaitable[TextAssets]]
    ) -> TextPipeline:
        if digest not in self._unusable_assets:
            assets = await fetch(digest)
            try:
                return await asyncio.to_thread(TextPipeline, assets, self.text_options)
            except NanoserveError as error:
                self._unusable_assets[digest] = error.reason, error.message
            except Exception as error:  # One replica's files must not end the other streams.
                message = f"this router cannot read its tokenizer: {first_line(error)}"
                self._unusable_assets[digest] = Reason.BAD_CHECKPOINT, message
        raise NanoserveError(*self._unusable_assets[digest])

    def _known_pipeline(self, text_assets_digest: str) -> TextPipeline | None:
        for model in self._known_models():
            if model.capabilities.text_assets_digest == text_assets_digest:
                return model.pipeline
        return None

    def _matches_settings(self, source: ModelSource) -> bool:
        configured = self._configured_source
        is_same_revision = configured.revision in (source.revision, source.commit)
        return configured.name == source.name and is_same_revision

    def _check_name(self, source: ModelSource) -> None:
        """Refuses to serve one hub model under another's name, unless the operator chose it.

        Paths prove nothing, because hosts may mount one folder in different places. But a replica
        of one of the router's other models is always refused, as its address was mixed up.
        """
        configured_name = self._configured_source.name
        are_hub_names = source.commit and _HUB_NAME.fullmatch(configured_name)
        is_same = source.name.lower() == configured_name.lower()
        if not is_same and (other := self._other_names.get(source.name.lower())):
            problem = f"it holds the model {quote(other)}, and not {quote(self.name)}"
            raise NanoserveError(
                Reason.MISMATCH, f"{problem}; check each model's scheduler_address"
            )
        if are_hub_names and not is_same and not self._settings.served_model_name:
            problem = f"its model differs: {quote(source.name)} against {quote(configured_name)}"
            advice = "give the router and the workers the same model, or set served_model_name"
            raise NanoserveError(Reason.MISMATCH, f"{problem}; {advice}")


def _source_of(settings: Settings) -> ModelSource:
    """Returns the source that a worker on this host would report, given the router's settings."""
    if path := find_path(settings.model):
        return ModelSource(name=str(path.resolve()))
    return ModelSource(name=settings.model, revision=settings.revision or "")
