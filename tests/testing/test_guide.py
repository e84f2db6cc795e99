"""The code of docs/plugins.md, taken from the page."""

import runpy
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from core_engine import LLM, PluginError, SamplingParams
from core_engine.cli.main import build_parser
from core_engine.plugin import Descriptor, features
from core_engine.testing import check

from tests.testing.authoring import blocks, edited, install_guide, on_path
from tests.tiny import tiny_checkpoint

GUIDE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return install_guide(GUIDE, tmp_path_factory.mktemp("guide"))


@pytest.fixture
def site(project, tmp_path):
    with on_path(folder := shutil.copytree(project / "site", tmp_path / "site")):
        yield folder


def test_its_plugin_passes_its_test(project, site):
    runpy.run_path(str(project / "source" / "tests" / "test_sdpa.py"))["test_it_conforms"]()


def test_its_plugin_runs_mistral_and_is_refused_for_gemma_2(site, tmp_path):
    mistral = str(tiny_checkpoint(tmp_path / "mistral", "mistral", sliding_window=4))
    tokens = []
    for backend in "sdpa", "reference":
        with LLM(mistral, attention_backend=backend) as llm:
            tokens += [llm.generate("Once upon a time", SamplingParams(temperature=0))[0].outputs[0].token_ids]
    assert tokens[0] == tokens[1]
    with pytest.raises(PluginError, match="soft_cap"):
        LLM(str(tiny_checkpoint(tmp_path / "gemma", "gemma2")), attention_backend="sdpa")


def test_its_planted_bug_gives_the_report_shown(site):
    path = site / "engine_sdpa" / "attention.py"
    path.write_text(edited(path.read_text(), ("distance >= 0", "distance >= -1")))
    assert str(check("attention", "sdpa", dtype="float32")).endswith(blocks(GUIDE, "text")[0].strip())


def test_its_commands_parse():
    commands = [shlex.split(line) for line in blocks(GUIDE, "sh")[0].splitlines() if line.startswith("core-engine")]
    assert len(commands) == 3
    assert all(build_parser().parse_args(words[1:]).run for words in commands)


def test_it_names_every_descriptor_field_and_feature():
    names = [field.name for field in fields(Descriptor)] + [name for name in vars(features) if name.isupper()]
    assert [name for name in names if f"`{name}`" not in GUIDE] == []
