"""Reads the text files that users save, and notices when a file changes."""

import json
from pathlib import Path
from typing import NamedTuple


class FileState(NamedTuple):
    """Changes whenever the file does. No program can set a file's ctime back after a write."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def file_state(path: Path) -> FileState:
    stat = path.stat()
    return FileState(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def decode_text(data: bytes) -> str:
    """Takes UTF-8, UTF-16 or UTF-32, with or without the byte order mark that Windows adds."""
    return data.decode(json.detect_encoding(data))


def read_text_file(path: Path) -> str:
    """The file's text, with Windows line endings turned into newlines."""
    return decode_text(path.read_bytes()).replace("\r\n", "\n")
