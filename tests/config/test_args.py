import subprocess
import sys
from pathlib import Path

import pytest
import torch
from core_engine import ConfigError
from core_engine.cli.main import main
from core_engine.config.aliases import engine_args


@pytest.mark.parametrize("name", ["worker_use_ray", "swap_space", "speculative_model"])
def test_an_unknown_name_that_is_near_no_other_gets_no_suggestion(name):
    with pytest.raises(ConfigError, match=f"no argument '{name}'; it takes model, "):
        engine_args(model="m", **{name: 1})


@pytest.mark.parametrize("flag", ["--swap-space=4", "--worker-use-ray"])
def test_the_commands_have_no_flag_that_vllm_has_dropped(flag, capsys):
    with pytest.raises(SystemExit) as refusal:
        main(["generate", "/no/such/model", "text", flag])
    assert refusal.value.code == 2 and flag.partition("=")[0] in capsys.readouterr().err


def test_a_name_of_vllms_is_warned_of_once_in_a_process():
    script = "from core_engine import SamplingParams as S\nfor _ in range(5): S(spaces_between_special_tokens=False)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.count("Warning:") == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_vllms_callers_pass_changes_nothing():
    passed = {
        "pipeline_parallel_size": 1,
        "enable_prefix_caching": None,
        "tokenizer_mode": "auto",
        "tokenizer_revision": None,
        "max_num_seqs": None,
    }
    assert engine_args(model="m", **passed) == engine_args(model="m")


def test_paths_and_torch_dtypes_are_taken():
    args = engine_args(model=Path("a/b"), dtype=torch.bfloat16)
    assert (args.model, args.dtype, engine_args(model="m", dtype="half").dtype) == ("a/b", "bfloat16", "float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_paralel_size": 2}, "did you mean 'tensor_parallel_size'"),
        ({"pipeline_parallel_size": 2}, "tensor_parallel_size"),
        ({"tokenizer_mode": "mistral"}, "tokenizer_mode='mistral'"),
        ({"dtype": "int8"}, "one of auto, bfloat16"),
        ({"max_num_seqs": 0}, "at least 1"),
        ({"max_model_len": "4096"}, "of type int"),
        ({"enforce_eager": "no"}, "of type bool"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "at most 1"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        engine_args(model="m", **options)
