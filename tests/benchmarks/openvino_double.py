"""Runs `serve_openvino` on a stand-in for OpenVINO, which is too large to install for a test."""

import runpy
import sys
import time
from types import SimpleNamespace


class HandleDouble:
    """Gives out the tokens that the pipeline has made for one request."""

    def __init__(self, max_tokens):
        self.num_left = max_tokens
        self.unread = []

    def can_read(self):
        return bool(self.unread)

    def read(self):
        return {0: SimpleNamespace(generated_ids=[self.unread.pop()])}


class PipelineDouble:
    """Makes one token for each request in each step."""

    def __init__(self, folder, scheduling, device, properties):
        self._handles = []

    def add_request(self, request_id, token_ids, config):
        self._handles.append(HandleDouble(config.max_new_tokens))
        return self._handles[-1]

    def step(self):
        time.sleep(0.003)
        for handle in self._handles:
            handle.unread.append(1)
            handle.num_left -= 1
        self._handles = [handle for handle in self._handles if handle.num_left]


if __name__ == "__main__":
    sys.modules["openvino"] = SimpleNamespace(Tensor=list)
    sys.modules["openvino_genai"] = SimpleNamespace(
        SchedulerConfig=SimpleNamespace,
        GenerationConfig=SimpleNamespace,
        ContinuousBatchingPipeline=PipelineDouble,
    )
    runpy.run_module("benchmarks.peers.serve_openvino", run_name="__main__")
