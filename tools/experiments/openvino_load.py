"""Runs the workloads on OpenVINO GenAI's continuous batching, in process, and prints their rates as JSON."""

import itertools
import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai

from .workloads import WARM_UP, WORKLOADS, Workload

_request_ids = itertools.count()


def tokens_per_s(pipeline: Any, work: Workload) -> float:
    config = openvino_genai.GenerationConfig(max_new_tokens=work.output, ignore_eos=True)
    unsent = work.prompts()
    generated: dict[Any, int] = {}
    start = time.perf_counter()
    while unsent or generated:
        while unsent and len(generated) < work.concurrency:
            prompt = openvino.Tensor(np.array([unsent.pop()], dtype=np.int64))
            generated[pipeline.add_request(next(_request_ids), prompt, config)] = 0
        pipeline.step()
        for handle in list(generated):
            while handle.can_read():
                generated[handle] += sum(len(output.generated_ids) for output in handle.read().values())
            if generated[handle] >= work.output:
                del generated[handle]
    return work.requests * work.output / (time.perf_counter() - start)


def main(model: str, dtype: str, *names: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 2, 512, True
    options = {"INFERENCE_PRECISION_HINT": "f32"} if dtype == "float32" else {}
    pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", options)
    tokens_per_s(pipeline, WARM_UP)
    print(json.dumps({name: tokens_per_s(pipeline, WORKLOADS[name]) for name in names}))


if __name__ == "__main__":
    main(*sys.argv[1:])
