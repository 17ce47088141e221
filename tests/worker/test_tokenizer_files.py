"""Tokenizers and templates in each form that transformers reads, and the setting `tokenizer`."""

import json
import sys

import pytest
import sentencepiece
import tokenizers
import transformers

from nanoserve import LLM, Chat, NanoserveError, SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.worker.loading.formats import open_checkpoint, open_served_checkpoint
from tests.support import sentencepiece_models
from tests.support.checkpoints import (
    END,
    START,
    VOCAB_SIZE,
    edit_json,
    oracle,
    oracle_greedy,
    save_checkpoint,
    save_tokenizer,
)
from tests.support.gguf_files import TinyGguf
from tests.support.hub import NAME, running_hub
from tests.support.local import greedy, text_assets, text_pipeline
from tests.support.servers import run_cli

TEXTS = "Return the 12 numbers", " a  b\n\tc ", "é ﬁ 🦙", "a</s>b <s> c<|endoftext|>d"
MESSAGES = [{"role": "user", "content": "Hello there"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


def without_tokenizer(folder, model_type="llama", **options):
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "config.json", model_type=model_type, vocab_size=500)
    if options:
        edit_json(folder / "tokenizer_config.json", **options)


def save_vocab_and_merges(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS * 3, 300, special_tokens=["<|endoftext|>"])
    tokenizer.save_model(str(folder))


def assert_tokenizes_as_transformers(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    pipeline = text_pipeline(folder)
    for text in TEXTS:
        assert list(pipeline.encode(text)) == theirs.encode(text)
        assert pipeline.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text))
    chat_ids = theirs.apply_chat_template(MESSAGES, return_dict=False)
    assert list(pipeline.encode(Chat(MESSAGES))) == chat_ids
    assert theirs.eos_token_id in pipeline.generation_config.eos_token_ids


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", LLAMA),
        ("llama", LLAMA | {"legacy": True, "add_eos_token": True}),
        ("llama", LLAMA | {"add_prefix_space": False}),
        ("llama", LLAMA | {"bos_token": {"__type": "AddedToken", "content": "<s>"}}),
        ("mistral", LLAMA | {"pad_token": "<pad>", "additional_special_tokens": ["<|endoftext|>"]}),
    ],
)
def test_only_a_sentencepiece_model(model_copy, model_type, options):
    without_tokenizer(model_copy, model_type, **options)
    (model_copy / "tokenizer.model").write_bytes(sentencepiece_models.train())
    assert_tokenizes_as_transformers(model_copy)


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({"add_dummy_prefix": False}, LLAMA),
        ({"model_type": "unigram", "normalization_rule_name": "nmt_nfkc"}, LLAMA),
        ({}, LLAMA | {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "unk_token": ""}),
    ],
)
def test_sentencepiece_decides_where_transformers_misreads_it(model_copy, training, options):
    without_tokenizer(model_copy, **options)
    content = sentencepiece_models.train(**training)
    (model_copy / "tokenizer.model").write_bytes(content)
    original = sentencepiece.SentencePieceProcessor(model_proto=content)
    pipeline = text_pipeline(model_copy)
    for text in TEXTS[:3]:
        assert list(pipeline.encode(text)) == original.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>"}),
    ],
)
def test_only_a_vocabulary_and_its_merges(model_copy, model_type, options):
    without_tokenizer(model_copy, model_type, **options)
    save_vocab_and_merges(model_copy)
    assert_tokenizes_as_transformers(model_copy)


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "  \n", "\n \n"])
def test_merges_as_an_editor_leaves_them(model_copy, line_end):
    without_tokenizer(model_copy, "gpt2")
    save_vocab_and_merges(model_copy)
    expected = text_assets(model_copy)
    path = model_copy / "merges.txt"
    path.write_bytes(path.read_text().replace("\n", line_end).encode("utf-8-sig"))
    assert text_assets(model_copy) == expected


def test_a_model_that_embeds_may_have_only_a_vocabulary_and_its_merges(model_copy):
    without_tokenizer(model_copy, "roberta")
    (model_copy / "chat_template.jinja").unlink()
    save_vocab_and_merges(model_copy)
    edit_json(model_copy / "config.json", architectures=["RobertaModel"])
    assets = open_checkpoint(str(model_copy)).read_text_assets(500)
    expected = transformers.AutoTokenizer.from_pretrained(model_copy).encode(TEXTS[0])
    assert tokenizers.Tokenizer.from_str(assets.tokenizer_json).encode(TEXTS[0]).ids == expected


