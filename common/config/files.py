"""Finds users' folders, reads the text files that they save, and notices when a file changes.

All decoding of users' files is here. The standard library's `json.detect_encoding` tells UTF-8,
UTF-16 and UTF-32 apart, with or without the byte order mark that Windows adds.
"""

import io
import json
import os
from pathlib import Path
from typing import NamedTuple, TextIO

_LFS_POINTER_START = b"version https://git-lfs"


class FileState(NamedTuple):
    """Metadata that changes whenever the file does, as no program can set a ctime back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def file_state(path: Path) -> FileState:
    stat = path.stat()
    return FileState(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def find_folder(name: str) -> Path | None:
    """Returns the folder that a setting names, with ~ expanded, or None if there is none."""
    # Unlike os.path's functions, Path's raise on an unknown ~user or a very long name.
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112


def find_path(name: str) -> Path | None:
    """Like `find_folder`, for a setting that may also name a file."""
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path) if os.path.isfile(path) else find_folder(name)  # noqa: PTH113


def is_lfs_pointer(path: Path) -> bool:
    """Without git-lfs, a clone has a few lines of text in place of each large file."""
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START
    except OSError:
        return False  # The file's reader reports the cause.


def decode_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))


def decode_stream(
    file: io.BufferedReader | io.BufferedRandom, errors: str, encoding: str | None = None
) -> TextIO:
    """Like `decode_text`, for a large file. `errors` names a codec error handler."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]), errors)


def read_text_file(path: Path) -> str:
    """Returns the file's text, with Windows line endings turned into newlines."""
    return decode_text(path.read_bytes()).replace("\r\n", "\n")
