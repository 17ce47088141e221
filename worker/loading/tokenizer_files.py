"""A tokenizer and its chat templates, in the files that transformers saves."""

import hashlib
import json
import re
from typing import Any

import tokenizers

from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.errors import Reason, first_line, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.auto_tokenizer import default_named_tokens, load_auto_tokenizer
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.stop_tokens import STOP_TOKENS
from nanoserve.worker.loading.transformers_files import quiet_transformers, temporary_copies

_TOKENIZER_JSON = "tokenizer.json"
_SENTENCEPIECE_MODEL = "tokenizer.model"
_TOKEN_IDS = "vocab.json"
_MERGES = "merges.txt"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
# The files of each form of a vocabulary. The first form that is there is the one that counts.
_VOCABULARIES = (_TOKENIZER_JSON,), (_SENTENCEPIECE_MODEL,), (_TOKEN_IDS, _MERGES)
# transformers chooses only between these two templates, unless its caller names another.
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_COMPANION_FILES = _CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS, *_TEMPLATE_FILES.values()
TOKENIZER_FILES = (*(name for form in _VOCABULARIES for name in form), *_COMPANION_FILES)

_SAMPLE = "The first 12 ﬁles of the café were tokenized."
_ID_LIMIT = 10_000_000  # the first number of eight digits
_NO_TOKEN_ID = 2**32 - 1


def check_post_processor(
    files: ModelFiles, tokenizer: tokenizers.Tokenizer, is_for_pairs: bool
) -> None:
    """The library loads a template that drops the text, or that names an undefined token."""
    if tokenizer.post_processor is None:
        return
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_TOKEN_ID)
    texts = [text, text] if is_for_pairs else [text]
    subject = f"the post_processor of {_TOKENIZER_JSON}"
    try:
        token_ids = tokenizer.post_processor.process(*texts).ids
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # It panics, and a panic is no Exception.
        problem = f"{subject} cannot add its special tokens: {first_line(error)}"
        raise files.fault(problem) from error
    if token_ids.count(_NO_TOKEN_ID) != len(texts):
        raise files.fault(f"{subject} drops or repeats the text")


