"""The arithmetic of cache groups, on which workers, the scheduler and routers must agree.

The layers that cache alike form a group: those with full attention, those with one size of sliding
window, or those with a recurrent state. All groups draw on one pool of equal blocks. A group takes
them an entry at a time. An entry is `block_size` tokens of all its layers, or one whole state.
"""

import math

from nanoserve.protos.worker_pb2 import CacheGroup, Capabilities

# The one group of a plain transformer.
FULL_ATTENTION = CacheGroup(blocks_per_entry=1)
# A sequence needs room for its own state, and for a snapshot that it resumes from.
MIN_STATES = 2
_MAX_LOOKAHEAD_TOKENS = 1024


def blocks_per_kv_block(limits: Capabilities) -> int:
    """The blocks of the pool that `block_size` tokens take in all the attention groups together."""
    return sum(group.blocks_per_entry for group in limits.cache_groups if not group.is_state)


def blocks_per_state(limits: Capabilities) -> int:
    """This is 0 for a model without recurrent layers."""
    return sum(group.blocks_per_entry for group in limits.cache_groups if group.is_state)


def pool_size(limits: Capabilities, num_kvcache_blocks: int, num_states: int = MIN_STATES) -> int:
    """The pool's blocks for `num_kvcache_blocks` KV blocks in all layers, plus `num_states`."""
    return num_kvcache_blocks * blocks_per_kv_block(limits) + num_states * blocks_per_state(limits)


def num_kvcache_blocks(limits: Capabilities) -> int:
    """The value of that setting that gives a pool of this size. It is the inverse of pool_size."""
    return (limits.num_blocks - pool_size(limits, 0)) // blocks_per_kv_block(limits)


def lookahead_tokens(limits: Capabilities) -> int:
    """How many tokens ahead of its computed ones a prefill reserves in a sliding window.

    That is two steps' worth, if steps are small. A large step takes more only if blocks are free.
    """
    return min(2 * limits.max_num_batched_tokens, _MAX_LOOKAHEAD_TOKENS)


def blocks_to_run_alone(limits: Capabilities, length: int) -> int:
    """The smallest pool in which a sequence is sure to reach `length` tokens."""
    num_blocks = MIN_STATES * blocks_per_state(limits)
    for group in limits.cache_groups:
        if group.is_state:
            continue
        num_tokens = length
        if group.window:
            # At admission it holds a window from the prefix cache, a new window and the lookahead.
            # The first and the last block of that span may each be only partly used.
            most_tokens = 2 * (group.window + limits.block_size) + lookahead_tokens(limits)
            num_tokens = min(length, most_tokens)
        num_blocks += group.blocks_per_entry * math.ceil(num_tokens / limits.block_size)
    return num_blocks


def num_state_ids(limits: Capabilities, num_blocks: int) -> int:
    """An id for each state that fits in the pool, and one for each sequence's shared snapshot."""
    state_blocks = blocks_per_state(limits)
    return num_blocks // state_blocks + limits.max_num_seqs if state_blocks else 0


def zero_block(num_blocks: int) -> int:
    """The block after the pool's last. It stays zero, and stands for the blocks behind a window.

    Attention multiplies the values that it masks by zero, so even those must be finite.
    """
    return num_blocks
