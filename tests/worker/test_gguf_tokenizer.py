"""Tests that a GGUF file's tokenizer gives the ids of the tokenizer that it was converted from."""

import io
import json
import random
import struct
from pathlib import Path

import gguf
import llguidance
import pytest
import sentencepiece
import tokenizers
import transformers
from gguf import TokenType
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from nanoserve import NanoserveError
from nanoserve.common.api.chat import Chat
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.detokenizer import Detokenizer
from nanoserve.router.text.generation_config import GenerationConfig
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.gguf.header import read_header
from nanoserve.worker.loading.gguf.tokenizer import read_text_assets, text_digests
from nanoserve.worker.sampling.grammar_compiler import GrammarCompiler
from tests.support.checkpoints import REAL_MODEL

FRAGMENTS = [
    *["the", "The", " token", "izer", "HTTPServer", "camelCase", "ǅ", "Ünï", "a", "aaaa"],
    *[" ", "  ", "   ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\r", "\xa0", "\u3000", "\x00"],
    *["1", "23", "4567890", "½", "٣", "'s", "'LL", "'", "...", "/", "?!", "_", "<", "|>"],
    *["北京", "ひら", "한글", "हिन्दी", "😀", "👩‍👩‍👧", "e\u0301", "é", "\u0301"],
]
CHAT = [
    {"role": "user", "content": "Héllo 😀\n\n  <b>12345</b> "},
    {"role": "assistant", "content": " It's\r\nme"},
    {"role": "user", "content": "北京"},
]
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def awkward_texts(*more_fragments, count=300):
    rng = random.Random(0)
    fragments = [*FRAGMENTS, *more_fragments]
    return ["".join(rng.choices(fragments, k=rng.randint(1, 12))) for _ in range(count)]


