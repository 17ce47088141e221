"""The families that can embed or rerank, and what their heads add to a PoolingConfig."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import RawConfig, read, refuse_if_set, supported
from nanoserve.worker.loading.pooling_config import DenseModule, PoolingConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families import bert, llama, mistral, qwen

# By config.json's `model_type`, which is what sentence-transformers chooses a model's class by.
POOLING_FAMILIES: Mapping[str, Callable[[RawConfig], ModelConfig]] = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "mpnet": bert.mpnet,
    "qwen3": qwen.qwen3,
    "qwen2": qwen.qwen2,
    "llama": llama.llama,
    "mistral": mistral.mistral,
}
_HEADS = r"(Model|For(CausalLM|MaskedLM|PreTraining|SequenceClassification))$"


def find_pooling_family(raw: RawConfig, architecture: str) -> Callable[[RawConfig], ModelConfig]:
    model_type = read(raw, "model_type", str)
    supported("for a model that embeds or reranks, model_type", model_type, *POOLING_FAMILIES)
    # A class with another name, such as LlamaBidirectionalModel, changes what its family computes.
    class_prefixes = [each.replace("-", "") for each in POOLING_FAMILIES]
    if re.sub(_HEADS, "", architecture).lower() not in class_prefixes:
        message = f"architecture {quote(architecture)} is not supported for embedding or reranking"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    return POOLING_FAMILIES[model_type]


def describe_pooling_model(
    raw: RawConfig, architecture: str, pooling: PoolingConfig
) -> ModelConfig:
    # The checkpoint's own code often changes the attention, and keeps the family's name.
    refuse_if_set(raw, "auto_map")
    config = find_pooling_family(raw, architecture)(raw)
    if pooling.mode is None:
        pooling = _with_classifier(raw, config, pooling)
    # A decoder's earlier tokens may have been in another step, or in the prefix cache.
    if not config.needs_whole_prompts and pooling.mode != "last":
        message = f"{architecture} is a decoder, so its pooling_mode must be lasttoken"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    _check_sizes(pooling, config.hidden_size)
    # With no LM head, there is one table to count.
    return replace(config, pooling=_with_score_activation(pooling), tied_embeddings=True)


def _with_classifier(raw: RawConfig, config: ModelConfig, pooling: PoolingConfig) -> PoolingConfig:
    num_labels = read(raw, "num_labels", int, len(read(raw, "id2label", dict, {})) or 2)
    supported("in a reranker, num_labels", num_labels, 1)
    if isinstance(config, bert.EncoderConfig):
        return replace(pooling, mode="first", modules=config.classifier())
    score = DenseModule("score", config.hidden_size, 1, has_bias=False)
    return replace(pooling, mode="last", modules=(score,))


def _check_sizes(pooling: PoolingConfig, hidden_size: int) -> None:
    size = hidden_size
    for module in pooling.dense_modules:
        if module.inputs != size:
            message = f"a Dense module has {module.inputs} in_features, and is given {size}"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message)
        size = module.outputs
    if pooling.task == "rerank":
        supported("in a reranker, num_labels", size, 1)


def _with_score_activation(pooling: PoolingConfig) -> PoolingConfig:
    """Makes the score's activation that of the last module, as the kernels fuse the two."""
    if pooling.score_activation is None:
        return pooling
    *others, last = pooling.modules
    if not isinstance(last, DenseModule) or last.activation:
        message = "activation_fn is supported only after a Dense module without an activation"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    last = replace(last, activation=pooling.score_activation)
    return replace(pooling, modules=(*others, last), score_activation=None)
