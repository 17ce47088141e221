"""Usage: client.py ADDRESS MESSAGE SECONDS

NANOSERVE_API_KEY holds the key. TLS_CA names a file of certificates to trust, and turns TLS on.
"""

import os
import sys
import time
from contextlib import closing

from nanoserve import Client, NanoserveError, SamplingParams

ENOUGH_TOKENS = 200


def stream(client: Client, message: str, seconds: float) -> None:
    chat = [{"role": "user", "content": message}]
    num_tokens = 0
    # Closing the stream cancels it, which stops the model's work.
    with closing(client.stream(chat, SamplingParams(temperature=0), timeout=seconds)) as pieces:
        for piece in pieces:
            print(piece.text, end="", flush=True)
            num_tokens += len(piece.token_ids)
            if num_tokens >= ENOUGH_TOKENS:
                break


def main(address: str, message: str, seconds: str) -> None:
    deadline = time.monotonic() + float(seconds)
    api_key = os.environ.get("NANOSERVE_API_KEY")
    # The client resumes a broken stream by itself. Whether to wait for a busy server is up to us.
    with Client(address, api_key=api_key, tls_ca=os.environ.get("TLS_CA")) as client:
        while True:
            try:
                return stream(client, message, deadline - time.monotonic())
            except NanoserveError as error:
                if error.retry_after is None or time.monotonic() + error.retry_after > deadline:
                    sys.exit(f"{error.reason}: {error}")
                time.sleep(error.retry_after)


if __name__ == "__main__":
    main(*sys.argv[1:])
