"""How a layer's keys and values lie in a GPU's KV cache.

A block is [tokens, key or value, KV heads, head size]. In 8 bits it ends with a float32 scale for
each of those heads, in the same order. Other layers may lie between a layer's blocks.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.int8 import split_cache_blocks
from nanoserve.kernels.layer_types import AttentionHeads


def keys_and_values(cache: Tensor, heads: AttentionHeads, block_size: int) -> tuple[Tensor, Tensor]:
    """Returns two views [blocks, block_size, KV heads, head size], without any scales."""
    entries, _ = split_cache_blocks(cache, (block_size, 2, heads.kv, heads.size))
    return entries[:, :, 0], entries[:, :, 1]


@triton.jit
def locate_keys(
    cache: tl.tensor,
    block_stride: int,
    block_ids: tl.tensor,
    offsets_in_block: tl.tensor,  # in tokens
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns pointers to the keys, and to their scales, which exist only in 8 bits.

    A key's value, and that value's scale, come KV_HEADS heads later.
    """
    # A pool may have more than 2**31 elements.
    blocks = cache + block_ids.to(tl.int64) * block_stride
    entries = offsets_in_block * 2 * KV_HEADS + kv_head
    scales = (blocks + BLOCK_SIZE * 2 * KV_HEADS * HEAD_SIZE).to(tl.pointer_type(tl.float32))
    return blocks + entries * HEAD_SIZE, scales + entries
