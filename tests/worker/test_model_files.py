"""Nothing in a checkpoint is passed over: it acts as in transformers, or is refused by name."""

import json
import math
import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from nanoserve import LLM, Chat, NanoserveError, SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config
from tests.support.adapters import save_adapter
from tests.support.checkpoints import (
    END,
    START,
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
    save_checkpoint,
)
from tests.support.local import all_logits, greedy, make_drafts_free, text_assets, text_pipeline
from tests.support.servers import post

PROMPT = [5, 3, 1, 5, 3]


def add_tensor(folder, name, tensor):
    edit_weights(folder, lambda tensors: tensors.update({name: tensor}))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.2.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.mlp.up_proj.weight_zero_point",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
    ],
)
def test_a_tensor_that_the_model_does_not_use_is_named(model_copy, name):
    add_tensor(model_copy, name, torch.ones(72))
    with pytest.raises(NanoserveError, match=f"'{name}' is not used by the model"):
        LLM(model_copy)


@pytest.mark.slow
def test_each_stage_checks_its_own_layers(model_copy):
    add_tensor(model_copy, name := "model.layers.1.self_attn.o_proj.bias", torch.ones(72))
    with pytest.raises(NanoserveError, match=name):
        LLM(model_copy, pipeline_parallel_size=2)


