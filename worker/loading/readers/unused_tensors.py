"""Refuses a checkpoint with tensors that the model did not read: it would be another model."""

import re
from collections.abc import Collection

from nanoserve.worker.loading.readers.safetensors_weights import StoredWeights

_HARMLESS = (
    # Buffers that older versions of transformers saved, and that follow from the config.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"\.(attn|attention)\.(bias|masked_bias)$",
    # Parts that take no share in generating text.
    r"(^|\.)(vision_tower|multi_modal_projector|v_head)\.",
    # Scales for activations and the KV cache, which we find as we go, and a packed matrix's shape.
    r"\.(input_scale|input_zero_point|k_scale|v_scale|kv_scale|weight_shape)$",
)
_HARMLESS_IF_ZERO = r"\.(bias|weight_zero_point)$"


def check_all_used(
    weights: StoredWeights, layers_elsewhere: Collection[int], ignored: Collection[str]
) -> None:
    """Other pipeline stages check `layers_elsewhere`. `ignored` holds the model's own patterns."""
    unused = []
    for name in sorted(weights.files.keys() - weights.names_read):
        layer = re.search(r"\.layers\.(\d+)\.", name)
        if layer and int(layer[1]) in layers_elsewhere:
            continue
        if any(re.search(pattern, name) for pattern in (*_HARMLESS, *ignored)):
            continue
        if not (re.search(_HARMLESS_IF_ZERO, name) and weights.is_zero(name)):
            unused.append(name)
    if unused:
        others = f", nor {len(unused) - 1:,} more" if len(unused) > 1 else ""
        raise weights.tensor_fault(
            unused[0], f"is not used by the model that config.json describes{others}"
        )
