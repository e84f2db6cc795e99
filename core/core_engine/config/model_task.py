"""Refuses a checkpoint whose weights would load, but would not give the answers that it was made for."""

import re
from typing import Any

from core_engine.contracts.errors import ConfigError

_GENERATOR = re.compile("CausalLM|LMHead|DoubleHeads|Generation|MultimodalLM")
_OTHER_TASK = re.compile("For[A-Z]|Model$|Reward|Classif|Embed")


def require_generator(source: str, config: Any) -> None:
    """With tied embeddings, the body of any of these would run as a language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own_class = str((getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")).rpartition(".")[2]
    generators = (own_class, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    classes = [str(name) for name in config.architectures or ()]
    if classes and all(_OTHER_TASK.search(n) and not _GENERATOR.search(n) and n not in generators for n in classes):
        raise ConfigError(
            f"'{source}' is a {classes[0]}, which does not generate text\n"
            "  fix: give a causal language model; if this is one, name its class under `architectures` in config.json"
        )
