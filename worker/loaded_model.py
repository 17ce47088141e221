"""One rank's share of a model, on its device and kernels."""

from dataclasses import replace
from typing import Self

import torch

from nanoserve.common.cluster.fingerprint import NUMERICS_VERSION, file_terms
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.interface import Heads, Kernels
from nanoserve.worker.device import devices
from nanoserve.worker.device.backends import select_kernels
from nanoserve.worker.device.memory import check_fit, choose_block_size
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import shard_heads
from nanoserve.worker.loading.compressed_config import read_group_sizes
from nanoserve.worker.loading.lora import Adapters
from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.loading.readers.compressed_tensors import CompressedWeights
from nanoserve.worker.loading.readers.safetensors_weights import (
    DummyWeights,
    StoredWeights,
    Weights,
)
from nanoserve.worker.loading.readers.unused_tensors import check_all_used
from nanoserve.worker.models.compatibility import check_combination
from nanoserve.worker.models.parts import Model, Parts
from nanoserve.worker.models.registry import import_named, load_config

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class LoadedModel:
    """A rank's layers, with the config, kernels and number types that they were built for."""

    def __init__(self, settings: Settings, group: RankGroup, target: Self | None = None) -> None:
        """`target` is the model that this one drafts for."""
        self.checkpoint = checkpoint = Checkpoint(settings.model, settings.revision)
        self.config = config = load_config(checkpoint)
        if target is None:
            check_combination(settings, checkpoint, config)
        device = devices.select_device(settings)
        group_sizes = read_group_sizes(checkpoint.read_json("config.json"))
        is_int8 = group_sizes is not None or settings.quantization == "int8"
        weights: Weights
        if settings.load_format == "dummy":
            weights = DummyWeights(device)
        elif group_sizes is None:
            weights = StoredWeights(checkpoint)
        else:
            weights = CompressedWeights(checkpoint, group_sizes)

        named = config.dtype if settings.dtype == "auto" else settings.dtype
        self.dtype = dtype = _DTYPES.get(named or "") or weights.stored_dtype()
        if isinstance(weights, StoredWeights):
            weights.loaded_as = dtype
        self.cache_dtype = torch.int8 if settings.kv_cache_dtype == "int8" else dtype
        # Two pools of threads would take the cores from each other.
        self.kernels: Kernels = (
            target.kernels if target else select_kernels(settings, device, dtype)
        )
        kernels = self.kernels
        self.block_size = choose_block_size(settings, kernels)
        self.max_seq_len: int = (
            settings.max_seq_len or (target.config if target else config).max_positions
        )
        # What torch computes between the kernels cannot be recorded.
        self.uses_kernels_alone = config.is_built_in and not config.experts
        weight_bytes = config.num_parameters * (1 if is_int8 else dtype.itemsize)
        check_fit(
            config,
            weight_bytes // (group.size * group.num_stages),
            devices.free_memory(settings, device),
        )

        layers, folder = config.stage_layers(group.stage, group.num_stages), settings.lora_dir
        elsewhere = set(range(config.num_layers)) - set(layers)
        self.adapters = (
            Adapters(folder, settings, group, device, dtype, elsewhere) if folder else None
        )
        quantizes = is_int8 and not isinstance(weights, CompressedWeights)
        self.parts = Parts(
            weights, kernels, group, dtype, self.max_seq_len, self.adapters, quantizes, layers
        )
        self.model: Model = import_named(config.model_class)(self.parts, config)
        if isinstance(weights, StoredWeights):
            check_all_used(weights, elsewhere, self.parts.ignored)
        query, kv = shard_heads(config.num_heads, config.num_kv_heads, group.rank, group.size)
        self._heads = Heads(len(query.part), len(kv.part), config.head_size)
        self._is_int8 = is_int8
        self._kv_cache_dtype = settings.kv_cache_dtype

    def terms(self) -> dict[str, str]:
        """The workers' part of the fingerprint. It may have to read every byte of the weights."""
        return file_terms(self.checkpoint, self.config) | {
            "weights": self.parts.weights.digest(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantization": "int8" if self._is_int8 else "none",
            "kv_cache_dtype": self._kv_cache_dtype,
            "numerics version": str(NUMERICS_VERSION),
        }

    @property
    def kv_bytes_per_token(self) -> int:
        layer_bytes = self.kernels.cache_bytes_per_token(self._heads, self.cache_dtype)
        return len(self.parts.layers) * layer_bytes

    def load_draft(self, settings: Settings) -> "LoadedModel | None":
        if not settings.draft_model:
            return None
        dtype = str(self.dtype).removeprefix("torch.")
        own = replace(
            settings, model=settings.draft_model, revision=None, lora_dir=None, dtype=dtype
        )
        return LoadedModel(own, RankGroup(), self)

    def allocate_cache(self, num_blocks: int) -> None:
        self.parts.caches.clear()  # the old and the new would not fit together
        shape = len(self.parts.layers), num_blocks * self.block_size
        self.parts.caches += self.kernels.new_cache(*shape, self._heads, self.cache_dtype)
