"""One rank's share of a model, on its device and kernels."""

from dataclasses import asdict, replace
from typing import Self

import torch

from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.interface import Heads, Kernels
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.device import devices
from nanoserve.worker.device.backends import select_kernels
from nanoserve.worker.device.memory import check_fit, choose_block_size
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import shard_heads
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.lora import Adapters
from nanoserve.worker.models.compatibility import check_combination
from nanoserve.worker.models.parts import Model, Parts
from nanoserve.worker.models.registry import import_named, load_config

# Raise this when a change alters the logits that the same files and settings give.
NUMERICS_VERSION = 2

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class LoadedModel:
    """A rank's layers, with the config, kernels and number types that they were built for."""

    def __init__(self, settings: Settings, group: RankGroup, target: Self | None = None) -> None:
        """`target` is the model that this one drafts for."""
        checkpoint = open_checkpoint(settings.model, settings.revision, settings.load_format)
        self.checkpoint = checkpoint
        self.config = config = load_config(checkpoint)
        # Rank 0 sends these to the routers, and the rank that samples needs them for grammars.
        self.text_assets: TextAssets | None = None
        if target is None:
            check_combination(settings, checkpoint, config)
            if group.rank == 0 or group.is_sampler:
                self.text_assets = checkpoint.read_text_assets(config.vocab_size)
        device = devices.select_device(settings)
        is_int8 = "int8" in (checkpoint.read_quantization(), settings.quantization)
        weights = checkpoint.open_weights(device)

        named = config.dtype if settings.dtype == "auto" else settings.dtype
        self.dtype = dtype = _DTYPES.get(named or "") or weights.stored_dtype()
        weights.expect_dtype(dtype)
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
            weight_bytes // (group.tp_size * group.num_stages),
            devices.free_memory(settings, device),
        )

        layers, folder = config.stage_layers(group.stage, group.num_stages), settings.lora_dir
        elsewhere = set(range(config.num_layers)) - set(layers)
        self.adapters = (
            Adapters(folder, settings, group, device, dtype, elsewhere) if folder else None
        )
        quantizes = is_int8 and not weights.is_quantized
        self.parts = Parts(
            weights, kernels, group, dtype, self.max_seq_len, self.adapters, quantizes, layers
        )
        self.model: Model = import_named(config.model_class)(self.parts, config)
        weights.check_all_used(elsewhere, self.parts.ignored)
        query, kv = shard_heads(config.num_heads, config.num_kv_heads, group.tp_rank, group.tp_size)
        self._heads = Heads(len(query.part), len(kv.part), config.head_size)
        self._is_int8 = is_int8
        self._kv_cache_dtype = settings.kv_cache_dtype

    def fingerprint_parts(self) -> dict[str, str]:
        """The workers' part of the fingerprint. It may have to read every byte of the weights."""
        # Only the values that the decoder uses count, but a plug-in may use any key.
        used_values = {name: value for name, value in asdict(self.config).items() if value}
        config = used_values if self.config.is_built_in else self.checkpoint.read_config()
        return self.checkpoint.text_digests() | {
            "model config": digest(config),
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
