"""How a request's `model` picks one of the router's models, among those that its key may use."""

from collections.abc import Iterator
from dataclasses import dataclass

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.cluster.deployments import Deployment, Deployments
from nanoserve.router.keys.tenant import Tenant

# By task: what such a model does, and the calls that take it.
_TASKS = {
    "generate": ("generates text", "/v1/chat/completions or Generate"),
    "embed": ("embeds text", "/v1/embeddings or Embed"),
    "rerank": ("reranks documents", "/v1/rerank or Rerank"),
}


@dataclass(frozen=True)
class Catalog:
    """The models and adapters that one tenant may use. To that tenant, the others do not exist.

    Every route finds its model here, so they all agree. Threads may share it.
    """

    deployments: Deployments
    tenant: Tenant | None = None  # None for the operator, who sees everything

    def __iter__(self) -> Iterator[Deployment]:
        """Yields the base models. Any one of a model's names allows it under all of them."""
        return (each for each in self.deployments if any(map(self._may_use, each.names)))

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
            raise NanoserveError(
                Reason.INVALID_FIELD, f"{problem}; use it with {calls}", field="model"
            )
        return deployment

    def names_of(self, deployment: Deployment) -> list[str]:
        """Returns the allowed names of a base model, and then those of its adapters."""
        names = deployment.names if deployment in self else []
        return [*names, *self.adapters_of(deployment)]

    def adapters_of(self, deployment: Deployment) -> list[str]:
        """A model's name hides an adapter of the same name."""
        adapters = filter(self.deployments.is_adapter, deployment.adapter_names)
        return list(filter(self._may_use, adapters))

    def _may_use(self, name: str) -> bool:
        return self.tenant is None or self.tenant.may_use(name)

    def _default(self, task: str | None) -> Deployment:
        models = list(self)
        if not models:
            raise _unknown_model(f"the request names no model; {self._describe()}")
        # This raises at a model whose task is not known yet, as that one may be the default.
        for deployment in models:
            if deployment.task == (task or "generate"):
                return deployment
        if task is None:
            return models[0]
        served = ", ".join(f"{quote(each.name)} {_TASKS[each.task][0]}" for each in models)
        raise _unknown_model(f"no model here {_TASKS[task][0]}; {served}")

    def _named(self, name: object) -> Deployment:
        for deployment in self:
            if name in deployment.names:
                return deployment
        owners = [each for each in self.deployments if name in self.adapters_of(each)]
        if not owners:
            raise _unknown_model(f"model {quote(name)} is not served here; {self._describe()}")
        if len(owners) > 1:
            models = " and ".join(quote(each.name) for each in owners)
            problem = f"{models} have an adapter of that name"
            raise _unknown_model(f"model {quote(name)} is ambiguous: {problem}")
        return owners[0]

    def _describe(self) -> str:
        """Says what the tenant may ask for."""
        names = [quote(name) for each in self for name in each.names]
        adapters = [adapter for each in self.deployments for adapter in self.adapters_of(each)]
        if not names:
            allowed = f"only the adapters {quote(adapters)}" if adapters else "no model here"
            return f"this key may use {allowed}"
        *others, last = names
        served = f"{', '.join(others)} and {last} are" if others else f"{last} is"
        return f"{served}, with the adapters {quote(adapters)}" if adapters else served


def _unknown_model(message: str) -> NanoserveError:
    return NanoserveError(Reason.UNKNOWN_MODEL, message, field="model")
