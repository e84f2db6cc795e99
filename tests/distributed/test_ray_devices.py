"""A driver without a GPU, on a cluster whose node has the STAND-IN for a card."""

import logging
from contextlib import closing
from logging.handlers import BufferingHandler

import pytest
import torch
from core_engine import LLM, ConfigError, SamplingParams

from tests.card.environment import with_stand_in
from tests.distributed.hosts import HOST_OF_TEST, Host
from tests.tiny import tiny_checkpoint

pytest.importorskip("engine_ray")
pytest.importorskip("triton")

SMALL = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 4}
ON_RAY = SMALL | {"distributed_executor_backend": "ray"}


@pytest.fixture(scope="module")
def cluster():
    with closing(Host(CORE_ENGINE_DISABLE_PLUGINS="triton", CUDA_VISIBLE_DEVICES="")) as host:
        del host.environment["CUDA_VISIBLE_DEVICES"]  # the driver is running, so the rest is for the node alone
        host.environment |= with_stand_in() | {"CORE_ENGINE_DISABLE_PLUGINS": "flashinfer,flash_attn"}
        host.start_ray(cpus=2, gpus=1)
        yield host


@pytest.fixture(autouse=True)
def on_the_cluster(request, cluster):
    request.node.stash[HOST_OF_TEST] = cluster


@pytest.mark.slow
def test_the_workers_take_the_cluster_s_gpu_and_its_backends(tmp_path):
    folder = tiny_checkpoint(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    logging.basicConfig(level=logging.INFO, handlers=[log := BufferingHandler(1000)], force=True)
    with LLM(folder, **ON_RAY) as llm:
        [result] = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3
    lines = "\n".join(record.getMessage() for record in log.buffer)
    assert "in float16" in lines and "worker: cuda, attention: triton, kernels: triton" in lines


@pytest.mark.slow
def test_what_the_cluster_s_gpu_cannot_do_is_an_error_that_names_its_host(tmp_path):
    with pytest.raises(ConfigError, match=r"on host .*dtype='bfloat16' was asked for"):
        LLM(tiny_checkpoint(tmp_path), dtype="bfloat16", **ON_RAY)
