"""transformers' `generate`, on static batches. Usage: PORT FOLDER"""

import sys

import torch
from front import Answer, Front
from transformers import AutoModelForCausalLM


class _Streamer:
    def __init__(self, batch: list[Answer]) -> None:
        self._batch = batch

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # else they are the prompts
            for answer in self._batch:
                if not answer.is_done:
                    answer.send(1)

    def end(self) -> None:
        pass


def main(port: str, folder: str) -> None:
    # Where the processor cannot multiply bf16, torch's products are many times faster in fp32.
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    model, front = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), Front(int(port))
    while True:
        batch = front.arrivals(wait=True, linger=0.05)
        width, length = max(len(a.prompt) for a in batch), max(a.max_tokens for a in batch)
        ids = torch.tensor([[0] * (width - len(each.prompt)) + each.prompt for each in batch])
        model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            do_sample=False,
            min_new_tokens=length,
            max_new_tokens=length,
            pad_token_id=0,
            streamer=_Streamer(batch),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
