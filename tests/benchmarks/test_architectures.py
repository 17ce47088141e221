"""The sweep over architectures must notice a wrong model, and survive a broken one."""

import os
import shutil
import time

import pytest

from benchmarks.sweep import isolation
from benchmarks.sweep.checkpoints import Architecture, save_small_checkpoint
from benchmarks.sweep.isolation import ChildFailure, call_isolated
from benchmarks.sweep.oracle import run_oracle
from benchmarks.sweep.small_configs import small_config
from benchmarks.sweep.verdicts import Outcome, judge
from tests.support.checkpoints import edit_json


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save_small_checkpoint(Architecture("mixtral"), folder, sliding_window=12)
    return folder, run_oracle(Architecture("mixtral"), folder)


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, Outcome.EQUAL),
        ({"sliding_window": 13}, Outcome.DIFFERS),
        ({"num_experts_per_tok": 3}, Outcome.DIFFERS),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 9e5}}, Outcome.DIFFERS),
        ({"hidden_size": 32}, Outcome.REFUSED),
    ],
)
def test_a_small_change_to_the_model_changes_the_verdict(mixtral, tmp_path, changes, outcome):
    source, expected = mixtral
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert judge(folder, expected, {}).outcome == outcome


def test_the_last_token_of_the_cached_prompt_is_compared(mixtral):
    folder, (*others, cached) = mixtral
    logprobs = cached["logprobs"].clone()
    logprobs[-1] += 0.01
    verdict = judge(folder, [*others, cached | {"logprobs": logprobs}], {})
    assert verdict.detail.endswith("1 of 94 tokens differ, from token 45 of sequence 3")


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_rounded_weights_pass_and_a_gross_error_does_not(mixtral, tmp_path, settings):
    source, expected = mixtral
    assert judge(source, expected, settings).outcome == Outcome.EQUAL
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", sliding_window=2)
    assert judge(folder, expected, settings).outcome == Outcome.DIFFERS


def test_a_small_config_keeps_every_kind_of_layer():
    config = small_config("llama4_text")
    assert config.num_hidden_layers == 4
    assert set(config.layer_types) == {"chunked_attention", "full_attention"}
    assert config.moe_layers == [0, 1, 2, 3]
    assert config.num_key_value_heads < config.num_attention_heads


def test_a_model_that_stays_large_is_not_built(tmp_path):
    with pytest.raises(ValueError, match=r"still has [\d,]+ parameters"):
        save_small_checkpoint(Architecture("llama"), tmp_path, vocab_size=10**9)


@pytest.mark.parametrize(
    ("function", "timeout_seconds", "message"),
    [
        (lambda: 1 / 0, 60, "ZeroDivisionError: division by zero"),
        (lambda: os._exit(3), 60, "ended with status 3"),
        (lambda: time.sleep(60), 0.1, "did not finish in 0.1 s"),
    ],
)
def test_a_failure_stays_in_its_process(tmp_path, function, timeout_seconds, message):
    with pytest.raises(ChildFailure, match=message):
        call_isolated(function, tmp_path / "log", timeout_seconds)


def test_a_process_that_uses_too_much_memory_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_MAX_BYTES", 2**20)
    with pytest.raises(ChildFailure, match="GiB of memory"):
        call_isolated(lambda: time.sleep(60), tmp_path / "log", 60)
