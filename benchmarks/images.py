"""Seconds to answer two questions about one picture, beside transformers.

python -m benchmarks.images [MODEL] [--settings '{"size": {"longest_edge": 1024}}']
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from core_engine import LLM, SamplingParams
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

QUESTIONS = ("Describe this picture.", "Which colours does it have?")
TOKENS = 32


def report(name: str, answer: Callable[[Any], object]) -> None:
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(768, 1024, 3), dtype=np.uint8))
    seconds = []
    for question in QUESTIONS:
        start, start_cpu = time.perf_counter(), time.process_time()
        answer([{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}])
        seconds.append(f"{time.perf_counter() - start:.2f} s ({time.process_time() - start_cpu:.2f} s of CPU)")
    print(f"{name}: first question {seconds[0]}, second {seconds[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--settings", type=json.loads, default={}, help="of the image processor, as JSON")
    args = parser.parse_args()

    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    for dtype in ("auto", "float32"):
        with LLM(args.model, dtype=dtype, mm_processor_kwargs=args.settings, kv_cache_memory_bytes=2**28) as llm:
            report(f"core-engine, {llm.engine.model.dtype}", lambda messages: llm.chat(messages, params, False))

    processor = AutoProcessor.from_pretrained(args.model, **args.settings)
    model: Any = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)

    def answer(messages: Any) -> None:
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    report("transformers, float32", answer)


if __name__ == "__main__":
    main()
