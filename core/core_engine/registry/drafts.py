"""Describes the model that guesses for another, and refuses one that does not fit it."""

from dataclasses import replace

from core_engine.config.args import EngineArgs
from core_engine.config.caches import check_heads
from core_engine.config.model import ModelDescription
from core_engine.config.speculation import DraftArgs
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.spec import ModelSpec
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import load_tokenizer
from core_engine.registry.registry import Registry
from core_engine.registry.selection import Choices
from core_engine.registry.spec_checks import check_spec

_TOKENS_THAT_MAY_DIFFER = 0.01
"""A fine-tune often gives a few spare ids names of its own."""


def describe_draft(
    registry: Registry, args: EngineArgs, draft: DraftArgs, choices: Choices
) -> tuple[EngineArgs, ModelDescription]:
    """With the arguments to choose its backends by. It has the device, dtype and block size of the main `choices`."""
    main, device = choices.setup.model, choices.names["worker"]
    if main.pooler:
        raise ConfigError(f"'{main.source}' is a pooling model, with no tokens to guess; leave speculative_config out")
    own = replace(args, device=device, dtype=main.dtype, max_model_len=None, speculative_config=None)
    own = replace(own, block_size=choices.setup.block_size, enable_lora=False, quantize_head=None)
    if draft.model is None:
        model = _prediction_layers(main)
        check_heads(model.spec.caches, args.tensor_parallel_size)
    else:
        own = replace(own, model=draft.model, revision=draft.revision, quantization=draft.quantization)
        own = replace(own, language_model_only=True, mm_processor_kwargs=None)
        own = replace(own, load_format="auto", model_impl="auto", hf_overrides=None)
        try:
            model = describe_model(own, registry)
            _check_fit(registry, args, model, main)
        except ConfigError as error:
            raise ConfigError(f"cannot use '{draft.model}' as the draft: {error}") from error
    limits = (args.max_model_len or main.default_length, model.max_positions, draft.max_model_len)
    return replace(own, max_model_len=max(2, min(filter(None, limits)))), model


def _prediction_layers(main: ModelDescription) -> ModelDescription:
    spec, groups = main.spec, main.cache_groups
    if not isinstance(spec, ModelSpec) or not spec.mtp:
        raise ConfigError(
            f"the architecture '{main.architecture}' knows no layers for multi-token prediction in '{main.source}'\n"
            '  fix: use the speculative method "ngram" or "draft_model"'
        )
    if not groups or groups[0].cache.window:
        raise ConfigError("multi-token prediction needs a model whose first attention layer has no sliding window")
    own = replace(spec, layers=(spec.mtp.layer,), final_norm=spec.mtp.final_norm, vision=None, longest_span=0)
    loader_spec = replace(main.loader_spec, adapter=None)
    return replace(
        main, spec=check_spec(own), loader_spec=loader_spec, keeps_hidden_states=False, takes_hidden_states=True
    )


def _check_fit(registry: Registry, args: EngineArgs, draft: ModelDescription, main: ModelDescription) -> None:
    remedy = "\n  fix: choose a smaller model of the same family"
    if draft.pooler:
        raise ConfigError(f"it generates no text{remedy}")
    if draft.adapter:
        raise ConfigError("it is a LoRA adapter; merge it into its base")
    if draft.vocab_size != main.vocab_size:
        raise ConfigError(f"its vocabulary has {draft.vocab_size} tokens, and the model's {main.vocab_size}{remedy}")
    if args.tokenizer:  # the checkpoints may have none
        return
    ours, theirs = (load_tokenizer(model, None, registry).get_vocab() for model in (main, draft))
    if (differing := len(ours.items() - theirs.items())) > _TOKENS_THAT_MAY_DIFFER * len(ours):
        raise ConfigError(f"{differing} of the model's {len(ours)} tokens have other ids in its vocabulary{remedy}")
