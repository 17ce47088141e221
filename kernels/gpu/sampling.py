"""Samples tokens as interface.py defines it, with two launches and one full pass over the logits.

The method equals the Gumbel-max trick. A token's weight is its unnormalized probability, and its
score is its weight divided by exponential noise. Of the tokens that the filters keep, the one with
the highest score is sampled. The noise is a hash of the token id and the row's random key.

1. `_summarize_chunks` spreads each row over many programs. Each finds the best token of its chunk
   as if there were no filters, and writes the maximum of each group of 32 logits.
2. `_sample_rows` finishes a row. The groups' maxima tell it which groups hold a logit above a
   threshold, and it reads only those. For top-k, the k largest logits all lie in the k groups with
   the largest maxima. Top-p and min-p use rejection sampling: if the filters reject the best token,
   they can keep only more likely tokens, so the best of those is tried next. That takes
   1 + ln(1 / top_p) rounds on average.

In the kernels, `row` points to one row's logits [width], and ids from `vocab_size` on are ignored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.batch import SamplingMetadata
from nanoserve.kernels.gpu.chip import Chip

_GROUP_SIZE = tl.constexpr(32)  # A group is this many consecutive logits.
_GROUPS_PER_CHUNK = tl.constexpr(64)  # A program of the first launch takes one chunk.
_BLOCK_GROUPS = tl.constexpr(64)  # A program of the second launch reads this many groups at once.
_BLOCK_MAXIMA = tl.constexpr(1024)  # It reads this many of the groups' maxima at once.
_NO_TOKEN = tl.constexpr(2**31 - 1)
# For logits of each dtype, this many leading bits of their float32 form tell any two apart.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
_LOWER_BOUND_BITS = tl.constexpr(16)  # A search for a lower bound can stop after this many bits.


@triton.jit
def _load_groups(
    row: tl.tensor, groups: tl.tensor, is_wanted: tl.tensor, width: int, vocab_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token ids and the logits of `groups`, both as [groups, _GROUP_SIZE].

    The logits are -inf in groups that are not wanted, and from `vocab_size` on.
    """
    ids = groups[:, None] * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
    # `vocab_size` may be odd, so a load that was masked by it could not be vectorized.
    logits = tl.load(row + ids, is_wanted[:, None] & (ids < width), other=-float("inf"))
    return ids, tl.where(ids < vocab_size, logits.to(tl.float32), -float("inf"))


