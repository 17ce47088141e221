"""Scripts that were written for vLLM or nano-vLLM, run with `LLM`."""

import pickle
import re
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tqdm import tqdm

import nanoserve
from nanoserve import (
    LLM,
    Chat,
    Client,
    GuidedDecodingParams,
    LoRARequest,
    NanoserveError,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import oracle, oracle_greedy, oracle_logits
from tests.support.local import greedy
from tests.support.pooling_models import save_encoder, write_modules
from tests.support.tools import QUESTION, TOOLS

SCRIPTS = Path(__file__).with_name("vllm_scripts")


@pytest.fixture(scope="module")
def llm(thinking_model):
    with LLM(thinking_model) as llm:
        yield llm


def run_script(name, model):
    """Changes only the imports and the model, and returns the script's variables."""
    source = (SCRIPTS / name).read_text()
    source = re.sub(r"from vllm\S* import", "from nanoserve import", source)
    source = re.sub(r'model="[^"]+"', f"model={str(model)!r}", source)
    variables = {}
    exec(compile(source, name, "exec", dont_inherit=True), variables)
    variables["llm"].close()
    return variables


def test_the_quickstart_script(tiny_model, capsys):
    script = run_script("quickstart.py", tiny_model)
    printed = capsys.readouterr().out
    model = oracle(tiny_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    for prompt, output in zip(script["prompts"], script["outputs"], strict=True):
        prompt_ids = tokenizer(prompt).input_ids
        [choice] = output.outputs
        assert (output.prompt, output.prompt_token_ids) == (prompt, prompt_ids)
        assert [choice.token_ids] == oracle_greedy(model, [prompt_ids], len(choice.token_ids))
        logits = oracle_logits(model, prompt_ids + choice.token_ids)[len(prompt_ids) - 1 : -1]
        top = logits.log_softmax(-1).topk(2)
        assert [list(each) for each in choice.logprobs] == top.indices.tolist()
        assert [each.rank for each in choice.logprobs[0].values()] == [1, 2]
        assert choice.cumulative_logprob == pytest.approx(top.values[:, 0].sum().item(), abs=1e-3)
        assert f"{prompt!r} -> {output.text!r}" in printed
    [from_ids] = script["from_ids"]
    assert (from_ids.prompt, from_ids.outputs) == (None, script["outputs"][0].outputs)


def test_the_model_card_script(thinking_model):
    script = run_script("model_card.py", thinking_model)
    [output] = script["outputs"]
    expected = transformers.AutoTokenizer.from_pretrained(thinking_model).apply_chat_template(
        script["messages"],
        tools=script["tools"],
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )
    assert (output.prompt, output.prompt_token_ids) == (expected, script["token_ids"])
    assert output.outputs == script["by_hand"][0].outputs
    assert 0 < len(output.outputs[0].token_ids) <= 24


def test_the_structured_outputs_script(tiny_model):
    script = run_script("structured.py", tiny_model)
    assert [mood in ("angry", "calm") for mood in script["moods"]] == [True] * 3
    assert [each.index for each in script["outputs"][0].outputs] == [0, 1, 2]
    [choice] = script["outputs"][1].outputs
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)


def test_nano_vllms_tokenizer_and_exit(tiny_model):
    llm = LLM(tiny_model, kvcache_block_size=256, num_kvcache_blocks=-1, max_model_len=256)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model)
    ours = llm.tokenizer
    assert (ours("é <s>").input_ids, ours.eos_token) == (
        theirs("é <s>").input_ids,
        theirs.eos_token,
    )
    assert (llm.get_tokenizer() is ours, nanoserve.__version__) == (True, version("nanoserve"))
    llm.exit()
    with pytest.raises(NanoserveError, match="closed"):
        llm.generate("a")


