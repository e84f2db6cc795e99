"""Functions on a request, and classes on the engine, as vLLM's users write them."""

import pytest
import torch
from core_engine import LLM, ConfigError, LogitsProcessor, RequestError, SamplingParams
from transformers import AutoModelForCausalLM, NoRepeatNGramLogitsProcessor

from tests.tiny import always_guessing

PROMPT = [5, 6, 7, 8]


def generate(llm, *settings):
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 6, "ignore_eos": True} | one) for one in settings]
    return llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)


def tokens(llm, **settings):
    return [list(output.token_ids) for output in generate(llm, settings)[0].outputs]


def only(logits, token):
    return torch.full_like(logits, -torch.inf).index_fill_(-1, torch.tensor(token), 0.0)


class Count(LogitsProcessor):
    """Each token is the one before it plus the request's `stride`."""

    def __init__(self, vllm_config, req_states):
        self.states, self.strides = req_states, torch.zeros(req_states.max_num_reqs, dtype=torch.long)

    @classmethod
    def validate_params(cls, sampling_params):
        if not isinstance((sampling_params.extra_args or {}).get("stride", 0), int):
            raise ValueError("stride must be a whole number")

    def add_request(self, req_idx, sampling_params):
        self.strides[req_idx] = (sampling_params.extra_args or {}).get("stride", 0)
        return bool(self.strides[req_idx])

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            history = self.states.all_token_ids.gpu[slot, : self.states.total_len.gpu[slot]]
            assert history[: self.states.prompt_len_np[slot]].tolist() == PROMPT
            assert (history[-1], len(history) - 1) == (ctx.input_ids[row], ctx.pos[row])
            logits[row] = only(logits[row], int(history[-1] + self.strides[slot]))
        return logits


@pytest.fixture(scope="module")
def counting(llama):
    few = {"max_num_seqs": 3, "max_model_len": 48, "num_gpu_blocks_override": 4, **always_guessing(4)}
    with LLM(llama, logits_processors=[f"{__name__}:Count"], **few) as llm:
        yield llm


def test_a_function_gets_the_output_and_the_prompt_if_it_takes_three(llm):
    def after_the_output(output, logits):
        return only(logits, 100 + len(output))

    def after_both(prompt, output, logits):
        return only(logits, (prompt + output)[-1] + 2)

    assert tokens(llm, logits_processors=[after_the_output]) == [[100, 101, 102, 103, 104, 105]]
    assert tokens(llm, logits_processors=[after_both], temperature=1, n=2) == [[10, 12, 14, 16, 18, 20]] * 2


@pytest.mark.parametrize("beams", [1, 3])
def test_one_of_transformers_gives_its_tokens(llm, llama, beams):
    def no_repeats(prompt, output, logits):
        return NoRepeatNGramLogitsProcessor(1)(torch.tensor([prompt + output]), logits[None])[0]

    settings = {"max_new_tokens": 40, "no_repeat_ngram_size": 1, "num_beams": beams, "eos_token_id": None}
    expected = AutoModelForCausalLM.from_pretrained(llama).generate(torch.tensor([PROMPT]), **settings)[0, 4:].tolist()
    ours = {"max_tokens": 40, "use_beam_search": beams > 1, "best_of": beams}
    assert tokens(llm, logits_processors=[no_repeats], **ours) == [expected] != tokens(llm, **ours)


@pytest.mark.parametrize(
    "settings", [{"temperature": 1.3, "seed": 1, "top_k": 9, "n": 3, "presence_penalty": 1}, {"logit_bias": {9: 2}}]
)
def test_one_that_changes_nothing_leaves_the_same_tokens_and_logprobs(llm, settings):
    settings = settings | {"logprobs": 2}
    plain, processed = generate(llm, settings, settings | {"logits_processors": [lambda output, logits: logits]})
    assert plain.outputs == processed.outputs


def test_it_cannot_bring_back_what_a_grammar_forbids(llm):
    flat = {"logits_processors": [lambda output, logits: torch.zeros_like(logits)], "ignore_eos": False}
    assert generate(llm, flat | {"structured_outputs": {"choice": ["yes"]}})[0].outputs[0].text == "yes"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda output, logits: logits if len(output) < 2 else 1 / 0, "raised ZeroDivisionError"),
        (lambda output, logits: None, r"must return logits of \[320\], not NoneType"),
        (lambda output, logits: logits[:5], r"not \[5\]"),
        (lambda output, logits: logits.index_fill_(0, torch.tensor(7), torch.nan), "gave NaN"),
        (lambda output, logits: logits - torch.inf, "left no token"),
    ],
)
def test_one_that_fails_takes_only_its_request_along(llm, function, message):
    with pytest.raises(RequestError, match=message) as caught:
        generate(llm, {}, {"logits_processors": [function], "n": 2})
    assert caught.value.results[1] is None and [caught.value.results[0].outputs[0].token_ids] == tokens(llm)
    assert llm.engine.stats().blocks_used == 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_infinity_forces_a_token(llm, temperature):
    force = [lambda output, logits: logits.index_fill_(0, torch.tensor(77), torch.inf)]
    assert tokens(llm, logits_processors=force, temperature=temperature) == [[77] * 6]


def test_a_class_keeps_each_requests_state_across_reused_slots_and_preemption(counting, llm):
    settings = [{"extra_args": {"stride": stride}, "max_tokens": 30, "n": 2, "temperature": 1} for stride in (1, 2, 3)]
    *counted, plain = generate(counting, *settings, {})
    for stride, result in enumerate(counted, 1):
        assert [output.token_ids for output in result.outputs] == [[8 + stride * i for i in range(1, 31)]] * 2
    assert [plain.outputs[0].token_ids] == tokens(llm)
    assert counting.engine.stats().preemptions > 0


def test_wrong_requests_are_refused(counting, llm):
    with pytest.raises(RequestError, match="Count raised ValueError: stride must be a whole number"):
        tokens(counting, extra_args={"stride": "two"})
    with pytest.raises(RequestError, match="nothing would read extra_args"):
        tokens(llm, extra_args={"stride": 2})
    with pytest.raises(RequestError, match="a class or a name goes to LLM"):
        tokens(llm, logits_processors=[Count])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("nowhere:Class", "cannot be imported.*PYTHONPATH"),
        (object.__new__(Count), "as its class"),
        (only, "a function goes in"),
        (LogitsProcessor, "apply"),
    ],
)
def test_a_wrong_class_is_refused_before_the_model_is_looked_for(entry, message):
    with pytest.raises(ConfigError, match=message):
        LLM("no/such-model", logits_processors=[entry])
