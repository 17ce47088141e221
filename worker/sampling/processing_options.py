"""A LogitsProcessing message in the form that steps use. All of a call's sequences share one."""

from typing import NamedTuple

import numpy as np
import torch

from nanoserve.protos.worker_pb2 import LogitsProcessing
from nanoserve.worker.sampling.bans import TokenBans
from nanoserve.worker.sampling.bitmasks import bitmask_of
from nanoserve.worker.sampling.grammar_compiler import GrammarCompiler


class Penalties(NamedTuple):
    """A sequence's penalties. The defaults change nothing."""

    repetition: float = 1
    frequency: float = 0
    presence: float = 0


class ProcessingOptions:
    """Is built once for each message, so that no step reads a long list. It keeps no message."""

    def __init__(
        self, message: LogitsProcessing, compiler: GrammarCompiler, device: torch.device
    ) -> None:
        penalties = Penalties(
            repetition=message.repetition_penalty or 1,
            frequency=message.frequency_penalty,
            presence=message.presence_penalty,
        )
        self.penalties = None if penalties == Penalties() else penalties
        self.biased_token_ids = np.array(list(message.logit_bias.keys()), np.int64)
        self.biases = np.array(list(message.logit_bias.values()), np.float32)
        self.min_tokens = message.min_tokens
        self.min_length = message.min_length
        self.stop_token_ids = np.array(message.stop_token_ids, np.int64)
        self.stop_biases = np.full(len(self.stop_token_ids), -np.inf, np.float32)
        self.stop_bitmask = bitmask_of(message.stop_token_ids)
        self.bans = TokenBans(message.bans, device) if message.HasField("bans") else None
        self.needs_history = bool(self.penalties or (self.bans and self.bans.needs_history))

        grammar_text = message.grammar
        self.grammar = compiler.acquire(grammar_text, message.tenant) if grammar_text else None
