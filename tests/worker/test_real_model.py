"""Real weights: SmolLM2-135M-Instruct against transformers and itself, and two Granite models."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from nanoserve import LLM, SamplingParams
from nanoserve.kernels.cpu.library import usable_instruction_sets
from tests.support.checkpoints import (
    REAL_MODEL,
    assert_answers_match,
    oracle,
    oracle_greedy,
    oracle_logits,
)
from tests.support.local import all_logits, greedy
from tests.support.servers import request, serve

PROMPTS = [
    "The capital of France is",
    "A",
    "def fibonacci(n):\n    ",
    "SELECT name, COUNT(*) FROM users WHERE",
    '{"name": "Ada", "languages": [',
    "17 * 23 = 391, and 18 * 23 =",
    "Roses are red,\nviolets are blue,\n",
    "Dear Sir or Madam,\n\nI am writing to complain about",
    "<|im_start|>user\nWhy do cats purr?<|im_end|>\n<|im_start|>assistant\n",
    "Érase una vez un pequeño pueblo en España",
    "Die Größe des Universums ist",
    "Москва является столицей",
    "Η Αθήνα είναι η πρωτεύουσα",  # noqa: RUF001
    "北京是中国的首都。上海是",
    "こんにちは、今日の天気は",
    "안녕하세요, 오늘은",
    "مرحبا بالعالم، اليوم",
    "भारत की राजधानी",
    "My favourite emoji: 😀🎉👩‍👩‍👧🇫🇷 😀🎉",
    "The river rose through the night, and by morning the lower town was under water. " * 12,
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def truth(tokenizer):
    return oracle_greedy(oracle(REAL_MODEL), [tokenizer.encode(prompt) for prompt in PROMPTS], 64)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_greedy_fp32_through_the_cluster_equals_transformers(ranks, truth, tokenizer):
    def stream(prompt):
        call = server.stub.GenerateStream(
            request(prompt, max_tokens=64, temperature=0, ignore_eos=True)
        )
        deltas = [message.delta for message in call]
        return [t for delta in deltas for t in delta.token_ids], "".join(d.text for d in deltas)

    flags = "--dtype", "float32", "--tensor-parallel-size", ranks
    with serve(REAL_MODEL, *flags) as server, ThreadPoolExecutor(len(PROMPTS)) as pool:
        answers = list(pool.map(stream, PROMPTS))
    assert answers == [(ids, tokenizer.decode(ids, skip_special_tokens=True)) for ids in truth]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_greedy_fp32_chats_with_granite_equal_transformers(model):
    questions = "Why do cats purr?", "Écris une fonction Python qui inverse une liste. 😀"
    chats = [[{"role": "user", "content": question}] for question in questions]
    # The engine is closed before the oracle loads, because each takes up to 5 GiB.
    with LLM(model, dtype="float32", max_seq_len=256, max_num_seqs=2) as llm:
        answers = llm.chat(chats, greedy(32, logprobs=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert_answers_match(oracle(model), prompts, answers)


@pytest.mark.slow
def test_bf16_logits_are_as_close_to_fp32_as_those_of_transformers(tokenizer):
    token_ids = tokenizer.encode("\n".join(PROMPTS))
    truth = oracle_logits(oracle(REAL_MODEL), token_ids)
    theirs = oracle_logits(oracle(REAL_MODEL, torch.bfloat16), token_ids) - truth
    for kernels in usable_instruction_sets():
        ours = all_logits(REAL_MODEL, token_ids, cpu_kernels=kernels) - truth
        print(
            f"{kernels}: mean error {ours.abs().mean():.4f}; transformers {theirs.abs().mean():.4f}"
        )
        assert ours.abs().mean() <= theirs.abs().mean()
        assert ours.abs().max() <= theirs.abs().max()


@pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")
@pytest.mark.slow
def test_a_seeded_request_gives_the_same_tokens_however_it_is_run():
    prompt = PROMPTS[-1][:400]
    params = SamplingParams(seed=7, temperature=1.2, top_p=0.95, max_tokens=64, ignore_eos=True)
    rng = random.Random(0)
    others = [rng.choices(range(100, 10_000), k=rng.randint(1, 60)) for _ in range(31)]

    llm = LLM(REAL_MODEL, dtype="bfloat16")
    [alone] = llm.generate(prompt, params)
    [cached] = llm.generate(prompt, params)
    assert (alone.usage.cached_tokens, cached.usage.cached_tokens) == (0, 80)

    crowded = LLM(REAL_MODEL).generate([*others[:15], prompt, *others[15:]], params)[15]
    settings = {"max_num_batched_tokens": 7, "kvcache_block_size": 64, "num_threads": 1}
    [chunked] = LLM(REAL_MODEL, enforce_eager=True, **settings).generate(prompt, params)

    tight = LLM(REAL_MODEL, num_kvcache_blocks=10)
    preempted = tight.generate([[100], prompt], params)[1]  # the younger one gives way
    assert tight._engine.scheduler.num_preemptions > 0

    for answer in cached, crowded, chunked, preempted:
        assert answer.token_ids == alone.token_ids
    reseeded = SamplingParams(**vars(params) | {"seed": 8})
    assert llm.generate(prompt, reseeded)[0].token_ids != alone.token_ids


def test_int8_predicts_nearly_the_same(tokenizer):
    """Guards against coarse scales, on the hard first tokens; a benchmark has the perplexity."""
    token_ids = tokenizer.encode("\n".join(PROMPTS[:9]))
    exact = all_logits(REAL_MODEL, token_ids).log_softmax(1)
    for setting in "quantization", "kv_cache_dtype":
        ours = all_logits(REAL_MODEL, token_ids, **{setting: "int8"}).log_softmax(1)
        assert 0 < (exact.exp() * (exact - ours)).sum(1).mean() < 0.02


def test_a_chat_ends_by_itself_with_the_answer():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [answer] = LLM(REAL_MODEL).chat(question, SamplingParams(temperature=0))
    assert "Paris" in answer.text
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", 2)
