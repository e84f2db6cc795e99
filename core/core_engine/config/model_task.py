"""Refuses a checkpoint whose weights would load, but would not give the answers that it was made for."""

import re
from typing import Any

from core_engine.config.model_files import ModelFiles
from core_engine.contracts.errors import ConfigError

MERGE_THE_ADAPTER = "merge it into its base with peft's merge_and_unload(), and save the result in a new folder"
_GENERATOR = re.compile("CausalLM|LMHead|DoubleHeads|Generation|MultimodalLM")
_OTHER_TASK = re.compile("For[A-Z]|Model$|Reward|Classif|Embed")


def refuse_adapter(files: ModelFiles) -> None:
    if files.names("adapter_config.json"):
        raise ConfigError(
            f"'{files.source}' holds an adapter (adapter_config.json), and adapters are not applied\n"
            f"  fix: {MERGE_THE_ADAPTER}; if the weights beside it are merged already, remove adapter_config.json"
        )


def require_generator(files: ModelFiles, config: Any) -> None:
    """With tied embeddings, the body of any of these would run as a language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own_class = str((getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")).rpartition(".")[2]
    generators = (own_class, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    classes = [str(name) for name in config.architectures or ()]
    if classes and all(_OTHER_TASK.search(n) and not _GENERATOR.search(n) and n not in generators for n in classes):
        raise ConfigError(
            f"'{files.source}' is a {classes[0]}, which does not generate text\n"
            "  fix: give a causal language model; if this is one, name its class under `architectures` in config.json"
        )
    if b"Pooling" in (files.read("modules.json") or b""):
        raise ConfigError(
            f"'{files.source}' is an embedding model (modules.json), which does not generate text\n"
            "  fix: give a causal language model"
        )
