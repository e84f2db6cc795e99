import random

import pytest
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.text import Detokenizer, TextStream
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.engine.simulation import LetterTokenizer, make_request
from tests.tiny import tiny_tokenizer


def sentencepiece_style():
    """As Llama 2 and Mistral: spaces belong to tokens, the first is stripped, and rare characters are bytes."""
    pieces = ["<s>", "▁", *"abcdefghijklmnopqrstuvwxyz", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def streamed(tokenizer, prompt, ids):
    stream = TextStream(Detokenizer(tokenizer), skip_special=True)
    stream.follow(prompt)
    texts = []
    for id in ids:
        stream.add(id)
        texts.append(stream.text)
    stream.flush()
    return [*texts, stream.text]


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_style])
@pytest.mark.parametrize(("prompt", "rest"), [("the", " cat  sat ."), ("say 日本", "語 and 🙂🙂 é"), ("a\n", " b")])
def test_streamed_text_is_whole_characters_and_keeps_its_leading_space(make, prompt, rest):
    tokenizer = make()
    before, whole = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + rest))
    texts = streamed(tokenizer, before, [0, *whole[len(before) :]])
    assert texts[-1] == rest and all(rest.startswith(text) for text in texts)


def test_any_bytes_stream_to_their_whole_decoding():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(320), k=20)
        assert streamed(tokenizer, [0], ids)[-1] == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_tokens_own_text_has_its_leading_space():
    assert Detokenizer(sentencepiece_style()).token_text(1) == " "


def settled_texts(letters, **options):
    tokenizer = LetterTokenizer()
    request = make_request([1], max_tokens=len(letters), ignore_eos=True, **options)
    completion = Completion(request, Detokenizer(tokenizer), None)
    for id in tokenizer.encode(letters):
        if not completion.finish_reason:
            completion.append(id, None)
            yield completion.settled_text


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"stop": "bcd"}, ["a", "a", "a", "abc", "abc", "abc"]),
        ({"stop": "bcd", "include_stop_str_in_output": True}, ["a", "a", "a", "abc", "abc", "abcbcd"]),
        ({"stop": ["cd", "cbcd"]}, ["a", "ab", "ab", "ab", "ab", "ab"]),
        ({"stop": "ef"}, ["a", "ab", "abc", "abcb", "abcbc", "abcbcd", "abcbcde"]),
        ({"stop": "bc", "min_tokens": 4}, ["a", "a", "abc", "abc", "abc"]),
        ({"stop": "cb", "min_tokens": 4}, ["a", "ab", "ab", "abcb", "abcb", "abcbcd", "abcbcde"]),
        ({"stop": "cb", "min_tokens": 3}, ["a", "ab", "ab", "ab"]),
    ],
)
def test_no_part_of_a_stop_string_is_shown(options, texts):
    assert list(settled_texts("abcbcde", **options)) == texts


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_style])
def test_text_decoded_at_the_end_is_the_streamed_text(make):
    tokenizer, rng = make(), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(rng.choice([28, 284])), k=rng.randint(1, 8))
        stream = TextStream(Detokenizer(tokenizer), skip_special=True)
        stream.follow([5])
        stream.add_all(ids)
        stream.flush()
        assert stream.text == streamed(tokenizer, [5], ids)[-1]
