"""What a program sees when `as-vllm` runs it."""

import importlib.util
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import fields
from textwrap import dedent

import pytest
from core_engine import ConfigError, RequestError
from core_engine.cli.engine_flags import engine_options
from core_engine.config import args as core_args
from core_engine.config.aliases import ALIASES, engine_args
from core_engine_vllm import api_server
from core_engine_vllm.arguments import EngineArgs
from core_engine_vllm.defaults import DEFAULTS
from core_engine_vllm.engines import LLM
from core_engine_vllm.old_names import current_options

from tests.tiny import tiny_checkpoint

AS_VLLM = [sys.executable, "-m", "core_engine", "as-vllm"]


def as_vllm(*command):
    return subprocess.run([*AS_VLLM, "--", *map(str, command)], capture_output=True, text=True)


def printed_by(source, *arguments):
    result = as_vllm(sys.executable, "-c", dedent(source), *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_without_it_nothing_of_ours_answers_to_that_name():
    found = importlib.util.find_spec("vllm")
    assert found is None or "core_engine" not in found.origin


def test_every_name_in_the_table_can_be_imported_without_torch():
    assert printed_by("""
        import importlib, sys, vllm
        from core_engine_vllm.importer import MODULES
        found = [getattr(importlib.import_module(module), name) for module in MODULES for name in MODULES[module]]
        print(len(found) > 20 and all(found), "torch" in sys.modules)
    """) == ["True False"]


def test_probes_find_a_version_that_lighteval_accepts_and_only_the_modules_that_exist():
    assert printed_by("""
        from importlib.metadata import version
        from importlib.util import find_spec
        from packaging.specifiers import SpecifierSet
        print([bool(find_spec(name)) for name in ("vllm", "vllm.lora.request", "vllm.lora.layers")])
        import vllm
        print(vllm.__version__ == version("vllm") and version("vllm") in SpecifierSet(">=0.10.0,<0.10.2"))
        print(hasattr(vllm, "ModelRegistry"), vllm.inputs.TokensPrompt(prompt_token_ids=[1]))
    """) == ["[True, True, False]", "True", "False {'prompt_token_ids': [1]}"]


@pytest.mark.parametrize(
    ("source", "lacking"),
    [
        ("import vllm.model_executor.layers", "vllm.model_executor"),
        ("from vllm import ModelRegistry", "vllm.ModelRegistry"),
        ("from vllm.utils import FlexibleArgumentParser", "vllm.utils.FlexibleArgumentParser"),
        ("import vllm; vllm.LLMEngine", "vllm.LLMEngine"),
        ("from vllm.utils.network_utils import get_ip; get_ip()", "weight transfer over a network"),
    ],
)
def test_what_it_lacks_says_so(source, lacking):
    assert f"{lacking} is not provided: this is core-engine" in as_vllm(sys.executable, "-c", source).stderr


def test_subprocesses_get_the_same_answer():
    child = "import vllm; print(vllm.SamplingParams.__module__.partition('.')[0])"
    assert printed_by(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])") == ["core_engine"]


