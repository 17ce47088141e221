"""Files that a command writes at the end of a long wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanoserve.common.errors import NanoserveError, Reason, first_line


@contextmanager
def naming_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NanoserveError(Reason.BAD_FILE, first_line(error)) from error


def check_writable(path: Path) -> None:
    """So that a bad path does not cost the wait. It leaves what is there, and adds no file."""
    with naming_file_errors():
        is_new = not path.exists() and not path.is_symlink()
        path.open("a").close()
        if is_new:
            path.unlink()
