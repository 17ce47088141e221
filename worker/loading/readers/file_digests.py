"""Digests of every byte of large files, kept on disk so that a second start reads none of them."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from nanoserve.common.cluster.fingerprint import digest
from nanoserve.common.config.files import file_state

# Some file systems keep times so coarsely that a second write this soon could leave them unchanged.
# So the digest of a file that is newer than this is not recorded.
_SETTLING_NANOSECONDS = 2 * 10**9
_THREADS = 8


def digest_files(paths: Sequence[Path]) -> str:
    with ThreadPoolExecutor(_THREADS) as threads:
        return digest(list(threads.map(_digest_file, paths)))


def _digest_file(path: Path) -> str:
    # The record lies beside the hub's cache, which deployments already keep on a volume.
    record = Path(constants.HF_ASSETS_CACHE, "nanoserve", "digests", digest(str(path.resolve())))
    state = file_state(path)
    with suppress(OSError, ValueError):
        *recorded_state, recorded_digest = json.loads(record.read_bytes())
        if tuple(recorded_state) == state:
            return str(recorded_digest)

    has_settled = time.time_ns() - state.ctime_ns > _SETTLING_NANOSECONDS
    with path.open("rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()
    if has_settled:
        with suppress(OSError):  # with a read-only cache, every start hashes
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps([*state, result]))
    return result
