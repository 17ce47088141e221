"""vLLM's flags, keywords and config files, down to the settings that they give."""

import codecs
import shlex
from dataclasses import replace

import pytest
import torch

from nanoserve import NanoserveError
from nanoserve.common.config.settings import SPECS, Settings
from nanoserve.common.config.several_models import settings_for_router, settings_of_each_model
from nanoserve.common.config.vllm.kinds import Fixed
from nanoserve.common.config.vllm.options import OPTIONS
from nanoserve.common.errors import suggestion
from nanoserve.router.keys.keyring import client_keys
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS
from tests.support.command_lines import settings_of

PLAIN = Settings(model="m")
KEY = "sk-very-secret"


def refusal(line, **environ):
    with pytest.raises(NanoserveError) as caught:
        settings_of(line, **environ)
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--port 9000", {"http_port": 9000}),
        ("-tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--max_num_seqs 3 --block_size=32", {"max_num_seqs": 3, "kvcache_block_size": 32}),
        ("--served_model_name=a_b", {"served_model_name": "a_b"}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--max-model-len 32k", {"max_seq_len": 32000}),
        ("--max-model-len 32K", {"max_seq_len": 32768}),
        ("--max-seq-len 32.3k", {"max_seq_len": 32300}),
        ("--max-model-len 1M", {"max_seq_len": 2**20}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}),
        ("--load-format auto --generation-config auto", {}),
        ("-q fp8", {"quantization": "stored"}),
        ("-q awq_marlin", {"quantization": "stored"}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("--tool-call-parser llama3_json", {"tool_format": "llama3"}),
        ("--tool-call-parser mistral", {}),
        ("--tool-format mistral", {"tool_format": "mistral"}),
        ("--reasoning-parser qwen3", {"reasoning_format": "think"}),
        ("--seed 0", {"seed": 0}),
        ("--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice", {}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable_prefix_caching", {"enable_prefix_caching": False}),
        ("--enable-log-requests", {"log_requests": True}),
        ("--disable-log-requests --disable-log-stats --swap-space 16 -O3 -dp 1 -ep", {}),
        ("--cudagraph-capture-sizes 1 2 4 --cpu-offload-gb 0 --no-enable-sleep-mode", {}),
        ("--mamba_ssm_cache_dtype float32 --num-scheduler-steps 8 --disable-cascade-attn", {}),
        ("--served-model-name a b a", {"served_model_name": '["a", "b"]'}),
        ("--served-model-name 'a b,c'", {"served_model_name": "a b,c"}),
        ("--api-key k", {"api_key": "k"}),
        ("--api-key first-key other-key", {"api_keys": "first-key,other-key"}),
        ("""--allowed-origins '["https://a"]'""", {"allowed_origins": '["https://a"]'}),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", {"speculative_model": "ngram"}),
        ("""--speculative_config '{"model": "a/b"}'""", {"speculative_model": "a/b"}),
        (
            """--lora-modules a=/x=1 '{"name": "o/b", "path": "/y z", "base_model_name": "m"}'""",
            {"lora_modules": "a=/x=1 'o/b=/y z'"},
        ),
    ],
)
def test_flags_give_their_settings_which_reach_the_children_unchanged(flags, expected):
    settings = settings_of(f"serve m {flags}")
    assert settings == replace(PLAIN, **expected)
    assert settings_of("serve", **settings.environment("serve")) == settings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--no-enable-chunked-prefill", "enable_chunked_prefill cannot be turned off; to prefill"),
        ("--disable-auto-tool-choice", "enable_auto_tool_choice cannot be turned off"),
        ("--max-model-len 1.5K", "max_model_len must be an integer from 2"),
        ("--max-model-len -2", "max_model_len must be an integer from 2"),
        ("--port 1 --http-port 2", "http_port is given under two names"),
        ("--tool-call-parser pythonic", "tool_call_parser must be one of hermes,"),
        ("--reasoning-parser granite", "not 'granite'; leave it out"),
        ("-q bitsandbytes", "a checkpoint that is quantized already needs no such setting"),
        ("--kv-cache-dtype fp8_e5m2", "kv_cache_dtype must be one of"),
        ("--tokenizer-mode mistral", "tokenizer_mode can only be auto or hf; leave it out"),
        ("""--hf-overrides '{"rope_theta": 1}'""", "hf_overrides is not supported; edit config"),
        ("--ssl-cert-reqs 2", "set tls_client_ca"),
        ("-dp 2", "several replicas"),
        ("""-sc '{"method": "eagle", "model": "a/b"}'""", "for the method ngram or for a draft"),
        ("--speculative-config.method ngram", "give --speculative-config one JSON object"),
        ("""--override-generation-config '{"max_new_tokens": 9}'""", "without max_new_tokens"),
        ("--default-chat-template-kwargs [1]", "must be a JSON object, not '[1]'"),
        ("--lora-modules /path", "lora_modules must be NAME=PATH or"),
        ("--lora-modules a=/x a=/y", "two are named 'a'"),
        ("--lora-modules '{\"name\": '", "must be a JSON object"),
        ("--served-model-name a ''", "must be one name or a list of names"),
    ],
)
def test_what_would_change_an_answer_is_refused_with_a_way_forward(flags, words):
    assert words in refusal(f"serve m {flags}")


