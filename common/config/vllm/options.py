"""What each of vLLM's options means here, as a flag, in a config file and as a keyword of `LLM`.

The names are those of vLLM 0.36, with a few older ones that model cards still show. An option that
has our setting's name and values needs no entry. docs/migrating.md describes this table to users.
"""

from nanoserve.common.config.vllm import values
from nanoserve.common.config.vllm.kinds import Alias, Fixed, always_on, only, refused

# vLLM's server reads its key from this variable.
KEY_VARIABLE = "VLLM_API_KEY"

_DTYPES = {
    "half": "float16",
    "float": "float32",
    **{f"torch.{name}": name for name in ("bfloat16", "float16", "float32")},
}
# These say that a checkpoint is stored quantized. Its files tell us in which format.
_STORED_QUANTIZATIONS = (
    *("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"),
    *("compressed-tensors", "modelopt", "modelopt_fp4", "gguf", "fp8", "mxfp4"),
)
# These read the same weights, in different ways.
_LOADERS = "auto", "hf", "gguf", "fastsafetensors", "instanttensor", "runai_streamer"
_TOOL_CALL_PARSERS = {
    "hermes": "hermes",
    "qwen3_json": "hermes",
    "granite4": "hermes",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "qwen3_coder": "qwen_xml",
    "qwen3_xml": "qwen_xml",
    "gemma4": "gemma4",
    "openai": "harmony",
    "glm45": "glm",
    "glm47": "glm",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v3_2",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v4_1",
    "granite": "granite3",
    # With these, the chat template decides among several formats.
    "mistral": "auto",
    "phi4_mini_json": "auto",
    "hf": "auto",
}
_THINK_PARSERS = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47"),
    *("granite_thinking_parser", "kimi_k2", "mimo", "minimax_m2", "nemotron_v3", "olmo3"),
    *("poolside_v1", "step3", "step3p5"),
)
_REASONING_PARSERS = {
    **dict.fromkeys(_THINK_PARSERS, "think"),
    "mistral": "mistral",
    "gemma4": "gemma4",
    "openai_gptoss": "harmony",
    "muse_glimmer": "muse",
    "inkling": "inkling",
    "hf": "auto",
}

_DETECTED = "leave it out, and the format is detected from the chat template"
_HUB_FILES = "leave it out, and the model's files in Hugging Face's format are read"
_EDIT_CONFIG = "edit config.json in a local copy of the model"
_SEVERAL_HOSTS = "for several hosts, run nanoserve router, scheduler and worker apart"
_MUTUAL_TLS = "set tls_client_ca, which makes every client show a certificate"
_OWN_PARSER = "tool calls and reasoning are parsed only in the built-in formats"
_TASK = "the model's files say whether it generates, embeds or reranks"
_TEXT_ONLY = "images, audio and video are not supported"
_ALL_ALLOWED = "every method and header is allowed for allowed_origins"

# These tune vLLM's own machinery, or its logs, and no answer depends on them.
_HINT = Fixed(accepted=None)
_HINT_SWITCH = Fixed(accepted=None, is_switch=True)

