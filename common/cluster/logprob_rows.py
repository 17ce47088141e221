"""Reads the flat arrays of a Scores message."""

from collections.abc import Iterator

from nanoserve.protos.worker_pb2 import Scores

ScoreRow = tuple[float, list[int], list[float]]  # a logprob; the likeliest tokens; their logprobs


def score_rows(scores: Scores) -> Iterator[ScoreRow]:
    width = len(scores.top_token_ids) // max(len(scores.logprobs), 1)
    for row, logprob in enumerate(scores.logprobs):
        top = slice(row * width, (row + 1) * width)
        yield logprob, scores.top_token_ids[top], scores.top_logprobs[top]
