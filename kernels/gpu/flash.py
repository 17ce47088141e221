"""The GPU back end with attention from flash-attn 2 or 4. Both are imported as `flash_attn`."""

from importlib import import_module, metadata
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.batch import Batch, BatchShape
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.kv_cache import keys_and_values
from nanoserve.kernels.layer_types import AttentionHeads, AttentionParams

# Earlier releases of flash-attn 4 fail an assertion when given a paged KV cache on sm_8x or sm_12x.
_MIN_VERSION_4_FOR_SM8X_AND_SM12X = Version("4.0.0b39")
_VERSION_2_MIN_BLOCK_SIZE = 256
_HEAD_SIZE_MULTIPLE = 8
_MAX_HEAD_SIZE = 256
# On sm_10x and sm_11x, flash-attn 4's kernel for larger heads does not take the sequences' lengths.
_VERSION_4_MAX_HEAD_SIZE_ON_SM10X_AND_SM11X = 128
# flash-attn's grid is sequences * longest query, so in a larger padded prefill step its idle
# programs would cost more than a CUDA graph saves. Such a step is long enough to hide its launches.
_MAX_CAPTURED_PREFILL_TOKENS = 512


class UnsupportedChipError(Exception):
    """The installed flash-attn cannot run on this GPU."""


def _import_flash_attn() -> ModuleType:
    """Returns the module with the attention functions. Raises ImportError if none is installed."""
    package = import_module("flash_attn")
    if _is_version_2(package):
        return package
    return import_module("flash_attn.cute")


def _is_version_2(library: ModuleType) -> bool:
    return hasattr(library, "flash_attn_with_kvcache")


def _check_gpu_is_supported(library: ModuleType, capability: tuple[int, int]) -> None:
    major, minor = capability
    architecture = f"sm_{major}{minor}"
    if major < 8:
        raise UnsupportedChipError(
            f"flash-attn needs sm_80 or later, and this GPU is {architecture}"
        )
    if not _is_version_2(library) and major in (8, 12):
        version = metadata.version("flash-attn-4")
        if Version(version) < _MIN_VERSION_4_FOR_SM8X_AND_SM12X:
            raise UnsupportedChipError(
                f"flash-attn {version} cannot read a paged KV cache on {architecture}, "
                f"which {_MIN_VERSION_4_FOR_SM8X_AND_SM12X} and later can"
            )


def _library_options(params: AttentionParams) -> dict[str, object]:
    """Translates all of `params` but the position bias into flash-attn's keyword arguments."""
    options: dict[str, object] = {
        "softmax_scale": params.scale,
        "causal": params.causal,
        "softcap": params.softcap,
    }
    if params.window:
        # flash-attn counts the keys on each side of a query, and not the query's own.
        keys_on_a_side = params.window - 1
        options["window_size"] = keys_on_a_side, 0 if params.causal else keys_on_a_side
    if params.sinks is not None:
        options["learnable_sink"] = params.sinks
    return options


class FlashAttnKernels(TritonKernels):
    """Uses flash-attn for attention, and the Triton kernels for everything else.

    A layer whose attention flash-attn cannot compute uses the Triton kernel, on the same cache.
    The constructor raises ImportError or UnsupportedChipError if flash-attn cannot run.
    """

    name = "flash-attn"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._library = _import_flash_attn()
        if _is_version_2(self._library):
            self.min_block_size = _VERSION_2_MIN_BLOCK_SIZE
        if self._chip.capability:
            _check_gpu_is_supported(self._library, self._chip.capability)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        if shape.tokens > _MAX_CAPTURED_PREFILL_TOKENS and not shape.is_decoding:
            return None
        return super().replay_shape(shape, largest)

    def _library_supports(self, heads: AttentionHeads, params: AttentionParams) -> bool:
        """Whether the installed flash-attn computes this attention on this GPU."""
        major = self._chip.capability[0] if self._chip.capability else None
        is_version_4 = not _is_version_2(self._library)
        max_head_size = _MAX_HEAD_SIZE
        if is_version_4 and major in (10, 11):
            max_head_size = _VERSION_4_MAX_HEAD_SIZE_ON_SM10X_AND_SM11X
        supports_heads = heads.size <= max_head_size and heads.size % _HEAD_SIZE_MULTIPLE == 0
        supports_sinks = is_version_4 and major not in (8, 12)
        return (
            supports_heads
            and params.position_bias is None
            and (params.sinks is None or supports_sinks)
        )

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not self._library_supports(heads, params):
            return super().attention(qkv, heads, params, cache, batch)

        query = qkv.unflatten(1, (-1, heads.size))[:, : heads.query]
        # Both versions take any strides that are multiples of 16 bytes, and copy nothing.
        key_cache, value_cache = keys_and_values(cache, heads, batch.block_size)
        tables_key = "block_tables", batch.table_index
        if tables_key not in batch.attention_metadata:
            batch.attention_metadata[tables_key] = batch.block_tables[batch.table_rows]
        block_tables = batch.attention_metadata[tables_key]

        # All arguments go by keyword, because the two versions order their parameters differently.
        options = _library_options(params)
        varlen_arguments = {
            "q": query,
            "k": key_cache,
            "v": value_cache,
            "cu_seqlens_q": batch.query_starts,
            "max_seqlen_q": batch.max_query_len,
            "max_seqlen_k": block_tables.shape[1] * batch.block_size,
            **options,
        }
        if not _is_version_2(self._library):
            out, _ = self._library.flash_attn_varlen_func(
                **varlen_arguments, seqused_k=batch.seq_lens, page_table=block_tables
            )
        elif batch.max_query_len == 1:
            out = self._library.flash_attn_with_kvcache(
                q=query[:, None],
                k_cache=key_cache,
                v_cache=value_cache,
                cache_seqlens=batch.seq_lens,
                block_table=block_tables,
                **options,
            )
        else:
            key_starts = functional.pad(batch.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            out = self._library.flash_attn_varlen_func(
                **varlen_arguments, cu_seqlens_k=key_starts, block_table=block_tables
            )
        return torch.reshape(out, (len(qkv), -1))