OPTIONS: dict[str, Alias | Fixed] = {
    # Other names for our settings.
    "port": Alias("http_port"),
    "max_model_len": Alias("max_seq_len", convert=values.context_length, has_variable=True),
    "block_size": Alias("kvcache_block_size"),
    "num_gpu_blocks_override": Alias("num_kvcache_blocks"),
    "device_memory_utilization": Alias("gpu_memory_utilization"),
    "max_num_queued_reqs": Alias("max_streams"),
    "ssl_certfile": Alias("tls_cert"),
    "ssl_keyfile": Alias("tls_key"),
    "enable_log_requests": Alias("log_requests"),
    "otlp_traces_endpoint": Alias("otlp_endpoint"),
    "shutdown_timeout": Alias("drain_timeout", {"0": 0.1}),
    "tool_call_parser": Alias(
        "tool_format", _TOOL_CALL_PARSERS, takes_other_values=False, advice=_DETECTED
    ),
    "reasoning_parser": Alias(
        "reasoning_format", _REASONING_PARSERS, takes_other_values=False, advice=_DETECTED
    ),
    "generation_config": Alias(
        "sampling_defaults",
        {"auto": "model", "vllm": "neutral"},
        takes_other_values=False,
        advice="give a file's keys in override_generation_config",
    ),
    "speculative_config": Alias(
        "speculative_model", convert=values.speculative_model, short_flag="-sc"
    ),
    "api_server_count": Alias("num_routers", short_flag="-asc"),
    "spec_model": Alias("speculative_model"),
    "spec_method": Alias(
        "speculative_model",
        {"ngram": "ngram"},
        takes_other_values=False,
        advice="for a draft model, give only spec_model",
    ),
    # Other ways to write the values of our settings.
    "tensor_parallel_size": Alias("tensor_parallel_size", short_flag="-tp"),
    "pipeline_parallel_size": Alias("pipeline_parallel_size", short_flag="-pp"),
    "served_model_name": Alias("served_model_name", convert=values.model_names, takes_several=True),
    "api_key": Alias("api_key", takes_several=True, setting_for_several="api_keys"),
    "lora_modules": Alias("lora_modules", convert=values.lora_modules, takes_several=True),
    "max_seq_len": Alias("max_seq_len", convert=values.context_length),
    "max_num_batched_tokens": Alias("max_num_batched_tokens", convert=values.token_count),
    "num_kvcache_blocks": Alias("num_kvcache_blocks", {"-1": None}),  # nano-vLLM's default
    "dtype": Alias("dtype", _DTYPES),
    "kv_cache_dtype": Alias(
        "kv_cache_dtype", {"fp8_e4m3": "fp8"}, advice="with auto, the cache has the model's dtype"
    ),
    "quantization": Alias(
        "quantization",
        dict.fromkeys(_STORED_QUANTIZATIONS, "stored"),
        advice="a checkpoint that is quantized already needs no such setting",
        short_flag="-q",
    ),
    "load_format": Alias("load_format", dict.fromkeys(_LOADERS), advice=_HUB_FILES),
    "model_impl": Alias("model_impl", {"vllm": "native"}),
    "attention_backend": Alias(
        "attention_backend", {"FLASH_ATTN": "flash-attn", "TRITON_ATTN": "triton"}
    ),
    "allowed_origins": Alias("allowed_origins", convert=values.json_list),
    "override_generation_config": Alias(
        "override_generation_config", convert=values.generation_overrides
    ),
    "default_chat_template_kwargs": Alias(
        "default_chat_template_kwargs", convert=values.json_object
    ),
    # What is always on.
    "enable_chunked_prefill": always_on(
        "to prefill prompts whole, raise max_num_batched_tokens to max_seq_len"
    ),
    "enable_auto_tool_choice": always_on("a request can send tool_choice none, or no tools"),
    "enable_reasoning": always_on("reasoning is returned in a field of its own"),
    "exclude_tools_when_tool_choice_none": always_on("such tools are never in the prompt"),
    "enable_ssl_refresh": always_on("certificates are reloaded when their files change"),
    "language_model_only": always_on(_TEXT_ONLY),
    # What cannot change an answer.
    "trust_remote_code": Fixed(
        None, note="nanoserve never runs code from a model's files", is_switch=True
    ),
    "enable_expert_parallel": Fixed(
        None, note="every rank holds a shard of each expert", is_switch=True, short_flag="-ep"
    ),
    "limit_mm_per_prompt": Fixed(None, note=_TEXT_ONLY),
    "max_logprobs": Fixed(None, note="the limit on a request's top logprobs is fixed"),
    "runner": Fixed(("auto", "generate", "pooling"), _TASK, note=_TASK),
    "task": Fixed(("auto", "generate", "embed", "embedding", "score"), _TASK, note=_TASK),
    "convert": Fixed(("auto", "none", "embed"), _TASK, note=_TASK),
    "compilation_config": Fixed(None, short_flag="-cc"),
    "optimization_level": Fixed(None, short_flag="-O"),
    "cudagraph_capture_sizes": Fixed(None, takes_several=True),
    "max_cudagraph_capture_size": _HINT,
    "max_seq_len_to_capture": _HINT,
    "performance_mode": _HINT,
    "moe_backend": _HINT,
    "enable_flashinfer_autotune": _HINT_SWITCH,
    "disable_hybrid_kv_cache_manager": _HINT_SWITCH,
    "async_scheduling": _HINT_SWITCH,
    "disable_custom_all_reduce": _HINT_SWITCH,
    "disable_cascade_attn": _HINT_SWITCH,
    "disable_frontend_multiprocessing": _HINT_SWITCH,
    "num_scheduler_steps": _HINT,
    "swap_space": _HINT,
    "prefix_caching_hash_algo": _HINT,
    "stream_interval": _HINT,
    "spec_tokens": _HINT,
    "num_speculative_tokens": _HINT,
    "guided_decoding_backend": _HINT,
    "enable_lora": _HINT_SWITCH,
    "max_cpu_loras": _HINT,
    "fully_sharded_loras": _HINT_SWITCH,
    "code_revision": _HINT,
    "safetensors_load_strategy": _HINT,
    "max_parallel_loading_workers": _HINT,
    "use_tqdm_on_load": _HINT_SWITCH,
    "mm_processor_cache_gb": _HINT,
    "mm_processor_cache_type": _HINT,
    "disable_mm_preprocessor_cache": _HINT_SWITCH,
    "mm_encoder_tp_mode": _HINT,
    "enable_prompt_tokens_details": _HINT_SWITCH,
    "enable_request_id_headers": _HINT_SWITCH,
    "disable_fastapi_docs": _HINT_SWITCH,
    "disable_log_stats": _HINT_SWITCH,
    "disable_uvicorn_access_log": _HINT_SWITCH,
    "disable_access_log_for_endpoints": _HINT,
    "log_level": _HINT,
    "uvicorn_log_level": _HINT,
    "max_log_len": _HINT,
    # What is accepted with the values that describe what we do.
    "tokenizer_mode": only("auto", "hf", advice=_HUB_FILES),
    "config_format": only("auto", "hf", advice=_HUB_FILES),
    "chat_template_content_format": only(
        "auto", advice="content is given to the template in the form that it renders"
    ),
    "response_role": only("assistant", advice="that is the role of every answer"),
    "logprobs_mode": only("raw_logprobs", advice="logprobs come from the model's raw logits"),
    "mamba_ssm_cache_dtype": only("auto", "float32", advice="recurrent states are float32"),
    "lora_dtype": only("auto", advice="adapters take the model's dtype"),
    "distributed_executor_backend": only("mp", "uni", advice=_SEVERAL_HOSTS),
    "nnodes": only("1", advice=_SEVERAL_HOSTS),
    "data_parallel_size": only(
        "1", advice="run several replicas behind one nanoserve router", short_flag="-dp"
    ),
    "allowed_methods": only('["*"]', advice=_ALL_ALLOWED),
    "allowed_headers": only('["*"]', advice=_ALL_ALLOWED),
    # What is not supported.
    "hf_overrides": refused(_EDIT_CONFIG),
    "rope_scaling": refused(_EDIT_CONFIG),
    "rope_theta": refused(_EDIT_CONFIG),
    "hf_config_path": refused(_EDIT_CONFIG),
    "disable_sliding_window": refused(_EDIT_CONFIG, is_switch=True),
    "pooler_config": refused("edit sentence-transformers' files in a local copy of the model"),
    "hf_token": refused("set the variable HF_TOKEN", is_secret=True),
    "download_dir": refused("set the variable HF_HUB_CACHE"),
    "device_ids": refused("set the variable CUDA_VISIBLE_DEVICES"),
    "skip_tokenizer_init": refused("a prompt may be token ids without it", is_switch=True),
    "enable_prompt_embeds": refused("a prompt is text or token ids", is_switch=True),
    "allowed_local_media_path": refused(_TEXT_ONLY),
    "mm_processor_kwargs": refused(_TEXT_ONLY),
    "calculate_kv_scales": refused("set only kv_cache_dtype", is_switch=True),
    "model_loader_extra_config": refused(_HUB_FILES),
    "cpu_offload_gb": refused("to fit a larger model, set quantization or tensor_parallel_size"),
    "kv_cache_memory_bytes": refused("set num_kvcache_blocks or gpu_memory_utilization"),
    "kv_transfer_config": refused("each replica does both prefill and decoding"),
    "enable_sleep_mode": refused("stop the server to free its memory", is_switch=True),
    "long_prefill_token_threshold": refused("set max_token_gap_ms or max_num_batched_tokens"),
    "scheduler_cls": refused("give a policy of your own as scheduling_policy"),
    "logits_processors": refused(
        "a request can send logit_bias, bad_words or a grammar", takes_several=True
    ),
    "structured_outputs_config": refused("leave it out, and give reasoning_parser by itself"),
    "tool_parser_plugin": refused(_OWN_PARSER),
    "reasoning_parser_plugin": refused(_OWN_PARSER),
    "return_tokens_as_token_ids": refused("the gRPC API returns token ids", is_switch=True),
    "enable_force_include_usage": refused(
        "a request can send stream_options.include_usage", is_switch=True
    ),
    "enable_log_outputs": refused("log_requests logs each call, but no text", is_switch=True),
    "headless": refused(_SEVERAL_HOSTS, is_switch=True),
    "master_addr": refused(_SEVERAL_HOSTS),
    "grpc": refused("nanoserve's own gRPC API is always served, on grpc_port", is_switch=True),
    "uds": refused("HTTP needs a port, but host unix:PATH serves gRPC on a socket"),
    "root_path": refused("have the proxy strip the prefix"),
    "middleware": refused("put a proxy in front of the server"),
    "allow_credentials": refused("send the key in a header, and not in a cookie", is_switch=True),
    "ssl_ca_certs": refused(_MUTUAL_TLS),
    "ssl_cert_reqs": refused(_MUTUAL_TLS),
}


def opposite_name(switch: str) -> str | None:
    """vLLM gives each switch enable_x the opposite disable_x, and the other way round."""
    for prefix, opposite in ("enable_", "disable_"), ("disable_", "enable_"):
        if switch.startswith(prefix):
            return opposite + switch.removeprefix(prefix)
    return None
