"""OpenVINO GenAI's ContinuousBatchingPipeline. Usage: PORT FOLDER [PROPERTY=VALUE ...]"""

import sys
from itertools import count

import numpy
import openvino
import openvino_genai
from front import Front


def main(port: str, folder: str, *settings: str) -> None:
    properties = dict(each.split("=") for each in settings)
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.enable_prefix_caching, scheduling.cache_size = True, 2  # in GB
    scheduling.max_num_batched_tokens = int(properties.pop("max_num_batched_tokens"))
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
    front, running, numbers = Front(int(port)), [], count()
    while True:
        for answer in front.arrivals(wait=not running):
            config = openvino_genai.GenerationConfig()
            config.max_new_tokens, config.ignore_eos = answer.max_tokens, True
            ids = openvino.Tensor(numpy.array([answer.prompt], dtype=numpy.int64))
            running.append((answer, pipeline.add_request(next(numbers), ids, config)))
        pipeline.step()
        for answer, handle in running:
            while handle.can_read():
                if new := sum(len(each.generated_ids) for each in handle.read().values()):
                    answer.send(new)
        running = [each for each in running if not each[0].is_done]


if __name__ == "__main__":
    main(*sys.argv[1:])
