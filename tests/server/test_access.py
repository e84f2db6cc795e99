"""Who may use a server, and what its users learn of each other."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from core_engine import ConfigError
from core_engine.cli import serve
from core_engine.server.lifecycle import Server
from llguidance import LLMatcher

from tests.server.serving import CHAT, INPUT, TEXT, error_of, post, run_command, sdk_for, server_thread, wait_until_idle

PAGE = "http://page.test"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def two_keys(llm):
    with server_thread(llm, api_keys=("first", "second")) as client:
        yield client


@pytest.fixture
def settings_from(monkeypatch):
    """What `serve` makes of its flags, without loading or listening."""

    class StoppedError(Exception):
        pass

    def stop(self, llm, settings):
        raise StoppedError(settings)

    def read(*flags):
        with monkeypatch.context() as patch, pytest.raises(StoppedError) as stopped:
            patch.setattr("core_engine.engine.async_llm.AsyncLLM", lambda **_: nullcontext(Mock()))
            patch.setattr("socket.socket.listen", lambda _: None)
            patch.setattr(Server, "__init__", stop)
            run_command(serve, "model", "--port", 0, *flags)
        return stopped.value.args[0]

    return read


@pytest.mark.parametrize(
    ("header", "value", "flag"),
    [
        ("Origin", PAGE, "--allowed-origins"),
        ("Origin", "null", "--allowed-origins"),
        ("Origin", "http://localhost:3000", "--allowed-origins"),
        ("Host", "page.test:8000", "--allowed-hosts"),
        ("Host", "localhost.page.test", "--allowed-hosts"),
        ("Host", "127.0.0.1.page.test", "--allowed-hosts"),
    ],
)
def test_a_web_page_is_refused_on_every_route_but_the_probes(client, header, value, flag):
    paths = {*client.get("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"} - {"/health", "/ready"}
    for path in paths:
        for method in ("GET", "POST", "OPTIONS"):
            response = client.request(method, path, headers={header: value}, json=INPUT.get(path))
            error = error_of(response, 403)
            assert flag in error["message"] and value in error["message"] and error["type"] == "permission_error"
            assert "access-control-allow-origin" not in response.headers
    assert client.get("/health", headers={header: value}).status_code == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:8000", "127.0.0.1:1", "[::1]:8000", "0.0.0.0:8000"])
def test_this_machines_own_names_need_no_listing(client, host):
    assert client.get("/version", headers={"Host": host}).status_code == 200


def test_a_listed_origin_may_call_and_no_other(llm):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type, x-stainless-os"}
    with server_thread(llm, allowed_origins=(PAGE,)) as client:
        preflight = client.options(CHAT, headers={"Origin": PAGE, **asks})
        assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
        for response in (preflight, client.post(TEXT, json=INPUT[TEXT], headers={"Origin": PAGE})):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)

        other = {"Origin": f"{PAGE}:81"}
        assert "access-control-allow-origin" not in client.options(CHAT, headers=other | asks).headers
        assert error_of(client.post(TEXT, json=INPUT[TEXT], headers=other), 403)["code"] == "origin_not_allowed"


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"allowed_hosts": ("llm.test",)}, {"Host": "LLM.test:443"}, 200),
        ({"allowed_hosts": ("llm.test",)}, {"Host": "a.llm.test"}, 403),
        ({"allowed_hosts": ("llm.test",)}, {"Host": "llm.test", "Origin": "http://llm.test"}, 403),
        ({"allowed_hosts": ("*",), "allowed_origins": ("*",)}, {"Host": "page.test", "Origin": PAGE}, 200),
        ({"loopback_host": None}, {"Host": "llm.test"}, 200),
        ({"loopback_host": None}, {"Host": "page.test", "Origin": PAGE}, 403),
        ({"api_keys": ("key",)}, {"Host": "llm.test", "Origin": PAGE, **bearer("key")}, 200),
        ({"api_keys": ("key",), "allowed_hosts": ("llm.test",)}, {"Host": "page.test", **bearer("key")}, 403),
    ],
)
def test_lists_keys_and_the_address_decide_which_headers_are_checked(llm, settings, headers, status):
    with server_thread(llm, **settings) as client:
        assert client.post(TEXT, json=INPUT[TEXT], headers=headers).status_code == status


def test_lists_are_read_as_people_write_them(settings_from):
    settings = settings_from("--allowed-origins", "http://App.test/", "--allowed-hosts", '["LLM.test", "b"]')
    assert (settings.allowed_origins, settings.allowed_hosts) == (("http://app.test",), ("llm.test", "b"))
    assert settings.loopback_host == "127.0.0.1"
    assert settings_from("--allowed-hosts", "[fd00::1]:80").allowed_hosts == ("[fd00::1]:80",)


@pytest.mark.parametrize("variable", ["CORE_ENGINE_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_in_the_environment_is_refused_at_start_up(tmp_path, monkeypatch, variable, key):
    monkeypatch.setenv(variable, key)
    with pytest.raises(ConfigError, match=f"key is empty.*unset {variable}"):
        run_command(serve, tmp_path, "--port", 0)


@pytest.mark.parametrize("flags", [("--api-key", "key", " "), ("--metrics-key", "")])
def test_an_empty_key_in_a_flag_is_refused_at_start_up(tmp_path, flags):
    with pytest.raises(ConfigError, match=f"key is empty.*{flags[0]}"):
        run_command(serve, tmp_path, "--port", 0, *flags)


def test_keys_come_from_the_flag_or_else_the_environment(settings_from, monkeypatch):
    monkeypatch.setenv("CORE_ENGINE_API_KEY", "saved\r\n")
    assert settings_from().api_keys == ("saved",)
    monkeypatch.setenv("CORE_ENGINE_API_KEY", "\ufeffone\r\n\r\ntwo\r\n")
    assert settings_from().api_keys == ("one", "two")
    settings = settings_from("--api-key", "a", "b", "--metrics-key", "c")
    assert (settings.api_keys, settings.metrics_key) == (("a", "b"), "c")


@pytest.mark.parametrize("salt", [None, "shared"])
def test_a_key_finds_only_its_own_prompts_in_the_cache(two_keys, salt):
    def cached(key, salt=salt):
        messages = [{"role": "user", "content": "A secret. " * 20}]
        with sdk_for(two_keys, key) as sdk:
            answer = sdk.chat.completions.create(
                model="tiny", messages=messages, max_tokens=1, extra_body={"cache_salt": salt}
            )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert cached("first") == 0
    assert cached("first") > 100
    assert [cached("second", guess) for guess in (salt, f"0:{salt or ''}")] == [0, 0]
    assert cached("second") > 100


def test_each_key_has_request_ids_of_its_own(two_keys):
    body = {**INPUT[TEXT], "request_id": "mine"}
    long = {**body, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with two_keys.stream("POST", TEXT, json=long, headers=bearer("first")):
        assert two_keys.post(TEXT, json=body, headers=bearer("second")).json().get("id") == "cmpl-mine"
        assert error_of(two_keys.post(TEXT, json=body, headers=bearer("first")), 400)["param"] == "request_id"


def test_a_grammar_is_compiled_once_for_each_key(two_keys, monkeypatch):
    compiled = []

    class Counting:
        grammar_from_lark = staticmethod(LLMatcher.grammar_from_lark)

        def __new__(cls, *arguments, **options):
            compiled.append(key)
            return LLMatcher(*arguments, **options)

    monkeypatch.setattr("llguidance.LLMatcher", Counting)
    for key in ("first", "first", "second", "second"):
        response = two_keys.post(TEXT, json={**INPUT[TEXT], "guided_choice": ["secret"]}, headers=bearer(key))
        assert response.json()["choices"][0]["text"] == "secret"
    assert compiled == ["first", "second"]


@pytest.mark.parametrize("path", ["/metrics", "/metrics%0A"])  # the router takes the second for the first
def test_one_of_several_keys_cannot_read_the_metrics(two_keys, path):
    for key in ("first", "second"):
        assert "--metrics-key" in error_of(two_keys.get(path, headers=bearer(key)), 403)["message"]


def test_the_only_key_reads_the_metrics(llm):
    with server_thread(llm, api_keys=("key",)) as client:
        client.headers.update(bearer("key"))
        post(client, TEXT, **INPUT[TEXT])
        wait_until_idle(client)


def test_the_metrics_key_opens_the_metrics_and_nothing_else(llm):
    with server_thread(llm, api_keys=("first", "second"), metrics_key="watcher") as client:
        assert "vllm:prompt_tokens_total" in client.get("/metrics", headers=bearer("watcher")).text
        assert "--metrics-key" in error_of(client.get("/metrics", headers=bearer("first")), 401)["message"]
        error_of(client.post(TEXT, json=INPUT[TEXT], headers=bearer("watcher")), 401)
