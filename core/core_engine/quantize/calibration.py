"""Windows of tokens to calibrate on: from the user's texts, or written by the model itself."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, GenerationConfig

from core_engine.contracts.errors import ConfigError
from core_engine.quantize.order import Order

logger = logging.getLogger(__name__)

WINDOW = 256
FEWEST_TOKENS = 16
TOKENS_FROM_A_FILE = 65536
TOKENS_PER_HIDDEN_UNIT = 8  # GPTQ needs more tokens than a layer has inputs, and an MLP has about 4 for each unit
WINDOWS_AT_ONCE = 32

OPENINGS = (
    "The history of the city begins with a small settlement beside the river, where",
    "Question: Why is the sky blue during the day and red at sunset?\nAnswer:",
    'def merge_sorted(left, right):\n    """Merge two sorted lists."""\n',
    "It was almost midnight when she heard the knock at the door, and",
    "Prices rose again last month, the central bank said on Tuesday, as",
    "To solve the equation 3x + 7 = 22, we first subtract",
    "Dear Dr. Alvarez,\n\nThank you for your letter about the",
    "In a living cell, proteins are assembled by ribosomes, which",
    "La cuisine de cette région est connue pour ses produits",
    "Here is a simple recipe for a winter soup. You will need",
    "The court held that the contract was not enforceable because",
    "When a program asks the operating system for memory, the kernel",
    "User: Can you help me plan a weekend trip?\nAssistant: Of course.",
    "这座城市的历史可以追溯到两千多年以前。当时",
    '{"name": "orders", "columns": [{"name": "id", "type":',
    "Philosophers have long disagreed about whether the mind is",
)


def calibration_windows(order: Order, config: Any, tokenizer: Any) -> list[list[int]]:
    usual = TOKENS_PER_HIDDEN_UNIT * config.hidden_size
    wanted = order.calibration_tokens or (usual if order.texts is None else TOKENS_FROM_A_FILE)
    if wanted < FEWEST_TOKENS:
        raise ConfigError(f"--calibration-tokens must be at least {FEWEST_TOKENS}, not {wanted}")
    length = min(WINDOW, wanted, getattr(config, "max_position_embeddings", WINDOW))
    if order.texts is None:
        return _written_by_the_model(order, tokenizer, count=wanted // length, length=length)
    windows = cut_into_windows(order.texts, tokenizer, most_tokens=wanted, length=length)
    if (found := len(windows) * len(windows[0])) < usual:
        logger.warning("calibrating on %d tokens; %d or more suit this model", found, usual)
    return windows


def cut_into_windows(texts: Sequence[str], tokenizer: Any, *, most_tokens: int, length: int) -> list[list[int]]:
    tokens: list[int] = []
    for text in texts:
        if len(tokens) < most_tokens:
            # A corpus in one string is cut first: tokenizing all of it could take more memory than the model.
            tokens += tokenizer.encode(text[: 32 * most_tokens] + "\n\n", verbose=False)
    del tokens[most_tokens:]
    if len(tokens) < FEWEST_TOKENS:
        raise ConfigError(f"the calibration file has {len(tokens)} tokens, and at least {FEWEST_TOKENS} are needed")
    length = min(length, len(tokens))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]


def _written_by_the_model(order: Order, tokenizer: Any, *, count: int, length: int) -> list[list[int]]:
    """Samples at temperature 1, which are as varied as the text that the model learnt from."""
    model: Any = AutoModelForCausalLM.from_pretrained(order.model, trust_remote_code=order.trust_remote_code)
    model = model.cuda() if torch.cuda.is_available() else model.float()
    model.generation_config = GenerationConfig(do_sample=True, top_k=0)  # and no token ends a window early
    openings = [tokenizer.encode(OPENINGS[index % len(OPENINGS)]) for index in range(count)]
    given = min(length // 2, *map(len, openings))
    prompts = torch.tensor([opening[:given] for opening in openings], device=model.device)
    torch.manual_seed(0)
    windows: list[list[int]] = []
    with tqdm(total=count * (length - given), desc="Writing calibration text", unit="token", disable=None) as progress:

        def advance(tokens: Tensor, scores: Tensor) -> Tensor:
            progress.update(len(tokens))
            return scores

        for batch in prompts.split(WINDOWS_AT_ONCE):
            windows += model.generate(
                batch, attention_mask=torch.ones_like(batch), max_new_tokens=length - given, logits_processor=[advance]
            ).tolist()
    return windows
