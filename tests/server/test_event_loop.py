"""Whatever grows with a request is done off the event loop, and a little at a time."""

import gc
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from core_engine import AsyncLLM
from core_engine.engine.prompts import Prompts
from core_engine.server import bodies, long_text, parsing, process
from core_engine.server import settings as limits
from core_engine.server.fields import ModelRequest
from core_engine.server.vocabulary import Vocabulary
from pydantic_core import from_json, to_json
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.server.serving import (
    CHAT,
    INPUT,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    TEXT,
    error_of,
    post,
    server_thread,
    wait_until,
)

JSON = {"Content-Type": "application/json"}
SHORT = {"max_tokens": 2}
LOGPROBS = {"prompt": [5] * 100, "echo": True, "logprobs": 20, "stream": True}


def random_json(rng, depth):
    text = "".join(rng.choices('a,:[{}]"\\é', k=rng.randrange(6)))
    if not depth or rng.random() < 0.2:
        return rng.choice([text, 1, None, 0.5])
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(5))]
    return items if rng.random() < 0.5 else {f"{text}{number}": item for number, item in enumerate(items)}


@pytest.mark.parametrize(
    ("path", "body", "stages"),
    [
        (TEXT, INPUT[TEXT], {"encode", "prepare", "long_json"}),
        (TEXT, LOGPROBS, {"prepare", "completion_logprobs"}),
        (CHAT, INPUT[CHAT] | SHORT, {"encode", "prepare", "long_json"}),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 2}, {"encode", "prepare", "long_json"}),
        (MESSAGES, INPUT[CHAT] | SHORT, {"encode", "prepare", "long_json"}),
        ("/v1/messages/count_tokens", INPUT[CHAT], {"encode", "long_json"}),
        ("/tokenize", INPUT[TEXT], {"encode", "long_json"}),
        ("/detokenize", {"tokens": [5]}, {"decode", "long_json"}),
        ("/v1/embeddings", {"input": "Hello"}, set()),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, set()),
    ],
)
def test_no_route_parses_checks_tokenizes_or_writes_on_the_event_loop(client, monkeypatch, path, body, stages):
    threads = {}

    def watch(owner, name):
        def watched(*given, real=getattr(owner, name), **named):  # noqa: B008
            threads.setdefault(name, threading.current_thread().name)
            return real(*given, **named)

        monkeypatch.setattr(owner, name, watched)

    for owner, names in (
        (parsing, ["from_json"]),
        (bodies, ["long_json"]),
        (Prompts, ["encode"]),
        (AsyncLLM, ["prepare"]),
        (Vocabulary, ["decode", "completion_logprobs"]),
    ):
        for name in names:
            watch(owner, name)
    monkeypatch.setattr(
        ModelRequest,
        "unknown_fields",
        property(lambda _: threads.setdefault("check", threading.current_thread().name) * 0),
    )
    client.post(path, json=body)
    assert threads.keys() == {"from_json", "check", *stages}
    assert all(name.startswith("core-engine-light") for name in threads.values()), threads


def test_a_heavy_request_holds_up_neither_health_nor_light_requests_nor_another_key(llm, monkeypatch):
    real, begun, may_end = parsing.from_json, threading.Event(), threading.Event()

    def stuck(text, **options):
        if b"stuck" in text:
            begun.set()
            may_end.wait(PATIENCE)
        return real(text, **options)

    monkeypatch.setattr(parsing, "from_json", stuck)
    heavy = {"prompt": "a", "max_tokens": 1, "metadata": " " * 2**20}
    with server_thread(llm, api_keys=("a", "b")) as client, ThreadPoolExecutor(8) as pool:
        client.headers["x-api-key"] = "a"
        waiting = [pool.submit(post, client, TEXT, **heavy, user="stuck") for _ in range(8)]
        try:
            assert begun.wait(PATIENCE)
            assert client.get("/health").status_code == 200
            post(client, TEXT, prompt="a", max_tokens=1)
            assert client.post(TEXT, json=heavy, headers={"x-api-key": "b"}).status_code == 200
            assert not any(one.done() for one in waiting)
        finally:
            may_end.set()
        assert all(one.result()["choices"] for one in waiting)


@pytest.mark.parametrize(("item", "limit"), [(b"0,", limits.MAX_JSON_VALUES), (b"{},", limits.MAX_JSON_PARTS)])
def test_a_body_of_too_many_small_things_never_reaches_the_parser(client, monkeypatch, item, limit):
    monkeypatch.delattr(parsing, "from_json")
    body = b'{"prompt": "a", "metadata": [%s0]}' % (item * limit)
    assert str(limit) in error_of(client.post(TEXT, content=body, headers=JSON), 400)["message"]


def test_thousands_of_wrong_fields_are_counted_and_not_described(client):
    body = INPUT[TEXT] | {"structured_outputs": dict.fromkeys(map(str, range(5000)), 1)}
    assert "5000 invalid fields" in error_of(client.post(TEXT, json=body), 400)["message"]


