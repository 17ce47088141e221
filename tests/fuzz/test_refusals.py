"""The message for each kind of damage that is too rare for the usual number of random cases."""

import http.client
import json
import struct
from contextlib import closing
from functools import partial

import pytest
import torch

from nanoserve import LLM, NanoserveError, SamplingParams
from nanoserve.router.keys.keys_file import KeyEntry, parse_keys_file
from nanoserve.worker.device import memory
from tests.support.checkpoints import edit_json, edit_weights, save_checkpoint
from tests.support.local import greedy, text_pipeline
from tests.support.pooling_models import save_pooling_decoder
from tests.support.tools import QUESTION

DEEP_TEMPLATE = "{{ " + "(" * 999 + " }}"
SAVE_RERANKER = partial(save_pooling_decoder, head="ForSequenceClassification")


@pytest.mark.parametrize("escape", ["\\U00110000", "\\U99999999"])
def test_an_escape_beyond_unicode_in_the_keys_file(escape):
    with pytest.raises(NanoserveError, match="keys_file is not valid YAML"):
        parse_keys_file(f'a: {{key: "{escape}"}}'.encode(), KeyEntry())


@pytest.mark.parametrize("name", ["9" * 5000, "a\nb", "a\0", "\ud800"], ids=range(4))
def test_an_index_that_names_an_impossible_file(model_copy, name):
    (model_copy / "model.safetensors").unlink()
    edit_json(model_copy / "model.safetensors.index.json", weight_map={"lm_head.weight": name})
    with pytest.raises(NanoserveError, match=r"it refers to '.*, which cannot be a file's name"):
        LLM(model_copy)


def test_a_tensor_whose_layer_has_thousands_of_digits(model_copy):
    extra = {f"model.layers.{'9' * 5000}.weight": torch.zeros(1)}
    edit_weights(model_copy, lambda tensors: tensors.update(extra))
    with pytest.raises(NanoserveError, match=r"model\.layers\.999.* is not used"):
        LLM(model_copy)


def test_a_template_that_is_nested_too_deeply_fails_only_chats(model_copy):
    with pytest.raises(NanoserveError, match=r"cannot use chat_template .* recursion"):
        text_pipeline(model_copy, chat_template=DEEP_TEMPLATE)
    (model_copy / "chat_template.jinja").write_text(DEEP_TEMPLATE)
    llm = LLM(model_copy)
    assert llm.generate("a", greedy(1))[0].token_ids
    with pytest.raises(NanoserveError, match="the chat template failed: maximum recursion"):
        llm.chat(QUESTION)


@pytest.mark.parametrize("save", [save_checkpoint, save_pooling_decoder, SAVE_RERANKER])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"special_tokens": {}}, "cannot add its"),
        ({"single": []}, "drops or repeats"),
    ],
)
def test_a_post_processor_that_cannot_frame_a_text(tmp_path, save, change, message):
    save(tmp_path)
    path = tmp_path / "tokenizer.json"
    edit_json(path, post_processor=json.loads(path.read_text())["post_processor"] | change)
    with pytest.raises(NanoserveError, match=f"the post_processor of tokenizer.json {message}"):
        LLM(tmp_path)


@pytest.mark.parametrize("save", [save_checkpoint, save_pooling_decoder])
def test_a_token_id_for_which_the_library_would_take_gigabytes(tmp_path, save):
    save(tmp_path)
    path = tmp_path / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    model["vocab"]["a"] = 2**31 - 1
    edit_json(path, model=model)
    with pytest.raises(NanoserveError, match="the id of 'a' must be below 10,000,000, not 2147"):
        LLM(tmp_path)


def test_a_context_whose_rope_table_does_not_fit(model_copy, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1 << 30)
    edit_json(model_copy / "config.json", max_position_embeddings=2**31 - 1)
    with pytest.raises(NanoserveError, match=r"RoPE table for 2,147,483,647 .*; lower max_seq_len"):
        LLM(model_copy)
    assert LLM(model_copy, max_seq_len=64).generate("a", greedy(1))[0].token_ids


def test_a_token_that_is_too_long_for_grammars_turns_only_them_off(model_copy, caplog):
    edit_json(model_copy / "tokenizer_config.json", bos_token="[" * 2000)
    llm = LLM(model_copy)
    assert "structured output is off" in caplog.text
    assert llm.generate([1, 2], greedy(1))[0].token_ids
    with pytest.raises(NanoserveError) as caught:
        llm.generate([1, 2], SamplingParams(regex="a"))
    assert caught.value.reason == "INVALID_GRAMMAR"


def test_a_compressed_frame_without_an_encoding_is_the_callers_fault(tiny_server):
    headers = {"content-type": "application/connect+proto"}
    path = "/nanoserve.v1.InferenceService/GenerateStream"
    with closing(http.client.HTTPConnection(tiny_server.http.removeprefix("http://"))) as client:
        client.request("POST", path, struct.pack(">BI", 1, 1) + b"a", headers)
        reply = client.getresponse().read()
    assert b'"invalid_argument"' in reply
    assert b"compressed message without compression" in reply
