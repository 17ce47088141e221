"""The encoders: BERT, and its descendants RoBERTa, XLM-R and MPNet."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, refuse_if_set, supported
from nanoserve.worker.loading.pooling_config import DenseModule
from nanoserve.worker.models.cache_specs import CacheSpec
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import check_layers, read_count

if TYPE_CHECKING:  # That module imports torch.
    from nanoserve.kernels.layer_types import PointwiseActivation

_ACTIVATIONS: dict[str, Any] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
_MPNET_BUCKETS = 32  # transformers uses this many, whatever the size of the table


@dataclass(frozen=True)
class EncoderNames:
    """What a family calls its modules. The defaults are BERT's."""

    root: str = "bert"  # a checkpoint without a head may leave this out
    # These three are within a layer.
    qkv: tuple[str, ...] = "attention.self.query", "attention.self.key", "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    classifier: tuple[str, str] = "bert.pooler.dense", "classifier"


_ROBERTA_NAMES = EncoderNames("roberta", classifier=("classifier.dense", "classifier.out_proj"))
_MPNET_NAMES = EncoderNames(
    root="mpnet",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
    classifier=_ROBERTA_NAMES.classifier,
)


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    """Describes a model to encoder.py."""

    model_class: str = "nanoserve.worker.models.encoder:Encoder"
    names: EncoderNames
    mlp_activation: "PointwiseActivation"
    num_position_rows: int  # the size of the table of position embeddings
    # RoBERTa and MPNet count positions from the row after this id, and do not count its tokens.
    padding_id: int | None = None
    num_token_types: int = 0  # 0 means that there is no table of them
    num_position_buckets: int = 0  # the rows of MPNet's relative position bias

    @property
    def needs_whole_prompts(self) -> bool:
        return True

    def cache_specs(self) -> list[CacheSpec]:
        return []

    def classifier(self) -> tuple[DenseModule, ...]:
        """The head of ...ForSequenceClassification with one label. It reads the first token."""
        hidden, output = self.names.classifier
        size = self.hidden_size
        return DenseModule(hidden, size, size, activation="tanh"), DenseModule(output, size, 1)

    def _layer_parameters(self, num_experts: int) -> int:
        rows = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.num_layers * rows * self.hidden_size


def bert(raw: RawConfig) -> EncoderConfig:
    config = _describe(raw, EncoderNames(), padding_id=None)
    return replace(config, num_token_types=read(raw, "type_vocab_size", int, 2))


def roberta(raw: RawConfig) -> EncoderConfig:
    """XLM-R differs only in its tokenizer."""
    padding_id = read_count(raw, "pad_token_id") if "pad_token_id" in raw else 1
    config = _describe(raw, _ROBERTA_NAMES, padding_id)
    return replace(config, num_token_types=read(raw, "type_vocab_size", int, 2))


def mpnet(raw: RawConfig) -> EncoderConfig:
    key = "relative_attention_num_buckets"
    num_buckets = supported(key, read(raw, key, int, _MPNET_BUCKETS), _MPNET_BUCKETS)
    return replace(_describe(raw, _MPNET_NAMES, padding_id=1), num_position_buckets=num_buckets)


def _describe(raw: RawConfig, names: EncoderNames, padding_id: int | None) -> EncoderConfig:
    refuse_if_set(raw, "is_decoder", "is_causal", "add_cross_attention", "pruned_heads")
    position_type = read(raw, "position_embedding_type", str, "absolute")
    supported("position_embedding_type", position_type, "absolute")
    activation = supported("hidden_act", read(raw, "hidden_act", str, "gelu"), *_ACTIVATIONS)
    check_layers(raw)

    hidden_size = read(raw, "hidden_size", int)
    num_heads = read(raw, "num_attention_heads", int)
    if hidden_size % num_heads:
        refuse("hidden_size", f"a multiple of its {num_heads} heads", hidden_size)
    num_position_rows = read(raw, "max_position_embeddings", int, 512)
    first_row = 0 if padding_id is None else padding_id + 1
    if num_position_rows <= first_row:
        refuse("max_position_embeddings", f"more than {first_row}", num_position_rows)
    return EncoderConfig(
        vocab_size=read(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=read(raw, "intermediate_size", int),
        num_layers=read(raw, "num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        max_positions=num_position_rows - first_row,
        norm_epsilon=read(raw, "layer_norm_eps", float, 1e-12),
        dtype=read(raw, "dtype", str, "") or read(raw, "torch_dtype", str, "") or None,
        names=names,
        mlp_activation=_ACTIVATIONS[activation],
        num_position_rows=num_position_rows,
        padding_id=padding_id,
    )
