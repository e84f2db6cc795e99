import openai
import psutil
import pytest
from core_engine import LLM, ConfigError, PluginError

from tests.distributed.hosts import is_gone
from tests.distributed.models import CHECKPOINTS, GREEDY, PROMPTS, SMALL, answers, assert_alike, awq_mistral, workers
from tests.registry.site import Site
from tests.server.serving import client_for, server_process
from tests.tiny import tiny_checkpoint

QUICK = {("mp", "mixtral"), ("mp", "gptq-act-order"), ("ray", "bitsandbytes")}
CASES = [
    pytest.param(backend, name, marks=() if (backend, name) in QUICK else pytest.mark.slow)
    for backend in ("mp", "ray")
    for name in CHECKPOINTS
]


@pytest.mark.parametrize(("backend", "name"), CASES, indirect=["backend"])
@pytest.mark.thinned(3)
def test_two_ranks_match_one_and_listen_on_loopback_only(backend, name, tmp_path):
    folder = CHECKPOINTS[name](tmp_path)
    with LLM(folder, tensor_parallel_size=2, distributed_executor_backend=backend, **SMALL) as llm:
        assert_alike(llm.generate(PROMPTS, GREEDY, use_tqdm=False), answers(folder))
        ranks = workers(backend)
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
    assert len(ranks) == 2 and listening == {"127.0.0.1"}
    assert all(is_gone(rank.pid) for rank in ranks)


@pytest.mark.slow
def test_replicas_of_two_ranks_match_one_rank(backend, tmp_path):
    folder = tiny_checkpoint(tmp_path)
    results = answers(folder, tensor_parallel_size=2, data_parallel_size=2, distributed_executor_backend=backend)
    assert_alike(results, answers(folder))


@pytest.mark.usefixtures("on_ray")
@pytest.mark.slow
def test_an_awq_mistral_served_by_two_ranks_on_ray_answers_the_sdk_until_a_worker_dies(tmp_path):
    folder = awq_mistral(tmp_path)
    flags = ["--tensor-parallel-size", 2, "--distributed-executor-backend", "ray", "--dtype", "float32"]
    with server_process(tmp_path / "log", folder, *flags, "--device", "cpu", "--max-restarts", 0) as (server, url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=client_for(url))
        reply = client.completions.create(
            model=str(folder), prompt=PROMPTS, temperature=0, max_tokens=12, extra_body={"ignore_eos": True}
        )
        assert [choice.text for choice in reply.choices] == [result.outputs[0].text for result in answers(folder)]

        first, second = workers("ray")
        second.kill()
        assert server.wait(120) == 1
    assert "SIGKILL" in (tmp_path / "log").read_text() and is_gone(first.pid)


def test_a_size_that_cannot_divide_the_model_is_refused_with_those_that_can(tmp_path):
    with pytest.raises(ConfigError, match=r"1, 2(,| or) 4"):
        LLM(tiny_checkpoint(tmp_path), tensor_parallel_size=3, **SMALL)


def test_a_worker_that_lacks_an_argument_is_refused_before_any_process_starts(backend, tmp_path):
    source = "class Backend(Base):\n    def __init__(self): pass"
    Site(tmp_path / "site").plugin("old", source, kind="worker", features=frozenset({"tensor_parallel"}))
    options = SMALL | {"device": "old", "tensor_parallel_size": 2, "distributed_executor_backend": backend}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(PluginError, match=r"(?s)'old'.*spec"):
        patch.syspath_prepend(tmp_path / "site")
        LLM(tiny_checkpoint(tmp_path / "model"), **options)
    assert workers(backend) == []
