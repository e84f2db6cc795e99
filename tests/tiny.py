"""Tiny random checkpoints, made offline, that every test shares."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 320
BOS, EOS = 0, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = (
    "The capital of France is Paris. The quick brown fox jumps over the lazy dog. Hello world, how are you today? "
    "Once upon a time there was a system, a user and an assistant who counted one two three four five."
)
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_SHAPE_BY_TYPE = {
    "mixtral": {"num_local_experts": 4},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16},
}


def always_guessing(tokens, method="ngram", **settings):
    """Engine options under which the guesses do not depend on a clock."""
    config = {"method": method, "num_speculative_tokens": tokens, "enable_adaptive_verification": False}
    return {"speculative_config": config | settings}


def tiny_tokenizer():
    """Byte-level BPE of VOCAB_SIZE tokens that puts BOS before a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def tiny_checkpoint(folder, model_type="llama", dtype=torch.float32, seed=0, **config) -> Path:
    """Save a random model and the tiny tokenizer in `folder`. `config` overrides any of the model's settings."""
    settings = _SHAPE | _SHAPE_BY_TYPE.get(model_type, {}) | config
    if not hasattr(CONFIG_MAPPING[model_type], "num_key_value_heads"):
        del settings["num_key_value_heads"]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
        # transformers' own initial weights are so small that every prompt gets the same answer.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=1.5 * model.config.get_text_config().hidden_size ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)