class TokenizerFiles:
    """Converts the files for a model that generates. They may lie apart from its weights."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    def find_vocabulary(self) -> tuple[str, ...]:
        """The names of the files that hold the vocabulary, or none if they are missing."""
        return next((form for form in _VOCABULARIES if all(map(self.files.find, form))), ())

    def read_vocabulary(self) -> dict[str, str | bytes | None]:
        """The contents of those files by name, as transformers can read them."""
        filenames = self.find_vocabulary()
        for filename in {_TOKENIZER_JSON, _TOKEN_IDS} & set(filenames):
            self._check_largest_id(filename)
        if _TOKEN_IDS in filenames:
            for token, token_id in self.files.read_json(_TOKEN_IDS).items():
                if type(token_id) is not int:  # The library would leave the token out.
                    problem = f"the id of {quote(token)} must be an integer, not {quote(token_id)}"
                    raise self.files.fault(f"{_TOKEN_IDS}: {problem}")
        return {filename: self._read(filename) for filename in filenames}

    def download(self) -> None:
        self.find_vocabulary()
        for filename in *_COMPANION_FILES, "config.json":
            self.files.find(filename)

    def read(self) -> TextAssets:
        """Fills in the tokenizer, its special tokens, its stop ids and the chat templates."""
        vocabulary = self.find_vocabulary()
        if not vocabulary:
            others = "and so are tokenizer.model, and vocab.json or merges.txt"
            advice = "set tokenizer to a folder or a hub name that has this model's"
            raise self.files.fault(f"{_TOKENIZER_JSON} is missing, {others}; {advice}")
        is_complete = vocabulary == (_TOKENIZER_JSON,)
        tokenizer = self._load_complete() if is_complete else self._convert(vocabulary)
        check_post_processor(self.files, tokenizer.backend_tokenizer, is_for_pairs=False)
        named_tokens = self._default_tokens(tokenizer) | tokenizer.special_tokens_map

        stop_ids = []
        if "eos_token" in named_tokens:
            stop_ids.append(tokenizer.convert_tokens_to_ids(named_tokens["eos_token"]))
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special and token.content in STOP_TOKENS:
                stop_ids.append(token_id)
        return TextAssets(
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
            special_tokens=named_tokens,
            chat_templates=self._read_templates(),
            eos_token_ids=stop_ids,
        )

    def digests(self) -> dict[str, str]:
        """They are taken of the text, so a file's encoding does not change them."""
        options = self.files.read_json(_CONFIG)
        options.pop("chat_template", None)
        config = self.files.read_json("config.json")
        tokenizer = [
            [self._content_digest(filename) for filename in self.find_vocabulary()],
            self.files.read_json(_ADDED_TOKENS),
            options,
            self.files.read_json(_SPECIAL_TOKENS),
            [config.get("model_type"), config.get("tokenizer_class")],  # they choose the class
        ]
        return {"tokenizer": digest(tokenizer), "chat template": digest(self._read_templates())}

    def _check_largest_id(self, filename: str) -> None:
        """The library takes memory for each id up to the largest, and aborts if there is none."""
        # To parse a real file would take a second, and few hold a number of this length.
        if not re.search(r'"\s*:\s*[0-9]{8}', self.files.read_text(filename) or ""):
            return
        token_ids: Any = self.files.read_json(filename)
        if filename == _TOKENIZER_JSON:
            model = token_ids.get("model")
            token_ids = model.get("vocab") if isinstance(model, dict) else None
        for token, token_id in token_ids.items() if isinstance(token_ids, dict) else ():
            if type(token_id) is int and token_id >= _ID_LIMIT:
                problem = f"must be below {_ID_LIMIT:,}, not {quote(token_id)}"
                raise self.files.fault(f"{filename}: the id of {quote(token)} {problem}")

    def _load_complete(self) -> Any:
        """AutoTokenizer would rebuild some tokenizers from their class. This keeps the file's."""
        contents = self.read_vocabulary() | {_ADDED_TOKENS: self._read(_ADDED_TOKENS)}
        contents[_CONFIG] = json.dumps(self._token_settings())
        with quiet_transformers() as transformers, temporary_copies(contents) as folder:
            try:
                return transformers.TokenizersBackend.from_pretrained(folder)
            except Exception as error:  # the libraries raise nothing narrower
                problem = f"cannot read {_TOKENIZER_JSON}, or a token that a file beside it adds"
                cause = first_line(error.__cause__ or error)
                raise self.files.fault(f"{problem}: {cause}") from error

    def _convert(self, vocabulary: tuple[str, ...]) -> Any:
        """These files do not say how to split a text, so the tokenizer's class decides that."""
        stored_options = self.files.read_json(_CONFIG)
        if stored_options.get("auto_map"):
            problem = f"it has no {_TOKENIZER_JSON}, and the code that {_CONFIG} names never runs"
            advice = f"set tokenizer to a folder or a hub name that has a {_TOKENIZER_JSON}"
            raise self.files.fault(f"{problem}; {advice}", Reason.UNSUPPORTED_MODEL)
        # An empty name, as in the first conversions of LLaMA, stands for the vocabulary's own.
        merged = stored_options | self._token_settings()
        options = {key: value for key, value in merged.items() if value != ""}
        config = self.files.read_json("config.json")
        contents = self.read_vocabulary() | {_ADDED_TOKENS: self._read(_ADDED_TOKENS)}
        if _SENTENCEPIECE_MODEL not in vocabulary:
            tokenizer = load_auto_tokenizer(self.files, config, options, contents)
            if tokenizer.backend_tokenizer.pre_tokenizer is None:
                problem = "vocab.json and merges.txt do not say how to split a text"
                raise self.files.fault(f"{problem}; name the tokenizer_class in {_CONFIG}")
            return tokenizer

        sample_ids = self._encode_with_sentencepiece(_SAMPLE)
        tokenizer = load_auto_tokenizer(self.files, config, options, contents)
        is_faithful = tokenizer.encode(_SAMPLE, add_special_tokens=False) == sample_ids
        if is_faithful or options.get("add_prefix_space") is not None:
            return tokenizer
        # A class such as Llama's assumes its maker's options, and this class reads the file's.
        options |= {**tokenizer.special_tokens_map, "tokenizer_class": "TokenizersBackend"}
        return load_auto_tokenizer(self.files, {}, options, contents)

    def _encode_with_sentencepiece(self, text: str) -> list[int]:
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(self.files.read_bytes(_SENTENCEPIECE_MODEL))
        except (RuntimeError, ValueError) as error:
            # Meta's own files for Llama 3 have that name, and are in tiktoken's format.
            problem = f"{_SENTENCEPIECE_MODEL} is damaged, or is not a SentencePiece model"
            advice = f"set tokenizer to a folder or a hub name that has a {_TOKENIZER_JSON}"
            raise self.files.fault(f"{problem}; {advice}") from error
        return list(processor.encode(text))

    def _token_settings(self) -> dict[str, Any]:
        """The tokens of tokenizer_config.json and special_tokens_map.json, together.

        transformers would take any other key in those files as an argument, and some arguments make
        it read a tokenizer from another path or from the hub.
        """
        options = self.files.read_json(_CONFIG)
        special_tokens = self.files.read_json(_SPECIAL_TOKENS)
        sources = [options, special_tokens]
        settings: dict[str, Any] = {}
        # A later source wins. As in transformers, that is the config if it lists its added tokens.
        if options.get("added_tokens_decoder") is not None:
            settings["added_tokens_decoder"] = options["added_tokens_decoder"]
            sources.reverse()
        named = dict(_mapping(options.get("model_specific_special_tokens")))
        extra_tokens: list[Any] = []
        for source in sources:
            named |= {name: token for name, token in source.items() if name.endswith("_token")}
        for source in options, special_tokens:
            for key in "additional_special_tokens", "extra_special_tokens":
                listed = source.get(key)
                named |= _mapping(listed)
                extra_tokens += listed if isinstance(listed, list) else []
        texts = {name: _token_text(token) for name, token in named.items()}
        # This leaves out null, and flags such as add_bos_token.
        texts = {name: text for name, text in texts.items() if isinstance(text, str)}
        settings |= {name: text for name, text in texts.items() if name.endswith("_token")}
        # Any other name is safe only in here, where transformers does not take it as an argument.
        settings["extra_special_tokens"] = {
            name: text for name, text in texts.items() if not name.endswith("_token")
        }
        settings["additional_special_tokens"] = list(map(_token_text, extra_tokens))
        return settings

    def _default_tokens(self, tokenizer: Any) -> dict[str, str]:
        """The class's tokens for the names that no file sets, not even to null."""
        options = self.files.read_json(_CONFIG)
        defaults = default_named_tokens(self.files.read_json("config.json"), options)
        set_names = options.keys() | self.files.read_json(_SPECIAL_TOKENS).keys()
        return {
            name: token
            for name, token in defaults.items()
            if name not in set_names and tokenizer.backend_tokenizer.token_to_id(token) is not None
        }

    def _read_templates(self) -> dict[str, str]:
        """As in transformers, any template in a file replaces all those in the config."""
        in_files = {name: self.files.read_text(path) for name, path in _TEMPLATE_FILES.items()}
        templates: dict[Any, Any] = {name: text for name, text in in_files.items() if text}
        embedded = self.files.read_json(_CONFIG).get("chat_template")
        if templates:
            return templates
        if isinstance(embedded, list):
            try:
                templates = {each["name"]: each["template"] for each in embedded}
            except (KeyError, TypeError):
                problem = "each of chat_template must have a name and a template"
                raise self.files.fault(f"{_CONFIG}: {problem}") from None
        else:
            templates = embedded if isinstance(embedded, dict) else {"default": embedded}
        return {str(name): text for name, text in templates.items() if isinstance(text, str)}

    def _read(self, filename: str) -> str | bytes | None:
        """transformers reads only plain UTF-8, so it gets copies of the text that we decoded."""
        if filename == _SENTENCEPIECE_MODEL:
            return self.files.read_bytes(filename)
        text = self.files.read_text(filename)
        if filename == _MERGES and text:
            # The library refuses what editors leave, and takes a file with CRs as one comment.
            return "\n".join(line.strip(" ") for line in re.findall(r"[^\r\n]*[^\r\n ]", text))
        return text

    def _content_digest(self, filename: str) -> str:
        content = self._read(filename)
        return (
            hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else digest(content)
        )


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _token_text(token: Any) -> Any:
    """A token is saved as its text, or as an object that has the text as `content`."""
    return token.get("content") if isinstance(token, dict) else token