def test_the_table_names_only_settings_and_values_that_exist():
    for keyword, option in OPTIONS.items():
        if isinstance(option, Fixed):
            assert keyword not in SPECS
            assert option.advice or option.accepted is None, keyword
            continue
        assert keyword == option.setting or keyword not in SPECS
        for value in filter(None, option.values.values()):
            assert SPECS[option.setting].check(keyword, value) == value
    assert SPECS["reasoning_format"].choices == ("auto", *REASONING_FORMATS)
    variables = [name for name, each in OPTIONS.items() if getattr(each, "has_variable", False)]
    assert variables == ["max_model_len"]  # Kubernetes and other tools set NANOSERVE_PORT


def test_llm_takes_the_same_options_as_keywords(caplog):
    keywords = {
        "dtype": torch.bfloat16,
        "trust_remote_code": True,
        "enable_prefix_caching": True,
        "max_model_len": -1,
        "num_kvcache_blocks": -1,
        "cpu_offload_gb": 0.0,
        "hf_overrides": {},
        "skip_tokenizer_init": False,
        "override_generation_config": {"top_k": 3},
        "speculative_config": {"method": "ngram"},
        "seed": 7,
    }
    assert Settings.resolve("llm", {"model": "m", **keywords}, {}) == replace(
        PLAIN,
        dtype="bfloat16",
        override_generation_config='{"top_k": 3}',
        speculative_model="ngram",
        seed=7,
    )
    [note] = caplog.messages
    assert note == "trust_remote_code has no effect: nanoserve never runs code from a model's files"
    with pytest.raises(NanoserveError, match="unknown setting 'port'"):
        Settings.resolve("llm", {"model": "m", "port": 1}, {})


def test_auto_overrides_a_variable_and_variables_take_the_same_values():
    environ = {"NANOSERVE_MAX_MODEL_LEN": "2k", "NANOSERVE_DTYPE": "half"}
    assert settings_of("serve m", **environ) == replace(PLAIN, max_seq_len=2000, dtype="float16")
    assert settings_of("serve m --max-model-len auto", **environ).max_seq_len is None


def test_each_of_several_models_takes_the_same_options():
    first = shlex.quote('a,dtype=half,max-model-len=1K,served_model_name=["x","y"]')
    server = settings_of(f"serve {first} b,lora_modules=sql=/p,trust_remote_code=true")
    models = settings_of_each_model(server, "serve")
    assert (models[0].dtype, models[0].max_seq_len) == ("float16", 1024)
    router = settings_of("router", **settings_for_router(server, models).environment("router"))
    a, b = settings_of_each_model(router, "router")
    assert (a.model_names, b.adapter_paths) == (["x", "y"], {"sql": "/p"})
    for words, problem in (f"{first} y", "two models are named 'y'"), ("a,port=1", "whole server"):
        with pytest.raises(NanoserveError, match=problem):
            settings_of_each_model(settings_of(f"serve {words}"), "serve")


def test_the_model_may_still_follow_its_served_name():
    assert settings_of("serve --served-model-name x m") == replace(PLAIN, served_model_name="x")
    assert settings_of("worker -tp 1 m") == PLAIN
    assert settings_of("serve --served-model-name x y --model m").model_names == ["x", "y"]


def test_vllms_key_variable_is_the_key_unless_one_of_ours_is_set(monkeypatch, caplog):
    settings = settings_of("serve m", VLLM_API_KEY=KEY)
    assert client_keys(settings) == [KEY]
    assert client_keys(settings_of("serve m --api-keys our-own-key", VLLM_API_KEY=KEY)) == [
        "our-own-key"
    ]
    assert settings_of("worker m", VLLM_API_KEY=KEY).api_key is None
    [note] = caplog.messages
    assert "clients need the key in VLLM_API_KEY" in note
    assert KEY not in note
    assert "VLLM_API_KEY is empty" in refusal("serve m", VLLM_API_KEY="")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert KEY not in settings.environment("worker").values()


