"""The Triton back end with its attention from flash-attn 2 or 4, which share one import name."""

from importlib import import_module, metadata
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.interface import Batch, BatchShape, Heads

_FIRST_TO_PAGE_EVERYWHERE = Version("4.0.0b39")  # before it, sm_8x and sm_12x assert on paged KV
# flash-attn's grid is sequences * longest query, so in a larger bucket its idle programs would
# cost more than a graph saves. Such a step is long enough to hide its launches.
_MOST_GRAPHED_TOKENS = 512


class UnsupportedChipError(Exception):
    """The installed flash-attn cannot serve this GPU."""


def import_flash_attn() -> ModuleType:
    """Raises ImportError if neither version is installed."""
    package = import_module("flash_attn")
    return package if is_version_2(package) else import_module("flash_attn.cute")


def is_version_2(library: ModuleType) -> bool:
    return hasattr(library, "flash_attn_with_kvcache")


def _check_chip(library: ModuleType, capability: tuple[int, int]) -> None:
    chip = "sm_{}{}".format(*capability)
    if capability < (8, 0):
        raise UnsupportedChipError(f"flash-attn needs sm_80 or later, and this GPU is {chip}")
    if not is_version_2(library) and capability[0] in (8, 12):
        version = metadata.version("flash-attn-4")
        if Version(version) < _FIRST_TO_PAGE_EVERYWHERE:
            raise UnsupportedChipError(
                f"flash-attn {version} cannot read a paged KV cache on {chip}, "
                f"which {_FIRST_TO_PAGE_EVERYWHERE} and later can"
            )


class FlashAttnKernels(TritonKernels):
    """Raises ImportError or UnsupportedChipError if flash-attn cannot run."""

    name = "flash-attn"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._library = import_flash_attn()
        self.smallest_block = 256 if is_version_2(self._library) else self.smallest_block
        if self._chip.capability:
            _check_chip(self._library, self._chip.capability)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        if shape.tokens > _MOST_GRAPHED_TOKENS and not shape.is_decoding:
            return None
        return super().replay_shape(shape, largest)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        """Calls go by keyword, because the versions order their parameters differently."""
        query = qkv.unflatten(1, (-1, heads.size))[:, : heads.query]
        keys, values = cache.unflatten(1, (-1, batch.block_size))
        if "tables" not in batch.memo:
            batch.memo["tables"] = batch.block_tables[batch.table_rows]
        tables = batch.memo["tables"]
        # flash-attn counts the keys before a query, without the query's own.
        window = {"window_size": (heads.window - 1, 0)} if heads.window else {}
        ragged = {
            "q": query,
            "k": keys,
            "v": values,
            "cu_seqlens_q": batch.query_starts,
            "max_seqlen_q": batch.max_query_len,
            "max_seqlen_k": tables.shape[1] * batch.block_size,
        }
        if not is_version_2(self._library):
            out, _ = self._library.flash_attn_varlen_func(
                **ragged, seqused_k=batch.lengths, page_table=tables, causal=True, **window
            )
        elif batch.max_query_len == 1:
            out = self._library.flash_attn_with_kvcache(
                q=query[:, None],
                k_cache=keys,
                v_cache=values,
                cache_seqlens=batch.lengths,
                block_table=tables,
                causal=True,
                **window,
            )
        else:
            key_starts = functional.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0))
            out = self._library.flash_attn_varlen_func(
                **ragged, cu_seqlens_k=key_starts, block_table=tables, causal=True, **window
            )
        return torch.reshape(out, (len(qkv), -1))