@triton.jit
def _load_listed_groups(
    row: tl.tensor,
    group_list: tl.tensor | None,  # [num_listed]. None stands for the groups 0 to num_listed - 1.
    start: tl.tensor,
    num_listed: tl.tensor,
    width: int,
    vocab_size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token ids and the logits of _BLOCK_GROUPS groups, from `start` in the list."""
    groups = start + tl.arange(0, _BLOCK_GROUPS)
    is_wanted = groups < num_listed
    if group_list is not None:
        groups = tl.load(group_list + groups, is_wanted, other=0)
    ids, logits = _load_groups(row, groups, is_wanted, width, vocab_size)
    return ids, logits


@triton.jit
def _sort_key(logits: tl.tensor) -> tl.tensor:
    """Returns unsigned integers that have the same order as the floats."""
    bits = (logits + 0.0).to(tl.int32, bitcast=True)  # Adding zero turns -0 into 0.
    # A negative float has all its bits flipped, and a positive one only its sign bit.
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _murmur_mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(rng_key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Returns -ln(u) for each id, where u is uniform in (0, 1) and is a hash of the key and id."""
    bits = _murmur_mix(ids.to(tl.uint32) + rng_key.to(tl.uint32))
    bits = _murmur_mix(bits ^ (rng_key >> 32).to(tl.uint32))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    # The sampled token tends to have u near 1, where a GPU's fast logarithm is least exact. A
    # Taylor series replaces the logarithm there.
    gap = 1 - uniform
    return tl.where(gap < 2.0**-6, gap * (1 + gap * (0.5 + gap / 3)), -tl.log(uniform))


@triton.jit
def _weights(logits: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns probabilities, scaled so that `max_logit` has weight 1. The constant is log2(e)."""
    return tl.exp2((logits - max_logit) * (1.4426950408889634 / tl.maximum(temperature, 1e-30)))


@triton.jit
def _best_token(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns the token with the highest score. Of several, it returns the lowest id."""
    return tl.min(tl.where(scores == tl.max(scores), tokens, _NO_TOKEN))


@triton.jit
def _summarize_chunks(
    all_logits: tl.tensor,  # [rows, width]
    temperatures: tl.tensor,  # [rows]
    top_ks: tl.tensor,  # [rows]
    vocab_sizes: tl.tensor,  # [rows]
    rng_keys: tl.tensor,  # [rows]
    group_maxima: tl.tensor,  # [rows, chunks * _GROUPS_PER_CHUNK]
    chunk_summaries: tl.tensor,  # [rows, chunks, 3]: the max logit, weight sum and best score
    chunk_tokens: tl.tensor,  # [rows, chunks]: the token with the best score
    width: int,
) -> None:
    """Writes one chunk's part of the last three tensors. The grid is (rows, chunks).

    Weights and scores are relative to the chunk's own max logit. A greedy row needs no weights, and
    a row with top-k gets them in the second launch, so their scores here are simply their logits.
    """
    row_index = tl.program_id(0).to(tl.int64)
    chunk = row_index * tl.num_programs(1) + tl.program_id(1)
    vocab_size = tl.load(vocab_sizes + row_index)
    groups_in_chunk = tl.arange(0, _GROUPS_PER_CHUNK)
    groups = tl.program_id(1) * _GROUPS_PER_CHUNK + groups_in_chunk
    row = all_logits + row_index * width
    ids, logits = _load_groups(row, groups, groups >= 0, width, vocab_size)
    # NaN becomes infinity, so that one test of the row's maximum finds both.
    logits = tl.where(logits == logits, logits, float("inf"))
    maxima = tl.max(logits, axis=1)
    tl.store(group_maxima + chunk * _GROUPS_PER_CHUNK + groups_in_chunk, maxima)

    max_logit = tl.max(maxima)
    temperature = tl.load(temperatures + row_index)
    top_k = tl.load(top_ks + row_index)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    scores = logits
    weight_sum = 0.0
    if (temperature > 0) & ~has_top_k & (tl.abs(max_logit) < float("inf")):
        weights = _weights(logits, max_logit, temperature)
        scores = weights / _exponential_noise(tl.load(rng_keys + row_index), ids)
        weight_sum = tl.sum(weights)
    tl.store(chunk_summaries + chunk * 3, max_logit)
    tl.store(chunk_summaries + chunk * 3 + 1, weight_sum)
    tl.store(chunk_summaries + chunk * 3 + 2, tl.max(scores))
    tl.store(chunk_tokens + chunk, _best_token(scores, ids))


@triton.jit
def _list_groups(
    row_maxima: tl.tensor,  # [num_groups]
    num_groups: tl.tensor,
    min_sort_key: tl.tensor,
    group_list: tl.tensor,  # [num_groups]
) -> tl.tensor:
    """Lists the groups with a finite logit at or above `min_sort_key`, and returns their number."""
    num_listed = tl.zeros([], tl.int32)
    tl.debug_barrier()  # Every thread must have finished reading the previous list.
    for start in range(0, num_groups, _BLOCK_MAXIMA):
        groups = start + tl.arange(0, _BLOCK_MAXIMA)
        maxima = tl.load(row_maxima + groups, groups < num_groups, other=-float("inf"))
        is_listed = (_sort_key(maxima) >= min_sort_key) & (maxima > -float("inf"))
        tl.store(group_list + num_listed + tl.cumsum(is_listed.to(tl.int32)) - 1, groups, is_listed)
        num_listed += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()  # Each thread goes on to read entries that other threads wrote.
    return num_listed


@triton.jit
def _kth_largest_sort_key(
    row: tl.tensor,
    group_list: tl.tensor | None,  # [num_listed]
    num_listed: tl.tensor,
    width: int,
    vocab_size: tl.tensor,
    k: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Returns the sort key of the k-th largest logit in the listed groups, by binary search.

    Only the leading BITS bits are searched, and the others are 0. With fewer than k logits, the
    result is 0.
    """
    sort_key = tl.zeros([], tl.uint32)
    bit = tl.full([], 2**31, tl.uint32)
    for _bit_number in range(BITS):
        counts = tl.zeros([_BLOCK_GROUPS, _GROUP_SIZE], tl.int32)
        for start in range(0, num_listed, _BLOCK_GROUPS):
            _, logits = _load_listed_groups(row, group_list, start, num_listed, width, vocab_size)
            counts += (_sort_key(logits) >= (sort_key | bit)).to(tl.int32)
        sort_key = tl.where(tl.sum(counts) >= k, sort_key | bit, sort_key)
        bit >>= 1
    return sort_key


@triton.jit
def _sample_above(
    row: tl.tensor,
    group_list: tl.tensor,  # [num_listed]
    num_listed: tl.tensor,
    width: int,
    vocab_size: tl.tensor,
    min_sort_key: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    rng_key: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weight sum and the best token of the logits at or above `min_sort_key`."""
    weight_sums = tl.zeros([_BLOCK_GROUPS], tl.float32)
    best_scores = tl.full([_BLOCK_GROUPS], -1.0, tl.float32)
    best_tokens = tl.zeros([_BLOCK_GROUPS], tl.int32)
    for start in range(0, num_listed, _BLOCK_GROUPS):
        ids, logits = _load_listed_groups(row, group_list, start, num_listed, width, vocab_size)
        is_kept = _sort_key(logits) >= min_sort_key
        weights = tl.where(is_kept, _weights(logits, max_logit, temperature), 0.0)
        scores = tl.where(is_kept, weights / _exponential_noise(rng_key, ids), -1.0)
        weight_sums += tl.sum(weights, axis=1)
        group_scores = tl.max(scores, axis=1)
        group_tokens = tl.min(tl.where(scores == group_scores[:, None], ids, _NO_TOKEN), axis=1)
        best_tokens = tl.where(group_scores > best_scores, group_tokens, best_tokens)
        best_scores = tl.maximum(group_scores, best_scores)
    return tl.sum(weight_sums), _best_token(best_scores, best_tokens)


@triton.jit(do_not_specialize=["num_chunks"])
def _sample_rows(
    all_logits: tl.tensor,  # [rows, width]
    temperatures: tl.tensor,  # [rows]
    top_ps: tl.tensor,  # [rows]
    min_ps: tl.tensor,  # [rows]
    top_ks: tl.tensor,  # [rows]
    vocab_sizes: tl.tensor,  # [rows]
    rng_keys: tl.tensor,  # [rows]
    group_maxima: tl.tensor,  # [rows, num_chunks * _GROUPS_PER_CHUNK]
    chunk_summaries: tl.tensor,  # [rows, num_chunks, 3]
    chunk_tokens: tl.tensor,  # [rows, num_chunks]
    group_lists: tl.tensor,  # [rows, num_chunks * _GROUPS_PER_CHUNK]: scratch space
    out: tl.tensor,  # [rows]
    width: int,
    num_chunks: int,
    BITS: tl.constexpr,
    MAX_CHUNKS: tl.constexpr,
) -> None:
    """Samples one row's token, from what `_summarize_chunks` wrote. The grid is (rows,)."""
    row_index = tl.program_id(0).to(tl.int64)
    chunks = row_index * num_chunks + tl.arange(0, MAX_CHUNKS)
    is_chunk = tl.arange(0, MAX_CHUNKS) < num_chunks
    chunk_maxima = tl.load(chunk_summaries + chunks * 3, is_chunk, other=-float("inf"))
    candidates = tl.load(chunk_tokens + chunks, is_chunk, other=_NO_TOKEN)
    max_logit = tl.max(chunk_maxima)
    is_finite = tl.abs(max_logit) < float("inf")
    # This is already the result for a greedy row, and for a row that is not finite.
    token = tl.where(is_finite, _best_token(chunk_maxima, candidates), -1)

    temperature = tl.load(temperatures + row_index)
    if (temperature > 0) & is_finite:
        row = all_logits + row_index * width
        vocab_size = tl.load(vocab_sizes + row_index)
        rng_key = tl.load(rng_keys + row_index)
        num_groups = num_chunks * _GROUPS_PER_CHUNK
        row_maxima = group_maxima + row_index * num_groups
        group_list = group_lists + row_index * num_groups

        top_k = tl.load(top_ks + row_index)
        if (top_k > 0) & (top_k < vocab_size):
            # The k-th largest of the groups' maxima is a lower bound for the k-th largest logit.
            # The maxima are searched as if they were a short row of logits.
            lower_bound = _kth_largest_sort_key(
                row_maxima,
                None,
                num_groups // _GROUP_SIZE,
                num_groups,
                num_groups,
                top_k,
                _LOWER_BOUND_BITS,
            )
            num_listed = _list_groups(row_maxima, num_groups, lower_bound, group_list)
            kth_sort_key = _kth_largest_sort_key(
                row, group_list, num_listed, width, vocab_size, top_k, BITS
            )
            weight_sum, token = _sample_above(
                row,
                group_list,
                num_listed,
                width,
                vocab_size,
                kth_sort_key,
                max_logit,
                temperature,
                rng_key,
            )
        else:
            # Each chunk's sums and scores are rescaled from its own max logit to the row's.
            has_weight = chunk_maxima > -float("inf")
            rescale = _weights(chunk_maxima, max_logit, temperature)
            chunk_sums = tl.load(chunk_summaries + chunks * 3 + 1, has_weight, other=0.0)
            chunk_scores = tl.load(chunk_summaries + chunks * 3 + 2, has_weight, other=0.0)
            weight_sum = tl.sum(chunk_sums * rescale)
            token = _best_token(chunk_scores * rescale, candidates)

        # Top-p keeps a token if the more likely tokens together weigh less than `top_p_weight`.
        top_p = tl.load(top_ps + row_index)
        min_p = tl.load(min_ps + row_index)
        top_p_weight = tl.where(top_p < 1, tl.maximum(top_p * weight_sum, 1.0), float("inf"))
        needs_check = (top_p < 1) | (min_p > 0)
        while needs_check:
            logit = tl.load(row + token).to(tl.float32)
            next_sort_key = _sort_key(logit) + 1
            num_groups_above = _list_groups(row_maxima, num_groups, next_sort_key, group_list)
            weight_above, best_above = _sample_above(
                row,
                group_list,
                num_groups_above,
                width,
                vocab_size,
                next_sort_key,
                max_logit,
                temperature,
                rng_key,
            )
            passes_top_p = weight_above < top_p_weight
            passes_min_p = _weights(logit, max_logit, temperature) >= min_p
            needs_check = ~(passes_top_p & passes_min_p) & (num_groups_above > 0)
            token = tl.where(needs_check, best_above, token)
    tl.store(out + row_index, token)


def sample(chip: Chip, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
    """Implements `Kernels.sample`."""
    num_rows, width = logits.shape
    num_chunks = triton.cdiv(width, _GROUPS_PER_CHUNK.value * _GROUP_SIZE.value)
    num_groups = num_chunks * _GROUPS_PER_CHUNK.value
    group_maxima = logits.new_empty(num_rows, num_groups, dtype=torch.float32)
    chunk_summaries = logits.new_empty(num_rows, num_chunks, 3, dtype=torch.float32)
    chunk_tokens = logits.new_empty(num_rows, num_chunks, dtype=torch.int32)
    _summarize_chunks[num_rows, num_chunks](
        logits,
        metadata.temperature,
        metadata.top_k,
        metadata.vocab_size,
        metadata.rng_keys,
        group_maxima,
        chunk_summaries,
        chunk_tokens,
        width,
        num_warps=chip.num_warps(128),
    )
    group_lists = torch.empty_like(group_maxima, dtype=torch.int32)
    _sample_rows[(num_rows,)](
        logits,
        metadata.temperature,
        metadata.top_p,
        metadata.min_p,
        metadata.top_k,
        metadata.vocab_size,
        metadata.rng_keys,
        group_maxima,
        chunk_summaries,
        chunk_tokens,
        group_lists,
        out,
        width,
        num_chunks,
        BITS=_SIGNIFICANT_BITS[logits.dtype],
        # Every vocabulary of up to 262,144 tokens shares one compiled kernel.
        MAX_CHUNKS=max(triton.next_power_of_2(num_chunks), 128),
        num_warps=chip.num_warps(256),
        **chip.register_limit_options(128),
    )
