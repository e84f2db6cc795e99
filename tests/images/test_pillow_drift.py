"""Pillow is optional, so an old one may be installed for other programs."""

import pytest
from core_engine import LLM, PluginError
from core_engine.registry import core_checks
from core_engine.registry.drift.uses import Use

FAULT = Use(
    kind="attribute",
    module="core_engine.engine.images.pictures",
    file="pictures.py",
    line=1,
    library="PIL",
    target="PIL.Image:Image.has_transparency_data",
    verdict="mismatched",
    message="Image has no 'has_transparency_data'",
)


@pytest.mark.parametrize("is_cached", [True, False])
def test_one_that_does_not_fit_stops_only_an_engine_that_reads_images(checkpoint, monkeypatch, is_cached):
    """The survey's result is a stand-in, since a survey takes seconds."""

    class Surveyed(core_checks.InstalledPackage):
        def recall(self, entries=()):
            return [FAULT] if is_cached else None

    monkeypatch.setattr(core_checks, "InstalledPackage", Surveyed)
    monkeypatch.setattr(core_checks, "_faults_from", lambda survey: [FAULT])
    model = checkpoint("gemma3").folder
    with pytest.raises(PluginError, match=r"pillow .*has_transparency_data"):
        LLM(model, max_model_len=64)
    with LLM(model, max_model_len=64, language_model_only=True, num_gpu_blocks_override=16) as llm:
        assert llm.generate({"prompt_token_ids": [5, 6]}, use_tqdm=False)[0].outputs[0].token_ids
