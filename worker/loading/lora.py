"""The LoRA adapters that a rank holds, in slots that the scheduler assigns."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import torch

from nanoserve.common.config.adapter_files import AdapterFiles, adapter_fault
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.kernels.interface import LORA_RANK_PADDING, LoraWeights
from nanoserve.protos.worker_pb2 import Admission, Variant
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.loading.peft_format import Factors, layer_key, read_adapter, weights_fault

log = logging.getLogger(__name__)


class Adapters:
    def __init__(
        self,
        folder: str,
        settings: Settings,
        group: RankGroup,
        device: torch.device,
        dtype: torch.dtype,
        layers_elsewhere: set[int],
    ) -> None:
        self._files, self._group = AdapterFiles(folder), group
        self._num_slots, self._max_rank = settings.max_loras, settings.max_lora_rank
        self._device, self._dtype = device, dtype
        self._others_prefixes = tuple(f"layers.{layer}." for layer in layers_elsewhere)
        # By layer key. One that is stored fused has several.
        self._targets: defaultdict[str, list[tuple[LoraWeights, Shard, Shard]]] = defaultdict(list)
        self.forget()

    def forget(self) -> None:
        """Ranks must agree on what needs loading, and a new epoch may have a new rank."""
        self._digests: dict[int, str] = {}  # by slot

    def add_target(self, module: str, outputs: Shard, inputs: Shard) -> LoraWeights:
        def empty(size: int) -> torch.Tensor:  # on a CPU, only what is written costs memory
            shape = self._num_slots, _padded(self._max_rank), _padded(size)
            return torch.empty(shape, dtype=self._dtype, device=self._device)

        ranks = torch.zeros(self._num_slots, dtype=torch.int32, device=self._device)
        width = len(outputs.part)
        low_rank = LoraWeights(empty(len(inputs.part)), empty(width), ranks, width)
        self._targets[layer_key(module)].append((low_rank, outputs, inputs))
        return low_rank

    def provide(self, admissions: Iterable[Admission]) -> dict[int, str]:
        """Loads what these need. Returns why, for each sequence's slot whose adapter failed."""
        admissions = [each for each in admissions if each.variant.adapter]
        causes = {}
        for slot, variant in {each.adapter_slot: each.variant for each in admissions}.items():
            if self._digests.get(slot) != variant.adapter_digest:
                causes[slot] = self._load_on_all_ranks(slot, variant)
        return {a.slot: causes[a.adapter_slot] for a in admissions if causes.get(a.adapter_slot)}

    def _load_on_all_ranks(self, slot: int, variant: Variant) -> str:
        cause = ""
        try:
            self._write(slot, self._read(variant))
        except NanoserveError as error:
            log.warning("%s", cause := error.message)
        if self._group.any_rank(bool(cause), self._device):
            self._digests.pop(slot, None)
            return (
                cause
                or adapter_fault(variant.adapter, "a rank cannot load it; its log says why").message
            )
        self._digests[slot] = variant.adapter_digest
        return ""

    def _read(self, variant: Variant) -> dict[str, Factors]:
        try:
            config, weights, digest = self._files.read(variant.adapter)
        except MemoryError as error:
            raise adapter_fault(variant.adapter, "its files do not fit into memory") from error
        try:
            if digest != variant.adapter_digest:
                message = "its files have changed since the request began, or differ between hosts"
                raise NanoserveError(Reason.BAD_ADAPTER, message)
            factors = read_adapter(config, weights, self._targets)
            for module, pair in factors.items():
                if not module.startswith(self._others_prefixes):
                    self._check(module, pair)
        except Exception as error:  # whatever the files hold, only their own requests may fail
            raise adapter_fault(variant.adapter, first_line(error)) from error
        return factors

    def _check(self, module: str, pair: Factors) -> None:
        if module not in self._targets:
            raise weights_fault(f"{quote(module)} is not a layer of this model that takes adapters")
        _, outputs, inputs = self._targets[module][0]
        if (found := [len(pair.up), pair.down.shape[1]]) != (own := [outputs.total, inputs.total]):
            raise weights_fault(
                f"{quote(module)} is for a weight of {found}; this model's is {own}"
            )
        if (rank := len(pair.down)) > self._max_rank:
            raise weights_fault(f"its rank is {rank}, and max_lora_rank is {self._max_rank}")

    def _write(self, slot: int, factors: dict[str, Factors]) -> None:
        for module, targets in self._targets.items():
            for low_rank, outputs, inputs in targets:
                rank = len(pair.down) if (pair := factors.get(module)) else 0
                low_rank.lora_ranks[slot] = rank
                if pair:
                    _fill(low_rank.down[slot], pair.down[:, inputs.part.start : inputs.part.stop])
                    _fill(low_rank.up[slot], pair.up[outputs.part.start : outputs.part.stop].T)


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    target[: _padded(len(source))] = 0
    target[: len(source), : source.shape[1]] = source


def _padded(size: int) -> int:
    return -(-size // LORA_RANK_PADDING) * LORA_RANK_PADDING
