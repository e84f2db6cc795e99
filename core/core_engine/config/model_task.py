"""What a checkpoint was made for: to generate text, to embed it or to classify it.

With tied embeddings the body of any of them would run as a language model, and give answers that mean nothing.
"""

import re
from dataclasses import replace
from typing import Any

from core_engine.config import sentence_transformers
from core_engine.config.args import EngineArgs
from core_engine.config.pooler import Mode, Pooler, ScoreFunction
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Loader
from core_engine.contracts.model.spec import ModelSpec, TransformersSpec

_GENERATOR = re.compile("CausalLM|LMHead|DoubleHeads|Generation|MultimodalLM")
_OTHER_TASK = re.compile("For[A-Z]|Model$|Reward|Classif|Embed")
_BODY = re.compile("(?!.*(For[A-Z]|Reward|Classif)).*Model$|.*For(MaskedLM|PreTraining)$")
_POOLING_TYPES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


def read_pooler(args: EngineArgs, loader: Loader, config: Any, spec: ModelSpec | TransformersSpec) -> Pooler | None:
    """None for a model that generates text."""
    files, source = loader.spec.files, loader.spec.source
    modules = [] if loader.spec.selector else sentence_transformers.list_modules(files)
    name = _other_class(config)
    is_encoder = isinstance(spec, ModelSpec) and spec.encoder
    is_asked = args.convert in ("embed", "classify") or args.pooler_config is not None
    if args.runner == "generate" and is_asked:
        raise ConfigError("convert and pooler_config are for pooling, and runner is 'generate'; leave one side out")
    if not (modules or name or is_encoder or is_asked or args.runner == "pooling"):
        return None

    what = f"a {name}" if name else "an embedding model or a reranker" if modules else f"a {config.model_type} model"
    is_classifier = name.endswith("ForSequenceClassification") and args.convert != "embed"
    is_body = not name or _BODY.match(name) or args.convert == "embed"
    if args.runner == "generate" or not (modules or is_classifier or is_body):
        raise ConfigError(
            f"'{source}' is {what}, which does not generate text{', embed or classify' * (args.runner != 'generate')}\n"
            "  fix: give a causal language model; if this is one, name its class under `architectures` in config.json"
        )
    if not isinstance(spec, ModelSpec):
        raise ConfigError(
            f"'{source}' is {what}, which does not generate text, and transformers' modules are run only to "
            f"generate\n  fix: to pool, use an architecture plugin for '{config.model_type}'"
        )
    if args.quantize_head:
        raise ConfigError("a pooling model has no output head to quantize; leave quantize_head out")

    if modules:
        pooler = sentence_transformers.from_modules(files, modules, spec.width)
    elif is_classifier:
        pooler = _classifier(loader, config, is_encoder)
    else:
        pooler = Pooler(task="embed", modes=("mean" if is_encoder else "lasttoken",), width=spec.width, normalize=True)
    if args.convert not in ("auto", "none", pooler.task):
        raise ConfigError(f"convert='{args.convert}' was given, and '{source}' can only {pooler.task}; leave it out")
    if any(token >= spec.vocab_size for token in pooler.logit_tokens):
        raise ConfigError(f"'{source}' scores by the tokens {pooler.logit_tokens}, which its vocabulary lacks")
    if pooler.task == "classify":
        function = sentence_transformers.stated_function(files, config) or _usual_function(config, pooler.width)
        labels = tuple(str(config.id2label.get(index, f"LABEL_{index}")) for index in range(pooler.width))
        pooler = replace(pooler, function=function, labels=labels)
    return _as_configured(sentence_transformers.with_settings(files, pooler, modules), args.pooler_config or {})


def _other_class(config: Any) -> str:
    """The checkpoint's class, unless it generates text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own_class = str((getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")).rpartition(".")[2]
    generators = (own_class, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    classes = [str(name) for name in config.architectures or ()]
    is_other = all(_OTHER_TASK.search(n) and not _GENERATOR.search(n) and n not in generators for n in classes)
    return classes[0] if classes and is_other else ""


def _classifier(loader: Loader, config: Any, is_encoder: bool) -> Pooler:
    if words := getattr(config, "classifier_from_token", None):  # how vLLM is told of a reranker that says no or yes
        vocabulary = loader.tokenizer(options={}).get_vocab()
        if not isinstance(words, list) or len(words) > 2 or not all(str(word) in vocabulary for word in words):
            raise ConfigError(f'classifier_from_token must be one or two tokens, such as ["no", "yes"], not {words!r}')
        tokens = tuple(vocabulary[str(word)] for word in reversed(words))
        return Pooler(task="classify", modes=("lasttoken",), width=1, logit_tokens=tokens)
    return Pooler(
        task="classify",
        modes=("cls" if is_encoder else "lasttoken",),
        width=config.num_labels,
        reads_classifier=True,
        padding_id=None if is_encoder else getattr(config.get_text_config(), "pad_token_id", None),
    )


def _usual_function(config: Any, labels: int) -> ScoreFunction:
    """As transformers' pipeline chooses it."""
    problem = getattr(config, "problem_type", None)
    if problem == "regression":
        return "identity"
    return "sigmoid" if labels == 1 or problem == "multi_label_classification" else "softmax"


def _as_configured(pooler: Pooler, settings: dict[str, Any]) -> Pooler:
    for name, value in settings.items():
        if value is None:
            continue
        if name in ("pooling_type", "seq_pooling_type") and str(value).upper() in _POOLING_TYPES:
            if len(pooler.modes) > 1:
                raise ConfigError(f"{name} cannot replace this model's joined poolings; leave it out")
            pooler = replace(pooler, modes=(_POOLING_TYPES[value.upper()],))
        elif name in ("normalize", "use_activation") and isinstance(value, bool) and pooler.task == "embed":
            pooler = replace(pooler, normalize=value)
        elif name == "use_activation" and isinstance(value, bool):
            pooler = pooler if value else replace(pooler, function="identity")
        else:
            raise ConfigError(
                f"pooler_config cannot set {name}={value!r}; it takes pooling_type ({', '.join(_POOLING_TYPES)}), "
                "use_activation and, for an embedding model, normalize"
            )
    return pooler
