"""Makes an HTTP error name its field as the caller wrote it.

Errors name fields as Request, SamplingParams and Chat do. An API may have other names for them,
and often more than one, so the body decides.
"""

from nanoserve.common.api import checks
from nanoserve.common.api.aliases import ALIASES, values_given_for
from nanoserve.common.errors import NanoserveError

# A path into one of these holds under the caller's name too.
_SAME_SHAPE = {"inputs"}


def spellings_in(body: object) -> dict[str, str]:
    """Returns the path that the body uses for each of our names, where the two differ."""
    spellings = {}
    for name in ALIASES:
        used = next(iter(values_given_for(name, body)), name)
        if used != name:
            spellings[name] = used
    return spellings


def respell(error: NanoserveError, spellings: dict[str, str]) -> NanoserveError:
    """Renames the error's field, also where its message starts with it."""
    field = error.field or ""
    name = checks.top_level_name(field)
    if name not in spellings:
        return error
    if field != name and name not in _SAME_SHAPE:
        return error.renamed(spellings[name])  # an index into our list may not fit the caller's
    error = error.renamed(spellings[name] + field.removeprefix(name))
    if error.message.startswith(f"{field} "):
        return error.reworded(f"{error.field}{error.message.removeprefix(field)}")
    return error
