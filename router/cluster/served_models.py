"""Which model a router serves under its name, when its replicas hold more than one.

New requests go to one fingerprint at a time. The router switches when more replicas are ready with
another, so an upgrade can roll, and it never switches back while the new model has a replica.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.cluster.protocol import first_difference
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.worker.loading.model_files import Checkpoint

if TYPE_CHECKING:
    from nanoserve.router.cluster.scheduler_link import SchedulerLink

_GATHERING_SECONDS = 1  # a new router waits this long for its other links, before it picks a model

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ServedModel:
    """A model that one or more replicas hold."""

    fingerprint: str
    pipeline: TextPipeline
    engine: Capabilities  # of its replica that linked last; requests are checked against it
    was_replaced: bool = False

    @property
    def is_routers_own(self) -> bool:
        """It comes from the folder or the commit that the router was given."""
        return self.engine.source == self.pipeline.source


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
        self._reading = asyncio.Lock()
        # The router's own files, as they were when it last looked.
        checkpoint = Checkpoint(settings.model, settings.revision)
        self._file_states = checkpoint.text_file_states()
        self._latest_pipeline = TextPipeline(settings, checkpoint)

    @property
    def pipeline(self) -> TextPipeline:
        return self.current.pipeline if self.current else self._latest_pipeline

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
            name = quote(self.pipeline.model_name)
            message += f", and {name} is now {quote(self.current.fingerprint)}"
        return NanoserveError(Reason.MODEL_CHANGED, message)

    def is_gone(self, model: ServedModel) -> bool:
        """Whether it has no replica to wait for, while some replica holds another model."""
        if any(link.model is model and (link.is_up or link.may_return) for link in self._links):
            return False
        return any(link.is_up or link.is_refused for link in self._links)

    async def identify(self, engine: Capabilities) -> ServedModel:
        """The model that a replica holds. Raises if this router's files are another model's."""
        pipeline = await self._pipeline_for(engine)
        fingerprint = pipeline.fingerprint(engine)
        for model in self._known():
            if model.fingerprint == fingerprint:
                model.engine = engine
                return model
        return ServedModel(fingerprint, pipeline, engine)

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
        name = quote(model.pipeline.model_name)
        if old := self.current:
            old.was_replaced = True
            self._switched_at = time.monotonic()
            log.warning("switched %s from %s to %s", name, old.fingerprint, model.fingerprint)
        else:
            log.info("serving %s with the fingerprint %s", name, model.fingerprint)
        self.current = model

    def _known(self) -> list[ServedModel]:
        return list(filter(None, [self.current, *(link.model for link in self._links)]))

    async def _pipeline_for(self, engine: Capabilities) -> TextPipeline:
        async with self._reading:
            for pipeline in self._latest_pipeline, *(model.pipeline for model in self._known()):
                if not first_difference(pipeline.terms, engine.fingerprint_parts):
                    return pipeline
            await asyncio.to_thread(self._read_files_again)
            if difference := first_difference(
                self._latest_pipeline.terms, engine.fingerprint_parts
            ):
                advice = "give the router and the workers the same model and revision"
                raise NanoserveError(Reason.MISMATCH, f"its {difference}; {advice}")
            return self._latest_pipeline

    def _read_files_again(self) -> None:
        """Only if they have changed, because reading a tokenizer holds up every stream."""
        checkpoint = Checkpoint(self._settings.model, self._settings.revision)
        if (states := checkpoint.text_file_states()) != self._file_states:
            self._file_states = states
            self._latest_pipeline = TextPipeline(self._settings, checkpoint)
