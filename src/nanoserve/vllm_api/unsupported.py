"""The parts of vLLM's offline API that we do not have, each with what to do instead."""

from collections.abc import Mapping

from nanoserve.common.api import checks

_TEXT_ONLY = "only text is supported"
_POOLING_OPTIONS = "give dimensions= or truncate= to embed"
_NO_BEAMS = "sample several answers with SamplingParams(n=...)"
_STEPPING = "use add_request and step"

# These can be imported from vllm.
IMPORTS = {
    "EngineArgs": "give the same options to LLM(...) as keywords",
    "AsyncEngineArgs": "run nanoserve serve, and call it with AsyncClient",
    "AsyncLLMEngine": "run nanoserve serve, and call it with AsyncClient",
    "PoolingParams": _POOLING_OPTIONS,
    "BeamSearchParams": _NO_BEAMS,
    "ModelRegistry": "use register_model",
}
# These are attributes of vLLM's LLM.
ATTRIBUTES = {
    "beam_search": _NO_BEAMS,
    "classify": "for a model with one label, use score or rerank",
    "reward": "for a cross-encoder, use score or rerank",
    "encode": "use embed",
    "enqueue": _STEPPING,
    "enqueue_chat": _STEPPING,
    "wait_for_completion": _STEPPING,
    "llm_engine": "an LLM is an LLMEngine itself, and model_info() has the model's limits",
    "model_config": "use model_info()",
    "reset_prefix_cache": "give prompts a new cache_salt, or set enable_prefix_caching=False",
    "sleep": "close() frees the model",
    "wake_up": "create a new LLM",
    "start_profile": "set profile=True, and use llm.profiler",
    "stop_profile": "set profile=True, and use llm.profiler",
    "get_metrics": "set profile=True, and use llm.profiler",
    "apply_model": "to change a model, see register_model",
    "collective_rpc": "to change a model, see register_model",
}
# These are keywords of its methods.
_KEYWORDS = {
    "chat_template": "give chat_template to LLM(...)",
    "chat_template_content_format": "content is given to the template in the form that it renders",
    "tokenization_kwargs": (
        "set truncate_prompt_tokens or add_special_tokens in SamplingParams, "
        "or truncate=True to embed or score"
    ),
    "truncate_prompt_tokens": "set it in SamplingParams, or truncate=True to embed or score",
    "prompt_token_ids": "give the token ids as the prompts",
    "guided_options_request": "set structured_outputs in SamplingParams",
    "pooling_params": _POOLING_OPTIONS,
    "lora_request": "adapters are for models that generate",
    "mm_processor_kwargs": _TEXT_ONLY,
}


def refuse_keywords(method: str, keywords: Mapping[str, object]) -> None:
    """Accepts only those of vLLM's keywords that have their default values."""
    for name, value in keywords.items():
        if name not in _KEYWORDS:
            raise TypeError(f"LLM.{method}() got an unexpected keyword argument {name!r}")
        is_default = value is None or (isinstance(value, str) and value == "auto")
        if not is_default:
            raise checks.invalid(name, f"LLM.{method} does not take {name}; {_KEYWORDS[name]}")
