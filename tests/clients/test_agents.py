"""Agent libraries and coding agents, unchanged, with a model that calls tools, on a host with no outside route.

They are installed into a temporary environment that also sees this one. AGENT_CLIENTS names such an environment to use
instead, with the npm packages in its node_modules.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.clients import recording
from tests.distributed.hosts import Host
from tests.outside import environment_with
from tests.server.serving import CHAT, MESSAGES, RESPONSES

pytestmark = pytest.mark.slow

LIBRARIES = [
    *("openai-agents==0.24.0", "pydantic-ai-slim[openai,anthropic]==2.68.0", "langchain==1.5.0"),
    *("langchain-openai==1.7.4", "langchain-anthropic==1.7.10", "langchain-community==0.4.2"),
    "llama-index-llms-vllm==0.8.0",
]
CODING_AGENTS = ["@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358"]
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
NAME, KEY = "granite", "secret"
PATIENCE = 3000


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    if ready := os.environ.get("AGENT_CLIENTS"):
        return Path(ready)
    folder = environment_with(tmp_path_factory.mktemp("clients"), LIBRARIES)
    if shutil.which("npm"):
        subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *CODING_AGENTS], check=True)
    return folder


@pytest.fixture(scope="module")
def model():
    return snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=["*.json", "*.jinja", "*.safetensors"])


@pytest.fixture(scope="module")
def host():
    with closing(Host()) as host:
        yield host


@pytest.fixture(scope="module")
def url(host, model):
    return host.call(recording.start, model, NAME, KEY)


@pytest.fixture
def run(host, tmp_path):
    """Runs a program in an empty home, with none of the caller's keys or settings."""

    def run(*argv, **variables):
        variables |= NO_TELEMETRY | {"HOME": tmp_path, "PATH": os.environ["PATH"]}
        settings = [f"{name}={value}" for name, value in variables.items()]
        return host.run("env", "-i", *settings, *argv, cwd=tmp_path, stdin=subprocess.DEVNULL, timeout=PATIENCE)

    return run


def coding_agent(installed, name):
    path = installed / "node_modules/.bin" / name
    return path if path.exists() else pytest.skip("needs npm")


@pytest.mark.parametrize(
    ("client", "name", "path"),
    [
        ("openai_agents", NAME, RESPONSES),
        ("pydantic_ai", f"openai:{NAME}", RESPONSES),
        ("pydantic_ai", f"anthropic:{NAME}", MESSAGES),
        ("anthropic", NAME, MESSAGES),
        ("langchain", f"openai:{NAME}", CHAT),
        ("langchain", f"anthropic:{NAME}", MESSAGES),
    ],
)
def test_a_library_finishes_a_task_of_two_tools(host, url, run, installed, client, name, path):
    server = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_API_KEY": KEY,
    }
    output = run(installed / "bin/python", Path(__file__).with_name("two_tools.py"), client, name, **server)
    print(output)
    assert set(host.call(recording.checked_answers)) == {(path, False), (path, True)}
    whole, streamed = map(json.loads, output.splitlines())
    for outcome in (whole, streamed):
        assert outcome["calls"] == [["get_population", "Tokyo"], ["get_temperature", "Paris"]]
        assert "17" in outcome["answer"] and "41" in outcome["answer"]


CODEX_CONFIG = """
model = "{name}"
model_provider = "local"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[model_providers.local]
name = "core-engine"
base_url = "{url}/v1"
env_key = "CORE_ENGINE_API_KEY"
stream_idle_timeout_ms = 3000000
"""
QUESTION = "What is the capital of France? Answer in one word."


def test_codex_completes_a_turn(host, url, run, installed, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(name=NAME, url=url))
    codex = coding_agent(installed, "codex")
    output = run(codex, "exec", "--json", "--skip-git-repo-check", QUESTION, CORE_ENGINE_API_KEY=KEY)
    print(output)
    *_, message, end = map(json.loads, output.splitlines())
    assert set(host.call(recording.checked_answers)) == {(RESPONSES, True)}
    assert end["type"] == "turn.completed" and "Paris" in message["item"]["text"]


def test_claude_code_completes_a_turn(host, url, run, installed):
    server = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": NAME, "API_TIMEOUT_MS": 3_000_000}
    server["ANTHROPIC_DEFAULT_HAIKU_MODEL"] = NAME
    output = run(coding_agent(installed, "claude"), "--bare", "--print", "--output-format", "json", QUESTION, **server)
    print(output)
    assert (MESSAGES, True) in host.call(recording.checked_answers)
    end = json.loads(output)  # so small a model may look for the answer in a file, and not find it
    assert (end["is_error"], end["stop_reason"]) == (False, "end_turn") and end["result"]


VLLM_CLASSES = """
import sys
from langchain_community.llms import VLLM
from llama_index.llms.vllm import Vllm

settings = {"model": sys.argv[1], "max_new_tokens": 4, "temperature": 0}
print(repr(VLLM(**settings).invoke("The capital of France is")))
print(repr(Vllm(**settings).complete("The capital of Italy is").text))
"""


def test_langchains_and_llamaindexs_vllm_classes_run_under_as_vllm(run, installed, model):
    output = run(
        sys.executable, "-m", "core_engine", "as-vllm", "--", installed / "bin/python", "-c", VLLM_CLASSES, model
    )
    print(output)
    langchain, llamaindex = output.splitlines()
    assert "Paris" in langchain and "Rome" in llamaindex
