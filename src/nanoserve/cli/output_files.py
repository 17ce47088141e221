"""Safe ways for a command to write its output, which may come at the end of a long run."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote


@contextmanager
def reporting_file_errors() -> Iterator[None]:
    """Turns an OSError into a one-line error."""
    try:
        yield
    except OSError as error:
        raise NanoserveError(Reason.BAD_FILE, first_line(error)) from error


@contextmanager
def reporting_errors_of(path: Path) -> Iterator[None]:
    """Turns an OSError into a one-line error that names the file, as a failed write's does not."""
    try:
        yield
    except OSError as error:
        is_locked = isinstance(error, BlockingIOError)
        cause = "another run is writing it" if is_locked else error.strerror
        raise NanoserveError(Reason.BAD_FILE, f"cannot use {quote(str(path))}: {cause}") from error


def check_writable(path: Path) -> None:
    """Rejects a bad path before the run. It changes no existing file, and leaves no new one."""
    with reporting_file_errors():
        is_new = not path.exists() and not path.is_symlink()
        path.open("a").close()
        if is_new:
            path.unlink()


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Gives a hidden file to write, which replaces `target` if the block succeeds."""
    partial = _partial_path(target)
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        _sync_to_disk(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, and renames it to `target` if the block succeeds.

    So `target` appears complete or not at all. It must be new or empty.
    """
    quoted = quote(str(target))
    target = Path(os.path.realpath(target))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        message = f"{quoted} exists already; name a new or an empty folder"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    if target == Path.cwd() or target.is_mount():
        message = f"{quoted} cannot be replaced in one step; name a folder inside it"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    partial = _partial_path(target)
    try:
        partial.mkdir(parents=True)
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        for path in list(partial.iterdir()):
            if path.is_file():
                # safetensors makes its files private, whatever the umask is.
                path.chmod(partial.stat().st_mode & 0o666)
            _sync_to_disk(path)
        _sync_to_disk(partial)
        partial.rename(target)  # fails if something has been put there meanwhile
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial_path(target: Path) -> Path:
    return target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
