"""LoRA adapters on the embedding and the LM head, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanoserve import LLM
from nanoserve.common.config.adapter_files import WEIGHTS
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import assert_answers_match, oracle, oracle_logits, save_checkpoint
from tests.support.gguf_files import TinyGguf
from tests.support.hybrid_families import save_hybrid
from tests.support.local import answers_despite_failures, greedy, make_drafts_free
from tests.worker.test_lora import TOKENS, assert_matches_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BOTH = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
ADAPTERS = {
    "both": BOTH,
    "embedding": {"target_modules": ["embed_tokens"], "r": 19, "use_rslora": True},
    "head": {"target_modules": ["lm_head"], "r": 1},
    "neither": {},
}
EMBEDDING_COPY = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def lora_dir(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        save_adapter(folder / name, tiny_model, seed, **options)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cpu_kernels": "reference"},
        {"max_loras": 1, "max_num_batched_tokens": 9},
        {"speculative_model": "ngram"},
        {"model_impl": "transformers"},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_batch_of_adapters_matches_peft(tiny_model, lora_dir, settings):
    names = ["", *ADAPTERS, "both"]
    prompts = [TOKENS[index : index + 8] * 2 for index in range(len(names))]
    with LLM(tiny_model, lora_dir=lora_dir, **settings) as llm:
        if "speculative_model" in settings:
            make_drafts_free(llm)
        answers = llm.generate(prompts, greedy(8, logprobs=0, prompt_logprobs=0), model=names)
    for name, prompt, answer in zip(names, prompts, answers, strict=True):
        model = adapted_oracle(tiny_model, lora_dir / name) if name else oracle(tiny_model)
        assert_answers_match(model, [prompt], [answer])
        expected = oracle_logits(model, prompt).log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
        ours = [each.logprob for each in answer.prompt_logprobs[1 - len(prompt) :]]
        assert_close(torch.tensor(ours), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "config", "options", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}, ADAPTERS["head"], {}),
        ("llama", {"tie_word_embeddings": True}, ADAPTERS["embedding"], {}),
        ("llama", {"tie_word_embeddings": True}, BOTH | {"ensure_weight_tying": True}, {}),
        ("gemma2", {"final_logit_softcapping": 3.0}, BOTH, {}),
        ("gemma2", {"final_logit_softcapping": 3.0}, BOTH, {"model_impl": "transformers"}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, BOTH, {}),
    ],
)
def test_tied_and_scaled_tables_match_peft(tmp_path, family, config, options, settings):
    model = save_checkpoint(tmp_path / "model", family, **config)
    assert_matches_peft(model, save_adapter(tmp_path / "adapters/a", model, **options), **settings)


@pytest.mark.parametrize("name", ["gemma4-shared", "qwen3.5"])
def test_the_other_decoders_match_peft(tmp_path, name):
    model = save_hybrid(tmp_path / "model", name)
    adapter = save_adapter(
        tmp_path / "adapters/a", model, target_modules=["embed_tokens", "lm_head"]
    )
    assert_matches_peft(model, adapter, TOKENS[:12])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
def test_on_the_interpreted_triton_kernels(tiny_model, lora_dir):
    settings = {"attention_backend": "triton", "max_num_seqs": 1, "max_lora_rank": 16}
    assert_matches_peft(tiny_model, lora_dir / "both", TOKENS[:6], **settings)


def test_on_a_gguf_file_with_an_adapter_for_the_original(tmp_path, caplog):
    tiny = TinyGguf(tmp_path / "expanded")
    adapter = save_adapter(tmp_path / "adapters/a", tiny.expanded, **BOTH)
    expected = oracle_logits(adapted_oracle(tiny.expanded, adapter), TOKENS[:9])[-1].log_softmax(0)
    unadapted = oracle_logits(oracle(tiny.expanded), TOKENS[:9])[-1].log_softmax(0)
    # The original's table is as far from the file's as 8 bits make it.
    edit_copy(adapter, lambda table: table * (1 + 0.01 * torch.randn_like(table)))
    llm = LLM(tiny.save(tmp_path / "m.gguf"), lora_dir=adapter.parent, dtype="float32")
    [answer] = llm.generate(TOKENS[:9], greedy(1, logprobs=0), model="a")
    assert answer.token_ids == [expected.argmax()] != [unadapted.argmax()]
    assert answer.logprobs[0].logprob == pytest.approx(expected.max().item(), abs=0.1)
    assert "its copy of 'embed_tokens' is dropped, because it is within 10%" in caplog.text

    edit_copy(shutil.copytree(adapter, adapter.with_name("b")), lambda table: table * 1.2)
    [refused] = answers_despite_failures(llm.generate, TOKENS[:9], greedy(1), model="b")
    assert "differs from this model's, as in token 0" in refused.error.message


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_an_answer_is_the_same_in_any_batch(tiny_model, lora_dir, settings):
    llm = LLM(tiny_model, lora_dir=lora_dir, **settings)
    names = [*ADAPTERS, ""] * 3
    prompts = [TOKENS[index : index + 9] for index in range(len(names))]
    params = greedy(4, logprobs=1)
    alone = [llm.generate(p, params, model=n)[0] for p, n in zip(prompts, names, strict=True)]
    together = llm.generate(prompts, params, model=names)
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]


def edit_copy(adapter, change, name=EMBEDDING_COPY):
    stored = {key: tensor.clone() for key, tensor in load_file(adapter / WEIGHTS).items()}
    stored[name] = change(stored[EMBEDDING_COPY])
    save_file({key: tensor.clone() for key, tensor in stored.items()}, adapter / WEIGHTS)


def with_a_trained_row(table):
    return table.index_copy(0, torch.tensor([200]), table[200:201] * 1.002)


@pytest.mark.parametrize(
    ("change", "name", "settings", "words"),
    [
        (with_a_trained_row, EMBEDDING_COPY, {}, "differs from this model's, as in token 200"),
        (with_a_trained_row, EMBEDDING_COPY, {"quantization": "int8"}, "as in token 200"),
        (lambda table: table * 1.1, EMBEDDING_COPY, {}, "as in token 0"),
        (lambda table: table * torch.nan, EMBEDDING_COPY, {}, "as in token 0"),
        (lambda table: torch.cat([table, table[:2]]), EMBEDDING_COPY, {}, "is [261, 72], and"),
        (torch.clone, "base_model.model.model.layers.0.mlp.up_proj.weight", {}, "the whole weight"),
    ],
)
def test_an_adapter_that_changes_a_table_itself_is_refused(
    tiny_model, lora_dir, tmp_path, change, name, settings, words
):
    edit_copy(shutil.copytree(lora_dir / "both", tmp_path / "a"), change, name)
    llm = LLM(tiny_model, lora_dir=tmp_path, **settings)
    answers = answers_despite_failures(llm.generate, [TOKENS] * 2, greedy(2), model=["a", ""])
    assert words in answers[0].error.message
    assert answers[0].error.message.endswith("merge the adapter into it")
    assert len(answers[1].token_ids) == 2


def test_an_adapter_whose_tables_were_cut_out_is_accepted(tiny_model, lora_dir, tmp_path):
    adapter = shutil.copytree(lora_dir / "both", tmp_path / "a")
    stored = load_file(adapter / WEIGHTS)
    save_file({key: stored[key].clone() for key in stored if "v_proj" in key}, adapter / WEIGHTS)
    assert_matches_peft(tiny_model, adapter)


def test_a_copy_in_another_dtype_or_none_at_all_is_accepted(tiny_model, lora_dir, tmp_path):
    edit_copy(shutil.copytree(lora_dir / "both", tmp_path / "rounded"), torch.Tensor.bfloat16)
    # QLoRA loads a model in 16 bits, and then widens its tables.
    edit_copy(shutil.copytree(lora_dir / "both", tmp_path / "widened"), lambda t: t.half().float())
    adapted = adapted_oracle(tiny_model, lora_dir / "both")
    adapted.save_pretrained(tmp_path / "small", save_embedding_layers=False)
    llm = LLM(tiny_model, lora_dir=tmp_path)
    names = ["rounded", "widened", "small"]
    answers = llm.generate([TOKENS] * 3, greedy(4, logprobs=0), model=names)
    assert_answers_match(adapted, [TOKENS] * 3, answers)
