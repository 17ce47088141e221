"""Reads the YAML file of `--config`, whose keys are flags without their dashes."""

import re
from pathlib import Path
from typing import Any

import yaml

from nanoserve.common.config.files import read_text_file
from nanoserve.common.config.keywords import Keywords
from nanoserve.common.config.setting_checks import Component
from nanoserve.common.config.settings import SPECS, specs_for
from nanoserve.common.errors import NanoserveError, first_line, invalid_setting, quote

_NULL_TAG = "tag:yaml.org,2002:null"


def read_config_file(path: Path, component: Component) -> dict[str, Any]:
    """Returns the checked values of the settings that `component` reads, by name.

    The services may share one file, so each checks the settings of the others, and leaves them out.
    """
    keywords = Keywords(SPECS)
    values: dict[str, Any] = {}
    for key, node in _read_entries(path):
        try:
            for name, value in _check_entry(keywords, key, node).items():
                if name in values:
                    raise invalid_setting(f"{name} is given twice")
                values[name] = value
        except NanoserveError as error:
            where = f"{quote(str(path))}, line {key.start_mark.line + 1}"
            raise error.reworded(f"{where}: {error}") from None
    specs = specs_for(component)
    return {name: value for name, value in values.items() if name in specs}


def _read_entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(read_text_file(path), yaml.SafeLoader)
    except (OSError, UnicodeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise invalid_setting(f"cannot read {quote(str(path))}: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # these two for a bad escape
        # PyYAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        advice = "write NAME: VALUE, indent with spaces, and quote a value that has special signs"
        raise invalid_setting(f"{quote(str(path))} is not valid YAML{where}; {advice}") from None
    if root is None or root.tag == _NULL_TAG:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise invalid_setting(f"{quote(str(path))} must have a line NAME: VALUE for each setting")
    return list(root.value)


def _check_entry(keywords: Keywords, key: yaml.Node, node: yaml.Node) -> dict[str, Any]:
    # Where a colon lacks its space, the value is a part of the key. It may be a secret.
    if not isinstance(key, yaml.ScalarNode) or not re.fullmatch(r"[\w.-]+", key.value):
        raise invalid_setting("write NAME: VALUE, with a space after the colon")
    keyword = key.value.lstrip("-").replace("-", "_")
    try:
        value = _value_of(node)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise invalid_setting(f"the value of {keyword} is not plain YAML") from None
    spec = SPECS.get(keywords.setting_of(keyword) or "")
    if spec and (spec.is_secret or spec.is_protective):
        if value in (None, []):
            raise invalid_setting(
                f"{keyword} is empty; give it a value, or remove it to go without"
            )
        if re.search(r"\$\{\w+\}", str(value)):
            raise invalid_setting(
                f"{keyword} holds ${{...}}, and variables are not expanded in this file"
            )
    return keywords.check({keyword: None if value == [] else value})


def _value_of(node: yaml.Node) -> object:
    """A scalar stays text, as a flag's value is. YAML would read the name 3.10 as a number."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL_TAG else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(item) for item in node.value]
    return yaml.safe_load(yaml.serialize(node))