@pytest.mark.parametrize(
    "line",
    [
        f"--api-key {KEY} serve m",
        f"serve m --api-keyy {KEY}",
        f"serve m --api-keyy={KEY}",
        f"serve m '--api-key {KEY}'",
        f"serve m --api-key=first-key {KEY}",
        f"serve m -api-key {KEY}",
        f"serve m --api-key first-key -{KEY}",
        f"serve m --api-key '{KEY} '",
        f"serve m --api-key short {KEY}",
        f"serve m --api-key first-key {KEY},x",
        f"serve m --api-key first-key a/{KEY}",
        f"serve --api-key first-key {KEY}",
        f"serve m --hf-token {KEY}",
        f"scheduler --api_key {KEY}",
        f"profile --admin-key first-key {KEY}",
    ],
)
def test_no_error_shows_a_key(line):
    assert KEY not in refusal(line)


def test_a_model_after_the_key_does_not_become_a_key(tmp_path):
    for model in "owner/model", tmp_path:
        assert "name the model first" in refusal(f"serve a --api-key {KEY} {model}")


CONFIG = """\
# As in vLLM's documentation.
model: m
host: "127.0.0.1"
port: 6379
uvicorn-log-level: "info"
max_model_len: 8K
enforce-eager: yes
no-enable-prefix-caching: true
trust-remote-code: false
revision:
served-model-name: [3.10, café]
api-key:
  - 00123456
lora-modules:
  - a=/x
  - {name: b, path: /y}
override-generation-config:
  temperature: 0.5
"""
FROM_CONFIG = replace(
    PLAIN,
    http_port=6379,
    max_seq_len=8192,
    enforce_eager=True,
    enable_prefix_caching=False,
    served_model_name='["3.10", "caf\\u00e9"]',
    api_key="00123456",
    lora_modules="a=/x b=/y",
    override_generation_config='{"temperature": 0.5}',
)


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.encode("utf-16"),
        f"---\n{CONFIG}...\n".encode(),
    ],
    ids=["plain", "Windows", "PowerShell", "markers"],
)
def test_a_config_file_gives_its_settings(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    assert settings_of(f"serve --config {tmp_path}/c.yaml") == FROM_CONFIG


def test_flags_override_the_file_which_overrides_variables_and_suits_every_service(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(CONFIG)
    environ = {"NANOSERVE_MAX_SEQ_LEN": "5", "NANOSERVE_MAX_NUM_SEQS": "3"}
    settings = settings_of(f"serve other --http-port 1 --config {path}", **environ)
    assert settings == replace(FROM_CONFIG, model="other", http_port=1, max_num_seqs=3)
    assert settings_of(f"serve a b --config {path}").model == ""
    worker = settings_of(f"worker --config {path}")
    assert (worker.max_seq_len, worker.http_port, worker.api_key) == (8192, 8000, None)
    path.write_text("# nothing yet\n")
    assert settings_of(f"serve m --config {path}") == PLAIN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nmax-num-seq: 2", "line 2: unknown setting 'max_num_seq'; did you mean"),
        ("port: 1\nhttp_port: 2", "line 2: http_port is given twice"),
        ("port: [1]", "line 1: port must be an integer"),
        ("api-key:\nport: 1", "api_key is empty"),
        ("api-key: []", "api_key is empty"),
        ("api-key: ${KEY}", "variables are not expanded"),
        (f"api-key: {KEY}: x", "is not valid YAML at line 1"),
        (f"api-key: *{KEY}", "is not valid YAML at line 1"),
        (f"api-key: {{{KEY}: 1}}", "api_key must be"),
        (f"{{api-key:{KEY}}}", "with a space after the colon"),
        (f"api-key={KEY}", "must have a line NAME: VALUE"),
        ("\tport: 1", "indent with spaces"),
        ('port: "\\U00110000"', "is not valid YAML"),
        ('port: "\\U99999999"', "is not valid YAML"),
        ("port: 1\n---\nport: 2", "is not valid YAML at line 2"),
        ("hf-overrides: {a: !!python/name:len ''}", "is not plain YAML"),
        ("served-model-name: &a [*a]", "is not plain YAML"),
        (None, "No such file"),
    ],
)
def test_a_mistake_in_a_config_file_is_located_and_shows_no_key(tmp_path, text, words):
    path = tmp_path / "c.yaml"
    if text:
        path.write_text(text)
    message = refusal(f"serve m --config {path}")
    assert words in message
    assert KEY not in message


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("dtpye", "dtype"),
        ("maxNumSeqs", "max_num_seqs"),
        ("tensor_paralel_sise", "tensor_parallel_size"),
        ("tokens", None),
        ("post", "host"),
        ("max_num_tokens", None),
        ("data_parallel_size", None),
        ("tls_ca", None),
        ("x", None),
        ("", None),
    ],
)
def test_only_a_name_that_is_a_slip_away_is_suggested(word, meant):
    assert suggestion(word, SPECS) == (f"; did you mean {meant}?" if meant else "")


def test_a_flag_that_is_merely_similar_is_not_suggested():
    assert refusal("router m --tokens") == "nanoserve router does not take '--tokens'"
    assert suggestion("--tokenizer", ["--tokens-per-minute"]) == ""
