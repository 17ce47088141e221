"""The settings that shape text, checked before any model is there."""

from pathlib import Path

import jinja2

from nanoserve.common.api import checks
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.common.config.files import read_text_file
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.chat_template import compile_template


class TextOptions:
    """The part of a TextPipeline that comes from the settings, and not from the workers."""

    def __init__(self, settings: Settings) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.tool_format = settings.tool_format
        self.allow_control_tokens = settings.allow_control_tokens
        self.chat_template = _read_template(settings.chat_template)
        self.generation_overrides = checks.json_object(
            "override_generation_config", settings.override_generation_config or {}
        )
        self.adapters = AdapterFiles(settings.lora_dir) if settings.lora_dir else None


def _read_template(filename: str | None) -> str | None:
    if filename is None:
        return None
    try:
        source = read_text_file(Path(filename))
        compile_template(source)
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        message = f"cannot use chat_template {quote(filename)}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    return source