def test_the_programs_arguments_and_exit_status_are_its_own():
    arguments = ["--help", "--", "a b", "$HOME", "", "--"]
    result = as_vllm(sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", *arguments)
    assert (result.stdout.strip(), result.returncode) == (str(arguments), 7)


@pytest.mark.parametrize(("command", "status", "words"), [([], 2, "COMMAND"), (["no-such-program"], 1, "cannot run")])
def test_a_missing_program_is_a_plain_error(command, status, words):
    result = as_vllm(*command)
    assert result.returncode == status and words in result.stderr and "Traceback" not in result.stderr


def test_vllms_server_module_is_our_server():
    result = as_vllm(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--help")
    assert result.returncode == 0 and result.stdout.startswith("usage: core-engine serve")


def test_vllm_serve_is_our_server_and_vllms_other_commands_are_refused():
    assert as_vllm("vllm", "serve", "--help").stdout.startswith("usage: core-engine serve")
    assert "`vllm bench` is not provided" in as_vllm("vllm", "bench").stderr


def test_an_argument_is_accepted_at_vllms_default_and_refused_by_name_at_any_other():
    usual = {"cpu_offload_gb": 0, "runner": "auto", "pooler_config": None, "hf_overrides": {}, "download_dir": None}
    assert engine_args(**current_options({"model": "m", **usual, **DEFAULTS})) == engine_args(model="m")
    assert not DEFAULTS.keys() & {*ALIASES["LLM"], *(field.name for field in fields(core_args.EngineArgs))}
    for name, value in {"cpu_offload_gb": 4, "runner": "draft", "task": "reward"}.items():
        with pytest.raises(ConfigError, match=name):
            engine_args(**current_options({"model": "m", name: value}))


def test_vllms_embedding_scripts_and_batch_command_carry_over(tmp_path):
    with LLM(str(tiny_checkpoint(tmp_path)), task="embed", pooler_config={"pooling_type": "MEAN"}) as llm:
        [result] = llm.embed(["Hello"], use_tqdm=False, lora_request=None)
        assert len(result.outputs.embedding) == 64 and llm.engine.model.pooler.modes == ("mean",)
    flags = "-i a -o b --model m --task embed --response-role assistant"
    args = api_server.parse(flags.split(), "run-batch")
    assert engine_args(**engine_options(args)) == engine_args(model="m", runner="pooling", convert="embed")


def test_so_is_a_flag_of_the_server_whether_typed_or_in_a_file(tmp_path, capsys):
    config = tmp_path / "serve.yaml"
    config.write_text("model: m\nmax-model-len: 8k\ncpu-offload-gb: 0\nallowed-headers: ['*']\nenable-dbo: false")
    flags = "--response-role assistant --no-allow-credentials --no-enable-log-requests --shutdown-timeout 5"
    args = api_server.parse(["--config", str(config), *flags.split()])
    assert engine_args(**engine_options(args)) == engine_args(model="m", max_model_len=8000)
    assert (args.disable_log_requests, args.shutdown_timeout) == (True, 5)
    config.write_text("enable-dbo: true")
    for words in (["--enable-dbo"], ["--config", str(config)]):
        with pytest.raises(SystemExit):
            api_server.parse(["m", *words])
        assert "enable_dbo=True is not provided" in capsys.readouterr().err


def test_flags_join_a_programs_parser_without_replacing_its_own():
    parser = ArgumentParser()
    parser.add_argument("--port")
    parser.add_argument("--gpu_memory_utilization", type=float, default=0.5)
    args = EngineArgs.add_cli_args(parser).parse_args(["--model=m", "--max-model-len=64", "--enforce-eager"])
    given = vars(EngineArgs.from_cli_args(args))
    checked = engine_args(**current_options(given))
    assert given.keys() > {field.name for field in fields(core_args.EngineArgs)} | {"swap_space", "worker_use_ray"}
    assert (checked.gpu_memory_utilization, checked.max_model_len, checked.enforce_eager) == (0.5, 64, True)


def test_worker_use_ray_selects_ray_and_swap_space_changes_nothing():
    assert current_options({"worker_use_ray": True, "swap_space": 4}) == {"distributed_executor_backend": "ray"}
    assert current_options({"worker_use_ray": False, "seed": 1}) == {"seed": 1}
    with pytest.raises(ConfigError, match="contradicts"):
        current_options({"worker_use_ray": True, "distributed_executor_backend": "mp"})

    args = api_server.parse(["--model", "m", "--swap-space", "4", "--worker-use-ray"])
    assert engine_args(**engine_options(args)) == engine_args(model="m", distributed_executor_backend="ray")


def test_both_engines_generate_and_show_what_callers_look_for_inside(tmp_path):
    source = """
        import asyncio, sys
        from vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
        llm = LLM(model=sys.argv[1], device="cpu", max_model_len=64, swap_space=4)
        [blocking] = llm.generate(prompt_token_ids=[[5, 6]], sampling_params=greedy)
        print(llm.llm_engine.model_config.max_seq_len_to_capture, hasattr(llm, "embed"))

        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=sys.argv[1], device="cpu"))
        async def last():
            return [output async for output in engine.generate({"prompt_token_ids": [5, 6]}, greedy, "id")][-1]
        print(asyncio.run(last()).outputs[0].token_ids == blocking.outputs[0].token_ids)
        print(engine.engine.model_config.hf_config.rope_scaling["factor"], engine.engine.tokenizer.eos_token)
    """
    assert printed_by(source, tiny_checkpoint(tmp_path)) == ["64 False", "True", "1 </s>"]


def test_prompt_token_ids_are_one_prompt_or_several_and_never_beside_prompts(tmp_path):
    with LLM(str(tiny_checkpoint(tmp_path)), max_model_len=64, worker_use_ray=False) as llm:
        for given, meant in (([5, 6], [[5, 6]]), ([[5], [6, 7]], [[5], [6, 7]])):
            assert [result.prompt_token_ids for result in llm.generate(prompt_token_ids=given, use_tqdm=False)] == meant
        with pytest.raises(RequestError, match="contradicts"):
            llm.generate("text", prompt_token_ids=[5])
        assert llm.llm_engine.model_config.max_model_len == 64


@pytest.mark.slow
def test_tasks_on_a_ray_cluster_that_was_already_running_get_the_same_answer(ray_host):
    source = "import ray; print(ray.get(ray.remote(lambda: __import__('vllm').__version__).remote()))"
    assert "+core.engine" in ray_host.run(*AS_VLLM, "--", sys.executable, "-c", source)
