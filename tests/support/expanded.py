"""Compares a quantized model with the float model that has the same values."""

from unittest.mock import patch

from nanoserve.kernels.quantized import dequantize
from nanoserve.worker.models.parts import Parts
from tests.support.local import all_logits


def logits_with_expanded_weights(model, token_ids):
    """Expands each matrix after it is read. No activation is then rounded, so results are exact."""
    pack = Parts.pack

    def expand_and_pack(parts, weight, *arguments, **options):
        return pack(parts, dequantize(weight), *arguments, **options)

    with patch.object(Parts, "pack", expand_and_pack):
        return all_logits(model, token_ids, dtype="float32")


def distance(first, second):
    """The median passes over the few tokens that rounding sends to another expert."""
    return (first.log_softmax(1) - second.log_softmax(1)).abs().mean(1).median()
