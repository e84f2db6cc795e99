import pytest
import torch
from core_engine import LLM, EngineError, PluginError
from core_engine.runner.transfers import Transfers
from core_engine_builtin.triton.attention import TritonAttention

from tests.gpu.test_generation import generate, prompts_of
from tests.registry.conftest import site  # noqa: F401
from tests.self_tests import faults
from tests.self_tests.conftest import self_tested  # noqa: F401
from tests.tiny import tiny_checkpoint

SMALL = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 4}
WRONG = "class Backend(Base):\n    def run(self, *, query, key, value, cache, out): out.zero_()"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, num_hidden_layers=1)


@pytest.fixture
def wrong_backend(site, monkeypatch, self_tested):  # noqa: F811
    site.plugin("wrong", WRONG, devices=("cuda",), priority=100)
    monkeypatch.setenv("CORE_ENGINE_DISABLE_PLUGINS", "flashinfer,flash_attn")


def test_a_failed_self_test_gives_way_to_the_next_gpu_backend(wrong_backend, folder, caplog):
    with LLM(folder, **SMALL) as llm:
        assert llm.engine.model.dtype == "float16"
    assert "failed its self-test" in caplog.text and "using 'triton' instead" in caplog.text


def test_it_never_gives_way_to_reference(wrong_backend, folder, monkeypatch):
    monkeypatch.setenv("CORE_ENGINE_DISABLE_PLUGINS", "flashinfer,flash_attn,attention:triton")
    with pytest.raises(PluginError, match=r"(?s)no attention backend.*failed its self-test.*or:  --device cpu"):
        LLM(folder, **SMALL)


def test_wrong_kernels_never_give_way_to_reference(site, self_tested, folder, monkeypatch):  # noqa: F811
    site.plugin("wrong", faults.KERNELS["NaN"][1], kind="kernels", devices=("cuda",), priority=100)
    monkeypatch.setenv("CORE_ENGINE_DISABLE_PLUGINS", "flashinfer,flash_attn,kernels:triton")
    with pytest.raises(PluginError, match=r"(?s)no kernels backend.*failed its self-test.*or:  --device cpu"):
        LLM(folder, attention_backend="reference", **SMALL)


def test_a_logits_processor_gets_the_cards_logits(folder):
    with LLM(folder, **SMALL) as llm:
        [plain] = generate(llm, prompts_of(2), 3)
        [same] = generate(llm, prompts_of(2), 3, logits_processors=[lambda output, logits: logits])
        [other] = generate(llm, prompts_of(2), 3, logits_processors=[lambda output, logits: -logits])
    assert plain.outputs[0].token_ids == same.outputs[0].token_ids != other.outputs[0].token_ids


def test_one_that_was_asked_for_does_not_give_way(wrong_backend, folder):
    with pytest.raises(PluginError, match=r"(?s)^attention backend 'wrong'.*failed its self-test"):
        LLM(folder, attention_backend="wrong", **SMALL)


def test_a_wait_planted_in_a_backend_stops_the_engine(folder, monkeypatch):
    run = TritonAttention.run
    monkeypatch.setattr(TritonAttention, "run", lambda self, **operands: (run(self, **operands), operands["out"].cpu()))
    with pytest.raises(EngineError, match=r"a synchronisation .* inside a capture"):
        LLM(folder, **SMALL)


def test_one_pinned_buffer_for_all_uploads_stops_the_engine(folder, monkeypatch):
    buffers = {}

    def upload(self, array):
        values = torch.from_numpy(array)
        buffer = buffers.setdefault((values.shape, values.dtype), values.pin_memory())
        return buffer.copy_(values).to(self.device, non_blocking=True)

    with LLM(folder, max_restarts=0, **SMALL) as llm:
        monkeypatch.setattr(Transfers, "upload", upload)
        with pytest.raises(EngineError, match="written again before the card had read it"):
            generate(llm, prompts_of(2), 4)
