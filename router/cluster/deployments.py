"""The models behind one router, and how a request's `model` picks one of them.

Models share nothing here: each has its own replicas and its own dispatcher, so one model's crash
or upgrade never touches another's streams.
"""

from collections.abc import Iterator, Sequence

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.replicas import Replicas
from nanoserve.router.metrics import Metrics
from nanoserve.router.text.pipeline import TextPipeline

# By task: what such a model does, and the calls that take it.
_TASKS = {
    "generate": ("generates text", "/v1/chat/completions or Generate"),
    "embed": ("embeds text", "/v1/embeddings or Embed"),
    "rerank": ("reranks documents", "/v1/rerank or Rerank"),
}


class Deployment:
    """One model name, with the replicas that serve it and the dispatcher of its requests."""

    def __init__(self, settings: Settings, metrics: Metrics, recorder: Recorder) -> None:
        self._replicas = Replicas(settings)
        self.links = self._replicas.links.values()
        self.versions = self._replicas.versions
        self.name = self.versions.name
        self.dispatcher = Dispatcher(
            self.links, self.versions, settings.recovery_timeout, metrics, recorder
        )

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
        """The subfolders of the model's `lora_dir`, which is read each time."""
        adapters = self.versions.text_options.adapters
        return adapters.names() if adapters else []

    async def run(self) -> None:
        """Keeps the links to the replicas up, until it is cancelled."""
        await self._replicas.run(self.dispatcher.on_updates, self.dispatcher.on_link_change)


class Deployments:
    """A router's models, in the order in which they were configured. Threads may share it."""

    def __init__(self, deployments: Sequence[Deployment]) -> None:
        self._by_name = {each.name: each for each in deployments}

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._by_name.values())

    def find(self, name: object, task: str | None = None) -> Deployment:
        """Returns the model that a request's `model` field names, itself or by an adapter.

        `task` is what the call needs, or None if any model will do. An empty name means the first
        model of that task.
        """
        if not name:
            return self._default(task)
        deployment = self._named(name)
        if task and deployment.task != task:
            does, calls = _TASKS[deployment.task]
            problem = f"model {quote(name)} {does}, and this call needs one that {_TASKS[task][0]}"
            raise NanoserveError(Reason.INVALID_FIELD, f"{problem}; use it with {calls}")
        return deployment

    def is_adapter(self, name: str) -> bool:
        """Whether the name can only be an adapter's, so that `find` has to read folders."""
        return bool(name) and name not in self._by_name

    def adapters_of(self, deployment: Deployment) -> list[str]:
        """A model's name hides an adapter of the same name."""
        return [name for name in deployment.adapter_names if name not in self._by_name]

    def _default(self, task: str | None) -> Deployment:
        # This raises at a model whose task is not known yet, as that one may be the default.
        for deployment in self:
            if deployment.task == (task or "generate"):
                return deployment
        if task is None:
            return next(iter(self))
        served = ", ".join(f"{quote(each.name)} {_TASKS[each.task][0]}" for each in self)
        raise NanoserveError(Reason.UNKNOWN_MODEL, f"no model here {_TASKS[task][0]}; {served}")

    def _named(self, name: object) -> Deployment:
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        owners = [each for each in self if name in each.adapter_names]
        if not owners:
            raise self._unknown_model_error(name)
        if len(owners) > 1:
            models = " and ".join(quote(each.name) for each in owners)
            message = f"model {quote(name)} is ambiguous: {models} have an adapter of that name"
            raise NanoserveError(Reason.UNKNOWN_MODEL, message)
        return owners[0]

    def _unknown_model_error(self, name: object) -> NanoserveError:
        served = " and ".join(map(quote, self._by_name))
        verb = "is" if len(self._by_name) == 1 else "are"
        message = f"model {quote(name)} is not served here; {served} {verb}"
        adapters = [adapter for each in self for adapter in self.adapters_of(each)]
        if adapters:
            message += f", with the adapters {quote(adapters)}"
        return NanoserveError(Reason.UNKNOWN_MODEL, message)
