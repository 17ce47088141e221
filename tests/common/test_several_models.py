"""How a command line gives each of several models its settings, and their shares of memory."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from nanoserve import NanoserveError
from nanoserve.cli.parser import build_parser
from nanoserve.cli.setting_flags import service_values
from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import (
    OWN_SETTINGS,
    SHARED_SETTINGS,
    settings_for_router,
    settings_of_each_model,
)
from nanoserve.worker.device import devices
from nanoserve.worker.device.memory import measure_cache_budget
from tests.support.local import ROOT


def resolve(command, *words, **environ):
    arguments = build_parser().parse_args([command, *words])
    server = Settings(**service_values(arguments, environ))
    return server, settings_of_each_model(server, command)


def test_a_model_gets_its_own_settings_and_the_shared_ones_and_no_other_models():
    own = "lora_dir=x,speculative_model=ngram,max-model-len=99,tensor_parallel_size=2,device=cuda"
    flags = "--device", "cpu", "--max-streams", "7"
    _, (chat, embedder) = resolve("serve", f"chat,{own}", "embedder,dtype=float32", *flags)
    assert embedder == Settings(model="embedder", dtype="float32", device="cpu", max_streams=7)
    assert chat == Settings(
        model="chat",
        lora_dir="x",
        speculative_model="ngram",
        max_seq_len=99,
        tensor_parallel_size=2,
        device="cuda",
        max_streams=7,
    )


def test_one_model_takes_flags_as_well():
    _, [model] = resolve("serve", "a,dtype=float32", "--max-seq-len", "99")
    assert model == Settings(model="a", dtype="float32", max_seq_len=99)


def test_values_and_folders_may_hold_commas_and_reach_the_router_unchanged(tmp_path):
    folder = tmp_path / "my run,lr=0.1"
    folder.mkdir()
    config = '{"top_k": 3,"top_p": 0.5}'
    server, models = resolve("serve", str(folder), f"{folder},served_model_name=it's b")
    models[0] = replace(models[0], override_generation_config=config, scheduler_address="a:1,b:2")
    assert [each.model_name for each in models] == [str(folder), "it's b"]

    environ = settings_for_router(server, models).environment("router")
    assert resolve("router", **environ)[1] == models


@pytest.mark.parametrize(
    ("words", "environ", "message"),
    [
        ("a b --quantization int8", {}, "quantization describes one model, and several are given"),
        ("a b", {"NANOSERVE_LORA_DIR": "x"}, "as in MODEL,lora_dir="),
        ("a b,dtpye=float32", {}, "model 'b': unknown setting 'dtpye'; did you mean dtype"),
        ("a b,max_seq_len=1", {}, "model 'b': max_seq_len must be an integer from 2"),
        ("a b,revision=", {}, "revision must be a string that is not empty"),
        ("a b,dtype=float32,dtype=float16", {}, "dtype is given twice"),
        ("a b,api_keys=a-secret-key", {}, "api_keys is a setting of the whole server"),
        ("a b,scheduler_address=c:1", {}, "nanoserve serve does not take scheduler_address"),
        ("a --device cpu b", {}, "does not take 'b'; name all the models together"),
        ("a a", {}, "two models are named 'a'"),
        ("a b,served_model_name=a", {}, "two models are named 'a'"),
        ("a b --model c", {}, "the model is given twice"),
        ("a b", {"NANOSERVE_MODEL": "c"}, "give either model or models"),
        ("", {"NANOSERVE_MODELS": " "}, "give either model or models"),
        ("", {"NANOSERVE_MODELS": "a 'b"}, "cannot split models"),
    ],
)
def test_a_mistake_is_refused_by_name(words, environ, message):
    with pytest.raises(NanoserveError, match=message) as caught:
        resolve("serve", *words.split(), **environ)
    assert "a-secret-key" not in str(caught.value)


def test_the_docs_say_which_settings_are_shared():
    row = " ".join(f"`{name}`," for name in SHARED_SETTINGS).rstrip(",")
    assert f"| {row} |" in (ROOT / "docs/settings.md").read_text()
    assert {"revision", "chat_template", "allow_control_tokens"} <= set(OWN_SETTINGS)


def test_a_share_of_the_cpus_memory(monkeypatch):
    monkeypatch.setattr(devices, "available_memory", lambda: 1200)
    budget = measure_cache_budget(Settings(kv_cache_share=0.25), torch.device("cpu"), None)
    assert budget == (1200, 75, "kv_cache_share=0.25 of a quarter of the free memory")


def test_a_share_of_a_gpu_is_the_same_once_other_models_have_filled_it(monkeypatch):
    def default_bytes(free_bytes, share):
        cuda = Mock(
            mem_get_info=lambda _: (free_bytes, 1000),
            max_memory_allocated=lambda _: 10,
            memory_allocated=lambda _: 0,
            device_count=lambda: 1,
        )
        settings = Settings(gpu_memory_utilization=0.75, kv_cache_share=share)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "cuda", cuda)
            return measure_cache_budget(settings, torch.device("cuda"), lambda: 0).default_bytes

    assert default_bytes(990, share=0.2) == 150
    assert default_bytes(990 - 150, share=None) == 580  # the first model then fills it to 75%
    assert default_bytes(990 - 580, share=0.2) == 150  # a restart
    assert default_bytes(50, share=0.2) == 40
