"""The three failures that this project was founded on, in the released code, with nothing declared.

PyPI has neither FlashInfer 0.1.6 nor vLLM of 29 January 2024. The next release of each stands in, with the one thing
that matters put back.
"""

import re

import pytest
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.examination import archived_subject, examine, installed_subject
from core_engine.registry.source.archive import Archive
from packaging.version import Version

from compat_matrix.index import Index
from tests.registry.site import write_wheel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    index = Index(tmp_path_factory.mktemp("archives"))
    return lambda name, version: Archive(index.download(index.links(name)[Version(version)]))


def edited(archive, folder, package, old, new):
    files = {}
    for module in archive.modules(package):
        if (file := archive.file(module)).source:
            path = module.replace(".", "/") + ("/__init__.py" if file.is_package else ".py")
            files[path] = re.sub(old, new, file.source.decode())
    return Archive(write_wheel(folder, archive.distribution, "0", files))


def faults(user, module, library, *against):
    uses = examine(archived_subject(user), Environment([user, *against]), modules=[module])
    return [use for use in uses if use.verdict == "mismatched" and use.library == library]


def test_vllm_passes_kv_data_type_to_a_flashinfer_that_lacks_it(release, tmp_path):
    vllm, flashinfer = release("vllm", "0.7.1"), release("flashinfer-python", "0.2.0.post1")
    where = vllm, "vllm.attention.backends.flashinfer", "flashinfer"
    assert faults(*where, flashinfer) == []
    found = faults(*where, edited(flashinfer, tmp_path, "flashinfer", r"\bkv_data_type\b", "cache_type"))
    assert [(use.line, "no keyword 'kv_data_type'" in use.message) for use in found] == [(466, True), (496, True)]


def test_lighteval_passes_worker_use_ray_to_a_vllm_that_dropped_it(release):
    where = release("lighteval", "0.7.0"), "lighteval.models.vllm.vllm_model", "vllm"
    assert faults(*where, release("vllm", "0.6.4.post1")) == []
    [fault] = faults(*where, release("vllm", "0.7.1"))
    assert fault.message == "LLM() has no keyword 'worker_use_ray', which line 187 of vllm_model.py gives it"


def test_vllm_passes_cache_config_to_its_own_worker_inside_a_lambda(release, tmp_path):
    vllm, where = release("vllm", "0.3.0"), ("vllm.engine.llm_engine", "vllm")
    assert faults(vllm, *where) == []
    in_the_lambda = r"(?m)^( {20})kv_cache_dtype=self\.cache_config\.cache_dtype"
    [fault] = faults(edited(vllm, tmp_path, "vllm", in_the_lambda, r"\1cache_config=self.cache_config"), *where)
    assert fault.message == "Worker() has no keyword 'cache_config'"


def test_a_sound_flashinfer_has_every_call_of_our_plugin_verified(release):
    flashinfer = release("flashinfer-python", "0.6.18.post1")
    uses = examine(installed_subject("engine-flashinfer"), Environment([flashinfer]))
    assert {use.verdict for use in uses if use.library == "flashinfer"} == {"verified"}
