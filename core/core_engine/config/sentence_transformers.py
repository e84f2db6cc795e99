"""Reads the files in which sentence-transformers keeps what comes before and after a model."""

import json
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, get_args

from core_engine.config.pooler import DenseModule, Mode, Pooler, ScoreFunction, TextFormat
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Files

SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_*_config.json"  # the oldest checkpoints have their family's name there
_OLD_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")
_NEW_INPUT_RULES = ("query_length", "document_length", "query_expansion")

Module = tuple[str, str]
"""Its class and its folder."""


def list_modules(files: Files) -> list[Module]:
    """Those that follow the transformer."""
    try:
        entries = json.loads(files.read("modules.json") or "[]")
        modules = [(entry["type"], PurePosixPath(entry["path"])) for entry in entries]
        ours = [name.startswith("sentence_transformers.") for name, _ in modules]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"modules.json of '{files.source}' must be a list of modules, each with a type and a path ({error!r})"
        ) from error
    if any(path.is_absolute() or ".." in path.parts for _, path in modules):
        raise ConfigError(f"modules.json of '{files.source}' names a path outside the model's folder; correct it")
    named = [(n.rpartition(".")[2] if own else n, str(path)) for (n, path), own in zip(modules, ours, strict=True)]
    if named and named[0] != ("Transformer", "."):
        raise _unsupported(files, f"the first module {named[0][0]} in '{named[0][1]}'")
    return [module for module in named[1:] if module[0] != "Dropout"]


def from_modules(files: Files, modules: list[Module], width: int) -> Pooler:
    """`width` is the transformer's."""
    (kind, folder), *others = modules
    if kind != "Pooling" and (kind != "LogitScore" or others):
        raise _unsupported(files, f"the module {kind}")
    settings = _settings(files, folder)
    if kind == "LogitScore":
        tokens = [settings.get("true_token_id"), settings.get("false_token_id")]
        tokens = tokens[:1] if tokens[1] is None else tokens
        ids = tuple(_whole(files, f"{folder}/config.json", "token id", token, least=0) for token in tokens)
        return Pooler(task="classify", modes=("lasttoken",), width=1, logit_tokens=ids)
    modes = _modes(files, settings)
    text = TextFormat(pools_prompt=bool(settings.get("include_prompt", True)))
    pooler = Pooler(task="embed", modes=modes, width=width * len(modes), text=text)
    for kind, folder in others:
        if pooler.normalize or pooler.task == "classify" or kind not in ("Dense", "Normalize"):
            raise _unsupported(files, f"the module {kind} at that place")
        pooler = replace(pooler, normalize=True) if kind == "Normalize" else _with_dense(files, pooler, folder)
    return pooler


def with_settings(files: Files, pooler: Pooler, modules: list[Module]) -> Pooler:
    """With the prompts, the length and the rest of what the checkpoint says of its inputs."""
    names = files.names(_TRANSFORMER_SETTINGS)
    model, transformer = files.json(SETTINGS) or {}, (files.json(names[0]) or {}) if names else {}
    processing = transformer.get("processing_kwargs") or {}
    modalities, prompts = transformer.get("modality_config") or {}, model.get("prompts") or {}
    if not all(isinstance(one, dict) for one in (processing, modalities, prompts)):
        raise ConfigError(f"prompts, processing_kwargs and modality_config of '{files.source}' must be JSON objects")
    if transformer.get("transformer_task", _TASKS[0]) not in _TASKS:
        raise _unsupported(files, f"the transformer_task {transformer['transformer_task']!r}")
    for name in (*filter(transformer.get, _NEW_INPUT_RULES), *filter(processing.get, ("common", "text"))):
        raise _unsupported(files, f"the setting {name!r} in {names[0]}")
    prompts, default = {name: str(text or "") for name, text in prompts.items()}, model.get("default_prompt_name")
    if default is not None and str(default) not in prompts:
        raise ConfigError(f"{SETTINGS} of '{files.source}' names the default prompt {default!r}, and lacks it")

    length = transformer.get("max_seq_length") or (files.json("tokenizer_config.json") or {}).get("model_max_length")
    text = replace(
        pooler.text,
        max_length=length and _whole(files, "its settings", "maximum length", length, least=2),
        prompts=prompts,
        default_prompt=default,
        lower_case=bool(transformer.get("do_lower_case")),
        chat=dict(processing.get("chat_template") or {}) if "message" in modalities else None,
    )
    cut = model.get("truncate_dim")
    used = files.names("modules.json", SETTINGS, *names, *(f"{folder}/*" for _, folder in modules if folder != "."))
    return replace(
        pooler,
        text=text,
        dimensions=cut and min(pooler.width, _whole(files, SETTINGS, "truncate_dim", cut)),
        files=tuple(used),
    )


def stated_function(files: Files, config: Any) -> ScoreFunction | None:
    """What a cross-encoder's logits go through."""
    stated = (
        (files.json(SETTINGS) or {}).get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    known: dict[str, ScoreFunction] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
    if stated and _torch_class(stated) not in known:
        raise _unsupported(files, f"the activation {stated}")
    return known.get(_torch_class(stated))


def _modes(files: Files, settings: dict[str, Any]) -> tuple[Mode, ...]:
    old = [mode for mode, key in zip(get_args(Mode), _OLD_MODES, strict=True) if settings.get(f"pooling_mode_{key}")]
    stated = settings.get("pooling_mode") or old or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if unknown := [mode for mode in modes if mode not in get_args(Mode)]:
        raise _unsupported(files, f"the pooling mode {unknown[0]!r}")
    return modes


def _with_dense(files: Files, pooler: Pooler, folder: str) -> Pooler:
    settings, place = _settings(files, folder), f"{folder}/config.json"
    activation = settings.get("activation_function", "torch.nn.Tanh")
    source, target = (settings.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output"))
    if _torch_class(activation) not in ("Tanh", "Identity"):
        raise _unsupported(files, f"the activation {activation} in {place}")
    if settings.get("use_residual") or source != "sentence_embedding" or target not in (source, "scores"):
        raise _unsupported(files, f"a residual, or another input or output than the pooled vector, in {place}")
    module = DenseModule(
        folder=folder,
        inputs=pooler.width,
        outputs=_whole(files, place, "out_features", settings.get("out_features")),
        bias=bool(settings.get("bias", True)),
        tanh=_torch_class(activation) == "Tanh",
    )
    pooler = replace(pooler, width=module.outputs, dense=(*pooler.dense, module))
    return replace(pooler, task="classify") if target == "scores" else pooler


def _settings(files: Files, folder: str) -> dict[str, Any]:
    if (settings := files.json(f"{folder}/config.json")) is None:
        raise ConfigError(
            f"modules.json of '{files.source}' calls for {folder}/config.json, which is missing; copy or download "
            "the model with its folders"
        )
    return settings


def _torch_class(path: object) -> str:
    return str(path).rpartition(".")[2] if str(path).startswith("torch.") else ""


def _whole(files: Files, place: str, name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | float) or not least <= value < float("inf"):
        raise ConfigError(f"'{files.source}' has the {name} {value!r} in {place}; give a number of at least {least}")
    return int(value)


def _unsupported(files: Files, what: str) -> ConfigError:
    return ConfigError(
        f"'{files.source}' needs {what} of sentence-transformers, which is not implemented\n"
        "  fix: run this model with sentence-transformers"
    )
