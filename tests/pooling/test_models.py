"""Tiny checkpoints against transformers."""

import json

import pytest
import torch
from core_engine import LLM, ConfigError, PoolingParams
from core_engine.testing import assert_conforms
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from tests.pooling.checkpoints import PAIR_TEMPLATE, letter_tokenizer, texts, tiny_model, write_modules
from tests.tiny import tiny_tokenizer

TEXTS = [*texts(5), "a [PAD] b"]
RAW = PoolingParams(use_activation=False)


def close(found, expected):
    torch.testing.assert_close(torch.tensor(found), torch.stack(expected), atol=1e-4, rtol=1e-4)


def states(model, result):
    return model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0]


def unit(vector):
    return vector / vector.norm()


def test_the_encoders_pass_the_kit():
    assert_conforms("architecture", "bert")


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_bare_encoder_gives_its_normalized_mean(tmp_path, model_type, backend):
    model = tiny_model(tmp_path, model_type)
    with LLM(tmp_path, attention_backend=backend, kernel_backend=backend) as llm:
        assert llm.engine.model.architecture == "bert"
        results = llm.embed(TEXTS)
    assert [one.prompt_token_ids for one in results] == letter_tokenizer()(TEXTS).input_ids
    close([one.outputs.embedding for one in results], [unit(states(model, one).mean(0)) for one in results])


def test_the_first_checkpoints_names_and_masked_heads_are_read(tmp_path):
    model = tiny_model(tmp_path, auto=AutoModelForMaskedLM)
    stored = load_file(tmp_path / "model.safetensors")
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in stored.items()}
    save_file(old, tmp_path / "model.safetensors")
    with LLM(tmp_path, pooler_config={"pooling_type": "CLS", "normalize": False}) as llm:
        results = llm.embed(TEXTS)
    close([one.outputs.embedding for one in results], [states(model.bert, one)[0] for one in results])


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_every_pooling_mode_then_a_dense_layer_and_a_prompt_that_is_not_pooled(tmp_path, model_type):
    model = tiny_model(tmp_path, model_type)
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling = "Pooling", {"pooling_mode": modes, "include_prompt": False}
    write_modules(tmp_path, pooling, ("Dense", {"out_features": 24}), prompts={"query": "Q "})
    weight, bias = torch.randn(24, 6 * 64, generator=torch.Generator().manual_seed(0)) / 60, torch.linspace(-1, 1, 24)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    with LLM(tmp_path, max_num_batched_tokens=16) as llm:
        results = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name="query"))

    skipped = 2 if model_type == "bert" else len(tiny_tokenizer().encode("Q "))

    def expected(result):
        x = states(model, result)[skipped:]
        places = torch.arange(len(x))[:, None] + skipped + 1
        parts = x[-1], x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, (x * places).sum(0) / places.sum()
        return (weight @ torch.cat(parts) + bias).tanh()

    close([one.outputs.embedding for one in results], list(map(expected, results)))


def test_qwen3s_embedder_reads_its_last_token_through_chunks_and_cached_prefixes(tmp_path):
    model = tiny_model(tmp_path, "qwen3", tie_word_embeddings=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["Qwen3ForCausalLM"]}))
    prompts = {"query": "Instruct: " + "x" * 30, "document": ""}
    write_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None), prompts=prompts)
    short = texts(4, longest=30)
    with LLM(tmp_path, max_num_batched_tokens=16) as llm:
        queries = llm.embed(short, pooling_params=PoolingParams(prompt_name="query", dimensions=20))
        assert queries[-1].num_cached_tokens >= 32
        [query] = llm.embed(prompts["query"] + short[0])
        documents, scores = llm.embed(short), llm.score(short[0], short)
    close([one.outputs.embedding for one in queries], [unit(states(model, one)[-1, :20]) for one in queries])
    cosines = [unit(states(model, query)[-1]) @ unit(states(model, one)[-1]) for one in documents]
    close([one.outputs.score for one in scores], cosines)


@pytest.mark.parametrize(
    ("model_type", "settings", "function"),
    [
        ("bert", {}, lambda logits: logits.softmax(0)),
        ("roberta", {"problem_type": "multi_label_classification"}, torch.sigmoid),
        ("qwen3", {"problem_type": "regression"}, lambda logits: logits),
    ],
)
def test_a_classifier_gives_what_its_problem_calls_for(tmp_path, model_type, settings, function):
    model, inputs = tiny_model(tmp_path, model_type, labels=3, **settings), [*TEXTS, "ends in padding</s>"]
    with LLM(tmp_path) as llm:
        results, tokenizer = llm.classify(inputs), llm.get_tokenizer()
    expected = [function(model(torch.tensor([tokenizer.encode(text)])).logits[0]) for text in inputs]
    close([one.outputs.probs for one in results], expected)


@pytest.mark.parametrize(("model_type", "side"), [("bert", "right"), ("xlm-roberta", "left")])
def test_a_cross_encoder_scores_pairs_and_cuts_them_as_transformers_does(tmp_path, model_type, side):
    model, tokenizer = tiny_model(tmp_path, model_type, labels=1), letter_tokenizer(truncation_side=side)
    tokenizer.save_pretrained(tmp_path)
    queries, documents = [*texts(12, seed=1), "a" * 30, "a"], [*texts(12, seed=2), "b" * 30, ""]
    with LLM(tmp_path) as llm:
        results = llm.score(queries, documents, truncate_prompt_tokens=40)
    encoded = tokenizer(queries, documents, truncation=True, max_length=40, return_token_type_ids=True)
    assert [one.prompt_token_ids for one in results] == encoded.input_ids
    expected = [
        model(torch.tensor([ids]), token_type_ids=torch.tensor([types]) * (model_type == "bert")).logits[0, 0].sigmoid()
        for ids, types in zip(encoded.input_ids, encoded.token_type_ids, strict=True)
    ]
    close([one.outputs.score for one in results], expected)


