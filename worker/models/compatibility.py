"""Refuses settings that cannot work with a model, before its weights are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import tokenizers

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, invalid_setting, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.cache_specs import StateSpec
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config


def check_combination(settings: Settings, config: ModelConfig) -> None:
    tp_size = settings.tensor_parallel_size
    if tp_size > config.max_tp_size:
        limit = f"this model splits {config.max_tp_size} ways at most"
        raise invalid_setting(f"tensor_parallel_size is {tp_size}, and {limit}")
    stages = settings.pipeline_parallel_size
    if stages > 1 and not config.is_built_in:
        limit = f"a {config.implementation} model has one stage"
        raise invalid_setting(f"pipeline_parallel_size is {stages}, and {limit}")
    if stages > config.num_layers:
        limit = f"the model has {config.num_layers} layers"
        raise invalid_setting(f"pipeline_parallel_size is {stages}; {limit}")
    if stages > config.max_stages:
        first_shared = config.max_stages - 1
        cause = f"the layers from {first_shared} on share keys and values, and so form one stage"
        limit = f"the model has {config.max_stages} stages at most, because {cause}"
        raise invalid_setting(f"pipeline_parallel_size is {stages}; {limit}")
    if settings.max_seq_len and settings.max_seq_len > config.max_positions:
        limit = f"the model's limit is {config.max_positions:,}"
        raise invalid_setting(f"max_seq_len is {settings.max_seq_len:,}; {limit}")
    if config.pooling:
        _check_pooling(settings, config)


def _check_pooling(settings: Settings, config: ModelConfig) -> None:
    is_set_by_name = {
        "lora_dir": settings.lora_dir,
        "lora_modules": settings.lora_modules,
        "speculative_model": settings.speculative_model not in ("auto", "none"),
    }
    for name, is_set in is_set_by_name.items():
        if is_set:
            raise invalid_setting(
                f"{name} is set, and does not apply to a model that embeds or reranks"
            )
    if not config.needs_whole_prompts:
        return
    stages = settings.pipeline_parallel_size
    if stages > 1:
        raise invalid_setting(f"pipeline_parallel_size is {stages}, and an encoder has one stage")
    budget = settings.max_num_batched_tokens
    max_seq_len = settings.max_seq_len or config.default_max_seq_len
    if budget and budget < max_seq_len:
        limit = f"an encoder takes an input of {max_seq_len:,} tokens in one step"
        advice = "raise it, or lower max_seq_len"
        raise invalid_setting(f"max_num_batched_tokens is {budget:,}, and {limit}; {advice}")


def check_quantization(settings: Settings, stored: str | None) -> None:
    """Refuses a `quantization` that would have no effect. `stored` is the checkpoint's own."""
    if settings.quantization == "stored":
        if not stored:
            problem = "quantization asks for a quantized checkpoint, and this one is not"
            raise invalid_setting(
                f"{problem}; name one that is, or quantize this one with int8 or int4"
            )
        return
    # With a draft model, the setting may be meant for that.
    if not stored or not settings.quantization or settings.draft_model:
        return
    # A mixed checkpoint, such as "int4+int8", goes by its narrowest type.
    if stored.partition("+")[0] != settings.quantization:
        problem = f"quantization is {settings.quantization}, and the checkpoint is {stored} already"
        raise invalid_setting(f"{problem}; leave the setting out, or use the unquantized model")


def check_tokenizer(checkpoint: Checkpoint, assets: TextAssets) -> None:
    """Refuses a `tokenizer` that is plainly another model's. Its added tokens may lack rows."""
    if checkpoint.tokenizer_files is None:
        return
    tokenizer = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
    num_tokens = tokenizer.get_vocab_size(with_added_tokens=False)
    if num_tokens > assets.vocab_size:
        problem = f"it has {num_tokens:,} tokens, and the model has {assets.vocab_size:,}"
        message = f"{problem}; name the tokenizer that the model was trained with"
        raise checkpoint.tokenizer_files.fault(message, Reason.INVALID_SETTING)


def check_draft_model(
    settings: Settings, target: Checkpoint, config: ModelConfig, text_assets: TextAssets
) -> None:
    """`config` and `text_assets` are those of `target`, the model that is served."""
    if settings.draft_model:
        with naming_the_draft_model():
            draft = open_checkpoint(settings.draft_model, load_format=settings.load_format)
            _check_draft(draft, target, config, _vocabulary(text_assets))


@contextmanager
def naming_the_draft_model() -> Iterator[None]:
    """Says that an error is about the draft model, and not the one that is served."""
    try:
        yield
    except NanoserveError as error:
        raise error.reworded(f"speculative_model: {error}") from error


def _check_draft(
    draft: Checkpoint, target: Checkpoint, config: ModelConfig, vocabulary: dict[str, int]
) -> None:
    draft_config = load_config(draft)
    if draft_config.pooling:
        raise invalid_setting("a model that embeds or reranks cannot draft")
    draft_vocabulary = _vocabulary(draft.read_text_assets(draft_config.vocab_size))
    # Embeddings are often padded, so the draft needs rows only for the tokens that exist.
    has_enough_rows = draft_config.vocab_size >= min(config.vocab_size, len(vocabulary))
    if draft_vocabulary != vocabulary or not has_enough_rows:
        problem = f"has another vocabulary than {quote(target.files.name)}"
        raise invalid_setting(f"{quote(draft.files.name)} {problem}")
    if not draft_config.is_built_in:
        raise invalid_setting(f"a {draft_config.implementation} model cannot draft")
    if _is_recurrent(draft_config) and not _is_recurrent(config):
        raise invalid_setting("a model with recurrent layers can draft only for another such model")
    if any(each.rope and each.rope.short_length for each in (draft_config, config)):
        raise invalid_setting(
            "a draft model cannot be used with longrope or dynamic RoPE; ngram can"
        )


def _is_recurrent(config: ModelConfig) -> bool:
    return config.is_built_in and any(isinstance(spec, StateSpec) for spec in config.cache_specs())


def _vocabulary(assets: TextAssets) -> dict[str, int]:
    return dict(tokenizers.Tokenizer.from_str(assets.tokenizer_json).get_vocab())
