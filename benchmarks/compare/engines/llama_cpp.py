"""llama.cpp through its C API, so that sequences share a batch and no Python sampler slows it."""

from typing import Any

import llama_cpp as llama
import numpy as np

from benchmarks.compare.engines import Generate, Tokens, threads

BATCH = 512


def load(path: str) -> Generate:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(BATCH, 0, 1)

    def new_context(sequences: int, length: int) -> Any:
        params = llama.llama_context_default_params()
        params.n_seq_max, params.n_ctx, params.n_batch = sequences, sequences * length, BATCH
        params.n_threads = params.n_threads_batch = threads()
        params.swa_full = False  # as in llama-bench and llama-server; the C API's default slows sliding windows
        return llama.llama_init_from_model(model, params)

    single, many = new_context(1, 4096), new_context(8, 256)
    cached: list[int] = []  # the prompt whose keys and values `single` holds

    def run(context: Any, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """Feeds (sequence, position, token, wanted) rows; returns the next token after each wanted one."""
        chosen = []
        for start in range(0, len(rows), BATCH):
            chunk = rows[start : start + BATCH]
            batch.n_tokens = len(chunk)
            for i, (sequence, position, token, wanted) in enumerate(chunk):
                batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = sequence, position, token, wanted
                batch.n_seq_id[i] = 1
            if status := llama.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for i, (*_, wanted) in enumerate(chunk):
                if wanted:
                    logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, i), (vocabulary,))
                    chosen.append(int(logits.argmax()))
        return chosen

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        context, length = single if len(prompts) == 1 else many, len(prompts[0])
        kept = length - 1 if prompts == [cached] else 0
        memory = llama.llama_get_memory(context)
        if not kept or not llama.llama_memory_seq_rm(memory, 0, kept, -1):  # a recurrent state cannot be cut
            llama.llama_memory_clear(memory, False)
            kept = 0
        if context is single:
            cached[:] = prompts[0]
        rows = [(s, p, prompt[p], p == length - 1) for s, prompt in enumerate(prompts) for p in range(kept, length)]
        steps = [run(context, rows)]
        for position in range(length, length + new_tokens - 1):
            steps.append(run(context, [(s, position, token, True) for s, token in enumerate(steps[-1])]))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    return generate
