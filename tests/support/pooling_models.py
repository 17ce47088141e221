"""Small random models that embed or rerank, and sentence-transformers as their oracle."""

import json
import string
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from tests.support.checkpoints import SIZES, START, edit_json, save_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

TEXTS = [
    "The cat sat on the mat.",
    "",
    " ",
    "a",
    "Ünïcödé Straße, İstanbul — ＦＵＬＬ width\tand\x00control",  # noqa: RUF001
    "東京は日本の首都です。 Москва. مرحبا 🙂",
    "<pad> typed <pad> tokens [PAD] [SEP] </s> a <mask> [MASK] end",
    "Long texts are cut to the model's length. " * 80,
]
PAIRS = [("Who sat on the mat?", text) for text in TEXTS]
PAIRS += [("a", ""), (TEXTS[-1], TEXTS[0]), (TEXTS[-1], TEXTS[-1])]

_ENCODER_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 202,  # MPNet's buckets reach to a distance of 128.
}
_ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_CHARACTERS = string.ascii_letters + string.punctuation + "東京"


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def encoder_tokenizer(family):
    pieces = [*_CHARACTERS, *(f"##{each}" for each in _CHARACTERS), "the", "cat"]
    if family == "bert":
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        return transformers.BertTokenizer(vocab=_numbered(special + pieces))
    if family == "mpnet":
        return transformers.MPNetTokenizer(vocab=_numbered([*_ROBERTA_TOKENS, "[UNK]", *pieces]))
    if family == "roberta":
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        return transformers.RobertaTokenizer(vocab=_numbered(_ROBERTA_TOKENS + alphabet), merges=[])
    vocabulary = [(token, -1.0) for token in [*_ROBERTA_TOKENS, "▁", "▁the", *_CHARACTERS]]
    return transformers.XLMRobertaTokenizer(vocab=vocabulary)


def _save_random(model_class, config, folder):
    torch.manual_seed(0)
    model = model_class.from_config(config)
    # transformers starts biases at 0 and norms at 1, which would hide mistakes with either.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if name.lower().endswith("norm.weight") else 0, 0.2)
    model.save_pretrained(folder)
    return str(folder)


def save_encoder(folder, family="bert", head="", **overrides):
    """It has none of sentence-transformers' files. `head` is such as ForSequenceClassification."""
    tokenizer = encoder_tokenizer(family)
    tokenizer.model_max_length = 200
    tokenizer.save_pretrained(folder)
    sizes = _ENCODER_SIZES | {"vocab_size": len(tokenizer), "num_labels": 1} | overrides
    config = transformers.AutoConfig.for_model(family, **sizes)
    return _save_random(getattr(transformers, f"AutoModel{head}"), config, folder)


def save_pooling_decoder(folder, family="qwen3", head="", **overrides):
    """Without a head, it is laid out as Qwen3-Embedding is."""
    folder = Path(folder)
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", pad_token="<|start|>", model_max_length=200)
    sizes = SIZES | {"pad_token_id": START, "num_labels": 1} | overrides
    config = transformers.AutoConfig.for_model(family, **sizes)
    _save_random(getattr(transformers, f"AutoModel{head}"), config, folder)
    if head:
        (folder / "chat_template.jinja").unlink()
        return str(folder)
    architecture = type(config).__name__.replace("Config", "ForCausalLM")
    edit_json(folder / "config.json", architectures=[architecture])
    pooling = {"word_embedding_dimension": SIZES["hidden_size"], "pooling_mode_lasttoken": True}
    write_modules(folder, Pooling=pooling, Normalize=None)
    prompts = {"query": "Query: ", "document": ""}
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts)
    return str(folder)


def write_modules(folder, **configs):
    """Writes modules.json as sentence-transformers 2 did, with the named modules in order."""
    entries = []
    for index, (kind, config) in enumerate({"Transformer": None, **configs}.items()):
        path = f"{index}_{kind}" if index else ""
        class_path = f"sentence_transformers.models.{kind}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": class_path})
        if config is not None:
            Path(folder, path).mkdir(exist_ok=True)
            Path(folder, path, "config.json").write_text(json.dumps(config))
    Path(folder, "modules.json").write_text(json.dumps(entries))


def oracle_pooled(model, inputs, **options):
    """Returns [inputs, size]. Pairs of texts are reranked, and single texts embedded."""
    import sentence_transformers  # slow to import

    arguments = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    if isinstance(inputs[0], str):
        embedder = sentence_transformers.SentenceTransformer(str(model), **arguments)
        return embedder.encode(inputs, batch_size=1, **options)
    reranker = sentence_transformers.CrossEncoder(str(model), **arguments)
    return reranker.predict(inputs, batch_size=1, **options)[:, None]


def pooled(llm, inputs, **options):
    """Returns what `oracle_pooled` does. Pairs with the same query are reranked together."""
    if isinstance(inputs[0], str):
        return np.array(llm.embed(inputs, use_tqdm=False, truncate=True, **options))
    scores = []
    for query, pairs in groupby(inputs, key=itemgetter(0)):
        ranked = llm.rerank(query, [pair[1] for pair in pairs], use_tqdm=False, truncate=True)
        scores += [[each.score] for each in sorted(ranked, key=attrgetter("index"))]
    return np.array(scores)
