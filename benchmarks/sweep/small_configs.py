"""Shrinks an architecture's default config, and keeps what sets the architecture apart."""

import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from benchmarks.sweep.config_tables import (
    LAYER_COUNTS,
    LAYER_INDEX_LISTS,
    LIMITS,
    NUM_SPECIAL_TOKENS,
    OVERRIDES,
    SCALARS,
    VOCAB_SIZE,
    Fields,
)

_NUM_LAYERS = 4
_NUM_TOWER_LAYERS = 1
_MAX_POSITIONS = 512
# A list with more distinct values than this does not describe kinds of layer.
_MAX_LAYER_KINDS = 4
_TOWER = re.compile("vision|audio|vq|sam|qformer|perceiver|protein")
_TOKEN_ID = re.compile(r".*_token_(id|index)|im_\w+_id")


def small_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    """`overrides` replace fields of the small config."""
    config_class = CONFIG_MAPPING[model_type]
    fields = _shrink(config_class().to_dict(), _NUM_LAYERS)
    return config_class.from_dict(fields | overrides)


def _shrink(default: Fields, num_layers: int) -> Fields:
    fields = default | _fewer_layers(default, num_layers) | _small_token_ids(default)
    for name, value in fields.items():
        if _is_sub_config(name, value):
            fields[name] = _shrink(value, _NUM_TOWER_LAYERS if _TOWER.search(name) else num_layers)
        elif name in LIMITS:
            fields[name] = _limited(value, LIMITS[name])
        elif name in SCALARS and value is not None:
            fields[name] = SCALARS[name]

    if "vocab_size" in fields:
        fields["vocab_size"] = VOCAB_SIZE
    if "is_decoder" in fields:
        fields["is_decoder"] = True  # BERT and its relatives are causal only with this.
    if "pad_token_id" in fields and fields["pad_token_id"] is None:
        fields["pad_token_id"] = 0
    if fields.get("kv_lora_rank"):
        fields |= _latent_attention(default, fields)
    if not fields.get("rope_parameters"):
        # Positions may be a learned table. With RoPE the limit stays, since scaling depends on it.
        for name in {"max_position_embeddings", "n_positions", "n_ctx"} & fields.keys():
            fields[name] = _limited(fields[name], _MAX_POSITIONS)
    return _merged(fields, OVERRIDES.get(fields.get("model_type", ""), {}))


def _latent_attention(default: Fields, small: Fields) -> Fields:
    """Latent attention has keys for every head, and its `head_dim` may mean the rotated part."""
    changes = {"num_key_value_heads": small["num_attention_heads"]}
    if "head_dim" in default and default["head_dim"] == default.get("qk_rope_head_dim"):
        changes["head_dim"] = small["qk_rope_head_dim"]
    return changes


def _is_sub_config(name: str, value: object) -> bool:
    if not isinstance(value, dict) or name == "per_layer_config":
        return False
    return "model_type" in value or name.endswith("_config")


def _limited(value: object, limit: int) -> object:
    if isinstance(value, list | tuple):
        return [_limited(item, limit) for item in value]
    return min(value, limit) if type(value) is int else value


def _merged(fields: Fields, changes: Fields) -> Fields:
    """A mapping in `changes` updates the mapping of that name, where any other value replaces."""
    merged = dict(fields)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merged(fields[name], value) if is_nested else value
    return merged


def _fewer_layers(default: Fields, num_layers: int) -> Fields:
    """Returns the changes that drop most layers, but keep a layer of every kind."""
    counts = {name: default[name] for name in LAYER_COUNTS if type(default.get(name)) is int}
    lists = {name: value for name, value in default.items() if isinstance(value, list | tuple)}
    old_count = next(iter(counts.values()), 0) or len(lists.get("layer_types", ()))
    index_lists = {name: lists[name] for name in LAYER_INDEX_LISTS if name in lists}
    per_layer = {
        name: values
        for name, values in lists.items()
        if len(values) == old_count > num_layers and name not in index_lists
    }

    columns = [[str(value) for value in values] for values in per_layer.values()]
    columns = [column for column in columns if len(set(column)) <= _MAX_LAYER_KINDS]
    for indices in index_lists.values():
        columns.append([str(layer in indices) for layer in range(old_count)])
    kinds = list(zip(*columns, strict=True))
    chosen = {kinds.index(kind) for kind in kinds}
    # The last layer always stays, because some configs insist on its kind.
    for layer in reversed(range(old_count)):
        chosen.add(layer)
        if len(chosen) >= num_layers:
            break
    kept = sorted(chosen)

    changes: Fields = {name: min(count, len(kept)) for name, count in counts.items()}
    for name, values in per_layer.items():
        changes[name] = [values[layer] for layer in kept]
    for name, indices in index_lists.items():
        changes[name] = [new for new, old in enumerate(kept) if old in indices]
    if sources := per_layer.get("kv_source_layers"):
        # A layer whose source of keys and values was dropped computes its own.
        new_indices = {old: new for new, old in enumerate(kept)}
        changes["kv_source_layers"] = [
            new_indices.get(sources[old], new) for old, new in new_indices.items()
        ]
    if by_layer := default.get("per_layer_config"):
        by_index = {int(layer): fields for layer, fields in by_layer.items()}
        changes["per_layer_config"] = {
            str(new): _shrink_layer(by_index[old])
            for new, old in enumerate(kept)
            if old in by_index
        }
    return changes


def _shrink_layer(exceptions: Fields) -> Fields:
    """Shrinks the fields in which a layer differs. Its widths stay unlike the other layers'."""
    fields = dict(exceptions)
    for name in fields.keys() & LIMITS.keys():
        factor = 2 if name.endswith(("_dim", "_rank")) else 1
        fields[name] = _limited(fields[name], factor * LIMITS[name])
    if "kv_lora_rank" in fields and "num_attention_heads" in fields:
        fields |= _latent_attention(exceptions, fields)
    return fields


def _small_token_ids(default: Fields) -> Fields:
    """Moves the ids of the special tokens to the start of the vocabulary, which no prompt uses."""
    changes = {}
    for name, value in default.items():
        if _TOKEN_ID.fullmatch(name) and isinstance(value, int | list):
            first_id = value if isinstance(value, int) else next(iter(value), 0)
            changes[name] = first_id % NUM_SPECIAL_TOKENS
    return changes
