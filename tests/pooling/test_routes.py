"""The pooling routes of a real server, against the same model's own methods."""

import asyncio

import pytest
from core_engine import AsyncLLM, PoolingParams

from tests.pooling.checkpoints import texts, tiny_model
from tests.server.serving import error_of, metrics, post, sdk_for, server_thread

TEXTS = texts(5, longest=30)
KEY = {"Authorization": "Bearer key"}


def served(folder, **settings):
    tiny_model(folder, **settings)
    with AsyncLLM(folder) as llm, server_thread(llm, api_keys=("key",)) as client:
        client.headers.update(KEY)
        yield llm, client


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    yield from served(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from served(tmp_path_factory.mktemp("reranker"), labels=1)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    yield from served(tmp_path_factory.mktemp("classifier"), labels=3, id2label=dict(enumerate("abc")))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_openais_client_gets_the_engines_bits_as_floats_and_in_base64(embedder, options):
    llm, client = embedder
    expected = asyncio.run(llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=options.get("dimensions"))))
    ids = [result.prompt_token_ids for result in expected]
    for given, count in (TEXTS, 5), (TEXTS[0], 1), (ids, 5), (ids[0], 1):
        answer = sdk_for(client, "key").embeddings.create(model="tiny", input=given, **options)
        assert [one.embedding for one in answer.data] == [one.outputs.embedding for one in expected[:count]]
        assert answer.usage.total_tokens == sum(map(len, ids[:count]))
    assert metrics(client)["vllm:prompt_tokens_total"] > 0


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_scores_come_in_order_and_reranked_documents_best_first(request, kind):
    llm, client = request.getfixturevalue(kind)
    scores = [result.outputs.score for result in asyncio.run(llm.score("why", TEXTS))]
    for path, body in (
        ("/score", {"text_1": "why", "text_2": TEXTS}),
        ("/v1/score", {"queries": ["why"] * 5, "documents": TEXTS}),
    ):
        assert [one["score"] for one in post(client, path, **body)["data"]] == scores
    best = sorted(range(5), key=scores.__getitem__, reverse=True)
    expected = [{"index": i, "document": {"text": TEXTS[i]}, "relevance_score": scores[i]} for i in best]
    assert post(client, "/v1/rerank", query="why", documents=TEXTS)["results"] == expected
    few = post(
        client, "/v2/rerank", query="why", documents=[{"text": t} for t in TEXTS], top_n=2, return_documents=False
    )
    assert few["results"] == [{"index": i, "relevance_score": scores[i]} for i in best[:2]]


def test_classes_have_the_checkpoints_labels(classifier):
    llm, client = classifier
    expected = [result.outputs.probs for result in asyncio.run(llm.classify(TEXTS))]
    data = post(client, "/classify", input=TEXTS)["data"]
    assert [(one["probs"], one["label"]) for one in data] == [(p, "abc"[p.index(max(p))]) for p in expected]
    assert "3 labels" in error_of(client.post("/score", json={"text_1": "a", "text_2": "b"}), 400)["message"]


def test_long_text_is_cut_only_when_asked(embedder):
    _, client = embedder
    body = {"input": ["a", "ab " * 100]}
    assert "truncate_prompt_tokens" in error_of(client.post("/v1/embeddings", json=body), 400)["message"]
    assert post(client, "/v1/embeddings", **body, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 3 + 96


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": "a"}, "is a classifier"),
        ("/classify", {"input": []}, "from 1 to 2048"),
        ("/classify", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("/classify", {"input": [10**6]}, "an id"),
        ("/classify", {"input": "a", "dimensions": 3}, "dimensions and normalize are for embeddings"),
        ("/classify", {"input": "a", "add_special_tokens": False}, "add_special_tokens is not supported"),
        ("/classify", {"input": "a", "truncate_prompt_token": 5}, "did you mean"),
        ("/classify", {"input": "a" * 2**21, "truncate_prompt_tokens": -1}, "the limit is"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"]}, "2 queries and 1 documents"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "text"),
        ("/rerank", {"query": "a" * 2**19, "documents": ["b"] * 99, "truncate_prompt_tokens": -1}, "shorten the query"),
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(reranker, path, body, cause):
    assert cause in error_of(reranker[1].post(path, json=body), 400)["message"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/classify", "/score", "/rerank"])
def test_every_route_needs_the_key(embedder, path):
    error_of(embedder[1].post(path, json={"input": "a"}, headers={"Authorization": "Bearer other"}), 401)


def test_dimensions_shorten_the_vectors_of_a_cosine_and_are_refused_by_a_cross_encoder(embedder, reranker):
    (llm, client), body = embedder, {"queries": "why", "documents": TEXTS, "dimensions": 3}
    expected = asyncio.run(llm.score("why", TEXTS, pooling_params=PoolingParams(dimensions=3)))
    assert [one["score"] for one in post(client, "/score", **body)["data"]] == [one.outputs.score for one in expected]
    refusal = reranker[1].post("/score", json=body)
    assert refusal.status_code == 400 and "are for embeddings" in refusal.text


def test_inputs_and_their_vectors_are_weighed_and_carry_their_key_and_priority(embedder, monkeypatch):
    llm, _ = embedder
    real, seen = AsyncLLM.submit, []
    monkeypatch.setattr(AsyncLLM, "submit", lambda self, requests: seen.extend(requests) or real(self, requests))
    with server_thread(llm, api_keys=("other", "key"), request_memory_bytes=2**20) as client:
        client.headers.update(KEY)
        for inputs in (["a"] * 100, "a " * 5000):
            refused = client.post("/v1/embeddings", json={"input": inputs, "truncate_prompt_tokens": -1})
            assert error_of(refused, 400)["code"] == "request_too_large"
        post(client, "/v1/rerank", query="a", documents=["b"], priority=7)
    assert {(request.owner, request.priority) for request in seen} == {("1", 7)}
