"""A plugin's own options, as keywords and flags."""

import sys

import pytest
from core_engine import LLM, ConfigError, PluginError
from core_engine.cli.main import main
from core_engine.registry import discover
from core_engine.registry.arguments import engine_args

from tests.tiny import tiny_checkpoint

SMALL = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
OPTIONS = [
    'Option(name="tile", type=int, default=16, minimum=1, help="Rows in a tile, 100% of them.")',
    'Option(name="mode", type=str, default="safe", choices=("safe", "fast"), help="How.")',
    'Option(name="trace", type=bool, default=False, help="Whether.")',
    'Option(name="log", type=str, default=None, help="Where.")',
]
SOURCE = """
    seen = []
    class Backend(Base):
        @classmethod
        def unsupported(cls, *, spec):
            return ["the tile is odd"] if cls.options["tile"] % 2 else []

        def __init__(self, *, spec):
            super().__init__(spec=spec)
            seen.append(dict(self.options))
            if self.options["log"]:
                with open(self.options["log"], "w") as log:
                    log.write(str(self.options["tile"]))
"""
DEFAULTS = {"tile": 16, "mode": "safe", "trace": False, "log": None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def latest(site):
    """The options that the backend was last built with."""
    site.plugin(source=SOURCE, options=OPTIONS, priority=100)
    return lambda: sys.modules["demo_mine.backend"].seen[-1]


def test_each_engine_has_its_own_values(latest, model):
    with LLM(model, mine_tile=32, plugin_options={"mine_trace": True}, mine_mode=None, **SMALL):
        assert latest() == DEFAULTS | {"tile": 32, "trace": True}
        with LLM(model, **SMALL):
            assert latest() == DEFAULTS


def test_flags_set_them_and_help_lists_them(latest, model, capsys):
    flags = ["--mine-tile", "8", "--mine_mode=fast", "--mine-trace", "--max-model-len=32"]
    assert main(["generate", model, "Hello", "--max-tokens=1", *flags]) == 0
    assert latest() == DEFAULTS | {"tile": 8, "mode": "fast", "trace": True}
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    assert "--mine-tile" in (text := capsys.readouterr().out) and "100% of them" in text


def test_doctor_takes_them_and_a_classmethod_sees_them(latest, model, capfd):
    assert main(["doctor", model, "--attention-backend=mine", "--plugin-options", '{"mine_tile": 3}']) == 1
    assert "the tile is odd" in capfd.readouterr().out
    assert main(["doctor", model, "--attention-backend=mine", "--mine-tile=4"]) == 0


def test_they_reach_a_worker_in_another_process(site, latest, model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site.folder), prepend=":")
    with LLM(model, mine_tile=6, mine_log=tmp_path / "log", distributed_executor_backend="mp", **SMALL):
        assert (tmp_path / "log").read_text() == "6"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mine_tile": "16"}, "mine_tile must be of type int"),
        ({"mine_tile": True}, "mine_tile must be of type int"),
        ({"mine_tile": 0}, "mine_tile must be at least 1"),
        ({"mine_mode": "quick"}, "one of safe, fast"),
        ({"tile": 4}, "did you mean 'mine_tile'"),
        ({"mine_tiles": 4}, "did you mean 'mine_tile'"),
        ({"plugin_options": {"other": 4}}, "no plugin has an option 'other'"),
        ({"plugin_options": 4}, "must be a dict"),
        ({"max_model_length": 4}, "did you mean 'max_model_len'"),
    ],
)
def test_a_wrong_one_is_refused(latest, given, message):
    with pytest.raises(ConfigError, match=message):
        engine_args(model="m", **given)


def test_one_of_a_plugin_that_is_not_in_use_is_not_ignored_in_silence(latest, model, caplog):
    LLM(model, mine_tile=4, attention_backend="reference", **SMALL).close()
    assert "mine_tile has no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("mine", 'name="tile", type=int, default="big"', "must be of type int"),
        ("mine", 'name="tile", type=list, default=None', "bool, int, float or str"),
        ("block", 'name="size", type=int, default=1', "block_size, which is an engine argument"),
    ],
)
def test_a_wrong_declaration_is_refused(site, name, option, message):
    site.plugin(name, options=[f'Option({option}, help="")'])
    with pytest.raises(PluginError, match=message):
        discover().find("attention", name)
