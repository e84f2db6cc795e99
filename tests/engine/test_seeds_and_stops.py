import pytest
from core_engine import LLM, SamplingParams

PROMPT = "Once upon a time"


def tokens(llm, **settings):
    params = SamplingParams(max_tokens=32, ignore_eos=True, **settings)
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0].token_ids


def after_a_start(folder, **options):
    with LLM(folder, max_model_len=64, **options) as llm:
        return tokens(llm), tokens(llm)


@pytest.mark.parametrize("options", [{}, {"seed": -1}])
def test_an_unseeded_request_gets_another_text_after_a_restart(llama, options):
    assert after_a_start(llama, **options)[0] != after_a_start(llama, **options)[0]


@pytest.mark.parametrize("seed", [0, 7])
def test_an_engine_seed_repeats_a_whole_run(llama, seed):
    first, second = after_a_start(llama, seed=seed)
    assert after_a_start(llama, seed=seed) == (first, second) and first != second


def test_a_requests_seed_of_minus_one_is_no_seed(llm):
    assert tokens(llm, seed=-1) != tokens(llm, seed=-1)
    assert tokens(llm, seed=-2) == tokens(llm, seed=-2)


def test_top_p_zero_is_greedy(llm):
    assert tokens(llm, top_p=0, temperature=2) == tokens(llm, temperature=0)


@pytest.mark.parametrize(
    ("min_tokens", "stop", "text", "reason"),
    [(3, "D", "ABC", "stop"), (4, "D", "ABCDEF", "length"), (4, "CD", "ABCDEF", "length"), (4, "E", "ABCD", "stop")],
)
def test_a_stop_string_counts_only_if_a_token_past_min_tokens_completes_it(llm, min_tokens, stop, text, reason):
    letters = llm.get_tokenizer().convert_tokens_to_ids(list("ABCDEF"))
    bias = {letter: 10_000 - 100 * place for place, letter in enumerate(letters)}
    each_once = {"temperature": 0, "logit_bias": bias, "repetition_penalty": 100, "max_tokens": 6}
    params = SamplingParams(**each_once, stop=stop, min_tokens=min_tokens)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    assert (output.text, output.finish_reason) == (text, reason)
