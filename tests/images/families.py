"""Tiny checkpoints that take images, with transformers' processor and model of each as the oracle."""

import base64
import importlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from core_engine.testing.architecture.checkpoints import tiny_config, write_checkpoint
from PIL import Image

from tests.tiny import tiny_tokenizer
from tests.zoo.checkpoints import GEMMA4_DENSE, GEMMA4_EDGE, GEMMA4_LARGE, TUNED

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TOKENS = ["<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>", *TILES]
TOKENS += ["<audio>", "<boa>", "<eoa>"]
IMAGE, BOI, EOI = 320, 321, 322
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'image' %}MARKER"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict
    text: dict
    tower: dict
    processor: str
    image_processor: str
    image_settings: dict
    processor_settings: dict
    marker: str = "<image>"


def _qwen(model_type, text, **tower):
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 64 * 64}}
    tower |= {"patch_size": 4, "depth": 3, "num_position_embeddings": 36}
    return Family(model_type, {"image_token_id": IMAGE}, text, tower, "qwen3_vl.Qwen3VL", "Qwen2VL", sizes, {})


def _gemma4(model_type, text, tower):
    ids = {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI, "audio_config": None}
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    return Family(model_type, ids, text, tower | {"patch_size": 4}, "gemma4.Gemma4", "Gemma4", sizes, {})


def _smolvlm(model_type, name):
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    tower, settings = {"image_size": 16, "patch_size": 4}, {"image_token_id": IMAGE, "scale_factor": 2}
    return Family(model_type, settings, {}, tower, f"{model_type}.{name}", name, sizes, {"image_seq_len": 4})


_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
_PARTIAL = {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}}
_SEES_AHEAD = {"use_bidirectional_attention": "vision"}
FAMILIES = {
    "qwen3_vl": _qwen("qwen3_vl", _MROPE, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _MROPE, deepstack_visual_indexes=[1]),
    "qwen3_5": _qwen("qwen3_5", _PARTIAL),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _PARTIAL),
    "gemma3": Family(
        "gemma3",
        {"image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI, "mm_tokens_per_image": 36},
        {},
        {"image_size": 48, "patch_size": 4},
        "gemma3.Gemma3",
        "Gemma3",
        {"size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
        marker="<boi>",
    ),
    "gemma4:edge": _gemma4("gemma4", GEMMA4_EDGE, {"position_embedding_size": 256}),
    "gemma4:large": _gemma4("gemma4", GEMMA4_DENSE | _SEES_AHEAD, {"position_embedding_size": 256}),
    "gemma4_unified": _gemma4(
        "gemma4_unified", GEMMA4_LARGE | _SEES_AHEAD | {"sliding_window": 80}, {"mm_embed_dim": 128}
    ),
    "mistral3": Family(
        "mistral3",
        {"image_token_index": IMAGE},
        {},
        {"image_size": 64, "patch_size": 4},
        "pixtral.Pixtral",
        "Pixtral",
        {"patch_size": {"height": 4, "width": 4}, "size": {"longest_edge": 64}},
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    marker: str
    model: Any
    processor: Any

    def expected(self, text, images, generated=()):
        """The prompt's ids, and the logprob of each token after the first."""
        inputs = dict(self.processor(text=[text], images=[images], padding=False, return_tensors="pt"))
        prompt = inputs.pop("input_ids")[0].tolist()
        tokens = torch.tensor([[*prompt, *generated]])
        for name in {"mm_token_type_ids", "token_type_ids"} & inputs.keys():
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(generated)))
        del inputs["attention_mask"]
        with torch.no_grad():
            logits = self.model(input_ids=tokens, use_cache=False, **inputs).logits[0, :-1]
        return prompt, logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


def build(name, folder):
    family = FAMILIES[name]
    default = transformers.CONFIG_MAPPING[family.model_type]()
    if default.vision_config is None:
        default = type(default)(vision_config={})
    text_type = default.text_config.model_type
    tuned = {
        family.model_type: family.settings,
        text_type: TUNED.get(text_type, {}) | family.text,
        default.vision_config.model_type: family.tower,
    }
    model = write_checkpoint(tiny_config(default, tuned), folder)

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in Gemma's, where an image's own line ends join the text's
    tokenizer.chat_template = TEMPLATE.replace("MARKER", family.marker)
    tokenizer.save_pretrained(folder)
    images = getattr(transformers, f"{family.image_processor}ImageProcessorPil")
    images(**family.image_settings).save_pretrained(folder)
    # The unified model's own processor needs torchvision. It joins 3 x 3 patches into one.
    joined = {"patch_size": 12, "pooling_kernel_size": 1} if family.model_type == "gemma4_unified" else {}
    return Checkpoint(
        folder, family.marker, model, _processor(family, images(**family.image_settings | joined), tokenizer)
    )


def _processor(family, image_processor, tokenizer):
    """transformers' own, less the parts for video and sound, which need torchvision."""
    package, name = family.processor.split(".")
    if package == "pixtral":  # it imports a function that Pillow's processor has too
        pil = importlib.import_module("transformers.models.pixtral.image_processing_pil_pixtral")
        sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", pil)
    module = importlib.import_module(f"transformers.models.{package}.processing_{package}")
    kind = getattr(module, f"{name}Processor")
    names = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
    tokenizer._set_model_specific_special_tokens(names)
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    with patch.object(kind, "check_argument_for_proper_class"), patch.dict(vars(module), num2words=str):
        return kind(**parts, **family.processor_settings)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def logprobs(result):
    """Of every token after the first."""
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])
