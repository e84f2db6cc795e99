import codecs
import json
import socket

import pytest
from core_engine.server import settings as limits

from tests.server.serving import CHAT, PATIENCE, TEXT, error_of, metrics, post, server_thread, wait_until_idle

GOOD = {
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
}
JSON = {"Content-Type": "application/json"}
TOOL = {"type": "function", "function": {"name": "f"}}


def message_of(response, status):
    return error_of(response, status)["message"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (TEXT, {"logit_bias": {"320": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (TEXT, {"prompt": [320]}, "319"),
        (TEXT, {"prompt": [[2], [2**70]]}, "prompts[1]"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": ["a", 1]}, "token ids"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": "NaN"}, "temperature"),
        (TEXT, {"max_tokens": -1}, "max_tokens"),
        (TEXT, {"max_tokens": 8192}, "maximum context length is 8192"),
        (TEXT, {"prompt": "a" * 2_000_000}, "2000000 characters"),
        (TEXT, {"prompt": "a" * 2_000_000, "truncate_prompt_tokens": 5}, "2000000 characters"),
        (TEXT, {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, "--request-memory-bytes"),
        (TEXT, {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, str(limits.MAX_PROMPTS)),
        (TEXT, {"prompt": ["a"] * 100, "n": 100}, str(limits.MAX_SEQUENCES)),
        (TEXT, {"n": limits.MAX_SAMPLES + 1}, str(limits.MAX_SAMPLES)),
        (TEXT, {"logprobs": limits.MAX_LOGPROBS + 1}, str(limits.MAX_LOGPROBS)),
        (TEXT, {"stop": ["a"] * (limits.MAX_STOPS + 1)}, str(limits.MAX_STOPS)),
        (TEXT, {"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, str(limits.MAX_STOP_CHARACTERS)),
        (TEXT, {"suffix": "end"}, "suffix is not supported"),
        (TEXT, {"guided_regex": "("}, "cannot be compiled"),
        (TEXT, {"prompt": ["a", "b"], "guided_regex": "("}, "cannot be compiled"),
        (TEXT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "one kind"),
        (TEXT, {"guided_json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "64 levels"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "needs content"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs the field"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "cannot supply a template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        (CHAT, {"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        (CHAT, {"tool_choice": "required"}, "at least one tool"),
        (CHAT, {"tool_choice": TOOL}, "not among the tools"),
        (CHAT, {"tools": [{"function": {"name": 'f" | "g'}}]}, "tools.0.function.name"),
        (CHAT, {"tools": [TOOL], "guided_regex": "a"}, "only with JSON"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "guided_regex": "a"}, "only with JSON"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "send only those"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_next_is_served(client, path, change, cause, streamed):
    assert cause in message_of(client.post(path, json=GOOD[path] | change | {"stream": streamed}), 400)
    assert post(client, path, **GOOD[path])["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"", b'{"prompt": "a", "temperature": NaN}', b'{"prompt": "\\ud83d"}', b'{"prompt": "\xff"}'],
)
def test_a_body_that_is_no_json_object_is_refused(client, body):
    assert "body" in message_of(client.post(TEXT, content=body, headers=JSON), 400)


def test_nesting_is_limited_to_200_levels(client):
    def send(depth):
        return client.post(TEXT, content=f'{{"prompt": "a", "metadata": {"[" * depth}{"]" * depth}}}', headers=JSON)

    assert send(199).status_code == 200
    assert "recursion limit" in message_of(send(201), 400)
    assert "nested over 200 deep" in message_of(send(100_000), 400)


def test_a_body_saved_on_windows_is_read(client):
    body = codecs.BOM_UTF8 + json.dumps(GOOD[TEXT], indent=1).replace("\n", "\r\n").encode()
    assert client.post(TEXT, content=body, headers=JSON).status_code == 200


def test_a_form_is_told_which_header_it_lacks(client):
    assert "Content-Type" in message_of(client.post(TEXT, data=GOOD[TEXT]), 400)


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(client):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert str(limits.MAX_BODY_BYTES) in message_of(client.post(TEXT, content=content, headers=JSON), 413)


def test_an_image_is_refused_and_never_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/"}}
        response = client.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]})
        assert "only text" in message_of(response, 400)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_nothing_of_a_batch_with_one_bad_prompt_is_queued(client):
    wait_until_idle(client)
    before = metrics(client)["vllm:prompt_tokens_total"]
    message_of(client.post(TEXT, json={"prompt": [[5, 6], [999]]}), 400)
    wait_until_idle(client)
    assert metrics(client)["vllm:prompt_tokens_total"] == before


def test_unknown_models_routes_and_ids_are_errors_of_the_same_shape(client):
    assert post(client, TEXT, model="alias", **GOOD[TEXT])["model"] == "tiny"
    assert "'tiny'" in message_of(client.post(TEXT, json={**GOOD[TEXT], "model": "other"}), 404)
    message_of(client.get("/v1/models/other"), 404)
    message_of(client.get("/nowhere"), 404)
    message_of(client.get(TEXT), 405)
    assert "319" in message_of(client.post("/detokenize", json={"tokens": [320]}), 400)
    assert "characters" in message_of(client.post("/tokenize", json={"prompt": "a" * 2_000_000}), 400)
    assert "either" in message_of(client.post("/tokenize", json={}), 400)


def test_the_key_guards_every_route_but_the_probes(llm):
    with server_thread(llm, api_keys=("first", "second")) as client:
        paths = client.get("/openapi.json", headers={"Authorization": "Bearer second"}).json()["paths"]
        assert client.get("/health").status_code == client.get("/ready").status_code == 200
        for path in {*paths, "/openapi.json", "/health/", "/nowhere"} - {"/health", "/ready"}:
            for header in (b"", b"Bearer firs", b"Basic first", b"Bearer \xe9"):
                for method in ("GET", "POST"):
                    message_of(client.request(method, path, headers={"Authorization": header}), 401)


def test_health_takes_in_no_body(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\nContent-Length: 1000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_only_the_listed_origins_may_call_from_a_browser(llm):
    with server_thread(llm, api_keys=("key",), allowed_origins=("http://app.test",)) as client:
        for origin, status in (("http://app.test", 200), ("http://other.test", 400)):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert client.options(CHAT, headers=headers).status_code == status
