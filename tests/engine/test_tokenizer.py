"""A checkpoint's tokenizer is the one that its files describe."""

import base64
import codecs
import errno
import io
import json
import shutil
import sys
from pathlib import Path

import core_engine_vllm
import pytest
from core_engine import LLM, ConfigError
from core_engine.config.args import EngineArgs
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import load_tokenizer
from tokenizers import Tokenizer
from transformers import AutoConfig

from tests.model.harness import edit_json
from tests.tiny import BOS, CHAT_TEMPLATE, EOS, SMOLLM2, VOCAB_SIZE, tiny_tokenizer

TEXTS = ["a\n\n1", "Hello world , how's  it?", " The lazy dog 1234", "é 世界"]


@pytest.fixture
def folder(tmp_path):
    AutoConfig.for_model("llama", bos_token_id=BOS, eos_token_id=EOS).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def bare(tmp_path):
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    return tmp_path


def load(model, other=None, **options):
    return load_tokenizer(describe_model(EngineArgs(model=str(model), **options)), other and str(other))


def assert_follows(tokenizer, file):
    oracle = Tokenizer.from_file(str(file))
    for text in [*TEXTS, "<s>a</s> b <unk> <|endoftext|>"]:
        ids = oracle.encode(text).ids
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


def test_smollm2_gets_the_ids_that_it_was_trained_on(folder):
    assert load(SMOLLM2).encode("a\n\n1") == [81, 1116, 33]
    assert load(folder, SMOLLM2).encode("a\n\n1") == [81, 1116, 33]


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_tokenizer_json_rules_over_the_class_and_its_settings(folder, kind):
    settings = {"add_bos_token": False, "add_eos_token": True, "clean_up_tokenization_spaces": True}
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind, add_prefix_space=True, **settings)
    assert_follows(load(folder), folder / "tokenizer.json")


def test_programs_that_import_vllm_get_the_same_ids(monkeypatch):
    monkeypatch.syspath_prepend(Path(core_engine_vllm.__file__).with_name("site"))
    from core_engine_vllm.helpers import get_tokenizer

    tokenizer = get_tokenizer(SMOLLM2, tokenizer_mode="auto", trust_remote_code=False, revision=None)
    assert (tokenizer.encode("a\n\n1"), tokenizer.truncation_side) == ([81, 1116, 33], "left")
    assert get_tokenizer(SMOLLM2, add_bos_token=True).encode("a") == [tokenizer.bos_token_id, 81]


def test_a_prompt_is_never_cut_or_padded(folder):
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = stored.encode(TEXTS[1]).ids
    stored.enable_truncation(3)
    stored.enable_padding(length=64, pad_token="</s>", pad_id=EOS)
    stored.save(str(folder / "tokenizer.json"))
    assert load(folder).backend_tokenizer.encode(TEXTS[1]).ids == expected


def test_config_json_names_the_ends_of_a_text_where_nothing_else_does(folder):
    (folder / "tokenizer_config.json").unlink()
    tokenizer = load(folder)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")
    assert_follows(tokenizer, folder / "tokenizer.json")


def test_a_token_that_only_tokenizer_config_lists_has_its_id_or_is_refused(folder):
    token = {"content": "<tool>", "special": True}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE: token})
    assert load(folder).encode("<tool>") == [BOS, VOCAB_SIZE]
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE + 5: token})
    with pytest.raises(ConfigError, match=f"'<tool>'.*{VOCAB_SIZE + 5}"):
        load(folder)


def test_a_tokenizers_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    (folder / "words.py").write_text("from transformers import TokenizersBackend\nclass Own(TokenizersBackend): pass")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "words.Own"]})
    assert_follows(load(folder), folder / "tokenizer.json")
    assert not (tmp_path / "modules").exists()
    assert type(load(folder, trust_remote_code=True)).__name__ == "Own"
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match="trust_remote_code"):
        load(folder)


def test_files_with_a_byte_order_mark_read_like_clean_ones(folder, tmp_path):
    marked = shutil.copytree(folder, tmp_path / "marked")
    for file in marked.iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    tokenizer = load(marked)
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert_follows(tokenizer, folder / "tokenizer.json")


def test_a_template_may_be_in_chat_template_json_alone(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 1 }}"}))
    assert load(folder).chat_template == CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert load(folder).chat_template == "{{ 1 }}"


def test_named_templates_are_kept(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ 1 }}")
    assert load(folder).chat_template == {"default": CHAT_TEMPLATE, "tool_use": "{{ 1 }}"}


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}])
def test_tokenizer_model_alone_gives_sentencepieces_ids(bare, model_type, settings):
    import sentencepiece

    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The quick brown fox jumps over the lazy dog. Hello world, how is it?"] * 4),
        model_writer=stored,
        model_type=model_type,
        vocab_size=330,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (bare / "tokenizer.model").write_bytes(stored.getvalue())
    if settings:
        (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    oracle, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()), load(bare)
    assert tokenizer.backend_tokenizer and tokenizer.eos_token_id == oracle.eos_id()
    for text in TEXTS:
        ids = oracle.encode(text, add_bos=not settings)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


def write_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"He", b"ll", b"Hell"]
    vocab = [{"rank": i, "token_bytes": base64.b64encode(p).decode(), "token_str": None} for i, p in enumerate(pieces)]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": len(pieces) + 100}
    config = {"pattern": r"\s*\S+|\s+", "default_num_special_tokens": 100, "version": "v3", **sizes}
    special = [{"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(["<unk>", "<s>", "</s>"])]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))


def test_tekken_json_alone_is_converted(bare):
    write_tekken(bare)
    tokenizer = load(bare)
    assert tokenizer.backend_tokenizer.encode("Hello").ids == [1, 100 + 258, 100 + ord("o")]
    assert tokenizer.eos_token_id == 2


def test_tekken_json_gives_way_to_tokenizer_json(bare):
    write_tekken(bare)
    tiny_tokenizer().save_pretrained(bare)
    assert_follows(load(bare), bare / "tokenizer.json")


def test_a_model_without_a_tokenizer_is_told_to_name_one(bare, folder):
    with pytest.raises(ConfigError, match="has no tokenizer files"):
        load(bare)
    assert_follows(load(bare, folder), folder / "tokenizer.json")


def test_a_full_temporary_folder_is_named_with_the_remedy(llama, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.raises(ConfigError, match="No space left on device; set TMPDIR"):
        LLM(llama)
