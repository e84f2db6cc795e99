import re
from dataclasses import fields
from pathlib import Path

from core_engine import SamplingParams
from core_engine.config.aliases import ALIASES
from core_engine.config.args import EngineArgs
from core_engine.config.generation_config import _NOT_IMPLEMENTED

ROOT = Path(__file__).parent.parent
USAGE = (ROOT / "docs/usage.md").read_text()


def argument_table():
    rows = []
    for argument in fields(EngineArgs)[1:]:
        choices = ", ".join(f"`{choice}`" for choice in argument.metadata["choices"])
        text = argument.metadata["help"] + (f" One of {choices}." if choices else "")
        rows.append(f"| `{argument.name}` | `{argument.default!r}` | {text} |")
    return "\n".join(rows)


def test_the_table_of_engine_arguments_is_their_definition():
    assert argument_table() in USAGE, f"put this table in docs/usage.md:\n{argument_table()}"


def test_every_sampling_parameter_and_alias_is_documented():
    names = [field.name for field in fields(SamplingParams)] + [name for table in ALIASES.values() for name in table]
    assert [name for name in names if not re.search(rf"[`(]{name}[`=]", USAGE)] == []


def test_every_refused_setting_of_a_checkpoint_is_documented():
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in _NOT_IMPLEMENTED if f"`{name}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
