"""llama.cpp keeps real vocabularies, with texts and the ids that it gives them."""

import pytest
from core_engine import ConfigError
from engine_gguf.generation import end_ids
from engine_gguf.header import read_header
from engine_gguf.metadata import Metadata
from engine_gguf.splits import SPLITS
from tokenizers import Regex, pre_tokenizers

from tests.gguf_files.scoring import tokenizer_of

SEPARATOR = "\n__ggml_vocab_test__\n"
QUICK = ["llama-spm", "phi-3", "llama-bpe", "qwen2", "starcoder", "deepseek-coder", "falcon"]
OTHERS = ["gpt-2", "mpt", "refact", "deepseek-llm", "command-r", "qwen35", "gemma-4"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
@pytest.mark.thinned(2)
def test_token_ids_equal_llama_cpps(llama_cpp, name):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = tokenizer_of(path)
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    has_bos = name in ("llama-spm", "phi-3", "llama-bpe", "deepseek-coder", "deepseek-llm", "gemma-4", "command-r")
    assert tokenizer.encode("") == [tokenizer.bos_token_id] * has_bos


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("llama-spm", {"</s>"}),
        ("llama-bpe", {"<|end_of_text|>", "<|eot_id|>"}),
        ("phi-3", {"<|endoftext|>", "<|end|>"}),
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_a_text_ends_at_each_of_the_models_endings(llama_cpp, name, endings):
    keys = Metadata(name, read_header(llama_cpp / "models" / f"ggml-vocab-{name}.gguf")[0], "tokenizer.ggml.")
    tokens = list(keys.strings("tokens"))
    assert {tokens[index] for index in end_ids(keys, tokens)} == endings


def test_a_vocabulary_of_another_kind_is_refused(llama_cpp):
    with pytest.raises(ConfigError, match=r"(?s)tokenizer.ggml.model to 'bert'.*--tokenizer"):
        tokenizer_of(llama_cpp / "models" / "ggml-vocab-bert-bge.gguf")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", "It|'s| Camel|Case|,| |1|2|3|4| 中文word|!/"),
        ("gpt-4o", "It's| Camel|Case|,| |123|4| 中文word|!/"),
        ("kimi-k2", "It's| Camel|Case|,| |123|4| |中文|word|!/"),
        ("deepseek-v3", "It|'s| CamelCase|,| |123|4| |中文|word|!/"),
        ("glm4", "It|'s| CamelCase|,| |123|4| 中文word|!/"),
    ],
)
def test_the_splits_that_llama_cpp_has_no_vocabulary_for(name, words):
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(one), "isolated") for one in SPLITS[name].patterns])
    assert [word for word, _ in split.pre_tokenize_str(words.replace("|", ""))] == words.split("|")
