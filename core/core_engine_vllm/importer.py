"""The `vllm` modules, made from one table. Nothing is imported until a program asks for a name."""

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from core_engine_vllm.missing import lacks

_LLM = {"LLM": "core_engine_vllm.engines:LLM"}
_ASYNC = dict.fromkeys(["AsyncLLM", "AsyncLLMEngine"], "core_engine_vllm.engines:AsyncLLMEngine")
_ARGUMENTS = dict.fromkeys(["EngineArgs", "AsyncEngineArgs"], "core_engine_vllm.arguments:EngineArgs")
_SAMPLING = {name: f"core_engine:{name}" for name in ("SamplingParams", "BeamSearchParams")}
_POOLING = {"PoolingParams": "core_engine:PoolingParams"}
_OUTPUTS = {
    **{f"{kind}Output": f"core_engine:{kind}Output" for kind in ("Request", "Completion", "Embedding")},
    **{f"{kind}Output": f"core_engine:{kind}Output" for kind in ("Classification", "Scoring")},
    **dict.fromkeys(
        [f"{kind}RequestOutput" for kind in ("Pooling", "Embedding", "Classification", "Scoring")],
        "core_engine:PoolingRequestOutput",
    ),
}
_PROMPTS = dict.fromkeys(["TextPrompt", "TokensPrompt"], "builtins:dict")
_LOGPROB = {"Logprob": "core_engine:Logprob"}
_TOKENIZER = {"get_tokenizer": "core_engine_vllm.helpers:get_tokenizer"}
_PROCESSORS = {name: f"core_engine:{name}" for name in ("LogitsContext", "LogitsProcRequestState", "LogitsProcessor")}
_VERSION = {"__version__": "core_engine_vllm.helpers:VERSION"}
_NO_TRANSFER = "core_engine_vllm.helpers:no_weight_transfer"
_TEMPLATE = "core_engine_vllm.helpers:resolve_chat_template"

MODULES: Mapping[str, Mapping[str, str]] = {
    "vllm": _LLM | _ASYNC | _ARGUMENTS | _SAMPLING | _POOLING | _OUTPUTS | _PROMPTS | _VERSION,
    "vllm.config": {"PoolerConfig": "builtins:dict"},
    "vllm.distributed.parallel_state": dict.fromkeys(
        ["destroy_model_parallel", "destroy_distributed_environment"], "core_engine_vllm.helpers:nothing_to_destroy"
    ),
    "vllm.distributed.weight_transfer.nccl_engine": dict.fromkeys(
        ["NCCLTrainerSendWeightsArgs", "NCCLWeightTransferEngine"], _NO_TRANSFER
    ),
    "vllm.engine.arg_utils": _ARGUMENTS,
    "vllm.engine.async_llm_engine": _ASYNC | _ARGUMENTS,
    "vllm.entrypoints.chat_utils": {"resolve_hf_chat_template": _TEMPLATE},
    "vllm.entrypoints.cli.main": {},
    "vllm.entrypoints.llm": _LLM,
    "vllm.entrypoints.openai.api_server": {},
    "vllm.entrypoints.openai.run_batch": {},
    "vllm.inputs": _PROMPTS,
    "vllm.logits_process": {"LogitsProcessor": "collections.abc:Callable"},
    "vllm.logprobs": _LOGPROB,
    "vllm.lora.request": {"LoRARequest": "core_engine:LoRARequest"},
    "vllm.outputs": _OUTPUTS,
    "vllm.pooling_params": _POOLING,
    "vllm.renderers.hf": {"resolve_chat_template": _TEMPLATE},
    "vllm.sampling_params": _SAMPLING | {"StructuredOutputsParams": "core_engine:StructuredOutputs"},
    "vllm.sequence": _LOGPROB,
    "vllm.tokenizers": _TOKENIZER,
    "vllm.transformers_utils.tokenizer": _TOKENIZER,
    "vllm.utils": {"random_uuid": "core_engine_vllm.helpers:random_uuid"},
    "vllm.utils.network_utils": dict.fromkeys(["get_ip", "get_open_port"], _NO_TRANSFER),
    "vllm.v1.engine.async_llm": _ASYNC | _ARGUMENTS,
    "vllm.v1.worker.cpu.logits_processors": _PROCESSORS,
    "vllm.v1.worker.gpu.sample.logits_processor": _PROCESSORS,
    "vllm.v1.worker.gpu.sample.logits_processor.interface": _PROCESSORS,
    "vllm.version": _VERSION,
}

PROGRAMS = {
    "vllm.entrypoints.cli.main": "from core_engine_vllm.api_server import command; command()",
    "vllm.entrypoints.openai.api_server": "from core_engine_vllm.api_server import serve; serve()",
    "vllm.entrypoints.openai.run_batch": "from core_engine_vllm.api_server import run_batch; run_batch()",
}
"""What `python -m` runs."""


class Importer(MetaPathFinder, InspectLoader):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if not fullname.startswith("vllm."):
            return None
        if _exists(fullname):
            # As a package, a module sends `from it import Missing` back here, where the error can say more.
            return ModuleSpec(fullname, self, origin="core-engine", is_package=fullname not in PROGRAMS)
        if sys._getframe(2).f_globals.get("__name__") == "importlib.util":
            return None  # `importlib.util.find_spec` only asks, and expects None.
        raise ModuleNotFoundError(lacks(fullname))

    def exec_module(self, module: ModuleType) -> None:
        public = [name for name in MODULES.get(module.__name__, ()) if not name.startswith("_")]
        vars(module).update(__getattr__=partial(_look_up, module.__name__), __all__=public)

    def get_source(self, fullname: str) -> str:
        return PROGRAMS.get(fullname, "")


def take_over(vllm: ModuleType) -> None:
    importer = Importer()
    importer.exec_module(vllm)
    sys.meta_path.insert(0, importer)


def _exists(module: str) -> bool:
    return any(f"{known}.".startswith(f"{module}.") for known in MODULES)


def _look_up(module: str, name: str) -> Any:
    if target := MODULES.get(module, {}).get(name):
        return pkgutil.resolve_name(target)
    if _exists(f"{module}.{name}"):
        return pkgutil.resolve_name(f"{module}.{name}:")
    raise AttributeError(lacks(f"{module}.{name}"))
