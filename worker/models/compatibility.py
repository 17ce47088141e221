"""Refuses, from the small files alone, settings that cannot work with a model."""

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config


def check_combination(settings: Settings, checkpoint: Checkpoint, config: ModelConfig) -> None:
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    inner = (config.experts or config).intermediate_size
    if size > (most := min(config.num_heads, config.intermediate_size, inner, config.vocab_size)):
        raise _refusal(f"tensor_parallel_size is {size}, and this model splits {most} ways at most")
    if stages > config.num_layers:
        raise _refusal(
            f"pipeline_parallel_size is {stages}; the model has {config.num_layers} layers"
        )
    if stages > 1 and not config.is_built_in:
        raise _refusal(f"pipeline_parallel_size is {stages}, and a plug-in's model has one stage")
    if settings.max_seq_len and settings.max_seq_len > config.max_positions:
        limit = f"the model's limit is {config.max_positions:,}"
        raise _refusal(f"max_seq_len is {settings.max_seq_len:,}; {limit}")
    if settings.draft_model:
        try:
            _check_draft(Checkpoint(settings.draft_model), checkpoint, config)
        except NanoserveError as error:
            raise NanoserveError(error.reason, f"speculative_model: {error}") from error


def _check_draft(draft: Checkpoint, target: Checkpoint, config: ModelConfig) -> None:
    own, ours, theirs = load_config(draft), _vocabulary(draft), _vocabulary(target)
    if ours != theirs or own.vocab_size < min(config.vocab_size, len(theirs) or config.vocab_size):
        raise _refusal(f"{quote(draft.name)} has another vocabulary than {quote(target.name)}")
    if not own.is_built_in:
        raise _refusal("a plug-in's model cannot draft")
    if any(each.rope and each.rope.short_length for each in (own, config)):
        raise _refusal("a draft model cannot be used with longrope; ngram can")


def _vocabulary(checkpoint: Checkpoint) -> dict[int, object]:
    try:
        definition = checkpoint.read_json("tokenizer.json")
        tokens = definition.get("model", {}).get("vocab", {})
        pairs = (
            tokens.items()
            if isinstance(tokens, dict)
            else ((t[0], i) for i, t in enumerate(tokens))
        )
        added = {each["id"]: each["content"] for each in definition.get("added_tokens", [])}
        return {token_id: token for token, token_id in pairs} | added
    except (AttributeError, LookupError, TypeError) as error:
        raise checkpoint.fault("tokenizer.json has no vocabulary that can be read") from error


def _refusal(message: str) -> NanoserveError:
    return NanoserveError(Reason.INVALID_SETTING, message)
