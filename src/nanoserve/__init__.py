"""nanoserve: LLM inference, as a gRPC service or in your own process.

The names in `__all__` are the public Python API; every submodule but `modeling` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nanoserve.client import AsyncClient, Client
    from nanoserve.common.chat import Chat
    from nanoserve.common.completion import Completion, GenerationError, Logprob, ToolCall, Usage
    from nanoserve.common.errors import NanoserveError
    from nanoserve.common.model_config import ModelConfig
    from nanoserve.common.model_registry import register_model
    from nanoserve.common.profile_report import ProfileSummary
    from nanoserve.common.sampling_params import SamplingParams
    from nanoserve.llm import LLM
    from nanoserve.llm_engine import LLMEngine
    from nanoserve.scheduler_svc.policies import PriorityPolicy, RequestInfo, SchedulingPolicy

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
    "Chat": "common.chat",
    "Client": "client",
    "Completion": "common.completion",
    "GenerationError": "common.completion",
    "LLM": "llm",
    "LLMEngine": "llm_engine",
    "Logprob": "common.completion",
    "ModelConfig": "common.model_config",
    "NanoserveError": "common.errors",
    "PriorityPolicy": "scheduler_svc.policies",
    "ProfileSummary": "common.profile_report",
    "RequestInfo": "scheduler_svc.policies",
    "SamplingParams": "common.sampling_params",
    "SchedulingPolicy": "scheduler_svc.policies",
    "ToolCall": "common.completion",
    "Usage": "common.completion",
    "register_model": "common.model_registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    return getattr(import_module(f"nanoserve.{_MODULES[name]}"), name)
