"""Loads one rank's shard of a model onto its device."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Self

import torch

from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import CacheGroup, TextAssets
from nanoserve.worker.cache_tables import NUM_EXTRA_BLOCKS
from nanoserve.worker.device import devices
from nanoserve.worker.device.backends import select_kernels
from nanoserve.worker.device.memory import check_head_size, check_weights_fit, choose_block_size
from nanoserve.worker.device.placement import RankPlacement, choose_placement
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loading.formats import open_served_checkpoint
from nanoserve.worker.loading.lora import Adapters
from nanoserve.worker.loading.weights import Weights
from nanoserve.worker.models.cache_layout import choose_groups
from nanoserve.worker.models.cache_specs import AttentionSpec, CacheSpec
from nanoserve.worker.models.compatibility import (
    check_combination,
    check_draft_model,
    check_quantization,
    check_tokenizer,
)
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.kv_cache import KVCache
from nanoserve.worker.models.parts import Model, Parts
from nanoserve.worker.models.pooling_head import PoolingHead
from nanoserve.worker.models.registry import import_named, load_config

# Raise this when a change alters the logits or the tokens that the same files and settings give.
NUMERICS_VERSION = 5

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_INT4_BYTES = 0.6  # for each weight, with its share of the scales
_CACHE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

log = logging.getLogger(__name__)


class LoadedModel:
    """A rank's layers and KV cache, with the config, kernels and dtype that they were built for."""

    def __init__(
        self,
        settings: Settings,
        group: RankGroup,
        placement: RankPlacement | None = None,
        target: Self | None = None,
    ) -> None:
        """A worker gives the `placement` that it has applied to its process.

        For a draft model, `target` is the model that it drafts for.
        """
        # The small files come first, so that a mistake is refused before any weights load.
        checkpoint = open_served_checkpoint(settings)
        config = load_config(checkpoint, settings.model_impl)
        self.checkpoint = checkpoint
        self.config = config
        self.text_assets: TextAssets | None = None
        if target is None:
            check_combination(settings, config)
            # Rank 0 sends these to the routers, and the rank that samples needs them for grammars.
            # If the model pools, they tell every rank whether there are token types.
            if group.rank == 0 or group.is_sampler or config.pooling:
                self.text_assets = checkpoint.read_text_assets(config.vocab_size)
                check_tokenizer(checkpoint, self.text_assets)
                if group.rank == 0:  # No other rank loads the draft model.
                    check_draft_model(settings, checkpoint, config, self.text_assets)

        device = devices.select_device(settings)
        self._module_weights = checkpoint.open_module_weights(device)
        weights = checkpoint.open_weights(device)
        self.dtype = _choose_dtype(settings, config, weights)
        weights.expect_dtype(self.dtype)
        stored_quantization = checkpoint.read_quantization()
        if target is None:
            check_quantization(settings, stored_quantization)
        on_load = None if settings.quantization == "stored" else settings.quantization
        self._quantization = stored_quantization or on_load
        self._kv_cache_dtype = settings.kv_cache_dtype

        self.placement = placement or choose_placement(settings, device.type == "cpu")
        # A draft model shares the target's kernels, because two thread pools would fight for cores.
        self.kernels: Kernels = (
            target.kernels
            if target
            else select_kernels(settings, device, self.dtype, self.placement)
        )
        self.block_size = choose_block_size(settings, self.kernels)
        served_config = target.config if target else config
        self.max_seq_len: int = settings.max_seq_len or served_config.default_max_seq_len
        check_head_size(config.head_size)
        self._check_memory(settings, weights, group.world_size)

        layers = config.stage_layers(group.stage, group.num_stages)
        layers_elsewhere = set(range(config.num_layers)) - set(layers)
        self.adapters = None
        if settings.has_adapters:
            self.adapters = Adapters(settings, group, device, self.dtype, layers_elsewhere)
        cache_dtype = _CACHE_DTYPES.get(settings.kv_cache_dtype, self.dtype)
        self.kv_cache = KVCache(self.kernels, cache_dtype, self.block_size)
        self.parts = Parts(
            weights=weights,
            kernels=self.kernels,
            group=group,
            kv_cache=self.kv_cache,
            adapters=self.adapters,
            layers=layers,
            dtype=self.dtype,
            max_seq_len=self.max_seq_len,
            quantization=None if weights.is_quantized else self._quantization,
            is_compute_bound=config.needs_whole_prompts,
        )
        self.model: Model = import_named(config.model_class)(self.parts, config)
        self.pooling_head = None
        if config.pooling:
            self.pooling_head = PoolingHead(self.parts, config.pooling, self._module_weights)
        weights.check_all_used(layers_elsewhere, self.parts.ignored)
        # A draft model has a pool of its own, but uses the target's block tables.
        self.kv_cache.arrange(target.kv_cache.groups if target else self._cache_groups(settings))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def allocate_cache(self, num_blocks: int) -> None:
        """`num_blocks` is the size of the pool that the scheduler knows of."""
        self.kv_cache.allocate(num_blocks + NUM_EXTRA_BLOCKS)

    def load_draft(self, settings: Settings) -> "LoadedModel | None":
        """Loads this model's draft model, if there is one. One rank runs the whole of it."""
        if not settings.draft_model:
            return None
        draft_settings = replace(
            settings,
            model=settings.draft_model,
            revision=None,
            tokenizer=None,
            tokenizer_revision=None,
            model_impl="auto",
            lora_dir=None,
            lora_modules=None,
            dtype=self.dtype_name,
        )
        return LoadedModel(draft_settings, RankGroup(), self.placement, target=self)

    def _cache_groups(self, settings: Settings) -> list[CacheGroup]:
        if self.config.needs_whole_prompts:
            # An encoder caches nothing. Only the scheduler uses its blocks, which are a few bytes.
            return [FULL_ATTENTION]
        specs: Sequence[CacheSpec]
        if self.config.is_built_in:
            specs = self.config.cache_specs()
        else:
            # The ranks' shards may differ, so they count the layers as if all were of one size.
            layers = self.kv_cache.attention_specs.values()
            specs = [AttentionSpec(1, 1, layer.window) for layer in layers]
        # A draft model computes a sequence late and from its start, so no window frees its blocks.
        max_window = 0 if settings.draft_model else self.config.max_positions - 1
        itemsize = self.kv_cache.dtype.itemsize
        return choose_groups(specs, max_window, self.block_size, itemsize, self.parts.group.tp_size)

    def _check_memory(self, settings: Settings, weights: Weights, num_ranks: int) -> None:
        num_unpacked = self.config.num_unpacked_parameters
        unpacked_bytes = num_unpacked * self.kernels.activation_dtype.itemsize
        packed_bytes = self._estimate_bytes(weights, self.config.num_parameters - num_unpacked)
        if unpacked_bytes > packed_bytes:
            message = "most of the weights stay in torch: %d MiB on each rank, never quantized"
            log.warning(message, unpacked_bytes >> 20)
        free_bytes = devices.free_memory(settings, self.kernels.device)
        check_weights_fit(packed_bytes // num_ranks + unpacked_bytes, free_bytes)

    def _estimate_bytes(self, weights: Weights, num_parameters: int) -> int:
        """The memory that so many parameters take in the kernels' layout."""
        float_bytes = num_parameters * self.dtype.itemsize
        if weights.is_quantized:
            # The files may store their unquantized matrices in a wider type than ours.
            return min(weights.estimate_bytes(), float_bytes)
        if self._quantization == "int4":
            return int(num_parameters * _INT4_BYTES)
        return num_parameters if self._quantization else float_bytes

    def fingerprint_parts(self) -> dict[str, str]:
        """The workers' part of the fingerprint. It may have to read every byte of the weights."""
        # Only the values that the decoder uses count, but other code may use any key.
        used_values = {name: value for name, value in asdict(self.config).items() if value}
        config = used_values if self.config.is_built_in else self.checkpoint.read_config()
        parts = self._pooling_digests() if self.config.pooling else self.checkpoint.text_digests()
        if self.config.implementation == "transformers":
            parts["transformers version"] = version("transformers")
        return parts | {
            "model config": digest(config),
            "weights": self.parts.weights.digest(),
            "dtype": self.dtype_name,
            "quantization": self._quantization or "none",
            "kv_cache_dtype": self._kv_cache_dtype,
            "numerics version": str(NUMERICS_VERSION),
        }

    def _pooling_digests(self) -> dict[str, str]:
        assert self.text_assets is not None
        tokenizer = self.text_assets.tokenizer_json, self.text_assets.pooling.has_token_types
        module_digests = [weights.digest() for weights in self._module_weights.values()]
        return {
            "tokenizer": digest(tokenizer),
            "Dense modules": digest(module_digests),
            "max_seq_len": str(self.max_seq_len),  # Longer inputs may be truncated to it.
        }


def _choose_dtype(settings: Settings, config: ModelConfig, weights: Weights) -> torch.dtype:
    if settings.dtype != "auto":
        return _DTYPES[settings.dtype]
    dtype = _DTYPES.get(config.dtype or "") or weights.stored_dtype()
    return torch.bfloat16 if dtype == torch.float16 and config.overflows_float16 else dtype
