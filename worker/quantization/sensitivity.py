"""Measures what rounding to int8 does to a model's predictions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import Reason
from nanoserve.kernels.interface import Batch
from nanoserve.protos.worker_pb2 import Capabilities, Plan
from nanoserve.worker.device.devices import naming_lack_of_memory
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.decoder import Block, Decoder
from nanoserve.worker.step_inputs import StepInputs

WINDOW = 256  # tokens; each window of a text is read on its own
VOCABULARY = "vocabulary"  # the layer that is the embedding and the output together

# One layer's error would drown in the rounding of 16-bit activations, so it is scaled up.
_GAIN = 4


class Reader:
    """A built-in model on one rank, for a window at a time."""

    @naming_lack_of_memory()
    def __init__(self, settings: Settings) -> None:
        self.loaded = loaded = LoadedModel(settings, RankGroup())
        assert isinstance(loaded.model, Decoder)
        self.model = loaded.model
        self._blocks = range(-(-WINDOW // loaded.block_size))
        loaded.allocate_cache(len(self._blocks))
        limits = Capabilities(
            max_num_seqs=1,
            max_num_batched_tokens=WINDOW,
            max_seq_len=WINDOW,
            block_size=loaded.block_size,
        )
        self._inputs = StepInputs(limits, 0, loaded.kernels.device, 0)

    def batch(self, window: Sequence[int]) -> Batch:
        plan = Plan(
            table_slots=[0] * len(self._blocks),
            table_indices=self._blocks,
            table_block_ids=self._blocks,
            slots=[0],
            start_positions=[0],
            token_counts=[len(window)],
            should_sample=[False],
            token_ids=window,
        )
        return self._inputs.load(plan).batch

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
    num_tokens: int
    original_perplexity: float
    perplexity: float
    kl_divergence: float  # in nats a token
    top_1_agreement: float


@torch.inference_mode()
def compare(original: Reader, rounded: Reader, windows: Sequence[Sequence[int]]) -> Comparison:
    columns = []
    for window in windows:
        theirs, ours = (each.logprobs(window)[:-1] for each in (original, rounded))
        follows = torch.tensor(window[1:], device=ours.device)[:, None]
        losses = (-each.gather(1, follows)[:, 0] for each in (theirs, ours))
        agrees = theirs.argmax(1) == ours.argmax(1)
        columns.append(torch.stack([*losses, _divergence(theirs, ours), agrees]))
    table = torch.cat(columns, dim=1).double()
    means = table.mean(1)
    return Comparison(table.shape[1], *means[:2].exp().tolist(), *means[2:].tolist())


@torch.inference_mode()
def layer_harms(
    original: Reader, rounded: Reader, window: Sequence[int], layers: Collection[str]
) -> Iterator[tuple[str, float]]:
    """Each of `layers`, with the KL divergence that comes of rounding it alone."""
    model, expected, batch = original.model, original.logprobs(window), original.batch(window)

    def harm(logits: Tensor) -> float:
        return _divergence(expected, logits.log_softmax(1)).mean().item() / _GAIN**2

    def hidden(blocks: Sequence[Block], residual: Tensor, update: Tensor | None = None) -> Tensor:
        update = model.run(blocks, residual := residual.clone(), update, batch)
        return model.kernels.add_rms_norm(update, residual, model.norm)

    residual, update = model.vocabulary.embed(batch.token_ids), None
    if VOCABULARY in layers:
        embedded = residual.lerp(rounded.model.vocabulary.embed(batch.token_ids), _GAIN)
        last = hidden(model.blocks, embedded)
        yield VOCABULARY, harm(original.logits(last).lerp(rounded.logits(last), _GAIN))
    for index, (block, twin) in enumerate(zip(model.blocks, rounded.model.blocks, strict=True)):
        spoiled = rounded.model.run([twin], residual.clone(), update, batch)
        update = model.run([block], residual, update, batch)
        if block.name in layers and update is not None and spoiled is not None:
            last = hidden(model.blocks[index + 1 :], residual, update.lerp(spoiled, _GAIN))
            yield block.name, harm(original.logits(last))


def _divergence(expected: Tensor, found: Tensor) -> Tensor:
    return (expected.exp() * (expected - found)).nan_to_num(0).sum(1)
