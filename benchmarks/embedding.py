"""Texts a second from an embedding model, beside sentence-transformers and ONNX Runtime, in one run.

    pip install sentence-transformers onnxruntime onnx
    python -m benchmarks.embedding [MODEL] [--texts 1000] [--dtypes float32 bfloat16]

The model must be a BERT with mean pooling that publishes onnx/model.onnx. Every engine starts from strings, ends with
normalized vectors and has torch's number of threads. The others compute in float32, in batches sorted by length, and
ONNX Runtime gets the graph that its own optimizer makes for BERT.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from core_engine import LLM

Embed = Callable[[list[str]], Any]


def mixed_texts(count: int) -> list[str]:
    """Runs of 4 to 160 words of Python's documentation, from queries to paragraphs, even on a logarithmic scale."""
    rng = random.Random(0)
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    lengths = [round(math.exp(rng.uniform(math.log(4), math.log(160)))) for _ in range(count)]
    return [" ".join(words[(start := rng.randrange(len(words) - length)) : start + length]) for length in lengths]


def ours(llm: LLM) -> Embed:
    return lambda texts: [one.outputs.embedding for one in llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)]


def onnx_runtime(name: str, model: Any, batch_size: int) -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    graph = optimize_model(hf_hub_download(name, "onnx/model.onnx"), model_type="bert", opt_level=0).model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> Any:
        ids = model.tokenizer(texts, truncation=True)["input_ids"]
        order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
        vectors = np.empty((len(texts), model.get_embedding_dimension()), np.float32)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            tokens, mask, types = np.zeros((3, len(batch), len(ids[batch[-1]])), np.int64)
            for row, index in enumerate(batch):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            states = session.run(None, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types})[0]
            vectors[batch] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def main() -> None:
    from sentence_transformers import SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32], help="of the other two")
    parser.add_argument("--rounds", type=int, default=1, help="the engines take turns, and each one's best counts")
    args = parser.parse_args()

    model, texts = SentenceTransformer(args.model, device="cpu"), mixed_texts(args.texts)
    engines: dict[str, Embed] = {}
    for size in args.batch_sizes:
        engines[f"sentence-transformers, by {size}"] = partial(model.encode, batch_size=size, normalize_embeddings=True)
        engines[f"ONNX Runtime, by {size}"] = onnx_runtime(args.model, model, size)
    engines |= {f"core-engine, {dtype}": ours(LLM(args.model, dtype=dtype)) for dtype in args.dtypes}

    seconds, vectors = dict.fromkeys(engines, math.inf), {}
    for _ in range(args.rounds):
        for name, embed in engines.items():
            embed(texts[:8])
            start = time.perf_counter()
            vectors[name] = np.array(embed(texts))
            seconds[name] = min(seconds[name], time.perf_counter() - start)

    lengths, first = list(map(len, model.tokenizer(texts, truncation=True)["input_ids"])), next(iter(engines))
    print(f"{len(texts):,} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all", end="")
    print(f", on {torch.get_num_threads()} threads\n{'':32}texts/s  speed-up  largest difference")
    for name in engines:
        rate, difference = len(texts) / seconds[name], np.abs(vectors[name] - vectors[first]).max()
        print(f"{name:32}{rate:7.1f}{seconds[first] / seconds[name]:10.2f}  {difference:.1e}")


if __name__ == "__main__":
    main()
