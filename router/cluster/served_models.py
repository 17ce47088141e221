"""Which model a router serves under its name, when its replicas hold more than one.

New requests go to one fingerprint at a time. The router switches when more replicas are ready with
another, so an upgrade can roll, and it never switches back while the new model has a replica.
"""

import asyncio
import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Capabilities, ModelSource, TextAssets
from nanoserve.router.text.options import TextOptions
from nanoserve.router.text.pipeline import TextPipeline

if TYPE_CHECKING:
    from nanoserve.router.cluster.scheduler_link import SchedulerLink

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_GATHERING_SECONDS = 1  # a new router waits this long for its other links, before it picks a model

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ServedModel:
    """A model that one or more replicas hold."""

    fingerprint: str
    pipeline: TextPipeline
    engine: Capabilities  # of its replica that linked last; requests are checked against it
    is_routers_own: bool  # it comes from the folder or the revision that the router was given
    was_replaced: bool = False


class ServedModels:
    """The models that this router's replicas hold, and the one that gets new requests."""

    def __init__(self, settings: Settings, links: Collection["SchedulerLink"]) -> None:
        """`links` is a live view."""
        self.current: ServedModel | None = None
        self._settings = settings
        self._links = links
        self._first_ready_at = math.inf
        self._switched_at = -math.inf
        self._last_mix: list[str] = []
        self._options = TextOptions(settings)
        self.name = self._options.model_name
        self._own_source = _source_of(settings)
        # Links come up together, and only the first of them should build a model's pipeline.
        self._identifying = asyncio.Lock()

    @property
    def pipeline(self) -> TextPipeline:
        """The current model's. A router has no tokenizer until a replica has been ready."""
        if self.current is None:
            raise NanoserveError(Reason.UNAVAILABLE, "the scheduler or its workers are not ready")
        return self.current.pipeline

    def find(self, fingerprint: str) -> ServedModel:
        """For a request that names its model by a fingerprint, as a resumed one does."""
        for model in self._known():
            if model.fingerprint == without_adapter(fingerprint) and not self.is_gone(model):
                return model
        raise self.changed(fingerprint)

    def check_resume_without_fingerprint(self) -> None:
        """Raises if such a stream may have begun on another model than the current one."""
        has_switched = time.monotonic() < self._switched_at + self._settings.recovery_timeout
        if has_switched or any(k.is_up and k.model is not self.current for k in self._links):
            message = "the model is being replaced, so a stream needs its fingerprint to resume"
            raise NanoserveError(Reason.MODEL_CHANGED, message)

    def changed(self, fingerprint: str) -> NanoserveError:
        message = f"the model has changed: no replica holds {quote(fingerprint)} any more"
        if self.current and not self.is_gone(self.current):
            name = quote(self.name)
            message += f", and {name} is now {quote(self.current.fingerprint)}"
        return NanoserveError(Reason.MODEL_CHANGED, message)

    def is_gone(self, model: ServedModel) -> bool:
        """Whether it has no replica to wait for, while some replica holds another model."""
        if any(link.model is model and (link.is_up or link.may_return) for link in self._links):
            return False
        return any(link.is_up or link.is_refused for link in self._links)

    async def identify(
        self, engine: Capabilities, fetch: Callable[[str], Awaitable[TextAssets]]
    ) -> ServedModel:
        """The model that a replica holds. Raises if this router cannot serve it.

        `fetch` gets text assets by their digest, and is called only for ones that are new here.
        """
        self._check_name(engine.source)
        async with self._identifying:
            pipeline = self._known_pipeline(engine.text_assets_digest)
            if pipeline is None:
                assets = await fetch(engine.text_assets_digest)
                pipeline = await asyncio.to_thread(TextPipeline, assets, self._options)
        fingerprint = pipeline.fingerprint(engine)
        is_own = self._is_own(engine.source)
        for model in self._known():
            if model.fingerprint == fingerprint:
                model.engine = engine
                model.is_routers_own = is_own
                return model
        return ServedModel(fingerprint, pipeline, engine, is_own)

    def review(self) -> None:
        """Switches, if it is time to, and warns once of each mix of models."""
        ready = Counter(k.model for k in self._links if k.model and k.state == "ready")
        if not ready or (self.current is None and self._is_gathering()):
            return
        self._choose(ready)
        mix = sorted(model.fingerprint for model in ready)
        if self.current and len(mix) > 1 and mix != self._last_mix:
            self._last_mix = mix
            news = f"the replicas hold {' and '.join(mix)}"
            log.warning("%s; new requests go to %s", news, self.current.fingerprint)

    def _choose(self, ready: Counter[ServedModel]) -> None:
        """A replica that is recovering from a crash still counts for the current model."""
        current = self.current
        recovering = sum(link.model is current and link.may_return for link in self._links)
        num_held = ready[current] + recovering if current else 0
        candidates = [m for m in ready if not (m.was_replaced and num_held)]
        if not candidates:
            return
        best = max(candidates, key=lambda model: (ready[model], model.is_routers_own))
        wins_a_tie = best.is_routers_own and not (current and current.is_routers_own)
        if ready[best] > num_held or (ready[best] == num_held and wins_a_tie):
            self._switch_to(best)

    def _is_gathering(self) -> bool:
        """Links come up within moments of each other, and the first may be the odd one out."""
        self._first_ready_at = min(self._first_ready_at, now := time.monotonic())
        has_heard_all = all(link.is_up or link.is_refused for link in self._links)
        return not has_heard_all and now < self._first_ready_at + _GATHERING_SECONDS

    def _switch_to(self, model: ServedModel) -> None:
        name = quote(self.name)
        if old := self.current:
            old.was_replaced = True
            self._switched_at = time.monotonic()
            log.warning("switched %s from %s to %s", name, old.fingerprint, model.fingerprint)
        else:
            source = quote(model.engine.source.name)
            log.info("serving %s with the fingerprint %s, from %s", name, model.fingerprint, source)
        self.current = model

    def _known(self) -> list[ServedModel]:
        return list(filter(None, [self.current, *(link.model for link in self._links)]))

    def _known_pipeline(self, digest: str) -> TextPipeline | None:
        for model in self._known():
            if model.engine.text_assets_digest == digest:
                return model.pipeline
        return None

    def _is_own(self, source: ModelSource) -> bool:
        own = self._own_source
        return own.name == source.name and own.revision in (source.revision, source.commit)

    def _check_name(self, source: ModelSource) -> None:
        """Refuses to serve one hub model under another's name, unless the operator chose it.

        Paths prove nothing, because hosts may mount one folder in different places.
        """
        own_name = self._own_source.name
        are_hub_names = source.commit and _HUB_NAME.fullmatch(own_name)
        is_same = source.name.lower() == own_name.lower()
        if are_hub_names and not is_same and not self._settings.served_model_name:
            problem = f"its model differs: {quote(source.name)} against {quote(own_name)}"
            advice = "give the router and the workers the same model, or set served_model_name"
            raise NanoserveError(Reason.MISMATCH, f"{problem}; {advice}")


def _source_of(settings: Settings) -> ModelSource:
    """The source that a worker on this host would report, if it had the router's settings."""
    # Unlike os.path's functions, Path's raise on an unknown ~user or a very long name.
    folder = os.path.expanduser(settings.model)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return ModelSource(name=str(Path(folder).resolve()))
    return ModelSource(name=settings.model, revision=settings.revision or "")
