"""Builds the transformers tokenizer that scripts ask an `LLM` for."""

from typing import Any

import tokenizers

from nanoserve.protos.worker_pb2 import TextAssets


def build_transformers_tokenizer(assets: TextAssets, template: str | None, max_length: int) -> Any:
    """It is made of what the engine itself uses, so it suits any file format, GGUF included.

    `template` is the chat template of the settings, which replaces the model's own.
    """
    from transformers import TokenizersBackend  # with several ranks, nothing else here needs it

    templates = {"default": template} if template is not None else dict(assets.chat_templates)
    has_only_default = templates.keys() <= {"default"}
    return TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer.from_str(assets.tokenizer_json),
        chat_template=templates.get("default") if has_only_default else templates,
        model_max_length=max_length,
        **assets.special_tokens,
    )
