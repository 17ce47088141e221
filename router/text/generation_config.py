"""A model's generation_config.json: each key is honoured as in transformers, or refused."""

import json
from dataclasses import replace
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams, set_fields
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Bans, TextAssets

_BUILT_IN = SamplingParams(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
_SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
# Ways of decoding that we lack, each with the value that turns it off. Null always does.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "force_words_ids": [],
    "watermarking_config": None,
}
_MAX_COUNT = 2**31 - 1


class GenerationConfig:
    """The model's sampling defaults, its ways to stop, and the tokens that it must not generate."""

    def __init__(
        self, assets: TextAssets, vocab_size: int, overrides: dict[str, Any], model_name: str
    ) -> None:
        raw = json.loads(assets.generation_config_json) | overrides
        self._vocab_size = vocab_size
        try:
            _check_supported(raw)
            self.defaults = _defaults(raw)
            self.eos_token_ids = sorted({*assets.eos_token_ids, *checks.eos_token_ids(raw)})
            self.stop_strings = SamplingParams(stop=raw.get("stop_strings")).stop or ()
            self._bans = self._read_bans(raw)
            self._min_length = _count(raw, "min_length")
            self._min_new_tokens = _count(raw, "min_new_tokens")
        except NanoserveError as error:
            message = f"model {quote(model_name)}: in its generation settings, {error}"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message) from None

    def bans(self, is_constrained: bool) -> Bans | None:
        """A grammar must be free to repeat itself, as JSON does."""
        bans = Bans()
        bans.CopyFrom(self._bans)
        if is_constrained:
            bans.ClearField("no_repeat_ngram_size")
        return bans if bans.ByteSize() else None

    def min_tokens(self, num_prompt_tokens: int) -> int:
        return self._min_new_tokens or max(self._min_length - num_prompt_tokens, 0)

    def _read_bans(self, raw: dict[str, Any]) -> Bans:
        bans = Bans(
            token_ids=self._known_ids(raw, "suppress_tokens"),
            first_token_ids=self._known_ids(raw, "begin_suppress_tokens"),
            no_repeat_ngram_size=_count(raw, "no_repeat_ngram_size"),
        )
        for entry in checks.items("bad_words_ids", raw.get("bad_words_ids")):
            word = checks.token_ids("each of bad_words_ids", entry)
            if not word or max(word) >= self._vocab_size:
                continue  # it can never be generated
            if len(word) > 1:
                bans.sequences.add(token_ids=word)
            elif word[0] not in self.eos_token_ids:
                bans.token_ids.append(word[0])
        return bans

    def _known_ids(self, raw: dict[str, Any], key: str) -> list[int]:
        return [each for each in checks.token_ids(key, raw.get(key)) if each < self._vocab_size]


def _check_supported(raw: dict[str, Any]) -> None:
    for key, neutral in _UNSUPPORTED.items():
        if raw.get(key) not in (None, neutral):
            way_out = f"""to go without, set override_generation_config to '{{"{key}": null}}'"""
            message = f"{key} {quote(raw[key])} is not supported; {way_out}"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)


def _count(raw: dict[str, Any], key: str) -> int:
    return checks.integer(key, raw.get(key), 0, _MAX_COUNT) or 0


def _defaults(raw: dict[str, Any]) -> SamplingParams:
    given: dict[str, Any] = {name: raw.get(name) for name in _SAMPLING_KEYS}
    if raw.get("do_sample") is False:
        given["temperature"] = 0
    return replace(_BUILT_IN, **set_fields(SamplingParams(**given)))
