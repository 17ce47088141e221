"""Finds environment variables that look like our settings and are none."""

import difflib
import re
from collections.abc import Collection, Mapping

from nanoserve.common.errors import quote, suggestion

PREFIX = "NANOSERVE_"

# Kubernetes sets these in every pod, for each Service whose name starts with "nanoserve".
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://.*")
_LIKENESS = 0.9  # a letter or two from a setting's whole name


def is_from_kubernetes(variable: str, value: str) -> bool:
    is_url = variable.endswith("_PORT") and _SERVICE_URL.fullmatch(value)
    return bool(is_url or _SERVICE_LINK.fullmatch(variable))


def misspelt_variables(environ: Mapping[str, str], known: Collection[str]) -> list[str]:
    """A message for each. The mistake may be in the prefix, or in the letters' case."""
    messages = []
    for variable, value in environ.items():
        if variable in known or is_from_kubernetes(variable, value):
            continue
        name = variable.upper()
        is_near = difflib.get_close_matches(name, known, n=1, cutoff=_LIKENESS)
        if name.startswith(PREFIX) or is_near:
            messages.append(f"{quote(variable)} is not a setting{suggestion(name, known)}")
    return messages
