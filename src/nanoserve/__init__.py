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
    from nanoserve.vllm_api.inputs import (
        GuidedDecodingParams,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
    )
    from nanoserve.vllm_api.lora import LoRARequest
    from nanoserve.vllm_api.outputs import (
        CompletionOutput,
        EmbeddingRequestOutput,
        RequestOutput,
        ScoringRequestOutput,
    )
    from nanoserve.worker.models.config import ModelConfig
    from nanoserve.worker.models.registry import register_model

__all__ = [
    "LLM",
    "AsyncClient",
    "Chat",
    "Client",
    "Completion",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "GenerationError",
    "GuidedDecodingParams",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "ModelConfig",
    "NanoserveError",
    "PriorityPolicy",
    "ProfileSummary",
    "RankedDocument",
    "RequestInfo",
    "RequestOutput",
    "SamplingParams",
    "SchedulingPolicy",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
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
    "CompletionOutput": "vllm_api.outputs",
    "EmbeddingRequestOutput": "vllm_api.outputs",
    "GenerationError": "common.api.completion",
    "GuidedDecodingParams": "vllm_api.inputs",
    "LLM": "llm",
    "LLMEngine": "llm_engine",
    "LoRARequest": "vllm_api.lora",
    "Logprob": "common.api.completion",
    "ModelConfig": "worker.models.config",
    "NanoserveError": "common.errors",
    "PriorityPolicy": "scheduler_svc.policy.policies",
    "ProfileSummary": "common.telemetry.profile",
    "RankedDocument": "common.api.pooling",
    "RequestInfo": "scheduler_svc.policy.policies",
    "RequestOutput": "vllm_api.outputs",
    "SamplingParams": "common.api.sampling_params",
    "SchedulingPolicy": "scheduler_svc.policy.policies",
    "ScoringRequestOutput": "vllm_api.outputs",
    "StructuredOutputsParams": "vllm_api.inputs",
    "TextPrompt": "vllm_api.inputs",
    "TokensPrompt": "vllm_api.inputs",
    "ToolCall": "common.api.completion",
    "Usage": "common.api.completion",
    "register_model": "worker.models.registry",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nanoserve")
    if name not in _MODULES:
        from nanoserve.vllm_api.unsupported import IMPORTS

        if name in IMPORTS:  # `from nanoserve import X` would hide an AttributeError's message
            raise ImportError(f"nanoserve has no {name}; {IMPORTS[name]}")
        raise AttributeError(f"module 'nanoserve' has no attribute {name!r}")
    return getattr(import_module(f"nanoserve.{_MODULES[name]}"), name)