def test_values_are_counted_outside_strings_wherever_the_pieces_end(monkeypatch):
    def expected(value):
        if not isinstance(value, list | dict):
            return 0, 0
        inner = [expected(item) for item in (value.values() if isinstance(value, dict) else value)]
        keys = len(value) * isinstance(value, dict)
        return max(len(value) - 1, 0) + sum(one[0] for one in inner), 1 + keys + sum(one[1] for one in inner)

    rng = random.Random(0)
    for _ in range(200):
        value = random_json(rng, 3)
        monkeypatch.setattr(parsing, "_SCANNED_BYTES", rng.choice([1, 2, 3, 7, 1000]))
        assert parsing.count_json(bytearray(json.dumps(value).encode())) == expected(value)


def in_parts(text):
    return parsing.parse_json(bytearray(text), 2**30)


def outcome(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return "refused"


def test_json_parsed_in_parts_is_read_or_refused_as_it_is_whole(monkeypatch):
    rng, refusals = random.Random(0), 0
    for _ in range(600):
        monkeypatch.setattr(parsing, "_SCANNED_BYTES", rng.choice([7, 1000, 1000]))
        monkeypatch.setattr(parsing, "_MARKS_IN_A_CALL", rng.choice([2, 3, 10]))
        text = bytearray(json.dumps([random_json(rng, 3)], indent=rng.choice([None, 1])).encode())
        for place in rng.sample(range(len(text)), rng.choice([0, 1, 1])):
            text[place : place + rng.randrange(2)] = rng.choice([b"", *(bytes([code]) for code in b'[]{},:"\\1')])
        found = outcome(in_parts, text)
        assert found == outcome(from_json, text), text
        refusals += found == "refused"
    assert 100 < refusals < 500
    monkeypatch.setattr(parsing, "_MARKS_IN_A_CALL", 2)
    deep = [b"[" * depth + b"1" + b"]" * depth for depth in (limits.MAX_JSON_DEPTH, limits.MAX_JSON_DEPTH + 1)]
    for text in (*deep, b"[1,2,3,]", b"[,1,2,3]", b"[1,2],[3,4]", b"{1:[1,2,3]}", b'{"a":[1,2,3],"b":1,"a":2}'):
        assert outcome(in_parts, text) == outcome(from_json, text), text


def test_the_parser_gets_a_long_body_a_little_at_a_time(client, monkeypatch):
    commas = []
    monkeypatch.setattr(parsing, "from_json", lambda text, **_: commas.append(text.count(b",")) or from_json(text))
    answer = post(client, TEXT, prompt="a", max_tokens=1, allowed_token_ids=[7] * 100_000, return_token_ids=True)
    assert answer["choices"][0]["token_ids"] == [7] and max(commas) <= 2**15


def test_full_collections_wait_for_a_quiet_moment_but_not_for_ever(monkeypatch):
    usual, held, looks = gc.get_threshold(), [2**100], []
    monkeypatch.setattr(process, "PATIENCE_SECONDS", 0.01)

    def collections():
        return gc.get_stats()[-1]["collections"]

    with process.without_long_pauses(lambda: looks.append(None) or held[0]):
        wait_until(lambda: gc.get_threshold() != usual)
        before = collections()
        for _ in range(usual[2] + 1):
            gc.collect(1)
        wait_until(lambda: len(looks) > 2)
        assert collections() == before
        held[0] = 2**40  # far over what is quiet at first
        wait_until(lambda: collections() > before)
    assert gc.get_threshold() == usual


def test_json_in_pieces_is_the_same_json(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(bodies, "_ITEMS_IN_A_CALL", 2)
    for value in [{"a": [None, {5: {"b": float("inf")}}]}, *(random_json(rng, 6) for _ in range(200))]:
        assert bodies.long_json(value) == to_json(value)


def test_a_long_text_is_tokenized_in_pieces_and_gets_the_same_ids(client, llm, monkeypatch):
    text = "The quick brown fox.\nHello  world, 你好\N{FULLWIDTH COMMA}世界 " * 5000
    real, lengths = Prompts.encode, []
    monkeypatch.setattr(
        Prompts,
        "encode",
        lambda self, text, *more, **named: lengths.append(len(text)) or real(self, text, *more, **named),
    )
    assert post(client, "/tokenize", prompt=text)["tokens"] == llm.get_tokenizer().encode(text)
    assert max(lengths) <= 2 * long_text.PIECE_CHARACTERS < len(text) / 2


@pytest.mark.parametrize(
    ("normalizer", "splitter", "is_cut"),
    [
        (None, pre_tokenizers.ByteLevel(add_prefix_space=True), True),
        (None, pre_tokenizers.Metaspace(prepend_scheme="first"), True),
        (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer(), True),
        (normalizers.Prepend("_"), pre_tokenizers.Metaspace(prepend_scheme="never"), False),
    ],
)
def test_cuts_change_no_token(monkeypatch, normalizer, splitter, is_cut):
    rng = random.Random(0)
    text = "".join(rng.choices(["a", "bc", "12", " ", " ", "\n", ".", "'s", "é", "好"], k=20_000))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 1000)
    pieces = list(long_text.pieces(text, lambda part: tokenizer.encode(part).ids))
    assert "".join(pieces) == text and (len(pieces) > 10) == is_cut
    assert [id for piece in pieces for id in tokenizer.encode(piece).ids] == tokenizer.encode(text).ids
