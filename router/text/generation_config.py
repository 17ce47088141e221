"""Reads a model's generation_config.json. Each key is honoured as in transformers, or refused."""

import json
from dataclasses import replace
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams, given_fields
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Bans, TextAssets

_BUILT_IN_DEFAULTS = SamplingParams(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
_SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
# These overrides leave a model with the built-in defaults.
NEUTRAL_SAMPLING: dict[str, Any] = dict.fromkeys([*_SAMPLING_KEYS, "do_sample"])
# These ways of decoding are not supported. Each is accepted only as null, or with the value here,
# which turns it off.
_UNSUPPORTED_KEYS: dict[str, object] = {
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
        merged = json.loads(assets.generation_config_json) | overrides
        config = json.loads(json.dumps(merged), parse_float=_parse_number)
        self._vocab_size = vocab_size
        try:
            _check_supported(config)
            self.defaults = _read_defaults(config)
            self.eos_token_ids = sorted({*assets.eos_token_ids, *checks.eos_token_ids(config)})
            # SamplingParams checks the strings, as it does a request's.
            self.stop_strings = SamplingParams(stop=config.get("stop_strings")).stop or ()
            self._bans = self._read_bans(config)
            self.min_length = _read_count(config, "min_length")  # this counts the prompt too
            self.min_new_tokens = _read_count(config, "min_new_tokens")
        except NanoserveError as error:
            message = f"model {quote(model_name)}: in its generation settings, {error}"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message) from None

    def bans(self, has_grammar: bool) -> Bans | None:
        """Returns what a request must not generate, or None if nothing is banned."""
        bans = Bans()
        bans.CopyFrom(self._bans)
        if has_grammar:
            # A grammar may require repetition, as JSON does.
            bans.ClearField("no_repeat_ngram_size")
        return bans if bans.ByteSize() else None

    def _read_bans(self, config: dict[str, Any]) -> Bans:
        bans = Bans(
            token_ids=self._read_ids_in_vocabulary(config, "suppress_tokens"),
            first_token_ids=self._read_ids_in_vocabulary(config, "begin_suppress_tokens"),
            no_repeat_ngram_size=_read_count(config, "no_repeat_ngram_size"),
        )
        for entry in checks.items("bad_words_ids", config.get("bad_words_ids")):
            word = checks.token_ids("each of bad_words_ids", entry)
            if not word or max(word) >= self._vocab_size:
                continue  # it can never be generated
            if len(word) > 1:
                bans.sequences.add(token_ids=word)
            elif word[0] not in self.eos_token_ids:
                bans.token_ids.append(word[0])
        return bans

    def _read_ids_in_vocabulary(self, config: dict[str, Any], key: str) -> list[int]:
        token_ids = checks.token_ids(key, config.get(key))
        return [token_id for token_id in token_ids if token_id < self._vocab_size]


def _parse_number(text: str) -> float:
    """Some programs write every number as a float, as in `"top_k": 40.0`."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _check_supported(config: dict[str, Any]) -> None:
    for key, off_value in _UNSUPPORTED_KEYS.items():
        if config.get(key) not in (None, off_value):
            advice = f"""to go without, set override_generation_config to '{{"{key}": null}}'"""
            message = f"{key} {quote(config[key])} is not supported; {advice}"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)


def _read_count(config: dict[str, Any], key: str) -> int:
    return checks.integer(key, config.get(key), 0, _MAX_COUNT) or 0


def _read_defaults(config: dict[str, Any]) -> SamplingParams:
    given: dict[str, Any] = {name: config.get(name) for name in _SAMPLING_KEYS}
    if config.get("do_sample") is False:
        given["temperature"] = 0
    return replace(_BUILT_IN_DEFAULTS, **given_fields(SamplingParams(**given)))
