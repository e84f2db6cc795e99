"""Tiny random encoders and classifiers, and sentence-transformers' files around them."""

import json
import random
import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from tests.tiny import VOCAB_SIZE, tiny_tokenizer

LENGTH = 96
SPECIALS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
PAIR_TEMPLATE = (
    "{% for message in messages %}{% if message.role in ['system', 'query', 'document'] %}"
    "{{ message.role }}: {{ message.content }}\n{% endif %}{% endfor %}</s>Relevant?"
)


def letter_tokenizer(**options):
    """Each letter is a token."""
    letters = [*SPECIALS, *string.ascii_letters, *(f"##{letter}" for letter in string.ascii_letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(letters)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    names = dict(zip(("unk_token", "pad_token", "cls_token", "sep_token"), SPECIALS, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names, **options)


def tiny_model(folder, model_type="bert", labels=None, auto=AutoModel, **settings):
    """Saved in `folder` with its tokenizer. With `labels` it is a classifier."""
    is_encoder = "bert" in model_type
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"vocab_size": VOCAB_SIZE, "pad_token_id": 1, "max_position_embeddings": LENGTH}
    if not is_encoder:
        shape |= {"num_key_value_heads": 2, "head_dim": 16}
    elif model_type != "bert":
        shape |= {"type_vocab_size": 1, "max_position_embeddings": LENGTH + 2}
    if labels:
        shape["num_labels"], auto = labels, AutoModelForSequenceClassification
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(AutoConfig.for_model(model_type, **shape | settings)).eval()
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    model.save_pretrained(folder)
    (letter_tokenizer() if is_encoder else tiny_tokenizer()).save_pretrained(folder)
    return model.requires_grad_(False)


def write_modules(folder, *modules, transformer=None, **settings):
    """`modules` are (class, settings) pairs, and follow the transformer."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / f"{number}_{kind}").mkdir(exist_ok=True)
            (folder / f"{number}_{kind}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))


def texts(count, longest=70, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh XYZ", k=rng.randint(1, longest))) + "a" for _ in range(count)]
