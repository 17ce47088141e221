"""The models behind one router. A request finds its own through catalog.py.

Models share nothing here: each has its own replicas and its own dispatcher, so one model's crash
or upgrade never touches another's streams.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import naming_the_model, settings_of_each_model
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.replicas import Replicas
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.keys.call_slots import CallSlots
from nanoserve.router.metrics import Metrics
from nanoserve.router.text.pipeline import TextPipeline


class Deployment:
    """One model, with the replicas that serve it and the dispatcher of its requests."""

    def __init__(
        self, settings: Settings, others: Sequence[Settings], metrics: Metrics, recorder: Recorder
    ) -> None:
        """`others` are the settings of the router's other models."""
        self._replicas = Replicas(settings, others)
        self.links = self._replicas.links.values()
        self.versions = self._replicas.versions
        self.name = self.versions.name
        self.names = settings.model_names  # all that clients may use
        self.dispatcher = Dispatcher(
            self.links, self.versions, settings.recovery_timeout, metrics.of(self.name), recorder
        )
        self.has_been_ready = False
        self._metrics = metrics
        self._calls = CallSlots(max(settings.max_streams // (1 + len(others)), 1))
        self._is_one_of_several = bool(others)

    @property
    def pipeline(self) -> TextPipeline:
        """The text pipeline for new requests. Raises until a replica has been ready."""
        return self.versions.require_current().pipeline

    @property
    def task(self) -> str:
        """`Capabilities.task`. Only workers know it, so this too raises until one was ready."""
        return self.versions.require_current().capabilities.task

    @property
    def adapter_names(self) -> list[str]:
        """The model's `lora_dir` is read each time."""
        adapters = self.versions.text_options.adapters
        return adapters.names() if adapters else []

    def check_room(self, tenant: str, is_shared: bool) -> None:
        """Calls that wait for this model to recover must leave others a part of `max_streams`.

        `is_shared` says that there are other tenants, which need a part of this model's part.
        """
        if not self._calls.has_room(tenant, is_shared) and not self.dispatcher.is_ready:
            raise self.versions.not_ready_error()

    @contextmanager
    def running(self, call: ModelCall) -> Iterator[None]:
        """As `Dispatcher.running`. The call counts for `check_room` while the block lasts."""
        with self._calls.holding(call.record.tenant.name), self.dispatcher.running(call):
            yield

    async def run(self) -> None:
        """Keeps the links to the replicas up, until it is cancelled."""
        with naming_the_model(self.name if self._is_one_of_several else None):
            await self._replicas.run(self.dispatcher.on_updates, self.dispatcher.on_link_change)

    def tick(self) -> None:
        """Does the periodic work. It must run several times a second."""
        self.dispatcher.tick()
        if self.dispatcher.is_ready and not self.has_been_ready:
            self.has_been_ready = True
            # A call that runs a model is named after the model's task.
            self._metrics.start_outcomes_at_zero(self.name, call_name=self.task)


class Deployments:
    """A router's models, in the order in which they were configured. Threads may share it."""

    def __init__(self, settings: Settings, metrics: Metrics, recorder: Recorder) -> None:
        self._waits_for_all = settings.wait_for_all_models
        self._all: list[Deployment] = []
        models = settings_of_each_model(settings, "router")
        for model in models:
            others = [each for each in models if each is not model]
            self._all.append(Deployment(model, others, metrics, recorder))
        self.by_name = {name: each for each in self._all for name in each.names}

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._all)

    @property
    def is_ready(self) -> bool:
        """One ready model is enough, so that a load balancer keeps it reachable if others fail."""
        return self.has_started and any(each.dispatcher.is_ready for each in self)

    @property
    def has_started(self) -> bool:
        """Whether the router has been ready once."""
        have_been_ready = [each.has_been_ready for each in self]
        return all(have_been_ready) if self._waits_for_all else any(have_been_ready)

    def is_adapter(self, name: str) -> bool:
        """Whether the name can only be an adapter's, so that finding it has to read folders."""
        return bool(name) and name not in self.by_name
