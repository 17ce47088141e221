"""Serves OpenVINO GenAI's ContinuousBatchingPipeline. Usage: PORT FOLDER [PROPERTY=VALUE ...]"""

import sys
from itertools import count
from typing import Any

import numpy
import openvino
import openvino_genai

from benchmarks.peers.minimal_server import MinimalServer, PeerRequest


def main(port: str, folder: str, *settings: str) -> None:
    properties = dict(setting.split("=") for setting in settings)
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.enable_prefix_caching = True
    scheduling.cache_size = 2  # in GB
    scheduling.max_num_batched_tokens = int(properties.pop("max_num_batched_tokens"))
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)

    server = MinimalServer(int(port))
    request_ids = count()
    running: list[tuple[PeerRequest, Any]] = []  # each request, with OpenVINO's handle for it
    while True:
        for request in server.take_requests(wait=not running):
            config = openvino_genai.GenerationConfig()
            config.max_new_tokens = request.max_tokens
            config.ignore_eos = True
            token_ids = openvino.Tensor(numpy.array([request.prompt], dtype=numpy.int64))
            running.append((request, pipeline.add_request(next(request_ids), token_ids, config)))
        pipeline.step()
        for request, handle in running:
            while handle.can_read():
                num_tokens = sum(len(output.generated_ids) for output in handle.read().values())
                if num_tokens:
                    request.send(num_tokens)
        running = [(request, handle) for request, handle in running if not request.is_done]


if __name__ == "__main__":
    main(*sys.argv[1:])
