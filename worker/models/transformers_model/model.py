"""The model that the runner calls."""

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.interface import Batch
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model import checks
from nanoserve.worker.models.transformers_model.attention import CachedAttention
from nanoserve.worker.models.transformers_model.attention_params import (
    check_masks,
    read_attention_params,
)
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
        self._model = skeleton.model
        self._body = skeleton.body
        self._vocab_size = config.vocab_size
        self._gathers_logits = parts.group.tp_rank == 0
        with refusing_failures(skeleton.architecture), torch.no_grad():
            load_weights(parts, config, skeleton)
            self._attention_layers = self._trace_and_check(parts)

    @property
    def vocabulary(self) -> "TransformersModel":
        return self

    def __call__(self, batch: Batch) -> Tensor:
        layers = iter(self._attention_layers)
        with running(batch, lambda call: next(layers)(call, batch)):
            return self._run_body(batch.token_ids.long(), batch.positions.long())

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Calls the whole model with its body cut out, so that it scales and caps as it does."""
        body_output = self._body_output_class(last_hidden_state=hidden[None])
        self._body.forward = lambda *_, **__: body_output
        try:
            with one_torch_thread():
                logits = self._run_whole(hidden.new_zeros(len(hidden), dtype=torch.long))
        finally:
            del self._body.forward
        return logits if self._gathers_logits else None

    def _run_body(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        output = self._body(
            input_ids=token_ids[None],
            position_ids=positions[None],
            # Without this, transformers would wait for the device to look for packed sequences.
            attention_mask=torch.ones_like(token_ids[None]),
            use_cache=False,
        )
        self._body_output_class = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _run_whole(self, token_ids: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=token_ids[None], use_cache=False).logits[0]
        # A model may cut off the padding of its vocabulary.
        missing = self._vocab_size - logits.shape[1]
        if missing and self._gathers_logits:
            logits = functional.pad(logits, (0, missing), value=-torch.inf)
        return logits.contiguous()

    def _trace_and_check(self, parts: Parts) -> list[CachedAttention]:
        """Finds the model's attention calls by running it, and checks what it does besides."""
        own_tokens = parts.shard(self._vocab_size).part
        probe = checks.make_probe(own_tokens, parts.kernels.device, parts.adapters is not None)
        hidden, calls = probe(lambda: self._run_body(probe.token_ids, probe.positions))
        if not calls:
            raise unsupported("it does not use transformers' attention interface")
        all_params = read_attention_params(calls, parts.max_seq_len)

        checks.check_tokens_stay_apart(probe, self._run_body)
        checks.check_positions_are_used(probe, self._run_body, parts.max_seq_len)
        logits = self.logits(hidden)
        if logits is not None:
            whole, whole_calls = probe(lambda: self._run_whole(probe.token_ids))
            check_masks(whole_calls, all_params)
            checks.check_same_logits(whole, logits)
        return [
            CachedAttention(parts, index, call, params)
            for index, (call, params) in enumerate(zip(calls, all_params, strict=True))
        ]
