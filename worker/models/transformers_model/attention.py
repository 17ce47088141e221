"""Our paged attention, registered with transformers' attention interface.

A model sees a step as one sequence with all the step's tokens. It applies its own norms and RoPE,
and then calls the registered function, which keeps the sequences apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import AttentionHeads, AttentionParams
from nanoserve.worker.device.memory import check_head_size
from nanoserve.worker.models.cache_specs import AttentionSpec
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.step import AttentionCall, running_step

ATTENTION_NAME = "nanoserve"


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Stands in for a mask, which is never built. Only the start-up checks evaluate the rule."""

    # It takes the indices of a sequence, a head, a query and a key.
    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class CachedAttention:
    """One of the attention calls of a forward pass, with a KV cache of its own.

    Calls are told apart by their order, because a model may call one module several times.
    """

    def __init__(
        self, parts: Parts, index: int, example: AttentionCall, params: AttentionParams
    ) -> None:
        # The kernels take one head size. Zeros pad the narrower heads, and change no score.
        size = max(example.key.shape[3], example.value.shape[3])
        check_head_size(size)
        self._heads = AttentionHeads(example.query.shape[1], example.key.shape[1], size)
        parts.kv_cache.register(index, AttentionSpec(self._heads.kv, size, params.window))

        self._kernels = parts.kernels
        self._kv_cache = parts.kv_cache
        self._index = index
        self._params = params
        self._no_rotations = parts.rotations(None, size)

    def __call__(self, call: AttentionCall, batch: Batch) -> Tensor:
        kernels = self._kernels
        heads = self._heads
        num_tokens = len(batch.positions)
        by_token = [
            self._padded(each.transpose(1, 2)) for each in (call.query, call.key, call.value)
        ]
        qkv = torch.cat(by_token, dim=2).to(kernels.activation_dtype).contiguous()
        # The kernels trust this shape, so it has no -1.
        qkv = qkv.view(num_tokens, (heads.query + 2 * heads.kv) * heads.size)

        cache, batch = self._kv_cache.keys_and_values(self._index, batch)
        kernels.rope_and_cache(qkv, heads, None, self._no_rotations, cache, batch)
        out = kernels.attention(qkv, heads, self._params, cache, batch)
        out = out.view(1, num_tokens, heads.query, heads.size)
        return out[..., : call.value.shape[3]].to(call.query.dtype).contiguous()

    def _padded(self, heads: Tensor) -> Tensor:
        padding = self._heads.size - heads.shape[3]
        return functional.pad(heads, (0, padding)) if padding else heads


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    call = AttentionCall(module, query, key, value, attention_mask, options)
    return running_step.get().attend(call), None


def _mask(mask_function: Callable[..., Tensor], **_: object) -> MaskRule:
    return MaskRule(mask_function)


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, _mask)