def ggml(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def byte_level(added=None, **values):
    """Metadata with a token for each byte, and then `added`, which maps tokens to their types."""
    added = added or {}
    types = [int(kind) for kind in [TokenType.NORMAL] * 256 + list(added.values())]
    defaults = ggml(model="gpt2", pre="gpt-2", tokens=[*BYTES, *added], token_type=types, merges=[])
    return defaults | ggml(**values)


def convert(metadata):
    return read_text_assets(metadata, len(metadata["tokenizer.ggml.tokens"]))


def router_tokenizer(metadata):
    return Tokenizer(convert(metadata))


def chat_ids(assets, tokenizer):
    return ChatTemplate(assets.chat_templates, tokenizer, False).encode(Chat(CHAT))


def stored_metadata(original, pre, folder):
    """Writes a transformers tokenizer to a file with llama.cpp's own package, and reads it back."""
    original.save_pretrained(folder)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    types = [TokenType.NORMAL] * len(tokens)
    for token_id, token in original.added_tokens_decoder.items():
        types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_header(folder / "model.gguf").metadata


def train_sentencepiece(**options):
    """With the options of Llama 2's and Gemma's tokenizers. Returns it, and its metadata."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*awkward_texts(), *Path(random.__file__).read_text().split("\n")]),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        character_coverage=0.995,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    tokens = [original.id_to_piece(token_id) for token_id in ids]
    types = [TokenType.NORMAL] * len(tokens)
    for token_id, token in enumerate(tokens):
        if original.is_byte(token_id):
            types[token_id] = TokenType.BYTE
        elif original.is_control(token_id):
            types[token_id] = TokenType.CONTROL
        elif token in options.get("user_defined_symbols", ()):
            types[token_id] = TokenType.USER_DEFINED
            tokens[token_id] = token.replace("▁", " ")  # as the converter does
    scores = [original.get_score(token_id) for token_id in ids]
    metadata = ggml(model="llama", tokens=tokens, scores=scores, token_type=list(map(int, types)))
    return original, metadata


def with_control_tokens(metadata, *tokens):
    more = ggml(tokens=list(tokens), scores=[-1000.0] * len(tokens), token_type=[3] * len(tokens))
    return metadata | {key: metadata[key] + values for key, values in more.items()}


@pytest.fixture(scope="module")
def llama():
    return train_sentencepiece(allow_whitespace_only_pieces=True)


@pytest.fixture(scope="module")
def gemma():
    symbols = ["<start_of_turn>", "<end_of_turn>", "<b>", "\n", "\n\n"]
    symbols += ["▁" * length for length in range(2, 9)]
    original, metadata = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=symbols)
    return original, metadata | ggml(add_space_prefix=False)


def test_a_real_tokenizer_keeps_its_ids_and_its_chat(tmp_path):
    original = transformers.PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)
    assets = convert(stored_metadata(original, "smollm", tmp_path))
    tokenizer = Tokenizer(assets)
    for text in awkward_texts("<|im_start|>", "<|im_end|>"):
        assert tokenizer.encode(text) == original.encode(text)
    expected = original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert chat_ids(assets, tokenizer) == expected
    assert original.eos_token_id in assets.eos_token_ids


def test_qwen_normalizes_text_though_older_files_do_not_say_so(tmp_path):
    original = transformers.Qwen2Tokenizer().train_new_from_iterator(awkward_texts(), 600)
    original.add_tokens(["<think>"])
    metadata = stored_metadata(original, "qwen2", tmp_path)
    metadata.pop("tokenizer.ggml.normalizer.nfc", None)
    tokenizer = router_tokenizer(metadata)
    for text in awkward_texts("<think>", "<|endoftext|>"):
        assert tokenizer.encode(text) == original.encode(text)
    unnormalized = router_tokenizer(metadata | {"tokenizer.ggml.normalizer.nfc": False})
    assert unnormalized.decode(unnormalized.encode("e\u0301")) == "e\u0301"


@pytest.mark.parametrize("pre", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_words_are_split_as_in_transformers(pre):
    assets = convert(byte_level(pre=pre, add_bos_token=False))
    ours = tokenizers.Tokenizer.from_str(assets.tokenizer_json).pre_tokenizer
    pattern = tokenizers.Regex(GGUF_PRE_TOKENIZER_SPLITS[pre])
    theirs = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    for text in awkward_texts():
        spans = [span for _, span in ours.pre_tokenize_str(text)]
        assert spans == [span for _, span in theirs.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("pre", "token", "words"),
    [
        ("refact", "<fim_prefix>", ["Ġ", "1", "2", "3", "4"]),
        ("refact", "<|start_of_role|>", ["Ġ1234"]),
        ("granite-docling", "<|im_sep|>", ["Ġ", "123", "4"]),
    ],
)
def test_a_misnamed_pre_tokenizer_is_recognized_by_a_token(pre, token, words):
    assets = convert(byte_level({token: TokenType.CONTROL}, pre=pre))
    pre_tokenizer = tokenizers.Tokenizer.from_str(assets.tokenizer_json).pre_tokenizer
    assert [word for word, _ in pre_tokenizer.pre_tokenize_str(" 1234")] == words


def test_llama_3_takes_a_whole_word_without_merges_and_adds_bos():
    added = {"hi": TokenType.NORMAL, "<|begin_of_text|>": TokenType.CONTROL}
    metadata = byte_level(added, pre="llama-bpe", bos_token_id=257)
    assert router_tokenizer(metadata).encode("hi") == [257, 256]
    assert router_tokenizer(metadata | ggml(add_bos_token=False)).encode("hi") == [256]
    misnamed = added | {"<|start_header_id|>": TokenType.CONTROL}
    early = byte_level(misnamed, pre="smaug-bpe", bos_token_id=257)
    assert router_tokenizer(early).encode("hi") == [257, 256]
    with_eos = metadata | ggml(eos_token_id=257, add_eos_token=True)
    assert router_tokenizer(with_eos).encode("hi") == [257, 256, 257]
    assert router_tokenizer(metadata | ggml(pre="dbrx")).encode("hi") == list(
        map(BYTES.index, "hi")
    )


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_sentencepiece_ids_equal_those_of_its_library_and_stream_back(family, request):
    original, metadata = request.getfixturevalue(family)
    tokenizer = router_tokenizer(metadata)
    prefix = " " if family == "llama" else ""
    for text in awkward_texts("<b>", count=500):
        token_ids = tokenizer.encode(text)
        assert token_ids == original.encode(text, add_bos=True)
        assert tokenizer.decode(token_ids[1:]) == text
        detokenizer = Detokenizer(tokenizer, [])
        assert "".join(detokenizer.push(each, False) for each in token_ids) == prefix + text


def test_user_defined_tokens_that_are_stored_as_normal_stay_whole(gemma):
    original, metadata = gemma
    text = "<start_of_turn>a<b>\n\n<0x0A><end_of_turn>"
    tokens = [original.id_to_piece(token_id) for token_id in range(original.vocab_size())]
    stored_types = metadata["tokenizer.ggml.token_type"]
    types = [1 if kind == TokenType.USER_DEFINED else kind for kind in stored_types]
    tokenizer = router_tokenizer(metadata | ggml(tokens=tokens, token_type=types))
    assert tokenizer.encode(text) == original.encode(text, add_bos=True)
    assert tokenizer.control_ids.keys() >= {"<start_of_turn>", "<end_of_turn>"}
    assert "<b>" not in tokenizer.control_ids


def test_without_scores_merges_are_ranked_by_id(llama, caplog):
    original, metadata = llama
    tokenizer = router_tokenizer(metadata | ggml(scores=[-1000.0] * original.vocab_size()))
    # Unlike Llama 2, the original ranks runs of spaces high.
    for text in [text for text in awkward_texts() if "  " not in f" {text}"]:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
    assert "no token scores" in caplog.text


@pytest.mark.parametrize(
    ("control_tokens", "more", "expected"),
    [
        ([], {}, "▁▁a</s>▁b"),
        ([], ggml(add_space_prefix=False), "▁a</s>b"),
        ([], {"general.architecture": "gemma2"}, "▁a</s>b"),
        ([], {"general.architecture": "gemma3"}, "▁a</s>b"),
        ([], {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "▁a</s>b"),
        ([], {"tokenizer.ggml.metaspace.prepend_scheme": "always"}, "▁a</s>▁b"),
        (["[INST]"], {}, "▁a</s>b"),
        ([], {"tokenizer.chat_template": "{{ bos_token + ' [INST] ' }}"}, "▁a</s>b"),
        ([], {"tokenizer.chat_template": "{{ bos_token + '[INST] ' }}"}, "▁▁a</s>▁b"),
    ],
)
def test_where_a_space_is_put_before_text(llama, control_tokens, more, expected):
    assets = convert(with_control_tokens(llama[1], *control_tokens) | more)
    tokenizer = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
    assert "".join(tokenizer.encode(" a</s>b").tokens) == f"<s>{expected}"
    has_no_prefix = {False, "gemma2", "gemma3"} & set(more.values())
    assert tokenizer.encode("a").tokens[1] == ("a" if has_no_prefix else "▁a")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<|end|>"], "a <|end|>\nb <|endoftext|> c"),
        (["<|end|>", "<|placeholder1|>"], "a <|end|>b <|endoftext|> c"),
        (["<|end|>", "<|/tool|>", "<|tag|>"], "a <|end|>b <|endoftext|> c"),
        (["<|end|>", "<|im_sep|>", "<|dummy_0|>"], "a<|end|>b<|endoftext|>c"),
    ],
)
def test_the_tokens_of_phi_swallow_white_space(tokens, expected):
    added = dict.fromkeys([*tokens, "<|endoftext|>"], TokenType.CONTROL)
    tokenizer = router_tokenizer(byte_level(added))
    assert tokenizer.decode(tokenizer.encode("a <|end|>\nb <|endoftext|> c")) == expected


@pytest.mark.parametrize("family", ["llama", "gemma", "byte level"])
def test_grammars_see_the_bytes_that_the_router_streams(family, request):
    if family == "byte level":
        metadata = byte_level({"[PAD256]": TokenType.UNUSED, "<|im_end|>": TokenType.CONTROL})
    else:
        _, metadata = request.getfixturevalue(family)
    assets = convert(metadata)
    tokenizer = Tokenizer(assets)
    text = '{"a":    "é😀"}\n\n'
    grammar = llguidance.LLMatcher.grammar_from_lark(
        f"start: {json.dumps(text, ensure_ascii=False)}"
    )
    initial_matcher = GrammarCompiler(assets).acquire(grammar, "").compiled.result()
    rng = random.Random(0)
    for _ in range(10):
        matcher = initial_matcher.deep_copy()
        written = b""
        while not matcher.is_accepting():
            allowed = [each for each in range(tokenizer.size) if matcher.validate_tokens([each])]
            token_id = rng.choice(allowed)
            assert matcher.consume_token(token_id)
            written += tokenizer.token_bytes(token_id)
        assert written == text.encode()


def test_control_tokens_stop_tokens_and_padding():
    added = {
        "<｜end▁of▁sentence｜>": TokenType.CONTROL,  # noqa: RUF001
        "<turn>": TokenType.CONTROL,
        "<|im_end|>": TokenType.USER_DEFINED,  # as older converters stored these two
        "<|user|>": TokenType.USER_DEFINED,
        "<end_of_turn>": TokenType.NORMAL,
        "[PAD261]": TokenType.UNUSED,
        "</s>": TokenType.USER_DEFINED,
        "<think>": TokenType.USER_DEFINED,
        "[PAD264]": TokenType.USER_DEFINED,
        "[PAD0]": TokenType.UNUSED,
    }
    comma = BYTES.index(",")
    ids = {"bos_token_id": comma, "eos_token_id": 256, "eot_token_id": 257}
    ids["eos_token_ids"] = [259, 999]
    assets = convert(byte_level(added, padding_token_id=2**32 - 1, **ids))
    tokenizer = Tokenizer(assets)
    assert list(assets.eos_token_ids) == [256, 257, 258, 259, 260]
    assert (assets.vocab_size, tokenizer.size) == (266, 264)
    assert sorted(tokenizer.control_ids.values()) == list(range(256, 262))
    assert tokenizer.encode("".join(list(added)[:8])) == list(range(256, 264))
    assert b"".join(map(tokenizer.token_bytes, [comma, *range(256, 264)])) == b",</s><think>"
    assert tokenizer.named_tokens == {"bos_token": ",", "eos_token": next(iter(added))}


def test_gpt_oss_goes_on_after_its_reasoning_and_takes_whole_words():
    names = "<|endoftext|>", "<|return|>", "<|end|>", "<|call|>", "<|channel|>"
    added = dict.fromkeys(names, TokenType.CONTROL) | {"hi": TokenType.NORMAL}
    assets = convert(byte_level(added, pre="gpt-4o", eos_token_id=256))
    assert list(assets.eos_token_ids) == [256, 257, 259]
    assert Tokenizer(assets).encode("hi<|end|>") == [261, 258]


def test_gemma_4_has_merges_and_its_markers_are_control_tokens():
    control = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
    markers = ["<|tool_response>", "<|channel>", "<channel|>", '<|"|>']
    plain = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁ab\n",
        "▁a",
        "ab",
        "▁▁",
        "\n\n",
        "</s>",
    ]
    tokens = control + markers + plain
    types = [3] * len(control) + [4] * len(markers) + [1] * len(plain)
    merges = ["a b", "▁ ▁", "▁ a", "\n \n"]
    assets = convert(
        ggml(model="gemma4", tokens=tokens, token_type=types, merges=merges, bos_token_id=2)
    )
    original = transformers.GemmaTokenizer(
        vocab={token: token_id for token_id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=control + markers,
    )
    tokenizer = Tokenizer(assets)
    for text in awkward_texts(" ab", "</s>", *markers):
        assert tokenizer.encode(text) == [2, *original.encode(text, add_special_tokens=False)]
    assert sorted(tokenizer.control_ids) == sorted(control + markers)
    assert tokenizer.decode(assets.eos_token_ids) == "<eos><turn|><|tool_response>"


def test_named_templates_and_sampling_defaults():
    [stored_float] = struct.unpack("f", struct.pack("f", 0.6))
    metadata = byte_level(suppress_tokens=[7]) | {
        "tokenizer.chat_template": "A",
        "tokenizer.chat_template.tool_use": "B",
        "tokenizer.chat_templates": ["tool_use"],
        "general.sampling.temp": stored_float,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.5,
    }
    assets = convert(metadata)
    assert dict(assets.chat_templates) == {"default": "A", "tool_use": "B"}
    config = GenerationConfig(assets, 256, {}, "model")
    defaults = config.defaults
    assert (defaults.temperature, defaults.top_k, defaults.repetition_penalty) == (0.6, 20, 1.5)
    assert list(config.bans(has_grammar=False).token_ids) == [7]


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (ggml(pre="qwen2"), {"tokenizer"}),
        (ggml(tokens=BYTES[::-1]), {"tokenizer"}),
        ({"tokenizer.chat_template.tool_use": "B"}, {"chat template"}),
        ({"general.sampling.top_p": 0.5}, {"generation config"}),
        ({"general.name": "other"}, set()),
    ],
)
def test_a_digest_changes_with_its_part(change, parts):
    before = text_digests(byte_level())
    after = text_digests(byte_level() | change)
    assert {name for name in before if before[name] != after[name]} == parts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ggml(pre=None), "does not name a pre-tokenizer; convert the model again"),
        (ggml(pre="default"), "does not name a pre-tokenizer"),
        (ggml(pre="new\nline"), r"'new\\nline' is not supported; set tokenizer to the original"),
        (ggml(model=None), "tokenizer.ggml.model is missing"),
        (ggml(model="t5"), "'t5' is not supported"),
        (ggml(model="llama"), "tokenizer.ggml.scores is missing"),
        (ggml(remove_extra_whitespaces=True), "remove_extra_whitespaces is not supported"),
        (ggml(tokens=[]), "it has no tokens"),
        (ggml(tokens=[1, 2]), "must be a str"),
        (ggml(tokens=[*BYTES[1:], "a"]), "the token 'a' twice"),
        (ggml(tokens=[*BYTES[1:], "\udcff"]), "is not UTF-8"),
        (ggml(token_type=[1]), "1 entries for 256 tokens"),
        (ggml(merges=None), "merges is missing"),
        (ggml(merges=["a b"]), "the merge 'a b' does not fit"),
        (ggml(eos_token_id=256), "must be a token id below 256"),
        (ggml(add_bos_token=True), "adds BOS, but lacks"),
        ({"tokenizer.chat_template": 5}, "is not UTF-8 text"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_in_one_line(change, message):
    with pytest.raises(NanoserveError, match=message) as refusal:
        convert(byte_level() | change)
    assert str(refusal.value).isprintable()
