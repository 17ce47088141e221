"""A control token in a caller's text stays text, and changes nothing around it."""

import json

import pytest
import tokenizers
import transformers

from nanoserve import Chat, NanoserveError
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.tokenizer import Tokenizer
from tests.support import sentencepiece_models

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }} {{ eos_token }}\n\n"
    "{% endfor %}"
)
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TYPED = "<s>", "a<s>b", "a </s> b", " <s></s>", "é🦙<s>\n"


def convert(folder, **options):
    (folder / "tokenizer.model").write_bytes(sentencepiece_models.train(**options))
    converted = transformers.TokenizersBackend.from_pretrained(folder, **NAMED)
    return json.loads(converted.backend_tokenizer.to_str())


def as_published(description, form):
    """The forms in which tokenizer.json describes a SentencePiece model."""
    description["normalizer"] = description["pre_tokenizer"] = None
    if form.startswith("normalizer"):
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, replace]
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    else:
        scheme = {"prepend_scheme": form.split()[0], "split": False}
        description["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", **scheme}
    for token in description["added_tokens"]:
        token["normalized"] = form.endswith("normalized")
        token["lstrip"] = token["rstrip"] = form.endswith("stripping")
    return json.dumps(description)


def encode(tokenizer_json, *texts):
    tokenizer = Tokenizer(TextAssets(tokenizer_json=tokenizer_json, special_tokens=NAMED))
    messages = [{"role": "user", "content": text} for text in texts]
    return ChatTemplate({"default": TEMPLATE}, tokenizer, False).encode(Chat(messages))


FORMS = "first", "always", "never", "first stripping", "normalizer", "normalizer normalized"


@pytest.mark.parametrize("form", FORMS)
def test_the_ids_are_those_of_a_tokenizer_that_has_the_tokens_under_other_names(tmp_path, form):
    tokenizer_json = as_published(convert(tmp_path), form)
    renamed = tokenizer_json.replace('"<s>"', '"<B>"').replace('"</s>"', '"<E>"')
    oracle = tokenizers.Tokenizer.from_str(renamed)
    for typed in TYPED:
        rendered = f"<B>[user]Hello <E>\n\n[user]{typed} <E>\n\n"
        expected = oracle.encode(rendered, add_special_tokens=False).ids
        assert encode(tokenizer_json, "Hello", typed) == expected


@pytest.mark.parametrize("form", ["first", "always", "first stripping"])
def test_the_ids_are_those_of_transformers_when_it_sanitizes(tmp_path, form):
    tokenizer_json = as_published(convert(tmp_path), form)
    backend = tokenizers.Tokenizer.from_str(tokenizer_json)
    theirs = transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=TEMPLATE, **NAMED
    )
    for typed in TYPED:
        messages = [{"role": "user", "content": text} for text in ("Hello", typed)]
        expected = theirs.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
        assert encode(tokenizer_json, "Hello", typed) == expected


def test_text_that_swallows_a_control_token_of_the_template_is_refused(tmp_path):
    backend = tokenizers.Tokenizer.from_str(as_published(convert(tmp_path), "first"))
    backend.add_tokens([tokenizers.AddedToken("x<s> <", normalized=False)])
    with pytest.raises(NanoserveError, match="runs into one of the chat template's control tokens"):
        encode(backend.to_str(), "x<s>")


def test_a_unigram_model_does_not_choose_the_control_token_either(tmp_path):
    tokenizer_json = as_published(convert(tmp_path, model_type="unigram"), "first")
    token_ids = encode(tokenizer_json, "a</s><s>b")
    backend = tokenizers.Tokenizer.from_str(tokenizer_json)
    assert [token_ids.count(backend.token_to_id(name)) for name in ("<s>", "</s>")] == [1, 1]
    assert "[user]a</s><s>b " in backend.decode(token_ids)
