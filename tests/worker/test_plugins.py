"""GPT-2 from examples/, on the real distilgpt2."""

import shutil
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from nanoserve import LLM, Client, NanoserveError, register_model
from nanoserve.modeling import PagedAttention, Vocabulary
from nanoserve.worker.models import registry
from nanoserve.worker.models.families.llama import llama
from tests.support.adapters import save_adapter
from tests.support.checkpoints import (
    edit_json,
    oracle,
    oracle_greedy,
    oracle_logits,
    save_tokenizer,
)
from tests.support.int8 import run_quantize
from tests.support.local import ROOT, all_logits, greedy, run
from tests.support.servers import serve

MODEL, PLUG_IN = "distilbert/distilgpt2", ROOT / "examples/gpt2_plugin"
TEXTS = "The history of the printing press begins", "In 1969,"


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.syspath_prepend(PLUG_IN)
    from nanoserve_gpt2 import read_config

    register_model("GPT2LMHeadModel", read_config)


@pytest.fixture(scope="module")
def prompts():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(list(TEXTS)).input_ids


@pytest.fixture(scope="module")
def expected(prompts):
    return oracle_greedy(oracle(MODEL), prompts, 24)


def test_logits_equal_transformers(registered, prompts):
    tokens = prompts[0] * 20
    assert_close(all_logits(MODEL, tokens), oracle_logits(oracle(MODEL), tokens), rtol=0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
def test_on_the_interpreted_triton_kernels(registered, tmp_path):
    config = transformers.GPT2Config(
        n_embd=32, n_head=2, n_layer=1, vocab_size=50, initializer_range=0.3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    ours = all_logits(tmp_path, range(20), attention_backend="triton", max_num_seqs=1)
    assert_close(ours, oracle_logits(oracle(tmp_path), range(20)), rtol=0, atol=1e-3)


def test_it_can_be_quantized_on_load_but_not_written_out(registered, prompts, tmp_path):
    tokens = prompts[0] * 3
    exact, ours = (all_logits(MODEL, tokens, quantization=q).softmax(1) for q in (None, "int8"))
    assert 0 < (exact - ours).abs().sum(1).mean() < 0.2
    with pytest.raises(NanoserveError, match="serve it with --quantization int8"):
        run_quantize(MODEL, "-o", tmp_path / "out")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_call_reaches_the_workers(registered, expected, ranks):
    with LLM(MODEL, tensor_parallel_size=ranks) as llm:
        assert [each.token_ids for each in llm.generate(TEXTS, greedy(24))] == expected


@pytest.mark.slow
def test_an_entry_point_reaches_every_service(expected, tmp_path):
    source = shutil.copytree(PLUG_IN, tmp_path / "source")
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path / "installed", source)
    with (
        serve(MODEL, env={"PYTHONPATH": str(tmp_path / "installed")}) as server,
        Client(server.address) as client,
    ):
        assert [client.generate(text, greedy(24)).token_ids for text in TEXTS] == expected
        info = client.model_info()
        assert (info.implementation, info.batch_invariant) == ("plug-in", False)
        assert not any("libtorch" in each.path for each in server.child("router").memory_maps())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_plug_in_may_have_its_own_logits_of_one_argument(registered, monkeypatch, tmp_path):
    class OnlySevens(Vocabulary):
        def logits(self, hidden):
            return super().logits(hidden).index_fill_(1, torch.tensor([7]), 1000)

    monkeypatch.setattr("nanoserve_gpt2.model.Vocabulary", OnlySevens)
    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1, vocab_size=50)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    save_adapter(tmp_path / "adapters/a", tmp_path)
    llm = LLM(tmp_path, lora_dir=tmp_path / "adapters")
    answers = [llm.generate([1, 2], greedy(2), model=name)[0] for name in ("", "a")]
    assert [each.token_ids for each in answers] == [[7, 7]] * 2


def test_attention_takes_a_plug_ins_tensor_in_any_layout_but_only_one_size(registered, monkeypatch):
    expected, attend = all_logits(MODEL, range(9)), PagedAttention.__call__

    def give(change):
        monkeypatch.setattr(PagedAttention, "__call__", lambda own, x, b: attend(own, change(x), b))
        return all_logits(MODEL, range(9))

    assert torch.equal(give(lambda x: x.double().T.contiguous().T), expected)
    with pytest.raises(ValueError, match=r"takes a tensor of \(9, 2304\), not \(9, 768\)"):
        give(lambda x: x[:, :768])


def test_without_it_the_transformers_back_end_runs_the_model(expected):
    with LLM(MODEL) as llm:
        assert llm.model_info().implementation == "transformers"
        assert [each.token_ids for each in llm.generate(TEXTS, greedy(24))] == expected


@pytest.mark.parametrize(
    ("read_config", "message"),
    [
        (lambda raw: raw["n_embd"], "its plug-in failed with KeyError: 'n_embd'"),
        (lambda raw: None, "its plug-in returned None, and not a ModelConfig"),
        (lambda raw: replace(llama(raw), rope=None), "must name its model_class"),
    ],
)
def test_a_faulty_plug_in_is_named(model_copy, read_config, message):
    edit_json(model_copy / "config.json", architectures=["Mine"])
    register_model("Mine", read_config)
    with pytest.raises(NanoserveError, match=message):
        LLM(model_copy)


@pytest.mark.slow
def test_workers_say_why_they_cannot_import_a_plug_in(model_copy):
    edit_json(model_copy / "config.json", architectures=["Mine"])
    register_model("Mine", lambda raw: llama(raw))
    with pytest.raises(NanoserveError, match="must be at the top level of a module"):
        LLM(model_copy, tensor_parallel_size=2)
