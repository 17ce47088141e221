"""Makes logits of final hidden states, in whatever way the model does."""

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.models.transformers_model.skeleton import Skeleton
from nanoserve.worker.models.transformers_model.step import sampled_adapter_slots


class LmHead:
    """All that a model does after its body, such as scaling, multiplying and capping.

    That code lies in the model's `forward`, so the model is called with its body cut out.
    """

    def __init__(
        self, skeleton: Skeleton, body_output_class: type, vocab_size: int, gathers_logits: bool
    ) -> None:
        self._model = skeleton.model
        self._body = skeleton.body
        self._body_output_class = body_output_class
        self._vocab_size = vocab_size
        self._gathers_logits = gathers_logits

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor | None:
        """Returns [tokens, vocabulary] on the rank that samples, and None on the others."""
        body_output = self._body_output_class(last_hidden_state=hidden[None])
        self._body.forward = lambda *_, **__: body_output
        token = sampled_adapter_slots.set(adapter_slots)
        try:
            with one_torch_thread():
                logits = self.run_whole_model(hidden.new_zeros(len(hidden), dtype=torch.long))
        finally:
            del self._body.forward
            sampled_adapter_slots.reset(token)
        return logits if self._gathers_logits else None

    def run_whole_model(self, token_ids: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=token_ids[None], use_cache=False).logits[0]
        # A model may cut off the padding of its vocabulary.
        if missing := self._vocab_size - logits.shape[1]:
            logits = functional.pad(logits, (0, missing), value=-torch.inf)
        return logits.contiguous()
