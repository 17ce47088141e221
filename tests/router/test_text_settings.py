"""The settings that change how a router prepares requests, without a model."""

import json

import pytest

from nanoserve import Chat, NanoserveError, SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.common.config.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from nanoserve.common.config.settings import Settings
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.formats import Parsed, TemplateOnlyModel
from tests.support.local import text_pipeline
from tests.support.tools import QUESTION

SWITCHED = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}{{ mood }}"


def prepare(pipeline, **params):
    return pipeline.prepare(Request("a", SamplingParams(**params)), max_seq_len=99)


def pipeline_with(**settings):
    return TemplateOnlyModel(CHAT_TEMPLATE, **settings).pipeline


def test_a_seed_repeats_the_run_and_not_the_request():
    def seeds(**settings):
        pipeline = pipeline_with(**settings)
        first = prepare(pipeline).sampling.seed
        assert prepare(pipeline, seed=0).sampling.seed == 0
        return first, prepare(pipeline).sampling.seed

    assert seeds(seed=0) == seeds(seed=0)
    assert len({*seeds(seed=0), *seeds(seed=1), *seeds(), *seeds()}) == 8


@pytest.mark.parametrize(("is_on", "num_salts"), [(True, 1), (False, 2)])
def test_requests_share_a_salt_only_with_prefix_caching(is_on, num_salts):
    pipeline = pipeline_with(enable_prefix_caching=is_on)
    assert len({prepare(pipeline).cache_salt for _ in range(2)}) == num_salts


def test_a_reasoning_format_applies_although_the_template_shows_none():
    answer = "<think>Hm.</think>Yes."
    assert TemplateOnlyModel(CHAT_TEMPLATE).parse(Chat(QUESTION), answer).reasoning == ""
    model = TemplateOnlyModel(CHAT_TEMPLATE, reasoning_format="think")
    assert model.parse(Chat(QUESTION), answer) == Parsed("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "<think></think>calm"),
        ({"template_arguments": {"mood": "glad"}}, "<think></think>glad"),
        ({"template_arguments": {"enable_thinking": True}}, "assistant\ncalm"),
        ({"reasoning_effort": "high"}, "assistant\ncalm"),
    ],
)
def test_a_request_overrides_the_templates_default_variables(options, ending):
    defaults = '{"enable_thinking": false, "mood": "calm"}'
    model = TemplateOnlyModel(SWITCHED, "text", default_chat_template_kwargs=defaults)
    prompt = model.prepare(Chat(QUESTION, **options)).prompt_token_ids
    assert model.tokenizer.decode(list(prompt)).endswith(ending)


def test_default_variables_cannot_replace_the_chat():
    with pytest.raises(NanoserveError, match="default_chat_template_kwargs cannot set messages"):
        pipeline_with(default_chat_template_kwargs='{"messages": []}')


def test_a_template_may_be_given_as_text():
    model = TemplateOnlyModel(CHAT_TEMPLATE, chat_template="Q: {{ messages[0].content }}")
    prompt = model.prepare(Chat(QUESTION)).prompt_token_ids
    assert model.tokenizer.decode(list(prompt)) == f"Q: {QUESTION[0]['content']}"


def test_neutral_defaults_set_the_models_aside_but_not_the_overrides(model_copy):
    config = {"do_sample": False, "top_k": 5, "top_p": 0.5}
    (model_copy / "generation_config.json").write_text(json.dumps(config))
    settings = {"sampling_defaults": "neutral", "override_generation_config": '{"top_k": 7}'}
    sampling = prepare(text_pipeline(model_copy, **settings)).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 7, 1)


def test_every_served_name_means_the_base_model():
    pipeline = pipeline_with(served_model_name='["a", "b"]')
    assert [pipeline.check_model(name) for name in ("", "a", "b")] == ["a", "a", "a"]
    with pytest.raises(NanoserveError, match="is not served here"):
        pipeline.check_model('["a", "b"]')


def test_named_adapters_join_those_of_the_folder_and_are_checked_at_the_start(tmp_path):
    for name in "dir/one", "elsewhere":
        (tmp_path / name).mkdir(parents=True)
        for filename in CONFIG, WEIGHTS:
            (tmp_path / name / filename).write_text(name)

    def files(modules):
        return AdapterFiles.of(
            Settings(model="m", lora_dir=f"{tmp_path}/dir", lora_modules=modules)
        )

    both = files(f"owner/two={tmp_path}/elsewhere")
    assert both.names() == ["one", "owner/two"]
    assert [both.read(name).weights for name in both.names()] == [b"dir/one", b"elsewhere"]
    for modules, problem in [
        (f"two={tmp_path}/nowhere", "nowhere' is not a folder"),
        (f"two={tmp_path}/dir", "has no adapter_config.json"),
        (f"m={tmp_path}/elsewhere", "which is the model's name"),
    ]:
        with pytest.raises(NanoserveError, match=problem):
            files(modules)
