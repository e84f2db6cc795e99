"""vLLM's ways to write a command line."""

import shlex

import pytest
from core_engine import ConfigError
from core_engine.cli.engine_flags import engine_options
from core_engine.cli.main import _parse
from core_engine.config.aliases import engine_args


def parsed(line):
    return _parse(shlex.split(line))


def arguments(line):
    return engine_args(**engine_options(parsed(line)))


@pytest.fixture
def config(tmp_path):
    def write(content):
        (file := tmp_path / "flags.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config {file}"

    return write


@pytest.mark.parametrize(
    ("text", "length"),
    [("32k", 32000), ("32K", 32768), ("16.1k", 16100), ("1M", 2**20), ("4096", 4096), ("auto", None), ("-1", None)],
)
def test_lengths(text, length):
    assert arguments(f"serve m --max-model-len {text}").max_model_len == length


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_recipes_flags_are_read_or_change_nothing():
    given = arguments(
        "serve m -tp 2 -ep --async-scheduling --language-model-only --limit-mm-per-prompt.video 0 -pp 1 "
        "--kv-cache-memory-bytes 2G --max-num-batched-tokens 8k --disable-prefix-caching "
        """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c=yarn --hf_overrides.d 4.0"""
    )
    assert given == engine_args(
        model="m",
        tensor_parallel_size=2,
        language_model_only=True,
        limit_mm_per_prompt={"video": 0},
        kv_cache_memory_bytes=2**31,
        max_num_batched_tokens=8000,
        enable_prefix_caching=False,
        hf_overrides={"a": {"b": 1, "c": "yarn"}, "d": 4.0},
    )


SETTINGS = """
model: stored
max_model_len: 4K
port: 9000   # a comment
enable-prefix-caching: false
trust-remote-code: true
revision:
hf-overrides:
  rope_scaling: {factor: 4.0}
api-key: 0123
served-model-name: [one, two]
"""


@pytest.mark.parametrize("content", [SETTINGS.encode(), SETTINGS.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_gives_flags_and_those_typed_anywhere_beside_it_win(config, content):
    flag = config(content)
    assert arguments(f"serve {flag}") == engine_args(
        model="stored",
        max_model_len=4096,
        enable_prefix_caching=False,
        trust_remote_code=True,
        hf_overrides={"rope_scaling": {"factor": 4.0}},
    )
    args = parsed(f"serve typed --port 1 {flag} --enable-prefix-caching")
    assert (engine_options(args)["model"], args.port, args.enable_prefix_caching) == ("typed", 1, True)
    assert (args.api_key, args.served_model_name) == (["0123"], ["one", "two"])


def test_a_list_repeats_a_flag_that_may_be_repeated(config):
    assert parsed(f"generate m text {config('stop: [a, --b]')}").stop == ["a", "--b"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("max-modle-len: 4", "did you mean max-model-len"),
        ("enforce-eager: 'no'", "true or false"),
        ("- a\n- b", "must map flags"),
        ("port: [1, 2]", "one value"),
        ("a: [", "flags.yaml"),
        ("config: other.yaml", "cannot set 'config'"),
        ("temperature: 0", "which this command does not take"),
        *[(f"api-key: {key}", "api-key is empty") for key in ("", "[]", "''")],
        ("metrics_key:", "metrics_key is empty"),
        *[(f"api-key: {key}", "not expanded") for key in ("${KEY}", "${KEY:-a}", "[a, '${KEY}']")],
        ("max-model-len: 1.5K", "is no size"),
        ("hf-overrides: '[1]'", "no JSON object"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(config, capsys, content, words):
    with pytest.raises(SystemExit) as refusal:
        parsed(f"serve m {config(content)}")
    assert refusal.value.code == 2 and words in capsys.readouterr().err


def test_a_dotted_key_joins_an_object_that_follows_a_switch(config):
    flag = config("enforce-eager: true\nhf-overrides: {a: 1}")
    assert arguments(f"serve m {flag} --hf-overrides.b 2").hf_overrides == {"a": 1, "b": 2}


def test_a_token_is_refused_and_not_shown():
    with pytest.raises(ConfigError, match="set HF_TOKEN") as refusal:
        arguments("serve m --hf-token hf_private")
    assert "hf_private" not in str(refusal.value)


def test_a_files_paths_may_begin_at_home_and_its_key_may_be_null(config, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    args = parsed("serve " + config("model: ~/m\nchat-template: ~/t.jinja\napi-key: null"))
    assert (engine_options(args)["model"], args.chat_template, args.api_key) == ("/home/a/m", "/home/a/t.jinja", None)


def test_a_flag_that_only_vllm_has_points_to_the_command_that_takes_it(capsys):
    with pytest.raises(SystemExit):
        parsed("serve m --swap-space 16")
    assert "as-vllm -- vllm serve" in capsys.readouterr().err
