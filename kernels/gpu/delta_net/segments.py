"""Cuts a step's sequences into segments, and the segments of long sequences into chunks.

A segment ends with a token that has a target, or with its sequence. So states are stored only
between segments.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.states import NO_STATE

# A sequence with more tokens than this in a step is long, and takes the chunked form.
MAX_RECURRENT_TOKENS = tl.constexpr(16)
CHUNK_FIELDS = tl.constexpr(3)  # `load_chunk` names them.
_SEARCHED_TOKENS_PER_PASS = tl.constexpr(1024)


@triton.jit
def find_segment_end(targets: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns the index after the next token from `first` on that has a target, or else `end`."""
    while first < end:
        tokens = first + tl.arange(0, _SEARCHED_TOKENS_PER_PASS)
        has_target = tl.load(targets + tokens, tokens < end, other=NO_STATE) != NO_STATE
        end = tl.min(tl.where(has_target, tokens + 1, end))
        first += _SEARCHED_TOKENS_PER_PASS
    return end


@triton.jit
def list_chunks(
    query_starts: tl.tensor,  # [sequences + 1]
    targets: tl.tensor,  # [tokens]
    num_chunks: tl.tensor,  # [1]. It starts as 0.
    chunks: tl.tensor,  # [tokens, CHUNK_FIELDS]
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Appends a long sequence's chunks to the list, in any order. The grid is (sequences,)."""
    sequence = tl.program_id(0)
    first = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if end - first <= MAX_RECURRENT_TOKENS:
        return
    while first < end:
        segment_end = find_segment_end(targets, first, end)
        count = tl.cdiv(segment_end - first, CHUNK_SIZE)
        first_chunk = tl.atomic_add(num_chunks, count, sem="relaxed")
        for index in range(count):
            chunk = chunks + (first_chunk + index) * CHUNK_FIELDS
            tl.store(chunk, sequence)
            tl.store(chunk + 1, first + index * CHUNK_SIZE)
            tl.store(chunk + 2, segment_end)
        first = segment_end


@triton.jit
def load_chunk(
    chunks: tl.tensor, index: tl.tensor, CHUNK_SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a chunk's sequence, and its tokens and their mask, both as [CHUNK_SIZE]."""
    chunk = chunks + index * CHUNK_FIELDS
    sequence = tl.load(chunk)
    tokens = tl.load(chunk + 1) + tl.arange(0, CHUNK_SIZE)
    segment_end = tl.load(chunk + 2)
    return sequence, tokens, tokens < segment_end
