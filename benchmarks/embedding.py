"""Texts a second from an embedding model, beside sentence-transformers and ONNX Runtime, in one run.

    pip install sentence-transformers onnxruntime onnx
    python -m benchmarks.embedding [MODEL] [--texts 1000] [--dtypes float32 bfloat16]

The model must be a BERT with mean pooling. Every engine starts from strings, ends with normalized vectors and has
torch's number of threads. The others compute in float32, in batches sorted by length.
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


def fused_graph(bert: Any) -> bytes:
    """In ONNX Runtime's own fused operators for BERT, so that its speed does not hang on what an exporter leaves."""
    from onnx import TensorProto, helper, numpy_helper

    nodes: list[Any] = []
    constants: list[Any] = []
    eps = {"epsilon": bert.config.layer_norm_eps}

    def node(kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        names = [one if isinstance(one, str) else f"weight{len(nodes)}.{place}" for place, one in enumerate(inputs)]
        given = [(one, name) for one, name in zip(inputs, names, strict=True) if not isinstance(one, str)]
        constants.extend(numpy_helper.from_array(one.detach().contiguous().numpy(), name) for one, name in given)
        results = [f"result{len(nodes)}.{place}" for place in range(outputs)]
        domain = "" if kind == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(kind, names, results, domain=domain, **attributes))
        return results

    def add_and_norm(x: str, residual: str, part: Any) -> list[str]:
        [product], norm = node("MatMul", x, part.dense.weight.T), part.LayerNorm
        return node("SkipLayerNormalization", product, residual, norm.weight, norm.bias, part.dense.bias, **eps)

    tables = [getattr(bert.embeddings, f"{kind}_embeddings").weight for kind in ("word", "position", "token_type")]
    norm = bert.embeddings.LayerNorm
    x, lengths = node(
        "EmbedLayerNormalization", "ids", "types", *tables, norm.weight, norm.bias, "mask", outputs=2, **eps
    )
    for layer in bert.encoder.layer:
        parts = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        weight, bias = torch.cat([part.weight for part in parts]).T, torch.cat([part.bias for part in parts])
        [mixed] = node("Attention", x, weight, bias, lengths, num_heads=bert.config.num_attention_heads)
        [x] = add_and_norm(mixed, x, layer.attention.output)
        up = layer.intermediate.dense
        [inner] = node("BiasGelu", *node("MatMul", x, up.weight.T), up.bias)
        [x] = add_and_norm(inner, x, layer.output)

    inputs = [
        helper.make_tensor_value_info(n, TensorProto.INT32, ["texts", "tokens"]) for n in ("ids", "types", "mask")
    ]
    graph = helper.make_graph(
        nodes, "bert", inputs, [helper.make_tensor_value_info(x, TensorProto.FLOAT, None)], constants
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def onnx_runtime(model: Any, batch_size: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        fused_graph(model[0].auto_model), options, providers=["CPUExecutionProvider"]
    )

    def embed(texts: list[str]) -> Any:
        ids = model.tokenizer(texts, truncation=True)["input_ids"]
        order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
        vectors = np.empty((len(texts), model.get_embedding_dimension()), np.float32)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            tokens, mask, types = np.zeros((3, len(batch), len(ids[batch[-1]])), np.int32)
            for row, index in enumerate(batch):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            states = session.run(None, {"ids": tokens, "mask": mask, "types": types})[0]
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
        engines[f"ONNX Runtime, by {size}"] = onnx_runtime(model, size)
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
