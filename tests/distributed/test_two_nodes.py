"""A Ray cluster of two hosts with one CPU each, joined by a cable and to nothing else."""

import shutil
from contextlib import closing
from importlib.metadata import distribution

import openai
import pytest
from core_engine import LLM, PluginError

from tests.distributed.hosts import HOST_OF_TEST, Host
from tests.distributed.models import CHECKPOINTS, PROMPTS, SMALL, answers, assert_alike, awq_mistral
from tests.registry.site import Site
from tests.server.serving import client_for, server_process

pytestmark = pytest.mark.slow
HEAD, OTHER = "10.0.0.1", "10.0.0.2"
TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The head, and a folder that comes first on the other node's import path."""
    pytest.importorskip("engine_ray")
    shadow = tmp_path_factory.mktemp("shadow")
    clustered = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with (
        closing(Host(name="head", **clustered)) as head,
        closing(Host(name="other", beside=head, **clustered)) as other,
    ):
        head.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", other.pid)
        for host, address in ((head, HEAD), (other, OTHER)):
            host.run("ip", "address", "add", f"{address}/24", "dev", "cable")
            host.run("ip", "link", "set", "cable", "up")
        other.environment["PYTHONPATH"] = str(shadow)
        head.start_ray(cpus=1, address=HEAD)
        other.start_ray(cpus=1, address=OTHER, head=HEAD)
        yield head, shadow


@pytest.fixture(autouse=True)
def other_site(request, cluster):
    request.node.stash[HOST_OF_TEST], shadow = cluster
    yield shadow
    for entry in shadow.iterdir():
        shutil.rmtree(entry)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_ranks_on_two_nodes_match_one(name, tmp_path):
    folder = CHECKPOINTS[name](tmp_path)
    assert_alike(answers(folder, **TWO_RANKS), answers(folder))


def test_an_awq_mistral_served_from_two_nodes_answers_the_sdk_and_stops_on_sigterm(tmp_path):
    folder = awq_mistral(tmp_path)
    flags = ["--tensor-parallel-size", 2, "--distributed-executor-backend", "ray", "--dtype", "float32"]
    with server_process(tmp_path / "log", folder, *flags, "--device", "cpu") as (server, url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=client_for(url))
        reply = client.completions.create(
            model=str(folder), prompt=PROMPTS, temperature=0, max_tokens=12, extra_body={"ignore_eos": True}
        )
        server.terminate()
        assert server.wait(120) == 0, (tmp_path / "log").read_text()
    assert [choice.text for choice in reply.choices] == [result.outputs[0].text for result in answers(folder)]


@pytest.mark.parametrize("plugin", ["engine-awq", "engine-ray"])
def test_another_plugin_version_on_one_node_is_refused_before_weights_are_read(plugin, other_site, tmp_path):
    installed = distribution(plugin)
    Site(other_site).distribution(plugin, {}, "0.0.9", installed.read_text("entry_points.txt"))
    folder = awq_mistral(tmp_path)
    (folder / "model.safetensors").write_bytes(b"unreadable")
    with pytest.raises(PluginError, match=rf"(?s)host other .*{plugin}: 0\.0\.9 there, {installed.version} here"):
        LLM(folder, **SMALL, **TWO_RANKS)
