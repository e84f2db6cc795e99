"""The verifier would hide bad guesses, so the layers that make them are compared with a PyTorch version."""

import shutil
from dataclasses import replace

import pytest
import torch
from core_engine import LLM, ConfigError, SamplingParams
from core_engine.engine.speculation.draft import PredictionLayers

from tests.families.test_caches import SMALL, answer, tokens
from tests.model.harness import edit_tensors
from tests.tiny import always_guessing

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3", "qwen3_next", "glm4_moe", "glm4_moe_lite"]


@pytest.fixture
def rounds(monkeypatch):
    """For each time that a sequence was guessed for: its tokens, the guesses, and the logits of each."""
    found, guess = [], PredictionLayers.guess

    def watched(source, counts, plan, run):
        logits = {job: [] for job in counts}
        drawn = []
        for job in counts:
            monkeypatch.setattr(job, "guess_draw", lambda *a, j=job: drawn.append(j) or type(j).guess_draw(j, *a))

        def run_for_logits(step):
            result = run(replace(step, returned_rows=[draw.row for draw in step.draws]))
            for draw in step.draws:
                logits[drawn.pop(0)].append(torch.from_numpy(result.logits[draw.row]))
            return result

        guesses = guess(source, counts, plan, run_for_logits)
        found.extend((job.sequences[0].token_ids.copy(), one, torch.stack(logits[job])) for job, one in guesses.items())
        return guesses

    monkeypatch.setattr(PredictionLayers, "guess", watched)
    return found


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.thinned(2)
def test_the_guessing_layers_give_the_logits_of_their_definition(predicting, case, rounds):
    """After a prompt in chunks, right and wrong guesses, forks, and a prefix hit whose first token differs."""
    (folder, prediction), prompt = predicting(case), tokens(41)
    params = SamplingParams(seed=0, n=2, max_tokens=7, allowed_token_ids=[40, 41], temperature=5)
    with LLM(folder, max_num_batched_tokens=24, block_size=4, **always_guessing(3, "mtp"), **SMALL) as llm:
        answer(llm, prompt, params)
        assert answer(llm, [*prompt[:30], 50, 51], replace(params, n=1, max_tokens=4)).num_cached_tokens
        answer(llm, [77, *prompt[1:]], replace(params, n=1, max_tokens=4))
        stats = llm.engine.stats()
    assert stats.accepted_tokens and max(len(guesses) for _, guesses, _ in rounds) == 3
    for known, guesses, logits in rounds:
        torch.testing.assert_close(logits, prediction(known, guesses[:-1]), atol=2e-3, rtol=1e-3)


def test_a_checkpoint_without_the_layer_is_refused_before_a_weight_is_read(checkpoint, no_weight_is_read):
    with pytest.raises(ConfigError, match=r"no layer for multi-token prediction: the tensor mtp\.norm\.weight"):
        LLM(checkpoint("qwen3_5_text")[0], speculative_config={"method": "qwen3_5_mtp"})
    with pytest.raises(ConfigError, match="'llama' knows no layers for multi-token prediction"):
        LLM(checkpoint("llama")[0], speculative_config={"method": "mtp"})


def test_a_layer_that_gives_nan_costs_only_its_guesses(predicting, tmp_path):
    folder, params = shutil.copytree(predicting("qwen3_5_text")[0], tmp_path / "model"), SamplingParams(seed=0)
    edit_tensors(folder, lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan))
    with LLM(folder, **always_guessing(3, "mtp"), **SMALL) as llm:
        outputs = answer(llm, tokens(20), params).outputs
        assert not llm.engine.stats().guessed_tokens
    with LLM(folder, **SMALL) as llm:
        assert answer(llm, tokens(20), params).outputs == outputs