def test_a_model_with_only_a_sentencepiece_model_generates(tmp_path):
    save_checkpoint(tmp_path, vocab_size=sentencepiece_models.NUM_PIECES)
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).unlink()
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_models.train())
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("Return the")
    llm = LLM(tmp_path)
    [answer] = llm.generate("Return the", greedy(8))
    assert answer.token_ids == oracle_greedy(oracle(tmp_path), [prompt], 8)[0]
    [answer] = llm.generate("Return the", SamplingParams(regex=" (yes|no)"))
    assert answer.text in (" yes", " no")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.json": "{}"}, "tokenizer.json is missing, and so are .*; set tokenizer to"),
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "is not a SentencePiece model; set tokenizer"),
        ({"tokenizer.model": ""}, "tokenizer.model is damaged"),
        ({"vocab.json": "{", "merges.txt": "a b"}, "vocab.json is not valid JSON"),
        ({"vocab.json": '{"a": null}', "merges.txt": "a b"}, "the id of 'a' must be an integer"),
        ({"vocab.json": '{"a": 0}', "merges.txt": "a b"}, "cannot read vocab.json and merges.txt"),
        (
            {"tokenizer.model": "", "tokenizer_config.json": '{"auto_map": ["a.B", null]}'},
            "the code that tokenizer_config.json names never runs",
        ),
    ],
)
def test_a_vocabulary_that_cannot_be_read_is_named(model_copy, files, message):
    without_tokenizer(model_copy, "gpt2")
    for name, text in files.items():
        (model_copy / name).write_text(text)
    with pytest.raises(NanoserveError, match=message):
        text_assets(model_copy)


def test_merges_without_a_class_that_splits_text_are_refused(model_copy):
    without_tokenizer(model_copy, "llama")
    save_vocab_and_merges(model_copy)
    with pytest.raises(NanoserveError, match="tokenizer_class"):
        text_assets(model_copy)


NAMES = "bos_token", "eos_token", "unk_token", "pad_token", "image_token", "audio", "a_token"


@pytest.mark.parametrize(
    ("config", "special_tokens_map"),
    [
        ({"extra_special_tokens": {"image_token": "<|a|>", "audio": "<|b|>"}}, {}),
        ({"image_token": "<|a|>", "extra_special_tokens": {"image_token": "<|b|>"}}, {}),
        ({"model_specific_special_tokens": {"audio": "<|a|>"}}, {}),
        ({"extra_special_tokens": ["<|a|>"], "a_token": "<|b|>"}, {}),
        ({}, {"extra_special_tokens": {"audio": "<|a|>"}, "bos_token": "<|start|>"}),
        ({"added_tokens_decoder": {}}, {"bos_token": "<|start|>"}),
        ({"tokenizer_class": "GPT2Tokenizer"}, {}),
        ({"tokenizer_class": "GPT2Tokenizer", "unk_token": None}, {}),
    ],
)
def test_a_template_gets_the_variables_that_transformers_gives(
    model_copy, config, special_tokens_map
):
    backend = tokenizers.Tokenizer.from_file(str(model_copy / "tokenizer.json"))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(model_copy / "tokenizer.json"))
    edit_json(model_copy / "config.json", vocab_size=300)
    edit_json(model_copy / "tokenizer_config.json", **config)
    edit_json(model_copy / "special_tokens_map.json", **special_tokens_map)
    names = *NAMES, "extra_special_tokens", "tools", "documents", "add_generation_prompt"
    shown = "".join(f"{name}={{{{ {name} | default('-') }}}} " for name in names)
    (model_copy / "chat_template.jinja").write_text(shown + "{{ messages[0].content }}")
    theirs = transformers.AutoTokenizer.from_pretrained(model_copy)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    pipeline = text_pipeline(model_copy)
    assert pipeline.decode(pipeline.encode(Chat(MESSAGES))) == expected


@pytest.mark.parametrize("in_files", [True, False])
def test_named_templates_as_transformers_saves_them(model_copy, in_files):
    theirs = transformers.AutoTokenizer.from_pretrained(model_copy)
    with_tools = "{{ tools | tojson }}" + TEMPLATE
    theirs.chat_template = {"default": TEMPLATE, "tool_use": with_tools, "rag": "R"}
    (model_copy / "chat_template.jinja").unlink()
    theirs.save_pretrained(model_copy, save_jinja_files=in_files)
    assert (model_copy / "additional_chat_templates").exists() == in_files
    pipeline = text_pipeline(model_copy, tool_format="hermes")
    for tools in None, TOOLS:
        expected = theirs.apply_chat_template(MESSAGES, tools, return_dict=False)
        assert list(pipeline.encode(Chat(MESSAGES, tools=tools))) == expected


