"""Which model a router serves under its name, when its replicas hold more than one.

New requests go to one fingerprint at a time. The router switches when more replicas are ready with
another, so an upgrade can roll, and it never switches back while the new model has a replica.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nanoserve.common.checkpoint import Checkpoint
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.fingerprint import file_terms, without_adapter
from nanoserve.common.model_registry import load_config
from nanoserve.common.settings import Settings
from nanoserve.common.terms import disagreement
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.pipeline import TextPipeline

if TYPE_CHECKING:
    from nanoserve.router.scheduler_link import SchedulerLink

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ServedModel:
    """A model that one or more replicas hold."""

    fingerprint: str
    pipeline: TextPipeline
    engine: Capabilities  # of its replica that linked last; requests are checked against it
    was_replaced: bool = False


class ServedModels:
    """The models that this router's replicas hold, and the one that gets new requests."""

    def __init__(self, settings: Settings, links: Collection["SchedulerLink"]) -> None:
        """`links` is a live view."""
        self.current: ServedModel | None = None
        self._settings = settings
        self._links = links
        self._latest_pipeline = TextPipeline(settings)
        self._reading = asyncio.Lock()

    @property
    def pipeline(self) -> TextPipeline:
        return self.current.pipeline if self.current else self._latest_pipeline

    def find(self, fingerprint: str) -> ServedModel:
        """For a request that names its model by a fingerprint, as a resumed one does."""
        for model in self._known():
            if model.fingerprint == without_adapter(fingerprint) and not self.is_gone(model):
                return model
        raise self.changed(fingerprint)

    def changed(self, fingerprint: str) -> NanoserveError:
        message = f"the model has changed: no replica holds {quote(fingerprint)} any more"
        if self.current and not self.is_gone(self.current):
            name = quote(self.pipeline.model_name)
            message += f", and {name} is now {quote(self.current.fingerprint)}"
        return NanoserveError(Reason.MODEL_CHANGED, message)

    def is_gone(self, model: ServedModel) -> bool:
        """Its replicas are lost or replaced, and some replica has another model to show for it."""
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
        """Switches, if it is time to. A replica that is recovering from a crash still counts."""
        current = self.current
        ready = Counter(link.model for link in self._links if link.state == "ready")
        recovering = sum(link.model is current and link.may_return for link in self._links)
        num_held = ready[current] + recovering
        for model, count in ready.most_common():
            if model and count > num_held and not (model.was_replaced and num_held):
                self._switch_to(model)
                return

    def _switch_to(self, model: ServedModel) -> None:
        name = quote(model.pipeline.model_name)
        if old := self.current:
            old.was_replaced = True
            log.warning("switched %s from %s to %s", name, old.fingerprint, model.fingerprint)
        else:
            log.info("serving %s with the fingerprint %s", name, model.fingerprint)
        self.current = model

    def _known(self) -> list[ServedModel]:
        return list(filter(None, [self.current, *(link.model for link in self._links)]))

    async def _pipeline_for(self, engine: Capabilities) -> TextPipeline:
        async with self._reading:
            for pipeline in self._latest_pipeline, *(model.pipeline for model in self._known()):
                if not disagreement(pipeline.terms, engine.terms):
                    return pipeline
            self._latest_pipeline = await asyncio.to_thread(self._read_again, engine)
            return self._latest_pipeline

    def _read_again(self, engine: Capabilities) -> TextPipeline:
        """The model's files may have changed since this router started."""
        checkpoint = Checkpoint(self._settings.model, self._settings.revision)
        terms = file_terms(checkpoint, load_config(checkpoint))
        if difference := disagreement(terms, engine.terms):
            advice = "give the router and the workers the same model and revision"
            raise NanoserveError(Reason.MISMATCH, f"its {difference}; {advice}")
        return TextPipeline(self._settings, checkpoint)
