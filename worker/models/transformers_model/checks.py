"""Runs a loaded model on a few tokens, and refuses it if batching would change its answers.

A step holds tokens of many sequences, from any positions. That is right only if tokens meet
nowhere but in attention, and the model takes their positions from `position_ids` alone. To show
both, the runs here replace attention with a function of each token by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.worker.models.transformers_model.skeleton import unsupported
from nanoserve.worker.models.transformers_model.step import AttentionCall, running

_NUM_TOKENS = 11  # A prime, so that no other dimension is mistaken for it.
_BANNED = torch.finfo(torch.float16).min

# It takes token ids and positions, which are [tokens], and returns [tokens, features].
Run = Callable[[Tensor, Tensor], Tensor]


class Probe:
    """Runs parts of one model without a KV cache."""

    def __init__(self, token_ids: Tensor, has_adapters: bool) -> None:
        self.token_ids = token_ids
        self.positions = torch.arange(len(token_ids), device=token_ids.device)
        unused = token_ids[:0].int()
        self._batch = Batch(
            token_ids=token_ids.int(),
            positions=self.positions.int(),
            rope_rows=unused,
            adapter_slots=torch.full_like(token_ids, -1, dtype=torch.int32),
            slot_mapping=unused,
            query_starts=unused,
            seq_lens=unused,
            table_rows=unused,
            block_tables=unused,
            block_size=0,
            max_query_len=len(token_ids),
            has_adapters=has_adapters,
        )

    def __call__(self, run: Callable[[], Tensor]) -> tuple[Tensor, list[AttentionCall]]:
        """Returns the result of `run`, and the attention calls that it made."""
        with self.running() as calls:
            return run().clone(), calls

    @contextmanager
    def running(self) -> Iterator[list[AttentionCall]]:
        """Collects the attention calls that are made inside the `with` block."""
        calls: list[AttentionCall] = []

        def attend(call: AttentionCall) -> Tensor:
            calls.append(call)
            return _attend_to_itself(call, len(self.token_ids))

        with running(self._batch, attend):
            yield calls


def make_probe(vocabulary: range, device: torch.device, has_adapters: bool) -> Probe:
    """`vocabulary` is this rank's shard, because the ranks are not connected yet."""
    # Both ends of a vocabulary hold special tokens, which a model may treat in its own way.
    middle = vocabulary.start + len(vocabulary) // 2
    token_ids = (middle + torch.arange(_NUM_TOKENS, device=device)).clamp(max=vocabulary.stop - 1)
    return Probe(token_ids, has_adapters)


def check_tokens_stay_apart(probe: Probe, run_body: Run) -> None:
    """Swaps the tokens around the middle one. Shapes stay the same, and so must its result."""
    middle = _NUM_TOKENS // 2
    first, _ = probe(lambda: run_body(probe.token_ids, probe.positions))
    second, _ = probe(lambda: run_body(probe.token_ids.flip(0), probe.positions))
    if not _is_close(first[middle], second[middle]):
        raise unsupported("it mixes tokens outside attention")


def check_positions_are_used(probe: Probe, run_body: Run, max_seq_len: int) -> None:
    """Equal tokens at the same position must give equal queries, wherever they are in a batch."""
    token_ids = probe.token_ids[:1].repeat(_NUM_TOKENS)
    positions = torch.full_like(token_ids, max_seq_len - 1)
    _, calls = probe(lambda: run_body(token_ids, positions))
    for call in calls:
        for heads in call.query, call.key:
            if not _is_close(heads[:, :, 0], heads[:, :, -1]):
                raise unsupported("it counts positions itself, and does not use position_ids")


def check_same_logits(whole: Tensor, ours: Tensor) -> None:
    """`whole` is from one call of the model with token ids alone, as its users make it."""
    if not _is_close(whole, ours):
        raise unsupported("it gives other logits when it is given positions and run in two parts")


def _attend_to_itself(call: AttentionCall, num_tokens: int) -> Tensor:
    """Returns each token's own value, changed by its query and key, so that they all matter."""
    query, key, value = call.query, call.key, call.value
    if any(each.dim() != 4 or each.shape[::2] != (1, num_tokens) for each in (query, key, value)):
        raise unsupported(f"{type(call.module).__name__} attends to more than the step's tokens")
    queries_per_kv_head, rest = divmod(query.shape[1], key.shape[1])
    if rest or key.shape[1] != value.shape[1]:
        raise unsupported(f"the heads of {type(call.module).__name__} do not form equal groups")
    key = key.repeat_interleave(queries_per_kv_head, dim=1)
    value = value.repeat_interleave(queries_per_kv_head, dim=1)
    # A sum over the head, unlike a product of query and key, changes with their rotation.
    factor = 1 + torch.tanh(query.mean(3, keepdim=True) + key.mean(3, keepdim=True))
    return (value * factor).transpose(1, 2).contiguous().to(query.dtype)


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Allows for torch's rounding, which may depend on a row's place in its tensor."""
    tolerance = 1e-4 if first.dtype == torch.float32 else 5e-2
    if first.isnan().any() or second.isnan().any():
        raise unsupported("it computes NaN, perhaps because its values overflow dtype")
    # A model bans a token with a huge negative logit, beside which any error would look small.
    first, second = (each.float().masked_fill(each <= _BANNED, 0) for each in (first, second))
    return first.shape == second.shape and bool((first - second).norm() <= tolerance * first.norm())