def test_harmless_tensors_change_nothing(model_copy, tiny_model):
    add_tensor(model_copy, "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(6))
    add_tensor(model_copy, "model.layers.0.self_attn.q_proj.bias", torch.zeros(72))
    add_tensor(model_copy, "v_head.summary.weight", torch.ones(1, 72))
    for tower in "model.audio_tower.layers.0.fc1", "visual.blocks.0.attn.qkv":
        add_tensor(model_copy, f"{tower}.weight", torch.ones(8, 8))
    assert torch.equal(all_logits(model_copy, PROMPT), all_logits(tiny_model, PROMPT))


def test_an_adapter_in_the_models_folder_is_refused(model_copy, tiny_model):
    save_adapter(model_copy, tiny_model)
    with pytest.raises(NanoserveError, match=r"adapter_config\.json shows an adapter"):
        LLM(model_copy)


def test_a_link_to_a_missing_file_is_not_an_absent_file(model_copy):
    (model_copy / "generation_config.json").unlink()
    (model_copy / "generation_config.json").symlink_to("../../blobs/0123")
    with pytest.raises(NanoserveError, match="is a link to a file that is missing"):
        LLM(model_copy)


@pytest.mark.parametrize(
    ("name", "value", "dtype", "problem"),
    [
        ("model.embed_tokens.weight", math.nan, "auto", "that is not finite"),
        ("model.layers.1.mlp.down_proj.weight", -math.inf, "auto", "that is not finite"),
        ("model.norm.weight", math.nan, "auto", "that is not finite"),
        ("lm_head.weight", 1e5, "float16", "too large for float16"),
    ],
)
def test_weights_that_are_not_finite_are_refused(model_copy, name, value, dtype, problem):
    edit_weights(model_copy, lambda tensors: tensors[name].view(-1)[-7].fill_(value))
    with pytest.raises(NanoserveError, match=f"'{name}' holds a value {problem}"):
        LLM(model_copy, dtype=dtype)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3"])
def test_partial_rotary_factor_is_as_in_transformers(family, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    model = save_checkpoint(tmp_path, family, rope_parameters=rope)
    assert_close(all_logits(model, PROMPT), oracle_logits(oracle(model), PROMPT), rtol=0, atol=1e-3)


def test_partial_rotary_factor_that_transformers_cannot_run_is_refused(model_copy):
    scaling = {"type": "linear", "factor": 2.0}
    edit_json(model_copy / "config.json", partial_rotary_factor=0.5, rope_scaling=scaling)
    with pytest.raises(NanoserveError, match=r"partial_rotary_factor 0\.5 is not supported"):
        LLM(model_copy)


def transformers_answer(model, count=40):
    output = oracle(model).generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=count)
    return output[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    "settings_for",
    [
        lambda usual: {"suppress_tokens": [usual[0], usual[5], 9999]},
        lambda usual: {"begin_suppress_tokens": usual[:9]},
        lambda usual: {"bad_words_ids": [[usual[3]], [END]]},
        lambda usual: {"bad_words_ids": [usual[4:7], [PROMPT[-1], usual[1]], [*[1] * 9, 2]]},
        lambda usual: {"bad_words_ids": [[*PROMPT[-2:], usual[0]]]},
        lambda usual: {"no_repeat_ngram_size": 1},
        lambda usual: {"no_repeat_ngram_size": 2},
        lambda usual: {"eos_token_id": [END, usual[2]], "min_new_tokens": 3},
        lambda usual: {"eos_token_id": [END, usual[2]], "min_length": len(PROMPT) + 3},
    ],
)
def test_generation_config_bans_tokens_as_in_transformers(model_copy, tiny_model, settings_for):
    usual = transformers_answer(tiny_model)
    edit_json(model_copy / "generation_config.json", **settings_for(usual))
    expected = transformers_answer(model_copy)
    assert expected != usual[: len(expected)]
    params = SamplingParams(temperature=0, max_tokens=40)
    assert LLM(model_copy).generate(PROMPT, params)[0].token_ids == expected
    drafting = LLM(model_copy, speculative_model=tiny_model)
    drafted = make_drafts_free(drafting)
    assert drafting.generate(PROMPT, params)[0].token_ids == expected
    assert drafted


def test_without_generation_config_the_bans_of_config_json_apply(model_copy):
    usual = transformers_answer(model_copy)
    (model_copy / "generation_config.json").unlink()
    edit_json(model_copy / "config.json", suppress_tokens=usual[:1])
    [answer] = LLM(model_copy).generate(PROMPT, SamplingParams(temperature=0, max_tokens=40))
    assert answer.token_ids == transformers_answer(model_copy) != usual


def test_whole_numbers_may_be_written_as_floats(model_copy):
    def read(kind):
        settings = {"top_k": kind(40), "min_length": kind(9), "no_repeat_ngram_size": kind(2)}
        settings |= {"eos_token_id": [kind(7)], "bad_words_ids": [[kind(1), kind(2)]]}
        edit_json(model_copy / "generation_config.json", **settings)
        config = text_pipeline(model_copy).generation_config
        minimums = config.min_new_tokens, config.min_length
        return config.defaults, minimums, config.eos_token_ids, config.bans(False)

    assert read(float) == read(int)
    assert read(float)[0].top_k == 40
    with pytest.raises(NanoserveError, match="top_k must be an integer"):
        text_pipeline(model_copy, override_generation_config='{"top_k": 40.5}')


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_the_first_conversions_of_llama(model_copy, tiny_model, model_impl):
    old = {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048, "pad_token_id": -1}
    edit_json(model_copy / "config.json", remove=["max_position_embeddings"], **old)
    ours = all_logits(model_copy, PROMPT, model_impl=model_impl)
    assert_close(ours, oracle_logits(oracle(tiny_model), PROMPT), rtol=0, atol=1e-3)


def test_stop_strings_of_the_model(model_copy):
    edit_json(model_copy / "generation_config.json", stop_strings=["xx"])
    llm = LLM(model_copy)
    [letter] = llm._pipeline.tokenizer.encode("x", add_special_tokens=False)
    params = [
        SamplingParams(logit_bias={letter: 100}, max_tokens=5, ignore_eos=i) for i in (False, True)
    ]
    answers = llm.generate(["a"] * 2, params)
    assert [(each.text, each.stop_reason) for each in answers] == [("", "xx"), ("xxxxx", None)]
    assert llm.generate("a", SamplingParams(regex="xxx"))[0].text == "xxx"


def test_a_way_of_decoding_that_we_lack_is_refused_with_the_way_out(model_copy):
    edit_json(model_copy / "generation_config.json", num_beams=4, typical_p=1.0, length_penalty=2)
    with pytest.raises(NanoserveError, match="num_beams 4 is not supported") as caught:
        LLM(model_copy)
    override = str(caught.value).rpartition(" to ")[2].strip("'")
    assert LLM(model_copy, override_generation_config=override).generate("a", greedy(1))


def test_tokenizer_files_cannot_point_at_another_tokenizer(model_copy, tmp_path):
    expected = text_assets(model_copy)
    other = shutil.copy(model_copy / "tokenizer.json", tmp_path / "tokenizer.1.0.json")
    edit_json(other, normalizer={"type": "Lowercase"})
    edit_json(model_copy / "tokenizer_config.json", fast_tokenizer_files=[str(other)])
    edit_json(model_copy / "special_tokens_map.json", tokenizer_file=str(other))
    assert text_assets(model_copy) == expected


def test_special_tokens_come_from_both_files_and_the_config_wins(model_copy):
    config = {"added_tokens_decoder": {}, "bos_token": {"content": "<|bos|>"}, "padding_side": None}
    edit_json(model_copy / "tokenizer_config.json", remove=["eos_token"], **config)
    named = {"bos_token": "<|end|>", "eos_token": {"content": "<|start|>", "lstrip": False}}
    extra = [{"content": "<|new|>"}]
    edit_json(model_copy / "special_tokens_map.json", additional_special_tokens=extra, **named)
    pipeline = text_pipeline(model_copy)
    assert pipeline.tokenizer.named_tokens == {"bos_token": "<|bos|>", "eos_token": "<|start|>"}
    assert START in pipeline.generation_config.eos_token_ids
    assert pipeline.tokenizer.control_ids["<|new|>"] == VOCAB_SIZE


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_nulls_and_training_keys_in_a_config_change_nothing(tmp_path, family):
    save_checkpoint(tmp_path, family, num_key_value_heads=6)
    expected = load_config(open_checkpoint(str(tmp_path)))
    nulls = "use_cache", "tie_word_embeddings", "rms_norm_eps", "num_key_value_heads"
    edit_json(tmp_path / "config.json", initializer_range=7, **dict.fromkeys(nulls))
    assert load_config(open_checkpoint(str(tmp_path))) == expected


def test_an_eos_that_only_added_tokens_decoder_lists(tmp_path):
    save_checkpoint(tmp_path, vocab_size=VOCAB_SIZE + 5)
    listed = {str(VOCAB_SIZE + i): {"content": f"<|new{i}|>", "special": True} for i in (1, 0)}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|new1|>")
    theirs, llm = transformers.AutoTokenizer.from_pretrained(tmp_path), LLM(tmp_path)
    assert llm._pipeline.tokenizer.encode("a<|new0|><|new1|>") == theirs.encode("a<|new0|><|new1|>")
    for constraint, text in ({}, ""), ({"regex": "a"}, "a"):
        params = SamplingParams(logit_bias={theirs.eos_token_id: 100}, max_tokens=5, **constraint)
        [answer] = llm.generate("a", params)
        assert (answer.text, answer.stop_reason) == (text, VOCAB_SIZE + 1)


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("tokenizer_config.json", {"additional_special_tokens": ["<|a|>", "<|b|>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": ["<|a|>", "<|b|>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"a_token": "<|a|>"}}),
        ("tokenizer_config.json", {"pad_token": "<|b|>"}),
        ("special_tokens_map.json", {"additional_special_tokens": ["<|b|>"]}),
        ("added_tokens.json", {"<|a|>": VOCAB_SIZE + 1, "<|b|>": VOCAB_SIZE}),
    ],
)
def test_other_ways_to_add_a_token(model_copy, filename, content):
    edit_json(model_copy / filename, **content)
    expected = transformers.AutoTokenizer.from_pretrained(model_copy).encode("x<|a|><|b|>")
    assert max(expected) >= VOCAB_SIZE
    assert text_pipeline(model_copy).tokenizer.encode("x<|a|><|b|>") == expected


@pytest.mark.parametrize(
    ("stop", "text", "stop_reason"),
    [
        ("<|start|>", "ab", "<|start|>"),
        ("b<|start|>c", "a", "b<|start|>c"),
        ("<|start|>x", "abcd", None),
        ("bc", "a", "bc"),
        ("start", "abcd", None),
    ],
)
def test_a_stop_string_may_name_a_control_token(tiny_model, stop, text, stop_reason):
    pipeline = text_pipeline(tiny_model)
    [generation] = pipeline.prepare(Request("a", SamplingParams(stop=stop)), 99).choices
    token_ids = pipeline.tokenizer.encode("ab<|start|>cd", add_special_tokens=False)
    assert START in token_ids
    for token_id in token_ids:
        if not generation.finish_reason:
            ending = Ending.ENDING_LENGTH if token_id == token_ids[-1] else None
            generation.advance(Update(token_id=token_id, ending=ending))
    piece = generation.take()
    assert (piece["text"], piece["stop_reason"]) == (text, stop_reason)


PASTES = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CHOOSES = (
    "{% for m in messages %}{% if m['role'] == 'user' %}U{{ m['content'] | trim | upper }}"
    "{% elif m.role in ['assistant', 'Observation'] %}A{{ m.content | tojson }}"
    "{% elif m.role == 'system' and loop.first %}S{{ m.content }}{% endif %}{% endfor %}"
)
RENAMES = (
    "{% for m in messages %}{% set role = 'model' if m.role == 'assistant' else m.role %}"
    "{% if m.type == 'text' %}{% endif %}[{{ role }}]{{ m.content }}{% endfor %}"
)


def prompt_text(folder, template, *roles):
    (folder / "chat_template.jinja").write_text(template)
    pipeline = text_pipeline(folder)
    return pipeline.decode(pipeline.encode(Chat([{"role": r, "content": "x"} for r in roles])))


def test_a_role_may_be_in_any_case(model_copy):
    roles = "Developer", "User", "ASSISTANT"
    assert prompt_text(model_copy, PASTES, *roles, "Tool") == "[system]x[user]x[assistant]x[tool]x"
    assert prompt_text(model_copy, CHOOSES, *roles, "observation") == 'SxUXA"x"A"x"'
    assert prompt_text(model_copy, CHOOSES, "user", "System") == "UXUX"
    assert prompt_text(model_copy, RENAMES, "Assistant", "Model") == "[model]x[model]x"


def test_tool_calls_that_the_template_cannot_show_are_refused(tiny_model):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    with pytest.raises(NanoserveError, match=r"would drop the tool calls of messages\[0\]"):
        text_pipeline(tiny_model).encode(Chat([called]))


@pytest.mark.parametrize(
    ("template", "role", "message"),
    [
        (PASTES, "human", r"messages\[1\]\.role is 'human', which the chat template lacks; use"),
        (PASTES, "asistant", "did you mean assistant"),
        (CHOOSES, "human", "which the chat template lacks"),
        (CHOOSES, "role", "which the chat template lacks"),
        (RENAMES, "text", "which the chat template lacks"),
        (CHOOSES, "tool", r"would drop messages\[1\], whose role is 'tool'"),
    ],
)
def test_a_message_that_the_template_cannot_show_is_refused(model_copy, template, role, message):
    with pytest.raises(NanoserveError, match=message) as caught:
        prompt_text(model_copy, template, "user", role)
    assert caught.value.reason.http_status == 400


def test_the_seed_minus_one_and_an_unknown_role_over_http(tiny_server):
    body = {"prompt": "a", "max_tokens": 1, "seed": -1}
    seeds = {json.loads(post(tiny_server, "/v1/completions", body).text)["seed"] for _ in "abc"}
    assert len(seeds - {-1}) == 3
    for role, status in ("User", 200), ("human", 400), ("asistant", 400):
        chat = {"messages": [{"role": role, "content": "Hi"}], "max_tokens": 1}
        assert post(tiny_server, "/v1/chat/completions", chat).status == status


def test_a_context_that_shrinks_to_fit_the_cache_is_logged(tiny_model, caplog):
    caplog.set_level("WARNING")
    LLM(tiny_model)
    assert caplog.messages == []
    LLM(tiny_model, num_kvcache_blocks=2)
    assert "the context is cut from 1024 to 32 tokens" in caplog.text
