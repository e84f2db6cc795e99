"""OpenVINO GenAI's continuous-batching pipeline."""

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.compare.engines import Generate, Tokens


def load(path: str) -> Generate:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU")

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return [list(result.m_generation_ids[0]) for result in pipeline.generate(inputs, [config] * len(inputs))]

    return generate
