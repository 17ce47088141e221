"""Sampling, as interface.py defines it, in one pass over the vocabulary and two launches.

It is an exponential race, which equals the Gumbel-max trick: a token's score is its probability
divided by exponential noise, and the best score among the kept tokens wins. The noise is a hash of
the token's id and the row's random key.

1. `_summarize` spreads each row over many programs. Each finds the best score of its chunk as if
   nothing were filtered, and notes the peak of each group of 32 logits.
2. `_pick` finishes a row. The peaks tell it which groups hold a logit above a cut-off, and it reads
   only those. The k largest logits all lie in the k groups with the largest peaks. Top-p and min-p
   use rejection sampling: if the winner is not kept, then only likelier tokens are, and they race
   again. That takes 1 + ln(1 / top_p) rounds on average.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.interface import SamplingMetadata

_GROUP = tl.constexpr(32)  # logits
_CHUNK_GROUPS = tl.constexpr(64)  # for a program of the first launch
_TILE_GROUPS = tl.constexpr(64)  # that a program of the second launch reads at once
_PEAKS_AT_ONCE = tl.constexpr(1024)
_NO_TOKEN = tl.constexpr(2**31 - 1)
# How many of a float32's leading bits tell two logits apart.
_DISTINCT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
_COARSE_BITS = tl.constexpr(16)  # enough for a lower bound


@triton.jit
def _load_groups(
    row: tl.tensor, groups: tl.tensor, is_wanted: tl.tensor, width: int, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Token ids and logits, both [groups, _GROUP]. Ids from `size` on have -inf."""
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    # Masking the load by `size`, which may be odd, would make it one element wide.
    logits = tl.load(row + ids, is_wanted[:, None] & (ids < width), other=-float("inf"))
    return ids, tl.where(ids < size, logits.to(tl.float32), -float("inf"))


@triton.jit
def _load_listed(
    row: tl.tensor,
    listed: tl.tensor | None,
    first: tl.tensor,
    count: tl.tensor,
    width: int,
    size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the `count` groups that are listed; without a list, of the row's first groups."""
    groups = first + tl.arange(0, _TILE_GROUPS)
    is_wanted = groups < count
    if listed is not None:
        groups = tl.load(listed + groups, is_wanted, other=0)
    ids, logits = _load_groups(row, groups, is_wanted, width, size)
    return ids, logits


@triton.jit
def _sort_key(logits: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the floats. Adding zero makes -0 equal to 0."""
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _exponential_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(ids.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    # Winners have the least noise, which is where a GPU's fast logarithm is least exact.
    gap = 1 - uniform
    return tl.where(gap < 2.0**-6, gap * (1 + gap * (0.5 + gap / 3)), -tl.log(uniform))


@triton.jit
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Probabilities, scaled so that the peak's is 1."""
    return tl.exp2((logits - peak) * (1.4426950408889634 / tl.maximum(temperature, 1e-30)))


@triton.jit
def _first_best(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), tokens, _NO_TOKEN))


@triton.jit
def _summarize(
    all_logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    vocab_sizes: tl.tensor,
    keys: tl.tensor,
    group_peaks: tl.tensor,
    summaries: tl.tensor,
    winners: tl.tensor,
    width: int,
) -> None:
    """Grid: (rows, chunks). A summary is a chunk's peak, total weight and best score.

    Weights and scores are relative to the chunk's own peak.
    """
    index = tl.program_id(0).to(tl.int64)
    chunk = index * tl.num_programs(1) + tl.program_id(1)
    size = tl.load(vocab_sizes + index)
    in_chunk = tl.arange(0, _CHUNK_GROUPS)
    groups = tl.program_id(1) * _CHUNK_GROUPS + in_chunk
    ids, logits = _load_groups(all_logits + index * width, groups, groups >= 0, width, size)
    logits = tl.where(logits == logits, logits, float("inf"))  # a NaN fails as infinity does
    peaks = tl.max(logits, axis=1)
    tl.store(group_peaks + chunk * _CHUNK_GROUPS + in_chunk, peaks)

    peak = tl.max(peaks)
    temperature = tl.load(temperatures + index)
    top_k = tl.load(top_ks + index)
    has_top_k = (top_k > 0) & (top_k < size)
    scores = logits
    total = 0.0
    if (temperature > 0) & ~has_top_k & (tl.abs(peak) < float("inf")):
        weights = _weights(logits, peak, temperature)
        scores = weights / _exponential_noise(tl.load(keys + index), ids)
        total = tl.sum(weights)
    tl.store(summaries + chunk * 3, peak)
    tl.store(summaries + chunk * 3 + 1, total)
    tl.store(summaries + chunk * 3 + 2, tl.max(scores))
    tl.store(winners + chunk, _first_best(scores, ids))


