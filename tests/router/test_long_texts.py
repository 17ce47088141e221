"""A long text is tokenized in windows, and refused or cut without reading all of it."""

import random
import string
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

from nanoserve import Chat, NanoserveError, SamplingParams
from nanoserve.common.api.pooling import EmbeddingRequest, RerankingRequest
from nanoserve.common.api.request import Request
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets
from nanoserve.router.text import pooling, truncation, windows
from nanoserve.router.text import tokenizer as tokenizer_module
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.truncation import TokenLimit
from tests.support.formats import TemplateOnlyModel
from tests.support.local import ROOT

PROSE = (ROOT / "docs" / "architecture.md").read_text()[:12_000]
DIGITS = "1" * 8_000_000
TEMPLATE = "{% for each in messages %}{{ each.content }}</s>{% endfor %}"


@cache
def trained(kind):
    """Returns a tokenizer that is built as the named family's are."""
    options = {"vocab_size": 600, "special_tokens": ["<unk>"], "show_progress": False}
    if kind == "llama3":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+|."), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    elif kind == "llama2":
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        steps = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
        tokenizer.normalizer = normalizers.Sequence(list(steps))
        trainer = trainers.BpeTrainer(**options)
    elif kind == "bert":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    tokenizer.train_from_iterator([*PROSE.splitlines(), *["123 111 231"] * 50], trainer)
    tokenizer.add_special_tokens([AddedToken("<strips>", lstrip=True, rstrip=True)])
    return tokenizer, Tokenizer(TextAssets(tokenizer_json=tokenizer.to_str()))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LENGTH", 2048)
    monkeypatch.setattr(tokenizer_module, "WINDOW_LENGTH", 2048)
    monkeypatch.setattr(tokenizer_module, "_MAX_BATCH_LENGTH", 2048)
    monkeypatch.setattr(windows, "_OVERLAP", 256)


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the windows that have been tokenized."""
    lengths = []

    def counting(tokenizer, text):
        for window in windows.encode_in_windows(tokenizer, text):
            lengths.append(len(window.encoding))
            yield window

    monkeypatch.setattr(tokenizer_module, "encode_in_windows", counting)
    return lengths


@pytest.fixture(scope="module")
def pipeline():
    return TemplateOnlyModel(TEMPLATE).pipeline


def hard_texts():
    rng = random.Random(0)
    yield PROSE
    yield "".join(rng.choices(string.digits, k=7000))
    yield "".join(rng.choices(["é", "e\u0301", "😀", "中", " ", "\n", "the", "<strips>"], k=4000))
    # Each of these has few tokens in some tokenizer.
    for run in " ", "\0", "中":
        yield f"a {run * 7000} b"
    yield f"a{' ' * 5000}<strips>{' ' * 5000}b"


@pytest.mark.parametrize("kind", ["llama3", "llama2", "bert", "unigram"])
def test_windows_give_the_whole_texts_tokens_and_refuse_none(kind, small_windows, monkeypatch):
    theirs, ours = trained(kind)
    for text in hard_texts():
        expected = theirs.encode(text).ids
        assert ours._floor.of(text) <= len(expected)
        assert ours.encode_within(text, TokenLimit(len(expected))) == expected, text[:20]
        with monkeypatch.context() as patch:
            patch.setattr(TokenLimit, "affords_whole", lambda *_: False)
            assert ours.encode_within(text, TokenLimit(len(expected))) == expected, text[:20]
        assert ours.encode_within(text, TokenLimit(20, "right")) == expected[:20]
    assert ours.encode_within(PROSE, TokenLimit(20, "left")) == theirs.encode(PROSE).ids[-20:]


def test_a_prompt_that_fits_gets_its_own_tokens_where_windows_would_not(small_windows, monkeypatch):
    # The run's last character decides how all the others pair up.
    pieces = [("a", -9.0), ("b", -9.0), ("aa", -1.0), ("ab", -1.0)]
    theirs = tokenizers.Tokenizer(
        models.Unigram([("<unk>", 0.0), ("c", -9.0), ("ca", -9.5), *pieces], 0)
    )
    ours = Tokenizer(TextAssets(tokenizer_json=theirs.to_str()))
    monkeypatch.setattr(truncation, "_CHEAP_TOKENS", 0)
    texts = [f"c{'a' * length}b" for length in (7000, 7001)]
    expected = [theirs.encode(text).ids for text in texts]
    limit = TokenLimit(max(map(len, expected)))
    assert [ours.encode_within(text, limit) for text in texts] == expected
    assert [ours.encode_revealing(text, str, limit) for text in texts] == expected
    by_windows = limit._replace(is_for_model=False)
    assert [ours.encode_within(text, by_windows) for text in texts] != expected


def test_padding_is_not_tokenized_whole(small_windows, monkeypatch):
    _, ours = trained("bert")
    monkeypatch.setattr(truncation, "_CHEAP_BYTES", 4096)
    monkeypatch.setattr(tokenizer_module, "_encode", None)
    assert len(ours.encode_within(f"a{' ' * 10_000}a", TokenLimit(512))) == 2


def test_only_a_tokenizer_that_keeps_every_digit_has_a_floor():
    floors = {kind: trained(kind)[1]._floor.of("1" * 3000) for kind in ("llama3", "bert")}
    assert floors == {"llama3": 1000, "bert": 0}


def chat_of(text):
    return Chat([{"role": "user", "content": text}])


@pytest.mark.parametrize("max_seq_len", [8192, 1 << 20])
@pytest.mark.parametrize("make_prompt", [str, chat_of])
def test_digits_are_refused_from_their_bytes(pipeline, tokenized, make_prompt, max_seq_len):
    words = f"has at least 8,000,000 tokens .* maximum context length is {max_seq_len:,}"
    with pytest.raises(NanoserveError, match=words) as caught:
        pipeline.prepare(Request(make_prompt(DIGITS)), max_seq_len)
    assert (caught.value.reason, caught.value.limit) == ("PROMPT_TOO_LONG", max_seq_len)
    assert not tokenized


def test_tokenizing_alone_has_a_limit_too(pipeline, tokenized):
    with pytest.raises(NanoserveError, match="one call can tokenize 2,097,152"):
        pipeline.encode(DIGITS)
    assert not tokenized


@pytest.mark.parametrize("make_prompt", [str, chat_of, lambda text: chat_of(f"</s>{text}</s>")])
def test_a_text_is_read_only_as_far_as_it_is_needed(pipeline, tokenized, make_prompt):
    prompt = make_prompt(f"a{' ' * 2_000_000}z")
    with pytest.raises(NanoserveError, match="has at least"):
        pipeline.prepare(Request(prompt), 8192)
    assert len(tokenized) == 1
    short_ids = pipeline.encode(make_prompt(f"a{' ' * 200}z"))
    for side, expected in ("left", short_ids[-100:]), ("right", short_ids[:100]):
        params = SamplingParams(truncate_prompt_tokens=100, truncation_side=side)
        assert tuple(pipeline.prepare(Request(prompt, params), 8192).prompt_token_ids) == expected
    assert sum(tokenized) < 2 * windows.WINDOW_LENGTH


def test_a_prompt_that_is_a_little_too_long_is_counted_exactly(pipeline):
    with pytest.raises(NanoserveError, match="has 40,000 tokens"):
        pipeline.prepare(Request("1" * 40_000), 32_768)


def test_a_typed_control_token_stays_text_in_any_window(pipeline, small_windows):
    text = "some </s> text " * 600
    token_ids = pipeline.encode(chat_of(text))
    assert pipeline.decode(token_ids) == f"{text}</s>"
    assert len(token_ids) == len(text) + 1


def test_a_chat_cannot_swell_through_its_escapes(pipeline):
    chat = Chat([{"role": "user", "content": "a"}], template_arguments={"x": "|" * 1_000_000})
    with pytest.raises(NanoserveError, match="too many control tokens"):
        pipeline.encode(chat)


@pytest.mark.parametrize(
    ("make_request", "field"),
    [
        (lambda **options: EmbeddingRequest(["a", " " * 2_000_000], **options), "inputs[1]"),
        (lambda **options: EmbeddingRequest([[1] * 2_000_000], **options), "inputs[0]"),
        (lambda **options: RerankingRequest("a", [" " * 2_000_000], **options), "documents[0]"),
        (lambda **options: RerankingRequest(" " * 2_000_000, ["a"], **options), "query"),
    ],
)
def test_an_input_to_pool_is_read_only_as_far_as_needed(
    pipeline, tokenized, monkeypatch, make_request, field
):
    # A query is read further than it is kept, to tell whether a document is longer.
    monkeypatch.setattr(pooling, "_MAX_COMPARED_TOKENS", 600)
    limits = Capabilities(max_seq_len=512, pooled_size=8)
    with pytest.raises(NanoserveError, match="maximum context length is 512") as caught:
        list(pipeline.pooling.prepare(make_request(), limits, ""))
    assert caught.value.field == field
    *_, state = pipeline.pooling.prepare(make_request(truncate=True), limits, "")
    assert state.num_prompt_tokens == 512
    assert sum(tokenized) < 3 * windows.WINDOW_LENGTH
