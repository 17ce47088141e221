"""The model that the runner calls."""

from typing import Any

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model import checks
from nanoserve.worker.models.transformers_model.attention import CachedAttention
from nanoserve.worker.models.transformers_model.attention_params import (
    check_masks,
    read_attention_params,
)
from nanoserve.worker.models.transformers_model.lm_head import LmHead
from nanoserve.worker.models.transformers_model.loading import load_weights
from nanoserve.worker.models.transformers_model.skeleton import (
    Skeleton,
    refusing_failures,
    unsupported,
)
from nanoserve.worker.models.transformers_model.step import running


class TransformersModel:
    """Runs one of transformers' models in two parts, because only a few tokens need logits."""

    def __init__(self, parts: Parts, config: ModelConfig) -> None:
        skeleton = Skeleton(config.extra, parts.kernels.activation_dtype)
        self._body = skeleton.body
        own_tokens = parts.shard(config.vocab_size).part
        probe = checks.make_probe(own_tokens, parts.kernels.device, parts.adapters is not None)
        with refusing_failures(skeleton.architecture), torch.no_grad():
            load_weights(parts, config, skeleton)

            # Only a run shows which attention calls the model makes.
            with probe.running() as calls:
                output = self._call_body(probe.token_ids, probe.positions)
            if not calls:
                raise unsupported("it does not use transformers' attention interface")
            all_params = read_attention_params(calls, parts.max_seq_len)
            gathers_logits = parts.group.tp_rank == 0
            self.vocabulary = LmHead(skeleton, type(output), config.vocab_size, gathers_logits)

            checks.check_tokens_stay_apart(probe, self._run_body)
            checks.check_positions_are_used(probe, self._run_body, parts.max_seq_len)
            logits = self.vocabulary.logits(output.last_hidden_state[0])
            if logits is not None:
                whole, whole_calls = probe(lambda: self.vocabulary.run_whole_model(probe.token_ids))
                check_masks(whole_calls, all_params)
                checks.check_same_logits(whole, logits)

            self._attention_layers = [
                CachedAttention(parts, index, call, params)
                for index, (call, params) in enumerate(zip(calls, all_params, strict=True))
            ]

    def __call__(self, batch: Batch) -> Tensor:
        layers = iter(self._attention_layers)
        with running(batch, lambda call: next(layers)(call, batch)):
            return self._run_body(batch.token_ids.long(), batch.positions.long())

    def _run_body(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        hidden: Tensor = self._call_body(token_ids, positions).last_hidden_state[0]
        return hidden

    def _call_body(self, token_ids: Tensor, positions: Tensor) -> Any:
        return self._body(
            input_ids=token_ids[None],
            position_ids=positions[None],
            # Without this, transformers would wait for the device to look for packed sequences.
            attention_mask=torch.ones_like(token_ids[None]),
            use_cache=False,
        )
