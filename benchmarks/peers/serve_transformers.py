"""Serves transformers' `generate`, on static batches. Usage: PORT FOLDER"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peers.minimal_server import MinimalServer, PeerRequest

_PAD_TOKEN = 0


class _BatchStreamer:
    """The streamer for `generate`. After each step, it sends a token to each open request."""

    def __init__(self, batch: list[PeerRequest]) -> None:
        self._batch = batch

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() > 1:  # The first call passes the prompts.
            return
        for request in self._batch:
            if not request.is_done:
                request.send(1)

    def end(self) -> None:
        pass


def main(port: str, folder: str) -> None:
    # Where the processor cannot multiply bf16, torch's products are many times faster in fp32.
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    server = MinimalServer(int(port))
    while True:
        batch = server.take_requests(wait=True, linger_seconds=0.05)
        longest_prompt = max(len(request.prompt) for request in batch)
        longest_answer = max(request.max_tokens for request in batch)
        rows = []
        for request in batch:
            padding = [_PAD_TOKEN] * (longest_prompt - len(request.prompt))
            rows.append(padding + request.prompt)
        token_ids = torch.tensor(rows)
        model.generate(
            token_ids,
            attention_mask=(token_ids != _PAD_TOKEN).long(),
            do_sample=False,
            min_new_tokens=longest_answer,
            max_new_tokens=longest_answer,
            pad_token_id=_PAD_TOKEN,
            streamer=_BatchStreamer(batch),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
