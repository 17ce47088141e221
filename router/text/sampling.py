"""Converts a request's SamplingParams into the two messages that the workers sample by."""

import hashlib
import random
from collections.abc import Iterable, Sequence

from nanoserve.common.api.sampling_params import SamplingParams, given_fields
from nanoserve.protos.worker_pb2 import LogitsProcessing, Sampling
from nanoserve.router.text.generation_config import GenerationConfig

# A lower temperature means greedy sampling. float32 cannot divide by much less, and the result
# would be the same anyway.
_MIN_TEMPERATURE = 1e-20
# A seed that we pick must survive JSON clients that read every number as a double.
_SEED_BITS = 53


def build_sampling(params: SamplingParams, vocab_size: int, seeds: random.Random) -> Sampling:
    """`params` must have the model's defaults filled in. A seed is picked if it has none."""
    given = given_fields(params)
    is_greedy = given["temperature"] < _MIN_TEMPERATURE
    return Sampling(
        temperature=0 if is_greedy else given["temperature"],
        top_p=given["top_p"],
        top_k=given["top_k"],
        min_p=given["min_p"],
        seed=given["seed"] if "seed" in given else seeds.getrandbits(_SEED_BITS),
        vocab_size=vocab_size,
    )


def build_logits_processing(
    params: SamplingParams,
    grammar: str,
    generation_config: GenerationConfig,
    banned_ngrams: Sequence[Sequence[int]],
    stop_token_ids: Iterable[int],
    tenant: str,
) -> LogitsProcessing | None:
    """Returns None if the logits need no processing, which is the workers' fast path.

    The answer may hold none of `banned_ngrams`, which can be single tokens too.
    """
    min_tokens = params.min_tokens
    min_length = 0
    if min_tokens is None and not grammar:
        # As in transformers, min_new_tokens overrides min_length.
        min_tokens = generation_config.min_new_tokens
        min_length = 0 if min_tokens else generation_config.min_length
    processing = LogitsProcessing(
        presence_penalty=params.presence_penalty or 0,
        frequency_penalty=params.frequency_penalty or 0,
        repetition_penalty=None if params.repetition_penalty == 1 else params.repetition_penalty,
        logit_bias=params.logit_bias,
        min_tokens=min_tokens or 0,
        min_length=min_length,
        grammar=grammar,
        bans=generation_config.bans(has_grammar=bool(grammar)),
    )
    for ngram in banned_ngrams:
        if len(ngram) == 1:
            processing.bans.token_ids.extend(ngram)
        else:
            processing.bans.answer_sequences.add(token_ids=ngram)
    if params.allowed_token_ids:
        processing.bans.allowed_token_ids.extend(params.allowed_token_ids)
    if not processing.ByteSize():
        return None
    processing.stop_token_ids.extend(sorted(stop_token_ids))
    processing.tenant = tenant
    processing.id = hashlib.sha256(processing.SerializeToString(deterministic=True)).digest()
    return processing
