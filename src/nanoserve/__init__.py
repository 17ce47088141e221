"""nanoserve: LLM inference, as a gRPC service or in your own process.

The names in `__all__` are the public Python API; every submodule but `modeling` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanoserve.client import AsyncClient, Client
    from nanoserve.common.api.chat import Chat
    from nanoserve.common.api.completion import (
        Completion,
        GenerationError,
        Logprob,
        ToolCall,
        Usage,
    )
    from nanoserve.common.api.pooling import RankedDocument
    from nanoserve.common.api.sampling_params import SamplingParams
    from nanoserve.common.errors import NanoserveError
    from nanoserve.common.telemetry.profile import ProfileSummary
    from nanoserve.llm import LLM
    from nanoserve.llm_engine import LLMEngine
    from nanoserve.scheduler_svc.policy.policies import (
        PriorityPolicy,
        RequestInfo,
        SchedulingPolicy,
    )
    from nanoserve.worker.models.config import ModelConfig
    from nanoserve.worker.models.registry import register_model

__all__ = [
    "LLM",
    "AsyncClient",
    "Chat",
    "Client",
    "Completion",
    "GenerationError",
    "LLMEngine",
    "Logprob",
    "ModelConfig",
    "NanoserveError",
    "PriorityPolicy",
    "ProfileSummary",
    "RankedDocument",
    "RequestInfo",
    "SamplingParams",
    "SchedulingPolicy",
    "ToolCall",
    "Usage",
    "register_model",
]

# Imported on first use, so that each service loads only its own libraries.
_MODULES = {
    "AsyncClient": "client",
    "Chat": "common.api.chat",
    "Client": "client",
    "Completion": "common.api.completion",
    "GenerationError": "common.api.completion",
    "LLM": "llm",
    "LLMEngine": "llm_engine",
    "Logprob": "common.api.completion",
    "ModelConfig": "worker.models.config",
    "NanoserveError": "common.errors",
    "PriorityPolicy": "scheduler_svc.policy.policies",
    "ProfileSummary": "common.telemetry.profile",
    "RankedDocument": "common.api.pooling",
    "RequestInfo": "scheduler_svc.policy.policies",
    "SamplingParams": "common.api.sampling_params",
    "SchedulingPolicy": "scheduler_svc.policy.policies",
    "ToolCall": "common.api.completion",
    "Usage": "common.api.completion",
    "register_model": "worker.models.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    return getattr(import_module(f"nanoserve.{_MODULES[name]}"), name)
