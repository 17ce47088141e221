"""The settings that decide how a model's requests are turned into tokens."""

import random
from pathlib import Path

from nanoserve.common.api import checks
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.common.config.files import find_path, read_text_file
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.adapter_copies import AdapterCopies
from nanoserve.router.text.chat.jinja_sandbox import SOURCE_ERRORS, compile_template
from nanoserve.router.text.generation_config import NEUTRAL_SAMPLING


class TextOptions:
    """The inputs of a TextPipeline that come from the settings, and not from the workers.

    They are read at the start, so that a mistake in them is found before any model has loaded.
    """

    def __init__(self, settings: Settings) -> None:
        self.model_name = settings.model_name
        self.model_names = settings.model_names
        self.tool_format = settings.tool_format
        self.reasoning_format = settings.reasoning_format
        self.allow_control_tokens = settings.allow_control_tokens
        self.chat_template = _read_chat_template(settings.chat_template)
        self.template_arguments = checks.json_object(
            "default_chat_template_kwargs", settings.default_chat_template_kwargs or {}
        )
        self.generation_overrides = checks.json_object(
            "override_generation_config", settings.override_generation_config or {}
        )
        if settings.sampling_defaults == "neutral":
            self.generation_overrides = NEUTRAL_SAMPLING | self.generation_overrides
        self.adapters = AdapterFiles.of(settings) if settings.has_adapters else None
        self.adapter_copies = AdapterCopies(self.adapters or AdapterFiles(None))
        self.shares_cache = settings.enable_prefix_caching
        # Requests without a seed get one from here.
        self.seeds = (
            random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        )


def _read_chat_template(given: str | None) -> str | None:
    """`given` is the name of a file, or else the template itself."""
    if given is None:
        return None
    is_text = ("{{" in given or "{%" in given) and not find_path(given)
    try:
        source = given if is_text else read_text_file(Path(given))
        compile_template(source)
    except (OSError, *SOURCE_ERRORS) as error:
        message = f"cannot use chat_template {quote(given)}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    return source
