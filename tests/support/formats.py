"""Runs answers through the router's text pipeline and the workers' grammars, without a model."""

import json
from functools import cache
from typing import NamedTuple

import jsonschema
import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from nanoserve.common.api.completion import join_calls
from nanoserve.common.api.request import Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.text_options import TextOptions
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from nanoserve.router.text.tool_formats.tag_calls import TagFormat

EOS = 256
FORMATS = [*TOOL_FORMATS.values(), *REASONING_FORMATS.values()]
MARKERS = sorted({marker for each in FORMATS for marker in each.markers})
# How a tokenizer may have the markers: hidden from the text, as ordinary added tokens, or not.
MARKER_KINDS = "control", "added", "text"


class Parsed(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # of a name and its arguments, which stay text if they are not JSON


@cache
def byte_tokenizer(marker_kind):
    """Has a token for each byte, so that an answer is cut at every possible place."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    if marker_kind == "control":
        tokenizer.add_special_tokens(MARKERS)
    elif marker_kind == "added":
        tokenizer.add_tokens(MARKERS)
    return tokenizer


@cache
def _grammar_tokenizer(marker_kind):
    return LLTokenizer(byte_tokenizer(marker_kind).to_str(), eos_token=EOS)


class TemplateOnlyModel:
    """A chat template and a tokenizer. A test says what the model answers."""

    def __init__(self, template, marker_kind="control", **settings):
        self.marker_kind = marker_kind
        self.tokenizer = byte_tokenizer(marker_kind)
        assets = TextAssets(
            tokenizer_json=self.tokenizer.to_str(),
            special_tokens={"bos_token": "", "eos_token": "</s>"},
            chat_templates={"default": template},
            vocab_size=self.tokenizer.get_vocab_size(),
            eos_token_ids=[EOS],
            generation_config_json="{}",
        )
        self.pipeline = TextPipeline(assets, TextOptions(Settings(model="none", **settings)))

    def prepare(self, chat, resumed=(), **params):
        request = Request(chat, SamplingParams(seed=0, **params), request_id="a", resumed=resumed)
        return self.pipeline.prepare(request, max_seq_len=1 << 20)

    def encode(self, answer):
        return self.tokenizer.encode(answer).ids if isinstance(answer, str) else answer

    def stream(self, chat, answer, last_token_id=EOS, **options):
        """Returns the pieces of an answer, which is given as text or as token ids."""
        choice = self.prepare(chat, **options).choices[0]
        updates = [Update(token_id=token_id) for token_id in self.encode(answer)]
        pieces = []
        for update in [*updates, Update(token_id=last_token_id, ending=Ending.ENDING_STOP_TOKEN)]:
            if not choice.finish_reason:
                choice.advance(update)
                pieces.append(choice.take())
        return pieces

    def parse(self, chat, answer, **options):
        return joined(self.stream(chat, answer, **options))

    def matcher(self, chat, **params):
        grammar = self.prepare(chat, **params).logits_processing.grammar
        matcher = LLMatcher(_grammar_tokenizer(self.marker_kind), grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, chat, answer, **params):
        matcher = self.matcher(chat, **params)
        for token_id in self.encode(answer):
            if not _allowed(matcher)[token_id]:
                return False
            matcher.consume_token(token_id)
        return matcher.is_accepting()

    def random_answers(self, chat, count, seed=0, **params):
        """Yields token ids that the grammar allows. Markers and punctuation are favoured."""
        rng = np.random.default_rng(seed)
        size = self.tokenizer.get_vocab_size()
        weights = np.ones(size)
        weights[EOS] = 60
        weights[self.encode('"<>/{}[],:\n')] = 12
        # Where a marker is ordinary text, only this can end a string in reasonable time.
        formats = self.pipeline.formats
        markers = [*formats.tool_format.markers, formats.tool_format.list_closing or "}", '"']
        if formats.reasoning_format:
            markers += formats.reasoning_format.markers
        if isinstance(formats.tool_format, TagFormat):
            markers += [formats.tool_format.padding + formats.tool_format.value_closing] * 2
        spelt_markers = [byte_tokenizer("text").encode(each).ids for each in markers]
        spelt_markers += map(self.encode, markers)
        start = self.matcher(chat, **params)
        for _ in range(count):
            matcher = start.deep_copy()
            token_ids = []
            while token_ids[-1:] != [EOS]:
                chances = weights * _allowed(matcher)[:size]
                assert chances.any(), self.pipeline.decode(token_ids)
                assert len(token_ids) < 20_000, "the answer does not end"
                chosen = [int(rng.choice(size, p=chances / chances.sum()))]
                marker = spelt_markers[rng.integers(len(spelt_markers))]
                if rng.random() < 0.4 and matcher.validate_tokens(marker) == len(marker):
                    chosen = marker
                token_ids += chosen
                matcher.consume_tokens(chosen)
            yield token_ids[:-1]


def _allowed(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")


def calls_in(pieces):
    return join_calls(call for piece in pieces for call in piece.tool_calls)


def joined(pieces):
    calls = []
    for call in calls_in(pieces):
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            calls.append((call.name, call.arguments))
    reasoning = "".join(piece.reasoning for piece in pieces)
    return Parsed(reasoning, "".join(piece.text for piece in pieces), tuple(calls))


def assert_random_calls_are_valid(model, chat, count, seed=0):
    schemas = {tool["name"]: tool["parameters"] for tool in chat.callable_tools}
    for token_ids in model.random_answers(chat, count, seed):
        pieces = model.stream(chat, token_ids)
        parsed = joined(pieces)
        answer = model.pipeline.decode(token_ids)
        assert (parsed.text, pieces[-1].finish_reason) == ("", "tool_calls"), answer
        for name, arguments in parsed.calls:
            validator = jsonschema.Draft202012Validator(schemas[name])
            assert validator.is_valid(arguments), (answer, arguments)