@triton.jit
def _list_groups(
    peaks: tl.tensor, num_groups: tl.tensor, lowest: tl.tensor, listed: tl.tensor
) -> tl.tensor:
    """Lists the groups that hold a finite logit of sort key `lowest` or more, and counts them."""
    count = tl.zeros([], tl.int32)
    tl.debug_barrier()  # every thread has finished with the last list
    for first in range(0, num_groups, _PEAKS_AT_ONCE):
        groups = first + tl.arange(0, _PEAKS_AT_ONCE)
        own = tl.load(peaks + groups, groups < num_groups, other=-float("inf"))
        is_taken = (_sort_key(own) >= lowest) & (own > -float("inf"))
        tl.store(listed + count + tl.cumsum(is_taken.to(tl.int32)) - 1, groups, is_taken)
        count += tl.sum(is_taken.to(tl.int32))
    tl.debug_barrier()  # threads read entries that others wrote
    return count


@triton.jit
def _kth_largest(
    row: tl.tensor,
    listed: tl.tensor | None,
    count: tl.tensor,
    width: int,
    size: tl.tensor,
    k: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The leading BITS of its sort key, found one by one; 0 if there are fewer than k values."""
    found = tl.zeros([], tl.uint32)
    bit = tl.full([], 2**31, tl.uint32)
    for _bit_number in range(BITS):
        reaching = tl.zeros([_TILE_GROUPS, _GROUP], tl.int32)
        for first in range(0, count, _TILE_GROUPS):
            _, logits = _load_listed(row, listed, first, count, width, size)
            reaching += (_sort_key(logits) >= found | bit).to(tl.int32)
        found = tl.where(tl.sum(reaching) >= k, found | bit, found)
        bit >>= 1
    return found


@triton.jit
def _race(
    row: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    width: int,
    size: tl.tensor,
    lowest: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The total weight, and the winner, of the tokens whose sort key is `lowest` or more."""
    totals = tl.zeros([_TILE_GROUPS], tl.float32)
    best = tl.full([_TILE_GROUPS], -1.0, tl.float32)
    winners = tl.zeros([_TILE_GROUPS], tl.int32)
    for first in range(0, count, _TILE_GROUPS):
        ids, logits = _load_listed(row, listed, first, count, width, size)
        is_kept = _sort_key(logits) >= lowest
        weights = tl.where(is_kept, _weights(logits, peak, temperature), 0.0)
        scores = tl.where(is_kept, weights / _exponential_noise(key, ids), -1.0)
        totals += tl.sum(weights, axis=1)
        group_best = tl.max(scores, axis=1)
        group_winners = tl.min(tl.where(scores == group_best[:, None], ids, _NO_TOKEN), axis=1)
        winners = tl.where(group_best > best, group_winners, winners)
        best = tl.maximum(group_best, best)
    return tl.sum(totals), _first_best(best, winners)


@triton.jit(do_not_specialize=["num_chunks"])
def _pick(
    all_logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    vocab_sizes: tl.tensor,
    keys: tl.tensor,
    group_peaks: tl.tensor,
    summaries: tl.tensor,
    winners: tl.tensor,
    group_lists: tl.tensor,
    out: tl.tensor,
    width: int,
    num_chunks: int,
    BITS: tl.constexpr,
    MAX_CHUNKS: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    index = tl.program_id(0).to(tl.int64)
    chunks = index * num_chunks + tl.arange(0, MAX_CHUNKS)
    is_chunk = tl.arange(0, MAX_CHUNKS) < num_chunks
    chunk_peaks = tl.load(summaries + chunks * 3, is_chunk, other=-float("inf"))
    chunk_winners = tl.load(winners + chunks, is_chunk, other=_NO_TOKEN)
    peak = tl.max(chunk_peaks)
    is_finite = tl.abs(peak) < float("inf")
    token = tl.where(is_finite, _first_best(chunk_peaks, chunk_winners), -1)

    temperature = tl.load(temperatures + index)
    if (temperature > 0) & is_finite:
        row = all_logits + index * width
        size = tl.load(vocab_sizes + index)
        key = tl.load(keys + index)
        num_groups = num_chunks * _CHUNK_GROUPS
        peaks = group_peaks + index * num_groups
        listed = group_lists + index * num_groups

        top_k = tl.load(top_ks + index)
        if (top_k > 0) & (top_k < size):
            # The peaks are searched as if they were a short row of logits.
            floor = _kth_largest(
                peaks, None, num_groups // _GROUP, num_groups, num_groups, top_k, _COARSE_BITS
            )
            count = _list_groups(peaks, num_groups, floor, listed)
            lowest = _kth_largest(row, listed, count, width, size, top_k, BITS)
            total, token = _race(row, listed, count, width, size, lowest, peak, temperature, key)
        else:
            has_weight = chunk_peaks > -float("inf")
            rescale = _weights(chunk_peaks, peak, temperature)
            totals = tl.load(summaries + chunks * 3 + 1, has_weight, other=0.0)
            scores = tl.load(summaries + chunks * 3 + 2, has_weight, other=0.0)
            total = tl.sum(totals * rescale)
            token = _first_best(scores * rescale, chunk_winners)

        # Top-p keeps a token if the likelier ones weigh less than its goal.
        top_p = tl.load(top_ps + index)
        min_p = tl.load(min_ps + index)
        goal = tl.where(top_p < 1, tl.maximum(top_p * total, 1.0), float("inf"))
        is_open = (top_p < 1) | (min_p > 0)
        while is_open:
            logit = tl.load(row + token).to(tl.float32)
            above = _sort_key(logit) + 1
            num_above = _list_groups(peaks, num_groups, above, listed)
            weight_above, rival = _race(
                row, listed, num_above, width, size, above, peak, temperature, key
            )
            is_kept = (weight_above < goal) & (_weights(logit, peak, temperature) >= min_p)
            is_open = ~is_kept & (num_above > 0)
            token = tl.where(is_open, rival, token)
    tl.store(out + index, token)


def sample(chip: Chip, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
    rows, width = logits.shape
    chunks = triton.cdiv(width, _CHUNK_GROUPS.value * _GROUP.value)
    group_peaks = logits.new_empty(rows, chunks * _CHUNK_GROUPS.value, dtype=torch.float32)
    summaries = logits.new_empty(rows, chunks, 3, dtype=torch.float32)
    winners = logits.new_empty(rows, chunks, dtype=torch.int32)
    _summarize[rows, chunks](
        logits,
        draws.temperature,
        draws.top_k,
        draws.vocab_size,
        draws.rng_keys,
        group_peaks,
        summaries,
        winners,
        width,
        num_warps=chip.warps(128),
    )
    _pick[(rows,)](
        logits,
        draws.temperature,
        draws.top_p,
        draws.min_p,
        draws.top_k,
        draws.vocab_size,
        draws.rng_keys,
        group_peaks,
        summaries,
        winners,
        torch.empty_like(group_peaks, dtype=torch.int32),
        out,
        width,
        chunks,
        BITS=_DISTINCT_BITS[logits.dtype],
        # Every vocabulary up to 262,144 tokens shares one compiled kernel.
        MAX_CHUNKS=max(triton.next_power_of_2(chunks), 128),
        num_warps=chip.warps(256),
        **chip.allowing_registers(128),
    )
