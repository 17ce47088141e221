"""Turns a command line into settings, without starting anything."""

import shlex

from nanoserve.cli.parser import build_parser
from nanoserve.cli.setting_flags import service_values
from nanoserve.common.config.settings import Settings

_PARSER = build_parser()


def settings_of(line, **environ):
    """`line` is what follows `nanoserve`, as text or as words."""
    words = shlex.split(line) if isinstance(line, str) else list(map(str, line))
    return Settings(**service_values(_PARSER.parse_args(words), environ))
