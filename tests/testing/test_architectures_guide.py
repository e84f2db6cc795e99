"""The code of docs/architectures.md, taken from the page."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import get_args

import pytest
from core_engine import LLM
from core_engine.cli.main import build_parser
from core_engine.contracts.model.feed_forward import FeedForward
from core_engine.contracts.model.mixers import Mixer
from core_engine.plugin import usual
from core_engine.testing import check

from tests.testing.authoring import blocks, edited, install_guide, on_path
from tests.tiny import tiny_checkpoint

GUIDE = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return install_guide(GUIDE, tmp_path_factory.mktemp("guide"))


@pytest.fixture
def site(project, tmp_path):
    with on_path(folder := shutil.copytree(project / "site", tmp_path / "site")):
        yield folder


def test_its_family_takes_under_100_lines_in_all():
    assert 0 < sum(len(block.splitlines()) for block in blocks(GUIDE, "python|toml")) < 100


def test_its_family_passes_its_test_with_no_case_skipped(project, site):
    runpy.run_path(str(project / "source" / "tests" / "test_glm4.py"))["test_it_conforms"]()
    assert [result.status for result in check("architecture", "glm4").results] == ["passed"] * 3


def test_its_family_takes_the_model_from_the_fallback(site, tmp_path):
    with LLM(tiny_checkpoint(tmp_path / "model", "glm4", head_dim=16)) as llm:
        assert llm.engine.model.architecture == "glm4"


def test_its_planted_mistake_gives_the_report_shown(site):
    path = site / "engine_glm4" / "model.py"
    path.write_text(edited(path.read_text(), (", interleaved=True", "")))
    assert str(check("architecture", "glm4")).endswith(blocks(GUIDE, "text")[0].strip())


def test_its_commands_parse():
    commands = [shlex.split(line) for line in blocks(GUIDE, "sh")[0].splitlines() if line.startswith("core-engine")]
    assert len(commands) == 3
    assert all(build_parser().parse_args(words[1:]).run for words in commands)


def test_it_names_every_part_and_helper():
    names = [part.__name__ for part in get_args(Mixer | FeedForward)] + [f"usual.{name}" for name in usual.__all__]
    assert [name for name in names if not re.search(rf"`{name}[`(]", GUIDE)] == []
