import asyncio
import random
from itertools import pairwise

import pytest
import torch
from core_engine import LLM, AsyncLLM, RequestError, SamplingParams
from transformers import AutoModelForCausalLM

from tests.tiny import EOS, tiny_checkpoint

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(2, 320), k=20)}


def beams(**options):
    return SamplingParams(**{"use_beam_search": True, "n": 3, "temperature": 0, "max_tokens": 16} | options)


def transformers_beams(folder, width, stop_ids, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([PROMPT["prompt_token_ids"]])
    rows = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=16,
        eos_token_id=stop_ids,
        pad_token_id=EOS,
        do_sample=False,
        **options,
    )[:, ids.shape[1] :].tolist()
    return [row[: next((i + 1 for i, id in enumerate(row) if id in stop_ids), None)] for row in rows]


@pytest.mark.parametrize("model_type", ["mistral", "mixtral"])
def test_beams_past_the_window_match_transformers_and_return_every_block(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, sliding_window=8)
    with LLM(folder, block_size=4) as llm:
        [result] = llm.generate(PROMPT, beams())
        assert [output.token_ids for output in result.outputs] == transformers_beams(folder, 3, [EOS])
        assert llm.engine.stats().blocks_used == 0


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -0.5])
def test_beams_that_stop_are_ranked_as_transformers_ranks_them(llama, llm, early_stopping, length_penalty):
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    stop_ids = list(range(2, 320, 14))
    [result] = llm.generate(PROMPT, beams(n=4, stop_token_ids=stop_ids, **options))
    assert [output.token_ids for output in result.outputs] == transformers_beams(llama, 4, [EOS, *stop_ids], **options)


def test_penalties_apply_to_beams_as_in_transformers(llama, llm):
    [result] = llm.generate(PROMPT, beams(repetition_penalty=1.7))
    assert [o.token_ids for o in result.outputs] == transformers_beams(llama, 3, [EOS], repetition_penalty=1.7)


def test_the_width_is_best_of(llm):
    [wide], [best] = llm.generate(PROMPT, beams(n=4)), llm.generate(PROMPT, beams(n=1, best_of=4))
    assert best.outputs == wide.outputs[:1]


def test_beams_stop_at_a_stop_string(llm):
    first = llm.generate(PROMPT, beams(max_tokens=1))[0].outputs
    stop = next(output.text for output in first if output.text.isascii())
    outputs = llm.generate(PROMPT, beams(stop=stop, length_penalty=0))[0].outputs
    assert (outputs[0].finish_reason, outputs[0].stop_reason) == ("stop", stop)
    assert not any(stop in output.text for output in outputs)


def test_beams_that_cannot_fit_are_refused_on_submission(llama):
    with LLM(llama, max_num_seqs=4, num_gpu_blocks_override=8) as llm:
        with pytest.raises(RequestError, match=r"5 beams.*max_num_seqs is 4"):
            llm.generate(PROMPT, beams(n=5))
        with pytest.raises(RequestError, match=r"may need 13 cache blocks, and there are 8"):
            llm.generate(PROMPT, beams(max_tokens=50))
        assert len(llm.generate(PROMPT, beams())[0].outputs) == 3


@pytest.mark.parametrize("options", [{}, {"use_beam_search": False, "temperature": 1, "seed": 1, "best_of": 5}])
def test_a_stream_of_ranked_outputs_never_takes_text_back(mistral, options):
    async def stream(llm):
        return [output async for output in llm.generate(PROMPT, beams(**options))]

    with AsyncLLM(mistral, block_size=4) as streaming, LLM(mistral) as offline:
        outputs = asyncio.run(stream(streaming))
        assert outputs[-1].outputs == offline.generate(PROMPT, beams(**options))[0].outputs
        assert streaming.engine.stats().blocks_used == 0
    for before, after in pairwise(outputs):
        assert all(new.text.startswith(old.text) for old, new in zip(before.outputs, after.outputs, strict=True))


def test_a_grammar_with_two_answers_gives_two_beams(llm):
    [result] = llm.generate(PROMPT, beams(n=4, structured_outputs={"choice": ["a", "b"]}))
    assert sorted(output.text for output in result.outputs) == ["a", "b"]