def test_a_pair_with_nothing_between_its_texts_loses_the_longer_ones_end(tmp_path):
    tiny_model(tmp_path, "qwen3", labels=1)
    queries, documents = ["x" * 60, "xxx", "x" * 30], ["zzz", "z" * 60, "z" * 40]
    with LLM(tmp_path) as llm:
        results, tokenizer = llm.score(queries, documents, truncate_prompt_tokens=20), llm.get_tokenizer()
    expected = tokenizer(queries, documents, truncation=True, max_length=20).input_ids
    assert [one.prompt_token_ids for one in results] == expected


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("told_by", ["modules", "overrides"])
def test_qwen3s_reranker_scores_by_yes_against_no(tmp_path, tied, told_by):
    model, tokenizer = (
        tiny_model(tmp_path, "qwen3", auto=AutoModelForCausalLM, tie_word_embeddings=tied),
        tiny_tokenizer(),
    )
    no, yes = tokenizer.convert_tokens_to_ids(["n", "y"])
    options, template = {}, {}
    if told_by == "modules":
        (tmp_path / "chat_template.jinja").write_text(PAIR_TEMPLATE)
        score = "LogitScore", {"true_token_id": yes, "false_token_id": no}
        write_modules(tmp_path, score, transformer={"modality_config": {"text": {}, "message": {}}})
    else:
        overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
        options, template = (
            {"hf_overrides": overrides | {"is_original_qwen3_reranker": True}},
            {"chat_template": PAIR_TEMPLATE},
        )
    with LLM(tmp_path, **options) as llm:
        results = llm.score("why", ["so", "x" * 200], pooling_params=RAW, truncate_prompt_tokens=-1, **template)
    whole, cut = (tokenizer.decode(one.prompt_token_ids) for one in results)
    assert whole == "query: why\ndocument: so\n</s>Relevant?" and cut.endswith("xx\n</s>Relevant?")
    logits = [model(torch.tensor([one.prompt_token_ids])).logits[0, -1] for one in results]
    close([one.outputs.score for one in results], [row[yes] - row[no] for row in logits])


@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_a_hybrid_decoder_pools_too(tmp_path, pooling):
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
    model = tiny_model(tmp_path, "qwen3_5_text", **sizes, **layers)
    with LLM(tmp_path, pooler_config={"pooling_type": pooling}, max_num_batched_tokens=16) as llm:
        results = llm.embed(TEXTS * 2)
    pool = (lambda x: x[-1]) if pooling == "LAST" else (lambda x: x.mean(0))
    close([one.outputs.embedding for one in results], [unit(pool(states(model, one))) for one in results])


def test_a_generator_embeds_when_asked_to(tmp_path):
    model = tiny_model(tmp_path, "llama", auto=AutoModelForCausalLM)
    with LLM(tmp_path, runner="pooling") as llm:
        results = llm.embed(TEXTS)
    close([one.outputs.embedding for one in results], [unit(states(model.model, one)[-1]) for one in results])


@pytest.mark.slow
def test_two_ranks_give_the_same_classes(tmp_path):
    model = tiny_model(tmp_path, "roberta", labels=3)
    with LLM(tmp_path, tensor_parallel_size=2) as llm:
        results = llm.classify(TEXTS, pooling_params=RAW)
    close(
        [one.outputs.probs for one in results], [model(torch.tensor([r.prompt_token_ids])).logits[0] for r in results]
    )


MEAN = "Pooling", {"pooling_mode_mean_tokens": True}


@pytest.mark.parametrize(
    ("modules", "settings", "cause"),
    [
        ([("SpladePooling", {})], {}, "the module SpladePooling"),
        ([("Pooling", None)], {}, "1_Pooling/config.json, which is missing"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "the pooling mode 'median'"),
        ([MEAN, ("LayerNorm", {})], {}, "the module LayerNorm"),
        (
            [MEAN, ("Dense", {"out_features": 4, "activation_function": "torch.nn.GELU"})],
            {},
            "activation torch.nn.GELU",
        ),
        ([MEAN, ("Dense", {"out_features": 4})], {}, "found no weights in 2_Dense"),
        ([MEAN], {"default_prompt_name": "query"}, "default prompt 'query'"),
        ([MEAN], {"transformer": {"query_length": 8}}, "'query_length'"),
        ([MEAN], {"transformer": {"max_seq_length": "long"}}, "maximum length 'long'"),
    ],
)
def test_what_would_change_the_vectors_is_refused_by_name(tmp_path, modules, settings, cause):
    tiny_model(tmp_path)
    write_modules(tmp_path, *modules, **settings)
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runner": "generate"}, "BertModel, which does not generate"),
        ({"convert": "classify"}, "can only embed"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type='ALL'"),
        ({"hf_overrides": {"architectures": ["BertForTokenClassification"]}}, "does not generate text, embed or"),
        ({"max_model_len": 97}, "limit of 96"),
    ],
)
def test_arguments_that_the_checkpoint_cannot_follow_are_refused(tmp_path, options, cause):
    tiny_model(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, **options)
