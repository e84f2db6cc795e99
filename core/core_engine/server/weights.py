"""The bytes that each part of a request takes at most, with its copies and its share of the answer's JSON."""

from core_engine.chat.plan import ReplyParams
from core_engine.config.sampling import SamplingParams

DECODED_PIXEL = 15
"""While an image is decoded and scaled."""
PROMPT_TOKEN = 56
SPELT_TOKEN = 200
"""In an answer of the tokenizer routes."""
POOLED_NUMBER = 96
SEQUENCE = 12 * 2**10

_JSON_BYTE = 5
"""One emoji makes a whole string four bytes to the character."""
_JSON_VALUE = 64
_JSON_PART = 400
_TOKENIZED_BYTE = 300
_GRAMMAR = 64 * 2**10
_REPEATED_TOKEN = 24
_OUTPUT_TOKEN = 96
_POSITION = 200
_LOGPROB = 700
_SETTING = 160
_BAD_WORD_CHARACTER = 96


def of_json(size: int, values: int, parts: int) -> int:
    """Once it is parsed. Its parts are arrays, objects and keys, of which models are made."""
    return size * _JSON_BYTE + values * _JSON_VALUE + parts * _JSON_PART


def of_tokenizing(text: str) -> int:
    """While the tokenizer works on it."""
    return len(text.encode(errors="replace")) * _TOKENIZED_BYTE


def of_generation(prompt_tokens: int, params: SamplingParams, max_model_len: int, at_most: int | None = None) -> int:
    """The engine's copies of one prompt, and the longest answer that it may get, or `at_most` tokens of that."""
    keep = params.truncate_prompt_tokens or -1
    kept = min(prompt_tokens, keep if keep > 0 else max_model_len)
    longest = max_model_len - kept if params.max_tokens is None else min(params.max_tokens, max_model_len)
    answer = max(min(longest, at_most or longest), 1) * of_output_token(params)
    has_grammar = params.structured_outputs or (isinstance(params, ReplyParams) and params.plan and params.plan.grammar)
    sequence = SEQUENCE + _GRAMMAR * bool(has_grammar) + kept * _REPEATED_TOKEN
    scored = params.n * kept * _of_position(params.prompt_logprobs)  # computed once, but written for each sample
    return kept * _REPEATED_TOKEN + _width(params) * sequence + answer + scored


def of_output_token(params: SamplingParams) -> int:
    """One more in each of a prompt's sequences."""
    return _width(params) * (_OUTPUT_TOKEN + _of_position(params.logprobs))


def _width(params: SamplingParams) -> int:
    return (params.best_of or params.n) * (2 if params.use_beam_search else 1)  # finished beams are kept too


def _of_position(top: int | None) -> int:
    return 0 if top is None else _POSITION + (top + 1) * _LOGPROB


def of_settings(params: SamplingParams) -> int:
    """A request's prompts share them."""
    entries = len(params.logit_bias or ()) + len(params.stop_token_ids or ()) + 4 * len(params.bad_words or ())
    return entries * _SETTING + sum(map(len, params.bad_words or ())) * _BAD_WORD_CHARACTER