@pytest.mark.parametrize("filename", ["additional_chat_templates/tool_use.jinja", "merges.txt"])
def test_each_file_is_in_the_fingerprint(model_copy, filename):
    without_tokenizer(model_copy, "gpt2")
    save_vocab_and_merges(model_copy)
    before = open_checkpoint(str(model_copy)).text_digests()
    (model_copy / filename).parent.mkdir(exist_ok=True)
    (model_copy / filename).write_text("a b")
    assert open_checkpoint(str(model_copy)).text_digests() != before


@pytest.fixture
def other_tokenizer(tmp_path):
    """It lowercases, and has another EOS and another template."""
    folder = tmp_path / "tokenizer"
    save_tokenizer(folder)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit_json(folder / "tokenizer_config.json", eos_token="<|start|>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def assert_uses(llm, tokenizer_folder, weights):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    prompt = theirs.apply_chat_template(MESSAGES, return_dict=False)
    [answer] = llm.chat(MESSAGES, greedy(6))
    assert answer.token_ids == oracle_greedy(oracle(weights), [prompt], 6)[0]
    assert llm._pipeline.generation_config.eos_token_ids == [START, END]


def test_the_setting_replaces_the_tokenizer_and_the_template(model_copy, other_tokenizer):
    own = open_checkpoint(str(model_copy)).text_digests()
    (model_copy / "tokenizer.json").unlink()
    assert_uses(LLM(model_copy, tokenizer=other_tokenizer), other_tokenizer, model_copy)
    settings = Settings(model=str(model_copy), tokenizer=str(other_tokenizer))
    replaced = open_served_checkpoint(settings).text_digests()
    assert {name for name in own if own[name] != replaced[name]} == {"tokenizer", "chat template"}


def test_the_setting_serves_a_gguf_file_whose_tokenizer_is_unknown(tmp_path, other_tokenizer):
    tiny = TinyGguf(tmp_path / "expanded")
    changes = {"tokenizer.ggml.pre": "unheard-of", "general.sampling.top_k": 7}
    path = tiny.save(tmp_path / "sha256-0123", changes)  # as Ollama names it
    with pytest.raises(NanoserveError, match=r"unheard-of.*set tokenizer"):
        LLM(path)
    llm = LLM(path, tokenizer=other_tokenizer, dtype="float32", cpu_kernels="reference")
    assert_uses(llm, other_tokenizer, tiny.expanded)
    assert llm._pipeline.generation_config.defaults.top_k == 7


def test_a_tokenizer_setting_that_cannot_work_is_named(tiny_model, other_tokenizer):
    def refusal(tokenizer, **settings):
        with pytest.raises(NanoserveError) as caught:
            LLM(tiny_model, tokenizer=tokenizer, **settings)
        return str(caught.value)

    assert refusal("./absent").startswith("tokenizer './absent' is not a folder")
    assert "name a folder or a repository" in refusal(other_tokenizer / "tokenizer.json")
    assert refusal(other_tokenizer, tokenizer_revision="v2").startswith("tokenizer_revision appl")
    model = json.loads((other_tokenizer / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {f"word{index}": index for index in range(256, 300)}
    edit_json(other_tokenizer / "tokenizer.json", model=model)
    assert f"it has 300 tokens, and the model has {VOCAB_SIZE}" in refusal(other_tokenizer)


PIN_AND_OPEN = """
import sys
from nanoserve.common.config.settings import Settings
from nanoserve.local_cluster import _download
from nanoserve.worker.loading.formats import open_served_checkpoint
model, tokenizer, revision = sys.argv[1:]
given = Settings(model=model, tokenizer=tokenizer, tokenizer_revision=revision or None)
settings = _download(given)
print(settings.tokenizer_revision, open_served_checkpoint(settings).text_digests())
"""


@pytest.mark.slow
def test_a_tokenizer_on_the_hub_is_pinned_and_then_needs_no_network(
    tiny_model, other_tokenizer, tmp_path
):
    def pin_and_open(revision=""):
        arguments = "-c", PIN_AND_OPEN, tiny_model, NAME, revision
        return run_cli(*arguments, command=[sys.executable], env=hub.env).stdout

    local = open_served_checkpoint(Settings(model=tiny_model, tokenizer=str(other_tokenizer)))
    with running_hub(tmp_path / "cache") as hub:
        hub.push(other_tokenizer)
        expected = f"{hub.main} {local.text_digests()}\n"
        assert pin_and_open() == expected
        hub.failures["."] = 401
        assert pin_and_open() == pin_and_open(hub.main) == expected
