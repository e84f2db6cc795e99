"""Writes a checkpoint with auto-gptq, which needs transformers 4."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
from core_engine.plugin import LibraryCall, WriteJob

configure = LibraryCall(
    "auto_gptq.modeling._base:BaseQuantizeConfig",
    keywords=("bits", "group_size", "sym", "desc_act", "model_file_base_name"),
)
load = LibraryCall(
    "auto_gptq.modeling.auto:AutoGPTQForCausalLM.from_pretrained",
    positional=2,
    keywords=("torch_dtype", "trust_remote_code"),
)
quantize = LibraryCall("auto_gptq.modeling._base:BaseGPTQForCausalLM.quantize", positional=2)
save = LibraryCall("auto_gptq.modeling._base:BaseGPTQForCausalLM.save_quantized", positional=2)


def write_checkpoint(job: WriteJob) -> None:
    settings = configure(
        bits=job.bits, group_size=job.fitting_group_size(), sym=True, desc_act=False, model_file_base_name="model"
    )
    on_cpu = not torch.cuda.is_available()
    with ExitStack() as patches:
        if on_cpu:  # it asks for a GPU and moves each layer there, though its arithmetic is plain torch
            patches.enter_context(patch("auto_gptq.modeling._base.CUDA_0", torch.device("cpu")))
            patches.enter_context(patch("torch.cuda.synchronize"))
        with patch("torch.cuda.is_available", return_value=True):
            wrapper = load(
                job.model,
                settings,
                torch_dtype=torch.float32 if on_cpu else torch.float16,
                trust_remote_code=job.trust_remote_code,
            )
        quantize(wrapper, [{"input_ids": list(ids), "attention_mask": [1] * len(ids)} for ids in job.calibration])
    wrapper.model.half().config.torch_dtype = torch.float16  # the only type that its kernels take
    save(wrapper, str(job.out))
