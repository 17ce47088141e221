"""Test doubles for flash-attn 2.8.3 and 4.0.0b43, with their parameters, checks and results."""

import inspect
import sys
from itertools import pairwise
from types import ModuleType
from unittest.mock import Mock

import torch

from nanoserve.kernels.gpu import flash

# For each real function, these are its required parameters and then its optional ones, in order.
VARLEN_2 = (
    "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs block_table",
)
WITH_KVCACHE_2 = (
    "q k_cache v_cache",
    "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
    "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
)
VARLEN_4 = (
    "q k v",
    "qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k min_seqlen_k seqused_q seqused_k "
    "gather_kv_indices page_table softmax_scale causal window_size learnable_sink softcap "
    "num_splits pack_gqa deterministic score_mod score_mod_bwd mask_mod block_sparse_tensors "
    "aux_tensors aux_scalars return_lse scheduler_metadata seqlen_k_per_split "
    "disable_scheduler_metadata gather_bwd_recompute_p gather_bwd_token_chunk config scales",
)


def with_signature(required, optional):
    """Returns a decorator that binds a call's arguments as the real function would.

    Passing an option that the double does not implement raises a TypeError.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, kind) for name in required.split()]
        + [inspect.Parameter(name, kind, default=None) for name in optional.split()]
    )

    def decorate(double):
        def call(*args, **kwargs):
            return double(**signature.bind(*args, **kwargs).arguments)

        return call

    return decorate


def attend(
    q,
    k,
    v,
    query_starts,
    seq_lens,
    tables,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    softcap=0.0,
    sinks=None,
):
    """Like flash-attn, this reads whole pages, and aligns masks to the bottom right corner."""
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == tables.stride(-1) == 1
    # Version 4 would copy a whole cache whose strides are not multiples of 16 bytes.
    assert all(stride % 8 == 0 for stride in k.stride()[:-1] + v.stride()[:-1])
    assert query_starts.dtype == seq_lens.dtype == tables.dtype == torch.int32
    assert (q.ndim, k.ndim, q.shape[-1] % 8) == (3, 4, 0)
    assert q.shape[-1] <= 256
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    left, right = (None if side == -1 else side for side in window_size)
    if causal:
        right = 0
    out = torch.full_like(q, torch.nan)
    for (start, end), length, table in zip(
        pairwise(query_starts.tolist()), seq_lens, tables, strict=True
    ):
        if start == end or length == 0:  # The sequence is padding.
            continue
        pages = table[: -(-length // k.shape[1])]
        group_size = q.shape[1] // k.shape[2]
        keys = k[pages].flatten(0, 1).repeat_interleave(group_size, 1).float()
        values = v[pages].flatten(0, 1).repeat_interleave(group_size, 1).float()
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * scale
        if softcap > 0:
            scores = (scores / softcap).tanh() * softcap
        key_positions = torch.arange(len(keys), device=q.device)
        query_positions = key_positions[length - (end - start) : length, None]
        distance_ahead = key_positions - query_positions
        is_masked = (key_positions >= length).expand_as(distance_ahead)
        if left is not None:
            is_masked = is_masked | (distance_ahead < -left)
        if right is not None:
            is_masked = is_masked | (distance_ahead > right)
        scores = scores.masked_fill(is_masked, -torch.inf)
        log_total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            assert sinks.shape == (q.shape[1],)
            log_total = log_total.logaddexp(sinks[:, None, None])
        weights = (scores - log_total).exp()
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def check_bounds(query_starts, seq_lens, max_seqlen_q, max_seqlen_k):
    assert type(max_seqlen_q) is type(max_seqlen_k) is int
    assert query_starts.diff().max() <= max_seqlen_q
    assert seq_lens.max() <= max_seqlen_k


@with_signature(*VARLEN_2)
def varlen_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, **options
):
    assert k.shape[1] % 256 == 0
    check_bounds(cu_seqlens_q, cu_seqlens_k.diff(), max_seqlen_q, max_seqlen_k)
    return attend(q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), block_table, **options)


@with_signature(*WITH_KVCACHE_2)
def with_kvcache_2(q, k_cache, v_cache, cache_seqlens, block_table, **options):
    assert k_cache.shape[1] % 256 == 0
    starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    flat = q.flatten(0, 1)
    out = attend(flat, k_cache, v_cache, starts, cache_seqlens, block_table, **options)
    return out.view(q.shape)


@with_signature(*VARLEN_4)
def varlen_4(
    q,
    k,
    v,
    cu_seqlens_q,
    seqused_k,
    page_table,
    max_seqlen_q,
    max_seqlen_k,
    learnable_sink=None,
    **options,
):
    check_bounds(cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k)
    return attend(
        q, k, v, cu_seqlens_q, seqused_k, page_table, sinks=learnable_sink, **options
    ), None


def install(version, monkeypatch, release="4.0.0b43"):
    """Makes `import flash_attn` find the double of `version`, which is "2" or "4"."""
    package = ModuleType("flash_attn")
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    if version == "2":
        package.flash_attn_varlen_func = varlen_2
        package.flash_attn_with_kvcache = with_kvcache_2
    else:
        cute = ModuleType("flash_attn.cute")
        cute.flash_attn_varlen_func = varlen_4
        monkeypatch.setitem(sys.modules, "flash_attn.cute", cute)
        monkeypatch.setattr(flash, "metadata", Mock(version={"flash-attn-4": release}.get))
