"""ADDRESS COUNT: repeats COUNT seeded streams until SIGTERM, then prints their answers' digests."""

import json
import os
import signal
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from nanoserve import Client, SamplingParams

LENGTH = 1500
is_over, give_up_at = threading.Event(), time.monotonic() + 600
signal.signal(signal.SIGTERM, lambda *_: is_over.set())


def repeat(seed):
    digests, params = [], SamplingParams(seed=seed, max_tokens=LENGTH, ignore_eos=True)
    while time.monotonic() < give_up_at:
        is_last, token_ids = is_over.is_set(), []
        for piece in client.stream(f"{seed} " * 40, params):
            if not (seed or digests or token_ids):
                print("streaming", file=sys.stderr, flush=True)
            token_ids += piece.token_ids
        assert len(token_ids) == LENGTH
        digests.append(zlib.crc32(repr(token_ids).encode()))
        if is_last:  # so one answer met no fault
            return digests
    raise TimeoutError


with (
    Client(sys.argv[1], api_key=os.environ["NANOSERVE_API_KEY"]) as client,
    ThreadPoolExecutor(count := int(sys.argv[2])) as threads,
):
    print(json.dumps(list(threads.map(repeat, range(count)))), file=sys.stderr)