def test_outputs_keep_the_reasoning_and_the_calls_in_their_text(llm):
    chat = Chat(QUESTION, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    bias = {llm.tokenizer.convert_tokens_to_ids('"'): 10}
    params = SamplingParams(seed=1, max_tokens=400, logit_bias=bias)
    [output] = llm.chat(chat, params, chat_template_kwargs={"enable_thinking": False})
    [choice] = output.outputs
    assert (output.text, output.finish_reason, choice.finish_reason) == ("", "tool_calls", "stop")
    assert choice.text == llm.tokenizer.decode(choice.token_ids)
    assert re.match(rf'\s*<tool_call>\s*{{"name": "{output.tool_calls[0].name}"', choice.text)

    [output] = llm.chat(QUESTION, greedy(9), chat_template_kwargs={"always_think": True})
    assert (output.text, output.outputs[0].text.strip()) == ("", output.reasoning.strip())


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_chats_outputs_end_where_its_text_does(llm, keeps_stop):
    letter = llm.tokenizer.convert_tokens_to_ids("a")
    options = {"allowed_token_ids": [letter], "include_stop_str_in_output": keeps_stop}
    for stop, reason in ({"stop": "aa"}, "aa"), ({"stop_token_ids": [letter]}, letter):
        minimum = 3 if "stop" in stop else 0
        [output] = llm.chat(QUESTION, SamplingParams(min_tokens=minimum, **stop, **options))
        assert (output.outputs[0].text, output.outputs[0].stop_reason) == (output.text, reason)


def test_a_chat_can_be_continued(llm):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert llm.chat(messages, greedy(1), **options)[0].prompt.endswith("assistant\nIt is")
    assert "assistant" not in llm.chat(QUESTION, greedy(1), add_generation_prompt=False)[0].prompt


def test_prompt_logprobs_read_both_ways_and_survive_pickling(tiny_model, tiny_server):
    params = greedy(1, prompt_logprobs=1)
    [output] = pickle.loads(pickle.dumps(LLM(tiny_model).generate([5, 6, 7], params)))
    first, second, _ = output.prompt_logprobs
    assert (dict(first), first.logprob, next(iter(second))) == ({}, None, 6)
    assert (second[6].logprob, second[second.top[0].token_id].rank) == (second.logprob, 1)
    with Client(tiny_server.address) as client:
        assert client.generate([5, 6, 7], params).prompt_logprobs == output.prompt_logprobs


def test_prompts_as_dictionaries(llm):
    text = "a" * 40
    ids = llm.tokenizer.encode(text)
    llm.generate(text, greedy(1))
    prompts = [
        TextPrompt(prompt=text, cache_salt="x"),
        TokensPrompt(prompt_token_ids=np.array(ids)),
    ]
    salted, plain = llm.generate(prompts, greedy(3), priority=None, lora_request=None)
    assert (salted.outputs, salted.prompt_token_ids) == (plain.outputs, ids)
    assert (salted.num_cached_tokens, plain.num_cached_tokens, plain.finished) == (0, 32, True)


def test_sampling_params_can_be_assigned_and_are_checked_when_used(llm, tiny_server):
    params = llm.get_default_sampling_params()
    params.max_tokens = 2
    params.stop = "a string"
    assert llm.get_default_sampling_params().max_tokens is None
    with Client(tiny_server.address) as client:
        params.ignore_eos = True
        assert len(llm.generate("a", params)[0].token_ids) == 2
        assert len(client.generate("a", params).token_ids) == 2
        params.top_p = 7
        for caller in llm, client:
            with pytest.raises(NanoserveError, match="top_p must be"):
                caller.generate("a", params)
    with pytest.raises(AttributeError, match="did you mean max_tokens"):
        params.max_token = 1
    older = SamplingParams(guided_decoding=GuidedDecodingParams(regex="a"), detokenize=False)
    assert older == SamplingParams(regex="a")
    with pytest.raises(NanoserveError, match="cannot go together"):
        SamplingParams(regex="a", structured_outputs={"regex": "b"})


def test_use_tqdm_may_make_the_bar(llm):
    bars = []

    def make_bar(**options):
        bars.append(tqdm(**options | {"disable": False, "file": sys.stdout}))
        return bars[-1]

    llm.generate(["a", "b"], greedy(1), use_tqdm=make_bar)
    assert [(bar.n, bar.total) for bar in bars] == [(2, 2)]


def test_a_lora_request_names_any_folder(tiny_model, tmp_path):
    folders = [save_adapter(tmp_path / f"{seed}/adapter", tiny_model, seed) for seed in (1, 2)]
    models = [*(adapted_oracle(tiny_model, each) for each in folders), oracle(tiny_model)]
    expected = [oracle_greedy(model, [[1, 2, 3]], 6)[0] for model in models]
    requests = [*(LoRARequest("same", 1, str(each)) for each in folders), None]
    with LLM(tiny_model, enable_lora=True, max_lora_rank=8) as llm:
        outputs = llm.generate([[1, 2, 3]] * 3, greedy(6), lora_request=requests)
        assert [output.token_ids for output in outputs] == expected
        with pytest.raises(NanoserveError, match="snapshot_download"):
            llm.generate("a", lora_request=LoRARequest("a", 1, "owner/adapter"))
    assert (folders[0] / "adapter_config.json").exists()
    with LLM(tiny_model, enable_lora=True, lora_dir=tmp_path / "1") as llm:
        assert (
            llm.generate([1, 2, 3], greedy(6), lora_request=requests[0])[0].token_ids == expected[0]
        )
        with pytest.raises(NanoserveError, match="enable_lora=True and no lora_dir"):
            llm.generate("a", lora_request=requests[1])


def test_embed_and_score(tmp_path_factory):
    texts = ["the cat", "a dog, a bird"]
    embedder = save_encoder(tmp_path_factory.mktemp("embedder"))
    write_modules(
        embedder, Pooling={"word_embedding_dimension": 48, "pooling_mode_cls_token": True}
    )
    with LLM(model=embedder, runner="pooling") as llm:
        with mock.patch.object(llm, "_submit", wraps=llm._submit) as submit:
            outputs = llm.embed([texts[0], {"prompt": texts[1], "cache_salt": "team"}])
        assert [call.args[0].cache_salt for call in submit.call_args_list] == [":", ":team"]
        assert [each.outputs.embedding for each in outputs] == llm.embed(texts)
        assert pickle.loads(pickle.dumps(outputs[0])).prompt_token_ids == llm.tokenizer.encode(
            texts[0]
        )
        theirs = transformers.AutoTokenizer.from_pretrained(embedder)
        assert llm.tokenizer(texts, padding=True).input_ids == theirs(texts, padding=True).input_ids
        cosine = torch.cosine_similarity(*torch.tensor(outputs), dim=0).item()
        assert [each.outputs.score for each in llm.score(texts[0], texts)] == pytest.approx(
            [1, cosine]
        )

    reranker = save_encoder(tmp_path_factory.mktemp("reranker"), head="ForSequenceClassification")
    with LLM(model=reranker, task="score") as llm:
        expected = [dict(llm.rerank(query, texts)) for query in ("a", "b")]
        assert [each.outputs.score for each in llm.score("a", texts)] == [
            expected[0][0],
            expected[0][1],
        ]
        scores = [each.outputs.score for each in llm.score(["a", "b"], texts)]
        assert scores == [expected[0][0], expected[1][1]]
        with pytest.raises(NanoserveError, match="3 queries"):
            llm.score(["a", "b", "c"], texts)


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("from nanoserve import EngineArgs", ImportError, "options to LLM"),
        ("llm.beam_search", AttributeError, "SamplingParams(n=...)"),
        ("llm.generat", AttributeError, "no attribute 'generat'"),
        ("llm.chat(QUESTION, chat_template='x')", NanoserveError, "give chat_template to LLM"),
        ("llm.generate(['a'], use_tdqm=False)", TypeError, "'use_tdqm'"),
        ("llm.generate({'prompt': 'a', 'multi_modal_data': {}})", NanoserveError, "text or token"),
        ("llm.generate(prompt_token_ids=[[1]])", NanoserveError, "token ids as the prompts"),
        ("llm.generate(llm.tokenizer('a'))", NanoserveError, 'give its ["input_ids"]'),
        ("llm.generate({'prompt_ids': [1]})", NanoserveError, "cannot have 'prompt_ids'"),
        ("llm.generate({'prompt_token_ids': 'a'})", NanoserveError, "must be a list"),
        ("llm.generate('a', lora_request=LoRARequest('a', 1, '.'))", NanoserveError, "enable_lora"),
    ],
)
def test_what_is_not_supported_says_what_to_do(llm, code, error, words):
    with pytest.raises(error, match=re.escape(words)):
        exec(code, globals() | {"llm": llm})
