"""The LoRA adapters that a rank holds, in slots that the scheduler assigns."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from nanoserve.common.config.adapter_files import AdapterFiles, adapter_fault
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.matrices import LORA_RANK_PADDING, LoraWeights
from nanoserve.protos.worker_pb2 import Admission, Variant
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.loading.lora_content import ReadAdapterPiece, pinned_content
from nanoserve.worker.loading.peft_format import LoraFactors, layer_key, read_adapter, weights_fault
from nanoserve.worker.loading.vocabulary_lora import BaseTable, EmbeddingLora, LmHeadLora

log = logging.getLogger(__name__)


class _Target(NamedTuple):
    """A projection that adapters may change, and this rank's shard of it."""

    weights: LoraWeights
    outputs: Shard
    inputs: Shard


class Adapters:
    """Allocates each projection's LoRA weights once, and loads adapters into their slots."""

    def __init__(
        self,
        settings: Settings,
        group: RankGroup,
        device: torch.device,
        dtype: torch.dtype,
        layers_elsewhere: set[int],
    ) -> None:
        """`layers_elsewhere` are those of the other pipeline stages."""
        self._files = AdapterFiles.of(settings)
        self._read_piece: ReadAdapterPiece | None = None
        self._group = group
        self._num_slots = settings.max_loras
        self._max_lora_rank = settings.max_lora_rank
        self._device = device
        self._dtype = dtype
        self._prefixes_elsewhere = tuple(f"layers.{layer}." for layer in layers_elsewhere)
        # By `layer_key`. A module that is stored fused, such as qkv_proj, has several targets.
        self._targets: defaultdict[str, list[_Target]] = defaultdict(list)
        self._modules: dict[str, str] = {}  # the full name for each `layer_key`
        self._unused: set[str] = set()  # see `allow_unused`
        self._loaded_digests: dict[int, str] = {}  # by adapter slot
        # The embedding and the LM head, by `layer_key`.
        self._tables: dict[str, BaseTable] = {}
        self._table_loras: dict[str, EmbeddingLora | LmHeadLora] = {}
        self.embedding: EmbeddingLora | None = None  # if this rank has one that takes adapters
        self.lm_head: LmHeadLora | None = None  # likewise

    def add_target(self, module: str, outputs: Shard, inputs: Shard) -> LoraWeights:
        """A linear layer calls this for each of its projections while the model is built."""
        key = layer_key(module)
        if self._modules.setdefault(key, module) != module:
            message = f"adapters are set, and several layers of this model end in {quote(key)}"
            raise NanoserveError(Reason.INVALID_SETTING, message)

        def allocate(shard: Shard) -> torch.Tensor:
            # On a CPU, memory that is never written costs nothing.
            shape = self._num_slots, _padded(self._max_lora_rank), _padded(len(shard.part))
            return torch.empty(shape, dtype=self._dtype, device=self._device)

        lora_ranks = torch.zeros(self._num_slots, dtype=torch.int32, device=self._device)
        weights = LoraWeights(allocate(inputs), allocate(outputs), lora_ranks, len(outputs.part))
        self._targets[key].append(_Target(weights, outputs, inputs))
        return weights

    def add_embedding(
        self, module: str, table: BaseTable, kernels: Kernels, scale: float
    ) -> EmbeddingLora:
        weights = self.add_target(module, table.hidden, table.tokens)
        self.embedding = EmbeddingLora(kernels, weights, table.tokens, scale)
        self._tables[layer_key(module)] = table
        self._table_loras[layer_key(module)] = self.embedding
        return self.embedding

    def add_lm_head(self, module: str, table: BaseTable, kernels: Kernels) -> LmHeadLora:
        self.lm_head = LmHeadLora(kernels, self.add_target(module, table.tokens, table.hidden))
        self._tables[layer_key(module)] = table
        self._table_loras[layer_key(module)] = self.lm_head
        return self.lm_head

    def allow_unused(self, *modules: str) -> None:
        """Accepts adapters for modules that checkpoints hold, and that this rank never runs."""
        self._unused.update(map(layer_key, modules))

    def start_epoch(self, read_piece: ReadAdapterPiece | None) -> None:
        """Empties the slots. `read_piece` is the epoch's way to adapters that were replaced.

        Loading is a collective, and a restarted rank has no adapters, so every rank must reload.
        """
        self._loaded_digests.clear()
        self._read_piece = read_piece

    def provide(self, admissions: Iterable[Admission]) -> dict[int, str]:
        """Loads the adapters that these sequences need.

        Returns an error message for each sequence whose adapter failed, by the sequence's slot.
        """
        with_adapters = [admission for admission in admissions if admission.variant.adapter]
        variants = {admission.adapter_slot: admission.variant for admission in with_adapters}
        failures = {}
        for adapter_slot, variant in variants.items():
            if self._loaded_digests.get(adapter_slot) == variant.adapter_digest:
                continue
            if failure := self._load_on_all_ranks(adapter_slot, variant):
                failures[adapter_slot] = failure
        return {
            admission.slot: failures[admission.adapter_slot]
            for admission in with_adapters
            if admission.adapter_slot in failures
        }

    def _load_on_all_ranks(self, adapter_slot: int, variant: Variant) -> str | None:
        """Returns an error message if any rank failed, so that all the ranks agree."""
        failure = None
        try:
            self._write(adapter_slot, self._read(variant))
        except NanoserveError as error:
            failure = error.message
            log.warning("%s", failure)
        if self._group.any_rank(failure is not None, self._device):
            self._loaded_digests.pop(adapter_slot, None)
            elsewhere = adapter_fault(variant.adapter, "a rank cannot load it; its log says why")
            return failure or elsewhere.message
        self._loaded_digests[adapter_slot] = variant.adapter_digest
        return None

    def _read(self, variant: Variant) -> dict[str, LoraFactors]:
        try:
            config, weights, _ = pinned_content(variant, self._files, self._read_piece)
        except MemoryError as error:
            raise adapter_fault(variant.adapter, "its files do not fit into memory") from error
        try:
            # People cut the tables out of an adapter, for engines that do not take them.
            expected = [module for module in self._targets if module not in self._tables]
            adapter = read_adapter(config, weights, expected)
            for module, saved in adapter.saved_weights.items():
                if module not in self._unused:
                    self._check_unchanged(variant.adapter, module, saved)
            for module, factors in adapter.factors.items():
                if module not in self._unused and not module.startswith(self._prefixes_elsewhere):
                    self._check(module, factors)
        except Exception as error:  # whatever the files hold, only their own requests may fail
            raise adapter_fault(variant.adapter, first_line(error)) from error
        return adapter.factors

    def _check_unchanged(self, adapter: str, module: str, saved: torch.Tensor) -> None:
        def fault(problem: str) -> NanoserveError:
            return weights_fault(f"{problem}; if this is its base model, merge the adapter into it")

        table = self._tables.get(module)
        if table is None:
            raise fault(f"it replaces the whole weight of {quote(module)}")
        copy = f"its copy of {quote(module)}"
        shape = [table.tokens.total, table.hidden.total]
        if list(saved.shape) != shape:
            raise fault(f"{copy} is {list(saved.shape)}, and this model's is {shape}")
        token_id, tolerance = table.compare(saved)
        if token_id is not None:
            raise fault(f"{copy} differs from this model's, as in token {token_id:,}")
        if tolerance:
            log.warning(
                "adapter %s: %s is dropped, because it is within %.0f%% of this model's quantized "
                "table; if that copy was trained, merge the adapter into its base model",
                *(quote(adapter), copy, 100 * tolerance),
            )

    def _check(self, module: str, factors: LoraFactors) -> None:
        name = quote(module)
        if module not in self._targets:
            raise weights_fault(f"{name} is not a layer of this model that takes adapters")
        target = self._targets[module][0]
        expected = [target.outputs.total, target.inputs.total]
        found = [len(factors.up), factors.down.shape[1]]
        if found != expected:
            raise weights_fault(f"{name} is for a weight of {found}; this model's is {expected}")
        if factors.lora_rank > self._max_lora_rank:
            limit = f"max_lora_rank is {self._max_lora_rank}"
            raise weights_fault(f"its rank is {factors.lora_rank}, and {limit}")

    def _write(self, adapter_slot: int, adapter: dict[str, LoraFactors]) -> None:
        for module, lora in self._table_loras.items():
            lora.is_targeted |= module in adapter
        for module, targets in self._targets.items():
            factors = adapter.get(module)
            for weights, outputs, inputs in targets:
                if factors is None:
                    weights.lora_ranks[adapter_slot] = 0
                    continue
                weights.lora_ranks[adapter_slot] = factors.lora_rank
                down = factors.down[:, inputs.part.start : inputs.part.stop]
                up = factors.up[outputs.part.start : outputs.part.stop]
                _copy_padded(weights.down[adapter_slot], down)
                _copy_padded(weights.up[adapter_slot], up.T)


def _copy_padded(slot: torch.Tensor, factor: torch.Tensor) -> None:
    """`factor` is [LoRA rank, features]. The kernels read its padding too, which must be zero."""
    slot[: _padded(len(factor))] = 0
    slot[: len(factor), : factor.shape[1]] = factor


def _padded(size: int) -> int:
    return (size + LORA_RANK_PADDING - 1) // LORA_RANK_PADDING * LORA_RANK_PADDING
