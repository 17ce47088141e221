"""Measures what quantization does to a model's predictions."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from nanoserve.common.cluster.cache_groups import pool_size
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import Reason
from nanoserve.kernels.batch import Batch
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker.cache_tables import plan_lone_prompt
from nanoserve.worker.device.devices import reporting_out_of_memory
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.decoder import Decoder, Sublayer
from nanoserve.worker.quantization.matrices import VOCABULARY
from nanoserve.worker.step_inputs import StepInputs

WINDOW = 256  # a text is evaluated in windows of this many tokens, each on its own

# One layer's error would be lost in the rounding of 16-bit activations. So it is multiplied by
# this, and the KL divergence, which grows with the error's square, is scaled back.
_ERROR_GAIN = 4


class Evaluator:
    """Runs a model on one rank, over one window of text at a time."""

    @reporting_out_of_memory()
    def __init__(self, settings: Settings) -> None:
        loaded = LoadedModel(settings, RankGroup())
        self.settings = settings
        self.loaded = loaded
        self.model = loaded.model
        self._limits = Capabilities(
            max_num_seqs=1,
            max_num_batched_tokens=WINDOW,
            max_seq_len=WINDOW,
            block_size=loaded.block_size,
            cache_groups=loaded.kv_cache.groups,
        )
        num_blocks = pool_size(self._limits, math.ceil(WINDOW / loaded.block_size))
        loaded.allocate_cache(num_blocks)
        self._inputs = StepInputs(self._limits, num_blocks, loaded.kernels.device, 0)

    @property
    def decoder(self) -> Decoder:
        """Only the native decoder can run one sublayer at a time."""
        assert isinstance(self.model, Decoder)
        return self.model

    def open_copy(self, folder: Path) -> "Evaluator":
        """Loads a quantized copy of this model, with the same settings."""
        return Evaluator(replace(self.settings, model=str(folder), revision=None))

    def batch(self, window: Sequence[int]) -> Batch:
        return self._inputs.load(plan_lone_prompt(self._limits, window)).batch

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.vocabulary.logits(hidden)
        assert logits is not None
        return logits.float()

    def logprobs(self, window: Sequence[int]) -> Tensor:
        logprobs = self.logits(self.model(self.batch(window))).log_softmax(1)
        if logprobs.isnan().any():
            problem = "its logits are not finite, so its weights may be damaged"
            raise self.loaded.checkpoint.files.fault(problem, Reason.BAD_CHECKPOINT)
        return logprobs


@dataclass(frozen=True)
class Comparison:
    """How a quantized model's predictions differ from the original's."""

    num_tokens: int
    original_perplexity: float
    perplexity: float
    kl_divergence: float  # in nats per token
    top_1_agreement: float


@torch.inference_mode()
def compare(
    original: Evaluator, quantized: Evaluator, windows: Sequence[Sequence[int]]
) -> Comparison:
    measures = []  # for each window, [4, tokens]
    for window in windows:
        expected = original.logprobs(window)[:-1]
        found = quantized.logprobs(window)[:-1]
        next_ids = torch.tensor(window[1:], device=found.device)[:, None]
        original_loss = -expected.gather(1, next_ids)[:, 0]
        loss = -found.gather(1, next_ids)[:, 0]
        agrees = expected.argmax(1) == found.argmax(1)
        measures.append(torch.stack([original_loss, loss, _kl_divergence(expected, found), agrees]))
    table = torch.cat(measures, dim=1).double()
    original_loss, loss, kl_divergence, agreement = table.mean(1)
    return Comparison(
        num_tokens=table.shape[1],
        original_perplexity=original_loss.exp().item(),
        perplexity=loss.exp().item(),
        kl_divergence=kl_divergence.item(),
        top_1_agreement=agreement.item(),
    )


@torch.inference_mode()
def layer_divergences(
    original: Evaluator, quantized: Evaluator, window: Sequence[int], layers: Collection[str]
) -> Iterator[tuple[str, float]]:
    """Yields each of `layers`, with the KL divergence that quantizing it alone would cause."""
    model = original.decoder
    expected = original.logprobs(window)
    batch = original.batch(window)

    def divergence(logits: Tensor) -> float:
        return _kl_divergence(expected, logits.log_softmax(1)).mean().item() / _ERROR_GAIN**2

    def finish(rest: Sequence[Sublayer], residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Runs the rest of the original model on a copy, and returns the final hidden states."""
        residual = residual.clone()
        update = model.run(rest, residual, update, batch)
        return model.add_and_norm(update, residual, model.norm)

    # a.lerp(b, gain) is the exact value a, plus the quantization error b - a times the gain.
    residual = model.vocabulary.embed(batch.token_ids)
    if VOCABULARY in layers:
        embedded = residual.lerp(quantized.decoder.vocabulary.embed(batch.token_ids), _ERROR_GAIN)
        hidden = finish(model.sublayers, embedded)
        logits = original.logits(hidden).lerp(quantized.logits(hidden), _ERROR_GAIN)
        yield VOCABULARY, divergence(logits)
    update = None
    for index, sublayer in enumerate(model.sublayers):
        twin = quantized.decoder.sublayers[index]
        quantized_update = quantized.decoder.run([twin], residual.clone(), update, batch)
        update = model.run([sublayer], residual, update, batch)
        if sublayer.name in layers and update is not None and quantized_update is not None:
            amplified = update.lerp(quantized_update, _ERROR_GAIN)
            hidden = finish(model.sublayers[index + 1 :], residual, amplified)
            yield sublayer.name, divergence(original.logits(hidden))


def _kl_divergence(expected: Tensor, found: Tensor) -> Tensor:
    """For each row of two tensors of logprobs."""
    return (expected.exp() * (expected - found)).nan_to_num(0).sum(1)
